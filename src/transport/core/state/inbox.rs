//! The messages that have arrived, and the queues in which they meet their receives.

use std::ops::{Index, IndexMut};

use super::departed::Departed;
use super::keys::{MessageId, OpId};
use super::message::{Body, Message};
use super::outcome::{Outcome, SmallMessage};
use super::table::Table;
use crate::transport::protocol::frame::Channel;
use crate::transport::protocol::{Matcher, Source};

#[derive(Default)]
pub struct Inbox {
    messages: Table<MessageId, Message>,
    tags: Matcher<OpId, MessageId>,
    active: Matcher<OpId, MessageId>,
    plans: Matcher<OpId, MessageId>,
    /// The tags on the plan channel that some plan listens to.
    pub ports: hashbrown::HashSet<u64>,
    /// Counts tagged and active messages.
    arrivals: u64,
    departed: Departed,
}

impl Inbox {
    /// Builds a message in its slot. It is in no queue yet.
    #[inline(always)]
    pub fn insert_with(&mut self, make: impl FnOnce() -> Message) -> MessageId {
        self.messages.insert_with(make)
    }

    /// Records the small active message of a claim's outcome, as that message would have been. It takes no credit.
    #[cold]
    pub fn insert_small(
        &mut self,
        claim: &Outcome,
        small: &SmallMessage,
        source: Source,
        order: u64,
    ) -> MessageId {
        let (header, body) = (small.header().to_vec(), Body::Bytes(small.payload().to_vec()));
        let message =
            Message::new(claim.conn, (claim.peer, source), Channel::Active, claim.tag, claim.len, body);
        self.insert_with(|| Message { header, order, is_returned: true, ..message })
    }

    /// Removes a message, from its queue too.
    #[inline(always)]
    pub fn remove(&mut self, id: MessageId) {
        self.unqueue(id);
        self.messages.remove(id);
    }

    #[inline(always)]
    pub fn get(&self, id: MessageId) -> Option<&Message> {
        self.messages.get(id)
    }

    #[inline(always)]
    pub fn get_mut(&mut self, id: MessageId) -> Option<&mut Message> {
        self.messages.get_mut(id)
    }

    /// It looks at every message, so it is not for the path of one.
    pub fn select(&self, wanted: impl Fn(&Message) -> bool) -> Vec<MessageId> {
        self.messages.iter().filter(|(_, message)| wanted(message)).map(|(id, _)| id).collect()
    }

    /// The place of a new message among the arrivals.
    #[inline(always)]
    pub fn next_arrival(&mut self) -> u64 {
        self.arrivals += 1;
        self.arrivals
    }

    /// The posted receives and the unexpected messages of the tagged, the active or the plan channel.
    #[inline(always)]
    pub fn matcher(&self, channel: Channel) -> &Matcher<OpId, MessageId> {
        match channel {
            Channel::Active => &self.active,
            Channel::Plan => &self.plans,
            _ => &self.tags,
        }
    }

    #[inline(always)]
    pub fn matcher_mut(&mut self, channel: Channel) -> &mut Matcher<OpId, MessageId> {
        match channel {
            Channel::Active => &mut self.active,
            Channel::Plan => &mut self.plans,
            _ => &mut self.tags,
        }
    }

    /// Adds a message to the unexpected ones, at its place among the arrivals.
    #[inline]
    pub fn queue(&mut self, id: MessageId) {
        let &Message { channel, tag, source, order, .. } = &self.messages[id];
        self.messages[id].queued = Some(self.matcher_mut(channel).queue(tag, source, order, id));
    }

    /// Takes a message out of the unexpected ones, if it is among them.
    #[inline(always)]
    pub fn unqueue(&mut self, id: MessageId) {
        let message = &mut self.messages[id];
        if let Some(at) = message.queued.take() {
            let channel = message.channel;
            self.matcher_mut(channel).unqueue(at);
        }
    }

    #[inline]
    pub fn departed(&self) -> &Departed {
        &self.departed
    }

    pub fn departed_mut(&mut self) -> &mut Departed {
        &mut self.departed
    }

    #[cfg(any(test, fuzzing))]
    pub fn sizes(&self) -> [(&'static str, usize); 1] {
        [("messages", self.messages.iter().count())]
    }
}

impl Index<MessageId> for Inbox {
    type Output = Message;

    #[inline(always)]
    fn index(&self, id: MessageId) -> &Message {
        &self.messages[id]
    }
}

impl IndexMut<MessageId> for Inbox {
    #[inline(always)]
    fn index_mut(&mut self, id: MessageId) -> &mut Message {
        &mut self.messages[id]
    }
}
