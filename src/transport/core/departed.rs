//! The messages that peers have left behind. A connection's window no longer bounds them, so they share one bound.

use std::collections::VecDeque;

use hashbrown::{HashMap, HashSet};

use super::State;
use super::arrival::Message;
use super::state::{ConnId, StreamKey};
use crate::Error;
use crate::transport::protocol::Source;

/// The bound, in receive windows.
const WINDOWS: usize = 2;
/// How many streams are remembered as having lost bytes, so that a late reader gets an error and not their end. As many
/// connections are remembered as having been closed before their paired connection was opened.
const REMEMBERED: usize = 1024;

struct Left {
    /// What its messages took of their window.
    cost: usize,
    /// Set once no connection or endpoint is left for them: its place among the departures.
    departure: Option<u64>,
    /// The stream that is kept for an endpoint which may yet be opened.
    stream: Option<StreamKey>,
}

#[derive(Default)]
pub(super) struct Departed {
    left: HashMap<Source, Left>,
    /// The cost of those that have a departure.
    total: usize,
    departures: u64,
    lost_streams: VecDeque<StreamKey>,
    /// With whether each was unused.
    closed: VecDeque<(Source, bool)>,
}

impl Departed {
    /// A message has gone whose connection had been forgotten.
    #[cold]
    pub fn free(&mut self, source: Source, cost: u32) {
        let Some(left) = self.left.get_mut(&source) else { return };
        let cost = left.cost.min(cost as usize);
        left.cost -= cost;
        self.total -= if left.departure.is_some() { cost } else { 0 };
        if left.cost == 0 {
            self.left.remove(&source);
        }
    }

    /// Notes a connection that its peer has closed, and whose paired connection may yet be opened.
    pub fn note_closed(&mut self, source: Source, is_unused: bool) {
        self.closed.truncate(REMEMBERED - 1);
        self.closed.push_front((source, is_unused));
    }

    /// Whether a connection was closed with something that is still unread, or unused.
    pub fn awaits_pair(&self, source: Source) -> bool {
        self.closed
            .iter()
            .any(|&(closed, is_unused)| closed == source && (is_unused || self.left.contains_key(&source)))
    }

    /// Takes these messages out of the bound, as an endpoint can receive them again.
    pub fn claim(&mut self, source: Source) -> Option<StreamKey> {
        let left = self.left.get_mut(&source)?;
        self.total -= left.departure.take().map_or(0, |_| left.cost);
        left.stream.take()
    }
}

impl State {
    /// Counts the messages of a connection that has ended while it waits for `accept`.
    pub(super) fn shelve(&mut self, id: ConnId) {
        let conn = &mut self.conns[id];
        conn.is_shelved = true;
        let (source, cost, key) = (conn.source, conn.credits.held(), (conn.peer, conn.pair_index));
        self.count_departed(source, cost, self.streams.has_unread(key).then_some(key));
    }

    pub(super) fn unshelve(&mut self, id: ConnId) {
        let conn = &mut self.conns[id];
        if std::mem::take(&mut conn.is_shelved) {
            self.departed.claim(conn.source);
            self.departed.left.remove(&conn.source);
        }
    }

    /// Counts messages whose connection has been forgotten, and notes the stream that is kept for them.
    pub(super) fn count_departed(&mut self, source: Source, cost: usize, stream: Option<StreamKey>) {
        let (stream, departed) = (self.departed.claim(source).or(stream), &mut self.departed);
        if cost == 0 && !departed.left.contains_key(&source) {
            return;
        }
        let left = departed.left.entry(source).or_insert(Left { cost: 0, departure: None, stream: None });
        (left.cost, left.stream) = (left.cost + cost, stream);
        if !self.conns.values().any(|paired| paired.source == source && !paired.is_shelved) {
            departed.departures += 1;
            (left.departure, departed.total) = (Some(departed.departures), departed.total + left.cost);
        }
    }

    #[inline]
    pub(super) fn has_too_much_departed(&self) -> bool {
        self.departed.total > WINDOWS * self.info.config.receive_window
    }

    /// Drops the messages of the peers that left first, until a quarter of the bound is free.
    #[cold]
    pub(super) fn drop_oldest_departed(&mut self) {
        let (departed, bound) = (&mut self.departed, WINDOWS * self.info.config.receive_window);
        let mut oldest: Vec<_> =
            departed.left.iter().filter_map(|(&source, left)| Some((left.departure?, source))).collect();
        oldest.sort_unstable_by_key(|&(departure, _)| departure);
        let (mut doomed, mut streams) = (HashSet::new(), Vec::new());
        for (_, source) in oldest {
            if departed.total > bound / 4 * 3 {
                doomed.insert(source);
                streams.extend(departed.claim(source));
            }
        }
        let is_doomed = |message: &Message| message.queued.is_some() && doomed.contains(&message.source);
        let messages: Vec<_> =
            self.messages.iter().filter(|(_, message)| is_doomed(message)).map(|(id, _)| id).collect();
        tracing::warn!(
            "dropped {} messages and {} streams that {} departed peers had left unread, to keep within {bound} bytes; \
             receive them sooner, or raise GPULANE_RECEIVE_WINDOW",
            messages.len(),
            streams.len(),
            doomed.len()
        );
        messages.into_iter().for_each(|message| self.forget(message));
        for key in streams {
            self.break_stream(
                key,
                Error::Limit { what: "bytes left unread by departed peers", got: bound + 1, limit: bound },
            );
            self.departed.lost_streams.push_back(key);
        }
        while self.departed.lost_streams.len() > REMEMBERED
            && let Some(key) = self.departed.lost_streams.pop_front()
        {
            if !self.conns.values().any(|conn| (conn.peer, conn.pair_index) == key) {
                self.forget_stream(key);
            }
        }
    }
}
