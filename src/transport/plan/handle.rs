//! A plan's windows, as a kernel's argument.

use cudarc::driver::{CudaStream, DeviceRepr, LaunchArgs, PushKernelArg};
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
pub struct DeviceHandle<'a> {
    live: &'a Live,
    stream: &'a CudaStream,
    began_in_capture: bool,
    _token: Token,
}

// SAFETY: it is plain words, laid out as the header's `Handle`.
unsafe impl DeviceRepr for RawHandle {}

// SAFETY: it pushes what the kernel's parameter consists of, which outlives the launch's arguments.
unsafe impl<'a, 'b: 'a> PushKernelArg<&'b DeviceHandle<'_>> for LaunchArgs<'a> {
    fn arg(&mut self, handle: &'b DeviceHandle<'_>) -> &mut Self {
        self.arg(&handle.live.launches.handle)
    }
}

impl<'a> DeviceHandle<'a> {
    pub(super) fn new(live: &'a Live, stream: &'a CudaStream, on: Stream) -> Result<Self> {
        let uses = &live.for_use()?.uses;
        let began_in_capture = on.keep_in_graph(|| uses.token())?;
        Ok(Self { live, stream, began_in_capture, _token: uses.token() })
    }

    /// The argument, for a launch that is not cudarc's. It needs an alignment of 8 bytes.
    pub fn as_bytes(&self) -> &[u8] {
        self.live.launches.handle.as_bytes()
    }
}

impl Drop for DeviceHandle<'_> {
    fn drop(&mut self) {
        // SAFETY: the handle borrows the stream.
        if let Some(Ok(stream)) = (!process::is_fork()).then(|| unsafe { Stream::of(self.stream) }) {
            self.live.owned().uses.follow_kernels(stream, self.began_in_capture);
        }
    }
}

opaque_debug!(DeviceHandle<'_>);
