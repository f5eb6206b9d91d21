//! Running a worker's core: its lock, waiting for it, and the thread that progresses it when nobody else does.

mod lock;
pub(super) mod progress_thread;
mod shared;

pub(super) use shared::Shared;
