//! Buffers, kinds of memory, allocators and staging.

mod allocation;
mod buffer;
mod bytes;
mod device_buffer;
mod disposal;
pub(crate) use disposal::drop_later;
mod kind;
mod layout;
mod lender;
mod loan;
mod pinned;
mod raw;
mod retired;
mod shared;
mod span;
mod staging;

pub(crate) use allocation::Allocation;
pub(crate) use buffer::Description;
pub(crate) use buffer::Plain;
pub use buffer::{After, GpuBuffer, RecvBuffer, Scattered, SendBuffer};
pub(crate) use bytes::copy_bytes;
pub use device_buffer::DeviceBuffer;
pub use kind::MemoryKind;
pub use layout::Layout;
pub(crate) use layout::{LONGEST_ENCODING, MAX_PARTS, PART, pair_up};
pub(crate) use lender::{Borrower, Lender, RegionHold};
pub use loan::{Loan, LoanMut, Scope, scope};
pub use pinned::PinnedBuffer;
pub use raw::RawBuffer;
pub(crate) use retired::{retired_since, retirements};
pub(crate) use shared::SharedMemory;
pub(crate) use span::{Parts, Scatter, Span};
pub(crate) use staging::{Slot, Staging};
