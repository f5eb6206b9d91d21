//! One round of progress, and deciding when a worker can sleep.

use std::os::fd::RawFd;
use std::time::Instant;

use super::dispatch::Read;
use super::state::{BulkTransfer, ConnId, State};
use super::transfer::bulk;
use super::{connect, copy_done, dispatch, followup, leaving, polling, service};
use crate::Error;

/// The most frames that a round reads from one peer, so that a waiter can post its next receives before the rest.
const FRAMES_PER_ROUND: usize = 32;

/// How a worker that has nothing to do now is to wait.
pub(crate) enum Rest {
    /// It waits for something that raises no signal, such as a GPU.
    Poll,
    /// Any event raises its signal. It must also be progressed at this time, if one is given.
    Sleep(Option<Instant>),
}

/// Which connections a round looks at, if there are many.
#[derive(Clone, Copy, PartialEq)]
pub enum Sweep {
    All,
    /// Those that were active last, and the next of the others.
    Some,
}

/// Polls copies and connections once, and returns whether anything happened.
///
/// With `return_early`, it stops if the first event is an eager message that completes a receive, so that the caller can
/// reply sooner. That skips the other connections and the launch of queued copies. So the next call must pass `false`, or
/// a steady flow of small messages would starve those.
pub fn round(state: &mut State, return_early: bool, sweep: Sweep) -> bool {
    if state.env.signal().is_raised() {
        attend(state);
        followup::drain(state);
    }
    let mut busy = reap_copies(state);
    if state.ucx.is_active() {
        busy |= progress_ucx(state);
    }
    let mut tally = Tally { busy, more: false };
    let went_on = if sweep == Sweep::Some && state.conns.are_many() {
        visit_some(state, return_early, &mut tally)
    } else {
        visit_all(state, return_early, &mut tally)
    };
    if went_on.is_none() {
        return true;
    }
    let Tally { mut busy, more } = tally;
    if polling::has_work(state) {
        busy |= polling::poll(state) | followup::drain(state);
    }
    busy |= state.copies.launch(more);
    state.conns.commit();
    busy
}

/// What a round has found so far.
struct Tally {
    busy: bool,
    /// Whether a connection has frames left.
    more: bool,
}

#[inline(always)]
fn visit_all(state: &mut State, return_early: bool, tally: &mut Tally) -> Option<()> {
    let mut index = 0;
    while let Some(&conn) = state.conns.live().get(index) {
        visit(state, conn, return_early, tally)?;
        index += usize::from(state.conns.live().get(index) == Some(&conn));
    }
    Some(())
}

#[inline(never)]
fn visit_some(state: &mut State, return_early: bool, tally: &mut Tally) -> Option<()> {
    for conn in state.conns.active() {
        visit(state, conn, return_early, tally)?;
    }
    // Where one has woken, more may have, so the turns go on for as long as they find work. An idle one costs several
    // cache misses, which a reply on an active one would have to wait for.
    for _ in 0..state.conns.live().len() {
        let Some(conn) = state.conns.next_in_turn() else { break };
        if !visit(state, conn, false, tally)? {
            break;
        }
    }
    Some(())
}

/// Reads and services one connection, and says whether it had anything. It gives `None` to end the round early.
#[inline(always)]
fn visit(state: &mut State, conn: ConnId, return_early: bool, tally: &mut Tally) -> Option<bool> {
    let Some(frames) = read_frames(state, conn, return_early && !tally.busy) else {
        state.conns.note_active(conn);
        return None;
    };
    let has_work = state.conns.get(conn).is_some_and(|conn| conn.has_work() && conn.ended().is_none());
    let mut busy = frames > 0;
    if busy || has_work {
        state.conns.note_active(conn);
    }
    tally.more |= frames == FRAMES_PER_ROUND;
    if has_work {
        busy |= service::service(state, conn) | followup::drain(state);
    }
    tally.busy |= busy;
    Some(busy)
}

/// Handles some of a connection's frames, and returns how many. With `return_early` it gives `None` if the first
/// completes a receive.
#[inline(never)]
fn read_frames(state: &mut State, conn: ConnId, return_early: bool) -> Option<usize> {
    for count in 0..FRAMES_PER_ROUND {
        let read = dispatch::read_frame(state, conn);
        if read == Read::Nothing {
            return Some(count);
        }
        followup::drain(state);
        if read == Read::CompletedReceive && return_early && count == 0 {
            return None;
        }
    }
    Some(FRAMES_PER_ROUND)
}

/// Handles the copies that have ended, and says whether there were any.
#[inline]
fn reap_copies(state: &mut State) -> bool {
    let mut any = false;
    while let Some((job, result)) = state.copies.next_ended() {
        any = true;
        state.conns.begin_batch();
        copy_done::handle(state, job, result.map_err(Error::from));
        followup::drain(state);
    }
    if any {
        state.conns.end_batch();
    }
    any
}

fn progress_ucx(state: &mut State) -> bool {
    let (busy, ended) = state.ucx.progress();
    for (name, failure) in ended {
        bulk::on_ended(&mut state.transfer(), name, failure);
        followup::drain(state);
    }
    busy
}

/// Looks at the descriptors that are ready, and does the periodic work.
#[cold]
fn attend(state: &mut State) {
    let ready = state.env.signal().lower();
    if state.acceptors.is_due(&ready) {
        connect::admit_callers(state);
    }
    attend_ucx(state, &ready);
    for id in state.conns.live().to_vec() {
        let link = state.conns.get_mut(id).and_then(|conn| conn.link.get());
        if let Some(Err(broken)) = link.map(|link| link.service(&ready)) {
            state.deferred.lose(id, broken);
            followup::drain(state);
        }
    }
    if state.progress.take_tick() {
        state.conns.withdraw_freed();
        leaving::note_abandoned(state);
        state.conns.for_each_live(|conn| conn.stalled_sends.log_if_stuck(conn.path.peer()));
    }
}

fn attend_ucx(state: &mut State, ready: &[RawFd]) {
    for (control, call) in state.acceptors.take_ucx_calls() {
        connect::answer(state, control, call);
    }
    state.ucx.attend(ready, |BulkTransfer { job, slot, .. }| {
        // An owned buffer can stay with its failed op for as long as it takes. A borrowed one keeps its scope from ending.
        let op = &state.requests[job.op()];
        (op.error.is_some() && !op.owned && slot.is_none())
            || state.conns.get(job.conn).is_none_or(|conn| conn.ended().is_some())
    });
}

/// Prepares to sleep after a round that found nothing to do.
pub fn rest(state: &mut State) -> Rest {
    let mut quiet =
        state.copies.check_idle() && !polling::needs_polling(state) && !state.blocking.has_tasks();
    let mut wants_tick = state.acceptors.wants_tick();
    quiet &= state.ucx.arm();
    wants_tick |= state.ucx.wants_tick();
    state.conns.for_each_live(|conn| {
        quiet &= conn.link.get().is_none_or(|link| link.arm())
            && !conn.link.needs_polling()
            && !conn.importer.is_closing();
        wants_tick |= !conn.exporter.exports().is_empty()
            || conn.awaits_last_chance()
            || conn.stalled_sends.awaits_log();
    });
    if !quiet {
        return Rest::Poll;
    }
    Rest::Sleep(
        [wants_tick.then(|| state.progress.next_tick()), state.order.next_deadline()]
            .into_iter()
            .flatten()
            .min(),
    )
}
