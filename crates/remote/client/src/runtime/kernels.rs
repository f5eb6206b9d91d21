//! The hooks through which nvcc's code registers and launches kernels, as `crt/host_runtime.h` declares them.
//!
//! Programs register before `main`, PyTorch tens of thousands of kernels, so registering touches no server.

use std::cell::Cell;
use std::ffi::{CStr, c_char};

use gpulane_abi::error::{Error, Result};
use gpulane_abi::pointers::{In, Out};
use gpulane_remote_protocol::wire::LaunchAttribute;

use super::{INVALID_CONFIGURATION, INVALID_FUNCTION, INVALID_SYMBOL, MISSING_CONFIGURATION, enter};
use crate::arguments::{Function, Stream};
use crate::driver::launch::{self, COOPERATIVE, Config, active_clusters};
use crate::driver::module::*;
use crate::modules::{self, Image, LIBRARIES, Library, SYMBOLS};
use crate::{calls, client, report};

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Dim3([u32; 3]);

/// What `<<<…>>>` holds. An argument of a launch may launch too, so they nest.
type Configuration = (Dim3, Dim3, usize, Stream);
const DEEPEST_NESTING: usize = 16;

thread_local! {
    /// Not a vector, as launches come after a thread's destructors have run.
    static CONFIGURATIONS: [Cell<Option<Configuration>>; DEEPEST_NESTING] =
        const { [const { Cell::new(None) }; DEEPEST_NESTING] };
}

/// The handle must be readable, and so is the address of a word that holds the wrapper's.
#[unsafe(no_mangle)]
extern "C" fn __cudaRegisterFatBinary(wrapper: usize) -> u64 {
    Library::add(Box::into_raw(Box::new(wrapper)) as u64, Image::At(wrapper), Vec::new()).handle
}

#[unsafe(no_mangle)]
extern "C" fn __cudaRegisterFatBinaryEnd(_library: u64) {}

/// Its modules stay loaded: this runs at the program's exit, which must not wait for a GPU.
#[unsafe(no_mangle)]
extern "C" fn __cudaUnregisterFatBinary(library: u64) {
    // In a forked child, a thread that is gone may hold the tables' locks.
    if !client::is_fork() {
        let library = LIBRARIES.read().get(&library).cloned();
        library.inspect(|library| drop(library.remove()));
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn __cudaRegisterFunction(library: u64, stub: u64, _: usize, name: *const c_char) {
    let library = LIBRARIES.read().get(&library).cloned();
    // SAFETY: the name is a constant of the file that registers it.
    library.inspect(|library| library.add_symbol(stub, unsafe { CStr::from_ptr(name) }.into()));
}

#[unsafe(no_mangle)]
unsafe extern "C" fn __cudaRegisterVar(library: u64, shadow: u64, address: usize, name: *const c_char) {
    // SAFETY: it has the same first arguments.
    unsafe { __cudaRegisterFunction(library, shadow, address, name) }
}

/// nvcc's code calls it before the host first uses a managed variable, and goes on whatever it returns.
#[unsafe(no_mangle)]
extern "C" fn __cudaInitModule(_library: u64) -> u8 {
    report::say(
        "a __managed__ variable is not supported on remote GPUs, and the program cannot go on without it",
    );
    std::process::exit(1)
}

/// The variable stays without an address until `__cudaInitModule`.
#[unsafe(no_mangle)]
extern "C" fn __cudaRegisterManagedVar() {}

/// The address and the size of a `__device__` or `__constant__` variable.
pub fn variable(shadow: u64) -> Result<[u64; 2]> {
    let symbol = modules::find(&SYMBOLS, shadow).map_err(|_| INVALID_SYMBOL)?;
    symbol.library.module(enter()?)?.variable(&symbol.name)
}

/// Gives the runtime's code for a kernel that was never registered.
fn known(function: Function) -> Result<Function> {
    match modules::function(function, enter) {
        Err(Error::INVALID_HANDLE) => Err(INVALID_FUNCTION),
        other => other.map(|_| function),
    }
}

fn launch(
    function: Function,
    (Dim3(grid), Dim3(block), shared, stream): Configuration,
    attributes: &[LaunchAttribute],
    arguments: &In<*const u8>,
) -> Result {
    let shared = shared.try_into().map_err(|_| Error::INVALID_VALUE)?;
    match launch::launch(function, [grid, block], shared, stream, attributes, arguments, None) {
        Err(Error::INVALID_HANDLE) => known(function).and(Err(Error::INVALID_HANDLE)),
        other => other,
    }
}

/// The start of `cudaFuncAttributes`.
#[repr(C)]
pub struct Attributes([usize; 3], [i32; 13]);

exports! { super::status;
    fn __cudaPushCallConfiguration(grid: Dim3, block: Dim3, shared: usize, stream: Stream) {
        let push = |slot: &Cell<_>| slot.set(Some((grid, block, shared, stream)));
        CONFIGURATIONS
            .with(|stack| stack.iter().find(|slot| slot.get().is_none()).map(push))
            .ok_or(INVALID_CONFIGURATION)
    }

    fn __cudaPopCallConfiguration(
        grid: Out<Dim3>,
        block: Out<Dim3>,
        shared: Out<usize>,
        stream: Out<Stream>,
    ) {
        let top = CONFIGURATIONS
            .with(|stack| stack.iter().rev().find_map(Cell::take))
            .ok_or(MISSING_CONFIGURATION)?;
        grid.set(top.0).and(block.set(top.1)).and(shared.set(top.2)).and(stream.set(top.3))
    }

    // A stub's address serves as its kernel's handle.
    fn __cudaGetKernel | cudaGetKernel(kernel: Out<u64>, stub: u64) {
        kernel.set(Some(stub).filter(|stub| SYMBOLS.read().contains_key(stub)).ok_or(INVALID_FUNCTION)?)
    }
}

runtime! {
    fn cudaLaunchKernel | __cudaLaunchKernel[ptsz](
        function: Function,
        grid: Dim3,
        block: Dim3,
        arguments: In<*const u8>,
        shared: usize,
        stream: Stream,
    ) {
        launch(function, (grid, block, shared, stream), &[], &arguments)
    }

    fn cudaLaunchCooperativeKernel[ptsz](
        function: Function,
        grid: Dim3,
        block: Dim3,
        arguments: In<*const u8>,
        shared: usize,
        stream: Stream,
    ) {
        launch(function, (grid, block, shared, stream), &COOPERATIVE, &arguments)
    }

    fn cudaLaunchKernelExC[ptsz](config: In<Config<usize>>, function: Function, arguments: In<*const u8>) {
        let config = config.get()?;
        launch(
            function,
            (Dim3(config.grid), Dim3(config.block), config.shared, config.stream),
            &config.attributes()?,
            &arguments,
        )
    }

    fn cudaFuncGetAttributes(place: Out<Attributes>, function: Function) {
        let get =
            |attribute| Out::collect(|value| calls::cuFuncGetAttribute(value, attribute, known(function)?));
        let sizes = [get(1)?, get(2)?, get(3)?].map(|size| size as usize);
        place.set(Attributes(
            sizes,
            [0, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 15, 14].map(|attribute| get(attribute).unwrap_or(0)),
        ))
    }

    fn cudaFuncSetAttribute(function: Function, attribute: u32, value: i32) {
        cuFuncSetAttribute(known(function)?, attribute, value)
    }

    fn cudaFuncSetCacheConfig(function: Function, config: u32) {
        cuFuncSetCacheConfig(known(function)?, config)
    }

    fn cudaGetFuncBySymbol(place: Out<u64>, function: Function) {
        cuKernelGetFunction(place, known(function)?)
    }

    fn cudaOccupancyMaxActiveBlocksPerMultiprocessor(
        blocks: Out<i32>,
        function: Function,
        threads: i32,
        shared: usize,
    ) {
        calls::cuOccupancyMaxActiveBlocksPerMultiprocessor(blocks, known(function)?, threads, shared)
    }

    fn cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(
        blocks: Out<i32>,
        function: Function,
        threads: i32,
        shared: usize,
        flags: u32,
    ) {
        calls::cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(
            blocks,
            known(function)?,
            threads,
            shared,
            flags,
        )
    }

    fn cudaOccupancyAvailableDynamicSMemPerBlock(
        shared: Out<usize>,
        function: Function,
        blocks: i32,
        threads: i32,
    ) {
        calls::cuOccupancyAvailableDynamicSMemPerBlock(shared, known(function)?, blocks, threads)
    }

    fn cudaOccupancyMaxActiveClusters(count: Out<i32>, function: Function, config: In<Config<usize>>) {
        active_clusters(&count, known(function)?, &config.get()?)
    }

    fn cudaGetSymbolAddress(address: Out<u64>, symbol: u64) {
        address.set(variable(symbol)?[0])
    }

    fn cudaGetSymbolSize(size: Out<u64>, symbol: u64) {
        size.set(variable(symbol)?[1])
    }
}
