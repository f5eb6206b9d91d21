//! Starting a copy for an op.
//!
//! A GPU's copy joins its engine's next launch, in `cuda::engine`, at the end of the post or of the round of progress.
//! One that would block the thread runs once the lock is released. `copy_done` has what follows either.

use super::context::Transfer;
use crate::Error;
use crate::transport::core::state::{CopyPlan, Job, Task};

#[inline(always)]
pub fn start(t: &mut Transfer<'_>, plan: CopyPlan, job: Job) {
    let op = &t.requests[job.op()];
    match plan.engine() {
        // The watchdog has let the group's stream go on, so its buffers may be in other use.
        _ if op.latch_hold().is_some_and(|hold| hold.latch.has_expired()) => {
            t.deferred.copy_done(job, Err(Error::Timeout))
        }
        Some(device) => t.copies.queue(device, plan, job),
        None => t.blocking.add(Task::Copy { plan, job, is_exclusive: op.is_in_host_region() }),
    }
}
