//! The record of a message that has arrived, and has not been received whole.

use slotmap::Key;

use super::keys::{ConnId, OpId};
use super::outcome::Outcome;
use super::peer_memory::PeerMemory;
use super::tokens::Hold;
use crate::Error;
use crate::topology::PeerSysDevice;
use crate::transport::protocol::frame::Channel;
use crate::transport::protocol::{QueuedAt, Source, WorkerId};

/// Data that is still with its sender.
pub struct Offered {
    pub device: Option<PeerSysDevice>,
    pub memory: PeerMemory,
    /// The offer's flags `LATE`, `FOLLOWS` and `PARTS`.
    pub late: bool,
    pub follows: bool,
    pub has_parts: bool,
}

pub enum Body {
    Bytes(Vec<u8>),
    Offered(Offered),
    /// In the buffer of this dropped receive, which it holds.
    Kept(Hold),
    /// On its way into the buffer of a dropped receive.
    Coming,
    /// A claimed message, or part of a stream, that its sender took back.
    Gone(Box<Error>),
}

/// A message, from its arrival until all of it is received.
pub struct Message {
    pub conn: ConnId,
    pub peer: WorkerId,
    pub source: Source,
    /// Its place among the arrivals, or the position of its first byte in its stream.
    pub order: u64,
    /// Whether a receive has given it back.
    pub is_returned: bool,
    pub channel: Channel,
    pub tag: u64,
    pub len: usize,
    /// What stream reads have taken.
    pub taken: usize,
    /// The sender's op, or 0 if it waits for no answer.
    pub op: u64,
    /// What it takes of the receive window.
    pub cost: u32,
    pub header: Vec<u8>,
    pub body: Body,
    /// Its place among the unexpected messages.
    pub queued: Option<QueuedAt>,
    /// The op that is receiving it, or null.
    pub reader: OpId,
}

impl Message {
    /// One that nothing has been done with, and whose sender waits for no answer.
    #[inline(always)]
    pub fn new(
        conn: ConnId,
        (peer, source): (WorkerId, Source),
        channel: Channel,
        tag: u64,
        len: usize,
        body: Body,
    ) -> Self {
        let (header, queued, reader) = (Vec::new(), None, OpId::null());
        Self {
            conn,
            peer,
            source,
            order: 0,
            is_returned: false,
            channel,
            tag,
            len,
            taken: 0,
            op: 0,
            cost: 0,
            header,
            body,
            queued,
            reader,
        }
    }

    /// If its body is in a keeper's buffer, takes the hold on that.
    #[inline(always)]
    pub fn take_keeper(&mut self) -> Option<Hold> {
        if !matches!(self.body, Body::Kept(_)) {
            return None;
        }
        let Body::Kept(hold) = std::mem::replace(&mut self.body, Body::Coming) else { return None };
        Some(hold)
    }

    pub fn outcome(&self) -> Outcome {
        Outcome { len: self.len, tag: self.tag, peer: self.peer, conn: self.conn, ..Outcome::default() }
    }

    /// Where in its stream the next byte to be read lies.
    pub fn position(&self) -> u64 {
        self.order.wrapping_add(self.taken as u64)
    }
}
