//! Connections, from their start to their end.

use std::ffi::{c_char, c_void};

use gpulane::{Address, Endpoint};

use crate::arguments::{array, create, required, text};
use crate::request::{gpulane_request_t, post, within};
use crate::status::{call, destroy, gpulane_status_t};
use crate::worker::{gpulane_listener_t, gpulane_worker_t};

/// A connection to a peer's worker.
pub struct gpulane_endpoint_t(pub(crate) Endpoint);

/// Connects to the worker with this address, which need not accept.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpulane_connect(
    worker: Option<&gpulane_worker_t>,
    address: *const c_void,
    size: usize,
    endpoint: Option<&mut *mut gpulane_endpoint_t>,
) -> gpulane_status_t {
    call(|| {
        create(endpoint, "endpoint", || {
            // SAFETY: the caller's promise.
            let bytes = unsafe { array(address.cast(), size, "address", Address::MAX_BYTES) }?;
            Ok(gpulane_endpoint_t(required(worker, "worker")?.worker.connect(&Address::from_bytes(bytes)?)?))
        })
    })
}

/// Connects to the listener at "host:port".
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpulane_connect_to(
    worker: Option<&gpulane_worker_t>,
    at: *const c_char,
    endpoint: Option<&mut *mut gpulane_endpoint_t>,
) -> gpulane_status_t {
    call(|| {
        create(endpoint, "endpoint", || {
            // SAFETY: the caller's promise.
            let at = unsafe { text(at, "at") }?;
            Ok(gpulane_endpoint_t(required(worker, "worker")?.worker.connect_to(at)?))
        })
    })
}

/// Waits for the listener's next connection.
#[unsafe(no_mangle)]
pub extern "C" fn gpulane_accept(
    listener: Option<&gpulane_listener_t>,
    timeout: f64,
    endpoint: Option<&mut *mut gpulane_endpoint_t>,
) -> gpulane_status_t {
    call(|| {
        create(endpoint, "endpoint", || {
            within(timeout, required(listener, "listener")?.0.accept()).map(gpulane_endpoint_t)
        })
    })
}

/// Fails with the reason if the connection has ended, or if the peer has closed or destroyed its endpoint.
#[unsafe(no_mangle)]
pub extern "C" fn gpulane_endpoint_status(endpoint: Option<&gpulane_endpoint_t>) -> gpulane_status_t {
    call(|| Ok(required(endpoint, "endpoint")?.0.status()?))
}

/// Holds back later operations on the endpoint until its earlier puts, gets and atomics are complete.
#[unsafe(no_mangle)]
pub extern "C" fn gpulane_fence(endpoint: Option<&gpulane_endpoint_t>) -> gpulane_status_t {
    call(|| required(endpoint, "endpoint").map(|endpoint| endpoint.0.fence()))
}

/// A fence that ends once the earlier messages have reached the peer's worker too.
#[unsafe(no_mangle)]
pub extern "C" fn gpulane_flush(
    endpoint: Option<&gpulane_endpoint_t>,
    request: Option<&mut *mut gpulane_request_t>,
) -> gpulane_status_t {
    post(request, || Ok(required(endpoint, "endpoint")?.0.flush()))
}

/// Ends the connection once all that was sent on it has reached the peer. Cancelling the request ends it at once, and
/// fails the requests of both sides. The handle is still yours to destroy.
#[unsafe(no_mangle)]
pub extern "C" fn gpulane_close(
    endpoint: Option<&gpulane_endpoint_t>,
    request: Option<&mut *mut gpulane_request_t>,
) -> gpulane_status_t {
    post(request, || Ok(required(endpoint, "endpoint")?.0.close()))
}

/// With its last handle, the connection ends as soon as its requests and plans have.
#[unsafe(no_mangle)]
pub extern "C" fn gpulane_endpoint_destroy(endpoint: Option<Box<gpulane_endpoint_t>>) -> gpulane_status_t {
    destroy(endpoint)
}
