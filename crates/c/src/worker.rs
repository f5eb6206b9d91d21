//! Workers and listeners.

use std::ffi::{c_char, c_int, c_void};
use std::sync::OnceLock;

use gpulane::{Listener, Worker};

use crate::arguments::{create, required, text};
use crate::context::gpulane_context_t;
use crate::status::{call, destroy, gpulane_status_t};

/// An address that peers connect to, with its queues of receives and of unexpected messages.
pub struct gpulane_worker_t {
    pub(crate) worker: Worker,
    address: OnceLock<Vec<u8>>,
}

/// A port on which a worker takes connections.
pub struct gpulane_listener_t(pub(crate) Listener);

impl From<Worker> for gpulane_worker_t {
    fn from(worker: Worker) -> Self {
        Self { worker, address: OnceLock::new() }
    }
}

/// Makes a worker, which takes buffers of any GPU and of the host.
#[unsafe(no_mangle)]
pub extern "C" fn gpulane_worker_create(
    context: Option<&gpulane_context_t>,
    worker: Option<&mut *mut gpulane_worker_t>,
) -> gpulane_status_t {
    call(|| create(worker, "worker", || Ok(required(context, "context")?.0.worker()?.into())))
}

/// The worker lives on until its endpoints, listeners, regions and requests are gone too.
#[unsafe(no_mangle)]
pub extern "C" fn gpulane_worker_destroy(worker: Option<Box<gpulane_worker_t>>) -> gpulane_status_t {
    destroy(worker)
}

/// Gives the bytes that a peer passes to gpulane_connect. They are gpulane's, and last as long as this handle.
#[unsafe(no_mangle)]
pub extern "C" fn gpulane_worker_address(
    worker: Option<&gpulane_worker_t>,
    address: Option<&mut *const c_void>,
    size: Option<&mut usize>,
) -> gpulane_status_t {
    call(|| {
        let (worker, address, size) =
            (required(worker, "worker")?, required(address, "address")?, required(size, "size")?);
        let bytes = worker.worker.address()?.to_bytes();
        let bytes = worker.address.get_or_init(|| bytes);
        (*address, *size) = (bytes.as_ptr().cast(), bytes.len());
        Ok(())
    })
}

/// Does what can be done without waiting. No program needs it, as waits and a background thread do the same.
#[unsafe(no_mangle)]
pub extern "C" fn gpulane_worker_progress(worker: Option<&gpulane_worker_t>) -> gpulane_status_t {
    call(|| required(worker, "worker").map(|worker| _ = worker.worker.progress()))
}

/// Listens at "host:port". Port 0 takes a free one, and the optional `port` gets its number.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpulane_listen(
    worker: Option<&gpulane_worker_t>,
    at: *const c_char,
    port: Option<&mut c_int>,
    listener: Option<&mut *mut gpulane_listener_t>,
) -> gpulane_status_t {
    call(|| {
        create(listener, "listener", || {
            // SAFETY: the caller's promise.
            let listener = required(worker, "worker")?.worker.listen(unsafe { text(at, "at") }?)?;
            port.into_iter().for_each(|port| *port = listener.local_addr().port().into());
            Ok(gpulane_listener_t(listener))
        })
    })
}

/// Closes the port. The endpoints that it has accepted go on.
#[unsafe(no_mangle)]
pub extern "C" fn gpulane_listener_destroy(listener: Option<Box<gpulane_listener_t>>) -> gpulane_status_t {
    destroy(listener)
}
