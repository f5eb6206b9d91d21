//! A copy to another GPU and back, which proves that peer copies arrive. See `cuda_ipc::check`.

use crate::cuda::Device;
use crate::cuda::pointer::Class;
use crate::cuda_ipc::{check, method};
use crate::memory::Span;
use crate::topology::{GpuUuid, PeerSysDevice};
use crate::{Error, Result};

/// What a test is about: one of our GPUs, one of the peer's, and a method of exporting memory.
#[derive(Clone, Copy)]
pub struct Subject {
    pub ours: &'static Device,
    pub theirs: PeerSysDevice,
    pub method: u8,
}

pub enum TestMemory {
    /// That of the GPU with this ordinal in this process, with whether peer access to it may be enabled.
    Local(usize, Option<bool>),
    /// Another process's scratch memory, mapped here.
    Imported(Box<Span>),
}

pub enum TestResult {
    Arrived,
    Lost,
    /// Without peer access, such memory is not copied directly, so there is nothing to test. The span is a sample of it.
    Unmapped(Box<Span>),
    /// The driver failed the test, which may be temporary.
    Failed(Error),
}

impl From<bool> for TestResult {
    fn from(arrived: bool) -> Self {
        if arrived { Self::Arrived } else { Self::Lost }
    }
}

pub struct TestCopy {
    pub subject: Subject,
    pub(super) gpu: GpuUuid,
    pub(super) memory: TestMemory,
}

impl TestCopy {
    /// Makes the copy, and waits for it.
    pub fn run(self) -> TestResult {
        self.try_run().unwrap_or_else(TestResult::Failed)
    }

    fn try_run(self) -> Result<TestResult> {
        let Self { subject: Subject { ours, method, .. }, gpu, memory } = self;
        let (scratch, is_local) = match memory {
            TestMemory::Imported(scratch) => (*scratch, false),
            TestMemory::Local(ordinal, enable_peer_access) => {
                let other = Device::get(ordinal)?;
                let scratch = check::scratch(other, method)?;
                if method == method::LEGACY {
                    ours.enable_peer(other, enable_peer_access)?;
                    if scratch.class == Class::Legacy && !scratch.is_mapped_on(ours) {
                        return Ok(TestResult::Unmapped(Box::new(scratch)));
                    }
                }
                (scratch, true)
            }
        };
        // SAFETY: it is scratch memory of ours, or the span holds the mapping of the peer's.
        unsafe { check::copies_arrive(ours, gpu, method, is_local, &scratch) }.map(TestResult::from)
    }
}
