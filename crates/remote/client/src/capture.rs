//! The modes of stream capture. They are about the program's threads, which the server does not know, so it captures in
//! relaxed mode and the client forbids what the stricter modes forbid.

use std::cell::Cell;
use std::sync::atomic::Ordering::Relaxed;

use gpulane_abi::error::{Error, Result, ensure};
use gpulane_abi::pointers::Out;
use parking_lot::Mutex;

use crate::arguments::{self, New};
use crate::streams::Queue;
use crate::{calls, client};

/// `CUstreamCaptureMode`.
const GLOBAL: u32 = 0;
const RELAXED: u32 = 2;

#[derive(Clone, Copy)]
struct Capture {
    origin: Queue,
    mode: u32,
    thread: usize,
}

static CAPTURES: Mutex<Vec<Capture>> = Mutex::new(Vec::new());

thread_local! {
    static MODE: Cell<u32> = const { Cell::new(GLOBAL) };
}

fn this_thread() -> usize {
    MODE.with(|mode| std::ptr::from_ref(mode).addr())
}

pub fn exchange_mode(mode: u32) -> Result<u32> {
    ensure(mode <= RELAXED, Error::INVALID_VALUE).map(|()| MODE.replace(mode))
}

pub fn begin(origin: Queue, mode: u32) -> Result {
    ensure(mode <= RELAXED, Error::INVALID_VALUE)?;
    calls::cuStreamBeginCapture_v2(origin.stream, arguments::Relaxed)?;
    origin.context.device.link.captures.fetch_add(1, Relaxed);
    CAPTURES.lock().push(Capture { origin, mode, thread: this_thread() });
    Ok(())
}

pub fn end(origin: Queue, graph: Out<u64>) -> Result {
    let is_foreign = |capture: &Capture| {
        capture.origin == origin && capture.mode != RELAXED && capture.thread != this_thread()
    };
    ensure(!CAPTURES.lock().iter().any(is_foreign), Error::STREAM_CAPTURE_WRONG_THREAD)?;
    let ended = Out::collect(|place| calls::cuStreamEndCapture(origin.stream, New(place)));
    forget(|stream| stream == origin);
    graph.set_optional(ended.unwrap_or(0));
    ended.map(drop)
}

pub fn forget(chosen: impl Fn(Queue) -> bool) {
    for capture in CAPTURES.lock().extract_if(.., |capture| chosen(capture.origin)) {
        capture.origin.context.device.link.captures.fetch_sub(1, Relaxed);
    }
}

/// Before a call that CUDA counts as unsafe during a capture.
pub fn forbid() -> Result {
    client::get()?;
    let forbids = |capture: &&Capture| match (MODE.get(), capture.mode) {
        (RELAXED, _) | (_, RELAXED) => false,
        modes => modes == (GLOBAL, GLOBAL) || capture.thread == this_thread(),
    };
    let spoilt: Vec<_> = CAPTURES.lock().iter().filter(forbids).map(|capture| capture.origin).collect();
    spoilt.iter().for_each(|origin| origin.spoil_capture());
    ensure(spoilt.is_empty(), Error::STREAM_CAPTURE_UNSUPPORTED)
}
