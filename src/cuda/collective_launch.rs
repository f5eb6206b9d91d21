//! Loading and launching the collectives' kernels. They are large, so only a process that has a team loads them.

use std::ffi::CStr;
use std::sync::OnceLock;

use super::collective_abi::{CollectiveJob, CombineJob};
use super::device::Device;
use super::driver::{CudaError, Opaque, out};
use super::kernels::{BLOCK, launch};
use super::per_device::PerDevice;
use super::stream::Stream;

/// A kernel of one GPU.
#[derive(Clone, Copy)]
pub(crate) struct Kernel<Job>(Opaque, std::marker::PhantomData<Job>);

impl Kernel<CombineJob> {
    /// The first call for a GPU waits for the kernels that run there.
    pub fn combine(device: &Device) -> Result<Self, CudaError> {
        static LOADED: PerDevice<OnceLock<Opaque>> = PerDevice::new();
        Self::load(device, LOADED.of(device), concat!(include_str!("combine.ptx"), "\0"), c"gpulane_combine")
    }
}

impl Kernel<CollectiveJob> {
    /// As [`combine`](Kernel::combine). It needs a GPU that can run plans.
    pub fn collective(device: &Device) -> Result<Self, CudaError> {
        static LOADED: PerDevice<OnceLock<Opaque>> = PerDevice::new();
        let image = concat!(include_str!("collective.ptx"), "\0");
        Self::load(device, LOADED.of(device), image, c"gpulane_collective")
    }
}

impl<Job> Kernel<Job> {
    fn load(device: &Device, loaded: &OnceLock<Opaque>, image: &str, name: &CStr) -> Result<Self, CudaError> {
        if loaded.get().is_none() {
            let (_current, _draining) = (device.enter()?, device.drain());
            // SAFETY: the image ends with a zero, the module is never unloaded, and `out` supplies the places.
            let function = unsafe {
                let module = out(|module| device.driver.cuModuleLoadData(module, image.as_ptr().cast()))?;
                out(|function| device.driver.cuModuleGetFunction(function, module, name.as_ptr()))?
            };
            loaded.get_or_init(|| function);
        }
        Ok(Self(*loaded.wait(), std::marker::PhantomData))
    }

    /// # Safety
    /// `stream` is in the primary context of the kernel's GPU, and all that `job` names stays valid for as long as it can run.
    pub unsafe fn launch(&self, stream: Stream, job: &mut Job, blocks: usize) -> Result<(), CudaError> {
        let (_current, parameters) = (stream.enter()?, &mut [std::ptr::from_mut(job).cast()]);
        // SAFETY: `Job` is the kernel's parameter, and the caller vouches for the rest.
        unsafe { launch(stream.device, self.0, (blocks as u32, 1), BLOCK as u32, stream.raw, parameters) }
    }
}
