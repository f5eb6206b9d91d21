//! A server's range of addresses. It is reserved on the client and on that server, and on no other, so a pointer needs no
//! translation and says by itself where it points.

use std::ops::Range;

use gpulane_abi::error::{Error, Result};
use parking_lot::Mutex;
use range_alloc::RangeAllocator;
use rustix::mm::{self, MapFlags, ProtFlags};

use crate::arguments::Via;
use crate::link::Link;
use crate::{calls, report};

/// Above AddressSanitizer's shadow memory, and below where Linux puts programs and their mappings.
pub const MAY_HOLD: Range<u64> = 0x1100_0000_0000..0x5000_0000_0000;
/// Windows start at multiples of this.
const STEP: u64 = 256 << 30;

pub struct Window {
    range: Range<u64>,
    free: Mutex<RangeAllocator<u64>>,
}

/// Keeps the process from putting anything at these addresses, unless it already has.
pub fn occupy(start: u64, len: u64) -> bool {
    let flags = MapFlags::PRIVATE | MapFlags::NORESERVE | MapFlags::FIXED_NOREPLACE;
    // SAFETY: it replaces nothing.
    unsafe { mm::mmap_anonymous(start as _, len as usize, ProtFlags::empty(), flags) }
        .is_ok_and(|at| at as u64 == start)
}

impl Window {
    /// Twice the `memory` of the server's GPUs, for the holes that frees leave. `next` is where to look first.
    pub fn reserve(link: &'static Link, memory: u64, next: &mut Option<u64>) -> Result<Self> {
        let (len, start) =
            ((memory.min(MAY_HOLD.end) * 2).next_multiple_of(STEP), next.get_or_insert(MAY_HOLD.start));
        while *start + len <= MAY_HOLD.end {
            let range = *start..*start + len;
            *start = range.end;
            if occupy(range.start, len) {
                match calls::reserve(Via(link), range.start, len) {
                    Ok(_) => return Ok(Self { free: RangeAllocator::new(range.clone()).into(), range }),
                    Err(error) => link.check().map_err(|_| error)?,
                }
            }
        }
        report::say(format_args!(
            "cannot reserve the same {} GiB of addresses here and on {}; is there a `ulimit -v`?",
            len >> 30,
            link.name
        ));
        Err(Error::OUT_OF_MEMORY)
    }

    pub fn contains(&self, address: u64) -> bool {
        self.range.contains(&address)
    }

    pub fn take(&self, len: u64) -> Result<Range<u64>> {
        self.free.lock().allocate_range(len).map_err(|_| Error::OUT_OF_MEMORY)
    }

    pub fn give_back(&self, range: Range<u64>) {
        self.free.lock().free_range(range);
    }
}
