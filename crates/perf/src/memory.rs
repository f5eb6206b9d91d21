//! Buffers of each kind, as the exercises need them.

use anyhow::{Context as _, Result, bail};
use gpulane::cudarc::driver::{CudaSlice, DevicePtrMut};
use gpulane::{Context, DeviceBuffer, Layout, MemoryKind, PinnedBuffer, RecvBuffer, Scattered, SharedBuffer};

use crate::case::Memory;
use crate::kernels::Step;

/// A buffer whose bytes the host can set and check.
pub trait Bytes: RecvBuffer {
    /// The bytes are in place when it returns.
    fn write(&mut self, offset: usize, from: &[u8]) -> Result<()>;
    fn read(&self, offset: usize, into: &mut [u8]) -> Result<()>;

    /// Queues the kernel on the buffer's stream.
    fn compute(&mut self, _: &Step) -> Result<()> {
        bail!("a kernel needs GPU memory")
    }
}

macro_rules! host_bytes {
    ($($buffer:ty),*) => {$(
        impl Bytes for $buffer {
            fn write(&mut self, offset: usize, from: &[u8]) -> Result<()> {
                self[offset..][..from.len()].copy_from_slice(from);
                Ok(())
            }

            fn read(&self, offset: usize, into: &mut [u8]) -> Result<()> {
                into.copy_from_slice(&self[offset..][..into.len()]);
                Ok(())
            }
        }
    )*};
}

macro_rules! gpu_bytes {
    ($($buffer:ty),*) => {$(
        impl Bytes for $buffer {
            fn write(&mut self, offset: usize, from: &[u8]) -> Result<()> {
                let stream = self.stream().clone();
                let mut part = self.try_slice_mut(offset..offset + from.len()).context("outside the buffer")?;
                stream.memcpy_htod(from, &mut part)?;
                Ok(stream.synchronize()?)
            }

            fn read(&self, offset: usize, into: &mut [u8]) -> Result<()> {
                self.stream().memcpy_dtoh(&self.slice(offset..offset + into.len()), into)?;
                Ok(self.stream().synchronize()?)
            }

            fn compute(&mut self, step: &Step) -> Result<()> {
                let (stream, len) = (self.stream().clone(), self.len());
                let (ptr, _written) = self.device_ptr_mut(&stream);
                // SAFETY: these are the buffer's bytes, and its free follows this stream.
                unsafe { step.launch(&stream, ptr, len) }
            }
        }
    )*};
}

host_bytes!(Vec<u8>, PinnedBuffer<u8>, SharedBuffer<u8>);
gpu_bytes!(CudaSlice<u8>, DeviceBuffer<u8>);

/// Makes one kind of buffer.
pub trait Allocate: Bytes + Sized {
    fn zeros(context: &Context, memory: Memory, len: usize) -> Result<Self>;
}

impl Allocate for Vec<u8> {
    fn zeros(_: &Context, _: Memory, len: usize) -> Result<Self> {
        let mut bytes = Self::new();
        bytes.try_reserve_exact(len)?;
        bytes.resize(len, 0);
        Ok(bytes)
    }
}

impl Allocate for PinnedBuffer<u8> {
    fn zeros(context: &Context, _: Memory, len: usize) -> Result<Self> {
        Ok(context.alloc_pinned(len)?)
    }
}

impl Allocate for SharedBuffer<u8> {
    fn zeros(context: &Context, _: Memory, len: usize) -> Result<Self> {
        Ok(context.alloc_shared(len)?)
    }
}

impl Allocate for CudaSlice<u8> {
    fn zeros(context: &Context, _: Memory, len: usize) -> Result<Self> {
        Ok(context.cuda()?.default_stream().alloc_zeros(len)?)
    }
}

impl Allocate for DeviceBuffer<u8> {
    fn zeros(context: &Context, memory: Memory, len: usize) -> Result<Self> {
        let kind = match memory {
            Memory::CudaPool => MemoryKind::CudaAsync,
            Memory::CudaVmm => MemoryKind::CudaVmm,
            Memory::CudaManaged => MemoryKind::CudaManaged,
            _ => MemoryKind::Cuda,
        };
        Ok(context.alloc_kind(kind, len)?)
    }
}

/// Evaluates `$body` with `$buffer` as the type that holds `$memory`.
macro_rules! with_buffer_type {
    ($memory:expr, $buffer:ident => $body:expr) => {
        match $memory {
            $crate::Memory::Host => {
                type $buffer = Vec<u8>;
                $body
            }
            $crate::Memory::HostPinned => {
                type $buffer = gpulane::PinnedBuffer<u8>;
                $body
            }
            $crate::Memory::HostShared => {
                type $buffer = gpulane::SharedBuffer<u8>;
                $body
            }
            $crate::Memory::CudaAsync => {
                type $buffer = gpulane::cudarc::driver::CudaSlice<u8>;
                $body
            }
            _ => {
                type $buffer = gpulane::DeviceBuffer<u8>;
                $body
            }
        }
    };
}

pub(crate) use with_buffer_type;

/// For where a virtual call does not matter.
pub fn boxed_zeros(context: &Context, memory: Memory, len: usize) -> Result<Box<dyn Bytes>> {
    with_buffer_type!(memory, B => Ok(Box::new(B::zeros(context, memory, len)?)))
}

/// What a request carries: a whole buffer, or the pieces of one that `layout` names.
pub trait Payload: RecvBuffer + Sized {
    fn allocate(context: &Context, memory: Memory, len: usize, layout: &Layout) -> Result<Self>;
    /// Lends the whole buffer to `visitor`.
    fn visit(self, layout: &Layout, visitor: impl FnOnce(&mut dyn Bytes) -> Result<()>) -> Result<Self>;
}

impl<B: Allocate> Payload for B {
    fn allocate(context: &Context, memory: Memory, len: usize, _: &Layout) -> Result<Self> {
        B::zeros(context, memory, len)
    }

    fn visit(mut self, _: &Layout, visitor: impl FnOnce(&mut dyn Bytes) -> Result<()>) -> Result<Self> {
        visitor(&mut self).map(|()| self)
    }
}

pub type Pieces = Scattered<Box<dyn Bytes>>;

impl Payload for Pieces {
    fn allocate(context: &Context, memory: Memory, len: usize, layout: &Layout) -> Result<Self> {
        Ok(layout.over(boxed_zeros(context, memory, len)?))
    }

    fn visit(self, layout: &Layout, visitor: impl FnOnce(&mut dyn Bytes) -> Result<()>) -> Result<Self> {
        let mut buffer = self.into_inner();
        visitor(&mut *buffer).map(|()| layout.over(buffer))
    }
}
