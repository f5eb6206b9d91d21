//! Making the calls that kernels hand over for windows that are not mapped. `delegate` in the header is the other side.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::{Duration, Instant};

use super::board::{Board, overwritten};
use crate::cuda::plan_abi::{Command, SLOT_BYTES, SLOTS};
use crate::memory::Kept;
use crate::{Atomic, Endpoint, Error, RemoteKey, Request, Result};

enum Call {
    Access(Request<Kept>),
    Signal(Request<(), u64>),
}

struct Running {
    call: Call,
    window: usize,
    bytes: Range<usize>,
    since: Instant,
}

pub struct Commands {
    slots: Kept,
    running: VecDeque<Running>,
    taken: u64,
}

impl Commands {
    pub fn new(slots: Kept) -> Self {
        Self { slots, running: VecDeque::new(), taken: 0 }
    }

    fn next<'a>(&self, board: &'a Board) -> Option<&'a Command> {
        Some(&board.commands()[self.taken as usize % SLOTS])
            .filter(|next| next.number.load(Acquire) == self.taken + 1)
    }

    pub fn is_idle(&self, board: &Board) -> bool {
        self.running.is_empty() && self.next(board).is_none()
    }

    /// Says whether a call has begun or ended.
    pub fn poll(
        &mut self,
        board: &Board,
        windows: &[(Endpoint, RemoteKey)],
        now: Instant,
        timeout: Duration,
    ) -> Result<bool> {
        let before = (self.taken, self.running.len());
        while let Some(Running { call, since, .. }) = self.running.front_mut() {
            let result = match call {
                Call::Access(request) => request.peek().map(|result| result.map(drop)),
                Call::Signal(request) => request.peek().map(|result| result.map(drop)),
            };
            match result {
                Some(result) => result?,
                None if now - *since > timeout => return Err(Error::Timeout),
                None => break,
            }
            self.running.pop_front();
            board.words().served.store(self.taken - self.running.len() as u64, Release);
        }
        while let Some(Command { offset, value, operation, window, .. }) = self.next(board) {
            let (at, value, window) =
                (offset.load(Relaxed) as usize, value.load(Relaxed), window.load(Relaxed) as usize);
            let operation = operation.load(Relaxed);
            let len = if operation == Command::SIGNAL { size_of::<u64>() } else { value as usize };
            let bytes = at..at.saturating_add(len);
            // Calls take effect in the order that they would on a mapped window.
            let precedes = |earlier: &Running| {
                let overlaps = earlier.bytes.start < bytes.end && bytes.start < earlier.bytes.end;
                operation == Command::SIGNAL || (earlier.window == window && overlaps)
            };
            if self.running.iter().any(precedes) {
                break;
            }
            let slot = || self.slots.part(self.taken as usize % SLOTS * SLOT_BYTES, len);
            let call = match (windows.get(window).filter(|_| len <= SLOT_BYTES), operation) {
                (Some((peer, key)), Command::PUT) => Call::Access(peer.put(slot(), key, at)),
                (Some((peer, key)), Command::GET) => Call::Access(peer.get(slot(), key, at)),
                (Some((peer, key)), Command::SIGNAL) => {
                    Call::Signal(peer.atomic(key, at, Atomic::Swap(value)))
                }
                _ => return Err(overwritten()),
            };
            self.running.push_back(Running { call, window, bytes, since: now });
            self.taken += 1;
        }
        Ok((self.taken, self.running.len()) != before)
    }
}

impl Drop for Commands {
    fn drop(&mut self) {
        for Running { call, .. } in &mut self.running {
            match call {
                Call::Access(request) => request.cancel(),
                Call::Signal(request) => request.cancel(),
            }
        }
    }
}
