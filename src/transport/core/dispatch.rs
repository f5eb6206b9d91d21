//! Reading a connection's frames, and passing each to its handler. Nothing in a frame is trusted.

use super::state::{ConnId, State};
use super::transfer::rma_owner::RegionOwner;
use super::transfer::{
    Others, eager, quick_pull, receive, rendezvous_recv, rendezvous_send, rma, send, staged_recv, staged_send,
};
use super::{arrival, leaving, teardown};
use crate::Error;
use crate::transport::lanes::Broken;
use crate::transport::protocol::Violation;
use crate::transport::protocol::frame::{
    Farewell, Finish, Frame, Head, Leave, Offer, Revoke, Revoked, Status,
};

/// Answers that may wait for a peer to read them. An honest peer's requests cause far fewer.
const MAX_OVERFLOW: usize = 1 << 20;

#[derive(PartialEq)]
pub enum Read {
    /// No frame was waiting.
    Nothing,
    /// An eager message, which has completed a posted receive.
    CompletedReceive,
    Other,
}

/// Handles the next frame of a connection.
#[inline(always)]
pub fn read_frame(state: &mut State, conn: ConnId) -> Read {
    let Some(link) = state.conns.get_mut(conn).and_then(|conn| conn.link.get()) else {
        return Read::Nothing;
    };
    match link.recv(state.progress.frame()) {
        Ok(false) => return Read::Nothing,
        Ok(true) if receive_at_once(state, conn) => return Read::CompletedReceive,
        Ok(true) if pull_at_once(state, conn) => {}
        Ok(true) => on_frame(state, conn),
        Err(broken) => teardown::end_broken(state, conn, broken),
    }
    Read::Other
}

#[inline(always)]
fn receive_at_once(state: &mut State, conn: ConnId) -> bool {
    let (mut t, Others { progress, .. }) = state.split();
    eager::receive_at_once(&mut t, conn, progress.frame())
}

#[inline(never)]
fn pull_at_once(state: &mut State, conn: ConnId) -> bool {
    let (mut t, Others { progress, .. }) = state.split();
    let frame = progress.frame();
    match Offer::of(frame) {
        Some((head, [])) => quick_pull::start(&mut t, conn, head).is_some(),
        _ => Finish::of(frame).is_some_and(|(head, _)| quick_pull::on_finish(&mut t, conn, head)),
    }
}

#[inline(never)]
fn on_frame(state: &mut State, conn: ConnId) {
    let frame = std::mem::take(state.progress.frame());
    if let Err(violation) = handle(state, conn, &frame) {
        teardown::end_broken(state, conn, Broken::Violation(violation));
    }
    *state.progress.frame() = frame;
}

#[inline]
fn handle(state: &mut State, conn: ConnId, bytes: &[u8]) -> Result<(), Violation> {
    if state.conns[conn].link.overflow() > MAX_OVERFLOW {
        return Err("it keeps asking, and reads no answers");
    }
    let (frame, payload) = Frame::decode(bytes)?;
    match frame {
        Frame::Eager(&head) => arrival::on_eager(state, conn, head, payload)?,
        Frame::Offer(head) => arrival::on_offer(state, conn, head, payload)?,
        Frame::Ready(&head) => receive::on_ready(&mut state.transfer(), conn, head.op),
        Frame::Fetch(&head) => rendezvous_send::on_fetch(&mut state.transfer(), conn, head)?,
        Frame::Pushed(&head) => rendezvous_recv::on_pushed(&mut state.transfer(), conn, head.reader)?,
        Frame::Chunk(&head) => {
            let memory = state.conns[conn].peer_memory(head.export, head.offset);
            staged_recv::on_chunk(&mut state.transfer(), conn, head, memory)?
        }
        Frame::Data(&head) => staged_recv::on_data(&mut state.transfer(), conn, head, payload)?,
        Frame::Bulk(&head) => staged_recv::on_bulk(&mut state.transfer(), conn, head)?,
        Frame::ChunkDone(&head) => staged_send::on_chunk_done(&mut state.transfer(), conn, head)?,
        Frame::Finish(&head) => send::on_finish(&mut state.transfer(), conn, head)?,
        Frame::Revoke(&head) => on_revoke(state, conn, head)?,
        Frame::Pieces(&head) => state.conns[conn].layouts.on_pieces(head, payload)?,
        Frame::Get(&head) => RegionOwner::of(state).on_get(conn, head)?,
        Frame::Atomic(&head) => RegionOwner::of(state).on_atomic(conn, head)?,
        Frame::Attach(&head) => RegionOwner::of(state).on_attach(conn, head.region),
        Frame::Attached(&head) => rma::on_attached(&mut state.transfer(), conn, head),
        Frame::Pin(&head) => RegionOwner::of(state).on_pin(conn, head),
        Frame::Pinned(&head) => state.conns[conn].pins.answer(head.pin, head.granted != 0),
        Frame::Unpin(&head) => RegionOwner::of(state).on_unpin(conn, head.pin),
        Frame::Export(&head) => state.conns[conn].on_export(head, payload)?,
        Frame::Probe(&head) => state.conns[conn].on_probe(head)?,
        Frame::Release(&head) => {
            state.conns[conn].recall_leases();
            state.conns[conn].attachments.let_go();
            state.conns[conn].importer.imports().close(head.export)
        }
        Frame::Released(&head) => state.conns[conn].exporter.on_released(head.export),
        Frame::Credit(&head) => {
            state.conns[conn].credits.earn(head.bytes);
            state.conns[conn].stalled_sends.forget_wants();
        }
        Frame::AccessCredit(&head) => state.conns[conn].access_credits.earn(head.bytes),
        Frame::Want(&head) => state.conns[conn].stalled_sends.on_want(head)?,
        Frame::Verdict(&head) => send::on_verdict(&mut state.transfer(), conn, head.taken != 0)?,
        Frame::Flush(&head) => {
            state.conns.send(conn, Finish { status: Status::Eager as u8, op: head.op, value: 0 })
        }
        Frame::Leaving(&head) => leaving::on_leaving(state, conn, Leave::decode(head.leave)?),
        Frame::Close(&head) => teardown::on_close(state, conn, Farewell::decode(head.farewell)?),
    }
    Ok(())
}

fn on_revoke(state: &mut State, conn: ConnId, Revoke { what, id }: Revoke) -> Result<(), Violation> {
    state.conns[conn].count_revocation();
    match Revoked::decode(what)? {
        Revoked::Offer => {
            if let Some(message) = state.conns[conn].offers.get(id) {
                state.completion().withdraw(message, Error::Aborted);
            }
        }
        Revoked::Sink => {
            if let Some(op) = state.requests.named(conn, id) {
                state.completion().fail(op, Error::Aborted);
            }
        }
        Revoked::Region => {
            state.conns[conn].attachments.revoke(id);
            state.conns[conn].pins.revoke(Some(id));
        }
    }
    Ok(())
}
