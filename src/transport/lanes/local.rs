//! The link between two workers of one process, for the cuda_copy lane.

use std::collections::VecDeque;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;

use super::ring::{Ring, Segment};
use super::{Broken, Lent, Link, RevocationEpoch};
use crate::transport::signal::Signal;

#[derive(Default)]
struct Between {
    /// By the side that lent it.
    lent: [Mutex<VecDeque<Lent>>; 2],
    broken: AtomicBool,
}

struct LocalLink {
    ring: Ring,
    between: Arc<Between>,
    peer: Arc<Signal>,
}

/// The two ends, for the workers with these signals.
pub(crate) fn local_pair(ring_size: usize, signals: [&Arc<Signal>; 2]) -> [Box<dyn Link>; 2] {
    let (segment, between) = (Segment::private(ring_size), Arc::<Between>::default());
    [0, 1].map(|side| {
        let ring = Ring::new(segment.clone(), side);
        Box::new(LocalLink { ring, between: between.clone(), peer: signals[1 - side].clone() })
            as Box<dyn Link>
    })
}

impl Link for LocalLink {
    fn send(&mut self, parts: &[&[u8]]) -> bool {
        self.ring.send(parts)
    }

    fn commit(&mut self) {
        if self.ring.take_sleeper() {
            self.peer.kick();
        }
    }

    fn recv(&mut self, frame: &mut Vec<u8>) -> Result<bool, Broken> {
        self.ring.recv(frame).map_err(Broken::Violation)
    }

    fn arm(&mut self) -> bool {
        self.ring.arm()
    }

    fn service(&mut self, _ready: &[RawFd]) -> Result<(), Broken> {
        match self.between.broken.load(Ordering::Acquire) {
            true => Err(Broken::Lost("it dropped the connection".into())),
            false => Ok(()),
        }
    }

    fn epoch(&self) -> Option<RevocationEpoch> {
        Some(RevocationEpoch::new(&self.ring, None))
    }

    fn lend(&mut self, memory: Lent) {
        self.between.lent[self.ring.side].lock().push_back(memory);
    }

    fn take_lent(&mut self) -> Option<Lent> {
        self.between.lent[1 - self.ring.side].lock().pop_front()
    }
}

impl Drop for LocalLink {
    fn drop(&mut self) {
        self.between.broken.store(true, Ordering::Release);
        self.peer.raise(None);
    }
}
