//! Naming the receives that wait to a sender which has no credit, so that their messages get past a full window.
//!
//! The sender answers with the earliest of its `stalled` sends that fits. It is taken if the earliest receive for it asks
//! for no more than what was named, which is the match that a window without limit would have made.

use super::State;
use super::state::{ConnId, MAX_WANTS, Phase};
use crate::Error;
use crate::transport::protocol::frame::{Channel, Credit, Offer, Verdict};

impl State {
    /// Grants the credit that is due, and if the peer is still left without any, names the receives that wait.
    pub(super) fn service_window(&mut self, id: ConnId) {
        let conn = &mut self.conns[id];
        // A peer that does not read is told nothing more.
        if conn.link.is_full() || conn.ended().is_some() {
            return;
        }
        if conn.credits.is_grant_due() {
            let bytes = conn.credits.grant();
            self.conns.withdraw_wants(id);
            self.conns[id].want_list.note_room();
            self.conns.send(id, Credit { bytes });
        }
        let conn = &mut self.conns[id];
        if conn.credits.is_spent() && !conn.want_list.is_valid() {
            if !conn.want_list.is_due() {
                conn.link.set_needs_polling(true);
            } else {
                self.name_receives(id);
            }
        }
    }

    #[cold]
    fn name_receives(&mut self, id: ConnId) {
        let conn = &self.conns[id];
        let read = self.is_starving(conn.stream_key()).then(|| (Channel::Stream, 0.into()));
        let tags =
            self.inbox.matcher(Channel::Tag).receives_of(conn.source).map(|filter| (Channel::Tag, filter));
        let active = self
            .inbox
            .matcher(Channel::Active)
            .receives_of(conn.source)
            .map(|filter| (Channel::Active, filter));
        let all: Vec<_> =
            read.into_iter().chain(active.take(MAX_WANTS / 4)).chain(tags).take(MAX_WANTS / 2).collect();
        self.conns.send_want_list(id, &all);
    }

    /// Answers a `WANTED` offer, and says whether it is taken.
    #[cold]
    pub(super) fn judge_offer(
        &mut self,
        id: ConnId,
        channel: Channel,
        &Offer { tag, len, at: mask, .. }: &Offer,
    ) -> bool {
        let (key, source) = (self.conns[id].stream_key(), self.conns[id].source);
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
        self.conns.send(id, Verdict { taken: taken.into() });
        if !taken || !self.conns.count_want_change(id) {
            self.conns.withdraw_wants(id);
        }
        taken
    }
}
