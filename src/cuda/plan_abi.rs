//! The structures that a plan shares with kernels. `include/gpulane_device.cuh` and `waiting_kernels.cu` describe their fields.

use std::sync::atomic::{AtomicU32, AtomicU64};

use zerocopy::{FromBytes, Immutable, IntoBytes};

/// Of what a program's kernels see. They may have been built with the header of another release.
pub(crate) const VERSION: u32 = 1;
/// The calls that kernels can have waiting for the progress thread, and the bytes of each.
pub(crate) const SLOTS: usize = 64;
pub(crate) const SLOT_BYTES: usize = 64 << 10;

/// The low byte of a *code* is one of the header's `Status` values, and 0 is success.
pub(crate) mod code {
    pub const PEER_LOST: u32 = 1;
    pub const TIMED_OUT: u32 = 2;
    pub const OUT_OF_BOUNDS: u32 = 3;
    pub const NO_RIGHT: u32 = 4;
    pub const REVOKED: u32 = 5;
    pub const MISALIGNED: u32 = 6;
    pub const FAILED: u32 = 7;
    pub const WRONG_VERSION: u32 = 0x107;
    pub const OVERLAP: u32 = 0x207;
}

#[repr(C)]
pub(crate) struct BoardWords {
    pub failed: AtomicU32,
    /// 0 while a stream is paused.
    pub resume: AtomicU32,
    /// The latest start that has paused.
    pub started: AtomicU64,
    /// How many commands are complete.
    pub served: AtomicU64,
}

#[repr(C)]
pub(crate) struct Command {
    /// Counts from 1, and is written last.
    pub number: AtomicU64,
    pub offset: AtomicU64,
    pub value: AtomicU64,
    pub operation: AtomicU32,
    pub window: AtomicU32,
}

impl Command {
    pub const PUT: u32 = 0;
    pub const GET: u32 = 1;
    pub const SIGNAL: u32 = 2;
}

#[repr(C)]
#[derive(FromBytes, IntoBytes, Immutable)]
pub(crate) struct PlanState {
    pub failed: u32,
    pub finished_blocks: u32,
    pub timeout_ns: u64,
    pub board: u64,
    pub commands: u64,
    pub slots: u64,
    pub tickets: u64,
    pub turns: [u64; SLOTS],
}

#[repr(C)]
#[derive(Default, Clone, Copy, FromBytes, IntoBytes, Immutable)]
pub(crate) struct WindowMapping {
    pub base: u64,
    pub len: u64,
    pub gone: u64,
    pub rights: u32,
    pub closed: u32,
}

#[repr(C)]
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
pub(crate) struct RawHandle {
    pub state: u64,
    pub mappings: u64,
    pub count: u32,
    pub version: u32,
}

/// Each pair is the source's and the destination's.
#[repr(C)]
#[derive(Debug, Default, Clone, Copy, IntoBytes, Immutable)]
pub(crate) struct Run {
    pub start: [u64; 2],
    pub width: u64,
    pub rows: u32,
    pub planes: u32,
    pub row_pitch: [u64; 2],
    pub plane_pitch: [u64; 2],
}

#[repr(C)]
#[derive(Default, Clone, Copy, IntoBytes, Immutable)]
pub(crate) struct Task {
    pub awaited: u64,
    pub signal: u64,
    pub gone: u64,
    pub more: u64,
    pub slot: [u64; 2],
    pub lag: u32,
    pub more_count: u32,
    pub closed: u32,
    pub needs_peer: u32,
    pub first: Run,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) struct Phase {
    pub state: u64,
    pub tasks: u64,
    pub turns: u64,
    pub last_turns: u64,
    pub count: u32,
    pub flags: u32,
}

impl Phase {
    pub const ASKS_HOST: u32 = 1;
    pub const PAUSES: u32 = 2;
}

#[cfg(test)]
mod tests {
    use std::mem::offset_of;

    use super::*;

    /// Programs' kernels were compiled with these numbers.
    #[test]
    fn version_1_is_unchanged() {
        macro_rules! layout {
            ($type:ty: $($field:ident)*) => { [$(offset_of!($type, $field),)* size_of::<$type>()] };
        }
        assert_eq!((VERSION, SLOTS, SLOT_BYTES), (1, 64, 65536));
        assert_eq!(layout!(RawHandle: state mappings count version), [0, 8, 16, 20, 24]);
        assert_eq!(layout!(WindowMapping: base len gone rights closed), [0, 8, 16, 24, 28, 32]);
        assert_eq!(
            layout!(PlanState: failed timeout_ns board commands slots tickets turns),
            [0, 8, 16, 24, 32, 40, 48, 560]
        );
        assert_eq!(layout!(BoardWords: failed served), [0, 16, 24]);
        assert_eq!(layout!(Command: number offset value operation window), [0, 8, 16, 24, 28, 32]);
    }
}
