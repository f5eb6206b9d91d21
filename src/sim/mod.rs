//! Running a program's own kernels on the simulated driver.
//!
//! Under `gpulane sim` no PTX runs. A launch runs the kernel's *twin* instead: a function that does on the CPU what the
//! whole grid would, in the stream's order. On a real driver twins are ignored, so a program can always add them.
//!
//! ```
//! // extern "C" __global__ void scale(float *values, unsigned count, float factor)
//! gpulane::sim::add_twin("scale", |launch| {
//!     let (values, count, factor) = (launch.arg(0)?, launch.arg::<u32>(1)?, launch.arg::<f32>(2)?);
//!     let scaled: Vec<f32> = launch.read::<f32>(values, count as usize)?.iter().map(|value| value * factor).collect();
//!     launch.write(values, &scaled)
//! })?;
//! # Ok::<(), gpulane::Error>(())
//! ```

mod window;

use std::ffi::CString;
use std::panic::{AssertUnwindSafe, catch_unwind};

use bytemuck::Pod;
pub use window::{Status, Window};

use crate::cuda::twin::{self, RawLaunch};
use crate::{Error, Result};

/// `CUDA_ERROR_LAUNCH_FAILED`.
const LAUNCH_FAILED: u32 = 719;

/// Whether this process's CUDA driver is the simulated one.
pub fn is_simulated() -> bool {
    twin::is_simulated()
}

/// Has this process's launches of the kernel with this name, as the PTX spells it, run `twin`. It replaces an earlier one.
///
/// If the twin fails or panics, the cause goes to standard error and the context faults with `CUDA_ERROR_LAUNCH_FAILED`,
/// as after a bad kernel. Like a stream's callback, it must not call CUDA.
pub fn add_twin(name: &str, twin: impl Fn(&Launch<'_>) -> Result<()> + Send + Sync + 'static) -> Result<()> {
    let entry =
        CString::new(name).map_err(|_| Error::invalid(format!("{name:?} cannot be a kernel's name")))?;
    let name = name.to_owned();
    let run = move |launch: &RawLaunch| {
        let report = |error: &Error| eprintln!("the twin of the kernel {name} failed: {error}");
        match catch_unwind(AssertUnwindSafe(|| twin(&Launch(launch)).inspect_err(report))) {
            Ok(Ok(())) => 0,
            _ => LAUNCH_FAILED,
        }
    };
    twin::add(&entry, Box::new(run));
    Ok(())
}

/// What a twin sees of its launch. Each access is checked as the GPU would check it.
pub struct Launch<'a>(&'a RawLaunch);

impl Launch<'_> {
    /// The blocks in each dimension.
    pub fn grid(&self) -> [u32; 3] {
        self.0.grid
    }

    /// A block's threads in each dimension.
    pub fn block(&self) -> [u32; 3] {
        self.0.block
    }

    /// An argument, counting from 0. A pointer is a `u64`.
    pub fn arg<T: Pod>(&self, index: usize) -> Result<T> {
        let bytes =
            self.0.arg(index).ok_or_else(|| Error::invalid(format!("the kernel has no argument {index}")))?;
        bytemuck::try_pod_read_unaligned(bytes).map_err(|_| {
            Error::invalid(format!("argument {index} has {} bytes, not {}", bytes.len(), size_of::<T>()))
        })
    }

    /// The `count` elements at `address`.
    pub fn read<T: Pod>(&self, address: u64, count: usize) -> Result<Vec<T>> {
        let refused = || illegal::<T>("read", address, count);
        let mut items = bytemuck::try_zeroed_vec(count).map_err(|()| refused())?;
        let is_read = is_aligned::<T>(address) && self.0.read(address, bytemuck::cast_slice_mut(&mut items));
        if is_read { Ok(items) } else { Err(refused()) }
    }

    /// Stores `items` at `address`. Write only what the kernel writes: a transfer may be filling the bytes beside them.
    pub fn write<T: Pod>(&self, address: u64, items: &[T]) -> Result<()> {
        let is_written = is_aligned::<T>(address) && self.0.write(address, bytemuck::cast_slice(items));
        if is_written { Ok(()) } else { Err(illegal::<T>("write", address, items.len())) }
    }
}

fn is_aligned<T>(address: u64) -> bool {
    address.is_multiple_of(align_of::<T>() as u64)
}

fn illegal<T>(access: &str, address: u64, count: usize) -> Error {
    let size = size_of::<T>();
    Error::invalid(format!("a kernel cannot {access} {count} elements of {size} bytes at {address:#x}"))
}

opaque_debug!(Launch<'_>);
