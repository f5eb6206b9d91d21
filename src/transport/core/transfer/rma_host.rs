//! The fast path of a small put, get or atomic on a mapped host region. It is done within its call, and has no op.
//!
//! Whatever keeps it from that, such as a missing right, is left to the ordinary path to report.

use crate::cuda::AtomicEntry;
use crate::topology::Protocol;
use crate::transport::core::state::{Conn, Rights, Target, apply_atomic};
use crate::transport::protocol::frame::MAX_DATA;

/// The address of `len` bytes of the region, if it is mapped and nothing is in the way.
#[inline(always)]
fn address(conn: &Conn, target: Target, len: usize, needed: Rights) -> Option<u64> {
    let (whole, rights) = conn.attachments.on_host(target.region).filter(|_| conn.is_clear())?;
    let is_allowed = rights.contains(needed) && target.at.checked_add(len as u64)? <= whole.len as u64;
    is_allowed.then(|| whole.ptr + target.at)
}

/// Does a put or get now, or says that it cannot.
///
/// # Safety
/// The `len` bytes at `ours` are host memory that nothing else touches, and for a get may be written.
#[inline(always)]
pub unsafe fn copy_at_once(
    conn: &mut Conn,
    target: Target,
    needed: Rights,
    ours: *mut u8,
    len: usize,
) -> bool {
    let Some(theirs) = address(conn, target, len, needed).filter(|_| (1..=MAX_DATA).contains(&len)) else {
        return false;
    };
    let (src, dst) =
        if needed == Rights::WRITE { (ours, theirs as *mut u8) } else { (theirs as *mut u8, ours) };
    // SAFETY: both hold `len` bytes. The caller vouches for ours, and the region is another process's memory.
    let copy = || unsafe {
        match len {
            // `memcpy` may store a word twice. For a flag, the second store could undo the owner's answer to the first.
            4 => dst.cast::<u32>().write_unaligned(src.cast::<u32>().read_unaligned()),
            8 => dst.cast::<u64>().write_unaligned(src.cast::<u64>().read_unaligned()),
            _ => dst.copy_from_nonoverlapping(src, len),
        }
    };
    let is_done = conn.access_briefly(copy).is_some();
    if is_done && needed == Rights::WRITE {
        conn.counters.count_sent(len, Protocol::ZeroCopy);
    } else if is_done {
        conn.counters.count_received(len, Protocol::ZeroCopy, true);
    }
    is_done
}

/// The same for an atomic, whose earlier value it gives. The owner serves other peers' with the same instructions.
#[inline(always)]
pub fn atomic_at_once(conn: &mut Conn, target: Target, entry: AtomicEntry) -> Option<u64> {
    let is_aligned = |address: &u64| address & u64::from(entry.bytes - 1) == 0;
    let address = address(conn, target, entry.bytes as usize, Rights::READ_WRITE).filter(is_aligned)?;
    // SAFETY: the word is aligned, and lies in the mapping.
    let value = conn.access_briefly(|| unsafe { apply_atomic(AtomicEntry { address, ..entry }) })?;
    conn.counters.atomics += 1;
    Some(value)
}
