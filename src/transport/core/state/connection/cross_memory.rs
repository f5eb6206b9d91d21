//! Whether ordinary host memory can be copied straight to and from the peer's process. See `memory::cma`.

use std::time::{Duration, Instant};

use zerocopy::IntoBytes;

use super::link::FrameLink;
use crate::backoff::Backoff;
use crate::cuda_ipc::Place;
use crate::memory::Span;
use crate::memory::cma::{self, PeerProcess};
use crate::transport::core::state::clock;
use crate::transport::protocol::frame::{HOST, Head, Probe};

/// A sender that polls has copied its half within this time, and a nanosecond for each byte.
const PROMPT: Duration = Duration::from_micros(50);

pub struct CrossMemory {
    /// Unset if the settings or the lane rule it out.
    pid: Option<i32>,
    /// Known once the peer has named some of its memory.
    peer: Option<PeerProcess>,
    has_sent_marker: bool,
    /// When to try again after the kernel has refused a copy.
    next_try: Backoff,
    /// Whether the sender is to copy the next of many messages.
    is_senders_turn: bool,
    /// When the sender's half of a lone message is due, and when to ask for one again after that was missed.
    half_due: Option<Instant>,
    next_half: Backoff,
}

impl CrossMemory {
    pub fn new(pid: Option<i32>) -> Self {
        let (peer, has_sent_marker, next_try, is_senders_turn, half_due, next_half) = Default::default();
        Self { pid, peer, has_sent_marker, next_try, is_senders_turn, half_due, next_half }
    }

    /// How a frame names this host memory, if the peer may be able to reach it. `Connections::wrote` must follow.
    pub fn place(&mut self, link: &mut FrameLink, span: &Span) -> Option<Place> {
        let marker = self.pid.filter(|_| span.layout.is_none()).and_then(|_| cma::marker())?;
        if !std::mem::replace(&mut self.has_sent_marker, true) {
            link.send(&[Probe { device: HOST, export: Place::PROCESS, offset: marker }.wire().as_bytes()]);
        }
        Some(Place { export: Place::PROCESS, offset: span.ptr })
    }

    pub fn on_marker(&mut self, process: u64, marker: u64) {
        self.peer = self.pid.map(|pid| PeerProcess { pid, id: process, marker });
    }

    /// The peer's process, if a copy with it should be tried now.
    pub fn peer(&mut self) -> Option<PeerProcess> {
        self.peer.filter(|_| self.next_try.is_due())
    }

    pub fn record(&mut self, has_copied: bool) {
        if has_copied { self.next_try = Backoff::default() } else { self.next_try.failed() }
    }

    /// Whether to ask the sender for half of a lone message. One that does not poll would hold the receive up.
    pub fn may_halve(&mut self, len: usize) -> bool {
        let may = self.next_half.is_due();
        if may {
            self.half_due = Some(clock::now() + PROMPT + Duration::from_nanos(len as u64 / 2));
        }
        may
    }

    pub fn on_half(&mut self) {
        match self.half_due.take() {
            Some(due) if clock::now() > due => self.next_half.failed(),
            _ => self.next_half = Backoff::default(),
        }
    }

    /// It is true for every second call.
    pub fn take_turn(&mut self) -> bool {
        self.is_senders_turn = !self.is_senders_turn;
        self.is_senders_turn
    }
}
