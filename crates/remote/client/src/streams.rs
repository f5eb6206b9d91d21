//! Which stream a handle means, and waiting for streams.

use std::cell::RefCell;
use std::sync::atomic::Ordering::SeqCst;

use gpulane_abi::error::{Error, Result, ensure};
use gpulane_abi::pointers::Out;
use gpulane_remote_protocol::kind::STREAM;
use gpulane_remote_protocol::wire::Reader;

use crate::arguments::{Gone, New};
use crate::context::{self, Context};
use crate::export::PER_THREAD;
use crate::memory::pool;
use crate::{calls, handles};

/// `CU_STREAM_LEGACY` and `CU_STREAM_PER_THREAD`.
const LEGACY: u64 = 1;
const THREADS_OWN: u64 = 2;

/// A stream as the program names it.
#[repr(transparent)]
#[derive(Clone, Copy, PartialEq)]
pub struct Stream(pub u64);

/// A stream whose handle means the same on every thread.
#[derive(Clone, Copy, PartialEq)]
pub struct Queue {
    pub context: &'static Context,
    pub stream: Stream,
}

/// A thread's default streams, by the id of their context. They behave as any blocking stream does.
struct ThreadStreams(Vec<(u32, u64)>);

impl Drop for ThreadStreams {
    fn drop(&mut self) {
        self.0.iter().for_each(|&(_, stream)| _ = calls::cuStreamDestroy_v2(Gone(stream)));
    }
}

thread_local! {
    static THREAD_STREAMS: RefCell<ThreadStreams> = const { RefCell::new(ThreadStreams(Vec::new())) };
}

/// Runs `call` with this context as the thread's.
pub fn within<T>(context: &'static Context, call: impl FnOnce() -> T) -> T {
    let outer = context::CURRENT.replace(Some(context));
    (call(), context::CURRENT.set(outer)).0
}

fn threads_own(context: &'static Context) -> Result<Queue> {
    let find = |streams: &RefCell<ThreadStreams>| {
        let (id, streams) = (context.check()?, &mut streams.borrow_mut().0);
        if let Some(&(_, stream)) = streams.iter().find(|known| known.0 == id) {
            return Ok(stream);
        }
        let create = |place| within(context, || calls::cuStreamCreate(New(place), 0));
        Out::collect(create).inspect(|&stream| streams.push((id, stream)))
    };
    // A thread that is ending has only the legacy stream, which waits for its own.
    Ok(Queue { context, stream: Stream(THREAD_STREAMS.try_with(find).unwrap_or(Ok(context.handle))?) })
}

impl Stream {
    pub const DEFAULT: Self = Self(0);

    pub fn resolve(self) -> Result<Queue> {
        self.resolve_in(context::current)
    }

    /// A default stream is that of `context`.
    pub fn resolve_in(self, context: impl FnOnce() -> Result<&'static Context>) -> Result<Queue> {
        match self.0 {
            0 if PER_THREAD.get() => threads_own(context()?),
            THREADS_OWN => threads_own(context()?),
            0 | LEGACY => context().map(Queue::legacy),
            handle => {
                let context =
                    handles::owner(handle, STREAM).or_else(|_| handles::owner(handle, handles::CONTEXT))?;
                Ok(Queue { context, stream: self })
            }
        }
    }
}

impl Queue {
    pub fn legacy(context: &'static Context) -> Self {
        Self { context, stream: Stream(context.handle) }
    }

    /// The session's name for it.
    pub fn id(self) -> u64 {
        if self.stream.0 == self.context.handle { 0 } else { self.stream.0 }
    }

    /// `CUstreamCaptureStatus`, and the capture's id. PyTorch asks before most allocations.
    pub fn capture(self) -> Result<[u64; 2]> {
        self.context.check()?;
        if !self.context.device.link.is_capturing() {
            Ok([0; 2])
        } else {
            Reader(&calls::capture_info(self.stream)?).take()
        }
    }

    pub fn is_capturing(self) -> Result<bool> {
        self.capture().map(|[status, _]| status != 0)
    }

    /// For what cannot be captured.
    pub fn refuse_capture(self, what: &str) -> Result {
        if self.is_capturing()? {
            crate::report::unsupported(format_args!("capturing {what}"));
            self.spoil_capture();
            return Err(Error::STREAM_CAPTURE_UNSUPPORTED);
        }
        Ok(())
    }

    /// The driver takes this question as the end of a capture.
    pub fn spoil_capture(self) {
        let _ = calls::cuStreamQuery(self.stream);
    }

    /// A copy to pageable memory waits, and programs then synchronise too. The second wait costs no round trip.
    pub fn synchronize(self) -> Result {
        let (activity, mark) = (&self.context.device.link.activity, pool::mark());
        let before = activity.load(SeqCst);
        if self.context.memo.lock().idle == (self.stream.0, before) {
            self.context.check().and_then(|_| self.context.take_deferred())?;
        } else {
            calls::cuStreamSynchronize(self.stream)?;
            // Its own call and reply count too.
            self.context.memo.lock().idle = (self.stream.0, before + 2);
        }
        pool::settle(mark, |freed_on| freed_on == self)
    }
}

pub fn synchronize(context: &'static Context) -> Result {
    let mark = pool::mark();
    ensure(context.id() != 0, Error::CONTEXT_IS_DESTROYED)?;
    within(context, calls::cuCtxSynchronize)?;
    pool::settle(mark, |freed_on| freed_on.context == context)
}
