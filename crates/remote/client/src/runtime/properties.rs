//! `cudaDeviceProp`, whose layout differs between CUDA 12 and 13. Their headers call different symbols.

use gpulane_abi::error::{Error, Result, ensure};
use gpulane_remote_protocol::wire::put;

use crate::client;

/// A field is a `CUdevice_attribute` with these marks: it is a `size_t`; only CUDA 12 has it; only CUDA 13 has it.
const WIDE: u32 = 1 << 8;
const V12: u32 = 1 << 9;
const V13: u32 = 1 << 10;

/// The fields after `totalGlobalMem`.
#[rustfmt::skip]
const FIELDS: &[u32] = &[
    // sharedMemPerBlock to computeMode
    8 | WIDE, 12, 10, 11 | WIDE, 1, 2, 3, 4, 5, 6, 7, 13 | V12, 9 | WIDE, 75, 76, 14 | WIDE, 51 | WIDE, 15 | V12, 16,
    17 | V12, 18, 19, 20 | V12,
    // the largest textures
    21, 77, 69 | V12, 22, 23, 73, 74, 70, 71, 72, 45, 46, 24, 25, 26, 47, 48, 49, 52, 42, 43, 27, 28, 29, 53, 54,
    // the largest surfaces
    55, 56, 57, 58, 59, 60, 61, 62, 63, 64, 65, 66, 67, 68,
    // surfaceAlignment to localL1CacheSupported
    30 | WIDE, 31, 32, 33, 34, 50, 35, 40, 41, 36 | V12, 37, 38, 108, 39, 78, 79, 80,
    // sharedMemPerMultiprocessor to accessPolicyMaxWindowSize
    81 | WIDE, 82, 83, 84, 85, 86, 87 | V12, 88, 89, 90, 91, 95, 96 | V12, 97 | WIDE, 100, 101, 106, 109,
    // reservedSharedMemPerBlock to unifiedFunctionPointers
    111 | WIDE, 99, 112, 113, 114, 115, 116, 117, 118, 119, 121, 125, 120, 129,
    // deviceNumaConfig to hostNumaMultinodeIpcSupported
    130 | V13, 131 | V13, 133 | V13, 134 | V13, 139 | V13, 140 | V13, 143 | V13,
];

/// Fills a structure of `size` bytes, which lacks the fields with the mark `absent`.
fn describe(place: *mut u8, ordinal: i32, absent: u32, size: usize) -> Result {
    client::init().and_then(|_| ensure(!place.is_null(), Error::INVALID_VALUE))?;
    let device = client::device(ordinal)?;
    let (identity, mut bytes) = (&device.gpu.identity, device.gpu.identity.name.clone().into_bytes());
    bytes.truncate(255);
    bytes.resize(256, 0);
    // Windows' LUID and its mask lie between the two.
    put(&mut bytes, [identity.uuid, [0; 16]]);
    put(&mut bytes, identity.memory);
    for field in FIELDS.iter().filter(|field| *field & absent == 0) {
        let value = device.attribute(field % WIDE).unwrap_or(0);
        if field & WIDE == 0 {
            put(&mut bytes, value);
        } else {
            bytes.resize(bytes.len().next_multiple_of(8), 0);
            put(&mut bytes, value as u64);
        }
    }
    bytes.resize(size, 0);
    // SAFETY: the caller gave a structure of that size.
    unsafe { place.copy_from_nonoverlapping(bytes.as_ptr(), size) };
    Ok(())
}

exports! { super::status;
    fn cudaGetDeviceProperties(place: *mut u8, ordinal: i32) {
        describe(place, ordinal, V12, 1008)
    }
    fn cudaGetDeviceProperties_v2(place: *mut u8, ordinal: i32) {
        describe(place, ordinal, V13, 1032)
    }
}
