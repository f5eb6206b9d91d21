//! Numbered blocks of many regions, prepared once for any number of batches.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use hashbrown::HashMap;
use parking_lot::Mutex;

use super::core::BatchRegion;
use super::key::RemoteKey;
use super::region_slice::RegionSlice;
use crate::cuda::Grid;
use crate::memory::{Layout, Lender, MAX_PARTS, PART, Parts};
use crate::{BatchFault, BatchSide, Error, Refusal, Result};

/// Where the blocks of a [`BlockTable`] lie in each of its regions. All sizes are in bytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Blocks {
    count: usize,
    len: usize,
    offset: usize,
    stride: usize,
    repeats: usize,
    pitch: usize,
}

impl Blocks {
    /// `count` blocks of `len` bytes, side by side from the region's start.
    pub fn new(count: usize, len: usize) -> Self {
        Self { count, len, offset: 0, stride: len, repeats: 1, pitch: 0 }
    }

    /// The first block starts at `offset`.
    pub fn offset(self, offset: usize) -> Self {
        Self { offset, ..self }
    }

    /// Each block starts `stride` bytes after the one before.
    pub fn stride(self, stride: usize) -> Self {
        Self { stride, ..self }
    }

    /// Each block has `count` pieces in the region, `pitch` bytes apart: its keys and its values, or its layers.
    pub fn repeated(self, count: usize, pitch: usize) -> Self {
        Self { repeats: count, pitch, ..self }
    }

    fn extent(&self) -> Result<usize> {
        let all = Layout::strided(self.offset, self.len, self.count, self.stride)?;
        Ok(all.repeated(self.repeats, self.pitch)?.extent())
    }
}

enum Shape {
    Layers(Blocks),
    Flat(Blocks),
    /// The offset among the parts, and the length, of each block.
    List(Vec<[u64; 2]>),
}

mod sealed {
    use super::*;

    pub trait Region: Sized {
        type Prepared: Send + Sync;
        const END: BatchSide;

        /// The region's id, and the range of it that the table may use.
        fn bytes(&self) -> (u64, Range<usize>);
        /// Each of them has its entry in the table. There is at least one.
        fn prepare(regions: Vec<(usize, Self)>) -> Result<Self::Prepared>;
    }

    pub struct LocalRegions {
        pub(crate) parts: Arc<Parts>,
        pub(crate) lender: Arc<Lender>,
        pub(crate) slices: Vec<RegionSlice>,
    }

    pub struct RemoteRegions {
        pub(crate) regions: Arc<[BatchRegion]>,
        pub(crate) keys: Vec<RemoteKey>,
    }
}

use sealed::{LocalRegions, RemoteRegions};

/// What a [`BlockTable`] is made of: [`RegionSlice`]s at the local end, and [`RemoteKey`]s at the remote one.
pub trait TableRegion: sealed::Region {}

impl TableRegion for RegionSlice {}
impl TableRegion for RemoteKey {}

fn refused<R: sealed::Region>(entry: usize, refusal: Refusal) -> Error {
    Error::batch(R::END, entry, BatchFault::Refused(refusal))
}

impl sealed::Region for RegionSlice {
    type Prepared = LocalRegions;
    const END: BatchSide = BatchSide::Local;

    fn bytes(&self) -> (u64, Range<usize>) {
        (self.key().region, self.offset()..self.offset() + self.len())
    }

    fn prepare(regions: Vec<(usize, Self)>) -> Result<LocalRegions> {
        let parts = Parts::new(regions.iter().map(|(_, slice)| slice.span()).collect())
            .map_err(|part| refused::<Self>(regions[part].0, Refusal::Mixed))?;
        let lender =
            Lender::table(regions.iter().map(|(entry, slice)| (*entry, slice.lender().clone())).collect());
        Ok(LocalRegions { parts, lender, slices: regions.into_iter().map(|(_, slice)| slice).collect() })
    }
}

impl sealed::Region for RemoteKey {
    type Prepared = RemoteRegions;
    const END: BatchSide = BatchSide::Remote;

    fn bytes(&self) -> (u64, Range<usize>) {
        (self.region, 0..self.len)
    }

    fn prepare(keys: Vec<(usize, Self)>) -> Result<RemoteRegions> {
        let regions = keys.iter().map(|&(entry, key)| BatchRegion { id: key.region, entry }).collect();
        Ok(RemoteRegions { regions, keys: keys.into_iter().map(|(_, key)| key).collect() })
    }
}

struct Table<P> {
    shape: Shape,
    parts: usize,
    regions: P,
    lists: IndexLists,
}

/// The memory of long lists of indices, kept for later batches. An allocator gives such memory back to the system, and
/// faulting it in again takes several times as long as the copy.
#[derive(Default)]
struct IndexLists(Mutex<Vec<Arc<Vec<u32>>>>);

impl IndexLists {
    const LONG: usize = 8192;
    const KEPT: usize = 4;

    fn copy_of(&self, indices: &[u32]) -> Arc<Vec<u32>> {
        if indices.len() < Self::LONG {
            return Arc::new(indices.to_vec());
        }
        let mut list =
            self.0.lock().extract_if(.., |list| Arc::strong_count(list) == 1).next().unwrap_or_default();
        indices.clone_into(Arc::make_mut(&mut list));
        let mut lists = self.0.lock();
        if lists.len() < Self::KEPT {
            lists.push(list.clone());
        }
        list
    }
}

/// Numbered blocks of many regions, from which each [`Batch`](crate::Batch) chooses by index.
///
/// Make one for this worker's regions, and one for each peer's. Its regions must all be on one GPU, or all on the host.
/// Cloning it takes constant time. Once any of its regions is gone, every batch on it fails.
pub struct BlockTable<R: TableRegion>(Arc<Table<R::Prepared>>);

impl<R: TableRegion> BlockTable<R> {
    /// The most regions in a table.
    pub const MAX_REGIONS: usize = MAX_PARTS;

    /// Every region has a piece of every block, as the layers of a KV cache do.
    pub fn layers(regions: impl IntoIterator<Item = R>, blocks: Blocks) -> Result<Self> {
        Self::regular(regions, blocks, Shape::Layers(blocks))
    }

    /// Each region has blocks of its own. They are numbered through the first region, then through the second, and so on.
    pub fn flat(regions: impl IntoIterator<Item = R>, blocks: Blocks) -> Result<Self> {
        Self::regular(regions, blocks, Shape::Flat(blocks))
    }

    /// Each block is any range of bytes in any region, up to [`Layout::MAX_PIECES`] of them.
    ///
    /// Unlike with the other two, the CPU spends a few nanoseconds on each block of a batch.
    pub fn list(blocks: impl IntoIterator<Item = (R, Range<usize>)>) -> Result<Self> {
        let (mut regions, mut parts, mut list) = (Vec::new(), HashMap::new(), Vec::new());
        for (entry, (region, range)) in blocks.into_iter().enumerate() {
            Error::check_limit("blocks in a list", entry + 1, Layout::MAX_PIECES)?;
            if range.start > range.end || range.end > region.bytes().1.len().min(PART) {
                return Err(refused::<R>(entry, Refusal::OutOfBounds));
            }
            let part = *parts.entry(region.bytes()).or_insert_with(|| {
                regions.push((entry, region));
                regions.len() - 1
            });
            Error::check_limit("regions in a table", regions.len(), MAX_PARTS)?;
            list.push([(part * PART + range.start) as u64, range.len() as u64]);
        }
        Self::new(Shape::List(list), regions)
    }

    fn regular(regions: impl IntoIterator<Item = R>, blocks: Blocks, shape: Shape) -> Result<Self> {
        let (regions, extent) =
            (Vec::from_iter(regions.into_iter().take(MAX_PARTS + 1).enumerate()), blocks.extent()?);
        Error::check_limit("regions in a table", regions.len(), MAX_PARTS)?;
        match regions.iter().find(|(_, region)| extent > region.bytes().1.len().min(PART)) {
            Some(&(entry, _)) => Err(refused::<R>(entry, Refusal::OutOfBounds)),
            None => Self::new(shape, regions),
        }
    }

    fn new(shape: Shape, regions: Vec<(usize, R)>) -> Result<Self> {
        if regions.is_empty() {
            return Err(Error::invalid("a table needs at least one region"));
        }
        let (parts, lists) = (regions.len(), IndexLists::default());
        let table = Self(Arc::new(Table { shape, parts, regions: R::prepare(regions)?, lists }));
        Error::check_limit("blocks in a table", table.len(), u32::MAX as usize).map(|()| table)
    }

    /// The number of blocks.
    pub fn len(&self) -> usize {
        match &self.0.shape {
            Shape::Layers(blocks) => blocks.count,
            Shape::Flat(blocks) => blocks.count.saturating_mul(self.0.parts),
            Shape::List(list) => list.len(),
        }
    }

    /// Whether it has no blocks.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub(super) fn regions(&self) -> &R::Prepared {
        &self.0.regions
    }

    /// Whether all its blocks have one size.
    pub(super) fn is_regular(&self) -> bool {
        !matches!(self.0.shape, Shape::List(_))
    }

    /// How many pieces a block has, and the length of each.
    pub(super) fn size_of(&self, index: u32) -> (usize, usize) {
        match &self.0.shape {
            Shape::Layers(blocks) => (blocks.repeats.saturating_mul(self.0.parts), blocks.len),
            Shape::Flat(blocks) => (blocks.repeats, blocks.len),
            Shape::List(list) => (1, list[index as usize][1] as usize),
        }
    }

    /// The first piece of each of these blocks, then the second of each, and so on.
    pub(super) fn layout(&self, indices: &[u32]) -> Result<Layout> {
        let (blocks, parts) = (self.len(), self.0.parts);
        let is_outside = |&index: &u32| index >= blocks as u32;
        // Unlike a search, this runs on the CPU's vector units.
        if indices.iter().fold(false, |any, index| any | is_outside(index))
            && let Some(entry) = indices.iter().position(is_outside)
        {
            return Err(Error::batch(
                R::END,
                entry,
                BatchFault::NoSuchBlock { index: indices[entry], blocks },
            ));
        }
        let pick = |each: &Blocks, columns: usize| {
            let grid = Grid { columns: columns as u64, stride: each.stride as u64, pitch: PART as u64 };
            let last = blocks.saturating_sub(1) as u32;
            Layout::picked(each.offset, each.len, grid, self.0.lists.copy_of(indices), last)?
                .repeated(each.repeats, each.pitch)
        };
        match &self.0.shape {
            Shape::Layers(each) => pick(each, 0)?.repeated(parts, PART),
            Shape::Flat(each) => pick(each, if parts == 1 { 0 } else { each.count }),
            Shape::List(list) => {
                Layout::listed(indices.iter().map(|&index| list[index as usize]).collect(), parts)
            }
        }
    }
}

impl<R: TableRegion> Clone for BlockTable<R> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<R: TableRegion> fmt::Debug for BlockTable<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "BlockTable({} blocks in {} {} regions)", self.len(), self.0.parts, R::END)
    }
}

#[test]
fn a_list_is_reused_only_when_no_batch_has_it() {
    let lists = IndexLists::default();
    let copy = |index| lists.copy_of(&[index; IndexLists::LONG]);
    let first = copy(1).as_ptr();
    let held = [2, 3, 4, 5, 6].map(copy);
    assert_eq!((held[0].as_ptr(), lists.0.lock().len()), (first, IndexLists::KEPT));
    assert!(held.iter().zip(2..).all(|(list, index)| list[..] == [index; IndexLists::LONG]));
}
