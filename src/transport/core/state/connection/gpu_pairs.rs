//! Whether one of our GPUs reaches one of the peer's: what the topology says, and what test copies have shown.

use super::test_copy::TestResult;
use crate::backoff::Backoff;
use crate::cuda::Device;
use crate::cuda_ipc::method;
use crate::memory::Span;
use crate::topology::{PeerSysDevice, SysDevice};
use crate::transport::path::Path;
use crate::transport::protocol::{Reach, Why};

/// What is known of copies of one kind of memory.
enum Proof {
    Untested,
    Testing,
    /// The last test has failed, and no transfer has been told yet.
    Failed,
    Arrived,
    Lost,
    /// See [`TestResult::Unmapped`]. The program may enable peer access at any time.
    Unmapped(Box<Span>),
}

/// What a transfer has to do about the test copy.
pub enum Need {
    Nothing,
    Wait,
    Test,
}

/// One of our GPUs, by its CUDA ordinal, and one of the peer's.
pub struct GpuPair {
    ours: usize,
    theirs: PeerSysDevice,
    reach: Result<Reach, Why>,
    /// For each method of exporting GPU memory, with when to test again after a failure.
    proofs: [(Proof, Backoff); 3],
}

impl GpuPair {
    #[inline]
    pub fn reach(&self) -> Result<&Reach, Why> {
        self.reach.as_ref().map_err(|&why| why)
    }

    /// It fails if this kind of memory cannot be used now. After [`Need::Test`], [`record`](Self::record) must follow.
    pub fn need(&mut self, ours: &Device, method: u8) -> Result<Need, Why> {
        let Some((proof, backoff)) = self.proofs.get_mut(usize::from(method)) else {
            return Ok(Need::Nothing);
        };
        match proof {
            Proof::Arrived => Ok(Need::Nothing),
            Proof::Unmapped(sample) if !sample.is_mapped_on(ours) => Ok(Need::Nothing),
            Proof::Testing => Ok(Need::Wait),
            Proof::Lost => Err(Why::LostWrites),
            Proof::Failed => {
                *proof = Proof::Untested;
                Err(Why::MapFailed)
            }
            Proof::Untested if !backoff.is_due() => Err(Why::MapFailed),
            Proof::Untested | Proof::Unmapped(_) => {
                *proof = Proof::Testing;
                Ok(Need::Test)
            }
        }
    }

    pub fn record(&mut self, method: u8, result: TestResult) {
        let (proof, backoff) = &mut self.proofs[usize::from(method)];
        *proof = match result {
            TestResult::Arrived => Proof::Arrived,
            TestResult::Lost => Proof::Lost,
            TestResult::Unmapped(sample) => Proof::Unmapped(sample),
            TestResult::Failed(_) => {
                backoff.failed();
                Proof::Failed
            }
        };
        if method == method::LEGACY && matches!(proof, Proof::Lost) {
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
        self.0.push(GpuPair {
            ours,
            theirs,
            reach,
            proofs: std::array::from_fn(|_| (Proof::Untested, Backoff::default())),
        });
        Some(self.0.len() - 1)
    }
}
