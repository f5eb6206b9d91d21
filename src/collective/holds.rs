//! The user's streams that wait for a team's hosts, and the watchdog that lets them go on if this host is held up.
//!
//! A driver call of the program's, such as a free, can wait for such a stream and meanwhile block the launches that it waits for.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use hashbrown::HashMap;
use parking_lot::Mutex;

use crate::cuda::{GraphWait, Stream, StreamWait};
use crate::transport::for_teams::{Config, PERIOD, WATCHDOG};
use crate::{Endpoint, Result};

#[derive(Default)]
struct Held {
    /// In the order of their calls.
    streams: VecDeque<StreamWait>,
    graphs: Vec<Weak<GraphWait>>,
    is_watched: bool,
}

pub struct Holds {
    held: Mutex<Held>,
    /// For each rank that may have been offered the memory of a stream's collective.
    revokers: Mutex<HashMap<usize, Box<dyn Fn() + Send + Sync>>>,
    beats: AtomicU64,
    has_expired: AtomicBool,
    /// How long a stream waits with no beat.
    limit: Duration,
}

impl Holds {
    pub fn new(config: &Config) -> Arc<Self> {
        let (held, revokers, beats, has_expired) = Default::default();
        let limit = config.stream_timeout.min(config.team_timeout) + Duration::from_secs(1);
        Arc::new(Self { held, revokers, beats, has_expired, limit })
    }

    pub fn add_partner(&self, rank: usize, endpoint: &Endpoint) {
        if !self.revokers.lock().contains_key(&rank) {
            let revoker = endpoint.revoker();
            self.revokers.lock().insert(rank, revoker);
        }
    }

    /// Makes `stream` wait until its [release](Self::release_stream), which should come by `deadline`.
    pub fn hold_stream(self: &Arc<Self>, stream: Stream, deadline: Instant) -> Result<()> {
        let this = self.watched()?;
        let wait = StreamWait::queue(stream, deadline + 2 * self.limit, move || {
            this.upgrade().iter().for_each(|this| this.expire())
        })?;
        self.held.lock().streams.push_back(wait);
        Ok(())
    }

    /// Releases the oldest.
    pub fn release_stream(&self) {
        let wait = self.held.lock().streams.pop_front();
        drop(wait);
    }

    /// Adds a wait to the graph that `stream` is capturing.
    pub fn hold_graph(self: &Arc<Self>, stream: Stream) -> Result<Arc<GraphWait>> {
        let (wait, _) = (Arc::new(GraphWait::new(stream.device)?), self.watched()?);
        wait.capture(stream)?;
        self.held.lock().graphs.push(Arc::downgrade(&wait));
        Ok(wait)
    }

    /// Says that the team is being looked after, and that nothing is overdue.
    pub fn beat(&self) {
        self.beats.fetch_add(1, SeqCst);
    }

    /// Whether streams have gone on before their collectives had ended.
    pub fn has_expired(&self) -> bool {
        self.has_expired.load(SeqCst)
    }

    /// Neither this rank nor its partners trust the memory after this, as the streams' later work may change it.
    fn expire(&self) {
        self.has_expired.store(true, SeqCst);
        self.revokers.lock().values().for_each(|revoke| revoke());
    }

    fn watched(self: &Arc<Self>) -> Result<Weak<Self>> {
        let (mut held, this) = (self.held.lock(), Arc::downgrade(self));
        if !held.is_watched {
            let (this, mut quiet) = (this.clone(), (0, Duration::ZERO));
            WATCHDOG.add(move || this.upgrade().map(|this| this.look(&mut quiet)).is_some())?;
            held.is_watched = true;
        }
        Ok(this)
    }

    /// `quiet` is the last beat, and for how long no other has come. Rounds measure that, as the process may have been stopped.
    fn look(&self, quiet: &mut (u64, Duration)) {
        let (mut held, beats) = (self.held.lock(), self.beats.load(SeqCst));
        held.graphs.retain(|wait| wait.strong_count() > 0);
        let waiting =
            Vec::from_iter(held.graphs.iter().filter_map(Weak::upgrade).filter(|wait| wait.is_waiting()));
        let is_stuck = beats == quiet.0 && !(held.streams.is_empty() && waiting.is_empty());
        *quiet = (beats, if is_stuck { quiet.1 + PERIOD } else { Duration::ZERO });
        if quiet.1 > self.limit || self.has_expired() {
            self.expire();
            held.streams.clear();
            waiting.iter().for_each(|wait| wait.release());
        }
    }
}
