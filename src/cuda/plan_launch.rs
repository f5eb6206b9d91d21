//! What a plan asks of the driver: its launches, a place in a graph that is being captured, and memory for its board.

use std::ffi::c_void;
use std::sync::atomic::AtomicU32;
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};

use super::device::Device;
use super::driver::{CudaError, out};
use super::kernels::{Kernels, Piece};
use super::memory::alloc_pinned;
use super::per_device::PerDevice;
use super::plan_abi::Phase;
use super::queue::Queue;
use super::stream::Stream;
use super::stream_wait::EQUAL;
use super::via::Via;
use crate::{Error, Result};

/// `CU_STREAM_CAPTURE_STATUS_ACTIVE`, `CU_USER_OBJECT_NO_DESTRUCTOR_SYNC` and `CU_GRAPH_USER_OBJECT_MOVE`.
const ACTIVE: u32 = 1;
const NO_DESTRUCTOR_SYNC: u32 = 1;
const MOVE: u32 = 1;

static SPARE_PAGES: Mutex<Vec<u64>> = Mutex::new(Vec::new());

/// Zeroed pinned memory that is recycled, since a free waits for the whole GPU.
pub(crate) struct PinnedPage(u64);

impl PinnedPage {
    pub const BYTES: usize = 8 << 10;

    pub fn take(device: &Device) -> Result<Self, CudaError> {
        let spare = SPARE_PAGES.lock().pop();
        let page = spare.map_or_else(|| alloc_pinned(device, Self::BYTES), Ok)?;
        // SAFETY: the page has this size, and no other user.
        unsafe { (page as *mut u8).write_bytes(0, Self::BYTES) };
        Ok(Self(page))
    }

    pub fn ptr(&self) -> u64 {
        self.0
    }
}

impl Drop for PinnedPage {
    fn drop(&mut self) {
        SPARE_PAGES.lock().push(self.0);
    }
}

/// One of gpulane's streams, on loan. Drop it when it is idle.
pub(crate) struct OwnStream(&'static Device, Option<Queue>);

impl OwnStream {
    pub fn take(device: &'static Device) -> Result<Self, CudaError> {
        let _current = device.enter()?;
        Ok(Self(device, Some(Queue::take_unshared(device)?)))
    }

    /// For work that waits for nothing, and so can [share a stream](super::new_stream).
    pub fn take_or_share(device: &'static Device) -> Result<Self, CudaError> {
        let _current = device.enter()?;
        Ok(Self(device, Some(Queue::take(device)?)))
    }

    pub fn stream(&self) -> Stream {
        let raw = self.1.as_ref().expect("only drop takes it").stream;
        Stream { device: self.0, context: self.0.context, raw }
    }

    pub fn synchronize(&self) -> Result<(), CudaError> {
        let _current = self.0.enter()?;
        self.1.iter().try_for_each(|queue| queue.drain(self.0))
    }
}

impl Drop for OwnStream {
    fn drop(&mut self) {
        self.1.take().into_iter().for_each(|queue| queue.give_back(self.0));
    }
}

impl Device {
    /// Loads the kernels, and gives the most blocks that a phase may have: few enough to be resident all at once.
    pub fn prepare_plans(&'static self) -> Result<u32> {
        self.prepare()?;
        if !Kernels::of(self)?.can_wait() {
            return Err(Error::invalid("plans need a GPU of compute capability 7.0 or later"));
        }
        Ok(super::capacity::of(self.ordinal)?.1.max(1))
    }

    /// Hold this while putting work that waits on a stream that may be idle. The driver then picks the stream's hardware queue,
    /// and can pick the same for two threads that come at once. A holder that is blocked in the driver is not waited for.
    pub fn turn_to_pick_a_queue(&self) -> Option<MutexGuard<'static, ()>> {
        static TURNS: PerDevice<Mutex<()>> = PerDevice::new();
        TURNS.of(self).try_lock_for(Duration::from_millis(10))
    }

    /// Writes `bytes` to this GPU's memory, and waits for that.
    ///
    /// # Safety
    /// They may be written at `dst`.
    pub unsafe fn write_now(&self, dst: u64, bytes: &[u8]) -> Result<(), CudaError> {
        let piece = Piece { src: bytes.as_ptr() as u64, dst, len: bytes.len() as u64 };
        // SAFETY: the source is borrowed, and the caller vouches for the destination.
        unsafe { self.copy_now((piece.len > 0).then_some((piece, Via::Pageable))) }
    }
}

impl Stream {
    /// Launches a phase. If that [pauses](Phase::PAUSES), later work waits until `resume` is 1.
    ///
    /// # Safety
    /// The stream is in the primary context. All that the phase names, and `resume`, which is pinned, stay valid for as
    /// long as it can run.
    pub unsafe fn launch_phase(self, phase: Phase, blocks: u32, resume: &AtomicU32) -> Result<(), CudaError> {
        let _current = self.enter()?;
        // SAFETY: the caller vouches for the memory.
        unsafe {
            Kernels::of(self.device)?.plan(self.device, phase, blocks, self.raw)?;
            if phase.flags & Phase::PAUSES != 0 {
                self.device.driver.cuStreamWaitValue32_v2(self.raw, resume.as_ptr() as u64, 1, EQUAL)?;
            }
        }
        Ok(())
    }

    /// If the stream is capturing, has its graph keep `kept`, and returns true. The driver drops that once the graph, its
    /// instances and their launches are all gone, on a thread that must not call CUDA.
    pub fn keep_in_graph<T: Send + 'static>(self, kept: impl FnOnce() -> T) -> Result<bool> {
        unsafe extern "C" fn destroy<T>(kept: *mut c_void) {
            // SAFETY: the driver passes the box that it was given, once.
            drop(unsafe { Box::from_raw(kept.cast::<T>()) });
        }
        let (driver, _current) = (self.device.driver, self.enter()?);
        let (mut status, mut graph, none) = (0, 0, std::ptr::null_mut());
        // SAFETY: the stream is alive, and the results that are asked for have places.
        let asked =
            unsafe { driver.cuStreamGetCaptureInfo_v2(self.raw, &mut status, none, &mut graph, none, none) };
        match asked.map(|()| status) {
            Ok(0) => return Ok(false),
            Ok(ACTIVE) => {}
            Ok(_) => return Err(Error::invalid("an earlier error has invalidated the stream's capture")),
            Err(error) => return Err(self.enter_outside_capture().err().unwrap_or(error.into())),
        }
        let kept = Box::into_raw(Box::new(kept())).cast();
        // SAFETY: the box is destroyed once: here if there is no object, and else with the object's one reference.
        unsafe {
            let object =
                out(|object| driver.cuUserObjectCreate(object, kept, destroy::<T>, 1, NO_DESTRUCTOR_SYNC))
                    .inspect_err(|_| destroy::<T>(kept))?;
            driver
                .cuGraphRetainUserObject(graph, object, 1, MOVE)
                .inspect_err(|_| drop(driver.cuUserObjectRelease(object, 1)))?;
        }
        Ok(true)
    }
}
