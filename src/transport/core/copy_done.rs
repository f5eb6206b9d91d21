//! What follows a copy that has ended, whichever processor did it.

use super::cancel;
use super::state::{Job, Role, State, Step};
use super::transfer::{keeper, landing, rendezvous_send, staged_send};
use crate::topology::Protocol;
use crate::transport::protocol::Why;
use crate::transport::protocol::frame::{ChunkDone, Finish, Pushed, Status};
use crate::{Error, Result};

/// Takes the job's next step. `result` is an atomic's value, or why the copy failed.
#[inline]
pub fn handle(state: &mut State, job: Job, result: Result<u64>) {
    let (id, Job { token, conn, step, access, mapping }) = (job.op(), job);
    drop(mapping);
    if let Some(access) = access {
        state.conns[conn].end_access(access);
    }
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
