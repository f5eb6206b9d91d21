//! A copy on a user's stream, and learning of its end.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::batch::DRIVER_BYTES;
use super::device::Device;
use super::driver::{CudaError, out};
use super::health::Health;
use super::kernels::{Kernels, LaunchSignal, Piece};
use super::memory::alloc_pinned;
use super::per_device::PerDevice;
use super::pooled_event::PooledEvent;
use super::stream::Stream;
use super::stream_wait::StreamRelease;
use super::timeline::OwnedStream;
use super::via::Via;

/// Completion flags for each GPU. While all are in use, further copies are done by the driver and report by an event.
const FLAGS: usize = 1024;
/// How often to check for a GPU fault, after which the flag would never be written.
const CHECK_EVERY: Duration = Duration::from_millis(1);

/// `None` until [`CompletionFlags::allocate`] has succeeded.
static FLAG_POOLS: PerDevice<Mutex<Option<CompletionFlags>>> = PerDevice::new();

/// One GPU's completion flags.
pub(super) struct CompletionFlags {
    spare: Vec<Words>,
    /// An idle stream to query for faults. A fault shows on every stream of the GPU, and the user's may be destroyed by
    /// then.
    witness: OwnedStream,
}

#[derive(Clone, Copy)]
struct Words {
    flag: &'static AtomicU32,
    counter: u64,
}

impl CompletionFlags {
    /// Fills the pool of `device`, which must be current. Call it once for each GPU.
    pub fn allocate(device: &'static Device) -> Result<(), CudaError> {
        let (witness, size) = (OwnedStream::new(device)?, FLAGS * size_of::<u32>());
        let page = alloc_pinned(device, size)?;
        // SAFETY: both ranges were just allocated with this size, and are never freed.
        let (flags, counters) = unsafe {
            let counters = out(|ptr| device.driver.cuMemAlloc_v2(ptr, size))?;
            (page as *mut u8).write_bytes(0, size);
            device.copy_now([(Piece { src: page, dst: counters, len: size as u64 }, Via::Upload)])?;
            (std::slice::from_raw_parts(page as *const AtomicU32, FLAGS), counters)
        };
        let counters = (counters..).step_by(size_of::<u32>());
        let spare = flags.iter().zip(counters).map(|(flag, counter)| Words { flag, counter }).collect();
        *FLAG_POOLS.of(device).lock() = Some(Self { spare, witness });
        Ok(())
    }
}

/// A word in pinned memory that a kernel writes when it ends. Polling it saves recording an event and querying the
/// driver.
pub(crate) struct CompletionFlag {
    device: &'static Device,
    words: Words,
    /// The flag's value once no launch uses the words.
    sequence: u32,
}

impl CompletionFlag {
    /// Whether the kernel is quicker than the driver's copy.
    pub fn suits(len: usize) -> bool {
        (len as u64) < DRIVER_BYTES
    }

    /// Takes one of the flags that [`Device::prepare`] allocated, if any is spare.
    pub fn take(device: &'static Device) -> Option<Self> {
        let words = FLAG_POOLS.of(device).lock().as_mut()?.spare.pop()?;
        Some(Self { device, words, sequence: words.flag.load(Ordering::Relaxed) })
    }

    fn is_set(&self) -> bool {
        self.words.flag.load(Ordering::Acquire) == self.sequence
    }
}

impl Drop for CompletionFlag {
    fn drop(&mut self) {
        if !crate::process::is_fork()
            && self.is_set()
            && let Some(flag_pool) = &mut *FLAG_POOLS.of(self.device).lock()
        {
            flag_pool.spare.push(self.words);
        }
    }
}

enum End {
    /// With the time of the last check for a fault.
    CompletionFlag(CompletionFlag, Instant),
    Event(Arc<PooledEvent>),
}

/// A copy that has been queued on a user's stream.
pub(crate) struct StreamCopy {
    pub stream: Stream,
    end: End,
    health: Health,
    _release: Option<Arc<StreamRelease>>,
}

impl StreamCopy {
    /// Queues a copy on `stream`: by the kernel if there is a completion flag, and otherwise by the driver. The GPU
    /// then makes the write `release`, which lets another stream go on.
    ///
    /// # Safety
    /// Both ranges stay valid until the copy has ended. With a completion flag, both are on the stream's GPU.
    pub unsafe fn queue(
        stream: Stream,
        piece: Piece,
        via: Via,
        completion: Option<CompletionFlag>,
        release: Option<Arc<StreamRelease>>,
    ) -> Result<Self, CudaError> {
        let (device, _current) = (stream.device, stream.device.enter()?);
        let write = release.as_deref().map(StreamRelease::write);
        let Some(mut completion) = completion else {
            // Making the event can fail, and must not once the copy is queued.
            let event = PooledEvent::deferred(stream)?;
            // SAFETY: the caller vouches for the ranges.
            unsafe { via.copy(device, piece, stream.raw) }?;
            if let Some((word, value)) = write {
                // SAFETY: the word is never freed. If this fails, the host releases the stream.
                let _ = unsafe { device.driver.cuStreamWriteValue32_v2(stream.raw, word, value, 0) };
            }
            let mut health = Health::default();
            // SAFETY: the stream is alive during this call.
            while !health.judge(unsafe { event.place() }.map(|()| true))? {
                std::thread::yield_now();
            }
            return Ok(Self { stream, end: End::Event(event), health, _release: release });
        };
        let (Words { flag, counter }, sequence) = (completion.words, completion.sequence.wrapping_add(1));
        let signal = LaunchSignal {
            stream: stream.raw,
            counter,
            flag: flag.as_ptr() as u64,
            sequence,
            release: write,
        };
        // SAFETY: the caller vouches for the ranges, and the words are never freed.
        unsafe { Kernels::of(device)?.copy(device, &[piece], piece.len, signal) }?;
        completion.sequence = sequence;
        Ok(Self {
            stream,
            end: End::CompletionFlag(completion, Instant::now()),
            health: Health::default(),
            _release: release,
        })
    }

    pub fn has_ended(&mut self) -> Result<bool, CudaError> {
        match &mut self.end {
            End::Event(event) => self.health.judge(event.has_passed()),
            End::CompletionFlag(completion, _) if completion.is_set() => Ok(true),
            End::CompletionFlag(completion, checked) => {
                if checked.elapsed() >= CHECK_EVERY {
                    *checked = Instant::now();
                    let flag_pool = FLAG_POOLS.of(completion.device).lock();
                    self.health.judge(flag_pool.as_ref().map_or(Ok(true), |all| all.witness.is_idle()))?;
                }
                Ok(false)
            }
        }
    }
}
