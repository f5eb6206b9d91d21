//! The fast path of a small put, get or atomic on a mapped host region. It is done within its call, and has no op.

use super::context::Transfer;
use super::rma_direct::Access;
use crate::cuda::AtomicEntry;
use crate::memory::Span;
use crate::topology::Protocol;
use crate::transport::core::state::{ConnId, OpBuffer, Plan, Rights, Role, Target};
use crate::transport::path::Carrier;
use crate::transport::protocol::frame::MAX_DATA;

/// Gives `work` the address of `len` bytes of the region, if it is mapped and nothing is in the way.
///
/// Whatever keeps it from that, such as a missing right, is left to the ordinary path to report.
#[inline(always)]
fn with_mapping<T>(
    t: &mut Transfer<'_>,
    conn: ConnId,
    (target, len): (Target, usize),
    needed: Rights,
    work: impl FnOnce(u64) -> Option<T>,
) -> Option<T> {
    if t.conns[conn].path.carrier != Carrier::Socket || !t.conns[conn].is_clear() {
        return None;
    }
    let mut access =
        Access { conns: t.conns, blocking: t.blocking, conn, local: &Span::EMPTY, ours: None, needed };
    let remote = access.range(target, len).ok()?;
    let access = t.conns[conn].begin_access()?;
    let result = work(remote.ptr);
    t.conns[conn].end_access(access);
    result
}

/// Does a put or get on a host region now, or says that it cannot.
#[inline(always)]
pub fn copy_at_once(t: &mut Transfer<'_>, conn: ConnId, role: Role, local: &OpBuffer) -> bool {
    let (target, needed) = match role {
        Role::Put(target) => (target, Rights::WRITE),
        Role::Get(target) => (target, Rights::READ),
        _ => return false,
    };
    let Span { ptr: ours, len, .. } = *local.span();
    if local.bytes().is_none() || !(1..=MAX_DATA).contains(&len) {
        return false;
    }
    let copy = |theirs| {
        let (src, dst) = if needed == Rights::WRITE { (ours, theirs) } else { (theirs, ours) };
        // SAFETY: both hold `len` bytes. Our buffer is the request's alone, and the region is another process's memory.
        unsafe {
            match len {
                // `memcpy` may store a word twice. For a flag, the second store could undo the owner's answer to the first.
                4 => (dst as *mut u32).write_unaligned((src as *const u32).read_unaligned()),
                8 => (dst as *mut u64).write_unaligned((src as *const u64).read_unaligned()),
                _ => (dst as *mut u8).copy_from_nonoverlapping(src as *const u8, len),
            }
        }
        Some(())
    };
    let is_done = with_mapping(t, conn, (target, len), needed, copy).is_some();
    match &mut t.conns[conn].counters {
        counters if is_done && needed == Rights::WRITE => counters.count_sent(len, Protocol::ZeroCopy),
        counters if is_done => counters.count_received(len, Protocol::ZeroCopy, true),
        _ => {}
    }
    is_done
}

/// The same for an atomic, whose earlier value it gives. The owner serves other peers' with the same instructions.
#[inline]
pub fn atomic_at_once(t: &mut Transfer<'_>, conn: ConnId, target: Target, entry: AtomicEntry) -> Option<u64> {
    let config = t.env.config();
    let apply = |address: u64| {
        // SAFETY: the word is aligned, and lies in the mapping.
        let plan = || unsafe { Plan::atomic(None, AtomicEntry { address, ..entry }) };
        address.is_multiple_of(entry.bytes.into()).then(|| plan().run(config).ok())?
    };
    let value = with_mapping(t, conn, (target, entry.bytes as usize), Rights::READ_WRITE, apply)?;
    t.conns[conn].counters.atomics += 1;
    Some(value)
}
