//! Copies, and the other work of a stream that involves the client's process.

use std::sync::Arc;
use std::time::{Duration, Instant};

use gpulane_abi::error::{Error, Result, ensure};
use gpulane_remote_protocol::wire::{HELD_CHUNK, Notice, Rows, put};

use crate::arguments::{Bytes, Graph, Stream};
use crate::outbox::{Need, Outbox};
use crate::session::{Call, Raw};
use crate::staging::{Block, Word};

/// `CU_MEMORYTYPE_UNIFIED`.
const UNIFIED: u64 = 4;
/// Copies stand still if none has made room for this long.
const STANDSTILL: Duration = Duration::from_millis(20);
/// If no more memory can be pinned either, a copy fails after this long.
const LONGEST_WAIT_FOR_ROOM: Duration = Duration::from_secs(60);

fn copy_rows(to: Rows, from: Rows, stream: Stream) -> Result {
    match to.height {
        _ if to.bytes() == 0 => Ok(()),
        1 => call!(cuMemcpyAsync(to.address, from.address, to.width, stream.0)),
        height => {
            // `CUDA_MEMCPY2D`.
            let side = |rows: Rows| [0, 0, UNIFIED, 0, rows.address, 0, rows.pitch as u64];
            let copy = [&side(from)[..], &side(to), &[to.width as u64, height as u64]].concat();
            call!(cuMemcpy2DAsync_v2(copy.as_ptr(), stream.0))
        }
    }
}

/// The same rows, side by side in a block.
fn packed(block: &Block, rows: Rows) -> Rows {
    Rows { address: block.address(), pitch: rows.width, ..rows }
}

/// The status of a stream's capture, its id and its graph.
fn capture(stream: Stream) -> Result<(u32, u64, Raw)> {
    let (mut status, mut id, mut graph) = (0u32, 0u64, 0);
    call!(cuStreamGetCaptureInfo_v2(stream.0, &raw mut status, &raw mut id, &raw mut graph, 0usize, 0usize))?;
    Ok((status, id, graph))
}

/// Replies with the status and the id.
pub fn capture_info(call: &mut Call, stream: Stream) -> Result {
    capture(stream).map(|(status, id, _)| put(call.reply, [status.into(), id]))
}

fn capturing_graph(stream: Stream) -> Result<Option<Raw>> {
    match capture(stream)? {
        (0, ..) => Ok(None),
        (1, _, graph) => Ok(Some(graph)),
        _ => Err(Error::STREAM_CAPTURE_INVALIDATED),
    }
}

/// A block for these rows of GPU memory. It waits for earlier copies to make room, and all later calls wait with it.
///
/// Copies that stand still are behind a long kernel, or even wait for one of those calls. It then pins more memory.
fn stage(call: &Call, stream: Stream, rows: Rows, graph: Option<Raw>) -> Result<Block> {
    let (staging, len) = (&call.context()?.staging, rows.bytes());
    ensure(len <= HELD_CHUNK && (len == 0 || call.session.memory.find(rows).is_ok()), Error::INVALID_VALUE)?;
    if graph.is_some() {
        return staging.take_separate(len);
    }
    let (start, mut has_looked) = (Instant::now(), false);
    loop {
        let block = match staging.take(len)? {
            Ok(block) => Some(block),
            Err(_) if start.elapsed() > LONGEST_WAIT_FOR_ROOM => Some(staging.take_separate(len)?),
            Err(full_for) if has_looked && full_for > STANDSTILL => staging.take_separate(len).ok(),
            Err(_) => None,
        };
        if let Some(block) = block {
            [Word::Done, Word::Asked, Word::Answered].into_iter().for_each(|word| block.set(word, false));
            return Ok(block);
        }
        // After a fault, no copy will end.
        call!(cuStreamQuery(stream.0)).or_else(|error| ensure(error == Error::NOT_READY, error))?;
        std::thread::sleep(Duration::from_micros(20));
        call.session.outbox.flush();
        has_looked = true;
    }
}

fn mark(stream: Stream, word: u64) -> Result {
    call!(cuStreamWriteValue32_v2(stream.0, word, 1u32, 0u32))
}

/// Gives the block to the outbox, has `queue` use it, and has the stream say when it is done with it.
///
/// In that order: any call may be held up by another thread's, which may be waiting for what the outbox does.
fn hand_over(
    call: &Call,
    stream: Stream,
    block: Block,
    need: Need,
    queue: impl FnOnce() -> Result,
) -> Result {
    let done = block.address_of(Word::Done);
    call.session.outbox.expect(block, need);
    queue().and(mark(stream, done))
}

/// What a host function does.
enum Task {
    Run,
    /// Asks for the bytes of a graph's upload.
    Fetch(Block),
    /// Sends the bytes of a graph's download.
    Send(Block),
}

/// Dropping it tells the client so.
struct Errand {
    outbox: Arc<Outbox>,
    id: u32,
    task: Task,
}

impl Drop for Errand {
    fn drop(&mut self) {
        self.outbox.send(Notice::Release, self.id, 0, &[]);
    }
}

extern "C" fn run(errand: &Errand) {
    let Errand { outbox, id, task } = errand;
    match task {
        Task::Run => drop(outbox.ask(*id)),
        // SAFETY: the copy from the block is after this function in its graph, and the last launch's before it.
        Task::Fetch(block) => unsafe { block.fill(&outbox.ask(*id)) },
        // SAFETY: the copy into the block is before this function in its graph, and the next launch's after it.
        Task::Send(block) => outbox.send(Notice::Data, *id, 0, unsafe { block.bytes() }),
    }
}

extern "C" fn run_once(errand: Box<Errand>) {
    run(&errand);
}

extern "C" fn release(_: Box<Errand>) {}

impl Errand {
    fn new(call: &Call, id: u32, task: Task) -> Box<Self> {
        Box::new(Self { outbox: call.session.outbox.clone(), id, task })
    }

    /// Leaves it to the driver, unless `pass` fails.
    fn leave<T>(self: Box<Self>, pass: impl FnOnce(*mut Self) -> Result<T>) -> Result<T> {
        let errand = Box::into_raw(self);
        // SAFETY: the driver has not taken it.
        pass(errand).inspect_err(|_| drop(unsafe { Box::from_raw(errand) }))
    }

    /// It then lasts as long as the graph, its instances and their launches.
    fn give(self: Box<Self>, graph: Raw) -> Result<*mut Self> {
        let (errand, object) = self.leave(|errand| {
            Ok((errand, get!(cuUserObjectCreate(errand, release as extern "C" fn(_), 1u32, 1u32) as Raw)?))
        })?;
        call!(cuGraphRetainUserObject(graph, object, 1u32, 1u32)).map(|()| errand)
    }

    fn queue(self: Box<Self>, stream: Stream, graph: Option<Raw>) -> Result {
        let Some(graph) = graph else {
            return self
                .leave(|errand| call!(cuLaunchHostFunc(stream.0, run_once as extern "C" fn(_), errand)));
        };
        let errand = self.give(graph)?;
        call!(cuLaunchHostFunc(stream.0, run as extern "C" fn(&Self), errand))
    }
}

pub fn host_function(call: &mut Call, stream: Stream, errand: u32) -> Result {
    call.context()?;
    let graph = capturing_graph(stream)?;
    Errand::new(call, errand, Task::Run).queue(stream, graph)
}

pub fn keep_with_graph(call: &mut Call, graph: Graph, errand: u32) -> Result {
    Errand::new(call, errand, Task::Run).give(graph.raw).map(drop)
}

/// An upload whose bytes came with the call.
pub fn upload(call: &mut Call, stream: Stream, to: Rows, bytes: Bytes) -> Result {
    ensure(bytes.len() == to.bytes(), Error::INVALID_VALUE)?;
    ensure(capturing_graph(stream)?.is_none(), Error::STREAM_CAPTURE_UNSUPPORTED)?;
    let block = stage(call, stream, to, None)?;
    // SAFETY: the block is new.
    unsafe { block.fill(bytes) };
    let from = packed(&block, to);
    hand_over(call, stream, block, Need::Nothing, || copy_rows(to, from, stream))
}

/// An upload that asks for its bytes when the stream comes to it. With no rows, it only waits for the answer.
///
/// Outside a graph it is no host function, as the driver runs those one at a time, and the program's may take long.
pub fn fetch(call: &mut Call, stream: Stream, to: Rows, errand: u32) -> Result {
    let graph = capturing_graph(stream)?;
    let block = stage(call, stream, to, graph)?;
    let from = packed(&block, to);
    let copy = |()| copy_rows(to, from, stream);
    if graph.is_some() {
        return Errand::new(call, errand, Task::Fetch(block)).queue(stream, graph).and_then(copy);
    }
    let [asked, answered] = [Word::Asked, Word::Answered].map(|word| block.address_of(word));
    hand_over(call, stream, block, Need::Asking(errand), || {
        mark(stream, asked)?;
        call!(cuStreamWaitValue32_v2(stream.0, answered, 1u32, 0u32)).and_then(copy)
    })
}

/// With no rows, it only tells the client that the stream has come so far.
pub fn download(call: &mut Call, stream: Stream, from: Rows, errand: u32) -> Result {
    let graph = capturing_graph(stream)?;
    let block = stage(call, stream, from, graph)?;
    // First, as the outbox would send the block even after a failure.
    copy_rows(packed(&block, from), from, stream)?;
    match graph {
        Some(_) => Errand::new(call, errand, Task::Send(block)).queue(stream, graph),
        None => hand_over(call, stream, block, Need::Sending(errand), || Ok(())),
    }
}

pub fn copy(call: &mut Call, stream: Stream, to: Rows, from: Rows) -> Result {
    ensure((to.width, to.height) == (from.width, from.height) && to.bytes() > 0, Error::INVALID_VALUE)?;
    let (target, source) = (call.session.memory.owner(to)?, call.session.memory.owner(from)?);
    if [target.ordinal, source.ordinal] == [call.context()?.ordinal; 2] {
        return copy_rows(to, from, stream);
    }
    // Mapped memory crosses between GPUs without access rights only by this call.
    to.starts().zip(from.starts()).try_for_each(|(row, source_row)| {
        call!(cuMemcpyPeerAsync(row, target.raw, source_row, source.raw, to.width, stream.0))
    })
}
