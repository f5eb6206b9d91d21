//! A collective as messages move it. Its parts are cut into chunks, and a *wave* takes every step for one chunk of each.

use std::sync::Arc;

use super::algorithm::Algorithm;
use super::call::{Call, Kind, Shape};
use super::combiner::Combiner;
use super::pattern::Pattern;
use crate::cuda::collective_abi::PAGE;
use crate::memory::Kept;

/// The waves that use scratch memory at once. Each has its own slots.
pub const WINDOW: usize = 4;
/// The waves that a time-sliced GPU's ranks have under way. Those of the others wait for no slot.
const LEADER_WINDOW: usize = 64;
/// The most scratch memory, and the longest chunk, on the host and on a GPU. A host's chunks stay in its cache.
const SCRATCH: [usize; 2] = [16 << 20, 64 << 20];
const LONGEST_CHUNK: [usize; 2] = [1 << 20, 16 << 20];

/// How a call is cut up.
#[derive(Clone, Copy)]
pub struct Cuts {
    /// All ranks find the same.
    pub chunk: usize,
    pub waves: usize,
    pub window: usize,
    pub slot_bytes: usize,
    /// Of one wave.
    pub slots: usize,
}

impl Cuts {
    pub fn new(call: &Call, shape: &Shape, pattern: &Pattern) -> Self {
        let place = usize::from(call.on_gpu);
        let fitting = SCRATCH[place] / (WINDOW * pattern.slots.max(1) * call.widening());
        let chunk = (fitting / PAGE * PAGE).clamp(PAGE, LONGEST_CHUNK[place]);
        let longest = pattern.steps.iter().map(|step| step.len(shape, pattern.parts)).max().unwrap_or(0);
        Self {
            chunk,
            waves: longest.div_ceil(chunk),
            window: if pattern.algorithm == Algorithm::Leader { LEADER_WINDOW } else { WINDOW },
            slot_bytes: longest.min(chunk).next_multiple_of(256) * call.widening(),
            slots: pattern.steps.iter().map(|step| step.slots(call.kind)).sum(),
        }
    }

    pub fn scratch_bytes(&self) -> usize {
        self.waves.min(WINDOW) * self.slots * self.slot_bytes
    }
}

/// All that a collective needs to be moved by messages, any number of times.
pub struct Work {
    pub call: Call,
    pub shape: Shape,
    pub pattern: Arc<Pattern>,
    pub cuts: Cuts,
    pub input: Kept,
    pub output: Kept,
    pub scratch: Kept,
    pub combiner: Arc<Combiner>,
}

impl Work {
    /// The same call with nothing to move, so that only the ranks' agreement is left.
    pub fn without_data(&self) -> Self {
        let [input, output, scratch] = [(); 3].map(|()| Kept::nothing());
        let (pattern, combiner, cuts) =
            (self.pattern.clone(), self.combiner.clone(), Cuts { waves: 0, ..self.cuts });
        Self { call: self.call, shape: self.shape.clone(), pattern, cuts, input, output, scratch, combiner }
    }

    pub fn is_in_place(&self) -> bool {
        self.input.span.overlaps(&self.output.span)
    }

    /// Whether it receives only once it has sent all that it can. A leader must not write memory that is not the request's own,
    /// so this rank copies the result itself, and each time that it does the GPU changes process.
    pub fn receives_last(&self) -> bool {
        let is_led = (self.call.kind, self.pattern.algorithm, self.cuts.slots)
            == (Kind::AllReduce, Algorithm::Leader, 0);
        is_led && !self.output.is_ours()
    }
}
