//! Pairs: the two connections between workers that each connected to the other's address.

use super::Connections;
use crate::transport::config::Config;
use crate::transport::core::state::byte_streams::StreamKey;
use crate::transport::core::state::connection::{Conn, Origin};
use crate::transport::core::state::counters::Counters;
use crate::transport::core::state::keys::ConnId;
use crate::transport::protocol::{Source, Why, WorkerId};
use crate::{Error, Result};

impl Connections {
    /// The pair index of the next connection to this address. Two workers' first connections pair up, and so on.
    pub fn next_pair_index(&mut self, peer: WorkerId) -> u64 {
        let count = self.pair_counts.entry(peer).or_default();
        self.dialling.insert((peer, *count));
        std::mem::replace(count, *count + 1)
    }

    /// Takes an index back after connecting has failed, so that a retry pairs with the same connection of the peer.
    pub fn return_pair_index(&mut self, peer: WorkerId, pair_index: u64) {
        self.dialling.remove(&(peer, pair_index));
        if let Some(count) =
            self.pair_counts.get_mut(&peer).filter(|count| count.checked_sub(1) == Some(pair_index))
        {
            *count = pair_index;
        }
    }

    /// Whether this worker has yet to make its own connection of this pair.
    pub fn may_yet_dial(&self, (peer, pair_index): StreamKey) -> bool {
        self.pair_counts.get(&peer).is_none_or(|&next| next <= pair_index)
            || self.dialling.contains(&(peer, pair_index))
    }

    /// Whether a connection still counts this source's messages against its window.
    pub fn has_source(&self, source: Source) -> bool {
        self.iter().any(|conn| conn.source == source && !conn.is_shelved)
    }

    /// The other connection of its pair, ended or not.
    pub fn paired(&self, id: ConnId) -> Option<ConnId> {
        let is_paired = |&(other, conn): &(ConnId, &Conn)| other != id && conn.is_paired_with(&self[id]);
        self.conns.iter().find(is_paired).map(|(other, _)| other)
    }

    /// The connections of its pair that have not ended, which may include itself.
    pub fn live_pair(&self, id: ConnId) -> Vec<ConnId> {
        self.live.iter().copied().filter(|&other| self[other].is_paired_with(&self[id])).collect()
    }

    /// The other connection of its pair, unless that has ended.
    pub fn live_paired(&self, id: ConnId) -> Option<ConnId> {
        self.live_pair(id).into_iter().find(|&other| other != id)
    }

    /// The peer's own connection to us, if we dialled this one and the two are a pair.
    pub fn paired_incoming(&self, id: ConnId) -> Option<ConnId> {
        let is_incoming =
            |&other: &ConnId| self[id].origin == Origin::Dialled && self[other].origin == Origin::Incoming;
        self.live_pair(id).into_iter().find(is_incoming)
    }

    /// The connection on which an endpoint's receives wait: its own, or after that has ended its *successor*, the
    /// peer's connection of the pair. It fails if no more messages can come on either.
    #[cold]
    pub fn source_of(&self, id: ConnId) -> Result<ConnId> {
        let conn = &self[id];
        if conn.is_open() {
            return Ok(id);
        }
        // One that is closing takes over no receives, as its close would then wait for them.
        let successor = self.paired_incoming(id).filter(|&paired| !conn.closing && !self[paired].closing);
        successor.ok_or_else(|| conn.ended().cloned().unwrap_or(Error::Closed))
    }

    fn pair(&self, id: ConnId) -> impl Iterator<Item = &Conn> {
        self.iter().filter(move |conn| conn.is_paired_with(&self[id]))
    }

    /// The sum over its pair.
    pub fn counters(&self, id: ConnId) -> Counters {
        self.pair(id).fold(Counters::default(), |sum, conn| sum.plus(&conn.all_counters()))
    }

    /// Why a transfer of its pair last had to be staged.
    pub fn fallback(&self, id: ConnId) -> Option<String> {
        self.pair(id).find_map(|conn| Some(conn.fallback.as_ref()?.1.clone()))
    }

    /// Records why a transfer is staged, and warns once for a pair. In strict mode, a fallback fails the transfer.
    #[inline]
    pub fn note_staging(&mut self, id: ConnId, why: Why, config: &Config) -> Result<()> {
        if why.is_fallback() { self.note_fallback(id, why, config) } else { Ok(()) }
    }

    fn note_fallback(&mut self, id: ConnId, why: Why, config: &Config) -> Result<()> {
        let is_first = self.conns[id].fallback.is_none() && self.fallback(id).is_none();
        let conn = &mut self.conns[id];
        let reason = match &mut conn.fallback {
            Some((known, reason)) if *known == why => reason,
            fallback => {
                let mut reason = conn.path.explain(why);
                if let Some(error) = conn.importer.last_failure().filter(|_| why == Why::MapFailed) {
                    reason = format!("{reason}: {error}");
                }
                if is_first {
                    tracing::warn!(peer = %conn.path.peer(), "transfers are staged, which is slower: {reason}");
                }
                &mut fallback.insert((why, reason)).1
            }
        };
        if config.strict { Err(Error::SlowPath { reason: reason.clone() }) } else { Ok(()) }
    }
}
