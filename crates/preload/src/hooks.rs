//! The driver functions that this library stands in for.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};

use crate::devices;
use crate::driver::{Error, Location, Out, PER_THREAD_STREAM, Pool, Result, Stream, check, symbol};
use crate::loader::{self, Address, Cached};
use crate::lookup::{self, Hook};
use crate::memory::physical::{self, Handle, Properties};
use crate::memory::{self, Order, notices, pools};

/// `VERSION fn name(arguments) |real| body`, where `real` calls the function that was replaced.
macro_rules! hooks {
    ($($version:literal fn $name:ident($($arg:ident: $type:ty),*) |$real:ident| $body:expr;)*) => {
        pub(crate) static ALL: &[Hook] = &[$(Hook {
            symbol: $name::SYMBOL,
            version: $version,
            exported: || address($name::$name as *mut c_void),
            direct: || address($name::direct as *mut c_void),
        }),*];

        $(#[allow(non_snake_case)]
        mod $name {
            use super::*;

            pub const SYMBOL: &CStr = symbol(concat!(stringify!($name), "\0"));

            #[unsafe(no_mangle)]
            pub unsafe extern "C" fn $name($($arg: $type),*) -> u32 {
                static NEXT: Cached = Cached::new();
                call(NEXT.get(|| loader::next(SYMBOL)), $($arg),*)
            }

            pub unsafe extern "C" fn direct($($arg: $type),*) -> u32 {
                static DRIVER: Cached = Cached::new();
                call(DRIVER.get(|| loader::in_driver(SYMBOL)), $($arg),*)
            }

            fn call(replaced: Option<Address>, $($arg: $type),*) -> u32 {
                let Some(replaced) = replaced else { return Error::SYMBOL_NOT_FOUND.0 };
                // SAFETY: the type is that of the function in cuda.h, and the program that called us
                // vouches for the arguments that are passed on.
                let replaced = unsafe { std::mem::transmute::<Address, extern "C" fn($($type),*) -> u32>(replaced) };
                let $real = |$($arg: $type),*| check(replaced($($arg),*));
                let result: Result = $body;
                result.map_or_else(|error| error.0, |()| 0)
            }
        })*
    };
}

fn address(function: *mut c_void) -> Address {
    Address::new(function).expect("a function has an address")
}

/// In a `_ptsz` function the null stream is the calling thread's.
fn per_thread(stream: Stream) -> Stream {
    if stream == 0 { PER_THREAD_STREAM } else { stream }
}

/// Warns if a new graph node allocates memory. `kind` is the first field of its `CUgraphNodeParams`.
fn note_node(kind: Option<&c_uint>) {
    const MEM_ALLOC: c_uint = 10;
    if kind == Some(&MEM_ALLOC) {
        notices::graph_memory();
    }
}

/// A handle or pointer that is only passed on.
type Opaque = *mut c_void;

hooks! {
    11030 fn cuGetProcAddress(name: *const c_char, out: *mut *mut c_void, version: c_int, flags: u64) |real|
        real(name, out, version, flags).map(|()| {
            // SAFETY: the driver has accepted both pointers.
            unsafe { lookup::replace(ALL, name, out, |out, version, flags| real(name, out, version, flags)) }
        });
    12000 fn cuGetProcAddress_v2(
        name: *const c_char, out: *mut *mut c_void, version: c_int, flags: u64, status: *mut c_uint
    ) |real|
        real(name, out, version, flags, status).map(|()| {
            // SAFETY: the driver has accepted both pointers.
            unsafe { lookup::replace(ALL, name, out, |out, version, flags| real(name, out, version, flags, &mut 0)) }
        });

    2000 fn cuInit(flags: c_uint) |real|
        devices::renumber_once().and_then(|()| real(flags));
    2000 fn cuDeviceGetName(name: *mut c_char, length: c_int, device: c_int) |real|
        // SAFETY: the driver has just written a string to that buffer.
        real(name, length, device).map(|()| unsafe { devices::add_numbers(name, length, device) });

    3020 fn cuDeviceTotalMem_v2(total: *mut usize, device: c_int) |real|
        // SAFETY: the driver has just written there.
        real(total, device).map(|()| unsafe { memory::adjust_info(None, total.as_mut()) });
    3020 fn cuMemGetInfo_v2(free: *mut usize, total: *mut usize) |real|
        // SAFETY: the driver has just written to those that are not null.
        real(free, total).map(|()| unsafe { memory::adjust_info(free.as_mut(), total.as_mut()) });

    3020 fn cuMemAlloc_v2(out: Out<u64>, bytes: usize) |real|
        memory::allocate(out, bytes, None, |out| real(out, bytes));
    3020 fn cuMemAllocPitch_v2(out: Out<u64>, pitch: Out<usize>, width: usize, height: usize, element: c_uint) |real|
        memory::allocate_pitched(out, pitch, (width, height, element), |out, pitch| {
            real(out, pitch, width, height, element)
        });
    6000 fn cuMemAllocManaged(out: Out<u64>, bytes: usize, flags: c_uint) |real|
        memory::count(out, bytes, |out| real(out, bytes, flags));
    11020 fn cuMemAllocAsync(out: Out<u64>, bytes: usize, stream: Stream) |real|
        memory::allocate(out, bytes, Some(Order { stream, pool: None }), |out| real(out, bytes, stream));
    11020 fn cuMemAllocAsync_ptsz(out: Out<u64>, bytes: usize, stream: Stream) |real|
        memory::allocate(out, bytes, Some(Order { stream: per_thread(stream), pool: None }), |out| {
            real(out, bytes, stream)
        });
    11020 fn cuMemAllocFromPoolAsync(out: Out<u64>, bytes: usize, pool: Pool, stream: Stream) |real|
        memory::allocate(out, bytes, Some(Order { stream, pool: Some(pool) }), |out| {
            real(out, bytes, pool, stream)
        });
    11020 fn cuMemAllocFromPoolAsync_ptsz(out: Out<u64>, bytes: usize, pool: Pool, stream: Stream) |real|
        memory::allocate(out, bytes, Some(Order { stream: per_thread(stream), pool: Some(pool) }), |out| {
            real(out, bytes, pool, stream)
        });

    3020 fn cuMemFree_v2(address: u64) |real|
        memory::free(address, None, || real(address));
    11020 fn cuMemFreeAsync(address: u64, stream: Stream) |real|
        memory::free(address, Some(stream), || real(address, stream));
    11020 fn cuMemFreeAsync_ptsz(address: u64, stream: Stream) |real|
        memory::free(address, Some(per_thread(stream)), || real(address, stream));

    10020 fn cuMemCreate(out: Out<Handle>, bytes: usize, properties: Option<&Properties>, flags: u64) |real|
        physical::create(out, bytes, properties, |out| real(out, bytes, properties, flags));
    11000 fn cuMemRetainAllocationHandle(out: Out<Handle>, address: u64) |real|
        physical::retain(out, address, |out| real(out, address));
    10020 fn cuMemRelease(handle: Handle) |real|
        physical::release(handle, || real(handle));
    10020 fn cuMemMap(address: u64, bytes: usize, offset: usize, handle: Handle, flags: u64) |real|
        physical::map(address, bytes, handle, || real(address, bytes, offset, handle, flags));
    10020 fn cuMemUnmap(address: u64, bytes: usize) |real|
        physical::unmap(address, bytes, || real(address, bytes));

    3020 fn cuArrayCreate_v2(out: Opaque, shape: Opaque) |real|
        real(out, shape).map(|()| notices::array());
    3020 fn cuArray3DCreate_v2(out: Opaque, shape: Opaque) |real|
        real(out, shape).map(|()| notices::array());
    5000 fn cuMipmappedArrayCreate(out: Opaque, shape: Opaque, levels: c_uint) |real|
        real(out, shape, levels).map(|()| notices::array());
    11040 fn cuGraphAddMemAllocNode(out: Opaque, graph: Opaque, after: Opaque, count: usize, node: Opaque) |real|
        real(out, graph, after, count, node).map(|()| notices::graph_memory());
    12020 fn cuGraphAddNode(out: Opaque, graph: Opaque, after: Opaque, count: usize, node: *mut c_uint) |real|
        // SAFETY: the driver has just read there.
        real(out, graph, after, count, node).map(|()| note_node(unsafe { node.as_ref() }));
    12030 fn cuGraphAddNode_v2(
        out: Opaque, graph: Opaque, after: Opaque, edges: Opaque, count: usize, node: *mut c_uint
    ) |real|
        // SAFETY: the driver has just read there.
        real(out, graph, after, edges, count, node).map(|()| note_node(unsafe { node.as_ref() }));
    13040 fn cuGraphAddNode_v3(
        out: Opaque, graph: Opaque, after: Opaque, edges: Opaque, count: usize, node: *mut c_uint
    ) |real|
        // SAFETY: the driver has just read there.
        real(out, graph, after, edges, count, node).map(|()| note_node(unsafe { node.as_ref() }));

    11020 fn cuMemPoolCreate(out: *mut Pool, properties: Option<&Properties>) |real|
        // SAFETY: the driver has just written there.
        real(out, properties).map(|()| unsafe { pools::locate(out, properties.map(|all| &all.location)) });
    13000 fn cuMemGetDefaultMemPool(out: *mut Pool, location: Option<&Location>, kind: c_uint) |real|
        // SAFETY: the driver has just written there.
        real(out, location, kind).map(|()| unsafe { pools::locate(out, location) });
    13000 fn cuMemGetMemPool(out: *mut Pool, location: Option<&Location>, kind: c_uint) |real|
        // SAFETY: the driver has just written there.
        real(out, location, kind).map(|()| unsafe { pools::locate(out, location) });
    11020 fn cuMemPoolGetAttribute(pool: Pool, attribute: c_uint, value: *mut u64) |real|
        // SAFETY: the driver has just written there.
        real(pool, attribute, value).map(|()| unsafe { pools::add_usage(pool, attribute, value) });
    11020 fn cuMemPoolSetAttribute(pool: Pool, attribute: c_uint, value: *mut c_void) |real|
        real(pool, attribute, value).map(|()| pools::reset_peak(pool, attribute));
    11020 fn cuMemPoolTrimTo(pool: Pool, keep: usize) |real|
        real(pool, keep).map(|()| memory::trim(keep));
}
