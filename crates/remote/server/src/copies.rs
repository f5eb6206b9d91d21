//! Copies, and the other work of a stream that involves the client's process.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use gpulane_abi::error::{Error, Result, ensure};
use gpulane_remote_protocol::wire::{CHUNK, Notice, Rows, put};

use crate::arguments::{Bytes, Graph, Stream};
use crate::outbox::Outbox;
use crate::session::{Call, Raw};
use crate::staging::Block;

/// `CU_MEMORYTYPE_UNIFIED`.
const UNIFIED: u64 = 4;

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

/// A block for these rows of GPU memory. It waits for earlier copies to make room.
fn stage(call: &Call, stream: Stream, rows: Rows, graph: Option<Raw>) -> Result<Block> {
    let (staging, len) = (&call.context()?.staging, rows.bytes());
    ensure(len <= CHUNK && (len == 0 || call.session.memory.find(rows).is_ok()), Error::INVALID_VALUE)?;
    if graph.is_some() {
        return staging.take_for_graph(len);
    }
    loop {
        if let Some(block) = staging.take(len)? {
            block.flag().store(0, Ordering::Release);
            return Ok(block);
        }
        // After a fault, no copy will end.
        call!(cuStreamQuery(stream.0)).or_else(|error| ensure(error == Error::NOT_READY, error))?;
        std::thread::sleep(Duration::from_micros(20));
        call.session.outbox.flush();
    }
}

/// Has the stream say when it is done with the block.
fn hand_over(call: &Call, stream: Stream, block: Block, errand: Option<u32>) -> Result {
    let marked = call!(cuStreamWriteValue32_v2(stream.0, block.word(), 1u32, 0u32));
    // Even after a failure, the copy may still be using it.
    call.session.outbox.expect(block, errand);
    marked
}

/// What a host function does.
enum Task {
    Run,
    /// Asks for the bytes of an upload. Outside a graph, the outbox keeps the block.
    Fetch(u64, usize),
    Send,
}

/// Dropping it tells the client so.
struct Errand {
    outbox: Arc<Outbox>,
    id: u32,
    task: Task,
    /// A graph's.
    block: Option<Block>,
}

impl Drop for Errand {
    fn drop(&mut self) {
        self.outbox.send(Notice::Release, self.id, 0, &[]);
    }
}

extern "C" fn run(errand: &Errand) {
    match (&errand.task, &errand.block) {
        // SAFETY: the copy into the block is before this function in its stream, and the next one after it.
        (Task::Send, Some(block)) => errand.outbox.send(Notice::Data, errand.id, 0, unsafe { block.bytes() }),
        (&Task::Fetch(address, len), _) => {
            let bytes = errand.outbox.ask(errand.id);
            // SAFETY: the block is kept for the copy that follows this function in its stream.
            unsafe { (address as *mut u8).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len().min(len)) };
        }
        _ => drop(errand.outbox.ask(errand.id)),
    }
}

extern "C" fn run_once(errand: Box<Errand>) {
    run(&errand);
}

extern "C" fn release(_: Box<Errand>) {}

impl Errand {
    fn new(call: &Call, id: u32, task: Task, block: Option<Block>) -> *mut Self {
        Box::into_raw(Box::new(Self { outbox: call.session.outbox.clone(), id, task, block }))
    }

    /// It then lasts as long as the graph, its instances and their launches.
    fn give(errand: *mut Self, graph: Raw) -> Result {
        let object = get!(cuUserObjectCreate(errand, release as extern "C" fn(_), 1u32, 1u32) as Raw)?;
        call!(cuGraphRetainUserObject(graph, object, 1u32, 1u32))
    }

    /// If it fails, the errand is lost, and the client keeps its own record until the context ends.
    fn queue(errand: *mut Self, stream: Stream, graph: Option<Raw>) -> Result {
        let Some(graph) = graph else {
            return call!(cuLaunchHostFunc(stream.0, run_once as extern "C" fn(_), errand));
        };
        Self::give(errand, graph)?;
        call!(cuLaunchHostFunc(stream.0, run as extern "C" fn(&Self), errand))
    }
}

pub fn host_function(call: &mut Call, stream: Stream, errand: u32) -> Result {
    call.context()?;
    let graph = capturing_graph(stream)?;
    Errand::queue(Errand::new(call, errand, Task::Run, None), stream, graph)
}

pub fn keep_with_graph(call: &mut Call, graph: Graph, errand: u32) -> Result {
    Errand::give(Errand::new(call, errand, Task::Run, None), graph.raw)
}

/// An upload whose bytes came with the call.
pub fn upload(call: &mut Call, stream: Stream, to: Rows, bytes: Bytes) -> Result {
    ensure(bytes.len() == to.bytes(), Error::INVALID_VALUE)?;
    ensure(capturing_graph(stream)?.is_none(), Error::STREAM_CAPTURE_UNSUPPORTED)?;
    let block = stage(call, stream, to, None)?;
    // SAFETY: the block is new.
    unsafe { block.fill(bytes) };
    copy_rows(to, packed(&block, to), stream)?;
    hand_over(call, stream, block, None)
}

/// An upload that asks for its bytes when the stream comes to it.
pub fn fetch(call: &mut Call, stream: Stream, to: Rows, errand: u32) -> Result {
    let graph = capturing_graph(stream)?;
    let block = stage(call, stream, to, graph)?;
    let (from, task) = (packed(&block, to), Task::Fetch(block.address(), block.len));
    let (kept, single) = if graph.is_some() { (Some(block), None) } else { (None, Some(block)) };
    let queued = Errand::queue(Errand::new(call, errand, task, kept), stream, graph);
    let copied = queued.and_then(|()| copy_rows(to, from, stream));
    copied.and(single.map_or(Ok(()), |block| hand_over(call, stream, block, None)))
}

/// With no rows, it only tells the client that the stream has come so far.
pub fn download(call: &mut Call, stream: Stream, from: Rows, errand: u32) -> Result {
    let graph = capturing_graph(stream)?;
    let block = stage(call, stream, from, graph)?;
    copy_rows(packed(&block, from), from, stream)?;
    match graph {
        Some(_) => Errand::queue(Errand::new(call, errand, Task::Send, Some(block)), stream, graph),
        None => hand_over(call, stream, block, Some(errand)),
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
