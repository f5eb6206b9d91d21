//! Work that takes long, and so runs with the worker's lock released.
//!
//! The core only queues it. The thread that holds the lock then takes the tasks, runs each without the lock, and hands
//! back its result. So a thread does the copies that its own calls have caused, and holds up no other.

use std::collections::VecDeque;
use std::sync::Arc;

use smallvec::SmallVec;

use super::connection::{Subject, TestCopy, TestResult};
use super::copy_plan::CopyPlan;
use super::job::{Job, Step};
use super::keys::{ConnId, OpId};
use crate::transport::config::Config;
use crate::transport::lanes::ucx::{Call, ControlSocket, UcxStarter};
use crate::transport::lanes::{Hello, Link};
use crate::{Result, may_block};

pub enum Task {
    /// A copy by the CPU, or one for which the driver waits. It is exclusive if it touches a host region.
    Copy {
        plan: CopyPlan,
        job: Job,
        is_exclusive: bool,
    },
    TestCopy(ConnId, TestCopy),
    /// Answers a caller on the ucx lane, which may start UCX first.
    Answer(Box<(Arc<UcxStarter>, ControlSocket, Call)>),
}

pub enum TaskResult {
    Copied(Job, Result<u64>),
    Tested(ConnId, Subject, TestResult),
    Answered(Option<Box<(Hello, Box<dyn Link>)>>),
}

/// A [`Task`] that has run, for `State::finish_task`.
#[must_use]
pub struct Finished {
    /// The op for which it had the host regions to itself.
    exclusive: Option<OpId>,
    result: TaskResult,
}

impl Task {
    pub fn run(self, config: &Config) -> Finished {
        may_block::check("a task");
        let exclusive = self.exclusive();
        let result = match self {
            Self::Copy { plan, job, .. } => TaskResult::Copied(job, plan.run(config)),
            Self::TestCopy(conn, test) => TaskResult::Tested(conn, test.subject, test.run()),
            Self::Answer(call) => TaskResult::Answered(call.0.answer(call.1, call.2).map(Box::new)),
        };
        Finished { exclusive, result }
    }

    fn exclusive(&self) -> Option<OpId> {
        if let Self::Copy { job, is_exclusive: true, .. } = self { Some(job.op()) } else { None }
    }
}

#[derive(Default)]
pub struct Blocking {
    queued: Vec<Task>,
    /// Short copies between two processes. They run one at a time, between rounds and the user's calls, so that the peer
    /// hears of its share of the next ones meanwhile.
    short: VecDeque<(CopyPlan, Job)>,
    /// The ops for which a thread is copying to or from a host region, without the lock.
    ///
    /// Peers' accesses to a region may overlap, and two threads must not race on its bytes. So while this is not empty,
    /// the CPU starts no other access to a host region of this worker.
    in_regions: SmallVec<[OpId; 4]>,
}

impl Blocking {
    pub fn add(&mut self, task: Task) {
        self.queued.push(task);
    }

    /// For `Importer::import` on this connection.
    #[inline(always)]
    pub fn tester(&mut self, conn: ConnId) -> impl FnOnce(TestCopy) {
        move |test| self.add(Task::TestCopy(conn, test))
    }

    #[inline(always)]
    pub fn has_tasks(&self) -> bool {
        !self.queued.is_empty() | !self.short.is_empty()
    }

    pub fn add_short(&mut self, plan: CopyPlan, job: Job) {
        self.short.push_back((plan, job));
    }

    pub fn take_short(&mut self) -> Option<Task> {
        self.short.pop_front().map(|(plan, job)| Task::Copy { plan, job, is_exclusive: false })
    }

    /// Takes out the copies into host regions whose ops have failed. Later accesses may have overtaken them.
    pub fn take_failed(&mut self, has_failed: impl Fn(OpId) -> bool) -> Vec<Job> {
        let is_void = |task: &mut Task| match task {
            Task::Copy { job, is_exclusive: true, .. } => {
                matches!(job.step, Step::Read { .. } | Step::Landed { .. } | Step::Uploaded(_))
                    && has_failed(job.op())
            }
            _ => false,
        };
        let job_of = |task| if let Task::Copy { job, .. } = task { Some(job) } else { None };
        self.queued.extract_if(.., is_void).filter_map(job_of).collect()
    }

    /// The tasks that can run now. The caller must run them one after another, and finish each.
    pub fn take(&mut self) -> Vec<Task> {
        let regions_are_busy = self.regions_are_busy();
        let must_wait = |task: &Task| match task {
            Task::Copy { plan, is_exclusive, .. } => (*is_exclusive && regions_are_busy) || plan.is_held_up(),
            _ => false,
        };
        let waiting = self.queued.extract_if(.., |task| must_wait(task)).collect();
        let tasks = std::mem::replace(&mut self.queued, waiting);
        self.in_regions.extend(tasks.iter().filter_map(Task::exclusive));
        tasks
    }

    pub fn finish(&mut self, Finished { exclusive, result }: Finished) -> TaskResult {
        exclusive.into_iter().for_each(|op| self.leave_region(op));
        result
    }

    /// Whether the CPU must keep out of host regions for now.
    #[inline]
    pub fn regions_are_busy(&self) -> bool {
        !self.in_regions.is_empty()
    }

    /// The ops for which a thread is copying to or from a host region.
    pub fn in_regions(&self) -> impl Iterator<Item = OpId> {
        self.in_regions.iter().copied()
    }

    /// Notes that the owner of the region with this op copies to or from it, until [`leave_region`](Self::leave_region).
    pub fn enter_region(&mut self, op: OpId) {
        self.in_regions.push(op);
    }

    pub fn leave_region(&mut self, op: OpId) {
        if let Some(index) = self.in_regions.iter().position(|&other| other == op) {
            self.in_regions.swap_remove(index);
        }
    }

    #[cfg(any(test, fuzzing))]
    pub fn sizes(&self) -> [(&'static str, usize); 2] {
        [("tasks", self.queued.len() + self.short.len()), ("copies in regions", self.in_regions.len())]
    }
}
