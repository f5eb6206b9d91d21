//! The comings and goings of peers, for a user who has asked about them.

use std::collections::VecDeque;

use hashbrown::HashSet;

use super::keys::OpId;
use crate::Error;
use crate::transport::address::Address;
use crate::transport::protocol::Source;

/// The events that may wait for their user.
const MAX_EVENTS: usize = 4096;

/// What has become of a connection, or of a pair of them. See [`Worker::peer_event`](crate::Worker::peer_event).
#[derive(Debug, Clone)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant says what its fields are")]
pub enum PeerEvent {
    /// One side has connected to the other. `Closed` or `Lost` follows once.
    #[non_exhaustive]
    Connected { peer: Address },
    /// The peer has closed or dropped its endpoint, or this side has ended the connection.
    #[non_exhaustive]
    Closed { peer: Address },
    /// The peer has died, aborted or broken the protocol, or the link to it has broken.
    #[non_exhaustive]
    Lost { peer: Address, error: Error },
    /// This many events were dropped, because 4,096 later ones were waiting.
    #[non_exhaustive]
    Missed { count: usize },
}

#[derive(Default)]
pub struct PeerEvents {
    /// The pairs whose end has yet to be reported. It is `None` until the user first asks.
    open: Option<HashSet<Source>>,
    events: VecDeque<PeerEvent>,
    missed: usize,
    requests: VecDeque<OpId>,
}

impl PeerEvents {
    /// Starts to record events, and says whether this is the first call.
    pub fn start(&mut self) -> bool {
        self.open.is_none() && self.open.insert(HashSet::new()).is_empty()
    }

    pub fn connected(&mut self, source: Source, peer: &Address) {
        if self.open.as_mut().is_some_and(|open| open.insert(source)) {
            self.add(PeerEvent::Connected { peer: peer.clone() });
        }
    }

    pub fn ended(&mut self, source: Source, peer: &Address, error: &Error) {
        if self.open.as_mut().is_some_and(|open| open.remove(&source)) {
            self.add(match error {
                Error::Closed => PeerEvent::Closed { peer: peer.clone() },
                _ => PeerEvent::Lost { peer: peer.clone(), error: error.clone() },
            });
        }
    }

    fn add(&mut self, event: PeerEvent) {
        if self.events.len() >= MAX_EVENTS {
            self.events.pop_front();
            self.missed += 1;
        }
        self.events.push_back(event);
    }

    /// Takes back the event of a request that was dropped.
    pub fn put_back(&mut self, event: PeerEvent) {
        match event {
            PeerEvent::Missed { count } => self.missed += count,
            event => self.events.push_front(event),
        }
    }

    pub fn add_request(&mut self, op: OpId, is_running: impl Fn(OpId) -> bool) {
        self.requests.retain(|&op| is_running(op));
        self.requests.push_back(op);
    }

    /// The oldest request that still waits, and the event for it.
    pub fn next_match(&mut self, is_running: impl Fn(OpId) -> bool) -> Option<(OpId, PeerEvent)> {
        self.requests.retain(|&op| is_running(op));
        self.requests.front()?;
        let event = match std::mem::take(&mut self.missed) {
            0 => self.events.pop_front()?,
            count => PeerEvent::Missed { count },
        };
        self.requests.pop_front().zip(Some(event))
    }
}

#[test]
fn events_that_nobody_takes_are_bounded_and_counted() {
    let address = crate::Context::host().unwrap().info.address(crate::WorkerId(1));
    let mut events = PeerEvents::default();
    events.start();
    (0..MAX_EVENTS as u64 + 3)
        .for_each(|pair| events.connected(Source::new(address.worker(), pair), &address));
    events.add_request(OpId::default(), |_| true);
    assert!(matches!(events.next_match(|_| true), Some((_, PeerEvent::Missed { count: 3 }))));
    assert_eq!(events.events.len(), MAX_EVENTS);
}
