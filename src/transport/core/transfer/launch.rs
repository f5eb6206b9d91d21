//! Starting a copy for an op. The GPU launch itself is in `cuda::engine`, at the end of the round or post.

use super::context::Transfer;
use crate::Error;
use crate::transport::core::state::{Job, Plan};

#[inline(always)]
pub fn start(t: &mut Transfer<'_>, plan: Plan, job: Job) {
    let op = &t.requests[job.op()];
    match plan {
        Plan::Done => t.deferred.copy_done(job, Ok(0)),
        _ if op.latch_hold().is_some_and(|hold| hold.latch.has_expired()) => {
            t.deferred.copy_done(job, Err(Error::Timeout))
        }
        _ => t.copies.queue(plan, job),
    }
}
