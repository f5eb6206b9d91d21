//! How a copy or an atomic is done: by which processor, and whether the thread that starts it has to wait for it.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use crate::cuda::{AtomicEntry, Device, Engine, GpuWork, Piece, Via};
use crate::memory::cma::CrossCopy;
use crate::memory::{Span, pair_up};
use crate::transport::config::Config;
use crate::{Error, Result};

enum Work {
    /// The driver only queues it, unless it `blocks`, as it does for pageable memory.
    Gpu {
        device: &'static Device,
        work: GpuWork,
        blocks: bool,
    },
    Cpu {
        dst: Span,
        at: usize,
        src: Span,
        skip: usize,
        len: usize,
    },
    Across(CrossCopy),
}

/// What is common is kept out of the box, and simple enough to stay in registers. Moving a nested enum through the stack
/// costs a small message 20 ns.
enum Kind {
    /// One piece that the driver only queues.
    Piece(&'static Device, Via, Piece),
    CpuAtomic(AtomicEntry),
    Boxed(Box<Work>),
}

/// A description of work on valid memory. Making one touches nothing.
pub struct CopyPlan(Kind);

impl CopyPlan {
    /// Copies `len` bytes from `skip` bytes into `src` to `at` bytes into `dst`. Between two GPUs, `ours` does it.
    ///
    /// # Safety
    /// Both spans hold those bytes, and stay valid until the plan has run. The span of `ours`
    /// [`copies_with`](Span::copies_with) the other.
    #[inline(always)]
    pub unsafe fn copy(
        dst: &Span,
        at: usize,
        src: &Span,
        skip: usize,
        len: usize,
        ours: Option<&'static Device>,
    ) -> Self {
        let (device, via, is_pageable) = match (src.device, dst.device) {
            (None, None) => {
                return Self(Kind::Boxed(Box::new(Work::Cpu {
                    dst: dst.clone(),
                    at,
                    src: src.clone(),
                    skip,
                    len,
                })));
            }
            (Some(from), Some(to)) => {
                let device = if ours == Some(from) { from } else { to };
                (device, Span::via(src, dst, device), false)
            }
            (None, Some(gpu)) | (Some(gpu), None) => {
                let (host, other, direct) =
                    if src.is_host() { (src, dst, Via::Upload) } else { (dst, src, Via::Download) };
                let is_pinned = host.is_pinned_for(gpu);
                (gpu, if is_pinned && other.is_mapped_on(gpu) { direct } else { Via::Pageable }, !is_pinned)
            }
        };
        // The driver's long uploads take turns, so ours could wait for one of the program's that is behind a held stream.
        let via =
            if src.is_async_freeable() || dst.is_async_freeable() || (is_pageable && device.is_blocked()) {
                via.without_driver(src.is_host())
            } else {
                via
            };
        let blocks = is_pageable || matches!(via, Via::Relay { .. });
        if src.layout.is_some() || dst.layout.is_some() {
            let pieces = Box::new(pair_up(src.cursor(skip), dst.cursor(at), len));
            return Self::on_gpu(device, GpuWork::Many(pieces, via), blocks);
        }
        let piece = Piece { src: src.ptr + skip as u64, dst: dst.ptr + at as u64, len: len as u64 };
        if blocks {
            Self::on_gpu(device, GpuWork::One(piece, via), true)
        } else {
            Self(Kind::Piece(device, via, piece))
        }
    }

    /// A copy to or from another process.
    ///
    /// # Safety
    /// Our bytes stay valid until the plan has run.
    pub unsafe fn across(copy: CrossCopy) -> Self {
        Self(Kind::Boxed(Box::new(Work::Across(copy))))
    }

    /// An atomic on a word of `device`, or of the host.
    ///
    /// # Safety
    /// The word is aligned, that processor reaches it, and it stays valid until the plan has run.
    pub unsafe fn atomic(device: Option<&'static Device>, entry: AtomicEntry) -> Self {
        match device {
            Some(device) => Self::on_gpu(device, GpuWork::Atomic(entry), !device.is_warm()),
            None => Self(Kind::CpuAtomic(entry)),
        }
    }

    #[inline(always)]
    fn on_gpu(device: &'static Device, work: GpuWork, blocks: bool) -> Self {
        Self(Kind::Boxed(Box::new(Work::Gpu { device, work, blocks })))
    }

    /// The GPU whose engine can take it without blocking. If there is none, it must be [`run`](Self::run).
    #[inline(always)]
    pub fn engine(&self) -> Option<&'static Device> {
        match &self.0 {
            Kind::Piece(device, ..) => Some(device),
            Kind::Boxed(work) => match **work {
                Work::Gpu { device, blocks: false, .. } => Some(device),
                _ => None,
            },
            Kind::CpuAtomic(_) => None,
        }
    }

    /// Gives it to the engine of its [GPU](Self::engine), which returns `token` when it has run.
    #[inline(always)]
    pub(super) fn queue<T>(self, engine: &mut Engine<T>, token: T) {
        // SAFETY: the plan's constructor vouches for the memory.
        unsafe {
            match self.0 {
                Kind::Piece(_, via, piece) => engine.copy(piece, via, token),
                Kind::Boxed(work) => match *work {
                    Work::Gpu { work, .. } => engine.add(work, token),
                    Work::Cpu { .. } | Work::Across(_) => unreachable!("it has no engine"),
                },
                Kind::CpuAtomic(_) => unreachable!("it has no engine"),
            }
        }
    }

    /// Whether running it now would wait for a free or a module load, and so for the program's kernels.
    pub fn is_held_up(&self) -> bool {
        matches!(&self.0, Kind::Boxed(work) if matches!(**work, Work::Gpu { device, .. } if device.is_draining()))
    }

    /// Does it on this thread, and returns an atomic's result.
    pub fn run(self, config: &Config) -> Result<u64> {
        let (device, work) = match self.0 {
            Kind::Piece(device, via, piece) => (device, GpuWork::One(piece, via)),
            // SAFETY: the plan's constructor vouches for the memory.
            Kind::CpuAtomic(entry) => return Ok(unsafe { apply_atomic(entry) }),
            Kind::Boxed(work) => match *work {
                Work::Gpu { device, work, .. } => (device, work),
                Work::Cpu { dst, at, src, skip, len } => {
                    // SAFETY: the same.
                    unsafe { dst.copy_from(at, &src, skip, len) };
                    return Ok(0);
                }
                Work::Across(copy) => {
                    // SAFETY: the same.
                    let copied = unsafe { copy.run() };
                    return copied
                        .map(|()| 0)
                        .map_err(|cause| Error::io("copy between two processes", cause));
                }
            },
        };
        let mut engine = Engine::new(device, !config.copy_engines_only);
        // SAFETY: the same.
        unsafe { engine.add(work, ()) };
        Ok(engine.finish()?)
    }
}

/// Does on the CPU what the atomics kernel does.
///
/// # Safety
/// The word is valid and aligned.
#[inline]
pub unsafe fn apply_atomic(AtomicEntry { address, value, compare, operation, bytes }: AtomicEntry) -> u64 {
    macro_rules! on {
        ($atomic:ty) => {{
            // SAFETY: the caller vouches for the word.
            let word = unsafe { <$atomic>::from_ptr(address as *mut _) };
            let (value, order) = (value as _, Ordering::SeqCst);
            match operation {
                AtomicEntry::ADD => word.fetch_add(value, order),
                AtomicEntry::AND => word.fetch_and(value, order),
                AtomicEntry::OR => word.fetch_or(value, order),
                AtomicEntry::XOR => word.fetch_xor(value, order),
                AtomicEntry::SWAP => word.swap(value, order),
                _ => word.compare_exchange(compare as _, value, order, order).unwrap_or_else(|found| found),
            }
        }};
    }
    if bytes == 4 { on!(AtomicU32).into() } else { on!(AtomicU64) }
}
