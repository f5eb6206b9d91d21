//! Work that is put off to the next round of progress.

use std::collections::VecDeque;

use super::byte_streams::StreamKey;
use super::keys::OpId;
use crate::transport::protocol::frame::Fetch;

/// Work that has to wait for the next round.
pub enum Retry {
    Receive(OpId),
    Verify(OpId),
    Unmap(OpId),
    Push(OpId, Box<Fetch>),
    Stream(StreamKey),
}

#[derive(Default)]
pub struct Deferred {
    retries: VecDeque<Retry>,
}

impl Deferred {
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
