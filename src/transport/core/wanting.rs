//! Naming the receives that wait to a sender which has no credit, so that their messages get past a full window.
//!
//! The sender answers with the earliest of its `stalled` sends that fits. It is taken if the earliest receive for it asks
//! for no more than what was named, which is the match that a window without limit would have made.

use std::time::{Duration, Instant};

use super::State;
use super::state::{ConnId, Phase, clock};
use crate::Error;
use crate::transport::protocol::frame::{Channel, Credit, Offer, Verdict, Want};
use crate::transport::protocol::{Source, TagFilter};

/// A window is often full for a moment. Naming the receives each time would slow a receiver that merely lags.
const FULL_FOR: Duration = Duration::from_millis(1);
/// What a sender keeps at most. Half as many receives are named at a time, and the rest once those are served.
pub(super) const MAX_WANTS: usize = 1 << 18;

#[derive(Default)]
pub(super) struct Wanting {
    full_since: Option<Instant>,
    /// How many more receives may come and go before the list is sent afresh. `None` if the sender has no valid list.
    changes_left: Option<usize>,
}

impl State {
    /// Grants the credit that is due, and if the peer is still left without any, names the receives that wait.
    pub(super) fn service_window(&mut self, id: ConnId) {
        let conn = &mut self.conns[id];
        // A peer that does not read is told nothing more.
        if !conn.overflow.is_empty() || conn.ended.is_some() {
            return;
        }
        if conn.credits.is_grant_due() {
            let bytes = conn.credits.grant();
            self.withdraw_wants(id);
            self.conns[id].wanting.full_since = None;
            self.send(id, Credit { bytes });
        }
        let conn = &mut self.conns[id];
        if conn.credits.is_spent() && conn.wanting.changes_left.is_none() {
            if clock::now() - *conn.wanting.full_since.get_or_insert_with(clock::now) < FULL_FOR {
                conn.stalled = true;
            } else {
                self.name_receives(id);
            }
        }
    }

    pub(super) fn withdraw_wants(&mut self, id: ConnId) {
        if self.conns[id].wanting.changes_left.take().is_some() {
            self.full.retain(|&full| full != id);
        }
    }

    #[cold]
    fn name_receives(&mut self, id: ConnId) {
        let conn = &self.conns[id];
        let read = self.is_starving((conn.peer, conn.pair_index)).then(|| (Channel::Stream, 0.into()));
        let tags =
            self.inbox.matcher(Channel::Tag).receives_of(conn.source).map(|filter| (Channel::Tag, filter));
        let active = self
            .inbox
            .matcher(Channel::Active)
            .receives_of(conn.source)
            .map(|filter| (Channel::Active, filter));
        let all: Vec<_> =
            read.into_iter().chain(active.take(MAX_WANTS / 4)).chain(tags).take(MAX_WANTS / 2).collect();
        // It makes the sender forget the last list.
        self.send(id, Credit { bytes: 0 });
        self.conns[id].wanting.changes_left = Some(all.len().max(4096));
        self.full.push(id);
        all.into_iter().for_each(|(channel, filter)| self.send_want(id, channel, filter));
    }

    fn send_want(&mut self, id: ConnId, channel: Channel, filter: TagFilter) {
        let (tag, mask) = filter.parts();
        self.send(id, Want { channel: channel as u8, tag, mask });
    }

    /// Counts a change to the list, and says whether that is still valid.
    fn count_change(&mut self, id: ConnId) -> bool {
        let conn = &mut self.conns[id];
        match &mut conn.wanting.changes_left {
            Some(left @ 2..) => *left -= 1,
            _ => self.withdraw_wants(id),
        }
        self.conns[id].wanting.changes_left.is_some()
    }

    /// Names a receive that has just begun to wait to the senders that have a list.
    #[cold]
    pub(super) fn want(&mut self, channel: Channel, filter: TagFilter, from: Option<Source>) {
        for id in self.full.clone() {
            if from.is_none_or(|from| from == self.conns[id].source) && self.count_change(id) {
                self.send_want(id, channel, filter);
            }
        }
    }

    /// Answers a `WANTED` offer, and says whether it is taken.
    #[cold]
    pub(super) fn judge_offer(
        &mut self,
        id: ConnId,
        channel: Channel,
        &Offer { tag, len, at: mask, .. }: &Offer,
    ) -> bool {
        let (key, source) = ((self.conns[id].peer, self.conns[id].pair_index), self.conns[id].source);
        let reader = matches!(channel, Channel::Tag | Channel::Active)
            .then(|| self.inbox.matcher(channel).receive_for(tag, source));
        let mut taken = match reader.flatten().map(|reader| self.requests[reader].phase) {
            Some(Phase::Posted(place)) => self.inbox.matcher(channel).mask_at(place) & mask == mask,
            _ => channel == Channel::Stream && self.is_starving(key),
        };
        if let Some(reader) = reader.flatten().filter(|_| taken && channel == Channel::Tag)
            && len > self.requests[reader].span.len as u64
        {
            // The message stays with its sender, as it would stay in the queue.
            self.fail(
                reader,
                Error::TooShort { needed: len as usize, capacity: self.requests[reader].span.len },
            );
            taken = false;
        }
        self.send(id, Verdict { taken: taken.into() });
        if !taken || !self.count_change(id) {
            self.withdraw_wants(id);
        }
        taken
    }
}
