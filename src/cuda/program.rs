//! Loading a user's PTX, and launching its kernels with checked parameters.

use std::ffi::{CStr, CString, c_void};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use smallvec::SmallVec;

use super::device::Device;
use super::driver::{CudaError, Opaque, code, out};
use super::timeline::OwnedStream;
use super::{memory, reclaim};
use crate::{Error, Result};

/// `CU_JIT_ERROR_LOG_BUFFER` and `CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES`.
const LOG_OPTIONS: [u32; 2] = [5, 6];
/// `CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES`, and what a kernel may use without setting it.
const SHARED_LIMIT: u32 = 8;
const DEFAULT_SHARED_LIMIT: u32 = 48 << 10;

pub(crate) struct Module {
    device: &'static Device,
    raw: Opaque,
}

fn c_string(text: &str, what: &str) -> Result<CString> {
    CString::new(text).map_err(|_| Error::invalid(format!("{what} has a NUL byte")))
}

impl Module {
    pub fn load(device: &'static Device, ptx: &str) -> Result<Self> {
        // The driver would take other bytes for a binary, and trust the sizes in its header.
        if !ptx.trim_ascii_start().starts_with(['.', '/', '#']) {
            return Err(Error::invalid("it is not PTX, which begins with a comment or a directive"));
        }
        let (image, _current) = (c_string(ptx, "the PTX")?, device.enter()?);
        let (mut log, _draining) = ([0u8; 2048], device.drain());
        let mut values = [log.as_mut_ptr() as usize, log.len() - 1];
        // SAFETY: the image ends with a zero, the log is as long as the driver is told, and `out` supplies the place.
        let loaded = out(|module| unsafe {
            device.driver.cuModuleLoadDataEx(
                module,
                image.as_ptr(),
                2,
                LOG_OPTIONS.as_ptr(),
                values.as_mut_ptr(),
            )
        });
        let log = CStr::from_bytes_until_nul(&log).unwrap_or_default().to_string_lossy();
        match loaded {
            Ok(raw) => Ok(Self { device, raw }),
            Err(error) if log.trim().is_empty() => Err(error.into()),
            Err(error) => Err(Error::invalid(format!("{error}: {}", log.trim()))),
        }
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        let (driver, raw) = (self.device.driver, self.raw);
        // SAFETY: the module is unloaded once. The driver first waits for the kernels that are queued.
        let unload = move || unsafe { driver.cuModuleUnload(raw) };
        reclaim::run_or_defer(memory::release(self.device, unload));
    }
}

/// The blocks and threads of a launch, and each block's bytes of dynamic shared memory.
pub(crate) type Shape = ([u32; 3], [u32; 3], u32);

/// A kernel's parameters. Each starts on a 16-byte boundary, which suits any alignment.
#[derive(Default)]
pub(crate) struct Parameters {
    words: SmallVec<[u128; 6]>,
    sizes: SmallVec<[usize; 6]>,
}

impl Parameters {
    pub fn push(&mut self, value: &[u8]) {
        let start = self.words.len();
        self.words.resize(start + value.len().div_ceil(size_of::<u128>()), 0);
        bytemuck::cast_slice_mut(&mut self.words[start..])[..value.len()].copy_from_slice(value);
        self.sizes.push(value.len());
    }
}

pub(crate) struct Kernel {
    pub name: Arc<str>,
    module: Arc<Module>,
    raw: Opaque,
    sizes: Vec<usize>,
    shared_limit: AtomicU32,
}

impl Kernel {
    pub fn find(module: &Arc<Module>, name: &str) -> Result<Self> {
        let (driver, _current) = (module.device.driver, module.device.enter()?);
        let query = driver.parameter_query().ok_or_else(|| {
            Error::invalid("checking a kernel's parameters needs a driver for CUDA 12.4 or later")
        })?;
        let symbol = c_string(name, "the name")?;
        // SAFETY: the module is loaded, the name ends with a zero, and `out` supplies the place for the result.
        let raw =
            out(|function| unsafe { driver.cuModuleGetFunction(function, module.raw, symbol.as_ptr()) })?;
        let mut sizes = Vec::new();
        loop {
            let mut size = 0;
            // SAFETY: the function is loaded, and both are valid places for a result.
            match unsafe { query(raw, sizes.len(), &mut 0, &mut size) } {
                0 => sizes.push(size),
                code::INVALID_VALUE => break,
                code => return Err(CudaError::Call { call: "cuFuncGetParamInfo", code }.into()),
            }
        }
        Ok(Self {
            name: name.into(),
            module: module.clone(),
            raw,
            sizes,
            shared_limit: DEFAULT_SHARED_LIMIT.into(),
        })
    }

    /// # Safety
    /// With these parameters, the kernel touches no memory that the host relies on.
    pub unsafe fn launch(&self, stream: &OwnedStream, shape: Shape, parameters: &Parameters) -> Result<()> {
        // The driver reads as much as the kernel declares.
        if self.sizes[..] != parameters.sizes[..] {
            return Err(Error::invalid(format!(
                "it takes parameters of {:?} bytes, but was given {:?}",
                self.sizes, parameters.sizes
            )));
        }
        let mut rest = &parameters.words[..];
        let mut next = |size: &usize| {
            let pointer = rest.as_ptr().cast_mut().cast();
            rest = &rest[size.div_ceil(size_of::<u128>())..];
            pointer
        };
        let mut pointers: SmallVec<[*mut c_void; 8]> = self.sizes.iter().map(&mut next).collect();
        let (driver, _current) = (self.module.device.driver, self.module.device.enter()?);
        let ([gx, gy, gz], [bx, by, bz], shared) = shape;
        if shared > self.shared_limit.load(Ordering::Relaxed) {
            // SAFETY: the function is loaded.
            unsafe {
                driver.cuFuncSetAttribute(self.raw, SHARED_LIMIT, shared.try_into().unwrap_or(i32::MAX))
            }?;
            self.shared_limit.store(shared, Ordering::Relaxed);
        }
        // SAFETY: the stream is borrowed for this call.
        let (stream, list, extra) =
            (unsafe { stream.get() }.raw, pointers.as_mut_ptr(), std::ptr::null_mut());
        // SAFETY: each pointer leads to as many bytes as its parameter has; the caller vouches for the kernel.
        Ok(unsafe { driver.cuLaunchKernel(self.raw, gx, gy, gz, bx, by, bz, shared, stream, list, extra) }?)
    }
}
