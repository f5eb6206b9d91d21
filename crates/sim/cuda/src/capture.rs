//! The graph captures that are open, and the calls of any thread that spoil them.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use parking_lot::Mutex;

use crate::context::Context;
use crate::error::{Error, Result, ensure};
use crate::graph::Graph;
use crate::stream::{Capture, NON_BLOCKING, Stream};

/// `CUstreamCaptureMode`.
const GLOBAL: u32 = 0;
const RELAXED: u32 = 2;

/// What cuda.h calls "potentially unsafe" and does not list. These were refused by driver 580.
const UNSAFE_CALLS: &str = "cuEventQuery cuEventSynchronize cuStreamQuery cuStreamSynchronize cuMemAlloc_v2 \
    cuMemAllocPitch_v2 cuMemAllocManaged cuMemFree_v2 cuMemHostAlloc cuMemAllocHost_v2 cuMemFreeHost \
    cuMemHostRegister_v2 cuMemHostUnregister cuModuleUnload cuMemPoolCreate cuMemPoolDestroy \
    cuGraphInstantiateWithFlags";

struct Open {
    stream: Arc<Stream>,
    mode: u32,
    thread: libc::pthread_t,
    graph: Arc<Graph>,
    /// For a stream that was forked from the capture: whether another has waited for all its work since.
    has_joined: Option<bool>,
}

static OPEN: Mutex<Vec<Open>> = Mutex::new(Vec::new());
/// Saves every call the lock while nothing is captured.
static ANY_OPEN: AtomicBool = AtomicBool::new(false);

thread_local!(static THREAD_MODE: Cell<u32> = const { Cell::new(GLOBAL) });

fn this_thread() -> libc::pthread_t {
    // SAFETY: it takes no argument and cannot fail.
    unsafe { libc::pthread_self() }
}

pub fn exchange_mode(mode: u32) -> Result<u32> {
    ensure(mode <= RELAXED, Error::INVALID_VALUE).map(|()| THREAD_MODE.replace(mode))
}

pub fn begin(stream: Arc<Stream>, mode: u32, graph: Arc<Graph>) -> Result {
    ensure(mode <= RELAXED, Error::INVALID_VALUE)?;
    ensure(!stream.is_legacy(), Error::STREAM_CAPTURE_UNSUPPORTED)?;
    ensure(stream.capture() == Capture::None, Error::ILLEGAL_STATE)?;
    stream.capture_into(Some(graph.clone()));
    let mut open = OPEN.lock();
    open.push(Open { stream, mode, thread: this_thread(), graph, has_joined: None });
    ANY_OPEN.store(true, SeqCst);
    Ok(())
}

/// Has `stream` wait for an event that `from` recorded while it was capturing `graph`. That forks it, or joins `from`.
pub fn follow(stream: &Arc<Stream>, from: &Arc<Stream>, graph: &Arc<Graph>) -> Result {
    let mut open = OPEN.lock();
    let source =
        open.iter_mut().find(|open| Arc::ptr_eq(&open.stream, from) && Arc::ptr_eq(&open.graph, graph));
    let source = source.ok_or(Error::INVALID_VALUE)?;
    match stream.graph() {
        Some(own) if !Arc::ptr_eq(&own, graph) => return Err(Error::STREAM_CAPTURE_MERGE),
        Some(_) => source.has_joined = source.has_joined.map(|has| has || !Arc::ptr_eq(stream, from)),
        None => {
            ensure(!stream.is_legacy(), Error::STREAM_CAPTURE_IMPLICIT)?;
            stream.capture_into(Some(graph.clone()));
            let fork =
                Open { stream: stream.clone(), graph: graph.clone(), has_joined: Some(false), ..*source };
            open.push(fork);
        }
    }
    Ok(())
}

/// Ends the capture that began on `stream`. Returns its graph, and whether that is valid.
pub fn end(stream: &Arc<Stream>) -> Result<(Arc<Graph>, Result)> {
    let mut open = OPEN.lock();
    let origin = open.iter().find(|open| Arc::ptr_eq(&open.stream, stream)).ok_or(Error::ILLEGAL_STATE)?;
    ensure(origin.has_joined.is_none(), Error::STREAM_CAPTURE_UNMATCHED)?;
    let (graph, mut result) = (origin.graph.clone(), Ok(()));
    for ended in open.extract_if(.., |open| Arc::ptr_eq(&open.graph, &graph)) {
        let is_valid = ended.stream.capture_into(None) == Capture::Active;
        result = ensure(is_valid, Error::STREAM_CAPTURE_INVALIDATED)
            .and(result)
            .and(ensure(ended.has_joined != Some(false), Error::STREAM_CAPTURE_UNJOINED));
    }
    ANY_OPEN.store(!open.is_empty(), SeqCst);
    Ok((graph, result))
}

/// Invalidates the captures that a call conflicts with, and fails with `error` if there are any.
fn spoil(conflicts: impl Fn(&Open) -> bool, error: Error) -> Result {
    if !ANY_OPEN.load(SeqCst) {
        return Ok(());
    }
    let open = OPEN.lock();
    let spoiled = open.iter().filter(|open| conflicts(open));
    ensure(spoiled.inspect(|open| _ = open.stream.swap_capture(Capture::Invalidated)).count() == 0, error)
}

/// A thread that is not in relaxed mode may make no unsafe call during a capture of its own that is not relaxed. In
/// global mode it may make none during another thread's global capture either.
pub fn check_unsafe_call() -> Result {
    let mode = THREAD_MODE.get();
    let conflicts = |open: &Open| match open.thread == this_thread() {
        true => mode != RELAXED && open.mode != RELAXED,
        false => mode == GLOBAL && open.mode == GLOBAL,
    };
    spoil(conflicts, Error::STREAM_CAPTURE_UNSUPPORTED)
}

pub fn check_call(name: &str) -> Result {
    let is_unsafe = ANY_OPEN.load(SeqCst) && UNSAFE_CALLS.split_whitespace().any(|known| known == name);
    if is_unsafe { check_unsafe_call() } else { Ok(()) }
}

/// Waiting for a whole context includes its capturing streams, whatever the modes.
pub fn check_context_wait(context: &Context) -> Result {
    spoil(|open| open.stream.context == context, Error::STREAM_CAPTURE_UNSUPPORTED)
}

fn joins_legacy_stream(open: &Open, context: &Context) -> bool {
    open.stream.context == context && open.stream.flags & NON_BLOCKING == 0
}

/// Using the legacy stream makes it depend on every blocking stream, a capturing one too.
pub fn check_legacy_use(context: &Context) -> Result {
    spoil(|open| joins_legacy_stream(open, context), Error::STREAM_CAPTURE_IMPLICIT)
}

/// A stream's status. It fails, but spoils nothing, if [`check_legacy_use`] would.
pub fn status(stream: &Arc<Stream>) -> Result<Capture> {
    let is_blocked =
        stream.is_legacy() && OPEN.lock().iter().any(|open| joins_legacy_stream(open, stream.context));
    ensure(!is_blocked, Error::STREAM_CAPTURE_IMPLICIT).map(|()| stream.capture())
}
