//! Buffers whose kind is chosen at run time, and the bytes that go in them.

use std::hash::{DefaultHasher, Hash, Hasher};

use anyhow::Result;
use gpulane::{Context, DeviceBuffer, Layout, MemoryKind, PinnedBuffer, RecvBuffer};

pub type Buffer = Box<dyn Memory>;

pub trait Memory: RecvBuffer + Sync {
    fn fill(&mut self, bytes: &[u8]) -> Result<()>;
    fn bytes(&self) -> Result<Vec<u8>>;
}

pub fn allocate(context: &Context, kind: MemoryKind, len: usize) -> Result<Buffer> {
    Ok(match kind {
        MemoryKind::Host => {
            let mut bytes = Vec::new();
            bytes.try_reserve_exact(len)?;
            bytes.resize(len, 0u8);
            Box::new(bytes)
        }
        MemoryKind::Pinned => Box::new(context.alloc_pinned::<u8>(len)?),
        _ => Box::new(context.alloc_kind::<u8>(kind, len)?),
    })
}

impl Memory for DeviceBuffer<u8> {
    fn fill(&mut self, bytes: &[u8]) -> Result<()> {
        let stream = self.stream().clone();
        stream.memcpy_htod(bytes, self)?;
        // A send would follow the upload by itself. Waiting keeps the upload out of the measured time.
        Ok(stream.synchronize()?)
    }

    fn bytes(&self) -> Result<Vec<u8>> {
        Ok(self.stream().clone_dtoh(self)?)
    }
}

macro_rules! host_memory {
    ($($buffer:ty),*) => {$(
        impl Memory for $buffer {
            fn fill(&mut self, bytes: &[u8]) -> Result<()> {
                self.copy_from_slice(bytes);
                Ok(())
            }

            fn bytes(&self) -> Result<Vec<u8>> {
                Ok(self.to_vec())
            }
        }
    )*};
}

host_memory!(Vec<u8>, PinnedBuffer<u8>);

/// Pieces of `size` bytes that depend on `seed`, with `gap` zeros between them.
pub fn pattern(layout: &Layout, size: usize, gap: usize, seed: impl Hash) -> Vec<u8> {
    /// A prime, so that a misplaced block shows.
    const PERIOD: usize = 4093;
    let mut hasher = DefaultHasher::new();
    seed.hash(&mut hasher);
    let factor = hasher.finish() | 1;
    let period: Vec<u8> = (1..=PERIOD as u64).map(|n| ((n * n).wrapping_mul(factor) >> 56) as u8).collect();
    let mut bytes = period.repeat(layout.extent().div_ceil(PERIOD));
    bytes.truncate(layout.extent());
    bytes.chunks_mut(size + gap).for_each(|piece| piece[size..].fill(0));
    bytes
}
