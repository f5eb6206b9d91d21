//! A plan's windows, as a kernel's argument.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use cudarc::driver::{DeviceRepr, LaunchArgs, PushKernelArg};
use zerocopy::IntoBytes;

use super::live::Live;
use super::uses::Token;
use crate::cuda::Stream;
use crate::cuda::plan_abi::RawHandle;
use crate::{Result, process};

/// What a kernel takes as a `gpulane::DeviceHandle` of [`gpulane_device.cuh`](crate::DEVICE_HEADER), to put, get, signal and wait.
///
/// Make it with [`Plan::device_handle`](crate::Plan::device_handle), launch on that stream, and drop it. The plan's
/// mappings then last until those kernels have ended. If a launch is captured, they last as long as the graph. While the
/// handle exists, gpulane puts off its own frees.
pub struct DeviceHandle<'a> {
    live: &'a Live,
    /// It is borrowed for `'a`.
    stream: Stream,
    /// Whether it has been used outside a capture.
    has_run: AtomicBool,
    _token: Token,
}

// SAFETY: it is plain words, laid out as the header's `DeviceHandle`.
unsafe impl DeviceRepr for RawHandle {}

// SAFETY: it pushes what the kernel's parameter consists of, which outlives the launch's arguments.
unsafe impl<'a, 'b: 'a> PushKernelArg<&'b DeviceHandle<'_>> for LaunchArgs<'a> {
    fn arg(&mut self, handle: &'b DeviceHandle<'_>) -> &mut Self {
        self.arg(handle.for_launch())
    }
}

impl<'a> DeviceHandle<'a> {
    /// # Safety
    /// `stream` is alive for `'a`.
    pub(super) unsafe fn new(live: &'a Live, stream: Stream) -> Result<Self> {
        let uses = &live.for_use()?.uses;
        uses.join_capture(stream)?;
        Ok(Self { live, stream, has_run: false.into(), _token: uses.handle_token() })
    }

    fn for_launch(&self) -> &RawHandle {
        if !process::is_fork() && !self.live.owned().uses.join_capture(self.stream).unwrap_or(false) {
            self.has_run.store(true, Relaxed);
        }
        &self.live.launches.handle
    }

    /// The argument, for a launch that is not cudarc's. It needs an alignment of 8 bytes. Call this again for each launch,
    /// which is how a capture comes to keep the plan.
    pub fn as_bytes(&self) -> &[u8] {
        self.for_launch().as_bytes()
    }
}

impl Drop for DeviceHandle<'_> {
    fn drop(&mut self) {
        if !process::is_fork() {
            self.live.owned().uses.follow_kernels(self.stream, *self.has_run.get_mut());
        }
    }
}

opaque_debug!(DeviceHandle<'_>);
