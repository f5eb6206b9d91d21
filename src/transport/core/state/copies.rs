//! The copies that a worker has given to GPUs, and that have not ended.

use std::collections::VecDeque;

use super::copy_plan::CopyPlan;
use super::job::Job;
use crate::cuda::{CudaError, Device, Engine, StreamCopy};
use crate::transport::config::Config;

pub struct Copies {
    /// One for each GPU that has been used.
    engines: Vec<Engine<Job>>,
    use_kernel: bool,
    use_resident: bool,
    /// Those that were queued on a user's stream.
    on_stream: VecDeque<(StreamCopy, Job)>,
}

impl Copies {
    pub fn new(config: &Config) -> Self {
        let (use_kernel, use_resident) = (!config.copy_engines_only, config.resident_kernel);
        Self { engines: Vec::new(), use_kernel, use_resident, on_stream: VecDeque::new() }
    }

    #[inline(always)]
    pub fn engine(&mut self, device: &'static Device) -> &mut Engine<Job> {
        let index = self.engines.iter().position(|engine| engine.device == device);
        let index = index.unwrap_or_else(|| self.add_engine(device));
        &mut self.engines[index]
    }

    #[cold]
    fn add_engine(&mut self, device: &'static Device) -> usize {
        self.engines.push(Engine::new(device, self.use_kernel).with_resident(self.use_resident));
        self.engines.len() - 1
    }

    /// Gives a copy to the engine of its [GPU](CopyPlan::engine), where it waits for the next launch.
    #[inline(always)]
    pub fn queue(&mut self, device: &'static Device, plan: CopyPlan, job: Job) {
        plan.queue(self.engine(device), job);
    }

    /// For the end of a post: launches a lone copy if its GPU is idle. Others gather until the next round of progress.
    #[inline]
    pub fn launch_if_idle(&mut self) {
        self.engines.iter_mut().for_each(Engine::start_if_idle);
    }

    /// For the end of a round: launches what has gathered, and says whether there was anything.
    ///
    /// If `more_may_come`, the launch may be put off, so that those copies can join it.
    #[inline]
    pub fn launch(&mut self, more_may_come: bool) -> bool {
        let launch = |engine: &mut Engine<Job>| !(more_may_come && engine.awaits_more()) && engine.flush();
        self.engines.iter_mut().map(launch).fold(false, |any, launched| any | launched)
    }

    /// The next copy on an engine that has ended, with an atomic's result.
    #[inline(always)]
    pub fn next_ended(&mut self) -> Option<(Job, Result<u64, CudaError>)> {
        self.engines.iter_mut().find_map(|engine| engine.has_ended().then_some(engine))?.take_ended()
    }

    pub fn add_on_stream(&mut self, copy: StreamCopy, job: Job) {
        self.on_stream.push_back((copy, job));
    }

    #[inline]
    pub fn has_on_stream(&self) -> bool {
        !self.on_stream.is_empty()
    }

    /// The next copy on a user's stream that has ended. After `None`, the next call looks at another stream.
    pub fn next_ended_on_stream(&mut self) -> Option<(Job, Result<u64, CudaError>)> {
        let (copy, _) = self.on_stream.front_mut()?;
        let (has_ended, stream) = (copy.has_ended(), copy.stream);
        if has_ended == Ok(false) {
            // The copies of one stream end in order.
            let other = self.on_stream.iter().position(|(other, _)| other.stream != stream);
            self.on_stream.rotate_left(other.unwrap_or(0));
            return None;
        }
        self.on_stream.pop_front().map(|(_, job)| (job, has_ended.map(|_| 0)))
    }

    /// Fails the copies of a GPU that has faulted, and says whether no engine has anything left to do.
    pub fn check_idle(&mut self) -> bool {
        self.engines.iter_mut().for_each(Engine::check_health);
        self.engines.iter().all(Engine::is_idle)
    }
}
