//! What each of the two sides has while a case runs.

use std::collections::VecDeque;

use anyhow::{Context as _, Result, ensure};
use gpulane::{Context, Endpoint, Lane, Layout, Worker};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::case::Case;
use crate::data::{Data, Slot};
use crate::memory::{Bytes, Payload};

/// The id of the active messages in which the sides talk.
const TALK: u64 = u64::MAX;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Client,
    Server,
}

impl Role {
    pub fn other(self) -> Self {
        if self == Self::Client { Self::Server } else { Self::Client }
    }
}

pub fn say(peer: &Endpoint, what: &impl Serialize) -> Result<()> {
    Ok(peer.send_am(TALK, &serde_json::to_vec(what)?, ()).wait()?)
}

pub fn hear<T: DeserializeOwned>(peer: &Endpoint) -> Result<T> {
    serde_json::from_slice(peer.recv_am(TALK).wait()?.header())
        .context("cannot understand the peer; both sides need the same version of gpulane perf")
}

/// Keeps this thread on one CPU until it is dropped.
struct Pin(CpuSet);

impl Pin {
    fn to(cpu: usize) -> Result<Self> {
        ensure!(cpu < CpuSet::MAX_CPU, "there is no CPU {cpu}");
        let (before, mut only) = (sched_getaffinity(None)?, CpuSet::new());
        only.set(cpu);
        sched_setaffinity(None, &only).with_context(|| format!("cannot run on CPU {cpu}"))?;
        Ok(Self(before))
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        let _ = sched_setaffinity(None, &self.0);
    }
}

/// A side that is not connected yet. Each case has new workers, so that none inherits the state of another.
pub struct Seat {
    pub worker: Worker,
    allocator: Context,
    role: Role,
    pin: Option<Pin>,
}

impl Seat {
    pub fn take(case: &Case, role: Role) -> Result<Self> {
        case.check()?;
        let pin = case.cpus[role as usize].map(Pin::to).transpose()?;
        let mut builder = Context::builder().copy_engines_only(case.copy_engines_only);
        if let Some(lane) = &case.lane {
            builder = builder.lanes([lane.parse::<Lane>()?]);
        }
        if let Some(timeout) = case.timeout {
            builder = builder.stream_timeout(timeout).team_timeout(timeout);
        }
        let allocator =
            if case.memory.needs_gpu() { builder.open(case.gpus[role as usize])? } else { builder.host()? };
        // The worker's context decides what the lane and the estimate are about.
        let worker = if case.memory.is_host() { builder.host()?.worker()? } else { allocator.worker()? };
        Ok(Self { worker, allocator, role, pin })
    }

    pub fn join(self, peer: Endpoint, case: &Case, seed: u64) -> Result<Side> {
        let (data, role) = (Data::new(case, seed), self.role);
        let layout = data.layout(role, 0)?;
        Ok(Side { peer, role, case: case.clone(), allocator: self.allocator, data, layout, _pin: self.pin })
    }
}

pub struct Side {
    pub peer: Endpoint,
    pub role: Role,
    pub case: Case,
    pub allocator: Context,
    pub data: Data,
    pub layout: Layout,
    _pin: Option<Pin>,
}

impl Side {
    /// Each is allocated by itself.
    pub fn buffers<P: Payload>(&self, count: usize) -> Result<VecDeque<P>> {
        let (memory, len) = (self.case.memory, self.case.extent());
        let buffers = (0..count).map(|_| P::allocate(&self.allocator, memory, len, &self.layout));
        buffers
            .collect::<Result<_>>()
            .with_context(|| format!("cannot allocate {count} x {len} bytes of {memory}"))
    }

    /// Shows each buffer to `visitor`, with its index.
    pub fn visit<P: Payload>(
        &self,
        buffers: &mut VecDeque<P>,
        mut visitor: impl FnMut(&mut dyn Bytes, usize) -> Result<()>,
    ) -> Result<()> {
        for index in 0..buffers.len() {
            let visited =
                buffers.pop_front().map(|buffer| buffer.visit(&self.layout, |bytes| visitor(bytes, index)));
            buffers.extend(visited.transpose()?);
        }
        Ok(())
    }

    pub fn fill<P: Payload>(&self, buffers: &mut VecDeque<P>) -> Result<()> {
        self.visit(buffers, |bytes, index| self.data.fill(bytes, Slot { sender: self.role, index, base: 0 }))
    }

    pub fn clear<P: Payload>(&self, buffers: &mut VecDeque<P>) -> Result<()> {
        self.visit(buffers, |bytes, _| self.data.clear(bytes))
    }

    /// Checks the first `used` buffers, as [`Data::check`] does.
    pub fn check<P: Payload>(&self, buffers: &mut VecDeque<P>, used: u64, added: u8) -> Result<()> {
        buffers.truncate(used as usize);
        let sender = self.role.other();
        self.visit(buffers, |bytes, index| self.data.check(bytes, Slot { sender, index, base: 0 }, added))
    }

    /// Lets the other side's [`wait`](Self::wait) return.
    pub fn signal(&self) -> Result<()> {
        Ok(self.peer.send_am(TALK, &[], ()).wait()?)
    }

    /// Returns once both sides have called it.
    pub fn meet(&self) -> Result<()> {
        self.signal().and_then(|()| self.wait())
    }

    pub fn wait(&self) -> Result<()> {
        Ok(self.peer.recv_am(TALK).wait().map(drop)?)
    }
}

impl Drop for Side {
    /// The other side must not wait for one that has failed.
    fn drop(&mut self) {
        self.peer.abort();
    }
}
