//! Block tables and batches.

use std::mem::MaybeUninit;

use gpulane::{Batch, BlockTable, Blocks, Layout, RawBuffer, RegionSlice, RemoteKey, TableRegion};

use crate::arguments::{Extensible, array, choose, create, read, required};
use crate::endpoint::gpulane_endpoint_t;
use crate::layout::ranges;
use crate::options::{For, gpulane_options_t};
use crate::request::{gpulane_request_t, post};
use crate::rma::{gpulane_region_t, gpulane_rkey_t};
use crate::status::{Result, call, destroy, gpulane_status_t, invalid};
use crate::stream::gpulane_stream_t;

/// Numbered blocks of many regions, which are all on one GPU or all on the host.
pub struct gpulane_block_table_t(End);

enum End {
    /// With the GPU of its memory.
    Local(BlockTable<RegionSlice>, Option<usize>),
    Remote(BlockTable<RemoteKey>),
}

/// What block `n` of a table is.
#[repr(C)]
#[derive(Clone, Copy)]
pub enum gpulane_numbering_t {
    /// Block `n` of every region, as in the layers of a KV cache.
    GPULANE_BLOCKS_LAYERS = 0,
    /// The nth, counting through the first region and then through the next.
    GPULANE_BLOCKS_FLAT = 1,
    /// `sizes[n]` bytes at `offsets[n]` in the nth region. A region may be named many times.
    GPULANE_BLOCKS_LIST = 2,
}

use gpulane_numbering_t::*;

/// Where a table's blocks lie.
#[repr(C)]
pub struct gpulane_blocks_t {
    pub struct_size: usize,
    pub numbering: MaybeUninit<gpulane_numbering_t>,
    /// Each region has `count` blocks of `size` bytes, from `offset` on and `stride` bytes apart, or else side by side.
    pub count: usize,
    pub size: usize,
    pub offset: usize,
    pub stride: usize,
    /// If it is not 0, each block has so many pieces in a region, `pitch` bytes apart.
    pub repeats: usize,
    pub pitch: usize,
    /// In place of all those, for GPULANE_BLOCKS_LIST.
    pub offsets: *const usize,
    pub sizes: *const usize,
}

// SAFETY: see its fields.
unsafe impl Extensible for gpulane_blocks_t {}

/// # Safety
/// As for [`read`]. The lists of `blocks` have an item for each region.
unsafe fn table<R: TableRegion>(regions: Vec<R>, blocks: *const gpulane_blocks_t) -> Result<BlockTable<R>> {
    // SAFETY: the caller vouches for it.
    let given = required(unsafe { read(blocks, "blocks") }?, "blocks")?;
    if given.repeats > 1 && given.pitch < given.size {
        return Err(invalid("a block's pieces would overlap: `pitch` is less than `size`"));
    }
    let stride = if given.stride == 0 { given.size } else { given.stride };
    let blocks = Blocks::new(given.count, given.size).offset(given.offset).stride(stride);
    let blocks = blocks.repeated(given.repeats.max(1), given.pitch);
    let all = [GPULANE_BLOCKS_LAYERS, GPULANE_BLOCKS_FLAT, GPULANE_BLOCKS_LIST].map(|each| (each, each));
    Ok(match choose(given.numbering, "numbering", &all)? {
        GPULANE_BLOCKS_LAYERS => BlockTable::layers(regions, blocks),
        GPULANE_BLOCKS_FLAT => BlockTable::flat(regions, blocks),
        GPULANE_BLOCKS_LIST => {
            // SAFETY: the caller vouches for them.
            let ranges = unsafe { ranges(given.offsets, given.sizes, regions.len()) }?;
            BlockTable::list(regions.into_iter().zip(ranges))
        }
    }?)
}

/// Makes a table of your regions, of which up to 2,048 may differ. Once one is deregistered, the table's batches fail.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpulane_block_table_local(
    regions: *const *mut gpulane_region_t,
    count: usize,
    blocks: *const gpulane_blocks_t,
    table: Option<&mut *mut gpulane_block_table_t>,
) -> gpulane_status_t {
    // SAFETY: the caller's promise. The `RawBuffer` only tells what a region's memory is.
    let make = || unsafe {
        let regions = array(regions, count, "regions", Layout::MAX_PIECES)?.iter().enumerate();
        let slices = regions.map(|(nth, region)| {
            Ok(region.as_ref().ok_or_else(|| invalid(format_args!("`regions[{nth}]` is NULL")))?.0.as_slice())
        });
        let slices: Vec<_> = slices.collect::<Result<_>>()?;
        let (ptr, len) =
            slices.iter().map(|slice| (slice.ptr(), slice.len())).find(|all| all.1 > 0).unwrap_or((0, 0));
        let memory = RawBuffer::new(ptr, len)?;
        Ok(gpulane_block_table_t(End::Local(self::table(slices, blocks)?, memory.ordinal())))
    };
    call(|| create(table, "table", make))
}

/// The same for the regions of one peer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpulane_block_table_remote(
    rkeys: *const gpulane_rkey_t,
    count: usize,
    blocks: *const gpulane_blocks_t,
    table: Option<&mut *mut gpulane_block_table_t>,
) -> gpulane_status_t {
    // SAFETY: the caller's promise.
    let make = || unsafe {
        let keys = array(rkeys, count, "rkeys", Layout::MAX_PIECES)?.iter().enumerate();
        let keys =
            keys.map(|(nth, key)| key.unpack().map_err(|why| why.about(format_args!("`rkeys[{nth}]`"))));
        Ok(gpulane_block_table_t(End::Remote(self::table(keys.collect::<Result<_>>()?, blocks)?)))
    };
    call(|| create(table, "table", make))
}

/// The batches that use it go on.
#[unsafe(no_mangle)]
pub extern "C" fn gpulane_block_table_destroy(table: Option<Box<gpulane_block_table_t>>) -> gpulane_status_t {
    destroy(table)
}

/// # Safety
/// As for the two functions that call it, whose arguments these are.
unsafe fn batch(
    (local, local_blocks): (Option<&gpulane_block_table_t>, *const u32),
    (remote, remote_blocks): (Option<&gpulane_block_table_t>, *const u32),
    count: usize,
    stream: gpulane_stream_t,
    options: *const gpulane_options_t,
) -> Result<Batch> {
    let (&End::Local(ref local, gpu), End::Remote(remote)) =
        (&required(local, "local")?.0, &required(remote, "remote")?.0)
    else {
        return Err(invalid(
            "`local` must be from gpulane_block_table_local, and `remote` from gpulane_block_table_remote",
        ));
    };
    // SAFETY: the caller vouches for all.
    unsafe {
        let ours = array(local_blocks, count, "local_blocks", Layout::MAX_PIECES)?;
        let theirs = array(remote_blocks, count, "remote_blocks", Layout::MAX_PIECES)?;
        let mut batch = Batch::new(local, ours, remote, theirs)?;
        if let Some((tag, bytes)) = gpulane_options_t::read(options, For::Batch)?.notification()? {
            batch = batch.notify(tag, bytes);
        }
        Ok(stream.borrow(gpu)?.iter().fold(batch, Batch::after))
    }
}

/// Writes block `local_blocks[i]` into block `remote_blocks[i]`, for up to 1,048,576 pairs. All are checked before a byte
/// moves. The local blocks are its buffer, and the two lists are yours again when the call returns.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpulane_put_batch(
    endpoint: Option<&gpulane_endpoint_t>,
    local: Option<&gpulane_block_table_t>,
    local_blocks: *const u32,
    remote: Option<&gpulane_block_table_t>,
    remote_blocks: *const u32,
    count: usize,
    stream: gpulane_stream_t,
    options: *const gpulane_options_t,
    request: Option<&mut *mut gpulane_request_t>,
) -> gpulane_status_t {
    // SAFETY: the caller's promise.
    let batch = || unsafe { batch((local, local_blocks), (remote, remote_blocks), count, stream, options) };
    post(request, || Ok(required(endpoint, "endpoint")?.0.put_batch(&batch()?)))
}

/// The same the other way.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpulane_get_batch(
    endpoint: Option<&gpulane_endpoint_t>,
    local: Option<&gpulane_block_table_t>,
    local_blocks: *const u32,
    remote: Option<&gpulane_block_table_t>,
    remote_blocks: *const u32,
    count: usize,
    stream: gpulane_stream_t,
    options: *const gpulane_options_t,
    request: Option<&mut *mut gpulane_request_t>,
) -> gpulane_status_t {
    // SAFETY: the caller's promise.
    let batch = || unsafe { batch((local, local_blocks), (remote, remote_blocks), count, stream, options) };
    post(request, || Ok(required(endpoint, "endpoint")?.0.get_batch(&batch()?)))
}
