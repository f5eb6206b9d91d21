//! Parts of a region, as the buffers of this process's own requests.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::{Bound, RangeBounds};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::core::Rights;
use super::key::RemoteKey;
use crate::cuda::pointer::Class;
use crate::memory::{Allocation, Description, Items, Lender, RecvBuffer, SendBuffer, Span};
use crate::{Error, Result};

/// A region, as its slices know it. It keeps no memory: a request may use that only if the lender agrees.
struct Registered {
    key: RemoteKey,
    lender: Arc<Lender>,
    span: Span,
    allocation: Weak<Allocation>,
    owned: bool,
}

/// Bytes of a [`Region`](crate::Region), to send from, receive into, put from or get into.
///
/// It is a handle that borrows nothing. Any number of requests and threads may use slices of a region at once, while
/// kernels work on other parts. Where writes overlap, or a write and a read, the bytes are undefined. After the region is
/// dropped or deregistered, requests refuse its slices.
///
/// **A request on a slice waits for no kernel.** To follow a stream, wrap the slice in [`After`](crate::After) or add it
/// to a [`StreamGroup`](crate::StreamGroup). A request that is dropped, or that fails without giving its slice back, may
/// still touch those bytes: a receive keeps its message there for the next one. To reuse them, cancel it and wait.
///
/// Any worker may use a GPU region's slices. Those of a host region are for the worker that registered it.
///
/// ```
/// # let context = gpulane::Context::host()?;
/// # let (worker, other) = (context.worker()?, context.worker()?);
/// # let peer = other.connect(&worker.address()?)?;
/// let inbox = worker.register(vec![0u8; 4], gpulane::Rights::NONE)?;
/// let (left, right) = (worker.recv(1, inbox.slice(..2)?), worker.recv(2, inbox.slice(2..)?));
/// peer.send(2, b"ne".to_vec()).wait()?;
/// peer.send(1, b"la".to_vec()).wait()?;
/// (left.wait()?, right.wait()?);
/// assert_eq!(inbox.deregister().wait()?, b"lane");
/// # Ok::<(), gpulane::Error>(())
/// ```
#[derive(Clone)]
pub struct RegionSlice {
    region: Arc<Registered>,
    offset: usize,
    len: usize,
}

impl RegionSlice {
    /// All of the region that has this contiguous `span`.
    pub(super) fn whole(key: RemoteKey, lender: Arc<Lender>, mut span: Span, owned: bool) -> Self {
        let allocation = span.allocation.take().as_deref().map_or_else(Weak::new, Arc::downgrade);
        Self {
            offset: 0,
            len: span.len,
            region: Arc::new(Registered { key, lender, span, allocation, owned }),
        }
    }

    /// These of its bytes.
    pub fn slice(&self, bytes: impl RangeBounds<usize>) -> Result<Self> {
        let start = match bytes.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&before) => before.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match bytes.end_bound() {
            Bound::Included(&last) => last.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => self.len,
        };
        if start > end || end > self.len {
            return Err(Error::invalid(format!(
                "the bytes {start}..{end} are not among the {} there are",
                self.len
            )));
        }
        Ok(Self { region: self.region.clone(), offset: self.offset + start, len: end - start })
    }

    /// Its size in bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The address of its first byte.
    pub fn ptr(&self) -> u64 {
        self.region.span.ptr + self.offset as u64
    }

    /// The key of its whole region.
    pub fn key(&self) -> RemoteKey {
        self.region.key
    }

    /// How far into its region it starts.
    pub fn offset(&self) -> usize {
        self.offset
    }

    pub(super) fn lender(&self) -> &Arc<Lender> {
        &self.region.lender
    }

    /// Whether the region can keep its memory for as long as a peer might write it.
    pub(super) fn is_owned(&self) -> bool {
        self.region.owned
    }

    /// Its memory, without the allocation, which would outlive the region.
    pub(super) fn span(&self) -> Span {
        Span { ptr: self.ptr(), len: self.len, ..self.region.span.clone() }
    }
}

impl SendBuffer for RegionSlice {
    fn source(&self) -> Result<Description> {
        let span = Span { allocation: self.region.allocation.upgrade().map(Into::into), ..self.span() };
        Ok(Description {
            owned: self.is_owned(),
            lender: Some(self.lender().clone()),
            ..Description::owned(span)
        })
    }

    fn items(&self) -> Items {
        Items { on_gpu: self.key().on_gpu, ..Items::BYTES }
    }
}

impl RecvBuffer for RegionSlice {
    fn sink(&mut self) -> Result<Description> {
        self.source()
    }
}

impl fmt::Debug for RegionSlice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "RegionSlice({} bytes at {} of {:?})", self.len, self.offset, self.key())
    }
}

/// A worker's regions, by their addresses and ids.
#[derive(Default)]
pub(super) struct RegionsByAddress(Mutex<BTreeMap<(u64, u64), RegionSlice>>);

impl RegionsByAddress {
    pub fn insert(&self, whole: RegionSlice) {
        self.0.lock().insert((whole.ptr(), whole.key().region), whole);
    }

    pub fn remove(&self, whole: &RegionSlice) {
        self.0.lock().remove(&(whole.ptr(), whole.key().region));
    }

    /// Whether peers may access GPU memory among them that only the worker's own launches can reach.
    pub fn has_unmappable(&self) -> bool {
        self.0.lock().values().filter(|whole| whole.key().on_gpu && whole.key().rights != Rights::NONE).any(
            |whole| {
                let is_exportable = matches!(
                    whole.region.span.class,
                    Class::Legacy | Class::Vmm { exportable: true } | Class::Pool { exportable: true, .. }
                );
                !(is_exportable && whole.is_owned())
            },
        )
    }

    /// Regions may overlap, so the nearest need not be the one that holds the bytes.
    pub fn find(&self, ptr: u64, len: usize) -> Option<RegionSlice> {
        self.0.lock().range(..=(ptr, u64::MAX)).rev().find_map(|(_, whole)| {
            let offset = (ptr - whole.ptr()) as usize;
            (offset.checked_add(len)? <= whole.len).then(|| RegionSlice { offset, len, ..whole.clone() })
        })
    }
}
