//! Reading a connection's frames, and passing each to its handler. Nothing in a frame is trusted.

use super::State;
use super::state::ConnId;
use crate::Error;
use crate::transport::lanes::Broken;
use crate::transport::protocol::Violation;
use crate::transport::protocol::frame::{Farewell, Finish, Frame, Leave, Revoke, Revoked, Status};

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

impl State {
    /// Handles the next frame of a connection.
    #[inline(always)]
    pub(super) fn read_frame(&mut self, conn: ConnId) -> Read {
        let Some(link) = self.conns.get_mut(conn).and_then(|conn| conn.link.get()) else {
            return Read::Nothing;
        };
        match link.recv(self.progress.frame()) {
            Ok(false) => return Read::Nothing,
            Ok(true) if self.take_at_once(conn) => return Read::CompletedReceive,
            Ok(true) => self.on_frame(conn),
            Err(broken) => self.end_broken(conn, broken),
        }
        Read::Other
    }

    #[inline(never)]
    fn on_frame(&mut self, conn: ConnId) {
        let frame = std::mem::take(self.progress.frame());
        if let Err(violation) = self.handle(conn, &frame) {
            self.end_broken(conn, Broken::Violation(violation));
        }
        *self.progress.frame() = frame;
    }

    #[inline]
    fn handle(&mut self, conn: ConnId, bytes: &[u8]) -> Result<(), Violation> {
        if self.conns[conn].link.overflow() > MAX_OVERFLOW {
            return Err("it keeps asking, and reads no answers");
        }
        let (frame, payload) = Frame::decode(bytes)?;
        match frame {
            Frame::Eager(&head) => self.on_eager(conn, head, payload)?,
            Frame::Offer(head) => self.on_offer(conn, head, payload)?,
            Frame::Ready(&head) => self.on_ready(conn, head.op),
            Frame::Fetch(&head) => self.on_fetch(conn, head)?,
            Frame::Pushed(&head) => self.on_pushed(conn, head.reader)?,
            Frame::Chunk(&head) => self.on_chunk(conn, head)?,
            Frame::Data(&head) => self.on_data(conn, head, payload)?,
            Frame::Bulk(&head) => self.on_bulk(conn, head)?,
            Frame::ChunkDone(&head) => self.on_chunk_done(conn, head)?,
            Frame::Finish(&head) => self.on_finish(conn, head)?,
            Frame::Revoke(&head) => self.on_revoke(conn, head)?,
            Frame::Runs(&head) => self.conns[conn].on_runs(head, payload)?,
            Frame::Get(&head) => self.on_get(conn, head)?,
            Frame::Atomic(&head) => self.on_atomic(conn, head)?,
            Frame::Attach(&head) => self.on_attach(conn, head.region),
            Frame::Attached(&head) => self.on_attached(conn, head),
            Frame::Export(&head) => self.conns[conn].on_export(head, payload)?,
            Frame::Probe(&head) => self.conns[conn].importer.on_probe(head)?,
            Frame::Release(&head) => self.conns[conn].importer.imports().close(head.export),
            Frame::Released(&head) => self.conns[conn].exporter.on_released(head.export),
            Frame::Credit(&head) => {
                self.conns[conn].credits.earn(head.bytes);
                self.conns[conn].stalled_sends.forget_wants();
            }
            Frame::AccessCredit(&head) => self.conns[conn].access_credits.earn(head.bytes),
            Frame::Want(&head) => self.conns[conn].stalled_sends.on_want(head)?,
            Frame::Verdict(&head) => self.on_verdict(conn, head.taken != 0)?,
            Frame::Flush(&head) => {
                self.conns.send(conn, Finish { status: Status::Eager as u8, op: head.op, value: 0 })
            }
            Frame::Leaving(&head) => self.on_leaving(conn, Leave::decode(head.leave)?),
            Frame::Close(&head) => self.on_close(conn, Farewell::decode(head.farewell)?),
        }
        Ok(())
    }

    fn on_revoke(&mut self, conn: ConnId, Revoke { what, id }: Revoke) -> Result<(), Violation> {
        self.conns[conn].count_revocation();
        match Revoked::decode(what)? {
            Revoked::Offer => {
                if let Some(&message) = self.conns[conn].offers.get(&id) {
                    self.withdraw(message, Error::Aborted);
                }
            }
            Revoked::Sink => {
                if let Some(op) = self.requests.named(conn, id) {
                    self.fail(op, Error::Aborted);
                }
            }
            Revoked::Region => self.conns[conn].attachments.revoke(id),
        }
        Ok(())
    }
}
