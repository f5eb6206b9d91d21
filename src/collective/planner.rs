//! Choosing an algorithm by estimate. Every rank has the same facts, and so makes the same choice.

use std::sync::Arc;
use std::time::Duration;

use hashbrown::HashMap;

use super::algorithm::{Algorithm, AlgorithmChoice};
use super::call::{Call, Kind};
use super::fabric::Fabric;
use super::pattern::Pattern;
use crate::{Error, Result};

type Candidates = Arc<[Arc<Pattern>]>;

pub struct Planner {
    /// For host memory, and for GPU memory if every rank has a GPU.
    pub host: Fabric,
    pub gpu: Option<Fabric>,
    rank: usize,
    /// Set before the first call on GPU memory, if the ranks have mapped their workspaces.
    pub has_kernels: bool,
    candidates: HashMap<(bool, Kind, usize), Candidates>,
    last: Option<(Call, usize, Arc<Pattern>, Candidates)>,
}

impl Planner {
    pub fn new(host: Fabric, gpu: Option<Fabric>, rank: usize) -> Self {
        Self { host, gpu, rank, has_kernels: false, candidates: HashMap::new(), last: None }
    }

    /// `len` is that of the call's shape.
    pub fn choose(&mut self, call: &Call, len: usize) -> Result<Arc<Pattern>> {
        let (best, candidates) = self.best(call, len)?;
        self.last = Some((*call, len, best.clone(), candidates));
        Ok(best)
    }

    /// Whether the call would be one kernel on GPU memory. Its length has no say in that.
    pub fn is_kernel(&mut self, call: &Call) -> bool {
        self.has_kernels
            && self.best(&Call { on_gpu: true, ..*call }, 0).is_ok_and(|(best, _)| best.is_kernel)
    }

    fn best(&mut self, call: &Call, len: usize) -> Result<(Arc<Pattern>, Candidates)> {
        let fabric = if call.on_gpu { self.gpu.as_ref() } else { Some(&self.host) }.ok_or_else(|| {
            Error::invalid("some rank of the team has no GPU, so its collectives take only host memory")
        })?;
        let (what, has_kernels) = ((call.kind, call.root.unwrap_or(0)), self.has_kernels && call.on_gpu);
        let candidates = self.candidates.entry((call.on_gpu, what.0, what.1)).or_insert_with(|| {
            let pattern =
                |&algorithm| Pattern::new(fabric, what, algorithm, self.rank, has_kernels).map(Arc::new);
            Algorithm::ALL.iter().filter_map(pattern).collect()
        });
        let allowed =
            candidates.iter().filter(|pattern| call.algorithm.is_none_or(|asked| asked == pattern.algorithm));
        // A kernel is preferred to messages whatever the estimate, as it keeps the CPU out and the stream unblocked.
        let best = allowed
            .min_by_key(|pattern| (pattern.is_detour, !pattern.is_kernel, pattern.nanoseconds(len) as u64));
        let best = best.cloned().ok_or_else(|| {
            let names =
                Vec::from_iter(candidates.iter().map(|pattern| pattern.algorithm.to_string())).join(", ");
            Error::invalid(format!(
                "that algorithm cannot do this {}, as {}; these can: {names}",
                call.kind,
                fabric.describe()
            ))
        })?;
        Ok((best, candidates.clone()))
    }

    pub fn forget_choice(&mut self) {
        self.last = None;
    }

    pub fn last_choice(&self) -> Option<AlgorithmChoice> {
        let (call, len, best, candidates) = self.last.as_ref()?;
        let time = |pattern: &Pattern| Duration::from_nanos(pattern.nanoseconds(*len) as u64);
        let mut reason = if call.on_gpu { self.gpu.as_ref()? } else { &self.host }.describe();
        if call.algorithm.is_some() {
            reason += "; it was asked for";
        }
        for other in candidates.iter().filter(|other| other.algorithm != best.algorithm) {
            reason += &match other.algorithm {
                algorithm if other.is_detour => format!("; {algorithm} would need every pair of ranks"),
                algorithm if best.is_kernel && !other.is_kernel => {
                    format!("; {algorithm} would need the CPU")
                }
                algorithm => format!("; {algorithm} would take {:.1?}", time(other)),
            };
        }
        Some(AlgorithmChoice {
            algorithm: best.algorithm,
            is_kernel: best.is_kernel,
            estimate: time(best),
            reason,
        })
    }
}
