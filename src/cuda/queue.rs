//! One of gpulane's own streams, with the memory through which it reports progress.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use cudarc::driver::sys::{CUDA_MEMCPY2D, CUmemorytype};
use parking_lot::Mutex;

use super::device::Device;
use super::driver::{CudaError, RawStream, out};
use super::health::Health;
use super::kernels::{Kernels, LaunchSignal, Piece};
use super::memory::alloc_pinned;
use super::new_stream::Priority;
use super::per_device::PerDevice;
use super::reserve;
use super::resident::{Resident, WORDS_SIZE};
use super::via::Via;

/// Launches that may be in flight. Each has its own table, the list of pieces in pinned memory that its kernel reads.
pub(super) const DEPTH: u32 = 8;
/// Pieces in one launch. This bounds the time that posting a long list takes.
pub(super) const TABLE_PIECES: usize = 4096;
/// It also holds 32,768 indices for each side of a strided copy. Fewer cost more launches, and more delay the first.
pub(super) const TABLE_BYTES: usize = 256 << 10;
const _: () = assert!(TABLE_PIECES * size_of::<Piece>() <= TABLE_BYTES);
/// Below this size the driver does a host-to-device copy on the SMs (seen with driver 580).
const INLINE_UPLOAD_BYTES: u64 = 32 << 10;
/// The size of the pinned buffer through which [`Queue::relay`] copies.
const RELAY_BYTES: u64 = 256 << 10;
/// That buffer, and a word after it.
const RELAY_SIZE: usize = RELAY_BYTES as usize + size_of::<u32>();
const TABLES_SIZE: usize = DEPTH as usize * TABLE_BYTES;
/// Enough for two workers that have yet to copy anything.
const STOCK: usize = 2;

static SPARE_QUEUES: PerDevice<Mutex<Vec<Queue>>> = PerDevice::new();
static HAS_NEIGHBOUR: AtomicBool = AtomicBool::new(false);

/// Notes that another process of this host may be using the same GPUs.
pub(crate) fn note_neighbour() {
    HAS_NEIGHBOUR.store(true, Ordering::Relaxed);
}

/// A high-priority stream, whose launches are numbered. Each writes its number to `flag` when it ends.
///
/// The stream never waits for a user's work, so one slow producer holds up no other transfer.
pub(super) struct Queue {
    pub stream: RawStream,
    /// Whether others [have the same stream](super::new_stream).
    is_shared: bool,
    counter: u64,
    flag: u64,
    tables: Option<u64>,
    relay: Option<u64>,
    pub resident: Option<Resident>,
    /// The sequence number of the latest launch.
    pub issued: u32,
}

impl Queue {
    /// A spare queue of the current `device`, or a new one. [Give it back](Self::give_back) when it is idle.
    pub fn take(device: &Device) -> Result<Self, CudaError> {
        Self::spare(device, false).or_else(|| Self::spare(device, true)).map_or_else(|| Self::new(device), Ok)
    }

    /// As [`take`](Self::take), for work that waits on the GPU, and so would hold up the other users of a shared stream.
    pub fn take_unshared(device: &Device) -> Result<Self, CudaError> {
        Self::spare(device, false)
            .map_or_else(|| Self::on(device, device.new_stream(Priority::Highest)?, false), Ok)
    }

    fn spare(device: &Device, is_shared: bool) -> Option<Self> {
        reserve::note_taken(device);
        let mut spare = SPARE_QUEUES.of(device).lock();
        spare.iter().rposition(|queue| queue.is_shared == is_shared).map(|index| spare.remove(index))
    }

    /// Makes queues until there are some to spare, and the memory that each pins on first use.
    pub fn stock(device: &Device) -> Result<(), CudaError> {
        let _current = device.enter()?;
        while SPARE_QUEUES.of(device).lock().len() < STOCK {
            Self::new(device)?.give_back(device);
        }
        [WORDS_SIZE, RELAY_SIZE, TABLES_SIZE]
            .into_iter()
            .try_for_each(|size| reserve::stock_pinned(device, size, STOCK))
    }

    fn new(device: &Device) -> Result<Self, CudaError> {
        let (stream, is_shared) = device.new_or_shared_stream(Priority::Highest)?;
        Self::on(device, stream, is_shared)
    }

    fn on(device: &Device, stream: RawStream, is_shared: bool) -> Result<Self, CudaError> {
        let driver = device.driver;
        let flag = alloc_pinned(device, size_of::<u32>())?;
        // SAFETY: `out` supplies the places for the results, and the memory that is set was just allocated.
        unsafe {
            let counter = out(|ptr| driver.cuMemAlloc_v2(ptr, size_of::<u32>()))?;
            driver.cuMemsetD8Async(counter, 0, size_of::<u32>(), stream)?;
            (flag as *mut u32).write(0);
            Ok(Self {
                stream,
                is_shared,
                counter,
                flag,
                tables: None,
                relay: None,
                resident: None,
                issued: 0,
            })
        }
    }

    /// Keeps an idle queue of `device` for the next [`take`](Self::take).
    pub fn give_back(mut self, device: &Device) {
        self.resident.iter_mut().for_each(Resident::dismiss);
        SPARE_QUEUES.of(device).lock().push(self);
    }

    fn flag(&self) -> &AtomicU32 {
        // SAFETY: the word is pinned memory that is never freed.
        unsafe { AtomicU32::from_ptr(self.flag as *mut u32) }
    }

    /// The sequence number of the latest launch that has ended.
    #[inline]
    pub fn finished(&self) -> u32 {
        self.flag().load(Ordering::Acquire)
    }

    /// Counts every launch as ended, once the stream is known to run no more.
    pub fn give_up(&self) {
        self.flag().store(self.issued, Ordering::Release);
    }

    /// Waits until nothing of the stream runs any more. It fails only if the GPU has faulted. `device` must be current.
    pub fn drain(&self, device: &Device) -> Result<(), CudaError> {
        crate::may_block::check("a stream synchronisation");
        let mut health = Health::default();
        // SAFETY: the stream is ours.
        while !health.judge(unsafe { device.driver.cuStreamSynchronize(self.stream) }.map(|()| true))? {
            std::thread::yield_now();
        }
        Ok(())
    }

    /// How the next launch reports its end.
    pub fn signal(&self) -> LaunchSignal {
        LaunchSignal {
            stream: self.stream,
            counter: self.counter,
            flag: self.flag,
            sequence: self.issued.wrapping_add(1),
            release: None,
        }
    }

    /// The pinned table of the next launch.
    pub fn table(&mut self, device: &Device) -> Result<u64, CudaError> {
        let tables = match self.tables {
            Some(tables) => tables,
            None => *self.tables.insert(reserve::take_pinned(device, TABLES_SIZE)?),
        };
        Ok(tables + u64::from(self.signal().sequence % DEPTH) * TABLE_BYTES as u64)
    }

    /// Copies from or to pageable memory with the kernel, through a pinned buffer. Like the driver's copy, it blocks.
    ///
    /// # Safety
    /// `device` is current, and both ranges are valid.
    #[cold]
    pub unsafe fn relay(&mut self, device: &Device, piece: Piece, upload: bool) -> Result<(), CudaError> {
        let buffer = match self.relay {
            Some(buffer) => buffer,
            None => *self.relay.insert(reserve::take_pinned(device, RELAY_SIZE)?),
        };
        // These launches write a spare word. The queue's flag would report the whole batch as ended too early.
        let signal = LaunchSignal { flag: buffer + RELAY_BYTES, ..self.signal() };
        for done in (0..piece.len).step_by(RELAY_BYTES as usize) {
            let (src, dst, len) = (piece.src + done, piece.dst + done, RELAY_BYTES.min(piece.len - done));
            // SAFETY: the caller vouches for the ranges, and each step ends before the next uses the buffer.
            unsafe {
                let by_cpu = |src: u64, dst: u64| (dst as *mut u8).copy_from(src as *const u8, len as usize);
                let by_gpu = |src: u64, dst: u64| {
                    Kernels::of(device)?.copy(device, &[Piece { src, dst, len }], len, signal)?;
                    self.drain(device)
                };
                if upload {
                    by_cpu(src, buffer);
                    by_gpu(buffer, dst)?;
                } else {
                    by_gpu(src, buffer)?;
                    by_cpu(buffer, dst);
                }
            }
        }
        Ok(())
    }

    /// Queues a copy from pinned memory which, if the GPU may be shared, runs on a copy engine even when it is small.
    ///
    /// The driver would do a small upload on the SMs, which makes a shared GPU switch process: 143 µs instead of 9 on
    /// an H200. It leaves a 2D copy to the copy engine, so the bytes are sent as two rows.
    ///
    /// # Safety
    /// `device` is current, and both ranges stay valid until the stream has passed this point.
    pub unsafe fn upload(&self, device: &Device, Piece { src, dst, len }: Piece) -> Result<(), CudaError> {
        if !(2..INLINE_UPLOAD_BYTES).contains(&len) || !HAS_NEIGHBOUR.load(Ordering::Relaxed) {
            // SAFETY: the caller vouches for the ranges.
            return unsafe { device.driver.cuMemcpyAsync(dst, src, len as usize, self.stream) };
        }
        let row = len as usize / 2;
        // An odd length takes a second copy, one byte further on.
        (0..=len % 2).try_for_each(|shift| {
            let copy = CUDA_MEMCPY2D {
                srcXInBytes: 0,
                srcY: 0,
                srcMemoryType: CUmemorytype::CU_MEMORYTYPE_HOST,
                srcHost: (src + shift) as *const _,
                srcDevice: 0,
                srcArray: std::ptr::null_mut(),
                srcPitch: row,
                dstXInBytes: 0,
                dstY: 0,
                dstMemoryType: CUmemorytype::CU_MEMORYTYPE_DEVICE,
                dstHost: std::ptr::null_mut(),
                dstDevice: dst + shift,
                dstArray: std::ptr::null_mut(),
                dstPitch: row,
                WidthInBytes: row,
                Height: 2,
            };
            // SAFETY: the rows lie within the ranges that the caller vouches for.
            unsafe { device.driver.cuMemcpy2DAsync_v2(&copy, self.stream) }
        })
    }
}

impl Device {
    /// Does `copies` in order on a stream of our own, and waits for them.
    ///
    /// # Safety
    /// Each range is valid, and this GPU or the CPU reaches it.
    pub unsafe fn copy_now(&self, copies: impl IntoIterator<Item = (Piece, Via)>) -> Result<(), CudaError> {
        let _current = self.enter()?;
        let queue = Queue::take(self)?;
        // SAFETY: the caller vouches for the ranges, and the copies end before this returns.
        let result = unsafe {
            let queued = copies.into_iter().try_for_each(|(piece, via)| via.copy(self, piece, queue.stream));
            queued.and(queue.drain(self))
        };
        queue.give_back(self);
        result
    }
}
