//! The record of one connection.

use std::sync::Arc;

use super::attachments::Attachments;
use super::backlog::Backlog;
use super::cross_memory::CrossMemory;
use super::departure::{Departure, Pair};
use super::exporter::Exporter;
use super::importer::Importer;
use super::layouts::Layouts;
use super::link::FrameLink;
use super::offers::Offers;
use super::pins::Pins;
use super::pipeline::Pipeline;
use super::stalled_sends::StalledSends;
use super::want_list::WantList;
use crate::cuda_ipc::{Announcement, Place};
use crate::memory::Span;
use crate::transport::config::Config;
use crate::transport::core::state::byte_streams::StreamKey;
use crate::transport::core::state::counters::Counters;
use crate::transport::core::state::keys::OpId;
use crate::transport::core::state::lease::Lease;
use crate::transport::core::state::peer_memory::PeerMemory;
use crate::transport::group_latch::LatchHold;
use crate::transport::lanes::{AccessEpochs, Link, RevocationEpoch};
use crate::transport::path::{Carrier, Path};
use crate::transport::protocol::frame::{Channel, Export, HOST, Leave, Probe};
use crate::transport::protocol::{CopyLeader, Credits, Source, Violation, Why, WorkerId};
use crate::{Error, Result};

/// How a connection came about.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Origin {
    /// We connected to the peer's address or listener.
    Dialled,
    /// The peer connected to our address. It stays open until the peer closes it.
    Incoming,
    /// The peer connected to a listener.
    Accepted,
}

pub struct Conn {
    pub path: Arc<Path>,
    pub peer: WorkerId,
    /// Its number among the connections that one worker made to the other. If each worker connects to the other's
    /// address, the two connections with the same number form a *pair*, which users see as one.
    pub pair_index: u64,
    /// The peer and the pair index in one word, by which receives are matched.
    pub source: Source,
    pub origin: Origin,
    /// Whether the peer is in this process.
    pub local: bool,
    pub copy_leader: Arc<CopyLeader>,

    pub link: FrameLink,
    /// Set if the two sides can map each other's memory.
    epoch: Option<RevocationEpoch>,
    accesses: AccessEpochs,
    pub exporter: Exporter,
    pub importer: Importer,
    pub attachments: Attachments,
    pub pins: Pins,
    pub cross_memory: CrossMemory,
    /// Under which threads' own workers put and get on it.
    pub leases: Vec<Arc<Lease>>,

    /// For messages, which take up the receiver's window until its user receives them.
    pub credits: Credits,
    /// For puts, gets and atomics, which end without the help of the peer's user.
    pub access_credits: Credits,
    pub backlog: Backlog,
    pub stalled_sends: StalledSends,
    pub want_list: WantList,
    pub pipeline: Pipeline,

    pub offers: Offers,
    pub layouts: Layouts,
    /// Messages that were sent, and how many of them a flush has confirmed.
    pub messages: usize,
    pub flushed: usize,

    /// Ops that depend on it and are not done.
    pub ops: usize,
    /// Those that a fence waits for.
    pub fenced: usize,
    /// The user's endpoints.
    pub handles: usize,
    /// It ends once it has no op left, and no frame waits for room.
    pub draining: bool,
    /// It takes no new ops.
    pub closing: bool,
    /// One side aborted it. The paired connection then ends too, and does not take over its receives.
    pub aborted: bool,
    pub departure: Departure,
    ended: Option<Error>,
    /// It has ended, and the follow-ups of that have yet to run.
    pub is_ending: bool,
    /// It ended before it was accepted, so its messages count among those of departed peers.
    pub is_shelved: bool,

    pub counters: Counters,
    /// Why a transfer last had to be staged, as a code and in words.
    pub fallback: Option<(Why, String)>,
}

impl Conn {
    pub fn new(
        link: Box<dyn Link>,
        path: Arc<Path>,
        pair_index: u64,
        origin: Origin,
        config: &Config,
    ) -> Self {
        if path.carrier == Carrier::Socket {
            crate::cuda::note_neighbour();
        }
        let epoch = link.epoch();
        Self {
            peer: path.peer().worker(),
            pair_index,
            source: Source::new(path.peer().worker(), pair_index),
            origin,
            local: path.carrier == Carrier::Process,
            copy_leader: CopyLeader::with(path.peer().0.process),
            cross_memory: CrossMemory::new(link.peer_pid().filter(|_| config.cma)),
            leases: Vec::new(),
            link: FrameLink::new(link),
            exporter: Exporter::new(path.clone(), epoch.is_some()),
            importer: Importer::new(path.clone(), config, epoch.as_ref()),
            path,
            epoch,
            accesses: AccessEpochs::default(),
            attachments: Attachments::default(),
            pins: Pins::default(),
            credits: Credits::new(config.receive_window),
            access_credits: Credits::new(config.receive_window),
            backlog: Backlog::default(),
            stalled_sends: StalledSends::default(),
            want_list: WantList::default(),
            pipeline: Pipeline::default(),
            offers: Offers::default(),
            layouts: Layouts::default(),
            messages: 0,
            flushed: 0,
            ops: 0,
            fenced: 0,
            handles: usize::from(origin != Origin::Incoming),
            draining: false,
            closing: false,
            aborted: false,
            departure: Departure::default(),
            ended: None,
            is_ending: false,
            is_shelved: false,
            counters: Counters::default(),
            fallback: None,
        }
    }

    /// Revokes all our memory, drops the link, and forgets what was waiting for it.
    pub(in crate::transport::core::state) fn end(&mut self, error: Error) {
        self.leases.iter().for_each(|lease| lease.fail(error.clone()));
        self.pins.revoke(None);
        (self.ended, self.is_ending) = (Some(error), true);
        self.epoch.iter().for_each(|epoch| _ = epoch.close());
        self.link.close();
        (self.backlog, self.stalled_sends, self.layouts, self.attachments) = Default::default();
        self.pipeline.clear();
        self.importer.imports().clear();
    }

    /// Why it has ended, if it has.
    #[inline]
    pub fn ended(&self) -> Option<&Error> {
        self.ended.as_ref()
    }

    /// The byte stream that the peer writes to its pair.
    pub fn stream_key(&self) -> StreamKey {
        (self.peer, self.pair_index)
    }

    /// The credits that a message of this channel counts against.
    #[inline]
    pub fn credits_for(&mut self, channel: u8) -> &mut Credits {
        if channel == Channel::Put as u8 { &mut self.access_credits } else { &mut self.credits }
    }

    /// Whether a message may go now, and overtakes none that waits for credit.
    #[inline]
    pub fn has_credit(&self) -> bool {
        self.credits.may_send() && self.stalled_sends.is_empty()
    }

    pub fn has_issued_all(&self) -> bool {
        self.backlog.is_empty() && self.stalled_sends.is_empty()
    }

    /// Whether a receive can wait on it.
    #[inline]
    pub fn is_open(&self) -> bool {
        self.ended.is_none() && !self.closing && !self.departure.peer_is_done
    }

    /// Fails unless it takes new ops.
    #[inline]
    pub fn check_open(&self) -> Result<()> {
        match &self.ended {
            Some(error) => Err(error.clone()),
            None if self.closing => Err(Error::Closed),
            None => Ok(()),
        }
    }

    pub fn is_paired_with(&self, other: &Self) -> bool {
        (self.peer, self.pair_index) == (other.peer, other.pair_index)
    }

    /// Whether an offer that finds no receive is turned away instead of queued.
    #[inline]
    pub fn declines_offers(&self) -> bool {
        let Pair { ours, theirs, .. } = self.departure.pair;
        self.closing || (theirs == Leave::Abandoned && ours != Leave::Staying && self.handles == 0)
    }

    /// Whether sends that wait for credit wait in vain.
    pub fn peer_declines(&self) -> bool {
        let Pair { ours, theirs, .. } = self.departure.pair;
        self.departure.peer_closes || (ours == Leave::Abandoned && theirs != Leave::Staying)
    }

    /// Whether it may come to be abandoned, which only the clock tells.
    pub fn awaits_last_chance(&self) -> bool {
        (self.draining || self.closing)
            && self.origin != Origin::Incoming
            && self.departure.pair.ours != Leave::Abandoned
    }

    /// Where an op with this `place` waits its turn, or waits for credit.
    pub fn waiting_entry(&mut self, op: OpId, place: u64) -> Option<&mut OpId> {
        [self.backlog.entry(place), self.stalled_sends.entry(place)]
            .into_iter()
            .flatten()
            .find(|entry| **entry == op)
    }

    /// Its [`counters`](Self::counters), with those that its parts keep.
    pub fn all_counters(&self) -> Counters {
        let (mappings_opened, mappings_evicted) = self.importer.opened_and_evicted();
        let own = Counters { mappings_opened, mappings_evicted, ..self.counters };
        self.leases.iter().fold(own, |sum, lease| sum.plus(&lease.counters()))
    }

    /// Sends all later puts and gets through the backlog.
    pub fn recall_leases(&self) {
        self.leases.iter().for_each(|lease| lease.recall());
    }

    /// Whether a put, get or atomic would overtake nothing if it were done now.
    #[inline(always)]
    pub fn is_clear(&self) -> bool {
        self.backlog.is_empty() && self.ended.is_none() && !self.closing
    }

    #[inline]
    pub fn has_work(&self) -> bool {
        self.link.needs_polling()
            || self.draining
            || !self.has_issued_all()
            || self.credits.is_spent()
            || self.credits.is_grant_due()
            || self.access_credits.is_grant_due()
            || self.pipeline.has_work()
            || self.importer.is_closing()
    }

    /// Changes whenever something that was waiting has gone.
    pub fn waiting(&self) -> [usize; 6] {
        let [chunks, streamed, retired] = self.pipeline.position();
        [self.link.overflow(), self.backlog.len(), self.stalled_sends.len(), chunks, streamed, retired]
    }

    /// # Safety
    /// See [`Exporter::export`].
    #[inline(always)]
    pub unsafe fn export(&mut self, span: &Span, hold: Option<&Arc<LatchHold>>) -> Option<Place> {
        // SAFETY: the caller vouches for the memory.
        unsafe { self.exporter.export(&mut self.link, span, hold) }
    }

    /// The same for a message's host buffer and another process: it is mapped if it is shared, or else read in place.
    ///
    /// # Safety
    /// As for [`export`](Self::export).
    pub unsafe fn export_host(&mut self, span: &Span) -> Option<Place> {
        // SAFETY: the caller vouches for the memory.
        let mapped = span.allocation.as_ref().and_then(|_| unsafe { self.export(span, None) });
        mapped.or_else(|| self.cross_memory.place(&mut self.link, span))
    }

    pub fn on_probe(&mut self, probe: Probe) -> Result<(), Violation> {
        if (probe.device, probe.export) != (HOST, Place::PROCESS) {
            return self.importer.on_probe(probe);
        }
        self.cross_memory.on_marker(self.path.peer().0.process, probe.offset);
        Ok(())
    }

    /// What a frame's `export` and `offset` name. Call it once for each frame that has them.
    #[inline(always)]
    pub fn peer_memory(&mut self, export: u64, offset: u64) -> PeerMemory {
        match self.link.get() {
            Some(link) if self.local && export != 0 => {
                link.take_lent().map_or(PeerMemory::None, |lent| PeerMemory::Local(Box::new(lent)))
            }
            _ => PeerMemory::placed(export, offset),
        }
    }

    /// The same for a frame with the flag `SCATTERED`, whose buffer holds at least `len` bytes. It also gives the size of
    /// the layout on the wire.
    #[cold]
    pub fn scattered_memory(&mut self, place: Place, len: usize) -> Result<(PeerMemory, usize), Violation> {
        let (layout, size) = self.layouts.take_buffer()?;
        if self.local || place.export == 0 || layout.len() < len {
            return Err("a layout that does not fit its buffer");
        }
        Ok((PeerMemory::Scattered(Box::new((place, layout))), size))
    }

    pub fn on_export(&mut self, head: Export, handle: &[u8]) -> Result<(), Violation> {
        let Export { method, descriptors, id, size, pool } = head;
        let link = self.link.get().filter(|_| self.epoch.is_some()).ok_or("an export from another host")?;
        let fds = if descriptors > 0 { link.take_descriptors(id) } else { Vec::new() };
        self.importer.imports().learn(Announcement { id, size, method, pool, handle: handle.to_vec(), fds })
    }

    #[inline]
    pub fn epoch(&self) -> Option<&RevocationEpoch> {
        self.epoch.as_ref()
    }

    /// Begins a copy that touches the peer's memory. It gives `None` while there are `Revoke` frames to read first.
    #[inline]
    pub fn begin_access(&mut self) -> Option<u64> {
        let access = self.accesses.begin_access(self.epoch.as_ref()?);
        if access.is_none() {
            self.link.set_needs_polling(true);
        }
        access
    }

    /// Runs `work` as such a copy, unless there are `Revoke` frames to read first.
    #[inline(always)]
    pub fn access_briefly<T>(&mut self, work: impl FnOnce() -> T) -> Option<T> {
        self.accesses.briefly(self.epoch.as_ref()?, work)
    }

    #[inline]
    pub fn end_access(&mut self, access: u64) {
        if let Some(epoch) = &self.epoch {
            self.accesses.end_access(epoch, access);
        }
    }

    /// Shows the peer how many of its regions we have pinned. It can read that after the connection has ended.
    pub fn publish_pins(&self) {
        self.epoch.iter().for_each(|epoch| epoch.set_pins(self.pins.ours.len()));
    }

    /// Counts a `Revoke` frame.
    pub fn count_revocation(&mut self) {
        self.accesses.seen += 1;
    }

    /// Whether every `Revoke` frame has been read. If so, what was copied from the peer until now was valid.
    #[inline]
    pub fn knows_all_revocations(&self) -> bool {
        self.epoch.as_ref().is_none_or(|epoch| self.accesses.is_current(epoch))
    }
}
