//! What follows a copy that has ended, whichever processor did it.

use super::cancel;
use super::state::{ConnId, Job, Lease, OpId, Role, State, Step};
use super::transfer::{keeper, landing, quick_pull, rendezvous_recv, rendezvous_send, staged_send};
use crate::topology::Protocol;
use crate::transport::protocol::Why;
use crate::transport::protocol::frame::{ChunkDone, Finish, Pushed, Status};
use crate::{Error, Result};

/// Takes the job's next step. `result` is an atomic's value, or why the copy failed.
#[inline(always)]
pub fn handle(state: &mut State, job: Job, result: Result<u64>) {
    let Job { token, step: Step::Pulled(joined), mapping, .. } = job else {
        return handle_any(state, job, result);
    };
    drop(mapping);
    for token in std::iter::once(token).chain(joined) {
        let id = token.op();
        if let Err(error) = &result {
            cancel::give_up(state, id, error.clone());
        }
        state.requests.end_copy(token);
        if !quick_pull::finish(&mut state.transfer(), id) {
            landing::check_arrival(&mut state.transfer(), id);
            state.completion().try_complete(id);
        }
    }
}

#[inline(never)]
fn handle_any(state: &mut State, job: Job, result: Result<u64>) {
    let (id, Job { token, conn, step, access, mapping }) = (job.op(), job);
    drop(mapping);
    if let Some(access) = access {
        state.conns[conn].end_access(access);
    }
    let step = match step {
        Step::Read { .. } | Step::Written(_) if matches!(result, Err(Error::Io { .. })) => {
            tracing::debug!(?result, "host memory is staged");
            state.requests.end_copy(token);
            return stage_instead(state, id, conn, step);
        }
        Step::Read { .. } if result.is_ok() => {
            state.conns[conn].cross_memory.record(true);
            step
        }
        Step::Leased => {
            fail_with_its_lease(state, id);
            step
        }
        Step::Written(fetch) => Step::Pushed { reader: fetch.reader, len: fetch.len as usize },
        step => step,
    };
    let (value, error) = match result {
        Ok(value) => (value, None),
        Err(error) => (0, Some(error)),
    };
    if let Some(error) = &error {
        cancel::give_up(state, id, error.clone());
    }
    let op = state.requests.end_copy(token);
    let (running, role, len) = (!op.has_ended(), op.role, op.span.len);
    match step {
        Step::Landed { chunk } if chunk != 0 => {
            state.conns.send(conn, ChunkDone { why: Why::Natural as u8, chunk })
        }
        Step::Reclaimed(keeper) => state.completion().release(keeper),
        Step::Saved { message, keeper } => {
            keeper::saved(&mut state.transfer(), message, keeper, error);
            if state.progress.is_shut_down() {
                keeper::forget_all(&mut state.transfer());
            }
        }
        Step::Filled(chunk) => {
            staged_send::ship(&mut state.transfer(), conn, chunk);
            return state.completion().try_complete(id);
        }
        Step::Pushed { reader, len } if running => {
            state.conns.acknowledge(conn, Pushed { reader });
            if rendezvous_send::taken(&mut state.transfer(), id, len, Protocol::ZeroCopy).is_err() {
                state.completion().fail(id, Error::Aborted);
            }
            return;
        }
        Step::Direct(_) if running => {
            (op.outcome.len, op.outcome.protocol) = (len, Protocol::ZeroCopy);
            let counters = &mut state.conns[conn].counters;
            match role {
                Role::Put(_) => counters.count_sent(len, Protocol::ZeroCopy),
                _ => counters.count_received(len, Protocol::ZeroCopy, true),
            }
            return state.completion().succeed(id);
        }
        Step::Leased => {
            let (conn, moved) = (op.outcome.conn, running.then_some((role, len)));
            state
                .leased
                .end_copy(conn, moved)
                .into_iter()
                .for_each(|over| state.waiters.drop_after_unlock(over));
            if running {
                return state.completion().succeed(id);
            }
        }
        Step::LeaseEnded if running => return state.completion().succeed(id),
        Step::Atomic if running => {
            if let Role::Serve(op) = role {
                state.conns.send(conn, Finish { status: Status::Eager as u8, op, value });
            }
            return state.completion().succeed(id);
        }
        _ => {}
    }
    if running {
        landing::check_arrival(&mut state.transfer(), id)
    } else {
        state.completion().try_complete(id)
    }
}

/// Fails a put or get whose connection, at the worker that gave its lease, has ended.
#[inline]
pub fn fail_with_its_lease(state: &mut State, id: OpId) {
    if let Some(error) = state.leased.of(&state.requests[id]).and_then(Lease::error).cloned() {
        state.completion().fail(id, error);
    }
}

/// The kernel has refused a copy between two processes, or the peer's memory is gone. In the latter case its `Revoke`, or
/// the connection's end, fails the op later.
#[cold]
fn stage_instead(state: &mut State, id: OpId, conn: ConnId, step: Step) {
    state.conns[conn].cross_memory.record(false);
    match step {
        Step::Written(fetch) if state.requests.is_running(id) => {
            rendezvous_send::stage_instead(&mut state.transfer(), id, *fetch)
        }
        Step::Read { from } if state.requests.is_running(id) => {
            state.requests[id].left += state.requests[id].segment - from;
            rendezvous_recv::stage_rest(&mut state.transfer(), id, from)
        }
        _ => state.completion().try_complete(id),
    }
}
