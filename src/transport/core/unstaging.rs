//! The receiving side of a staged message: its chunks, and data that comes in frames.

use super::State;
use super::state::{ConnId, Job, OpId, Phase, Plan, Step};
use crate::memory::Span;
use crate::topology::Protocol;
use crate::transport::protocol::frame::{self, ChunkDone, Data};
use crate::transport::protocol::{Violation, Why};

impl State {
    /// The receive that `len` staged bytes at `at` are for, unless it has ended.
    pub(super) fn staged_reader(
        &mut self,
        conn: ConnId,
        reader: u64,
        at: u64,
        len: usize,
        why: Why,
    ) -> Result<Option<OpId>, Violation> {
        let Some(id) = self.requests.named(conn, reader) else { return Ok(None) };
        let op = &mut self.requests[id];
        let receiving = matches!(op.phase, Phase::Receiving | Phase::Exposed);
        if !(receiving && (1..=op.left).contains(&len) && at <= (op.segment - len) as u64) {
            return Err("data that was not asked for");
        }
        // A sender that cannot push stages instead.
        op.phase = Phase::Receiving;
        if let Err(error) = self.conns.note_staging(conn, why, self.env.config()) {
            self.fail(id, error);
            return Ok(None);
        }
        Ok(Some(id))
    }

    pub(super) fn on_data(&mut self, conn: ConnId, head: Data, data: &[u8]) -> Result<(), Violation> {
        if let Some(id) =
            self.staged_reader(conn, head.reader, head.at, data.len(), Why::decode(head.why)?)?
        {
            self.requests[id].outcome.protocol = Protocol::HostStaging;
            self.land(id, head.at as usize, &Span::from(data));
        }
        Ok(())
    }

    pub(super) fn on_chunk(&mut self, conn: ConnId, head: frame::Chunk) -> Result<(), Violation> {
        let (memory, len, chunk) =
            (self.conns[conn].peer_memory(head.export, head.offset), head.len as usize, head.chunk);
        let Some(id) = self.staged_reader(conn, head.reader, head.at, len, Why::decode(head.why)?)? else {
            self.conns.send(conn, ChunkDone { why: Why::Natural as u8, chunk });
            return Ok(());
        };
        let op = &mut self.requests[id];
        let slot =
            self.conns[conn].importer.import(&memory, frame::peer_device(head.device), len, op.span.device);
        match slot.and_then(|slot| if op.span.copies_with(&slot) { Ok(slot) } else { Err(Why::MapFailed) }) {
            Ok(slot) => {
                (op.left, op.has_read) = (op.left - len, true);
                if slot.is_host() {
                    op.outcome.protocol = Protocol::HostStaging;
                }
                // SAFETY: the request keeps its memory valid, the job keeps the mapping, and both hold the range.
                let plan = unsafe {
                    Plan::new(&op.span, op.outcome.len + head.at as usize, &slot, 0, len, op.span.device)
                };
                self.run(
                    plan,
                    Job { mapping: slot.allocation, ..Job::new(id, conn, Step::Landed { chunk }) },
                );
            }
            Err(why) => self.conns.send(
                conn,
                ChunkDone { why: if why.is_fallback() { why } else { Why::MapFailed } as u8, chunk },
            ),
        }
        Ok(())
    }
}
