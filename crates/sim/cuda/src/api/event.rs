//! Events, within a process and between processes.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use parking_lot::Mutex;

use crate::abi::{Handle, Opaque, Out};
use crate::context::Context;
use crate::driver::Driver;
use crate::error::{Error, Result, ensure};
use crate::graph::Graph;
use crate::ledger::{Block, Purpose};
use crate::memory::{Mapping, PAGE};
use crate::stream::{Capture, Marker, poll_until, readiness};

/// `CUevent_flags`.
const DISABLE_TIMING: u32 = 2;
const INTERPROCESS: u32 = 4;
const ALL_FLAGS: u32 = 7;

pub struct Event {
    pub context: &'static Context,
    timed: bool,
    last: Mutex<Option<Record>>,
    shared: Option<Arc<Shared>>,
}

#[derive(Clone)]
struct Record {
    marker: Marker,
    time: Option<Arc<OnceLock<Instant>>>,
    /// The graph that its stream was capturing.
    captured: Option<Arc<Graph>>,
}

/// The state of an interprocess event.
struct Shared {
    block: Block,
    mapping: Mapping,
}

#[repr(C)]
struct Counts {
    recorded: AtomicU64,
    completed: AtomicU64,
}

impl Shared {
    fn new(block: Block) -> Result<Arc<Self>> {
        Ok(Arc::new(Self { mapping: block.map()?, block }))
    }

    fn counts(&self) -> &Counts {
        // SAFETY: the mapping is a whole page, starts as zeros and lives as long as `self`.
        unsafe { &*(self.mapping.address() as *const Counts) }
    }

    /// Tells whether the latest record, as of now, has completed.
    fn watch(self: &Arc<Self>) -> impl Fn() -> bool + use<> {
        let (shared, target) = (self.clone(), self.counts().recorded.load(SeqCst));
        move || shared.counts().completed.load(SeqCst) >= target
    }
}

impl Event {
    fn marker(&self) -> Option<Marker> {
        self.last.lock().as_ref().map(|record| record.marker.clone())
    }

    /// Whether its last record was in a capture, if it has one.
    fn is_captured(&self) -> Option<bool> {
        self.last.lock().as_ref().map(|record| record.captured.is_some())
    }

    fn time(&self) -> Result<Instant> {
        let time = self.last.lock().clone().and_then(|record| record.time).ok_or(Error::INVALID_HANDLE)?;
        time.get().copied().ok_or(Error::NOT_READY)
    }
}

fn record(driver: &Driver, event: Handle, stream: Handle) -> Result {
    let (event, stream) = (driver.events.get(event)?, driver.stream(stream)?);
    ensure(event.context == stream.context, Error::INVALID_HANDLE)?;
    if let Some(shared) = event.shared.clone() {
        let number = shared.counts().recorded.fetch_add(1, SeqCst) + 1;
        let complete = move || {
            shared.counts().completed.fetch_max(number, SeqCst);
            Ok(())
        };
        return stream.submit_once(complete).map(drop);
    }
    let time = event.timed.then(|| Arc::new(OnceLock::new()));
    let marker = match time.clone() {
        Some(time) => stream.submit(move || {
            time.get_or_init(Instant::now);
            Ok(())
        }),
        None => stream.mark(),
    }?;
    *event.last.lock() = Some(Record { marker, time, captured: stream.graph() });
    Ok(())
}

fn elapsed(driver: &Driver, milliseconds: Out<f32>, start: Handle, end: Handle) -> Result {
    let (start, end) = (driver.events.get(start)?.time()?, driver.events.get(end)?.time()?);
    // One of the two differences saturates to zero.
    milliseconds.set(((end - start).as_secs_f32() - (start - end).as_secs_f32()) * 1e3)
}

api! {
    fn cuEventCreate(out: Out<Handle>, flags: u32) |driver| {
        let (context, timed, interprocess) =
            (driver.current()?, flags & DISABLE_TIMING == 0, flags & INTERPROCESS != 0);
        context.wait_while_stopped();
        context.wait_for_copies();
        ensure(flags <= ALL_FLAGS && !(timed && interprocess), Error::INVALID_VALUE)?;
        let share = || Shared::new(driver.ledger.allocate(Purpose::Event, context.gpu, PAGE)?);
        let event =
            Event { context, timed, last: Mutex::default(), shared: interprocess.then(share).transpose()? };
        out.set_with(|| Ok(driver.events.add(Arc::new(event))))
    }

    fn cuEventDestroy_v2(event: Handle) |driver| {
        driver.current().iter().for_each(|context| context.wait_for_copies());
        driver.events.remove(event).map(drop)
    }

    fn cuEventRecord | cuEventRecord_ptsz(event: Handle, stream: Handle) |driver| {
        record(driver, event, stream)
    }

    fn cuEventRecordWithFlags | cuEventRecordWithFlags_ptsz(
        event: Handle, stream: Handle, _flags: u32,
    ) |driver| {
        record(driver, event, stream)
    }

    fn cuEventQuery(event: Handle) |driver| {
        let event = driver.events.get(event)?;
        ensure(event.is_captured() != Some(true), Error::CAPTURED_EVENT)?;
        let complete = match &event.shared {
            Some(shared) => shared.watch()(),
            None => event.marker().is_none_or(|marker| marker.is_reached()),
        };
        event.context.check().and_then(|()| readiness(complete))
    }

    fn cuEventSynchronize(event: Handle) |driver| {
        let event = driver.events.get(event)?;
        match &event.shared {
            Some(shared) => poll_until(event.context, shared.watch())?,
            None => event.marker().iter().for_each(Marker::wait),
        }
        event.context.check()
    }

    fn cuStreamWaitEvent | cuStreamWaitEvent_ptsz(stream: Handle, event: Handle, _flags: u32) |driver| {
        let (stream, event) = (driver.stream(stream)?, driver.events.get(event)?);
        let context = stream.context;
        stream.check_legacy_use()?;
        if stream.capture() != Capture::None && event.is_captured() == Some(false) {
            stream.swap_capture(Capture::Invalidated);
            return Err(Error::STREAM_CAPTURE_ISOLATION);
        }
        if let Some(Record { marker, captured: Some(graph), .. }) = event.last.lock().clone() {
            return crate::capture::follow(&stream, &marker.stream, &graph);
        }
        match event.shared.as_ref().map(Shared::watch) {
            Some(complete) => stream.submit_once(move || poll_until(context, complete)).map(drop),
            None => event.marker().map_or(Ok(()), |marker| stream.follow(marker)),
        }
    }

    fn cuEventElapsedTime(milliseconds: Out<f32>, start: Handle, end: Handle) |driver| {
        elapsed(driver, milliseconds, start, end)
    }

    fn cuEventElapsedTime_v2(milliseconds: Out<f32>, start: Handle, end: Handle) |driver| {
        elapsed(driver, milliseconds, start, end)
    }

    fn cuIpcGetEventHandle(ticket: Out<Opaque>, event: Handle) |driver| {
        ticket.set(
            driver.events.get(event)?.shared.as_ref().ok_or(Error::INVALID_HANDLE)?.block.ticket([0; 3])?,
        )
    }

    fn cuIpcOpenEventHandle(out: Out<Handle>, ticket: Opaque) |driver| {
        let (context, (block, _)) = (driver.current()?, driver.ledger.redeem(ticket, Purpose::Event)?);
        ensure(!block.was_made_here(), Error::INVALID_CONTEXT)?;
        let event =
            Event { context, timed: false, last: Mutex::default(), shared: Some(Shared::new(block)?) };
        out.set_with(|| Ok(driver.events.add(Arc::new(event))))
    }
}
