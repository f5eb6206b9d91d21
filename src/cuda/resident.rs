//! A kernel that stays on a queue's stream for a moment, and takes small copies from host memory in place of launches.
//!
//! It has one command at a time, which counts as a launch of the queue. It may leave just as a command is posted. It then
//! says so, and the host launches it again.

use std::sync::atomic::{AtomicU64, Ordering};

use super::device::Device;
use super::driver::CudaError;
use super::kernels::{Kernels, LaunchSignal, Piece};
use super::reserve;
use super::via::Via;

/// What its one block copies with a single round of loads. A launch spreads more than that over several blocks.
const RESIDENT_BYTES: u64 = 16 << 10;
/// A free or a synchronisation of the device waits for the kernel. So it leaves when it has had nothing to do for this long,
/// and, for the sake of other threads, when it is this old. A new launch then adds 5 µs to one copy.
const IDLE_NS: u32 = 200_000;
const LIFE_NS: u32 = 2_000_000;
pub(super) const WORDS_SIZE: usize = size_of::<Words>();

/// Each part has its own pair of cache lines.
#[repr(C)]
struct Words {
    command: [AtomicU64; 16],
    left: AtomicU64,
}

#[repr(C)]
struct Parameters {
    command: u64,
    left: u64,
    flag: u64,
    ticket: u32,
    idle_ns: u32,
    life_ns: u32,
}

pub(super) struct Resident {
    words: &'static Words,
    /// That of the latest command.
    ticket: u32,
    /// Whether the kernel is the last work on the stream, and has not been asked to leave.
    is_launched: bool,
}

impl Resident {
    /// Whether it can do this copy.
    #[inline]
    pub fn takes(device: &Device, piece: Piece, via: Via) -> bool {
        (1..=RESIDENT_BYTES).contains(&piece.len)
            && via.is_between_gpus()
            && Kernels::are_loaded(device)
            && Kernels::of(device).is_ok_and(Kernels::can_wait)
    }

    pub fn new(device: &Device) -> Result<Self, CudaError> {
        let words = reserve::take_pinned(device, WORDS_SIZE)? as *mut Words;
        // SAFETY: the memory has this size, is never freed, and is valid when zeroed.
        let words = unsafe {
            words.write_bytes(0, 1);
            &*words
        };
        Ok(Self { words, ticket: 0, is_launched: false })
    }

    #[inline]
    fn write(&mut self, Piece { src, dst, len }: Piece, sequence: u32) {
        self.ticket = self.ticket.wrapping_add(1);
        let halves = [src as u32, (src >> 32) as u32, dst as u32, (dst >> 32) as u32, len as u32, sequence];
        for (word, half) in self.words.command.iter().zip(halves) {
            word.store(u64::from(self.ticket) << 32 | u64::from(half), Ordering::Release);
        }
    }

    /// Posts a copy that it [takes](Self::takes). The caller must [`launch`](Self::launch) whenever that
    /// [is needed](Self::needs_launch), until the queue's flag shows `sequence`.
    ///
    /// # Safety
    /// The stream has no other unfinished work, and its GPU reaches both ranges until then.
    #[inline]
    pub unsafe fn post(&mut self, piece: Piece, sequence: u32) {
        self.write(piece, sequence);
    }

    /// Whether no kernel will take the latest command.
    #[inline]
    pub fn needs_launch(&self) -> bool {
        !self.is_launched || self.words.left.load(Ordering::Acquire) == 1 << 32 | u64::from(self.ticket)
    }

    /// `device` must be current.
    pub fn launch(&mut self, device: &Device, signal: LaunchSignal) -> Result<(), CudaError> {
        let Words { command, left } = self.words;
        left.store(0, Ordering::Release);
        let (command, left, flag) = (command.as_ptr() as u64, left.as_ptr() as u64, signal.flag);
        let parameters =
            Parameters { command, left, flag, ticket: self.ticket, idle_ns: IDLE_NS, life_ns: LIFE_NS };
        // SAFETY: the words are never freed, and the caller of `post` vouches for the copy.
        let result = Kernels::of(device)
            .and_then(|kernels| unsafe { kernels.resident(device, parameters, signal.stream) });
        self.is_launched = result.is_ok();
        result
    }

    /// Asks the kernel to leave, so that other work on the stream need not wait for it. Its last copy must have ended.
    #[inline]
    pub fn dismiss(&mut self) {
        if std::mem::take(&mut self.is_launched) {
            self.write(Piece::default(), 0);
        }
    }
}
