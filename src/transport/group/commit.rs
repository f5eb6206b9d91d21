//! Posting a group's transfers, and making its stream wait for them.

use std::sync::Arc;

use super::committed::{Committed, Kept};
use super::{Action, Item, StreamGroup};
use crate::cuda::{Device, PooledEvent, Stream, StreamWait};
use crate::transport::config::deadline_after;
use crate::transport::core::{ConnId, Op, OpBuffer, OpId, Role};
use crate::transport::endpoint::Endpoint;
use crate::transport::group_latch::GroupLatch;
use crate::transport::path::Carrier;
use crate::transport::protocol::frame::Channel;
use crate::transport::protocol::{TagFilter, WorkerId};
use crate::{Error, Result, process};

/// A transfer whose memory and keys are in order.
struct Checked<'a> {
    endpoint: &'a Endpoint,
    op: Op,
    kind: Kind,
    device: Option<&'static Device>,
    kept: Kept,
}

#[derive(Clone, Copy)]
enum Kind {
    Send,
    Recv(TagFilter),
    Access,
}

/// A transfer that has been posted.
struct Posted {
    to: (WorkerId, ConnId),
    op: OpId,
    is_access: bool,
}

impl<'a> StreamGroup<'a> {
    /// Queues the group on its stream. If this fails, the stream is not held and no transfer goes on.
    ///
    /// A group cannot be captured in a CUDA graph. On a capturing stream this fails, and leaves the capture whole.
    pub fn commit(self) -> Result<Committed> {
        process::refuse_fork()?;
        // SAFETY: the latch and the event outlive this call, but queue work on the stream only while it is committing.
        let stream = unsafe { Stream::of(self.stream) }?;
        let endpoints: Vec<&'a Endpoint> = self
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
            self.items.into_iter().map(|item| check(stream, item)).collect::<Result<_>>()?;
        StreamWait::make_room(stream)?;
        // A receive in this process finds the group's own sends.
        transfers.sort_by_key(|transfer| matches!(transfer.kind, Kind::Recv(_)));
        // If each receive finds one of the sends, the stream orders the copies by itself. Only a notice then needs an event.
        let may_pair_up = notices.is_empty()
            && endpoints.iter().all(|endpoint| endpoint.path().carrier == Carrier::Process)
            && matches!(
                transfers[..],
                [Checked { kind: Kind::Send, .. }, .., Checked { kind: Kind::Recv(_), .. }]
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
            // Following the transfers is not enough, as an empty one does not follow the stream.
            let op = op.after(event.clone());
            let earlier = posted.iter().map(|transfer| transfer.op);
            let op = worker.shared().lock().post_notice(to.conn(), op, earlier, latch.deadline);
            committed.add(worker, op, Kept::default(), false);
        }
        Ok(committed.in_order())
    }
}

/// Finds what is wrong with a transfer before any is posted. It makes the stream follow the work that is queued on the
/// buffer, so that the transfer need only follow the stream.
fn check(stream: Stream, Item { endpoint, action, memory, kept }: Item<'_>) -> Result<Checked<'_>> {
    let memory = memory?;
    memory.lender.as_ref().map_or(Ok(()), |lender| lender.lend_to(endpoint.worker().shared()))?;
    memory.span.device.map_or(Ok(()), |device| device.prepare())?;
    memory.span.event.as_ref().map_or(Ok(()), |event| event.precede(stream))?;
    // SAFETY: the request keeps a buffer that the group was given, and a lender is asked again when the op is posted. A
    // buffer that the group borrows stays borrowed until the stream waits for the latch, and the stream goes on only when
    // the op is done, or can no longer touch it. If that wait cannot be queued, the caller waits for the op.
    let (device, memory) = (memory.span.device, unsafe { OpBuffer::new(memory) });
    let (op, kind) = match action {
        Action::Send(tag) => (Op::new(Role::Send { channel: Channel::Tag, tag }, memory), Kind::Send),
        Action::Recv(filter) => (Op::new(Role::Recv, memory), Kind::Recv(filter)),
        Action::Access(key, at, rights) => (endpoint.access(memory, &key, at, rights)?, Kind::Access),
        Action::Batch(batch, rights) => (batch.op(endpoint, memory, rights)?, Kind::Access),
    };
    Ok(Checked { endpoint, op, kind, device, kept })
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
    for Checked { endpoint, op, kind, device, kept } in transfers {
        let (worker, to) = (endpoint.worker(), (endpoint.worker().id(), endpoint.conn()));
        let mut state = worker.shared().lock_to_poll();
        let tests = device.map(|device| state.first_test_copies(endpoint.conn(), device));
        if let Some(tests) = tests.filter(|tests| !tests.is_empty()) {
            // Enabling peer access may wait for every stream, so it comes before this one is made to wait.
            // If a test fails here, the transfer makes it again and reports the failure.
            drop(state);
            tests.into_iter().for_each(|test| drop(test.run()));
            state = worker.shared().lock_to_poll();
        }
        epochs.extend(state.epoch(endpoint.conn()));
        op.lender().map_or(Ok(()), |lender| lender.lend_to(worker.shared()))?;
        let (conn, op) = (endpoint.conn(), op.after(event.clone()).with_latch_hold(latch.hold()));
        let accesses = posted.iter().filter(|other| other.is_access && other.to == to).map(|other| other.op);
        let op = state.committing(|state| match kind {
            Kind::Recv(filter) => Ok(state.post_recv(op, filter, Some(conn))),
            Kind::Send => state.post_after(conn, op, accesses),
            Kind::Access => state.post(conn, op),
        })?;
        committed.add(worker, op, kept, matches!(kind, Kind::Recv(_)));
        posted.push(Posted { to, op, is_access: matches!(kind, Kind::Access) });
    }
    if let Some(event) = event.as_ref().filter(|_| latch.is_held()) {
        // SAFETY: the group still borrows the stream.
        unsafe { event.place() }?;
    }
    // If the watchdog has to release the stream, peers must no longer trust what they read of its buffers.
    Ok((posted, latch.queue_wait(move || epochs.iter().for_each(|epoch| _ = epoch.close()))?))
}
