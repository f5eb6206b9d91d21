//! Regions, their keys, and puts, gets and atomics.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use gpulane::{Atomic, RawBuffer, Region, RemoteKey, Rights};

use crate::arguments::{choose, create, required};
use crate::endpoint::gpulane_endpoint_t;
use crate::options::{For, detect, gpulane_options_t, place, with_buffer};
use crate::process::is_exiting;
use crate::request::{gpulane_request_t, start};
use crate::status::{Result, call, destroy, gpulane_status_t, invalid};
use crate::stream::gpulane_stream_t;
use crate::worker::gpulane_worker_t;

/// Memory that peers can reach with its key, and that block tables are made of.
pub struct gpulane_region_t(pub(crate) Region<RawBuffer>);

/// What a peer needs to reach a region. It is plain data, to copy and send by any means. Its first `size` bytes are
/// those of a key in Rust or Python.
#[repr(C)]
pub struct gpulane_rkey_t {
    pub size: u32,
    pub bytes: [u8; 124],
}

/// What a region allows its peers.
#[repr(C)]
#[derive(Clone, Copy)]
pub enum gpulane_rights_t {
    GPULANE_RIGHTS_NONE = 0,
    GPULANE_RIGHTS_READ = 1,
    GPULANE_RIGHTS_WRITE = 2,
    GPULANE_RIGHTS_READ_WRITE = 3,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub enum gpulane_atomic_op_t {
    GPULANE_ATOMIC_ADD = 0,
    GPULANE_ATOMIC_AND = 1,
    GPULANE_ATOMIC_OR = 2,
    GPULANE_ATOMIC_XOR = 3,
    GPULANE_ATOMIC_SWAP = 4,
    GPULANE_ATOMIC_COMPARE_SWAP = 5,
}

use gpulane_atomic_op_t::*;
use gpulane_rights_t::*;

const RIGHTS: [(gpulane_rights_t, Rights); 4] = [
    (GPULANE_RIGHTS_NONE, Rights::NONE),
    (GPULANE_RIGHTS_READ, Rights::READ),
    (GPULANE_RIGHTS_WRITE, Rights::WRITE),
    (GPULANE_RIGHTS_READ_WRITE, Rights::READ_WRITE),
];

fn atomic<W: TryFrom<u64> + Copy>(
    op: MaybeUninit<gpulane_atomic_op_t>,
    words: [u64; 2],
) -> Result<Atomic<W>> {
    let narrow =
        |word: u64| W::try_from(word).map_err(|_| invalid(format_args!("{word:#x} does not fit the word")));
    let (operand, expected) = (narrow(words[0])?, narrow(words[1])?);
    let all = [
        (GPULANE_ATOMIC_ADD, Atomic::Add(operand)),
        (GPULANE_ATOMIC_AND, Atomic::And(operand)),
        (GPULANE_ATOMIC_OR, Atomic::Or(operand)),
        (GPULANE_ATOMIC_XOR, Atomic::Xor(operand)),
        (GPULANE_ATOMIC_SWAP, Atomic::Swap(operand)),
        (GPULANE_ATOMIC_COMPARE_SWAP, Atomic::CompareSwap { expected, new: operand }),
    ];
    choose(op, "op", &all)
}

impl gpulane_rkey_t {
    pub(crate) fn unpack(&self) -> Result<RemoteKey> {
        Ok(RemoteKey::from_bytes(self.bytes.get(..self.size as usize).unwrap_or(&self.bytes))?)
    }

    fn pack(key: RemoteKey) -> Self {
        let (packed, mut bytes) = (key.to_bytes(), [0; 124]);
        bytes[..packed.len()].copy_from_slice(&packed);
        Self { size: packed.len() as u32, bytes }
    }
}

/// Lets peers reach the buffer, and fills your optional `rkey`. The buffer stays yours to use, and must stay valid
/// until gpulane_deregister has ended. Nothing orders your accesses with the peers' but messages and notifications.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpulane_register(
    worker: Option<&gpulane_worker_t>,
    buffer: *mut c_void,
    size: usize,
    rights: MaybeUninit<gpulane_rights_t>,
    rkey: Option<&mut MaybeUninit<gpulane_rkey_t>>,
    region: Option<&mut *mut gpulane_region_t>,
) -> gpulane_status_t {
    call(|| {
        create(region, "region", || {
            let (worker, rights) = (required(worker, "worker")?, choose(rights, "rights", &RIGHTS)?);
            // SAFETY: the caller's promise.
            let region = worker.worker.register(unsafe { detect(buffer, size) }?, rights)?;
            rkey.map(|rkey| rkey.write(gpulane_rkey_t::pack(region.key())));
            Ok(gpulane_region_t(region))
        })
    })
}

/// Revokes the key and frees the handle. It ends once no peer and no batch can touch the buffer.
#[unsafe(no_mangle)]
pub extern "C" fn gpulane_deregister(
    region: Option<Box<gpulane_region_t>>,
    request: Option<&mut *mut gpulane_request_t>,
) -> gpulane_status_t {
    if is_exiting() {
        request.into_iter().for_each(|request| *request = std::ptr::null_mut());
        return destroy(region);
    }
    start(request, |request| region.map_or(Ok(()), |region| request.give(region.0.deregister())))
}

enum Access {
    Put,
    Get,
}

/// # Safety
/// As for the two functions that it is the body of.
#[inline(always)]
unsafe fn access(
    access: Access,
    endpoint: Option<&gpulane_endpoint_t>,
    buffer: *const c_void,
    size: usize,
    rkey: Option<&gpulane_rkey_t>,
    offset: usize,
    stream: gpulane_stream_t,
    options: *const gpulane_options_t,
    request: Option<&mut *mut gpulane_request_t>,
) -> gpulane_status_t {
    // SAFETY: the caller vouches for all.
    start(request, |request| unsafe {
        let (peer, key) = (&required(endpoint, "endpoint")?.0, required(rkey, "rkey")?.unpack()?);
        let options = gpulane_options_t::read(options, For::Access)?;
        let (at, notification) = (place(offset, options.remote_layout)?, options.notification()?);
        with_buffer!(options.buffer(buffer, size, stream)?, |buffer| request.give(
            match (access, notification) {
                (Access::Put, Some((tag, bytes))) => peer.put_notify(buffer, &key, at, tag, bytes),
                (Access::Put, None) => peer.put(buffer, &key, at),
                (Access::Get, Some((tag, bytes))) => peer.get_notify(buffer, &key, at, tag, bytes),
                (Access::Get, None) => peer.get(buffer, &key, at),
            }
        ))
    })
}

/// Writes the buffer `offset` bytes into the peer's region. Once it has ended, the bytes are there.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpulane_put(
    endpoint: Option<&gpulane_endpoint_t>,
    buffer: *const c_void,
    size: usize,
    rkey: Option<&gpulane_rkey_t>,
    offset: usize,
    stream: gpulane_stream_t,
    options: *const gpulane_options_t,
    request: Option<&mut *mut gpulane_request_t>,
) -> gpulane_status_t {
    // SAFETY: the caller's promise.
    unsafe { access(Access::Put, endpoint, buffer, size, rkey, offset, stream, options, request) }
}

/// Fills the buffer from `offset` bytes into the peer's region.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpulane_get(
    endpoint: Option<&gpulane_endpoint_t>,
    buffer: *mut c_void,
    size: usize,
    rkey: Option<&gpulane_rkey_t>,
    offset: usize,
    stream: gpulane_stream_t,
    options: *const gpulane_options_t,
    request: Option<&mut *mut gpulane_request_t>,
) -> gpulane_status_t {
    // SAFETY: the caller's promise.
    unsafe { access(Access::Get, endpoint, buffer, size, rkey, offset, stream, options, request) }
}

/// Changes an aligned word of 4 or 8 bytes in the peer's region, and its request's result has the earlier value. Both
/// numbers must fit the word, without a sign. `expected` is only for GPULANE_ATOMIC_COMPARE_SWAP.
#[unsafe(no_mangle)]
pub extern "C" fn gpulane_atomic(
    endpoint: Option<&gpulane_endpoint_t>,
    op: MaybeUninit<gpulane_atomic_op_t>,
    operand: u64,
    expected: u64,
    size: usize,
    rkey: Option<&gpulane_rkey_t>,
    offset: usize,
    request: Option<&mut *mut gpulane_request_t>,
) -> gpulane_status_t {
    start(request, |request| {
        let (peer, key) = (&required(endpoint, "endpoint")?.0, required(rkey, "rkey")?.unpack()?);
        match size {
            4 => request.give(peer.atomic(&key, offset, atomic::<u32>(op, [operand, expected])?)),
            8 => request.give(peer.atomic(&key, offset, atomic::<u64>(op, [operand, expected])?)),
            _ => Err(invalid(format_args!("`size` is {size}, but a word has 4 or 8 bytes"))),
        }
    })
}
