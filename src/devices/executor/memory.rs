//! A client's GPU memory, and the quota that it counts against.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::Mutex;

use crate::cuda::CudaError;
use crate::cuda::timeline::{Event, OwnedStream};
use crate::memory::{Allocation, Description, Span};
use crate::{Error, MemoryKind, RecvBuffer, Result, SendBuffer};

/// The least that the driver sets aside for an allocation.
const GRANULE: usize = 512;

/// Bytes that count against a quota until this is dropped.
pub struct Charge {
    pub bytes: usize,
    held: Arc<AtomicUsize>,
}

impl Charge {
    pub fn for_size(size: usize) -> usize {
        size.max(1).checked_next_multiple_of(GRANULE).unwrap_or(usize::MAX)
    }

    pub fn new(held: &Arc<AtomicUsize>, bytes: usize) -> Self {
        held.fetch_add(bytes, Ordering::Relaxed);
        Self { bytes, held: held.clone() }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.held.fetch_sub(self.bytes, Ordering::Relaxed);
    }
}

/// It is freed after the work that uses it, on whichever stream that is.
pub struct Memory {
    /// Only `drop` takes it.
    allocation: Option<Arc<Allocation>>,
    zeroed: Event,
    pool: Option<PoolOrder>,
    pub charge: Charge,
}

/// A stream-ordered free follows only its own stream, which must therefore follow the others.
struct PoolOrder {
    own: Arc<OwnedStream>,
    others: Mutex<Vec<Arc<OwnedStream>>>,
}

impl Memory {
    /// Zeros that are written on `stream`. Pool memory is also allocated and freed in its order.
    pub fn new(stream: &Arc<OwnedStream>, kind: MemoryKind, size: usize, charge: Charge) -> Result<Self> {
        // SAFETY: the `OwnedStream` keeps its stream alive.
        let allocation = Some(Arc::new(unsafe { Allocation::zeroed(stream.get(), kind, size, stream) }?));
        let order = || PoolOrder { own: stream.clone(), others: Mutex::default() };
        Ok(Self {
            zeroed: stream.record()?,
            allocation,
            pool: (kind == MemoryKind::CudaAsync).then(order),
            charge,
        })
    }

    fn allocation(&self) -> &Arc<Allocation> {
        self.allocation.as_ref().expect("only drop takes it")
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        if let Some(PoolOrder { own, others }) = &mut self.pool {
            for other in others.get_mut() {
                // It fails only after a fault, when nothing runs any more.
                let _ = other.record().and_then(|event| own.follow(&event));
            }
        }
        self.allocation.take().into_iter().for_each(Allocation::retire);
    }
}

pub fn check_bounds(offset: usize, len: usize, size: usize) -> Result<()> {
    match offset.checked_add(len) {
        Some(end) if end <= size => Ok(()),
        _ => Err(Error::invalid(format!("{len} bytes at {offset} lie outside a buffer of {size} bytes"))),
    }
}

/// A range that is known to lie within its memory.
#[derive(Clone)]
pub struct Slice {
    memory: Arc<Memory>,
    offset: usize,
    pub len: usize,
}

impl Slice {
    pub fn new(memory: &Arc<Memory>, offset: usize, len: usize) -> Result<Self> {
        check_bounds(offset, len, memory.allocation().size)?;
        Ok(Self { memory: memory.clone(), offset, len })
    }

    pub fn ptr(&self) -> u64 {
        self.memory.allocation().ptr + self.offset as u64
    }

    /// Call this before each use of the memory on `stream`.
    pub fn ready_for(&self, stream: &Arc<OwnedStream>) -> Result<(), CudaError> {
        if let Some(pool) = self.memory.pool.as_ref().filter(|pool| !Arc::ptr_eq(&pool.own, stream)) {
            let mut others = pool.others.lock();
            if !others.iter().any(|other| Arc::ptr_eq(other, stream)) {
                others.retain(|other| other.is_idle() == Ok(false));
                others.push(stream.clone());
            }
        }
        if self.memory.zeroed.has_passed()? { Ok(()) } else { stream.follow(&self.memory.zeroed) }
    }
}

impl SendBuffer for Slice {
    fn source(&self) -> Result<Description> {
        Ok(Description::owned(Span::within(self.memory.allocation().clone(), self.offset as u64, self.len)))
    }
}

impl RecvBuffer for Slice {
    fn sink(&mut self) -> Result<Description> {
        self.source()
    }
}
