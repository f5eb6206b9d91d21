//! Posting a group's transfers, and making its stream wait for them.

use std::sync::Arc;

use super::committed::{Committed, Kept};
use super::{Action, Item, StreamGroup};
use crate::cuda::{PooledEvent, Stream, StreamWait};
use crate::memory::Description;
use crate::transport::config::deadline_after;
use crate::transport::core::{ConnId, Op, OpBuffer, OpId, Role, State};
use crate::transport::endpoint::Endpoint;
use crate::transport::group_latch::GroupLatch;
use crate::transport::path::Carrier;
use crate::transport::protocol::WorkerId;
use crate::transport::protocol::frame::Channel;
use crate::{Error, Result, process};

/// Groups that one stream may wait for. More would fill the driver's queue, and block the calls that release them.
const MAX_WAITS: usize = 64;

/// A transfer whose memory is known.
struct Checked<'a> {
    endpoint: &'a Endpoint,
    action: Action<'a>,
    memory: Description,
    kept: Kept,
}

/// A transfer that has been posted.
struct Posted {
    to: (WorkerId, ConnId),
    op: OpId,
    is_access: bool,
}

impl StreamGroup<'_> {
    /// Queues the group on its stream. If this fails, the stream is not held and no transfer goes on.
    ///
    /// A group cannot be captured in a CUDA graph. On a capturing stream this fails, and leaves the capture whole.
    pub fn commit(self) -> Result<Committed> {
        process::refuse_fork()?;
        // SAFETY: the latch and the event outlive this call, but queue work on the stream only while it is committing.
        let stream = unsafe { Stream::of(self.stream) }?;
        let endpoints: Vec<&Endpoint> = self
            .items
            .iter()
            .map(|item| item.endpoint)
            .chain(self.notices.iter().map(|notice| notice.0))
            .collect();
        let Some(worker) = endpoints.first().map(|first| first.worker()) else {
            return Ok(Committed::default());
        };
        if !self.notices.is_empty() && endpoints.iter().any(|other| other.worker().id() != worker.id()) {
            return Err(Error::invalid("a group that notifies must use the endpoints of one worker"));
        }
        let notice = |(to, tag, bytes): &(_, u64, Vec<u8>)| {
            Ok((*to, Op::bare(Role::Notify).with_notification(*tag, bytes)?))
        };
        let notices: Vec<(&Endpoint, Op)> = self.notices.iter().map(notice).collect::<Result<_>>()?;
        let timeout = self.timeout.unwrap_or(worker.shared().info.config.stream_timeout);
        let _current = stream.enter_outside_capture()?;
        // Loading a kernel waits for every stream, the held one included.
        stream.device.prepare()?;
        let mut transfers: Vec<_> =
            self.items.into_iter().enumerate().map(|item| check(stream, item)).collect::<Result<_>>()?;
        while StreamWait::count(stream)? >= MAX_WAITS {
            std::thread::yield_now();
        }
        // A receive in this process finds the group's own sends.
        transfers.sort_by_key(|transfer| matches!(transfer.action, Action::Recv(_)));
        // If each receive finds one of the sends, the stream orders the copies by itself and needs no event.
        let may_pair_up = endpoints.iter().all(|endpoint| endpoint.path().carrier == Carrier::Process)
            && matches!(
                transfers[..],
                [Checked { action: Action::Send(_), .. }, .., Checked { action: Action::Recv(_), .. }]
            );
        let event =
            if may_pair_up { Some(PooledEvent::deferred(stream)?) } else { PooledEvent::if_busy(stream)? };
        let latch = GroupLatch::new(stream, deadline_after(timeout));
        let mut committed = Committed::default();
        let (posted, is_waiting) = post_all(transfers, &latch, &event, &mut committed).inspect_err(|_| {
            endpoints.iter().for_each(|endpoint| endpoint.worker().shared().recall(&latch));
        })?;
        if is_waiting {
            endpoints.iter().for_each(|endpoint| endpoint.worker().shared().lock().note_waiting_stream())
        }
        for (to, op) in notices {
            // Transfers follow the stream's work themselves.
            let op = op.after(event.clone().filter(|_| posted.is_empty()));
            let earlier = posted.iter().map(|transfer| transfer.op);
            let op = worker.shared().lock().post_notice(to.conn(), op, earlier, latch.deadline);
            committed.add(worker, op, Kept::default(), false);
        }
        Ok(committed.in_order())
    }
}

/// Makes the stream follow the work that is queued on a buffer, so that the transfer need only follow the stream.
fn check(stream: Stream, (place, item): (usize, Item<'_>)) -> Result<Checked<'_>> {
    let Item { endpoint, action, memory, buffer } = item;
    let memory = memory?;
    memory.span.device.map_or(Ok(()), |device| device.prepare())?;
    memory.span.event.as_ref().map_or(Ok(()), |event| event.precede(stream))?;
    Ok(Checked { endpoint, action, memory, kept: Kept::new(place, buffer) })
}

/// Posts the transfers, which follow `event`, and says whether the stream had to be made to wait for them. If it fails,
/// they must be recalled.
fn post_all(
    transfers: Vec<Checked<'_>>,
    latch: &Arc<GroupLatch>,
    event: &Option<Arc<PooledEvent>>,
    committed: &mut Committed,
) -> Result<(Vec<Posted>, bool)> {
    let (mut posted, mut epochs) = (Vec::<Posted>::with_capacity(transfers.len()), Vec::new());
    for Checked { endpoint, action, mut memory, kept } in transfers {
        let (is_recv, is_send) = (matches!(action, Action::Recv(_)), matches!(action, Action::Send(_)));
        let (worker, to) = (endpoint.worker(), (endpoint.worker().id(), endpoint.conn()));
        memory.span.event = event.clone();
        let mut state = worker.shared().lock_to_poll();
        let tests = memory.span.device.map(|device| state.first_test_copies(endpoint.conn(), device));
        if let Some(tests) = tests.filter(|tests| !tests.is_empty()) {
            // Enabling peer access may wait for every stream, so it comes before this one is made to wait.
            // If a test fails here, the transfer makes it again and reports the failure.
            drop(state);
            tests.into_iter().for_each(|test| drop(test.run()));
            state = worker.shared().lock_to_poll();
        }
        epochs.extend(state.epoch(endpoint.conn()));
        memory.lender.as_ref().map_or(Ok(()), |lender| lender.lend_to(worker.shared()))?;
        // SAFETY: the request keeps a buffer that the group was given. One that it borrows stays borrowed until the stream
        // waits for the latch, and the stream goes on only when the op is done, or can no longer touch it. If that wait
        // cannot be queued, the caller waits for the op.
        let memory = unsafe { OpBuffer::new(memory) };
        let accesses = posted.iter().filter(|other| other.is_access && other.to == to).map(|other| other.op);
        let op = state.committing(|state| post(state, endpoint, action, memory, latch, accesses))?;
        committed.add(worker, op, kept, is_recv);
        posted.push(Posted { to, op, is_access: !is_recv && !is_send });
    }
    if let Some(event) = event.as_ref().filter(|_| latch.is_held()) {
        // SAFETY: the group still borrows the stream.
        unsafe { event.place() }?;
    }
    // If the watchdog has to release the stream, peers must no longer trust what they read of its buffers.
    Ok((posted, latch.queue_wait(move || epochs.iter().for_each(|epoch| _ = epoch.close()))?))
}

fn post(
    state: &mut State,
    endpoint: &Endpoint,
    action: Action<'_>,
    memory: OpBuffer,
    latch: &Arc<GroupLatch>,
    accesses: impl Iterator<Item = OpId>,
) -> Result<OpId> {
    let (conn, held) = (endpoint.conn(), |op: Op| op.with_latch_hold(latch.hold()));
    match action {
        Action::Send(tag) => {
            state.post_after(conn, held(Op::new(Role::Send { channel: Channel::Tag, tag }, memory)), accesses)
        }
        Action::Recv(filter) => Ok(state.post_recv(held(Op::new(Role::Recv, memory)), filter, Some(conn))),
        Action::Access(key, at, rights) => state.post(conn, held(endpoint.access(memory, &key, at, rights)?)),
        Action::Batch(batch, rights) => state.post(conn, held(batch.op(endpoint, memory, rights)?)),
    }
}
