//! Where a message waits between the sender's kernel and the receiver's: its flags, and then three slots.
//!
//! Start n uses slot n mod 3. It ends only when the receiver has begun start n - 1, and so has taken message n - 2. The next
//! start then finds its slot free. Two slots would need a signal after the receiver's copy, whose fence adds 1 µs to a step.

use super::runs::chunks;
use crate::cuda::Device;
use crate::memory::Kept;
use crate::{Region, Result, Rights, Worker};

/// Each flag has a sector of the GPU's cache to itself.
const FLAG_BYTES: usize = 32;
const ALIGNMENT: usize = 256;
const SLOTS: usize = 3;

/// The places in the mailbox of a message of this length.
#[derive(Clone, Copy)]
pub struct Shape {
    pub len: usize,
}

impl Shape {
    /// That of a sender's credit, which is one flag.
    pub const CREDIT: Self = Self { len: 0 };

    /// The bytes of the flags. A short message has one for each chunk, and a long one uses only the first.
    fn flags(self) -> usize {
        (chunks(self.len).len() * FLAG_BYTES).next_multiple_of(ALIGNMENT)
    }

    /// From one slot to the next.
    pub fn pitch(self) -> usize {
        self.len.next_multiple_of(ALIGNMENT)
    }

    pub fn size(self) -> usize {
        self.flags() + SLOTS * self.pitch()
    }

    /// Where the slot of this start begins.
    pub fn slot(self, start: u64) -> usize {
        self.flags() + start as usize % SLOTS * self.pitch()
    }

    pub fn flag(self, mailbox: u64, chunk: usize) -> u64 {
        mailbox + (chunk * FLAG_BYTES) as u64
    }

    /// A mailbox on the GPU, for the peer to map.
    pub fn share(self, worker: &Worker, device: &'static Device) -> Result<Region<Kept>> {
        let arenas = worker.context().arenas(Some(device));
        Ok(worker
            .register(Kept::scratch(device, self.size(), &vec![0; self.flags()], arenas)?, Rights::WRITE)?)
    }
}
