//! The parameters of the collectives' kernels. `collective.cu`, `combine.cu` and `reduce.cuh` describe their fields.

use std::sync::atomic::AtomicU64;

use bytemuck::{Pod, Zeroable};

pub(crate) const MAX_PEERS: usize = 16;
pub(crate) const MAX_STEPS: usize = 32;
pub(crate) const MAX_BLOCKS: usize = 128;
pub(crate) const MAX_SOURCES: usize = 64;
/// The slots of a queue.
pub(crate) const DEPTH: usize = 2;
/// The unit of a step's pieces.
pub(crate) const PAGE: usize = 4096;
/// The size of a `Workspace`, which the slots follow.
pub(crate) const WORKSPACE_HEAD: usize = 256 + MAX_PEERS * 64 + MAX_BLOCKS * MAX_PEERS * 64;
/// Where a `Workspace` has 16 bytes of padding, which a barrier may pass round.
pub(crate) const TOKEN_AT: u64 = 128;

/// It also travels between ranks, as part of the wire protocol.
#[repr(C)]
#[derive(Debug, Clone, Copy, PartialEq, Pod, Zeroable)]
pub(crate) struct Header {
    pub what: u64,
    pub sends: u64,
    pub expects: u64,
}

#[repr(C)]
pub(crate) struct Report {
    pub peer: AtomicU64,
    pub headers: [[AtomicU64; 3]; 2],
}

#[repr(C)]
#[derive(Clone, Copy, Zeroable)]
pub(crate) struct Math {
    pub data_type: u32,
    pub op: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Zeroable)]
pub(crate) struct KernelStep {
    pub src: u64,
    pub dst: u64,
    pub len: u64,
    pub from: u16,
    pub to: u16,
    pub wide_from: u16,
    pub pages: u8,
    pub flags: u8,
}

impl KernelStep {
    pub const HAS_WIDE_SINKS: u8 = 1;
    pub const AVERAGES: u8 = 2;
}

#[repr(C)]
#[derive(Clone, Copy, Zeroable)]
pub(crate) struct CollectiveJob {
    pub state: u64,
    pub windows: u64,
    pub workspace: u64,
    pub report: u64,
    pub what: u64,
    pub sends: [u64; MAX_PEERS],
    pub expects: [u64; MAX_PEERS],
    pub math: Math,
    pub peers: u32,
    pub earlier: u32,
    pub ranks: u32,
    pub blocks: u32,
    pub slot_bytes: u32,
    pub step_count: u32,
    pub rounds: u32,
    pub padding: u32,
    pub places: [u8; MAX_PEERS],
    pub degrees: [u8; MAX_PEERS],
    pub steps: [KernelStep; MAX_STEPS],
}

#[repr(C)]
#[derive(Clone, Copy, Zeroable)]
pub(crate) struct CombineJob {
    pub math: Math,
    pub sink: u64,
    pub wide_sources: u64,
    pub len: u32,
    pub piece: u32,
    pub source_count: u32,
    pub divisor: u32,
    pub is_sink_wide: u32,
    pub is_aligned: u32,
    pub sources: [u64; MAX_SOURCES],
}
