//! Frames, and the values in them. Both ends are little-endian and have 64-bit pointers.

use std::io::{self, Read};

use bytemuck::{Pod, Zeroable};
use gpulane_abi::error::{Error, Result, ensure};

const _: () = assert!(cfg!(all(target_endian = "little", target_pointer_width = "64")));

/// The bytes of a copy in one call.
pub const CHUNK: usize = 1 << 20;
/// The same, while the program itself may be holding a stream. The driver queues only about a thousand commands behind
/// one, and the call that would release it must still get through.
pub const HELD_CHUNK: usize = 16 << 20;
/// The largest module.
pub const MAX_IMAGE: usize = 1 << 30;
/// It has room for the largest module.
const MAX_BODY: usize = MAX_IMAGE + CHUNK;
/// Memory is mapped in multiples of this.
pub const GRANULE: u64 = 2 << 20;
/// A cuBLAS status travels as a `CUresult` with this added.
pub const BLAS_STATUS: u32 = 1 << 16;

/// What starts each frame.
#[repr(C)]
#[derive(Debug, Clone, Copy, Default, PartialEq, Pod, Zeroable)]
pub struct Header {
    /// Of the body.
    pub len: u32,
    /// A call's [`Id`](crate::Id), or a [`Notice`].
    pub kind: u32,
    /// A call's context, or 0. For a notice, see its kind.
    pub subject: u32,
    /// What the reply or answer will repeat. A call that wants no reply has 0.
    pub ticket: u32,
}

/// What a session tells its client. An errand is something that a stream needs of the client's process.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Notice {
    /// The subject is the call's result, and the body its outputs.
    Reply,
    /// A queued call failed in the context `subject`. The body is its id and its result.
    Failed,
    /// The body is the bytes for the errand `subject`.
    Data,
    /// A stream waits for the answer to the errand `subject`.
    Ask,
    /// The errand `subject` will not come again.
    Release,
    /// The body is what the driver printed to the descriptor `subject`.
    Print,
    /// The session is alive.
    Beat,
}

impl Notice {
    /// By number.
    pub const ALL: &[Self] =
        &[Self::Reply, Self::Failed, Self::Data, Self::Ask, Self::Release, Self::Print, Self::Beat];
}

/// Appends a whole frame.
pub fn put_frame(bytes: &mut Vec<u8>, kind: u32, subject: u32, ticket: u32, body: &[u8]) {
    put(bytes, Header { len: body.len() as u32, kind, subject, ticket });
    bytes.extend_from_slice(body);
}

/// Reads the next frame. `body` grows only as bytes arrive.
pub fn read_frame(input: &mut impl Read, body: &mut Vec<u8>) -> io::Result<Header> {
    let mut header = Header::default();
    input.read_exact(bytemuck::bytes_of_mut(&mut header))?;
    if header.len as usize > MAX_BODY {
        return Err(io::Error::new(io::ErrorKind::InvalidData, "it sent a frame that is too long"));
    }
    body.clear();
    body.shrink_to(2 * CHUNK);
    if input.take(header.len.into()).read_to_end(body)? < header.len as usize {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    Ok(header)
}

/// Appends a value.
pub fn put(bytes: &mut Vec<u8>, value: impl Pod) {
    bytes.extend_from_slice(bytemuck::bytes_of(&value));
}

/// Appends bytes after their length.
pub fn put_bytes(bytes: &mut Vec<u8>, value: &[u8]) {
    put(bytes, value.len() as u32);
    bytes.extend_from_slice(value);
}

/// What is left of a body.
pub struct Reader<'a>(pub &'a [u8]);

impl<'a> Reader<'a> {
    fn split(&mut self, len: usize) -> Result<&'a [u8]> {
        self.0.split_off(..len).ok_or(Error::INVALID_VALUE)
    }

    /// Undoes [`put`].
    pub fn take<T: Pod>(&mut self) -> Result<T> {
        self.split(size_of::<T>()).map(bytemuck::pod_read_unaligned)
    }

    /// Undoes [`put_bytes`].
    pub fn bytes(&mut self) -> Result<&'a [u8]> {
        let len: u32 = self.take()?;
        self.split(len as usize)
    }

    /// Takes all that is left, as values of one type.
    pub fn all<T: Pod>(&mut self) -> Result<Vec<T>> {
        ensure(self.0.len().is_multiple_of(size_of::<T>()), Error::INVALID_VALUE)?;
        Ok(bytemuck::pod_collect_to_vec(std::mem::take(&mut self.0)))
    }
}

/// One side of a copy.
#[repr(C)]
#[derive(Debug, Clone, Copy, Pod, Zeroable)]
pub struct Rows {
    /// Of the first row.
    pub address: u64,
    /// In bytes.
    pub width: usize,
    /// How many.
    pub height: usize,
    /// From the start of one to that of the next.
    pub pitch: usize,
}

impl Rows {
    /// Contiguous bytes.
    pub fn flat(address: u64, len: usize) -> Self {
        Self { address, width: len, height: 1, pitch: len }
    }

    /// Without the gaps.
    pub fn bytes(&self) -> usize {
        self.width.saturating_mul(self.height)
    }

    /// With the gaps.
    pub fn extent(&self) -> usize {
        crate::sizes::extent(self.width, self.height, self.pitch)
    }

    /// Whether no row overlaps the next.
    pub fn is_valid(&self) -> bool {
        self.height <= 1 || self.width <= self.pitch
    }

    /// Where each starts.
    pub fn starts(self) -> impl Iterator<Item = u64> {
        (0..self.height).map(move |row| self.address + (row * self.pitch) as u64)
    }
}

/// `CUlaunchAttribute`, which `cudaLaunchAttribute` equals.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct LaunchAttribute {
    /// `CUlaunchAttributeID`, and padding.
    pub id: [u32; 2],
    /// A union.
    pub value: [u64; 8],
}

impl LaunchAttribute {
    /// `CU_LAUNCH_ATTRIBUTE_COOPERATIVE`.
    pub const COOPERATIVE: u32 = 2;

    /// How many bytes of the union it uses, unless they hold a handle or their meaning is unknown.
    pub fn size(&self) -> Option<usize> {
        match self.id[0] {
            0 => Some(0),
            1 => Some(28),
            4 | 11 => Some(12),
            9 => Some(2),
            2 | 3 | 5 | 6 | 8 | 10 | 14 | 16 => Some(4),
            _ => None,
        }
    }
}

/// Whether a `CUjit_option`'s value is a number that the compiler reads.
pub fn is_plain_jit_option(option: u64) -> bool {
    matches!(option, 0 | 1 | 7..=14 | 16 | 29..=34)
}

/// The settings of a cuBLAS handle. They stay on the client, and go with each call.
#[repr(C)]
#[derive(Clone, Copy, Default, PartialEq, Pod, Zeroable)]
pub struct BlasSettings {
    /// As the program named it, on the client.
    pub stream: u64,
    /// Its address and size, or [`Self::DEFAULT_WORKSPACE`].
    pub workspace: [u64; 2],
    /// `cublasPointerMode_t`, `cublasMath_t`, `cublasAtomicsMode_t` and the target count of multiprocessors.
    pub modes: [u32; 4],
}

impl BlasSettings {
    /// cuBLAS's own.
    pub const DEFAULT_WORKSPACE: [u64; 2] = [0, u64::MAX];
}

/// `CUBLASLT_MATMUL_DESC_POINTER_MODE`.
pub const LT_POINTER_MODE: u32 = 2;
/// Later attributes of a cuBLASLt operation point into the host's memory, or are unknown.
pub const LT_LAST_ATTRIBUTE: u32 = 37;

/// Whether `alpha` and `beta` are in GPU memory, by `cublasLtPointerMode_t`, which extends `cublasPointerMode_t`.
pub fn scalars_on_device(mode: u32) -> [bool; 2] {
    [mode != 0, matches!(mode, 1 | 2)]
}
