//! The talk between the two ends of one of a plan's messages, on the plan channel.

use serde::{Deserialize, Serialize};

use crate::memory::{Kept, SendBuffer};
use crate::transport::protocol::frame::{Channel, PLAN_OFFER};
use crate::{ActiveMessage, Endpoint, Error, Request, Result, process};

/// The header of a message on that channel. Its encoding is part of the wire protocol.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum Note {
    /// From the sender, by the user's tag. `credits` is the key of the word that the receiver signals, if it may map them.
    Offer {
        port: u64,
        len: u64,
        credits: Option<Vec<u8>>,
    },
    /// The key of the receiver's mailbox, if it has mapped the credits.
    Accept {
        mailbox: Option<Vec<u8>>,
        is_time_sliced: bool,
    },
    TooShort {
        capacity: u64,
    },
    /// The sender's choice. With `follows_served`, the message waits for a put or get that the receiver's worker serves.
    Confirm {
        route: Route,
        follows_served: bool,
    },
    /// The next message is in the mailbox, or is the payload.
    Data,
    /// The receiver has begun the start that takes one more out.
    Credit,
    /// The last note.
    End {
        has_failed: bool,
    },
}

/// How a message travels.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Route {
    /// The sender's kernel writes a mailbox on the receiver's GPU, and the kernels signal each other.
    Direct,
    /// The same mailbox, but the progress threads pass the signals on, so that no kernel spins.
    Signalled,
    /// Each end has a mailbox in pinned memory, and the progress threads move the data too.
    Staged,
}

impl Note {
    pub fn of(message: &ActiveMessage, from: &Endpoint) -> Result<Self> {
        postcard::from_bytes(message.header()).map_err(|_| violation(from))
    }

    fn send<B: SendBuffer>(&self, to: &Endpoint, tag: u64, payload: B) -> Request<B> {
        to.post_message(Channel::Plan, tag, &postcard::to_stdvec(self).expect("a note has no maps"), payload)
    }
}

pub fn violation(peer: &Endpoint) -> Error {
    Error::Protocol {
        peer: peer.path().peer().to_string(),
        reason: "a note that its plan should not have sent",
    }
}

pub type Claim = Request<(), ActiveMessage>;

fn claim(from: &Endpoint, tag: u64) -> Claim {
    let mut state = from.worker().shared().lock();
    let op = state.post_plan_claim(from.conn(), tag);
    Request::running(from.worker(), op, (), ActiveMessage::claim).unlocking(state)
}

/// Folds the top bit of a user's tag into the others.
fn offer_tag(tag: u64) -> u64 {
    (tag ^ ((tag >> 63) * 0x1E37_79B9_7F4A_7C15)) | PLAN_OFFER
}

/// Waits for the next [`Note::Offer`] with this tag.
pub fn claim_offer(from: &Endpoint, tag: u64) -> Claim {
    claim(from, offer_tag(tag))
}

/// One end. The sender's has an even number and the receiver's the next, since one worker may have both.
pub struct Port {
    pub endpoint: Endpoint,
    number: u64,
    /// Cleared when the other end may learn that this one has done all it meant to.
    pub has_failed: bool,
}

impl Port {
    fn open(endpoint: &Endpoint, number: u64) -> Self {
        endpoint.worker().shared().lock().open_port(number);
        Self { endpoint: endpoint.clone(), number, has_failed: true }
    }

    /// Opens a sender's end, and offers it to the receiver. Cancelling the request takes back an offer that nobody has
    /// claimed. That needs a rendezvous, and so a payload too long to be eager.
    pub fn offer(to: &Endpoint, tag: u64, len: usize, credits: Option<Vec<u8>>) -> (Self, Request<Vec<u8>>) {
        let port = Self::open(to, process::random() & !PLAN_OFFER & !1);
        let padding = vec![0; to.worker().shared().info.config.eager_limit + 1];
        let offer =
            Note::Offer { port: port.number, len: len as u64, credits }.send(to, offer_tag(tag), padding);
        (port, offer)
    }

    /// Opens the receiver's end for an offer's `port`.
    pub fn answer(from: &Endpoint, port: u64) -> Self {
        Self::open(from, port & !PLAN_OFFER | 1)
    }

    /// It goes on by itself, and fails only with the connection, which a claim reports.
    pub fn tell(&self, note: &Note) {
        drop(note.send(&self.endpoint, self.number ^ 1, ()));
    }

    pub fn send_data(&self, payload: Kept) -> Request<Kept> {
        Note::Data.send(&self.endpoint, self.number ^ 1, payload)
    }

    pub fn claim(&self) -> Claim {
        claim(&self.endpoint, self.number)
    }
}

impl Drop for Port {
    fn drop(&mut self) {
        self.tell(&Note::End { has_failed: self.has_failed });
        self.endpoint.worker().shared().lock().close_port(self.number);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_notes_of_version_2_are_unchanged() {
        let notes: [(Note, &[u8]); 7] = [
            (Note::Offer { port: 2, len: 300, credits: Some(vec![9]) }, &[0, 2, 172, 2, 1, 1, 9]),
            (Note::Accept { mailbox: None, is_time_sliced: true }, &[1, 0, 1]),
            (Note::TooShort { capacity: 5 }, &[2, 5]),
            (Note::Confirm { route: Route::Staged, follows_served: true }, &[3, 2, 1]),
            (Note::Data, &[4]),
            (Note::Credit, &[5]),
            (Note::End { has_failed: false }, &[6, 0]),
        ];
        for (note, bytes) in notes {
            assert_eq!(postcard::to_stdvec(&note).unwrap(), bytes);
        }
        assert_ne!(offer_tag(7), offer_tag(7 | 1 << 63));
    }
}
