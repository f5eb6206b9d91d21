//! One connection to a peer, and writing frames to it.

use super::State;
use super::state::{ConnId, Counters};
use crate::transport::lanes::RevocationEpoch;
use crate::{Error, Result};

impl State {
    /// Finishes what the calls under this lock have left to do, and wakes the peers that were written to.
    #[inline]
    pub fn commit(&mut self) {
        self.drain();
        self.conns.commit();
    }

    pub fn counters(&self, id: ConnId) -> Counters {
        self.conns.counters(id)
    }

    pub fn fallback(&self, id: ConnId) -> Option<String> {
        self.conns.fallback(id)
    }

    /// Why the connection has ended, if it has or if the peer's endpoint has gone.
    pub fn conn_error(&self, id: ConnId) -> Option<Error> {
        let conn = &self.conns[id];
        conn.ended().cloned().or_else(|| conn.departure.peer_is_done.then_some(Error::Closed))
    }

    /// Fails if nobody is left to read what this endpoint writes.
    pub fn check_read(&self, id: ConnId) -> Result<()> {
        if self.conns[id].departure.peer_is_done { Err(Error::Closed) } else { Ok(()) }
    }

    pub fn epoch(&self, id: ConnId) -> Option<RevocationEpoch> {
        self.conns[id].epoch().cloned()
    }
}
