//! Running a worker's core: its lock, waiting for it, and the thread that progresses it when nobody else does.

mod lock;
pub(super) mod progress_thread;
mod shared;
mod thread_slot;

pub(crate) use shared::YIELD_AFTER;
pub(super) use shared::{Locked, Shared};
pub(super) use thread_slot::{THREAD_SLOTS, thread_slot};
