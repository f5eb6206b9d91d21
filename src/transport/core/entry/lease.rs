//! The calls by which a shared worker gives leases, and a thread's own worker uses them.

use std::sync::Arc;

use crate::memory::Span;
use crate::transport::core::copy_done;
use crate::transport::core::state::{ConnId, Held, Job, Lease, LeasedRegion, OpBuffer, OpId, State};
use crate::transport::core::transfer::Others;
use crate::transport::core::transfer::leasing::{self, Direct};

/// At the shared worker.
impl State {
    /// See [`leasing::region`].
    pub fn region_to_lease(&mut self, direct: Direct, local: &Span) -> Option<LeasedRegion> {
        leasing::region(&mut self.transfer(), direct, local)
    }

    /// See [`leasing::begin`].
    pub fn begin_lease(&mut self, conn: ConnId) -> Option<(Arc<Lease>, Job)> {
        leasing::begin(&mut self.transfer(), conn)
    }

    pub fn end_lease(&mut self, lease: &Arc<Lease>, job: Job) {
        let conn = &mut self.conns[job.conn];
        conn.leases.retain(|other| !Arc::ptr_eq(other, lease));
        conn.counters = conn.counters.plus(&lease.counters());
        copy_done::handle(self, job, Ok(0));
    }
}

/// At a thread's own worker.
impl State {
    #[inline]
    pub fn held_lease(&mut self, conn: ConnId) -> Option<&mut Held> {
        self.leased.get(conn)
    }

    /// Starts an access under the lease that is held for its connection, or else under `new`, which it then takes. It
    /// gives the buffer back if that lease does not allow it.
    #[inline]
    pub fn post_leased(
        &mut self,
        direct: Direct,
        local: OpBuffer,
        new: &mut Option<Box<Held>>,
    ) -> Result<OpId, OpBuffer> {
        let (mut t, Others { leased, .. }) = self.split();
        let is_new = new.is_some() && leased.get(direct.conn).is_none();
        let held = if is_new { new.as_deref_mut() } else { leased.get(direct.conn) };
        let Some(held) = held else { return Err(local) };
        let Some(region) = leasing::find(held, direct, local.span()) else { return Err(local) };
        // SAFETY: `find` has given the region, and the copy is counted below.
        let id = unsafe { leasing::start(&mut t, direct, region, local) };
        held.running += 1;
        new.take_if(|_| is_new).into_iter().for_each(|held| leased.insert(direct.conn, held));
        Ok(id)
    }
}
