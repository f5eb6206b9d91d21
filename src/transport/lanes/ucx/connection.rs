//! One connection's share of a UCX worker: its frames in batches, and their order, which UCX does not keep.

use std::collections::{BTreeMap, VecDeque};
use std::time::Instant;

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::control_socket::ControlSocket;
use super::worker::{Ep, Parcel};
use crate::descriptors::Claim;
use crate::transport::lanes::Broken;
use crate::transport::protocol::{Violation, WorkerId};

/// Frames that wait go as one message of up to this size.
const BATCH_BYTES: usize = 64 << 10;
/// Full batches that may wait to be sent.
const MAX_WAITING: usize = 4;
/// Messages that may overtake an earlier one. A sender has a few dozen in flight.
const MAX_EARLY: u64 = 1 << 16;

/// Names a connection, and shows that a message's sender was admitted: only the control socket has carried the secret.
#[repr(C, packed)]
#[derive(Debug, Clone, Copy, PartialEq, FromBytes, IntoBytes, Immutable)]
pub(super) struct Pass {
    pub conn: u64,
    pub secret: u128,
}

/// The header of every UCX message. A parcel's frame follows it.
///
/// The body of any other message is frames, each after its 32-bit length. An empty one is the sender's last.
#[repr(C, packed)]
#[derive(FromBytes, IntoBytes, Immutable)]
pub(super) struct Envelope {
    pub pass: Pass,
    pub number: u64,
}

pub(super) enum Item {
    Frames(Vec<u8>),
    Parcel { frame: Vec<u8>, parcel: Parcel },
}

impl Item {
    pub fn into_parcel(self) -> Option<Parcel> {
        match self {
            Self::Frames(_) => None,
            Self::Parcel { parcel, .. } => Some(parcel),
        }
    }
}

/// The other end, once it has answered.
pub(super) struct Remote {
    pub ep: Ep,
    pub pass: Pass,
    /// Whether both sides have CUDA, and RDMA between them.
    pub takes_gpu_memory: bool,
}

pub(super) struct UcxConnection {
    pub control: ControlSocket,
    pub peer: WorkerId,
    pub secret: u128,
    /// The sockets that UCX will open for a new peer, until a message has shown that it has.
    pub claim: Option<Claim>,
    /// Gone once the connection has ended.
    pub remote: Option<Remote>,
    pub has_ended: bool,
    /// Why, until the link has told of it.
    pub broken: Option<Broken>,
    /// Set once its link is dropped: when to give up on delivering the last frames.
    pub closing: Option<Instant>,

    pub outbox: VecDeque<Vec<u8>>,
    pub batches_in_flight: usize,
    sent: u64,

    pub inbox: VecDeque<Item>,
    /// Bytes of the first item that have been read.
    cursor: usize,
    /// The data of the frame that was read last.
    pub parcel: Option<Parcel>,
    pub received: u64,
    early: BTreeMap<u64, Item>,
}

impl UcxConnection {
    pub fn new(control: ControlSocket, peer: WorkerId, secret: u128) -> Self {
        let (remote, has_ended, broken, closing, outbox, batches_in_flight, sent) = Default::default();
        let (inbox, cursor, parcel, received, early) = Default::default();
        Self {
            control,
            peer,
            secret,
            claim: None,
            remote,
            has_ended,
            broken,
            closing,
            outbox,
            batches_in_flight,
            sent,
            inbox,
            cursor,
            parcel,
            received,
            early,
        }
    }

    /// Queues a frame, unless too many wait.
    pub fn write(&mut self, parts: &[&[u8]]) -> bool {
        let len: usize = parts.iter().map(|part| part.len()).sum();
        if self.outbox.back().is_none_or(|batch| batch.len() + 4 + len > BATCH_BYTES) {
            if self.outbox.len() >= MAX_WAITING {
                return false;
            }
            self.outbox.push_back(Vec::with_capacity(4 + len));
        }
        let Some(batch) = self.outbox.back_mut() else { return false };
        batch.extend((len as u32).to_le_bytes());
        parts.iter().for_each(|part| batch.extend_from_slice(part));
        true
    }

    /// Where the next message goes, and its header.
    pub fn next_envelope(&mut self) -> Option<(Ep, Vec<u8>)> {
        let Remote { ep, pass, .. } = *self.remote.as_ref()?;
        self.sent += 1;
        Some((ep, Envelope { pass, number: self.sent - 1 }.as_bytes().into()))
    }

    /// Puts a message in its place, or gives it back if it has none. True if the peer's last one is now in order.
    pub fn file(&mut self, number: u64, item: Item) -> Result<bool, Item> {
        if number.wrapping_sub(self.received) > MAX_EARLY || self.early.contains_key(&number) {
            return Err(item);
        }
        let mut next = if number == self.received { Some(item) } else { self.early.insert(number, item) };
        while let Some(item) = next {
            if matches!(&item, Item::Frames(frames) if frames.is_empty()) {
                return Ok(true);
            }
            self.inbox.push_back(item);
            self.received += 1;
            next = self.early.remove(&self.received);
        }
        Ok(false)
    }

    /// Puts the next frame in `frame`, if there is one. The caller has taken the last frame's `parcel`.
    pub fn read(&mut self, frame: &mut Vec<u8>) -> Result<bool, Violation> {
        match self.inbox.pop_front() {
            None => return Ok(false),
            Some(Item::Parcel { frame: its, parcel }) => (*frame, self.parcel) = (its, Some(parcel)),
            Some(Item::Frames(batch)) => {
                let split = batch[std::mem::take(&mut self.cursor)..].split_first_chunk();
                let split =
                    split.and_then(|(len, rest)| rest.split_at_checked(u32::from_le_bytes(*len) as usize));
                let (first, rest) = split.ok_or("a frame that is longer than its batch")?;
                frame.clear();
                frame.extend_from_slice(first);
                if !rest.is_empty() {
                    self.cursor = batch.len() - rest.len();
                    self.inbox.push_front(Item::Frames(batch));
                }
            }
        }
        Ok(true)
    }

    /// Takes out the data that will now never be fetched. Plain frames that are in order can still be read.
    pub fn take_parcels(&mut self) -> Vec<Parcel> {
        let (frames, parcels): (_, VecDeque<_>) =
            self.inbox.drain(..).partition(|item| matches!(item, Item::Frames(_)));
        self.inbox = frames;
        let unordered = std::mem::take(&mut self.early).into_values();
        parcels.into_iter().chain(unordered).filter_map(Item::into_parcel).chain(self.parcel.take()).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::transport::close_on_fork::CloseOnFork;

    fn conn() -> UcxConnection {
        UcxConnection::new(
            ControlSocket::new(CloseOnFork::adopt(std::os::unix::net::UnixStream::pair().unwrap().0)),
            WorkerId(1),
            0,
        )
    }

    fn frames(conn: &mut UcxConnection) -> Vec<Vec<u8>> {
        let mut frame = Vec::new();
        std::iter::from_fn(|| conn.read(&mut frame).unwrap().then(|| frame.clone())).collect()
    }

    #[test]
    fn batches_and_envelopes_of_version_1_are_unchanged() {
        let mut conn = conn();
        assert!(conn.write(&[b"ab", b"c"]) && conn.write(&[b"d"]));
        assert_eq!(conn.outbox, [b"\x03\0\0\0abc\x01\0\0\0d"]);
        let envelope = Envelope { pass: Pass { conn: 1, secret: 2 }, number: 3 };
        assert_eq!(envelope.as_bytes(), [1u64, 2, 0, 3].as_bytes());
    }

    #[test]
    fn messages_that_overtake_are_read_in_order() {
        let mut conn = conn();
        let mut file = |number, bytes: &[u8]| conn.file(number, Item::Frames(bytes.into())).ok();
        assert_eq!(file(2, b""), Some(false));
        assert_eq!(file(1, b"\x01\0\0\0c"), Some(false));
        assert_eq!((file(1, b"again"), file(1 << 40, b"far ahead")), (None, None));
        assert_eq!(file(0, b"\x01\0\0\0a\x01\0\0\0b"), Some(true));
        assert_eq!(file(0, b"again"), None);
        assert_eq!(frames(&mut conn), [b"a", b"b", b"c"]);
    }

    #[test]
    fn a_frame_that_overruns_its_batch_is_a_violation() {
        let mut conn = conn();
        assert!(conn.file(0, Item::Frames(b"\x09\0\0\0a".into())).is_ok());
        assert!(conn.read(&mut Vec::new()).is_err());
    }

    #[test]
    fn the_outbox_is_bounded() {
        let mut conn = conn();
        assert_eq!((0..100).take_while(|_| conn.write(&[&[0; 20_000]])).count(), 3 * MAX_WAITING);
    }
}
