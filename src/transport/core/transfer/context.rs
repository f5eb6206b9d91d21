//! The parts of the state that a transfer may touch.

use crate::transport::core::complete::Completion;
use crate::transport::core::state::{
    Blocking, ByteStreams, Connections, Copies, Deferred, Env, Inbox, Leased, Op, OpId, Progress, Regions,
    Requests, State, StreamOrder, Ucx, Waiters,
};

pub struct Transfer<'a> {
    pub env: &'a Env,
    pub requests: &'a mut Requests,
    pub conns: &'a mut Connections,
    pub inbox: &'a mut Inbox,
    pub waiters: &'a mut Waiters,
    pub deferred: &'a mut Deferred,
    pub copies: &'a mut Copies,
    pub blocking: &'a mut Blocking,
    pub ucx: &'a mut Ucx,
    pub order: &'a mut StreamOrder,
}

/// The parts that only some transfers need.
pub struct Others<'a> {
    pub regions: &'a mut Regions,
    pub streams: &'a mut ByteStreams,
    pub progress: &'a mut Progress,
    pub leased: &'a mut Leased,
}

impl State {
    #[inline(always)]
    pub(in crate::transport::core) fn transfer(&mut self) -> Transfer<'_> {
        self.split().0
    }

    #[inline(always)]
    pub(in crate::transport::core) fn split(&mut self) -> (Transfer<'_>, Others<'_>) {
        let Self {
            env,
            requests,
            conns,
            inbox,
            waiters,
            deferred,
            copies,
            blocking,
            ucx,
            order,
            regions,
            streams,
            progress,
            leased,
            ..
        } = self;
        (
            Transfer { env, requests, conns, inbox, waiters, deferred, copies, blocking, ucx, order },
            Others { regions, streams, progress, leased },
        )
    }
}

impl Transfer<'_> {
    #[inline(always)]
    pub fn completion(&mut self) -> Completion<'_> {
        let Self { requests, conns, inbox, waiters, deferred, .. } = self;
        Completion { requests, conns, inbox, waiters, deferred }
    }

    /// Whether an op's data would go in its first frame, but another thread is copying to or from a host region. The
    /// op's connection is then serviced again in the next round.
    #[inline]
    pub fn must_wait_to_inline(&mut self, id: OpId) -> bool {
        let op = &self.requests[id];
        let must_wait = self.blocking.regions_are_busy()
            && op.is_in_host_region()
            && op.fits_frame(self.env.config().eager_limit);
        if must_wait {
            self.conns[op.conn].link.set_needs_polling(true);
        }
        must_wait
    }

    /// Adds an op, and watches its deadline if it is of a stream group.
    #[inline]
    pub fn add(&mut self, op: Op) -> OpId {
        let deadline = op.latch_hold().map(|latch_hold| latch_hold.latch.deadline);
        let id = self.requests.insert(op);
        if let Some(deadline) = deadline {
            self.order.add_grouped(id, deadline);
        }
        id
    }
}
