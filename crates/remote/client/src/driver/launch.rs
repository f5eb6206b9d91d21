//! Launches, and the questions that size them.

use std::sync::LazyLock;

use gpulane_abi::error::{Error, Result, ensure};
use gpulane_abi::pointers::{In, Out, packed_arguments};
use gpulane_remote_protocol::wire::{LaunchAttribute, Reader};

use crate::arguments::{Function, Varying};
use crate::context::current;
use crate::streams::Stream;
use crate::{calls, memory, modules, report};

pub const COOPERATIVE: [LaunchAttribute; 1] =
    [LaunchAttribute { id: [LaunchAttribute::COOPERATIVE, 0], value: [1, 0, 0, 0, 0, 0, 0, 0] }];
/// `CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X`, which Y and Z follow.
const LARGEST_GRID: u32 = 5;

static IS_BLOCKING: LazyLock<bool> =
    LazyLock::new(|| std::env::var("CUDA_LAUNCH_BLOCKING").is_ok_and(|value| value == "1"));

/// `CUlaunchConfig`, or with a `size_t` for its shared memory `cudaLaunchConfig_t`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Config<Size> {
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub shared: Size,
    pub stream: Stream,
    attributes: *const LaunchAttribute,
    count: u32,
}

impl<Size> Config<Size> {
    /// Without the unused bytes of their unions, which would make equal launches differ.
    pub fn attributes(&self) -> Result<Vec<LaunchAttribute>> {
        ensure(self.count == 0 || !self.attributes.is_null(), Error::INVALID_VALUE)?;
        let clean = |index| {
            // SAFETY: the caller of the launch gave `count` of them.
            let mut attribute = unsafe { self.attributes.add(index).read_unaligned() };
            let size = attribute
                .size()
                .ok_or_else(|| report::unsupported(format_args!("launch attribute {}", attribute.id[0])))?;
            attribute.id[1] = 0;
            bytemuck::bytes_of_mut(&mut attribute.value)[size..].fill(0);
            Ok(attribute)
        };
        (0..self.count as usize).map(clean).collect()
    }
}

pub fn launch(
    function: Function,
    [grid, block]: [[u32; 3]; 2],
    shared: u32,
    stream: Stream,
    attributes: &[LaunchAttribute],
    pointers: &In<*const u8>,
    extra: Option<&In<usize>>,
) -> Result {
    let stream = stream.resolve()?;
    let (function, device) = (modules::function(function, || Ok(stream.context))?, stream.context.device);
    for (side, limit) in grid.into_iter().zip(LARGEST_GRID..) {
        ensure((1..=device.attribute(limit)? as u32).contains(&side), Error::INVALID_VALUE)?;
    }
    // SAFETY: the caller of the launch vouches for the list.
    let buffer = extra.map(|extra| unsafe { packed_arguments(extra) }).transpose()?.flatten();
    let mut bytes =
        vec![0; function.parameters.iter().map(|[offset, size]| offset + size).max().unwrap_or(0)];
    for (index, &[offset, size]) in function.parameters.iter().enumerate() {
        let value = match buffer {
            Some(buffer) => buffer.get(offset..offset + size).filter(|_| pointers.is_null()),
            // SAFETY: the caller gives a pointer for each parameter, to a value of its size.
            None => unsafe {
                pointers.at(index)?.as_ref().map(|start| std::slice::from_raw_parts(start, size))
            },
        };
        let value = value.ok_or(Error::INVALID_VALUE)?;
        // On the server, that address would be a fault that ends the context.
        if value.try_into().is_ok_and(|word| memory::is_pinned(u64::from_le_bytes(word))) {
            return Err(report::unsupported("passing pinned host memory to a kernel"));
        }
        bytes[offset..offset + size].copy_from_slice(value);
    }
    calls::launch(
        Function(function.handle),
        stream.stream,
        Varying(grid),
        block,
        shared,
        attributes,
        &bytes,
    )?;
    if *IS_BLOCKING && !stream.is_capturing()? { stream.synchronize() } else { Ok(()) }
}

pub fn active_clusters<Size: TryInto<u32> + Copy>(
    count: &Out<i32>,
    function: Function,
    config: &Config<Size>,
) -> Result {
    let shared = config.shared.try_into().map_err(|_| Error::INVALID_VALUE)?;
    count.set(
        Reader(&calls::active_clusters(function, config.grid, config.block, shared, &config.attributes()?)?)
            .take()?,
    )
}

type SharedForBlock = Option<unsafe extern "C" fn(i32) -> usize>;

driver! {
    fn cuLaunchKernel[ptsz](
        function: Function,
        x: u32,
        y: u32,
        z: u32,
        width: u32,
        height: u32,
        depth: u32,
        shared: u32,
        stream: Stream,
        pointers: In<*const u8>,
        extra: In<usize>,
    ) {
        launch(function, [[x, y, z], [width, height, depth]], shared, stream, &[], &pointers, Some(&extra))
    }

    fn cuLaunchCooperativeKernel[ptsz](
        function: Function,
        x: u32,
        y: u32,
        z: u32,
        width: u32,
        height: u32,
        depth: u32,
        shared: u32,
        stream: Stream,
        pointers: In<*const u8>,
    ) {
        launch(function, [[x, y, z], [width, height, depth]], shared, stream, &COOPERATIVE, &pointers, None)
    }

    fn cuLaunchKernelEx[ptsz](
        config: In<Config<u32>>,
        function: Function,
        pointers: In<*const u8>,
        extra: In<usize>,
    ) {
        let config = config.get()?;
        launch(
            function,
            [config.grid, config.block],
            config.shared,
            config.stream,
            &config.attributes()?,
            &pointers,
            Some(&extra),
        )
    }

    fn cuOccupancyMaxActiveClusters(count: Out<i32>, function: Function, config: In<Config<u32>>) {
        active_clusters(&count, function, &config.get()?)
    }

    // It calls back into the program, so the search is made here. Of equally good blocks, CUDA takes the largest.
    fn cuOccupancyMaxPotentialBlockSizeWithFlags(
        grid: Out<i32>,
        block: Out<i32>,
        function: Function,
        shared_for: SharedForBlock,
        shared: usize,
        limit: i32,
        flags: u32,
    ) {
        let device = modules::function(function, current)?.module.context.device;
        let (warp, multiprocessors, full) =
            (device.attribute(10)?, device.attribute(16)?, device.attribute(39)?);
        let most = Out::collect(|place| calls::cuFuncGetAttribute(place, 0, function))?;
        let (mut threads, mut best) = (if limit > 0 { most.min(limit) } else { most }, (0, 0));
        while threads > 0 && best.0 * best.1 < full {
            // SAFETY: the program gave it to be called so.
            let shared = shared_for.map_or(shared, |shared_for| unsafe { shared_for(threads) });
            let ask = |place| {
                calls::cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(
                    place, function, threads, shared, flags,
                )
            };
            let blocks = Out::collect(ask)?;
            best = if blocks * threads > best.0 * best.1 { (blocks, threads) } else { best };
            threads = (threads - 1) / warp.max(1) * warp;
        }
        grid.set(best.0 * multiprocessors).and(block.set(best.1))
    }

    fn cuOccupancyMaxPotentialBlockSize(
        grid: Out<i32>,
        block: Out<i32>,
        function: Function,
        shared_for: SharedForBlock,
        shared: usize,
        limit: i32,
    ) {
        cuOccupancyMaxPotentialBlockSizeWithFlags(grid, block, function, shared_for, shared, limit, 0)
    }
}
