//! Buffers that show a wrong byte, a late read and a late write.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};

use parking_lot::Mutex;

use crate::memory::Description;
use crate::{Context, DeviceBuffer, MemoryKind, RecvBuffer};

/// Fills a buffer once its user has it back.
const SCRIBBLE: u8 = 0xEE;
/// The most bytes in a buffer or a stream.
pub(super) const LONGEST: usize = 3 << 20;

/// The bytes `at..at + len` of the data that has this name.
pub(super) fn pattern(name: usize, at: usize, len: usize) -> &'static [u8] {
    static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
        let mut noise = vec![0; LONGEST + (1 << 16)];
        fastrand::Rng::with_seed(0).fill(&mut noise);
        noise
    });
    &NOISE[name * 257 % (1 << 16) + at..][..len]
}

enum Bytes {
    Host(Vec<u8>),
    Gpu(DeviceBuffer<u8>),
}

pub(super) struct Memory {
    bytes: Mutex<Bytes>,
    len: usize,
    handed_back: AtomicBool,
}

impl Memory {
    pub fn new(context: &Context, kind: Option<MemoryKind>, content: &[u8]) -> Arc<Self> {
        let bytes = match kind {
            None => Bytes::Host(content.to_vec()),
            Some(kind) => Bytes::Gpu(context.alloc_kind(kind, content.len()).unwrap()),
        };
        let memory = Self { bytes: bytes.into(), len: content.len(), handed_back: false.into() };
        memory.write(content);
        Arc::new(memory)
    }

    /// On a GPU it may only be queued, so a transfer has to wait for it.
    fn write(&self, content: &[u8]) {
        match &mut *self.bytes.lock() {
            Bytes::Host(bytes) => bytes.copy_from_slice(content),
            Bytes::Gpu(buffer) => buffer.stream().clone().memcpy_htod(content, buffer).unwrap(),
        }
    }

    pub fn read(&self) -> Vec<u8> {
        match &*self.bytes.lock() {
            Bytes::Host(bytes) => bytes.clone(),
            Bytes::Gpu(buffer) => buffer.stream().clone_dtoh(buffer).unwrap(),
        }
    }

    pub fn describe(&self) -> Description {
        match &mut *self.bytes.lock() {
            Bytes::Host(bytes) => bytes.sink().unwrap(),
            Bytes::Gpu(buffer) => buffer.sink().unwrap(),
        }
    }

    pub fn is_handed_back(&self) -> bool {
        self.handed_back.load(Ordering::Acquire)
    }

    pub fn is_untouched_since(&self) -> bool {
        self.read() == vec![SCRIBBLE; self.len]
    }
}

/// What a request owns. Whoever drops it reuses the memory at once.
pub(super) struct Lease(pub Arc<Memory>);

impl Drop for Lease {
    fn drop(&mut self) {
        self.0.write(&vec![SCRIBBLE; self.0.len]);
        self.0.read();
        self.0.handed_back.store(true, Ordering::Release);
    }
}
