//! A one-time check that copies between two GPUs arrive. Behind some IOMMUs the driver allows them, and they are lost.
//!
//! Each kind of memory is checked by itself, as each is mapped in its own way: one driver lost only writes into pools,
//! and between containers only legacy handles fail to open.

use std::sync::{Arc, LazyLock};

use hashbrown::HashMap;
use parking_lot::Mutex;

use super::method;
use crate::Result;
use crate::cuda::driver::code;
use crate::cuda::timeline::OwnedStream;
use crate::cuda::{CudaError, Device, Piece, Via, pool};
use crate::memory::{Allocation, Span};
use crate::process::random;
use crate::topology::GpuUuid;

pub(crate) const SCRATCH_BYTES: usize = 64 << 10;
const CELL: usize = size_of::<[u64; 2]>();

/// Memory of `device`, of the kind that is exported by `method`, that any peer may overwrite in its check.
pub(crate) fn scratch(device: &'static Device, method: u8) -> Result<Span, CudaError> {
    static SCRATCH: LazyLock<Mutex<HashMap<(usize, u8), Span>>> = LazyLock::new(Mutex::default);
    static ALLOCATING: Mutex<()> = Mutex::new(());
    let known = move || SCRATCH.lock().get(&(device.ordinal, method)).cloned().map(Ok);
    let make = move || {
        let _one_at_a_time = ALLOCATING.lock();
        let keep = |span: &Span| drop(SCRATCH.lock().insert((device.ordinal, method), span.clone()));
        known().unwrap_or_else(|| allocate(device, method).inspect(keep))
    };
    let blocked =
        CudaError::Call { call: "allocating beside a copy of pageable memory", code: code::NOT_READY };
    known().or_else(|| device.unless_blocked(make)).unwrap_or(Err(blocked))
}

fn allocate(device: &'static Device, method: u8) -> Result<Span, CudaError> {
    let allocation = match method {
        method::VMM => Allocation::grantable(device, SCRATCH_BYTES)?,
        method::POOL => {
            let stream = Arc::new(OwnedStream::new_or_shared(device)?);
            // SAFETY: the `OwnedStream` keeps its stream alive.
            let memory = unsafe { pool::allocate(stream.get(), SCRATCH_BYTES, true, stream.clone()) }?;
            // SAFETY: it was just allocated with this size.
            unsafe { Allocation::on_gpu(device, SCRATCH_BYTES, memory) }
                .and_then(|done| stream.synchronize().map(|()| done))?
        }
        _ => Allocation::exportable(device, SCRATCH_BYTES)?,
    };
    Ok(Span::within(Arc::new(allocation), 0, SCRATCH_BYTES))
}

/// By our GPU's ordinal, the other GPU, the method, and whether both are of this process: within a process and between
/// two, the same memory is reached in different ways.
type Verdicts = HashMap<(usize, GpuUuid, u8, bool), bool>;

static VERDICTS: LazyLock<Mutex<Verdicts>> = LazyLock::new(Mutex::default);

/// What [`copies_arrive`] has found, if it has run. It never waits for a check.
pub(crate) fn verdict(device: &Device, peer: GpuUuid, method: u8, is_local: bool) -> Option<bool> {
    VERDICTS.lock().get(&(device.ordinal, peer, method, is_local)).copied()
}

/// Whether `device` can write to this kind of memory on the GPU `peer` and read it back. Only the first call that gets
/// an answer copies anything.
///
/// # Safety
/// `far` is that GPU's [`scratch`], or a mapping of it.
pub(crate) unsafe fn copies_arrive(
    device: &'static Device,
    peer: GpuUuid,
    method: u8,
    is_local: bool,
    far: &Span,
) -> Result<bool> {
    static CHECKING: Mutex<()> = Mutex::new(());
    let _one_at_a_time = CHECKING.lock();
    if let Some(verdict) = verdict(device, peer, method, is_local) {
        return Ok(verdict);
    }
    let near = scratch(device, method::LEGACY)?;
    // Another process may pick the same cell at the same moment, so one failure proves nothing.
    // SAFETY: each span holds a scratch allocation.
    let verdict = unsafe { round_trip(device, &near, far)? || round_trip(device, &near, far)? };
    VERDICTS.lock().insert((device.ordinal, peer, method, is_local), verdict);
    Ok(verdict)
}

/// Copies random bytes from the host to `near`, to `far` and back again, and says whether they came back.
///
/// # Safety
/// Each span is [`SCRATCH_BYTES`] of valid GPU memory that may be overwritten.
unsafe fn round_trip(device: &Device, near: &Span, far: &Span) -> Result<bool, CudaError> {
    let cell = |span: &Span| span.ptr + random() % (SCRATCH_BYTES / CELL) as u64 * CELL as u64;
    let (sent, mut returned) = ([random(), random()], [0u64; 2]);
    let stops = [sent.as_ptr() as u64, cell(near), cell(far), cell(near), returned.as_mut_ptr() as u64];
    let hops = stops.windows(2).map(|hop| Piece { src: hop[0], dst: hop[1], len: CELL as u64 });
    let ways = [Via::Pageable, Span::via(near, far, device), Span::via(far, near, device), Via::Pageable];
    // SAFETY: every stop is a cell of a scratch allocation, or one of the two arrays.
    unsafe { device.copy_now(hops.zip(ways)) }?;
    Ok(returned == sent)
}
