//! A plan's windows, as a kernel's argument.

use cudarc::driver::{CudaStream, DeviceRepr};
use zerocopy::IntoBytes;

use super::live::Live;
use super::uses::Token;
use crate::cuda::Stream;
use crate::cuda::plan_abi::RawHandle;
use crate::{Result, process};

/// What a kernel takes as a `gpulane::Handle` of [`gpulane_device.cuh`](crate::DEVICE_HEADER), to put, get, signal and wait.
///
/// Make it with [`Plan::device_handle`](crate::Plan::device_handle), launch on that stream, and drop it. The plan's
/// mappings then last until those kernels have ended. If it is made or dropped while the stream is capturing, they last
/// as long as the graph. Launching is unsafe as always: a copy of the handle is not valid in any other launch.
#[repr(C)]
pub struct DeviceHandle<'a> {
    /// It comes first, since a launch reads the argument from the address of the whole.
    raw: RawHandle,
    live: &'a Live,
    stream: &'a CudaStream,
    _token: Token,
}

// SAFETY: it begins with what the kernel's parameter consists of.
unsafe impl DeviceRepr for DeviceHandle<'_> {}

impl<'a> DeviceHandle<'a> {
    pub(super) fn new(live: &'a Live, stream: &'a CudaStream, on: Stream) -> Result<Self> {
        let uses = &live.for_use()?.uses;
        on.keep_in_graph(|| uses.token())?;
        Ok(Self { raw: live.launches.handle, live, stream, _token: uses.token() })
    }

    /// The argument, for a launch that is not cudarc's. It needs an alignment of 8 bytes.
    pub fn as_bytes(&self) -> &[u8] {
        self.raw.as_bytes()
    }
}

impl Drop for DeviceHandle<'_> {
    fn drop(&mut self) {
        // SAFETY: the handle borrows the stream.
        if let Some(Ok(stream)) = (!process::is_fork()).then(|| unsafe { Stream::of(self.stream) }) {
            self.live.owned().uses.follow_kernels(stream);
        }
    }
}

opaque_debug!(DeviceHandle<'_>);
