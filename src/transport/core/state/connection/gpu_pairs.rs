//! Whether one of our GPUs reaches one of the peer's: what the topology says, and what test copies have shown.

use crate::Result;
use crate::backoff::Backoff;
use crate::cuda_ipc::method;
use crate::topology::{PeerSysDevice, SysDevice};
use crate::transport::path::Path;
use crate::transport::protocol::{Reach, Why};

#[derive(Clone, Copy)]
enum Proof {
    /// No test copy has been made, or the driver failed it, which may be temporary.
    Untested(Backoff),
    Arrived,
    Lost,
}

/// One of our GPUs, by its CUDA ordinal, and one of the peer's.
pub struct GpuPair {
    ours: usize,
    theirs: PeerSysDevice,
    reach: Result<Reach, Why>,
    /// For each method of exporting GPU memory.
    proofs: [Proof; 3],
}

impl GpuPair {
    #[inline]
    pub fn reach(&self) -> Result<&Reach, Why> {
        self.reach.as_ref().map_err(|&why| why)
    }

    /// Whether a test copy must be made now for memory of this `method`. It fails if such memory cannot be used.
    pub fn needs_test(&mut self, method: u8) -> Result<bool, Why> {
        match self.proofs.get_mut(usize::from(method)) {
            None | Some(Proof::Arrived) => Ok(false),
            Some(Proof::Lost) => Err(Why::LostWrites),
            Some(Proof::Untested(backoff)) => backoff.is_due().then_some(true).ok_or(Why::MapFailed),
        }
    }

    /// Takes the result of `TestCopy::run`.
    pub fn record(&mut self, method: u8, result: &Result<Option<bool>>) {
        match (&mut self.proofs[usize::from(method)], result) {
            (proof, Ok(Some(true))) => *proof = Proof::Arrived,
            (proof, Ok(Some(false))) => *proof = Proof::Lost,
            (Proof::Untested(backoff), Err(_)) => backoff.failed(),
            _ => {}
        }
        if method == method::LEGACY && matches!(result, Ok(Some(false))) {
            // Bounce buffers are such memory too.
            self.reach = Err(Why::LostWrites);
        }
    }
}

#[derive(Default)]
pub struct GpuPairs(Vec<GpuPair>);

impl GpuPairs {
    #[inline(always)]
    pub fn get(&mut self, path: &Path, ours: usize, theirs: PeerSysDevice) -> Result<&mut GpuPair, Why> {
        let known = self.0.iter().position(|pair| (pair.ours, pair.theirs) == (ours, theirs));
        let index = known.or_else(|| self.add(path, ours, theirs)).ok_or(Why::UnknownGpu)?;
        Ok(&mut self.0[index])
    }

    #[cold]
    fn add(&mut self, path: &Path, ours: usize, theirs: PeerSysDevice) -> Option<usize> {
        // Only GPUs in the peer's address are remembered, so it cannot make the list grow.
        path.peer().position(theirs)?;
        let reach = path.reach(SysDevice::from_index(ours), theirs);
        self.0.push(GpuPair { ours, theirs, reach, proofs: [Proof::Untested(Backoff::default()); 3] });
        Some(self.0.len() - 1)
    }
}
