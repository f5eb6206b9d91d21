//! Buffers of every kind behind one type.

use gpulane::cudarc::driver::{CudaSlice, CudaView, CudaViewMut};
use gpulane::{Context, DeviceBuffer, MemoryKind, PinnedBuffer, RecvBuffer};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Host,
    Pinned,
    Shared,
    /// An ordinary `CudaSlice`, from the default pool.
    Slice,
    Ours(MemoryKind),
}

impl Kind {
    pub const CUDA: Self = Self::Ours(MemoryKind::Cuda);
    pub const POOL: Self = Self::Ours(MemoryKind::CudaAsync);
    pub const VMM: Self = Self::Ours(MemoryKind::CudaVmm);
    /// Only for tests of managed memory.
    pub const MANAGED: Self = Self::Ours(MemoryKind::CudaManaged);
    /// All but managed memory.
    pub const ALL: [Self; 7] =
        [Self::Host, Self::Pinned, Self::Slice, Self::CUDA, Self::POOL, Self::VMM, Self::Shared];
    pub const GPU: [Self; 4] = [Self::Slice, Self::CUDA, Self::POOL, Self::VMM];
    /// One kind for each way in which the transport treats memory.
    pub const FEW: [Self; 3] = [Self::Host, Self::Slice, Self::CUDA];

    pub fn is_host(self) -> bool {
        matches!(self, Self::Host | Self::Pinned | Self::Shared)
    }

    pub fn is_exportable(self) -> bool {
        matches!(self, Self::Ours(_)) && self != Self::MANAGED
    }

    pub fn holding(self, context: &Context, bytes: &[u8]) -> Buffer {
        match self {
            Self::Host => Box::new(bytes.to_vec()),
            Self::Pinned => {
                let mut buffer = context.alloc_pinned(bytes.len()).unwrap();
                buffer.copy_from_slice(bytes);
                Box::new(buffer)
            }
            Self::Shared => {
                let mut buffer = context.alloc_shared(bytes.len()).unwrap();
                buffer.copy_from_slice(bytes);
                Box::new(buffer)
            }
            Self::Slice => Box::new(context.cuda().unwrap().default_stream().clone_htod(bytes).unwrap()),
            Self::Ours(kind) => {
                let mut buffer = context.alloc_kind::<u8>(kind, bytes.len()).unwrap();
                buffer.stream().clone().memcpy_htod(bytes, &mut buffer).unwrap();
                Box::new(buffer)
            }
        }
    }

    pub fn zeros(self, context: &Context, len: usize) -> Buffer {
        self.holding(context, &vec![0; len])
    }
}

pub type Buffer = Box<dyn Memory>;

pub trait Memory: RecvBuffer {
    fn bytes(&self) -> Vec<u8>;

    fn on_gpu(&self) -> CudaView<'_, u8> {
        panic!("this is host memory")
    }

    fn on_gpu_mut(&mut self) -> CudaViewMut<'_, u8> {
        panic!("this is host memory")
    }
}

impl Memory for Vec<u8> {
    fn bytes(&self) -> Vec<u8> {
        self.clone()
    }
}

impl Memory for PinnedBuffer<u8> {
    fn bytes(&self) -> Vec<u8> {
        self.to_vec()
    }
}

impl Memory for gpulane::SharedBuffer<u8> {
    fn bytes(&self) -> Vec<u8> {
        self.to_vec()
    }
}

impl Memory for CudaSlice<u8> {
    fn bytes(&self) -> Vec<u8> {
        self.stream().clone_dtoh(self).unwrap()
    }

    fn on_gpu(&self) -> CudaView<'_, u8> {
        self.as_view()
    }

    fn on_gpu_mut(&mut self) -> CudaViewMut<'_, u8> {
        self.as_view_mut()
    }
}

impl Memory for DeviceBuffer<u8> {
    fn bytes(&self) -> Vec<u8> {
        CudaSlice::bytes(self)
    }

    fn on_gpu(&self) -> CudaView<'_, u8> {
        self.as_view()
    }

    fn on_gpu_mut(&mut self) -> CudaViewMut<'_, u8> {
        self.try_slice_mut(..).unwrap()
    }
}

/// Bytes that differ by seed, and whose period is a prime, so that a misplaced chunk shows.
pub fn pattern(len: usize, seed: u64) -> Vec<u8> {
    const PERIOD: usize = 1021;
    let factor = (seed.wrapping_mul(2) | 1).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    let period: Vec<u8> =
        (1..=len.min(PERIOD) as u64).map(|n| (n.wrapping_mul(factor) >> 56) as u8).collect();
    let mut bytes = period.repeat(len.div_ceil(PERIOD));
    bytes.truncate(len);
    bytes
}

#[track_caller]
pub fn assert_same(got: &[u8], expected: &[u8], what: impl std::fmt::Debug) {
    if got != expected {
        let at = got.iter().zip(expected).position(|(a, b)| a != b);
        panic!("{what:?}: {} bytes instead of {}, first difference at {at:?}", got.len(), expected.len());
    }
}
