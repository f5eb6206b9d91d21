//! Bounding the messages that departed peers have left unread.
//!
//! A connection's receive window bounds its messages only while it exists. Afterwards they share one bound with those of
//! all other departed peers, and the oldest are dropped first.

use std::collections::VecDeque;

use hashbrown::{HashMap, HashSet};

use super::byte_streams::StreamKey;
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
pub struct Departed {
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

    /// Stops counting a source's messages, as its connection counts them again.
    pub fn forget(&mut self, source: Source) {
        self.claim(source);
        self.left.remove(&source);
    }

    /// Adds `cost` to what a source has left, and notes the stream that is kept for it. It counts against the bound
    /// unless the source `is_connected` still, through the other connection of a pair.
    pub fn count(&mut self, source: Source, cost: usize, stream: Option<StreamKey>, is_connected: bool) {
        let stream = self.claim(source).or(stream);
        if cost == 0 && !self.left.contains_key(&source) {
            return;
        }
        let left = self.left.entry(source).or_insert(Left { cost: 0, departure: None, stream: None });
        (left.cost, left.stream) = (left.cost + cost, stream);
        if !is_connected {
            self.departures += 1;
            (left.departure, self.total) = (Some(self.departures), self.total + left.cost);
        }
    }

    /// The bound in bytes, for this size of receive window.
    #[inline]
    pub fn bound(window: usize) -> usize {
        WINDOWS * window
    }

    #[inline]
    pub fn is_over_bound(&self, window: usize) -> bool {
        self.total > Self::bound(window)
    }

    /// Frees a quarter of the bound. Returns the sources whose messages must be dropped, and their streams.
    pub fn evict_oldest(&mut self, window: usize) -> (HashSet<Source>, Vec<StreamKey>) {
        let mut oldest: Vec<_> =
            self.left.iter().filter_map(|(&source, left)| Some((left.departure?, source))).collect();
        oldest.sort_unstable_by_key(|&(departure, _)| departure);
        let (mut sources, mut streams) = (HashSet::new(), Vec::new());
        for (_, source) in oldest {
            if self.total > Self::bound(window) / 4 * 3 {
                sources.insert(source);
                streams.extend(self.claim(source));
            }
        }
        self.lost_streams.extend(&streams);
        (sources, streams)
    }

    /// The streams whose loss is too long ago to be remembered any longer.
    pub fn take_forgotten(&mut self) -> Vec<StreamKey> {
        self.lost_streams.drain(..self.lost_streams.len().saturating_sub(REMEMBERED)).collect()
    }
}
