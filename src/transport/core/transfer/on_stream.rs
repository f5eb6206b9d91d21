//! Within a process, a stream group's receive can queue its copy on the group's own stream, which then need not wait.

use std::sync::Arc;

use super::context::Transfer;
use crate::cuda::pointer::Class;
use crate::cuda::{CompletionFlag, CudaError, Piece, StreamCopy, Via};
use crate::memory::Span;
use crate::topology::Protocol;
use crate::transport::core::state::{Body, Job, Offered, OpId, PeerMemory, Step, Transition};

/// Queues the copy for a receive that is being committed and has its message, or says that it cannot.
pub fn queue_copy(t: &mut Transfer<'_>, id: OpId) -> bool {
    let op = &mut t.requests[id];
    let (message, Some(latch_hold)) = (&t.inbox[op.message], op.latch_hold().cloned()) else {
        return false;
    };
    let Body::Offered(Offered {
        memory: memory @ PeerMemory::Local(lent),
        device: Some(theirs),
        follows: false,
        ..
    }) = &message.body
    else {
        return false;
    };
    let (stream, conn, source) = (latch_hold.latch.stream, &mut t.conns[op.conn], &lent.span);
    let same_group = lent.latch_hold.as_ref().filter(|sender| Arc::ptr_eq(&sender.latch, &latch_hold.latch));
    let earlier = source.event.as_ref().filter(|_| same_group.is_none());
    // Another group's stream wait on this stream is ahead of the copy, and waits for it.
    let blocked =
        same_group.is_none() && lent.latch_hold.as_ref().is_some_and(|sender| sender.latch.stream == stream);
    let simple = op.span.layout.is_none()
        && source.layout.is_none()
        && op.span.device == Some(stream.device)
        && stream.is_primary();
    if blocked
        || !simple
        || earlier.is_some_and(|event| event.is_deferred())
        || !conn
            .importer
            .reach(stream.device, *theirs)
            .is_ok_and(|reach| !reach.prefers_host(op.segment, true))
        || !matches!(
            conn.importer.import(
                memory,
                Some(*theirs),
                message.len,
                op.span.device,
                t.blocking.tester(op.conn)
            ),
            Ok(Some(_))
        )
    {
        return false;
    }
    let via = Span::via(source, &op.span, stream.device);
    // Without peer access, the driver would take `cuMemAlloc` memory through the host.
    if source.class == Class::Legacy && !source.is_mapped_on(stream.device) {
        return false;
    }
    // The group's own buffers are still borrowed, so the driver knows them.
    let needs_kernel = same_group.is_none() && source.is_async_freeable();
    let suits_kernel = !t.env.config().copy_engines_only && CompletionFlag::suits(op.segment);
    let by_kernel = via == Via::Device && (needs_kernel || suits_kernel);
    let completion = by_kernel.then(|| CompletionFlag::take(stream.device)).flatten();
    if needs_kernel && completion.is_none() {
        return false;
    }
    let Some(access) = conn.begin_access() else { return false };
    // The sender's stream then goes on without the host.
    let release = lent.latch_hold.as_ref().and_then(|sender| sender.release_write());
    let queue = || -> Result<_, CudaError> {
        if let Some(earlier) = earlier {
            // The group's other transfers must not come to wait for the sender's stream.
            // SAFETY: the group is being committed, so its stream is alive.
            op.span.event.as_ref().map_or(Ok(()), |own| unsafe { own.place() })?;
            earlier.precede(stream)?;
        }
        let piece = Piece { src: source.ptr, dst: op.span.ptr, len: op.segment as u64 };
        // SAFETY: the `access` keeps the send buffer, and the stream's own order keeps the receive buffer.
        unsafe { StreamCopy::queue(stream, piece, via, completion, release) }
    };
    let queued = queue();
    op.advance(Transition::Receive);
    (op.left, op.outcome.protocol) = (0, Protocol::ZeroCopy);
    let job = Job { access: Some(access), ..t.requests.begin_copy(id, Step::Landed { chunk: 0 }) };
    match queued {
        Ok(copy) => {
            same_group.into_iter().chain([&latch_hold]).for_each(|latch_hold| latch_hold.release());
            t.copies.add_on_stream(copy, job);
        }
        Err(error) => t.deferred.copy_done(job, Err(error.into())),
    }
    true
}
