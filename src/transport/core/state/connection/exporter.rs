//! Letting a peer map our memory.
//!
//! Before a peer copies from another GPU, it makes a test copy to prove that such copies arrive. So with the first buffer
//! of each GPU and kind of memory, it is also sent a `Probe` frame that names scratch memory of that kind.

use std::sync::Arc;

use zerocopy::IntoBytes;

use super::link::FrameLink;
use crate::backoff::Backoff;
use crate::cuda::Device;
use crate::cuda_ipc::{Announcement, Exports, Place, check, method};
use crate::memory::Span;
use crate::transport::group_latch::LatchHold;
use crate::transport::lanes::Lent;
use crate::transport::path::{Carrier, Path};
use crate::transport::protocol::frame::{Export, HOST, Head, Probe, Release};

/// Within a process nothing is mapped. This stands in a frame for the span that was passed ahead of it.
const LENT: Place = Place { export: 1, offset: 0 };

/// The sys_device of a span's memory, as frames carry it.
#[inline]
pub fn device_of(span: &Span) -> u16 {
    span.device.map_or(HOST, |device| device.ordinal as u16)
}

/// Scratch memory of ours that the peer needs for its test copies.
struct Scratch {
    device: &'static Device,
    method: u8,
    /// 0 until it has been exported.
    export: u64,
    next_try: Backoff,
}

pub struct Exporter {
    path: Arc<Path>,
    /// Whether the peer is on this host, where it can map memory at all.
    can_map: bool,
    exports: Exports,
    scratch: Vec<Scratch>,
    /// Whether any of that has yet to be exported.
    owes_scratch: bool,
}

impl Exporter {
    pub fn new(path: Arc<Path>, can_map: bool) -> Self {
        Self { path, can_map, exports: Exports::default(), scratch: Vec::new(), owes_scratch: false }
    }

    /// Where another process reaches `span`, if that needs no frame.
    #[inline(always)]
    pub fn known(&self, span: &Span) -> Option<Place> {
        self.exports.known(span).filter(|_| !self.owes_scratch)
    }

    /// Lets the peer reach `span`, if it can. The next frame on the link must name the place.
    ///
    /// With a `hold`, the allocation stays exported until that stream group's transfer has ended.
    ///
    /// # Safety
    /// The memory stays valid until the peer has said that it is done with it, or it has been revoked.
    #[inline(always)]
    pub unsafe fn export(
        &mut self,
        link: &mut FrameLink,
        span: &Span,
        hold: Option<&Arc<LatchHold>>,
    ) -> Option<Place> {
        if span.parts().is_some() {
            return None;
        } else if self.path.carrier == Carrier::Process {
            link.get()?.lend(Lent { span: span.clone(), latch_hold: hold.cloned() });
            return Some(LENT);
        }
        let place = self.exports.known(span).or_else(|| {
            // SAFETY: the caller vouches for the memory.
            let place = unsafe { self.export_allocation(link, span) }?;
            span.device.into_iter().for_each(|device| self.owe_scratch(device, method::of(span.class)));
            Some(place)
        })?;
        if self.owes_scratch {
            self.export_scratch(link);
        }
        if let Some(hold) = hold {
            self.exports.keep_for(place, Arc::downgrade(hold) as _);
        }
        Some(place)
    }

    /// # Safety
    /// As for [`export`](Self::export).
    unsafe fn export_allocation(&mut self, link: &mut FrameLink, span: &Span) -> Option<Place> {
        if !self.can_map || (!span.is_host() && !self.path.maps) {
            return None;
        }
        let (socket, mut frames) = (link.get()?, Vec::new());
        let announce = |replaced: Vec<u64>, Announcement { id, size, method, pool, handle, fds }| {
            frames.extend(replaced.into_iter().map(|export| Release { export }.wire().as_bytes().to_vec()));
            let passed = fds.is_empty() || socket.send_descriptors(id, &fds);
            let head = Export { method, descriptors: fds.len() as u8, id, size, pool };
            frames.extend(passed.then(|| [head.wire().as_bytes(), &handle].concat()));
            passed
        };
        // SAFETY: the caller vouches for the memory.
        let place = unsafe { self.exports.share(span, announce) };
        frames.iter().for_each(|frame| link.send(&[frame]));
        place
    }

    /// Notes that such memory has been exported. A peer that sees only this very GPU makes no test copy.
    fn owe_scratch(&mut self, device: &'static Device, method: u8) {
        let is_ours = |gpu: &crate::PeerGpu| {
            self.path
                .translate(gpu.sys_device())
                .is_some_and(|gpu| gpu.cuda_ordinal() == Some(device.ordinal))
        };
        if !self.scratch.iter().any(|known| known.device == device && known.method == method)
            && !self.path.peer().gpus().iter().all(is_ours)
        {
            self.scratch.push(Scratch { device, method, export: 0, next_try: Backoff::default() });
            self.owes_scratch = true;
        }
    }

    #[cold]
    fn export_scratch(&mut self, link: &mut FrameLink) {
        let mut all = std::mem::take(&mut self.scratch);
        for owed in all.iter_mut().filter(|scratch| scratch.export == 0) {
            if !owed.next_try.is_due() {
                continue;
            }
            owed.next_try.failed();
            if let Ok(scratch) = check::scratch(owed.device, owed.method)
                // SAFETY: scratch memory is never freed.
                && let Some(Place { export, offset }) = unsafe { self.export_allocation(link, &scratch) }
            {
                link.send(&[Probe { device: device_of(&scratch), export, offset }.wire().as_bytes()]);
                owed.export = export;
            }
        }
        self.owes_scratch = all.iter().any(|scratch| scratch.export == 0);
        self.scratch = all;
    }

    /// The peer has unmapped an allocation. If that was scratch memory, it is exported again when next needed.
    pub fn on_released(&mut self, export: u64) {
        self.exports.released(export);
        for scratch in self.scratch.iter_mut().filter(|scratch| scratch.export == export) {
            (scratch.export, self.owes_scratch) = (0, true);
        }
    }

    /// The allocations that the peer may have mapped.
    pub fn exports(&mut self) -> &mut Exports {
        &mut self.exports
    }
}
