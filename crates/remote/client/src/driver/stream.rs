//! Streams, events and host functions.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use gpulane_abi::error::{Error, Result, ensure};
use gpulane_abi::pointers::Out;
use gpulane_remote_protocol::wire::Rows;

use crate::arguments::{Event, PeerEvent, Varying};
use crate::errands::{self, Task};
use crate::memory::{self, Claim, Place, pool};
use crate::streams::{Queue, Stream};
use crate::{calls, capture};

pub type HostFunction = Option<unsafe extern "C" fn(usize)>;
pub type Callback = Option<unsafe extern "C" fn(Stream, u32, usize)>;

fn run_on_host(
    stream: Queue,
    even_on_failure: bool,
    function: impl Fn(u32) + Send + Sync + 'static,
) -> Result {
    let task = Task::Run(Arc::new(function), even_on_failure);
    errands::add(stream.context, task, |id| calls::host_function(stream.stream, id)).map(drop)
}

/// Whether a word of this size is in pinned memory, rather than on the stream's GPU.
fn is_on_host(stream: Queue, word: u64, size: usize) -> Result<bool> {
    ensure(word.is_multiple_of(size as u64), Error::INVALID_VALUE)?;
    match memory::locate(Rows::flat(word, size), Claim::Device)? {
        Place::Device(owner) => {
            ensure(owner.device.shares_server_with(stream.context.device), Error::INVALID_VALUE)
                .map(|()| false)
        }
        _ => Ok(true),
    }
}

fn write_value(
    stream: Stream,
    word: u64,
    size: usize,
    value: u64,
    on_gpu: impl FnOnce() -> Result<Vec<u8>>,
) -> Result {
    let queue = stream.resolve()?;
    if !is_on_host(queue, word, size)? {
        return on_gpu().map(drop);
    }
    let task = Task::Store(Rows::flat(word, size), value);
    errands::add(queue.context, task, |id| calls::download(stream, Rows::flat(0, 0), id)).map(drop)
}

/// A wait for a word of the host is an errand that watches it.
fn wait_value(
    stream: Stream,
    word: u64,
    size: usize,
    value: u64,
    flags: u32,
    on_gpu: impl FnOnce() -> Result<Vec<u8>>,
) -> Result {
    let queue = stream.resolve()?;
    if !is_on_host(queue, word, size)? {
        queue.context.device.link.has_gates.store(true, Relaxed);
        return on_gpu().map(drop);
    }
    // In the top bits, the words of both sizes wrap and compare alike.
    let (shift, condition) = (64 - 8 * size, flags & 3);
    let is_met = move || {
        // SAFETY: it is an aligned word of pinned memory, whose free waits for this function.
        let seen = unsafe {
            if size == 4 {
                (word as *const u32).read_volatile().into()
            } else {
                (word as *const u64).read_volatile()
            }
        };
        match condition {
            0 => (seen.wrapping_sub(value) << shift) as i64 >= 0,
            1 => seen == value,
            2 => seen & value != 0,
            _ => !(seen | value) << shift != 0,
        }
    };
    let watch = move |_| {
        while queue.context.check().is_ok() && !is_met() {
            std::thread::sleep(Duration::from_micros(20));
        }
    };
    let task = Task::Run(Arc::new(watch), false);
    errands::add(queue.context, task, |id| calls::fetch(stream, Rows::flat(0, 0), id)).map(drop)
}

driver! {
    fn cuStreamSynchronize[ptsz](stream: Stream) {
        capture::forbid().and_then(|()| stream.resolve()?.synchronize())
    }

    fn cuStreamQuery[ptsz](stream: Stream) {
        let (stream, mark) = (stream.resolve()?, pool::mark());
        capture::forbid().and_then(|()| calls::cuStreamQuery(stream.stream))?;
        pool::settle(mark, |freed_on| freed_on == stream)
    }

    fn cuStreamGetCtx[ptsz](stream: Stream, context: Out<u64>) {
        context.set(stream.resolve()?.context.handle)
    }

    fn cuStreamGetCtx_v2[ptsz](stream: Stream, context: Out<u64>, green: Out<u64>) {
        green.set_optional(0);
        cuStreamGetCtx(stream, context)
    }

    fn cuStreamGetGreenCtx(stream: Stream, green: Out<u64>) {
        stream.resolve().and_then(|_| green.set(0))
    }

    fn cuStreamGetDevice[ptsz](stream: Stream, device: Out<i32>) {
        device.set(stream.resolve()?.context.device.ordinal)
    }

    fn cuStreamGetId[ptsz](stream: Stream, id: Out<u64>) {
        id.set(stream.resolve()?.stream.0)
    }

    fn cuStreamWaitEvent[ptsz](stream: Stream, event: Event, flags: u32) {
        let queue = stream.resolve()?;
        if event.context()?.device.shares_server_with(queue.context.device) {
            return calls::cuStreamWaitEvent(stream, PeerEvent(event), flags).map(drop);
        }
        // The calling thread waits in the stream's place, so that no server can be left waiting for a lost one.
        queue.refuse_capture("a wait for another server's event")?;
        calls::cuEventSynchronize(event).map(drop)
    }

    fn cuEventSynchronize(event: Event) {
        capture::forbid().and_then(|()| calls::cuEventSynchronize(event)).map(drop)
    }

    fn cuEventQuery(event: Event) {
        capture::forbid().and_then(|()| calls::cuEventQuery(event)).map(drop)
    }

    fn cuEventElapsedTime_v2(milliseconds: Out<f32>, start: Event, end: Event) {
        calls::cuEventElapsedTime(milliseconds, start, end).map(drop)
    }

    fn cuLaunchHostFunc[ptsz](stream: Stream, function: HostFunction, data: usize) {
        let function = function.ok_or(Error::INVALID_VALUE)?;
        // SAFETY: the program gave it to be called so.
        run_on_host(stream.resolve()?, false, move |_| unsafe { function(data) })
    }

    fn cuStreamAddCallback[ptsz](stream: Stream, function: Callback, data: usize, flags: u32) {
        let (function, queue) =
            (function.filter(|_| flags == 0).ok_or(Error::INVALID_VALUE)?, stream.resolve()?);
        queue.refuse_capture("cuStreamAddCallback")?;
        // SAFETY: the program gave it to be called so.
        run_on_host(queue, true, move |status| unsafe { function(stream, status, data) })
    }

    fn cuStreamWriteValue32_v2[ptsz](stream: Stream, word: u64, value: u32, flags: u32) {
        let on_gpu = || calls::cuStreamWriteValue32_v2(stream, Varying(word), Varying(value), flags);
        write_value(stream, word, 4, value.into(), on_gpu)
    }

    fn cuStreamWriteValue64_v2[ptsz](stream: Stream, word: u64, value: u64, flags: u32) {
        write_value(stream, word, 8, value, || {
            calls::cuStreamWriteValue64_v2(stream, Varying(word), Varying(value), flags)
        })
    }

    fn cuStreamWaitValue32_v2[ptsz](stream: Stream, word: u64, value: u32, flags: u32) {
        let on_gpu = || calls::cuStreamWaitValue32_v2(stream, Varying(word), Varying(value), flags);
        wait_value(stream, word, 4, value.into(), flags, on_gpu)
    }

    fn cuStreamWaitValue64_v2[ptsz](stream: Stream, word: u64, value: u64, flags: u32) {
        let on_gpu = || calls::cuStreamWaitValue64_v2(stream, Varying(word), Varying(value), flags);
        wait_value(stream, word, 8, value, flags, on_gpu)
    }
}
