//! Mapping a peer's memory, once copies between its GPU and ours are known to arrive.

use std::sync::Arc;

use super::gpu_pairs::{GpuPairs, Need};
use super::test_copy::{Subject, TestCopy, TestMemory, TestResult};
use crate::Error;
use crate::cuda::Device;
use crate::cuda_ipc::check::{self, SCRATCH_BYTES};
use crate::cuda_ipc::{Imports, Place, method};
use crate::memory::{Layout, Span};
use crate::topology::{Gpu, PeerSysDevice};
use crate::transport::config::Config;
use crate::transport::core::state::peer_memory::PeerMemory;
use crate::transport::lanes::RevocationEpoch;
use crate::transport::path::{Carrier, Path};
use crate::transport::protocol::frame::{self, Probe};
use crate::transport::protocol::{Reach, Violation, Why};

pub struct Importer {
    path: Arc<Path>,
    imports: Imports,
    pairs: GpuPairs,
    /// The peer's scratch memory for test copies, by GPU and method of export.
    probes: Vec<((PeerSysDevice, u8), Place)>,
    enable_peer_access: Option<bool>,
    /// Our GPUs for which [`first_test_copies`](Self::first_test_copies) has been called.
    contacted: Vec<usize>,
    last_failure: Option<Error>,
}

impl Importer {
    pub fn new(path: Arc<Path>, config: &Config, epoch: Option<&RevocationEpoch>) -> Self {
        let notice = epoch.map(|epoch| Arc::new(epoch.announce_mapping()) as _);
        Self {
            imports: Imports::new(path.peer().0.process, config.import_cache, notice),
            path,
            pairs: GpuPairs::default(),
            probes: Vec::new(),
            enable_peer_access: config.enable_peer_access,
            contacted: Vec::new(),
            last_failure: None,
        }
    }

    /// The allocations that the peer has exported.
    #[inline]
    pub fn imports(&mut self) -> &mut Imports {
        &mut self.imports
    }

    /// See [`Imports::opened_and_evicted`].
    pub fn opened_and_evicted(&self) -> (u64, u64) {
        self.imports.opened_and_evicted()
    }

    /// Whether another thread is unmapping something, of which the peer must be told afterwards.
    #[inline]
    pub fn is_closing(&self) -> bool {
        self.imports.is_closing()
    }

    /// How one of our GPUs reaches one of the peer's, or why it does not.
    #[inline]
    pub fn reach(&mut self, ours: &Device, theirs: PeerSysDevice) -> Result<&Reach, Why> {
        self.pairs.get(&self.path, ours.ordinal, theirs)?.reach()
    }

    /// `len` bytes of the peer's memory, as the GPU `ours` or else the CPU addresses them.
    ///
    /// It gives `None` until a test copy has ended. If that has yet to start, it is passed to `start_test`.
    #[inline(always)]
    pub fn import(
        &mut self,
        memory: &PeerMemory,
        theirs: Option<PeerSysDevice>,
        len: usize,
        ours: Option<&'static Device>,
        start_test: impl FnOnce(TestCopy),
    ) -> Result<Option<Span>, Why> {
        if let (Some(ours), Some(theirs)) = (ours, theirs)
            && let Reach::Peer(_) = self.reach(ours, theirs)?
            && !self.is_proved(ours, theirs, memory, start_test)?
        {
            return Ok(None);
        }
        match memory {
            PeerMemory::None => Err(Why::NotExportable),
            PeerMemory::Local(lent) => Ok(Some(lent.span.clone())),
            PeerMemory::Placed(place) => {
                self.imports.open(*place, len, ours).map(Some).map_err(|error| self.map_failed(error))
            }
            PeerMemory::Scattered(scattered) => self.open_scattered(scattered, ours).map(Some),
        }
    }

    #[inline(never)]
    fn open_scattered(
        &mut self,
        (place, layout): &(Place, Layout),
        ours: Option<&'static Device>,
    ) -> Result<Span, Why> {
        let whole =
            self.imports.open(*place, layout.extent(), ours).map_err(|error| self.map_failed(error))?;
        whole.select(layout).ok_or(Why::MapFailed)
    }

    #[cold]
    fn map_failed(&mut self, error: Error) -> Why {
        tracing::debug!(%error, peer = %self.path.peer(), "cannot map the peer's memory");
        self.last_failure = Some(error);
        Why::MapFailed
    }

    /// The cause of the last [`Why::MapFailed`].
    pub fn last_failure(&self) -> Option<&Error> {
        self.last_failure.as_ref()
    }

    pub fn on_probe(&mut self, Probe { device, export, offset }: Probe) -> Result<(), Violation> {
        let known = frame::peer_device(device).filter(|&device| self.path.peer().position(device).is_some());
        let (device, place) = (known.ok_or("a GPU that is not in its address")?, Place { export, offset });
        if let Some(method) = self.imports.method(place) {
            self.probes.retain(|&(earlier, _)| earlier != (device, method));
            self.probes.push(((device, method), place));
        }
        Ok(())
    }

    /// Whether copies between `ours` and this kind of memory on another GPU are known to arrive.
    #[inline(never)]
    fn is_proved(
        &mut self,
        ours: &'static Device,
        theirs: PeerSysDevice,
        memory: &PeerMemory,
        start_test: impl FnOnce(TestCopy),
    ) -> Result<bool, Why> {
        let method = match memory {
            PeerMemory::None => None,
            PeerMemory::Local(lent) => Some(method::of(lent.span.class)),
            PeerMemory::Placed(place) => self.imports.method(*place),
            PeerMemory::Scattered(scattered) => self.imports.method(scattered.0),
        };
        // Memory that is not on the peer's GPU has nothing to prove, or will fail to open.
        let Some(method) = method else { return Ok(true) };
        let subject = Subject { ours, theirs, method };
        loop {
            match self.pairs.get(&self.path, ours.ordinal, theirs)?.need(ours, method)? {
                Need::Nothing => return Ok(true),
                Need::Wait => return Ok(false),
                Need::Test => match self.test_copy(subject) {
                    Ok(test) => {
                        start_test(test);
                        return Ok(false);
                    }
                    Err(known) => self.record(subject, known),
                },
            }
        }
    }

    /// Takes the result of a test copy that [`import`](Self::import) has started.
    pub fn record(&mut self, Subject { ours, theirs, method }: Subject, result: TestResult) {
        if let TestResult::Failed(error) = &result {
            self.map_failed(error.clone());
        }
        if let Ok(pair) = self.pairs.get(&self.path, ours.ordinal, theirs) {
            pair.record(method, result);
        }
    }

    /// The test to make, or else its result: another connection may have made it, or it cannot be made.
    fn test_copy(
        &mut self,
        subject @ Subject { ours, theirs, method }: Subject,
    ) -> Result<TestCopy, TestResult> {
        let unknown =
            || TestResult::Failed(Error::invalid("the peer has shown no memory to test the pair with"));
        let (gpu, is_local) =
            (self.path.translate(theirs).ok_or_else(unknown)?, self.path.carrier == Carrier::Process);
        if let Some(arrived) = check::verdict(ours, gpu.uuid(), method, is_local) {
            return Err(arrived.into());
        }
        let memory = if is_local {
            let hidden = || TestResult::Failed(Error::invalid("CUDA does not show the other GPU"));
            TestMemory::Local(gpu.cuda_ordinal().ok_or_else(hidden)?, self.enable_peer_access)
        } else {
            let &(_, place) =
                self.probes.iter().find(|(key, _)| *key == (theirs, method)).ok_or_else(unknown)?;
            TestMemory::Imported(Box::new(
                self.imports.open(place, SCRATCH_BYTES, Some(ours)).map_err(TestResult::Failed)?,
            ))
        };
        Ok(TestCopy { subject, gpu: gpu.uuid(), memory })
    }

    /// The test copies, both ways, between `ours` and the GPU of a peer in this process. Only the first call gives any.
    ///
    /// Their results need not be recorded, as the process remembers them for `import`.
    pub fn first_test_copies(&mut self, ours: &'static Device, our_gpu: Option<&Gpu>) -> Vec<TestCopy> {
        if self.path.carrier != Carrier::Process || self.contacted.contains(&ours.ordinal) {
            return Vec::new();
        }
        self.contacted.push(ours.ordinal);
        let mut tests = Vec::new();
        if let Some(theirs) = self.path.peer().gpu().map(|gpu| gpu.sys_device())
            && matches!(self.reach(ours, theirs), Ok(Reach::Peer(_)))
            && let (Some(our_gpu), Some(their_gpu)) = (our_gpu, self.path.translate(theirs))
            && let Some(Ok(other)) = their_gpu.cuda_ordinal().map(Device::get)
        {
            for (from, to, gpu) in [(ours, other, their_gpu), (other, ours, our_gpu)] {
                tests.extend([method::LEGACY, method::VMM].map(|method| TestCopy {
                    subject: Subject { ours: from, theirs, method },
                    gpu: gpu.uuid(),
                    memory: TestMemory::Local(to.ordinal, self.enable_peer_access),
                }));
            }
        }
        tests
    }
}
