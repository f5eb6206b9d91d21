//! A link whose delays, room and breaks are up to a test.

use std::collections::VecDeque;
use std::os::fd::{OwnedFd, RawFd};
use std::sync::Arc;

use parking_lot::Mutex;

use super::ring::{Ring, Segment};
use super::{Broken, Lent, Link, RING_SIZES, RevocationEpoch};
use crate::transport::signal::Signal;

/// What is on its way to one side.
#[derive(Default)]
struct Inbox {
    frames: VecDeque<Vec<u8>>,
    /// How many of them the sender has committed, and how many can be read.
    committed: usize,
    arrived: usize,
    descriptors: VecDeque<Vec<OwnedFd>>,
    lent: VecDeque<Lent>,
    armed: bool,
    /// The start of each frame that was sent, once the test has asked for that.
    #[cfg(test)]
    record: Option<Vec<Vec<u8>>>,
    /// No more will be sent, and whether this side has been told.
    ending: bool,
    broken: bool,
}

/// Both directions of a link, by the side that reads.
pub(crate) struct Wire {
    inboxes: [Mutex<Inbox>; 2],
    signals: [Arc<Signal>; 2],
    epochs: Option<[RevocationEpoch; 2]>,
    /// Frames that one direction holds.
    room: usize,
}

impl Wire {
    /// With `processes` it is shared memory, and each becomes readable when that side exits. Otherwise it is a
    /// network, on which frames wait for [`carry`](Self::carry).
    pub fn new(
        signals: [Arc<Signal>; 2],
        processes: Option<[Option<Arc<OwnedFd>>; 2]>,
        room: usize,
    ) -> (Arc<Self>, [Box<dyn Link>; 2]) {
        let epochs = processes.map(|processes| {
            let segment = Segment::private(*RING_SIZES.start());
            [0, 1].map(|side| {
                RevocationEpoch::new(&Ring::new(segment.clone(), side), processes[1 - side].clone())
            })
        });
        let wire = Arc::new(Self { inboxes: Default::default(), signals, epochs, room });
        (wire.clone(), [0, 1].map(|side| Box::new(End { wire: wire.clone(), side }) as Box<dyn Link>))
    }

    /// Lets up to `count` frames reach `side`, or else the news that no more will. Says whether anything did.
    pub fn carry(&self, side: usize, count: usize) -> bool {
        let inbox = &mut *self.inboxes[side].lock();
        let before = (inbox.arrived, inbox.broken);
        inbox.arrived = inbox.arrived.max(inbox.committed.min(inbox.arrived.saturating_add(count)));
        inbox.broken = inbox.ending && inbox.arrived >= inbox.committed;
        if inbox.broken != before.1 || (inbox.arrived > before.0 && std::mem::take(&mut inbox.armed)) {
            self.signals[side].raise_quietly();
        }
        before != (inbox.arrived, inbox.broken)
    }

    /// The start of each frame that was sent to `side` since the last call. The first call starts the recording.
    #[cfg(test)]
    pub fn take_record(&self, side: usize) -> Vec<Vec<u8>> {
        self.inboxes[side].lock().record.replace(Vec::new()).unwrap_or_default()
    }

    /// Loses the frames that have not arrived, and all later ones.
    #[cfg(test)]
    pub fn cut(&self) {
        for inbox in &self.inboxes {
            let inbox = &mut *inbox.lock();
            inbox.frames.truncate(inbox.arrived);
            (inbox.committed, inbox.ending) = (inbox.arrived, true);
        }
    }
}

struct End {
    wire: Arc<Wire>,
    side: usize,
}

impl End {
    fn ours(&self) -> parking_lot::MutexGuard<'_, Inbox> {
        self.wire.inboxes[self.side].lock()
    }

    fn theirs(&self) -> parking_lot::MutexGuard<'_, Inbox> {
        self.wire.inboxes[1 - self.side].lock()
    }
}

impl Link for End {
    fn send(&mut self, parts: &[&[u8]]) -> bool {
        let mut inbox = self.theirs();
        let has_room = inbox.frames.len() < self.wire.room;
        if has_room && !inbox.ending {
            #[cfg(test)]
            inbox.record.iter_mut().for_each(|record| record.push(parts[0].to_vec()));
            inbox.frames.push_back(parts.concat());
            inbox.arrived += usize::from(self.wire.epochs.is_some());
        }
        has_room
    }

    fn commit(&mut self) {
        let inbox = &mut *self.theirs();
        inbox.committed = inbox.frames.len();
        if self.wire.epochs.is_some() && std::mem::take(&mut inbox.armed) {
            self.wire.signals[1 - self.side].raise_quietly();
        }
    }

    fn recv(&mut self, frame: &mut Vec<u8>) -> Result<bool, Broken> {
        let inbox = &mut *self.ours();
        let Some(left) = inbox.arrived.checked_sub(1) else { return Ok(false) };
        (inbox.arrived, inbox.committed) = (left, inbox.committed.saturating_sub(1));
        *frame = inbox.frames.pop_front().expect("it has arrived");
        Ok(true)
    }

    fn arm(&mut self) -> bool {
        let mut inbox = self.ours();
        inbox.armed = true;
        inbox.arrived == 0
    }

    fn service(&mut self, _ready: &[RawFd]) -> Result<(), Broken> {
        if self.ours().broken { Err(Broken::Lost("the wire broke".into())) } else { Ok(()) }
    }

    fn epoch(&self) -> Option<RevocationEpoch> {
        Some(self.wire.epochs.as_ref()?[self.side].clone())
    }

    fn send_descriptors(&mut self, _id: u64, descriptors: &[OwnedFd]) -> bool {
        self.theirs().descriptors.push_back(descriptors.iter().map(|fd| fd.try_clone().unwrap()).collect());
        true
    }

    fn take_descriptors(&mut self, _id: u64) -> Vec<OwnedFd> {
        self.ours().descriptors.pop_front().unwrap_or_default()
    }

    fn lend(&mut self, memory: Lent) {
        self.theirs().lent.push_back(memory);
    }

    fn take_lent(&mut self) -> Option<Lent> {
        self.ours().lent.pop_front()
    }
}

impl Drop for End {
    fn drop(&mut self) {
        self.theirs().ending = true;
    }
}
