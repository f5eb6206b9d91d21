//! Memory that is registered once, for peers' puts and gets and for any number of our own requests.

use std::fmt;
use std::ops::RangeBounds;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytemuck::Pod;
use cudarc::driver::{CudaView, CudaViewMut};
use parking_lot::Mutex;

use super::core::{Hold, OpBuffer, Rights, State};
use super::key::RemoteKey;
use super::region_slice::RegionSlice;
use super::request::{Failure, Request};
use super::runtime::Shared;
use super::worker::{Worker, give_back};
use crate::memory::{GpuBuffer, Lender, RecvBuffer, RegionHold, SendBuffer, Span};
use crate::{Error, Result, process};

/// How long [`Region::read`] and [`Region::write`] wait for an access by another process, which may be stopped.
const PATIENCE: Duration = Duration::from_secs(1);
/// Between two turns at progressing the workers of this process, which may have no thread to do that.
const TURN: Duration = Duration::from_millis(1);

/// A buffer that peers reach with its [`key`](Self::key), and that our own requests share in [slices](Self::slice).
///
/// Peers may change it at any time, so it is only reached through copies and GPU views. Order your accesses with theirs
/// by messages, such as that of [`put_notify`](crate::Endpoint::put_notify). Dropping it revokes the key, and frees the
/// buffer once no access is in flight.
///
/// ```
/// use gpulane::{Atomic, RemoteKey, Rights};
///
/// # let context = gpulane::Context::host()?;
/// # let (worker, other) = (context.worker()?, context.worker()?);
/// # let peer = other.connect(&worker.address()?)?;
/// let region = worker.register(vec![0u64; 2], Rights::READ_WRITE)?;
/// let key = RemoteKey::from_bytes(&region.key().to_bytes())?;
/// peer.put(vec![40u64], &key, 8).wait()?;
/// assert_eq!(peer.atomic(&key, 8, Atomic::Add(2u64)).wait()?, 40);
/// assert_eq!(region.deregister().wait()?, [0, 42]);
/// # Ok::<(), gpulane::Error>(())
/// ```
pub struct Region<B: RecvBuffer> {
    registration: Registration,
    /// Dropped after the key is revoked.
    request: Request<B>,
    /// One thread at a time holds back peers' accesses.
    copying: Box<Mutex<()>>,
}

struct Registration {
    worker: Worker,
    whole: RegionSlice,
    /// Whether the user wants the buffer back.
    is_awaited: bool,
}

impl Drop for Registration {
    fn drop(&mut self) {
        if process::is_fork() {
            return;
        }
        let (shared, lender, region) = (self.worker.shared(), self.whole.lender(), self.whole.key().region);
        self.worker.regions().remove(&self.whole);
        let (borrowers, mut state) = (lender.close(), shared.lock());
        let hold: RegionHold = Arc::new(InUse(shared.clone(), state.hold_region(region)));
        if self.is_awaited {
            state.await_pins(region);
        }
        state.deregister(region);
        drop(state);
        borrowers.into_iter().for_each(|borrower| borrower.wind_down(lender, &hold, self.is_awaited));
    }
}

/// Keeps the buffer of a deregistered region, for the requests on its slices.
struct InUse(Arc<Shared>, Option<Hold>);

impl Drop for InUse {
    fn drop(&mut self) {
        self.1.take().into_iter().for_each(|hold| self.0.lock().release(hold));
    }
}

/// Lets peers' accesses go on when it is dropped, even by a waker's panic.
struct Resume<'a>(&'a Registration);

impl Drop for Resume<'_> {
    fn drop(&mut self) {
        self.0.worker.shared().lock().end_region_copy(self.0.whole.key().region);
    }
}

impl Worker {
    /// Lets peers reach `buffer`. It first waits for the work that is queued on the buffer.
    ///
    /// A peer on this host that is given a GPU region maps the whole allocation around it.
    pub fn register<B: RecvBuffer>(&self, buffer: B, rights: Rights) -> Result<Region<B>, Failure<B>> {
        let describe = |buffer: &mut B| {
            let mut sink = buffer.sink()?;
            if sink.span.layout.is_some() || sink.lender.is_some() {
                return Err(Error::invalid(
                    "a region must be contiguous, and cannot be a loan or a slice of another",
                ));
            }
            sink.span.event.take().map_or(Ok(()), |event| event.wait())?;
            if let Some(device) = sink.span.device.filter(|_| rights == Rights::READ_WRITE) {
                // A peer's first atomic would otherwise load the kernels with the worker locked.
                device.warm_up();
            }
            Ok(sink)
        };
        let mut registered = None;
        let start = |state: &mut State, sink: OpBuffer| {
            let (span, region) = (sink.span().clone(), process::random());
            let key = RemoteKey { worker: self.id(), region, len: span.len, rights, on_gpu: !span.is_host() };
            let lender = Lender::region(self.shared(), span.is_host());
            registered = Some(RegionSlice::whole(key, lender, span, sink.is_owned()));
            Ok(Some(state.register(region, sink, rights)))
        };
        // SAFETY: `describe` gives the buffer's own sink.
        let request = unsafe { self.post(buffer, describe, give_back, start) };
        let Some(whole) = registered else { return Err(request.into_failure()) };
        self.regions().insert(whole.clone());
        Ok(Region {
            registration: Registration { worker: self.clone(), whole, is_awaited: false },
            request,
            copying: Box::default(),
        })
    }

    /// The `len` bytes at the address `ptr`, if they lie in one of this worker's regions.
    pub fn find_region(&self, ptr: u64, len: usize) -> Option<RegionSlice> {
        process::refuse_fork().ok().and_then(|()| self.regions().find(ptr, len))
    }

    /// Has this worker's peers close their mappings of a GPU buffer's allocation, and then gives the buffer back.
    ///
    /// CUDA leaves it undefined to free memory that another process has mapped. gpulane's own buffers wait for that by
    /// themselves, and one from an arena comes back at once. Call this before freeing other memory that went zero copy, or
    /// drop the request to free the buffer afterwards. It waits for a peer that is stopped, and for a busy one's kernels.
    ///
    /// Cancel-safe: a dropped request goes on, and keeps the buffer until it ends.
    pub fn unmap<B: SendBuffer>(&self, buffer: B) -> Request<B> {
        self.post_source(buffer, give_back, |state, memory| Ok(Some(state.post_unmap(memory))))
    }
}

impl<B: RecvBuffer> Region<B> {
    /// What peers need to reach it.
    pub fn key(&self) -> RemoteKey {
        self.registration.whole.key()
    }

    /// These bytes of it, as a buffer for our own requests.
    pub fn slice(&self, bytes: impl RangeBounds<usize>) -> Result<RegionSlice> {
        self.registration.whole.slice(bytes)
    }

    /// All of it, as such a buffer.
    pub fn as_slice(&self) -> RegionSlice {
        self.registration.whole.clone()
    }

    /// Revokes the key, and cancels the receives into its slices that have no message yet. The request gives the buffer
    /// back once peers' accesses in flight, and the other requests on its slices, have ended. The [plans](crate::Plan) that use it
    /// end too, after the starts that are queued.
    ///
    /// Cancel-safe: the key is revoked at once, and a dropped request frees the buffer in its place.
    pub fn deregister(mut self) -> Request<B> {
        self.registration.is_awaited = true;
        self.request
    }

    /// Copies between a host region at `offset` and `other`, at a moment when no access in flight conflicts.
    ///
    /// # Safety
    /// `other` is valid host memory, in which any bytes are valid unless it `writes` the region.
    unsafe fn copy(&self, offset: usize, other: Span, writes: bool) -> Result<()> {
        process::refuse_fork()?;
        let (Registration { worker, whole, .. }, key) = (&self.registration, self.key());
        if key.on_gpu {
            return Err(Error::invalid("the region is GPU memory; copy from its view"));
        }
        let outside =
            || Error::invalid(format!("{} bytes at {offset} do not fit a region of {}", other.len, key.len));
        let part = whole.span().slice(offset as u64, other.len).ok_or_else(outside)?;
        let (to, from) = if writes { (&part, &other) } else { (&other, &part) };
        let (_turn, mut since) = (self.copying.lock(), None);
        let _resume = Resume(&self.registration);
        let mut begin = |state: &mut State| {
            let patient = since.is_none_or(|since: Instant| since.elapsed() < PATIENCE);
            let may_copy = state.begin_region_copy(key.region, &part, writes, patient);
            if !may_copy {
                since.get_or_insert_with(Instant::now);
            }
            may_copy.then_some(())
        };
        let mut begun = begin(&mut worker.shared().lock());
        while begun.is_none() {
            begun = worker.shared().wait(Some(Instant::now() + TURN), &mut begin, State::watch);
        }
        // SAFETY: both are host memory of this length, and no thread of the worker touches these bytes until `_resume` drops.
        unsafe { to.copy_from(0, from, 0, other.len) };
        Ok(())
    }

    /// Copies from a region in host memory, starting `offset` bytes into it.
    ///
    /// It sees each put whole or not at all, as it waits for those in flight. It waits at most a second for another
    /// process, and not at all for one that has mapped a [`SharedBuffer`](crate::SharedBuffer).
    pub fn read<T: Pod>(&self, offset: usize, into: &mut [T]) -> Result<()> {
        // SAFETY: the slice is borrowed, and any bytes are a valid `Pod`.
        unsafe { self.copy(offset, Span::host(into.as_mut_ptr() as u64, size_of_val(into)), false) }
    }

    /// Copies into a region in host memory, starting `offset` bytes into it.
    ///
    /// A get sees all of it or none, as it waits for the accesses in flight. It waits at most a second for another
    /// process, and not at all for one that has mapped a [`SharedBuffer`](crate::SharedBuffer).
    pub fn write<T: Pod>(&self, offset: usize, from: &[T]) -> Result<()> {
        // SAFETY: the slice is borrowed.
        unsafe { self.copy(offset, bytemuck::cast_slice::<T, u8>(from).into(), true) }
    }
}

impl<B: GpuBuffer> Region<B> {
    /// The whole region, for cudarc's launches and copies.
    pub fn view(&self) -> CudaView<'_, B::Item> {
        self.request.buffer().whole_view()
    }

    /// The same, for writing.
    pub fn view_mut(&mut self) -> CudaViewMut<'_, B::Item> {
        self.request.buffer_mut().whole_view_mut()
    }
}

impl<B: RecvBuffer> fmt::Debug for Region<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Region").field(&self.key()).finish()
    }
}
