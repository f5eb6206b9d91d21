//! One connection to a peer, and writing frames to it.

use std::collections::VecDeque;
use std::sync::Arc;

use hashbrown::HashMap;
use zerocopy::IntoBytes;

use super::State;
use super::leaving::Departure;
use super::mapping::Mappings;
use super::pairing::Pairings;
use super::remote::Attachment;
use super::staged::Pipeline;
use super::stalled::Stalled;
use super::state::{ConnId, Counters, MessageId, OpId};
use super::wanting::Wanting;
use crate::memory::Run;
use crate::transport::config::Config;
use crate::transport::lanes::{AccessEpochs, Link, RevocationEpoch};
use crate::transport::path::{Carrier, Path};
use crate::transport::protocol::frame::{Channel, Head};
use crate::transport::protocol::{CopyLeader, Credits, Source, Why, WorkerId};
use crate::{Error, Result};

/// How a connection came about.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Origin {
    /// We connected.
    Dialled,
    /// The peer connected to our address. It stays open until the peer closes it.
    Incoming,
    /// The peer connected to a listener.
    Accepted,
}

pub(crate) struct Conn {
    pub(super) path: Arc<Path>,
    pub(super) peer: WorkerId,
    /// Two workers that connect to each other's address have two connections with one channel: twins.
    pub(super) pair_index: u64,
    pub(super) source: Source,
    pub(super) origin: Origin,
    pub(super) local: bool,
    pub(super) copy_leader: Arc<CopyLeader>,

    /// Gone once the connection has ended.
    pub(super) link: Option<Box<dyn Link>>,
    pub(super) ended: Option<Error>,
    pub(super) epoch: Option<RevocationEpoch>,
    pub(super) accesses: AccessEpochs,
    /// For messages, which are held until the user receives them.
    pub(super) credits: Credits,
    /// For puts, gets and atomics, which end without the user's help.
    pub(super) access_credits: Credits,
    pub(super) stalled_sends: Stalled,
    pub(super) wanting: Wanting,
    /// Frames for which the link had no room.
    pub(super) overflow: VecDeque<Vec<u8>>,
    /// Ops that wait their turn.
    pub(super) backlog: VecDeque<OpId>,
    /// Whether something waits for the link or a pin, of which no frame will tell.
    pub(super) stalled: bool,
    uncommitted: bool,

    /// Ops that depend on it and are not done.
    pub(super) ops: usize,
    /// Those that a fence waits for.
    pub(super) fenced: usize,
    /// Endpoints.
    pub(super) handles: usize,
    /// It ends once `ops` and `overflow` are empty.
    pub(super) draining: bool,
    /// It takes no new ops.
    pub(super) closing: bool,
    /// One side aborted it, so the paired connection ends too, and no later connection inherits its receives.
    pub(super) aborted: bool,
    pub(super) departure: Departure,
    /// It ended before it was accepted, so its messages count among those of departed peers.
    pub(super) is_shelved: bool,
    /// Messages that were sent, and how many of them a flush has confirmed.
    pub(super) messages: usize,
    pub(super) flushed: usize,

    /// The peer's unfinished messages, by its op.
    pub(super) offers: HashMap<u64, MessageId>,
    /// The layout for the peer's next put or get.
    pub(super) runs: Vec<Run>,
    pub(super) attachments: HashMap<u64, Attachment>,
    pub(super) mappings: Mappings,
    pub(super) pairings: Pairings,
    pub(super) pipeline: Pipeline,
    pub(super) counters: Counters,
    pub(super) fallback: Option<(Why, String)>,
}

impl Conn {
    pub fn new(
        link: Box<dyn Link>,
        path: Arc<Path>,
        pair_index: u64,
        origin: Origin,
        config: &Config,
    ) -> Self {
        let process = path.peer().0.process;
        if path.carrier == Carrier::Socket {
            crate::cuda::note_neighbour();
        }
        let (epoch, mut pairings) = (link.epoch(), Pairings::default());
        pairings.enable_peer_access = config.enable_peer_access;
        Self {
            peer: path.peer().worker(),
            pair_index,
            source: Source::new(path.peer().worker(), pair_index),
            origin,
            local: path.carrier == Carrier::Process,
            copy_leader: CopyLeader::with(process),
            mappings: Mappings::new(process, config.import_cache, epoch.as_ref()),
            epoch,
            link: Some(link),
            path,
            ended: None,
            accesses: AccessEpochs::default(),
            credits: Credits::new(config.receive_window),
            access_credits: Credits::new(config.receive_window),
            stalled_sends: Stalled::default(),
            wanting: Wanting::default(),
            overflow: VecDeque::new(),
            backlog: VecDeque::new(),
            stalled: false,
            uncommitted: false,
            ops: 0,
            fenced: 0,
            handles: usize::from(origin != Origin::Incoming),
            draining: false,
            closing: false,
            aborted: false,
            departure: Departure::default(),
            is_shelved: false,
            messages: 0,
            flushed: 0,
            offers: HashMap::new(),
            runs: Vec::new(),
            attachments: HashMap::new(),
            pairings,
            pipeline: Pipeline::default(),
            counters: Counters::default(),
            fallback: None,
        }
    }

    /// Sends a frame now, or says that there is no room.
    #[inline]
    pub(super) fn try_send(&mut self, parts: &[&[u8]]) -> bool {
        let sent = self.overflow.is_empty() && self.link.as_mut().is_some_and(|link| link.send(parts));
        self.stalled |= !sent;
        sent
    }

    /// Sends a frame now or later. [`State::wrote`] must follow.
    #[inline]
    pub(super) fn send(&mut self, parts: &[&[u8]]) {
        if !self.try_send(parts) && self.link.is_some() {
            self.overflow.push_back(parts.concat());
        }
    }

    pub(super) fn send_overflow(&mut self) {
        let Some(link) = &mut self.link else { return };
        while self.overflow.front().is_some_and(|frame| link.send(&[frame])) {
            self.overflow.pop_front();
        }
        self.stalled |= !self.overflow.is_empty();
    }

    /// The credits that a message of this channel counts against.
    #[inline]
    pub(super) fn credits_for(&mut self, channel: u8) -> &mut Credits {
        if channel == Channel::Put as u8 { &mut self.access_credits } else { &mut self.credits }
    }

    /// Whether a message may go now, and overtakes none that waits for credit.
    #[inline]
    pub(super) fn has_credit(&self) -> bool {
        self.credits.may_send() && self.stalled_sends.is_empty()
    }

    pub(super) fn has_issued_all(&self) -> bool {
        self.backlog.is_empty() && self.stalled_sends.is_empty()
    }

    /// Whether a receive can wait on it.
    #[inline]
    pub(super) fn is_open(&self) -> bool {
        self.ended.is_none() && !self.closing && !self.departure.peer_is_done
    }

    /// Fails unless it takes new ops.
    #[inline]
    pub(super) fn check_open(&self) -> Result<()> {
        match &self.ended {
            Some(error) => Err(error.clone()),
            None if self.closing => Err(Error::Closed),
            None => Ok(()),
        }
    }

    pub(super) fn is_paired_with(&self, other: &Self) -> bool {
        (self.peer, self.pair_index) == (other.peer, other.pair_index)
    }
}

impl State {
    #[inline]
    pub(super) fn send(&mut self, conn: ConnId, head: impl Head) {
        self.send_with(conn, head, &[], &[]);
    }

    #[inline]
    pub(super) fn send_with(&mut self, id: ConnId, head: impl Head, first: &[u8], second: &[u8]) {
        self.send_parts(id, &[head.wire().as_bytes(), first, second]);
    }

    #[inline(always)]
    pub(super) fn send_parts(&mut self, id: ConnId, parts: &[&[u8]]) {
        if let Some(conn) = self.conns.get_mut(id) {
            conn.send(parts);
            self.wrote(id);
        }
    }

    /// Notes that the peer may have to be woken. One check serves a whole batch of frames.
    #[inline]
    pub(super) fn wrote(&mut self, id: ConnId) {
        if !std::mem::replace(&mut self.conns[id].uncommitted, true) {
            self.uncommitted.push(id);
        }
    }

    #[inline]
    pub fn commit(&mut self) {
        if !self.uncommitted.is_empty() {
            self.wake_peers();
        }
    }

    #[inline(never)]
    fn wake_peers(&mut self) {
        while let Some(id) = self.uncommitted.pop() {
            if let Some(conn) = self.conns.get_mut(id) {
                conn.uncommitted = false;
                if let Some(link) = &mut conn.link {
                    link.commit();
                }
            }
        }
    }

    /// Records that a transfer is staged. In strict mode, that fails it.
    #[inline]
    pub(super) fn note_staging(&mut self, conn: ConnId, why: Why) -> Result<()> {
        if why.is_fallback() { self.note_fallback(conn, why) } else { Ok(()) }
    }

    fn note_fallback(&mut self, id: ConnId, why: Why) -> Result<()> {
        let is_first = self.conns[id].fallback.is_none() && self.fallback(id).is_none();
        let conn = &mut self.conns[id];
        let reason = match &mut conn.fallback {
            Some((known, reason)) if *known == why => reason,
            fallback => {
                let mut reason = conn.path.explain(why);
                if let Some(error) = conn.mappings.failure.as_ref().filter(|_| why == Why::MapFailed) {
                    reason = format!("{reason}: {error}");
                }
                if is_first {
                    tracing::warn!(peer = %conn.path.peer(), "transfers are staged, which is slower: {reason}");
                }
                &mut fallback.insert((why, reason)).1
            }
        };
        if self.env.config().strict { Err(Error::SlowPath { reason: reason.clone() }) } else { Ok(()) }
    }

    fn pair(&self, id: ConnId) -> impl Iterator<Item = &Conn> {
        self.conns.values().filter(move |conn| conn.is_paired_with(&self.conns[id]))
    }

    pub fn counters(&self, id: ConnId) -> Counters {
        self.pair(id).fold(Counters::default(), |sum, conn| sum.plus(&conn.counters))
    }

    pub fn fallback(&self, id: ConnId) -> Option<String> {
        self.pair(id).find_map(|conn| Some(conn.fallback.as_ref()?.1.clone()))
    }

    /// Why the connection has ended, if it has or if the peer's endpoint has gone.
    pub fn conn_error(&self, id: ConnId) -> Option<Error> {
        let conn = &self.conns[id];
        conn.ended.clone().or_else(|| conn.departure.peer_is_done.then_some(Error::Closed))
    }

    /// Fails if nobody is left to read what this endpoint writes.
    pub fn check_read(&self, id: ConnId) -> Result<()> {
        if self.conns[id].departure.peer_is_done { Err(Error::Closed) } else { Ok(()) }
    }

    pub fn epoch(&self, id: ConnId) -> Option<RevocationEpoch> {
        self.conns[id].epoch.clone()
    }
}
