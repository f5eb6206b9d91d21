//! Whether one of our GPUs reaches one of the peer's: what the topology says, and the test copies that prove it.

use zerocopy::IntoBytes;

use super::connection::Conn;
use super::outgoing::device_of;
use super::state::PeerMemory;
use crate::backoff::Backoff;
use crate::cuda::Device;
use crate::cuda_ipc::check::{self, SCRATCH_BYTES};
use crate::cuda_ipc::{Place, method};
use crate::topology::{Gpu, PeerSysDevice, SysDevice};
use crate::transport::protocol::frame::{self, Head, Probe};
use crate::transport::protocol::{Reach, Violation, Why};
use crate::{Error, Result};

#[derive(Clone, Copy)]
enum Proof {
    /// No test copy has been made, or the driver failed it, which may pass.
    Open(Backoff),
    Arrived,
    Lost,
}

/// One of our GPUs and one of the peer's.
struct Pairing {
    ours: usize,
    theirs: PeerSysDevice,
    reach: Result<Reach, Why>,
    /// For each method of exporting GPU memory.
    proofs: [Proof; 3],
}

/// Scratch memory of ours that the peer needs for its test copies.
struct Scratch {
    device: &'static Device,
    method: u8,
    /// 0 until the peer has been shown it.
    export: u64,
    next_try: Backoff,
}

#[derive(Default)]
pub(super) struct Pairings {
    known: Vec<Pairing>,
    ours: Vec<Scratch>,
    /// Whether any of those has yet to be shown.
    owes_scratch: bool,
    /// The peer's scratch memory, by GPU and method.
    theirs: Vec<((PeerSysDevice, u8), Place)>,
    pub enable_peer_access: Option<bool>,
    /// Our GPUs for which [`Conn::make_contact`] has run.
    contacted: Vec<usize>,
}

impl Pairings {
    #[inline]
    pub fn owes_scratch(&self) -> bool {
        self.owes_scratch
    }

    /// The peer has closed an export. If that was scratch memory, it is shown again.
    pub fn released(&mut self, export: u64) {
        for scratch in self.ours.iter_mut().filter(|scratch| scratch.export == export) {
            (scratch.export, self.owes_scratch) = (0, true);
        }
    }
}

impl Conn {
    /// Notes that the peer has been shown such memory. One that sees only this very GPU has no pair to check.
    pub(super) fn owe_scratch(&mut self, device: &'static Device, method: u8) {
        let is_ours = |gpu: &crate::PeerGpu| {
            self.path
                .translate(gpu.sys_device())
                .is_some_and(|gpu| gpu.cuda_ordinal() == Some(device.ordinal))
        };
        let pairings = &mut self.pairings;
        if !pairings.ours.iter().any(|known| known.device == device && known.method == method)
            && !self.path.peer().gpus().iter().all(is_ours)
        {
            pairings.ours.push(Scratch { device, method, export: 0, next_try: Backoff::default() });
            pairings.owes_scratch = true;
        }
    }

    #[cold]
    pub(super) fn export_scratch(&mut self) {
        let mut all = std::mem::take(&mut self.pairings.ours);
        for owed in all.iter_mut().filter(|scratch| scratch.export == 0) {
            if !owed.next_try.is_due() {
                continue;
            }
            owed.next_try.failed();
            if let Ok(scratch) = check::scratch(owed.device, owed.method)
                && let Some(Place { export, offset }) = self.export_allocation(&scratch)
            {
                self.send(&[Probe { device: device_of(&scratch), export, offset }.wire().as_bytes()]);
                owed.export = export;
            }
        }
        self.pairings.owes_scratch = all.iter().any(|scratch| scratch.export == 0);
        self.pairings.ours = all;
    }

    pub(super) fn on_probe(&mut self, Probe { device, export, offset }: Probe) -> Result<(), Violation> {
        let known = frame::peer_device(device).filter(|&device| self.path.peer().position(device).is_some());
        let (device, place) = (known.ok_or("a GPU that is not in its address")?, Place { export, offset });
        if let Some(method) = self.mappings.imports.method(place) {
            self.pairings.theirs.retain(|&(earlier, _)| earlier != (device, method));
            self.pairings.theirs.push(((device, method), place));
        }
        Ok(())
    }

    #[inline(always)]
    fn pairing(&mut self, ours: &Device, theirs: PeerSysDevice) -> Option<usize> {
        let (pairings, ours) = (&self.pairings.known, ours.ordinal);
        let known = pairings.iter().position(|known| (known.ours, known.theirs) == (ours, theirs));
        known.or_else(|| self.add_pairing(ours, theirs))
    }

    #[cold]
    fn add_pairing(&mut self, ours: usize, theirs: PeerSysDevice) -> Option<usize> {
        // Only GPUs in the peer's address are remembered, so it cannot make the list grow.
        self.path.peer().position(theirs)?;
        let (reach, pairings) =
            (self.path.reach(SysDevice::from_index(ours), theirs), &mut self.pairings.known);
        pairings.push(Pairing { ours, theirs, reach, proofs: [Proof::Open(Backoff::default()); 3] });
        Some(pairings.len() - 1)
    }

    #[inline]
    pub(super) fn reach(&mut self, ours: &Device, theirs: PeerSysDevice) -> Result<&Reach, Why> {
        let index = self.pairing(ours, theirs).ok_or(Why::UnknownGpu)?;
        self.pairings.known[index].reach.as_ref().map_err(|&why| why)
    }

    /// Fails unless copies between `ours` and this memory of `theirs` are known to arrive.
    #[inline(always)]
    pub(super) fn check_pair(
        &mut self,
        ours: &'static Device,
        theirs: PeerSysDevice,
        memory: &PeerMemory,
    ) -> Result<(), Why> {
        let index = self.pairing(ours, theirs).ok_or(Why::UnknownGpu)?;
        match self.pairings.known[index].reach {
            Ok(Reach::Same) => Ok(()),
            Ok(Reach::Peer(_)) => self.prove(index, ours, memory),
            Err(why) => Err(why),
        }
    }

    #[inline(never)]
    fn prove(&mut self, index: usize, ours: &'static Device, memory: &PeerMemory) -> Result<(), Why> {
        let method = match memory {
            PeerMemory::None => None,
            PeerMemory::Local(lent) => Some(method::of(lent.span.class)),
            PeerMemory::Placed(place) => self.mappings.imports.method(*place),
        };
        let Pairing { theirs, proofs, .. } = &mut self.pairings.known[index];
        // Memory that is not on the peer's GPU has nothing to prove, or will fail to open.
        let Some((method, proof)) =
            method.and_then(|method| Some((method, proofs.get_mut(usize::from(method))?)))
        else {
            return Ok(());
        };
        let (theirs, mut backoff) = match proof {
            Proof::Arrived => return Ok(()),
            Proof::Lost => return Err(Why::LostWrites),
            Proof::Open(backoff) => (*theirs, backoff.is_due().then_some(*backoff).ok_or(Why::MapFailed)?),
        };
        let (proof, result) = match self.test_copy(ours, theirs, method) {
            Ok(None) => return Ok(()),
            Ok(Some(true)) => (Proof::Arrived, Ok(())),
            Ok(Some(false)) => (Proof::Lost, Err(Why::LostWrites)),
            Err(error) => {
                backoff.failed();
                (Proof::Open(backoff), Err(self.map_failed(error)))
            }
        };
        let pairing = &mut self.pairings.known[index];
        pairing.proofs[usize::from(method)] = proof;
        if method == method::LEGACY && matches!(proof, Proof::Lost) {
            // Bounce buffers are such memory too.
            pairing.reach = Err(Why::LostWrites);
        }
        result
    }

    /// Whether it arrived. `None` if such memory is not copied directly for now.
    fn test_copy(
        &mut self,
        ours: &'static Device,
        theirs: PeerSysDevice,
        method: u8,
    ) -> Result<Option<bool>> {
        let unknown = || Error::invalid("the peer has shown no memory to test the pair with");
        let gpu = self.path.translate(theirs).ok_or_else(unknown)?;
        if self.local {
            return test_local_copy(ours, gpu, method, self.pairings.enable_peer_access);
        }
        let (probes, imports) = (&self.pairings.theirs, &mut self.mappings.imports);
        let memory = || {
            let &(_, place) = probes.iter().find(|(key, _)| *key == (theirs, method)).ok_or_else(unknown)?;
            imports.open(place, SCRATCH_BYTES, Some(ours))
        };
        check::copies_arrive(ours, gpu.uuid(), method, false, memory).map(Some)
    }

    /// Enables peer access and makes the test copies between `ours` and the GPU of a worker of this process, both ways.
    ///
    /// A stream is about to be held for a transfer, and nothing says that the driver does these without waiting for it.
    pub(super) fn make_contact(&mut self, ours: &'static Device, our_gpu: Option<&Gpu>) {
        if !self.local || self.pairings.contacted.contains(&ours.ordinal) {
            return;
        }
        self.pairings.contacted.push(ours.ordinal);
        let Some(theirs) = self.path.peer().gpu().map(|gpu| gpu.sys_device()) else { return };
        if matches!(self.reach(ours, theirs), Ok(Reach::Peer(_)))
            && let (Some(our_gpu), Some(their_gpu)) = (our_gpu, self.path.translate(theirs))
            && let Some(Ok(other)) = their_gpu.cuda_ordinal().map(Device::get)
        {
            for (from, to) in [(ours, their_gpu), (other, our_gpu)] {
                for method in [method::LEGACY, method::VMM] {
                    // The transfer tries again, and reports a failure.
                    let _ = test_local_copy(from, to, method, self.pairings.enable_peer_access);
                }
            }
        }
    }
}

fn test_local_copy(
    ours: &'static Device,
    gpu: &Gpu,
    method: u8,
    may_enable: Option<bool>,
) -> Result<Option<bool>> {
    let other =
        Device::get(gpu.cuda_ordinal().ok_or_else(|| Error::invalid("CUDA does not show the other GPU"))?)?;
    let memory = check::scratch(other, method)?;
    if method == method::LEGACY {
        ours.enable_peer(other, may_enable)?;
        if memory.class == crate::cuda::pointer::Class::Legacy && !memory.is_mapped_on(ours) {
            return Ok(None);
        }
    }
    check::copies_arrive(ours, gpu.uuid(), method, true, || Ok(memory)).map(Some)
}
