//! The model: what was sent, and what each success must therefore have brought.

use std::ops::RangeInclusive;

use hashbrown::{HashMap, HashSet};

use super::super::Outcome;
use super::memory::pattern;
use crate::WorkerId;

/// The low byte of a tag is one of this many classes, by which receives filter. The rest names the message.
pub(super) const CLASSES: u64 = 2;

pub(super) struct Sent {
    pub from: WorkerId,
    pub len: usize,
    /// Messages with the same one match in order.
    pub line: Option<(usize, u64, bool)>,
    pub succeeded: bool,
    /// The number of the request that took it.
    pub taken_by: Option<usize>,
}

/// The bytes that one endpoint writes.
#[derive(Default)]
pub(super) struct Flow {
    /// The wire that carries them.
    pub wire: Option<usize>,
    pub posted: usize,
    /// Where the last write that succeeded ends.
    pub written: usize,
    /// What each read that succeeded gave, by its number.
    pub reads: Vec<(usize, Vec<u8>)>,
    /// A read gave its bytes back after a later one had taken some.
    pub is_shuffled: bool,
}

#[derive(Default)]
pub(super) struct Ledger {
    pub messages: Vec<Sent>,
    pub flows: Vec<Flow>,
    /// For each receive that gave something back, the later requests that had been posted by then.
    pub returns: Vec<RangeInclusive<usize>>,
    /// Each atomic adds one, so no two of a region see the same value.
    counts: HashSet<(usize, u64)>,
}

impl Ledger {
    /// Records a message, and returns its name.
    pub fn send(&mut self, from: WorkerId, len: usize, line: Option<(usize, u64, bool)>) -> usize {
        self.messages.push(Sent { from, len, line, succeeded: false, taken_by: None });
        self.messages.len() - 1
    }

    pub fn received(&mut self, request: usize, outcome: Outcome, buffer: &[u8]) {
        let name = (outcome.tag >> 8) as usize;
        let sent = &mut self.messages[name];
        assert_eq!((outcome.peer, outcome.len), (sent.from, sent.len));
        assert!(sent.taken_by.replace(request).is_none(), "message {name} arrived twice");
        let (data, rest) = buffer.split_at(sent.len);
        assert!(data == pattern(name, 0, sent.len), "wrong bytes by {:?}", outcome.protocol);
        assert!(rest == vec![0; rest.len()], "it wrote past the message");
    }

    pub fn counted(&mut self, region: usize, value: u64) {
        assert!(self.counts.insert((region, value)), "two atomics saw {value}");
    }

    /// With `lossless`, all that was sent must also have arrived.
    pub fn audit(&mut self, lossless: bool) {
        let mut last_taker = HashMap::new();
        for (name, sent) in self.messages.iter().enumerate() {
            assert!(!lossless || !sent.succeeded || sent.taken_by.is_some(), "message {name} was lost");
            if let (Some(line), Some(request)) = (sent.line, sent.taken_by) {
                let in_order = last_taker.insert(line, request) < Some(request);
                let is_excused = self.returns.iter().any(|later| later.contains(&request));
                assert!(in_order || is_excused, "message {name} overtook another");
            }
        }
        for (name, flow) in self.flows.iter_mut().enumerate() {
            flow.reads.sort_by_key(|&(request, _)| request);
            let mut at = 0;
            for (request, bytes) in &flow.reads {
                let is_right = flow.is_shuffled || bytes == pattern(name, at, bytes.len());
                assert!(is_right, "read {request} has wrong bytes after {at}");
                at += bytes.len();
            }
            assert!(!lossless || at == flow.written, "{at} of {} bytes were read", flow.written);
            let sum = |bytes: &[u8]| bytes.iter().map(|&byte| u64::from(byte)).sum::<u64>();
            let read: u64 = flow.reads.iter().map(|(_, bytes)| sum(bytes)).sum();
            assert!(!lossless || read == sum(pattern(name, 0, at)), "other bytes were read than written");
        }
    }
}
