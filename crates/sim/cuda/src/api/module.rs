//! Modules, functions and launches.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use gpulane_abi::pointers::packed_arguments;
use parking_lot::Mutex;

use crate::abi::{Handle, In, Out, Text};
use crate::context::Context;
use crate::driver::Driver;
use crate::error::{Error, Result, ensure};
use crate::kernels::program::ProgramTwin;
use crate::kernels::{self, Launch, Twin};
use crate::ptx::{self, Kernel, Parameter};

/// The limits that the device attributes state.
const BLOCK_THREADS: u32 = 1024;
const MULTIPROCESSOR_THREADS: u32 = 2048;
const SHARED_BYTES: u32 = 48 << 10;
const LARGEST_SHAPE: [[u32; 3]; 2] = [[i32::MAX as u32, 65535, 65535], [1024, 1024, 64]];
/// What every GPU allows for a kernel's parameters.
const PARAMETER_BYTES: usize = 4096;

pub struct Module {
    pub context: &'static Context,
    kernels: Vec<Kernel>,
    functions: Mutex<BTreeMap<String, Handle>>,
}

pub struct Function {
    pub context: &'static Context,
    name: String,
    parameters: Vec<Parameter>,
    /// The built-in twin. One that the program adds takes its place.
    twin: Option<&'static Twin>,
}

/// PTX text, or the first in a fat binary that `nvcc --no-compress` made.
fn text_of(image: &In<u8>) -> Result<Vec<u8>> {
    const FATBIN: [u8; 4] = 0xBA55_ED50_u32.to_le_bytes();
    // SAFETY: a text goes on until its terminator, and a fat binary for as long as its header of 16 bytes says.
    unsafe {
        let text: Vec<_> = (0..).map_while(|index| image.at(index).ok().filter(|&byte| byte != 0)).collect();
        if !text.starts_with(&FATBIN) {
            return ensure(!image.is_null(), Error::INVALID_VALUE).map(|()| text);
        }
        let all = image.to_vec(16 + bytemuck::pod_read_unaligned::<usize>(&image.to_vec(16)?[8..]))?;
        let start = all.windows(8).position(|word| word == b".version").ok_or(Error::NO_BINARY_FOR_GPU)?;
        Ok(all[start..].iter().copied().take_while(|&byte| byte != 0).collect())
    }
}

fn load(driver: &Driver, out: Out<Handle>, image: &[u8]) -> Result {
    let (context, kernels) = (driver.current()?, ptx::kernels(image)?);
    let fits = |parameter: &Parameter| parameter.offset + parameter.size <= PARAMETER_BYTES;
    ensure(kernels.iter().flat_map(|kernel| &kernel.parameters).all(fits), Error::INVALID_PTX)?;
    context.stop_and_drain();
    out.set_with(|| {
        Ok(driver.modules.add(Arc::new(Module { context, kernels, functions: Mutex::default() })))
    })
}

fn function(driver: &Driver, module: &Module, name: &str) -> Result<Handle> {
    let mut functions = module.functions.lock();
    if let Some(&handle) = functions.get(name) {
        return Ok(handle);
    }
    let kernel = module.kernels.iter().find(|kernel| kernel.name == name).ok_or(Error::NOT_FOUND)?;
    let sizes: Vec<usize> = kernel.parameters.iter().map(|parameter| parameter.size).collect();
    let twin = kernels::find(name).filter(|_| ProgramTwin::find(name).is_none());
    if let Some(Twin { params, .. }) = twin.filter(|twin| twin.params != sizes) {
        eprintln!("simulated CUDA driver: {name} has parameters of {sizes:?} bytes, but its twin {params:?}");
        return Err(Error::INVALID_IMAGE);
    }
    let function =
        Function { context: module.context, name: name.into(), parameters: kernel.parameters.clone(), twin };
    let handle = driver.functions.add(Arc::new(function));
    functions.insert(name.to_owned(), handle);
    Ok(handle)
}

fn arguments(
    function: &Function,
    pointers: &In<*const u8>,
    extra: Option<&In<usize>>,
) -> Result<Vec<Vec<u8>>> {
    // SAFETY: the caller of the launch vouches for the list.
    let buffer = |extra| unsafe { packed_arguments(extra) }?.ok_or(Error::INVALID_VALUE);
    let packed = extra.filter(|extra| !extra.is_null()).map(buffer).transpose()?;
    ensure(packed.is_none() || pointers.is_null(), Error::INVALID_VALUE)?;
    let argument = |(index, &Parameter { offset, size })| match packed {
        Some(packed) => packed.get(offset..offset + size).map(<[u8]>::to_vec).ok_or(Error::INVALID_VALUE),
        // SAFETY: the caller gives a pointer for each parameter, to a value of its size.
        None => unsafe {
            let pointer = pointers.at(index)?;
            ensure(!pointer.is_null(), Error::INVALID_VALUE)?;
            Ok(std::slice::from_raw_parts(pointer, size).to_vec())
        },
    };
    function.parameters.iter().enumerate().map(argument).collect()
}

fn launch(
    driver: &'static Driver,
    function: &Function,
    shape: [[u32; 3]; 2],
    shared_bytes: u32,
    stream: Handle,
    arguments: Vec<Vec<u8>>,
) -> Result {
    let (context, stream) = (driver.current()?, driver.stream_for_work(stream)?);
    ensure(function.context == context && stream.context == context, Error::INVALID_HANDLE)?;
    let mut sides = shape.as_flattened().iter().zip(LARGEST_SHAPE.as_flattened());
    ensure(sides.all(|(side, largest)| (1..=*largest).contains(side)), Error::INVALID_VALUE)?;
    ensure(
        shape[1].iter().product::<u32>() <= BLOCK_THREADS && shared_bytes <= SHARED_BYTES,
        Error::INVALID_VALUE,
    )?;
    let twin: Box<dyn Fn(&Launch) -> Result + Send + Sync> = match (
        ProgramTwin::find(&function.name),
        function.twin,
    ) {
        (Some(added), _) => Box::new(move |launch| added.run(launch)),
        (None, Some(built_in)) => Box::new(built_in.run),
        (None, None) => {
            let name = &function.name;
            eprintln!(
                "simulated CUDA driver: the kernel {name} has no twin; add one with gpulane::sim::add_twin"
            );
            return Err(Error::NO_BINARY_FOR_GPU);
        }
    };
    let run = move || {
        let launch = Launch::new(driver, context, shape, arguments.clone());
        // A twin's bug must not leave the stream without a thread.
        catch_unwind(AssertUnwindSafe(|| twin(&launch))).unwrap_or(Err(Error::LAUNCH_FAILED))
    };
    stream.submit(run).map(drop)
}

fn resident_blocks(driver: &Driver, blocks: Out<u32>, function: Handle, threads: u32) -> Result {
    driver.functions.get(function)?;
    blocks.set(MULTIPROCESSOR_THREADS.checked_div(threads).ok_or(Error::INVALID_VALUE)?.min(32))
}

fn best_block(driver: &Driver, grid: Out<u32>, block: Out<u32>, function: Handle, limit: u32) -> Result {
    const MULTIPROCESSORS: u32 = 80;
    driver.functions.get(function)?;
    let threads = if limit == 0 { BLOCK_THREADS } else { limit.min(BLOCK_THREADS) };
    grid.set(MULTIPROCESSORS * (MULTIPROCESSOR_THREADS / threads).min(32)).and(block.set(threads))
}

api! {
    fn cuModuleLoadData(out: Out<Handle>, image: In<u8>) |driver| {
        load(driver, out, &text_of(&image)?)
    }

    fn cuModuleLoadDataEx(
        out: Out<Handle>, image: In<u8>, _count: u32, _options: usize, _values: usize,
    ) |driver| {
        load(driver, out, &text_of(&image)?)
    }

    fn cuModuleLoad(out: Out<Handle>, path: Text) |driver| {
        load(
            driver,
            out,
            &std::fs::read(OsStr::from_bytes(path.bytes()?)).map_err(|_| Error::FILE_NOT_FOUND)?,
        )
    }

    fn cuModuleUnload(module: Handle) |driver| {
        let module = driver.modules.remove(module)?;
        module.context.stop_and_drain();
        module.functions.lock().values().try_for_each(|&function| driver.functions.remove(function).map(drop))
    }

    fn cuModuleGetFunction(out: Out<Handle>, module: Handle, name: Text) |driver| {
        out.set(function(driver, &*driver.modules.get(module)?, name.get()?)?)
    }

    fn cuModuleGetLoadingMode(mode: Out<u32>) |_driver| {
        const EAGER: u32 = 1;
        mode.set(EAGER)
    }

    fn cuFuncLoad(function: Handle) |driver| {
        driver.functions.get(function).map(drop)
    }

    fn cuFuncGetParamInfo(function: Handle, index: usize, offset: Out<usize>, size: Out<usize>) |driver| {
        let parameter = *driver.functions.get(function)?.parameters.get(index).ok_or(Error::INVALID_VALUE)?;
        size.set_optional(parameter.size);
        offset.set(parameter.offset)
    }

    fn cuFuncGetAttribute(value: Out<u32>, attribute: u32, function: Handle) |driver| {
        driver.functions.get(function)?;
        value.set(match attribute {
            0 => BLOCK_THREADS,
            4 => 32,     // registers
            5 | 6 => 60, // the architecture of the PTX and of the binary
            8 => SHARED_BYTES,
            1..=15 => 0,
            _ => return Err(Error::INVALID_VALUE),
        })
    }

    fn cuFuncSetAttribute(function: Handle, _attribute: u32, _value: i32) |driver| {
        driver.functions.get(function).map(drop)
    }

    fn cuFuncSetCacheConfig(function: Handle, _config: u32) |driver| {
        driver.functions.get(function).map(drop)
    }

    fn cuLaunchKernel | cuLaunchKernel_ptsz(
        function: Handle, grid_x: u32, grid_y: u32, grid_z: u32, block_x: u32, block_y: u32, block_z: u32,
        shared_bytes: u32, stream: Handle, pointers: In<*const u8>, extra: In<usize>,
    ) |driver| {
        let (function, shape) =
            (driver.functions.get(function)?, [[grid_x, grid_y, grid_z], [block_x, block_y, block_z]]);
        launch(driver, &function, shape, shared_bytes, stream, arguments(&function, &pointers, Some(&extra))?)
    }

    fn cuLaunchCooperativeKernel | cuLaunchCooperativeKernel_ptsz(
        function: Handle, grid_x: u32, grid_y: u32, grid_z: u32, block_x: u32, block_y: u32, block_z: u32,
        shared_bytes: u32, stream: Handle, pointers: In<*const u8>,
    ) |driver| {
        let (function, shape) =
            (driver.functions.get(function)?, [[grid_x, grid_y, grid_z], [block_x, block_y, block_z]]);
        launch(driver, &function, shape, shared_bytes, stream, arguments(&function, &pointers, None)?)
    }

    fn cuOccupancyMaxActiveBlocksPerMultiprocessor(
        blocks: Out<u32>, function: Handle, threads: u32, _shared: usize,
    ) |driver| {
        resident_blocks(driver, blocks, function, threads)
    }

    fn cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(
        blocks: Out<u32>, function: Handle, threads: u32, _shared: usize, _flags: u32,
    ) |driver| {
        resident_blocks(driver, blocks, function, threads)
    }

    fn cuOccupancyMaxPotentialBlockSize(
        grid: Out<u32>, block: Out<u32>, function: Handle, _shared_for: usize, _shared: usize, limit: u32,
    ) |driver| {
        best_block(driver, grid, block, function, limit)
    }

    fn cuOccupancyMaxPotentialBlockSizeWithFlags(
        grid: Out<u32>, block: Out<u32>, function: Handle, _shared_for: usize, _shared: usize, limit: u32,
        _flags: u32,
    ) |driver| {
        best_block(driver, grid, block, function, limit)
    }
}
