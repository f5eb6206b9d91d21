//! The phases of an op, and the one table of how it moves between them.

use crate::transport::protocol::PostedAt;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Phase {
    /// The peer knows nothing of it. It is new, waits in a backlog, or is a read between two writes.
    Queued,
    /// A receive in the matcher's queue, at this place.
    Posted(PostedAt),
    /// A receive that has its message, and waits until both buffers are ready.
    Matched,
    /// A receive whose data is being copied, by us or in chunks.
    Receiving,
    /// A receive whose buffer the peer may write.
    Exposed,
    /// A send or put whose buffer the peer may read.
    Offered,
    /// It waits for the peer's answer, or for a put's or get's own copy.
    Waiting,
    /// A region that was deregistered, and waits for the accesses in flight.
    Draining,
    /// It has its result, but a copy or a hold may still keep its buffer.
    Ended,
    /// Nothing touches its buffer any more, and its request may collect it.
    Done,
}

macro_rules! transitions {
    ($($(#[$doc:meta])* $name:ident $(($field:ident: $type:ty))?: $from:pat => $to:expr,)*) => {
        #[derive(Debug, Clone, Copy)]
        pub enum Transition {
            $($(#[$doc])* $name $(($type))?,)*
        }

        impl Phase {
            /// The phase after this transition. Tests and fuzzers panic on one that the table does not allow.
            #[inline(always)]
            pub(super) fn after(self, transition: Transition) -> Self {
                use Phase::*;
                match transition {
                    $(Transition::$name $(($field))? => {
                        debug_assert!(matches!(self, $from), "{transition:?} in phase {self:?}");
                        $to
                    })*
                }
            }
        }
    };
}

transitions! {
    /// A receive finds no message.
    Post(at: PostedAt): Queued => Posted(at),
    /// A message arrives for a posted receive.
    Unpost: Posted(_) => Queued,
    /// The fast path: an eager message is copied straight into a posted receive.
    ReceiveAtOnce: Posted(_) => Done,
    /// A receive or read takes a message, or a get takes its reply.
    Match: Queued | Waiting => Matched,
    /// A copy into the buffer starts. An exposed buffer is staged into if its sender cannot map it.
    Receive: Matched | Exposed | Receiving => Receiving,
    /// The sender is asked to push.
    Expose: Matched => Exposed,
    /// A segment has arrived whole. A receive ends next, and a read may take another.
    FinishSegment: Receiving | Exposed => Queued,

    /// An `Offer` frame is sent.
    Offer: Queued => Offered,
    /// An offer that was proposed without credit found no receive.
    Retract: Offered => Queued,
    /// A request is sent, or a direct copy starts. A close then waits for its connection's end, and a put that has
    /// landed for credit for its notification.
    Wait: Queued | Offered | Waiting => Waiting,
    /// A region is deregistered.
    Drain: Queued => Draining,

    /// It succeeds or fails.
    End: Queued | Posted(_) | Matched | Receiving | Exposed | Offered | Waiting | Draining => Ended,
    /// A dropped receive or read becomes the keeper of its data, even if it was done.
    Keep: Queued | Matched | Receiving | Ended | Done => Ended,
    /// Its last copy and its last hold are gone.
    Complete: Ended | Draining => Done,
}
