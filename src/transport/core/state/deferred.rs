//! Work that one step of the core leaves for later: until that step has returned, or until the next round of progress.

use std::collections::VecDeque;

use super::byte_streams::StreamKey;
use super::job::Job;
use super::keys::{ConnId, MessageId, OpId};
use super::peer_memory::PeerMemory;
use super::tokens::Hold;
use crate::transport::lanes::Broken;
use crate::transport::protocol::frame::{self, Fetch};
use crate::{Error, Result};

/// A step that could not be taken, and is tried again in the next round of progress.
pub enum Retry {
    /// Starting a matched receive. Its GPU was busy with a free, a test copy was under way, or there were `Revoke`
    /// frames to read first.
    Receive(OpId),
    /// Pushing a send, for the same reasons.
    Push(OpId, Box<(Fetch, PeerMemory)>),
    /// Having a receive's message staged from this byte on, once the sender has dealt with the bytes before.
    Rest(OpId, usize),
    /// Copying a chunk that waits for a test copy.
    Chunk(ConnId, Box<(frame::Chunk, PeerMemory)>),
    /// Ending a receive whose data has landed, once the peer's `Revoke` frames have been read.
    Verify(OpId),
    /// Answering a small get, while another thread copies to or from a host region.
    Reply(OpId),
    /// Ending an unmap, once no peer has the memory mapped.
    Unmap(OpId),
    /// Giving a byte stream's first read its next segment.
    Stream(StreamKey),
}

/// A consequence that a lower layer has found, and that a higher one must carry out.
///
/// Follow-ups run after each frame, each finished copy and each of the user's calls, so none is left when the lock is
/// released. The connection or op that one names may be gone by then.
pub enum Followup {
    /// An ended connection may have lost its last op or endpoint.
    FreeConnection(ConnId),
    /// A read has failed with bytes that it had taken, so no later read may go on.
    BreakStream(StreamKey),
    /// The ops of an ended connection have failed. Its byte stream ends next.
    EndStream(ConnId),
    /// The peer has properly ended its own connection of this one's pair.
    PeerDone(ConnId),
    /// A close has failed, or was cancelled.
    Abort(ConnId),
    /// A link has broken. Up to `frames` more are read from it, each with its follow-ups, before the connection ends.
    Lost { conn: ConnId, cause: Box<Broken>, frames: u32 },
    /// UCX has ended a copy, or one could not be started.
    CopyDone(Box<(Job, Result<u64>)>),
    /// A connection has ended. Its ops fail next, or pass to its successor.
    FailRequests(ConnId),
    /// The other connection of this one's pair was aborted, and has ended.
    Cut(ConnId),
    /// An op that this one depends on has failed, or its message was taken back.
    Fail(OpId, Box<Error>),
    /// The notification of this put has been sent.
    Succeed(OpId),
    /// An access to this region is done.
    Release(Hold),
    /// An offer has found no receive, and no endpoint is left that could post one.
    TurnAway(MessageId),
    /// The body of this receive's message has become available.
    Receive(OpId),
    /// A connection was accepted for a request that was then dropped. The number is the listener's token.
    Unaccept(u64, ConnId),
}

#[derive(Default)]
pub struct Deferred {
    followups: VecDeque<Followup>,
    /// How many follow-ups were left when the last one was taken. Any behind those were caused by it.
    older: usize,
    retries: VecDeque<Retry>,
}

impl Deferred {
    #[inline]
    pub fn follow_up(&mut self, followup: Followup) {
        self.followups.push_back(followup);
    }

    #[inline]
    pub fn has_followups(&self) -> bool {
        !self.followups.is_empty()
    }

    /// Has a connection end, once what its peer sent before the break has been handled.
    #[cold]
    pub fn lose(&mut self, conn: ConnId, cause: Broken) {
        /// More frames than any ring holds.
        const LAST_FRAMES: u32 = 1 << 17;
        self.follow_up(Followup::Lost { conn, cause: Box::new(cause), frames: LAST_FRAMES });
    }

    pub fn copy_done(&mut self, job: Job, result: Result<u64>) {
        self.follow_up(Followup::CopyDone(Box::new((job, result))));
    }

    #[cold]
    pub fn fail(&mut self, op: OpId, error: Error) {
        self.follow_up(Followup::Fail(op, Box::new(error)));
    }

    /// Whether this byte stream is about to be broken, so that no read may take more of it.
    pub fn is_breaking(&self, stream: StreamKey) -> bool {
        self.followups.iter().any(|followup| matches!(followup, Followup::BreakStream(key) if *key == stream))
    }

    /// They come in the order that they were added, except that those which a follow-up has caused come right after it.
    /// That is the order in which direct calls would run.
    pub fn next_followup(&mut self) -> Option<Followup> {
        if (1..self.followups.len()).contains(&self.older) {
            self.followups.rotate_left(self.older);
        }
        let next = self.followups.pop_front();
        self.older = self.followups.len();
        next
    }

    pub fn retry(&mut self, retry: Retry) {
        self.retries.push_back(retry);
    }

    #[inline]
    pub fn retries(&self) -> usize {
        self.retries.len()
    }

    pub fn next_retry(&mut self) -> Option<Retry> {
        self.retries.pop_front()
    }
}
