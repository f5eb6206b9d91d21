//! Exporting memory to a connection's peer, and reaching what it exports.

use std::sync::Arc;

use zerocopy::IntoBytes;

use super::State;
use super::connection::Conn;
use super::state::{ConnId, Op, OpId, PeerMemory, Retry, Role};
use crate::Error;
use crate::cuda::{Device, reclaim};
use crate::cuda_ipc::{Announcement, Exports, Imports, Place, method};
use crate::memory::{Description, Span};
use crate::topology::PeerSysDevice;
use crate::transport::group_latch::LatchHold;
use crate::transport::lanes::{Lent, RevocationEpoch};
use crate::transport::protocol::frame::{Export, Head, Release, Released};
use crate::transport::protocol::{Violation, Why};

/// Within a process, the place of whatever was lent with the frame.
const LENT: Place = Place { export: 1, offset: 0 };

pub(super) struct Mappings {
    exports: Exports,
    pub imports: Imports,
    /// The last failure to map.
    pub failure: Option<Error>,
}

impl Mappings {
    pub fn new(process: u64, capacity: usize, epoch: Option<&RevocationEpoch>) -> Self {
        let notice = epoch.map(|epoch| Arc::new(epoch.announce_mapping()) as _);
        Self { exports: Exports::default(), imports: Imports::new(process, capacity, notice), failure: None }
    }

    #[inline]
    pub fn is_closing(&self) -> bool {
        self.imports.is_closing()
    }

    pub fn has_exports(&self) -> bool {
        !self.exports.is_empty()
    }
}

impl Conn {
    /// Lets the peer reach `span`, if it can. The next frame must name the place.
    #[inline(always)]
    pub(super) fn export(&mut self, span: &Span, latch_hold: Option<&Arc<LatchHold>>) -> Option<Place> {
        if self.local {
            self.link.as_mut()?.lend(Lent { span: span.clone(), latch_hold: latch_hold.cloned() });
            return Some(LENT);
        }
        let place = self.mappings.exports.known(span).or_else(|| {
            let place = self.export_allocation(span)?;
            span.device.into_iter().for_each(|device| self.owe_scratch(device, method::of(span.class)));
            Some(place)
        })?;
        if self.pairings.owes_scratch() {
            self.export_scratch();
        }
        if let Some(latch_hold) = latch_hold {
            self.mappings.exports.keep_for(place, Arc::downgrade(latch_hold) as _);
        }
        Some(place)
    }

    pub(super) fn export_allocation(&mut self, span: &Span) -> Option<Place> {
        if self.epoch.is_none() || (!span.is_host() && !self.path.maps) {
            return None;
        }
        let (link, mut frames) = (self.link.as_mut()?, Vec::new());
        let place = self.mappings.exports.share(
            span,
            |replaced, Announcement { id, size, method, pool, handle, fds }| {
                frames
                    .extend(replaced.into_iter().map(|export| Release { export }.wire().as_bytes().to_vec()));
                let passed = fds.is_empty() || link.send_descriptors(id, &fds);
                let head = Export { method, descriptors: fds.len() as u8, id, size, pool };
                frames.extend(passed.then(|| [head.wire().as_bytes(), &handle].concat()));
                passed
            },
        );
        frames.iter().for_each(|frame| self.send(&[frame]));
        place
    }

    /// What a frame's `export` and `offset` name. Call it once for each frame that has them.
    #[inline(always)]
    pub(super) fn peer_memory(&mut self, export: u64, offset: u64) -> PeerMemory {
        match &mut self.link {
            Some(link) if self.local && export != 0 => {
                link.take_lent().map_or(PeerMemory::None, |lent| PeerMemory::Local(Box::new(lent)))
            }
            _ => PeerMemory::placed(export, offset),
        }
    }

    /// `len` bytes of the peer's memory, as `ours` or the CPU addresses them.
    #[inline(always)]
    pub(super) fn import(
        &mut self,
        memory: &PeerMemory,
        theirs: Option<PeerSysDevice>,
        len: usize,
        ours: Option<&'static Device>,
    ) -> Result<Span, Why> {
        if let (Some(ours), Some(theirs)) = (ours, theirs) {
            self.check_pair(ours, theirs, memory)?;
        }
        match memory {
            PeerMemory::None => Err(Why::NotExportable),
            PeerMemory::Local(lent) => Ok(lent.span.clone()),
            PeerMemory::Placed(place) => {
                self.mappings.imports.open(*place, len, ours).map_err(|error| self.map_failed(error))
            }
        }
    }

    #[cold]
    pub(super) fn map_failed(&mut self, error: Error) -> Why {
        tracing::debug!(%error, peer = %self.path.peer(), "cannot map the peer's memory");
        self.mappings.failure = Some(error);
        Why::MapFailed
    }

    /// Begins an access to the peer's memory, unless it has revoked something that we have yet to read of.
    #[inline]
    pub(super) fn begin_access(&mut self) -> Option<u64> {
        let access = self.accesses.begin_access(self.epoch.as_ref()?);
        self.stalled |= access.is_none();
        access
    }

    #[inline]
    pub(super) fn end_access(&mut self, access: u64) {
        if let Some(epoch) = &self.epoch {
            self.accesses.end_access(epoch, access);
        }
    }

    #[inline]
    pub(super) fn knows_all_revocations(&self) -> bool {
        self.epoch.as_ref().is_none_or(|epoch| self.accesses.is_current(epoch))
    }

    pub(super) fn on_export(&mut self, head: Export, handle: &[u8]) -> Result<(), Violation> {
        let Export { method, descriptors, id, size, pool } = head;
        let link =
            self.link.as_mut().filter(|_| self.epoch.is_some()).ok_or("an export from another host")?;
        let fds = if descriptors > 0 { link.take_descriptors(id) } else { Vec::new() };
        self.mappings.imports.learn(Announcement { id, size, method, pool, handle: handle.to_vec(), fds })
    }

    pub(super) fn on_release(&mut self, export: u64) {
        self.mappings.imports.close(export);
    }

    pub(super) fn on_released(&mut self, export: u64) {
        self.mappings.exports.released(export);
        self.pairings.released(export);
    }
}

impl State {
    /// Tells the peer which of its allocations we have closed.
    pub(super) fn report_closed(&mut self, conn: ConnId) {
        for export in self.conns[conn].mappings.imports.take_closed() {
            self.send(conn, Released { export });
        }
    }

    /// Closes what an ended connection had mapped, and keeps what it had exported until the peer has closed that.
    pub(super) fn end_mappings(&mut self, id: ConnId) {
        let Conn { mappings, epoch, .. } = &mut self.conns[id];
        mappings.imports.clear();
        let exports = Arc::new(std::mem::take(&mut mappings.exports));
        if let Some(epoch) = epoch.clone().filter(|epoch| exports.has_gpu_memory() && epoch.is_mapped()) {
            self.lingering.retain(|exports| exports.strong_count() > 0);
            self.lingering.push(Arc::downgrade(&exports));
            reclaim::defer_until(move || !epoch.is_mapped(), move || drop(exports));
        }
    }

    /// Has every peer close its mappings of this memory.
    pub fn post_unmap(&mut self, memory: Description) -> OpId {
        let id = self.add(Op::new(Role::Unmap, memory));
        self.unmap(id);
        id
    }

    pub(super) fn unmap(&mut self, id: OpId) {
        let Some(span) = self.requests.running(id).map(|op| op.span.clone()) else {
            return;
        };
        let mut is_mapped =
            self.lingering.iter().filter_map(|ended| ended.upgrade()).any(|ended| ended.covers(&span));
        for index in 0..self.live.len() {
            let conn = self.live[index];
            for export in self.conns[conn].mappings.exports.withdraw_under(&span) {
                self.send(conn, Release { export });
            }
            is_mapped |= self.conns[conn].mappings.exports.covers(&span);
        }
        if is_mapped { self.deferred.retry(Retry::Unmap(id)) } else { self.succeed(id) }
    }

    /// Readies a connection for a transfer of this GPU's memory that a stream will wait for.
    pub fn make_contact(&mut self, conn: ConnId, device: &'static Device) {
        self.conns[conn].make_contact(device, self.env.info().machine.visible().get(device.ordinal));
    }

    /// Has peers close the allocations that were freed: those of our allocator, or any.
    pub(super) fn withdraw_freed(&mut self, ours_only: bool) {
        for index in 0..self.live.len() {
            let conn = self.live[index];
            for export in self.conns[conn].mappings.exports.withdraw_freed(ours_only) {
                self.send(conn, Release { export });
            }
        }
    }
}
