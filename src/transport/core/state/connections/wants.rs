//! Keeping the lists of waiting receives up to date, at the senders that have no credit. See `core::window`.

use super::Connections;
use crate::transport::core::state::keys::ConnId;
use crate::transport::protocol::frame::{Channel, Credit, Want};
use crate::transport::protocol::{Source, TagFilter};

impl Connections {
    /// Whether any peer must be told of a new receive.
    #[inline]
    pub fn has_want_lists(&self) -> bool {
        !self.with_want_list.is_empty()
    }

    /// Replaces the peer's list.
    pub fn send_want_list(&mut self, id: ConnId, receives: &[(Channel, TagFilter)]) {
        // Any `Credit` makes the sender forget the last list.
        self.send(id, Credit { bytes: 0 });
        self[id].want_list.begin(receives.len());
        self.with_want_list.push(id);
        receives.iter().for_each(|&(channel, filter)| self.send_want(id, channel, filter));
    }

    /// Adds a receive that has just begun to wait to the lists of the peers that it could receive from.
    #[cold]
    pub fn want(&mut self, channel: Channel, filter: TagFilter, from: Option<Source>) {
        for id in self.with_want_list.clone() {
            if from.is_none_or(|from| from == self[id].source) && self.count_want_change(id) {
                self.send_want(id, channel, filter);
            }
        }
    }

    fn send_want(&mut self, id: ConnId, channel: Channel, filter: TagFilter) {
        let (tag, mask) = filter.parts();
        self.send(id, Want { channel: channel as u8, tag, mask });
    }

    /// Counts a change to the peer's list, and says whether that is still valid.
    pub fn count_want_change(&mut self, id: ConnId) -> bool {
        let is_valid = self[id].want_list.count_change();
        if !is_valid {
            self.withdraw_wants(id);
        }
        is_valid
    }

    /// Stops keeping the peer's list up to date. If its window stays full, it gets a new one.
    pub fn withdraw_wants(&mut self, id: ConnId) {
        if self[id].want_list.withdraw() {
            self.with_want_list.retain(|&other| other != id);
        }
    }
}
