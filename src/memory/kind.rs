//! The kinds of memory.

use std::fmt;
use std::str::FromStr;

use crate::Error;
use crate::cuda::pointer::Class;

/// Where memory lives and which allocator made it. Every operation works on every kind.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum MemoryKind {
    /// Pageable host memory, named `host`.
    Host,
    /// Pinned host memory, named `host-pinned`.
    Pinned,
    /// From `cuMemAlloc`, named `cuda`.
    Cuda,
    /// From a stream-ordered pool, named `cuda-async`. An ordinary `CudaSlice` is this.
    CudaAsync,
    /// Mapped with the virtual memory management calls, named `cuda-vmm`.
    CudaVmm,
    /// From `cuMemAllocManaged`, named `cuda-managed`.
    CudaManaged,
}

const NAMES: [(MemoryKind, &str); 6] = [
    (MemoryKind::Host, "host"),
    (MemoryKind::Pinned, "host-pinned"),
    (MemoryKind::Cuda, "cuda"),
    (MemoryKind::CudaAsync, "cuda-async"),
    (MemoryKind::CudaVmm, "cuda-vmm"),
    (MemoryKind::CudaManaged, "cuda-managed"),
];

impl MemoryKind {
    /// Whether this is pageable or pinned host memory.
    pub fn is_host(self) -> bool {
        matches!(self, Self::Host | Self::Pinned)
    }

    pub(crate) fn of(class: Class) -> Self {
        match class {
            Class::Pageable => Self::Host,
            Class::Pinned => Self::Pinned,
            Class::Legacy | Class::OtherContext(_) => Self::Cuda,
            Class::Pool { .. } => Self::CudaAsync,
            Class::Vmm { .. } => Self::CudaVmm,
            Class::Managed => Self::CudaManaged,
        }
    }
}

impl fmt::Display for MemoryKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(NAMES[*self as usize].1)
    }
}

impl FromStr for MemoryKind {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let known = NAMES.iter().find(|(_, name)| *name == text).map(|&(kind, _)| kind);
        let names = || NAMES.map(|(_, name)| name).join(", ");
        known.ok_or_else(|| Error::invalid(format!("{text:?} is no kind of memory; use one of {}", names())))
    }
}
