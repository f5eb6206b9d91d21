//! A copy on a user's stream, and learning of its end.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use super::batch::{DRIVER_BYTES, Via};
use super::device::Device;
use super::driver::{CudaError, out};
use super::gate::Opener;
use super::health::Health;
use super::kernels::{Kernels, Piece, Signal};
use super::marker::Marker;
use super::memory::alloc_pinned;
use super::stream::Stream;
use super::timeline::OwnedStream;

/// Copies beyond these are the driver's.
const BEACONS: usize = 1024;
/// Between two checks for a GPU fault, which leaves the flag unwritten.
const CHECK_EVERY: Duration = Duration::from_millis(1);

/// One GPU's beacons.
pub(super) struct Beacons {
    spare: Vec<Words>,
    /// A fault shows on every stream of the GPU, and the user's may be gone.
    witness: OwnedStream,
}

#[derive(Clone, Copy)]
struct Words {
    flag: &'static AtomicU32,
    counter: u64,
}

impl Beacons {
    /// `device` must be current.
    pub fn new(device: &'static Device) -> Result<Self, CudaError> {
        let (witness, size) = (OwnedStream::new(device)?, BEACONS * size_of::<u32>());
        let page = alloc_pinned(device, size)?;
        // SAFETY: both ranges were just allocated with this size, and are never freed.
        let (flags, counters) = unsafe {
            let counters = out(|ptr| device.driver.cuMemAlloc_v2(ptr, size))?;
            (page as *mut u8).write_bytes(0, size);
            device.copy_now([(Piece { src: page, dst: counters, len: size as u64 }, Via::Upload)])?;
            (std::slice::from_raw_parts(page as *const AtomicU32, BEACONS), counters)
        };
        let counters = (counters..).step_by(size_of::<u32>());
        Ok(Self {
            spare: flags.iter().zip(counters).map(|(flag, counter)| Words { flag, counter }).collect(),
            witness,
        })
    }
}

/// The words through which one launch reports its end. That saves recording an event, and asking the driver about it.
pub(crate) struct Beacon {
    device: &'static Device,
    words: Words,
    /// The flag's value once no launch uses the words.
    ticket: u32,
}

impl Beacon {
    /// Whether the kernel is quicker than the driver's copy.
    pub fn suits(len: usize) -> bool {
        (len as u64) < DRIVER_BYTES
    }

    /// One of those that [`Device::prepare`] made, if any is spare.
    pub fn take(device: &'static Device) -> Option<Self> {
        let words = device.beacons.lock().as_mut()?.spare.pop()?;
        Some(Self { device, words, ticket: words.flag.load(Ordering::Relaxed) })
    }

    fn is_lit(&self) -> bool {
        self.words.flag.load(Ordering::Acquire) == self.ticket
    }
}

impl Drop for Beacon {
    fn drop(&mut self) {
        if !crate::process::is_fork()
            && self.is_lit()
            && let Some(beacons) = &mut *self.device.beacons.lock()
        {
            beacons.spare.push(self.words);
        }
    }
}

enum End {
    /// With the time of the last check for a fault.
    Beacon(Beacon, Instant),
    Event(Arc<Marker>),
}

pub(crate) struct StreamCopy {
    pub stream: Stream,
    end: End,
    health: Health,
    _opener: Option<Arc<Opener>>,
}

impl StreamCopy {
    /// Queues the kernel if there is a beacon, and otherwise the driver's copy. Either then opens `opener`'s gate.
    ///
    /// # Safety
    /// Both ranges stay valid until the copy has ended. With a beacon, both are on the stream's GPU.
    pub unsafe fn queue(
        stream: Stream,
        piece: Piece,
        via: Via,
        beacon: Option<Beacon>,
        opener: Option<Arc<Opener>>,
    ) -> Result<Self, CudaError> {
        let (device, _current) = (stream.device, stream.device.enter()?);
        let gate = opener.as_deref().map(Opener::write);
        let Some(mut beacon) = beacon else {
            // Making the event can fail, and must not once the copy is queued.
            let marker = Marker::deferred(stream)?;
            // SAFETY: the caller vouches for the ranges.
            unsafe { via.copy(device, piece, stream.raw) }?;
            if let Some((word, value)) = gate {
                // SAFETY: the word is never freed. If this fails, the host opens the gate.
                let _ = unsafe { device.driver.cuStreamWriteValue32_v2(stream.raw, word, value, 0) };
            }
            let mut health = Health::default();
            while !health.judge(marker.place().map(|()| true))? {
                std::thread::yield_now();
            }
            return Ok(Self { stream, end: End::Event(marker), health, _opener: opener });
        };
        let (Words { flag, counter }, ticket) = (beacon.words, beacon.ticket.wrapping_add(1));
        let signal = Signal { stream: stream.raw, counter, flag: flag.as_ptr() as u64, ticket, gate };
        // SAFETY: the caller vouches for the ranges, and the words are never freed.
        unsafe { Kernels::of(device)?.copy(device, &[piece], piece.len, signal) }?;
        beacon.ticket = ticket;
        Ok(Self {
            stream,
            end: End::Beacon(beacon, Instant::now()),
            health: Health::default(),
            _opener: opener,
        })
    }

    pub fn has_ended(&mut self) -> Result<bool, CudaError> {
        match &mut self.end {
            End::Event(marker) => self.health.judge(marker.has_passed()),
            End::Beacon(beacon, _) if beacon.is_lit() => Ok(true),
            End::Beacon(beacon, checked) => {
                if checked.elapsed() >= CHECK_EVERY {
                    *checked = Instant::now();
                    let beacons = beacon.device.beacons.lock();
                    self.health.judge(beacons.as_ref().map_or(Ok(true), |all| all.witness.is_idle()))?;
                }
                Ok(false)
            }
        }
    }
}
