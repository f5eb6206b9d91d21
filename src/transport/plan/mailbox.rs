//! Where a message waits between the sender's kernel and the receiver's: a flag for each chunk, and then two slots.
//!
//! Start n uses slot n mod 2. It ends only when the receiver has taken message n - 1, so the next start finds its slot free.

use std::sync::Arc;

use super::memory::Kept;
use super::runs::chunks;
use crate::cuda::Device;
use crate::memory::{Scratch, Span};
use crate::{Region, Result, Rights, Worker};

/// Each flag has a sector of the GPU's cache to itself.
const FLAG_BYTES: usize = 32;
const ALIGNMENT: usize = 256;

/// The places in the mailbox of a message of this length.
#[derive(Clone, Copy)]
pub struct Shape {
    pub len: usize,
}

impl Shape {
    /// The bytes of the flags. A sender's credits are laid out alike.
    pub fn flags(self) -> usize {
        (chunks(self.len).len() * FLAG_BYTES).next_multiple_of(ALIGNMENT)
    }

    /// From one slot to the other.
    pub fn pitch(self) -> usize {
        self.len.next_multiple_of(ALIGNMENT)
    }

    pub fn size(self) -> usize {
        self.flags() + 2 * self.pitch()
    }

    /// Where the slot of this start begins.
    pub fn slot(self, start: u64) -> usize {
        self.flags() + (start % 2) as usize * self.pitch()
    }

    pub fn flag(self, memory: &Span, chunk: usize) -> u64 {
        memory.ptr + (chunk * FLAG_BYTES) as u64
    }

    /// `size` bytes on the GPU that begin with the flags, for the peer to map.
    pub fn share(self, worker: &Worker, device: &'static Device, size: usize) -> Result<Region<Kept>> {
        let scratch =
            Scratch::new(device, size, &vec![0; self.flags()], worker.context().arenas(Some(device)))?;
        let span = Span { len: size, ..scratch.span() };
        // SAFETY: the scratch memory has this size, and is on a GPU.
        Ok(worker.register(unsafe { Kept::new(span, true, Arc::new(scratch)) }, Rights::WRITE)?)
    }
}
