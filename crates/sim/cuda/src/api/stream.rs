//! Streams, their waits and writes, host functions, and the status of a capture.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::SeqCst};

use super::context::PRIORITIES;
use crate::abi::{Handle, Out, rights};
use crate::capture;
use crate::context::Context;
use crate::driver::Driver;
use crate::error::{Error, Result, ensure};
use crate::graph::{Contents, Graph};
use crate::memory::{Kind, Region, Span};
use crate::stream::{Capture, NON_BLOCKING, poll_until, readiness};

/// With driver 580, making a context's 36th stream, and every 43rd after it, waits for the whole context. Few tests reach
/// those, so while a stream waits on a value, making any past this many does too.
const MANY_STREAMS: usize = 8;

fn create(driver: &Driver, out: Out<Handle>, flags: u32, priority: i32) -> Result {
    let context = driver.current()?;
    ensure(flags <= NON_BLOCKING, Error::INVALID_VALUE)?;
    context.wait_for_copies();
    let count = context.stream_count();
    if (count + 1) % 43 == 36 || (context.queues.is_any_held() && count >= MANY_STREAMS) {
        context.stop_and_drain();
    }
    out.set_with(|| {
        Ok(driver.streams.add(context.new_stream(flags, priority.clamp(PRIORITIES.1, PRIORITIES.0))))
    })
}

/// The word of a stream's wait or write.
struct Word {
    span: Span,
    bytes: u64,
}

impl Word {
    fn new(driver: &Driver, context: &Context, address: u64, bytes: u64, needed: u32) -> Result<Self> {
        ensure(address.is_multiple_of(bytes), Error::INVALID_VALUE)?;
        let allowed = |region: &Region| {
            region.kernel_rights(context) & needed == needed && !matches!(region.kind, Kind::Managed { .. })
        };
        Ok(Self { span: driver.space.span(address, bytes, allowed).ok_or(Error::INVALID_VALUE)?, bytes })
    }

    fn load(&self) -> u64 {
        // SAFETY: the span is checked, aligned and kept mapped by `self`.
        unsafe {
            match self.bytes {
                4 => AtomicU32::from_ptr(self.span.host as *mut _).load(SeqCst).into(),
                _ => AtomicU64::from_ptr(self.span.host as *mut _).load(SeqCst),
            }
        }
    }

    fn store(&self, value: u64) {
        // SAFETY: as in `load`.
        unsafe {
            match self.bytes {
                4 => AtomicU32::from_ptr(self.span.host as *mut _).store(value as u32, SeqCst),
                _ => AtomicU64::from_ptr(self.span.host as *mut _).store(value, SeqCst),
            }
        }
    }
}

fn wait_value(driver: &Driver, stream: Handle, address: u64, bytes: u64, value: u64, flags: u32) -> Result {
    let stream = driver.stream_for_work(stream)?;
    let (context, word) = (stream.context, Word::new(driver, stream.context, address, bytes, rights::READ)?);
    // `CUstreamWaitValue_flags`. The operands are shifted up so that one test serves both widths.
    let holds: fn(u64, u64, u64) -> bool = match flags {
        0 => |seen, value, _| seen.wrapping_sub(value) as i64 >= 0,
        1 => |seen, value, _| seen == value,
        2 => |seen, value, _| seen & value != 0,
        3 => |seen, value, mask| !(seen | value) & mask != 0,
        _ => return Err(Error::INVALID_VALUE),
    };
    let shift = 64 - 8 * bytes;
    let reached = move || holds(word.load() << shift, value << shift, u64::MAX << shift);
    stream.submit(move || context.queues.hold_during(|| poll_until(context, &reached))).map(drop)
}

fn write_value(driver: &'static Driver, stream: Handle, address: u64, bytes: u64, value: u64) -> Result {
    let stream = driver.stream_for_work(stream)?;
    let (from, word) =
        (stream.context.gpu, Word::new(driver, stream.context, address, bytes, rights::READ_WRITE)?);
    let write = move || {
        if !word.span.region.gpu().is_some_and(|to| driver.ledger.loses_writes(from, to)) {
            word.store(value);
        }
        Ok(())
    };
    stream.submit(write).map(drop)
}

api! {
    fn cuStreamCreate(out: Out<Handle>, flags: u32) |driver| {
        create(driver, out, flags, 0)
    }

    fn cuStreamCreateWithPriority(out: Out<Handle>, flags: u32, priority: i32) |driver| {
        create(driver, out, flags, priority)
    }

    fn cuStreamDestroy_v2(stream: Handle) |driver| {
        driver.streams.remove(stream).map(|stream| stream.context.wait_for_copies())
    }

    fn cuStreamGetCtx | cuStreamGetCtx_ptsz(stream: Handle, context: Out<Handle>) |driver| {
        context.set(driver.stream(stream)?.context.handle)
    }

    fn cuStreamGetCtx_v2 | cuStreamGetCtx_v2_ptsz(
        stream: Handle, context: Out<Handle>, green: Out<Handle>,
    ) |driver| {
        context.set_optional(driver.stream(stream)?.context.handle);
        green.set_optional(0);
        Ok(())
    }

    fn cuStreamGetDevice | cuStreamGetDevice_ptsz(stream: Handle, device: Out<i32>) |driver| {
        device.set(driver.stream(stream)?.context.ordinal)
    }

    fn cuStreamGetId | cuStreamGetId_ptsz(stream: Handle, id: Out<u64>) |driver| {
        id.set(driver.stream(stream)?.id)
    }

    fn cuStreamGetFlags | cuStreamGetFlags_ptsz(stream: Handle, flags: Out<u32>) |driver| {
        flags.set(driver.stream(stream)?.flags)
    }

    fn cuStreamGetPriority | cuStreamGetPriority_ptsz(stream: Handle, priority: Out<i32>) |driver| {
        priority.set(driver.stream(stream)?.priority)
    }

    fn cuStreamQuery | cuStreamQuery_ptsz(stream: Handle) |driver| {
        let stream = driver.stream(stream)?;
        let idle = stream.outstanding()?.is_empty();
        stream.context.check().and_then(|()| readiness(idle))
    }

    fn cuStreamSynchronize | cuStreamSynchronize_ptsz(stream: Handle) |driver| {
        driver.stream(stream)?.synchronize()
    }

    fn cuLaunchHostFunc | cuLaunchHostFunc_ptsz(
        stream: Handle, function: Option<unsafe extern "C" fn(usize)>, data: usize,
    ) |driver| {
        let function = function.ok_or(Error::INVALID_VALUE)?;
        let call = move || {
            // SAFETY: the caller gave this function and its argument to be called on a thread of ours.
            unsafe { function(data) };
            Ok(())
        };
        driver.stream_for_work(stream)?.submit(call).map(drop)
    }

    fn cuStreamWaitValue32_v2 | cuStreamWaitValue32_v2_ptsz(
        stream: Handle, at: u64, value: u32, flags: u32,
    ) |driver| {
        wait_value(driver, stream, at, 4, value.into(), flags)
    }

    fn cuStreamWaitValue64_v2 | cuStreamWaitValue64_v2_ptsz(
        stream: Handle, at: u64, value: u64, flags: u32,
    ) |driver| {
        wait_value(driver, stream, at, 8, value, flags)
    }

    fn cuStreamWriteValue32_v2 | cuStreamWriteValue32_v2_ptsz(
        stream: Handle, at: u64, value: u32, _flags: u32,
    ) |driver| {
        write_value(driver, stream, at, 4, value.into())
    }

    fn cuStreamWriteValue64_v2 | cuStreamWriteValue64_v2_ptsz(
        stream: Handle, at: u64, value: u64, _flags: u32,
    ) |driver| {
        write_value(driver, stream, at, 8, value)
    }

    fn cuStreamBeginCapture_v2 | cuStreamBeginCapture_v2_ptsz(stream: Handle, mode: u32) |driver| {
        let graph = Graph::new();
        capture::begin(driver.stream(stream)?, mode, graph.clone())?;
        driver.graphs.insert(graph.handle, graph);
        Ok(())
    }

    fn cuStreamEndCapture | cuStreamEndCapture_ptsz(stream: Handle, graph: Out<Handle>) |driver| {
        graph.set_optional(0);
        let (captured, result) = capture::end(&driver.stream(stream)?)?;
        let result = result.and_then(|()| graph.set(captured.handle));
        if result.is_err() {
            *driver.graphs.remove(captured.handle)?.contents.lock() = Contents::default();
        }
        result
    }

    fn cuStreamGetCaptureInfo_v2 | cuStreamGetCaptureInfo_v2_ptsz(
        stream: Handle, status: Out<u32>, id: Out<u64>, graph: Out<Handle>, _nodes: usize, count: Out<usize>,
    ) |driver| {
        let stream = driver.stream(stream)?;
        status.set(capture::status(&stream)? as u32)?;
        if let Some(captured) = stream.graph().filter(|_| stream.capture() == Capture::Active) {
            id.set_optional(captured.handle as u64);
            graph.set_optional(captured.handle);
            count.set_optional(0);
        }
        Ok(())
    }

    fn cuStreamIsCapturing | cuStreamIsCapturing_ptsz(stream: Handle, status: Out<u32>) |driver| {
        status.set(capture::status(&driver.stream(stream)?)? as u32)
    }

    fn cuThreadExchangeStreamCaptureMode(mode: Out<u32>) |_driver| {
        // SAFETY: this argument also brings the new mode in.
        mode.set(capture::exchange_mode(unsafe { mode.get() }?)?)
    }

    fn cuFlushGPUDirectRDMAWrites(target: u32, scope: u32) |driver| {
        driver.current()?;
        ensure(target == 0 && matches!(scope, 100 | 200), Error::INVALID_VALUE)
    }

}
