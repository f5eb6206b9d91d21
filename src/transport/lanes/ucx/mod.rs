//! The ucx lane.
//!
//! A connection begins on a socket, its control socket, where the two sides swap their UCX addresses. So UCX starts with a
//! worker's first such connection, and never parses an address from a stranger. Frames and data then go through UCX.
//! The control socket stays open: the peer's kernel answers its keep-alive probes however busy the process is.

mod burst;
mod connection;
mod context;
mod control_socket;
mod gpu_direct;
mod handle;
mod hooks;
mod imports;
mod info;
mod library;
mod starter;
mod state;
mod sys;
mod worker;

pub(crate) use control_socket::{Call, ControlSocket, MAX_RECORD, record};
pub use info::UcxInfo;
pub(crate) use starter::UcxStarter;

use crate::{Error, Result};

/// Fails with what to install, unless UCX loads.
pub(crate) fn check_installed() -> Result<()> {
    library::get().map(drop)
}

fn failure(reason: impl Into<String>) -> Error {
    Error::Ucx { reason: reason.into() }
}

/// Runs `start` on a thread of its own.
///
/// UCX replaces the signal stack of the thread that loads it. From 1.19 on, it also sets `CU_CTX_SYNC_MEMOPS` on the
/// CUDA context that is current when it starts. That context would be the program's, and the call can deadlock with a
/// stream that waits for a transfer.
fn apart<T: Send>(start: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().name("gpulane-ucx".into()).spawn_scoped(scope, start);
        let thread = thread.map_err(|cause| Error::io("start a thread for UCX", cause))?;
        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}
