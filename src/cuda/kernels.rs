//! Loading and launching the kernels of `kernels.cu` and `waiting_kernels.cu`.

use std::ffi::{CStr, c_void};
use std::sync::OnceLock;

use super::device::Device;
use super::driver::{CudaError, Opaque, RawStream, out};
use super::per_device::PerDevice;
use super::plan_abi::Phase;

const PTX: &str = concat!(include_str!("kernels.ptx"), "\0");
const WAITING_PTX: &str = concat!(include_str!("waiting_kernels.ptx"), "\0");
const COMPUTE_CAPABILITY_MAJOR: u32 = 75;
/// Threads in a block. It equals the copy kernel's `__launch_bounds__`.
pub(super) const BLOCK: u64 = 256;
/// Each thread keeps four 16-byte loads in flight.
pub(super) const BYTES_PER_THREAD: u64 = 64;
/// More blocks than this did not raise the bandwidth of an H200.
const MAX_BLOCKS: u64 = 4096;
/// Replaces it if there is a table, from which each block must first read its piece over PCIe.
const MAX_TABLE_BLOCKS: u64 = 256;
/// Pieces that fit in the kernel's parameters.
pub(super) const INLINE_PIECES: usize = 4;

/// One contiguous copy.
#[repr(C)]
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Piece {
    pub src: u64,
    pub dst: u64,
    pub len: u64,
}

/// One atomic operation, and afterwards its result.
#[repr(C)]
#[derive(Debug, Clone, Copy)]
pub(crate) struct AtomicEntry {
    pub address: u64,
    pub value: u64,
    pub compare: u64,
    pub operation: u32,
    pub bytes: u32,
}

/// The values of `operation`, which are also on the wire.
impl AtomicEntry {
    pub const ADD: u32 = 0;
    pub const AND: u32 = 1;
    pub const OR: u32 = 2;
    pub const XOR: u32 = 3;
    pub const SWAP: u32 = 4;
    pub const COMPARE_SWAP: u32 = 5;
}

#[repr(C)]
struct CopyParameters {
    table: u64,
    finished: u64,
    flag: u64,
    sequence: u32,
    count: u32,
    team_log2: u32,
    release_value: u32,
    release: u64,
    first: [Piece; INLINE_PIECES],
}

/// The stream of a launch, and how the launch reports its end without a driver call.
#[derive(Clone, Copy)]
pub(super) struct LaunchSignal {
    pub stream: RawStream,
    /// A word of GPU memory in which the blocks count how many of them have finished.
    pub counter: u64,
    /// A word of pinned memory, to which the last block writes `sequence`.
    pub flag: u64,
    pub sequence: u32,
    /// The address and value that release a waiting stream. A copy writes them just before `flag`.
    pub release: Option<(u64, u32)>,
}

#[derive(Clone, Copy)]
pub(super) struct Kernels {
    copy: Opaque,
    copy_strided: Opaque,
    atomics: Opaque,
    /// These two are null before Volta.
    plan: Opaque,
    resident: Opaque,
}

static KERNELS: PerDevice<OnceLock<Kernels>> = PerDevice::new();

impl Kernels {
    #[inline]
    pub fn are_loaded(device: &Device) -> bool {
        KERNELS.of(device).get().is_some()
    }

    /// Loads them on first use. `device` must be current.
    pub fn of(device: &Device) -> Result<Self, CudaError> {
        if let Some(&kernels) = KERNELS.of(device).get() {
            return Ok(kernels);
        }
        let driver = device.driver;
        // SAFETY: the image ends with a zero, and `out` supplies the place for the result.
        let load =
            |image: &str| out(|module| unsafe { driver.cuModuleLoadData(module, image.as_ptr().cast()) });
        // SAFETY: the module is never unloaded.
        let find =
            |module, name: &CStr| out(|f| unsafe { driver.cuModuleGetFunction(f, module, name.as_ptr()) });
        let has_volta = driver.attribute(driver.device(device.ordinal)?, COMPUTE_CAPABILITY_MAJOR)? >= 7;
        let (module, waiting) = (load(PTX)?, has_volta.then(|| load(WAITING_PTX)).transpose()?);
        let kernels = Self {
            copy: find(module, c"gpulane_copy")?,
            copy_strided: find(module, c"gpulane_copy_strided")?,
            atomics: find(module, c"gpulane_atomics")?,
            plan: waiting.map_or(Ok(0), |module| find(module, c"gpulane_plan"))?,
            resident: waiting.map_or(Ok(0), |module| find(module, c"gpulane_resident"))?,
        };
        Ok(*KERNELS.of(device).get_or_init(|| kernels))
    }

    /// Whether there are the kernels that wait.
    pub fn can_wait(self) -> bool {
        self.plan != 0
    }

    /// # Safety
    /// `device` is current. The stream is alive, and what the phase names stays valid for as long as it can run.
    pub unsafe fn plan(
        self,
        device: &Device,
        mut phase: Phase,
        blocks: u32,
        stream: RawStream,
    ) -> Result<(), CudaError> {
        // SAFETY: the caller vouches for the parameters.
        unsafe {
            launch(device, self.plan, (blocks, 1), BLOCK as u32, stream, &mut [(&raw mut phase).cast()])
        }
    }

    /// # Safety
    /// `device` is current. `parameters` is that kernel's structure, and its memory is never freed.
    pub unsafe fn resident<P>(
        self,
        device: &Device,
        mut parameters: P,
        stream: RawStream,
    ) -> Result<(), CudaError> {
        // SAFETY: the caller vouches for the parameters.
        unsafe {
            launch(device, self.resident, (1, 1), BLOCK as u32, stream, &mut [(&raw mut parameters).cast()])
        }
    }

    /// Launches a copy of `pieces`, which the kernel reads in place if there are more than [`INLINE_PIECES`].
    ///
    /// # Safety
    /// `device` is current and reaches every piece, and the table if it is read, until the flag is written.
    pub unsafe fn copy(
        self,
        device: &Device,
        pieces: &[Piece],
        longest: u64,
        signal: LaunchSignal,
    ) -> Result<(), CudaError> {
        let (team, grid) = shape(pieces.len() as u64, longest);
        let (release, release_value) = signal.release.unwrap_or_default();
        let mut parameters = CopyParameters {
            table: 0,
            finished: signal.counter,
            flag: signal.flag,
            sequence: signal.sequence,
            count: pieces.len() as u32,
            team_log2: team.ilog2(),
            release_value,
            release,
            first: Default::default(),
        };
        match parameters.first.get_mut(..pieces.len()) {
            Some(first) => first.copy_from_slice(pieces),
            None => parameters.table = pieces.as_ptr() as u64,
        }
        let list = &mut [(&raw mut parameters).cast()];
        // SAFETY: the parameters are those of the kernel; the caller vouches for the memory.
        unsafe { launch(device, self.copy, grid, BLOCK as u32, signal.stream, list) }
    }

    /// Launches the strided copy.
    ///
    /// # Safety
    /// `device` is current. `parameters` is that kernel's structure, and its memory stays valid until the flag is written.
    pub unsafe fn copy_strided<P>(
        self,
        device: &Device,
        mut parameters: P,
        blocks: u32,
        stream: RawStream,
    ) -> Result<(), CudaError> {
        let list = &mut [(&raw mut parameters).cast()];
        // SAFETY: the caller vouches for the parameters.
        unsafe { launch(device, self.copy_strided, (blocks, 1), BLOCK as u32, stream, list) }
    }

    /// Launches the `count` atomics at `list`.
    ///
    /// # Safety
    /// `device` is current and reaches the list and each word until the flag is written.
    pub unsafe fn atomics(
        self,
        device: &Device,
        mut list: u64,
        mut count: u32,
        mut signal: LaunchSignal,
    ) -> Result<(), CudaError> {
        let parameters = &mut [
            (&raw mut list).cast(),
            (&raw mut count).cast(),
            (&raw mut signal.flag).cast(),
            (&raw mut signal.sequence).cast(),
        ];
        // SAFETY: the parameters are those of the kernel; the caller vouches for the memory.
        unsafe { launch(device, self.atomics, (1, 1), 1, signal.stream, parameters) }
    }
}

/// # Safety
/// `device` is current, `kernel` and `stream` are alive, and `parameters` points to what the kernel takes.
pub(super) unsafe fn launch(
    device: &Device,
    kernel: Opaque,
    (x, y): (u32, u32),
    block: u32,
    stream: RawStream,
    parameters: &mut [*mut c_void],
) -> Result<(), CudaError> {
    let (parameters, extra) = (parameters.as_mut_ptr(), std::ptr::null_mut());
    // SAFETY: the caller passes what the kernel takes.
    unsafe { device.driver.cuLaunchKernel(kernel, x, y, 1, block, 1, 1, 0, stream, parameters, extra) }
}

/// Chooses the team, which is the number of a block's threads that copy one piece together, and the grid.
///
/// The grid's x runs over the pieces and its y over the parts of a piece. It has no more blocks than the work can use.
fn shape(count: u64, longest: u64) -> (u64, (u32, u32)) {
    let threads = longest.div_ceil(BYTES_PER_THREAD);
    let team = threads.next_power_of_two().clamp(4, BLOCK);
    let across = (count * team).div_ceil(BLOCK);
    let most = if count > INLINE_PIECES as u64 { MAX_TABLE_BLOCKS } else { MAX_BLOCKS };
    let parts = threads.div_ceil(team).clamp(1, (most / across).max(1));
    (team, (across as u32, parts as u32))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn small_work_takes_few_blocks_and_large_work_a_bounded_number() {
        assert_eq!(shape(1, 8).1, (1, 1));
        assert_eq!(shape(256, 8).1, (4, 1));
        assert_eq!(shape(1, 1 << 20).1, (1, 64));
        assert_eq!(shape(256, 1 << 20).1, (256, 1));
    }
}
