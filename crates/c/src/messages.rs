//! Tagged and active messages.

use std::ffi::c_void;

use gpulane::{ActiveMessage, Claimed, Endpoint, Worker};

use crate::arguments::{Extensible, Output, create, required};
use crate::endpoint::gpulane_endpoint_t;
use crate::options::{For, gpulane_options_t, host_bytes, with_buffer};
use crate::request::{gpulane_request_t, gpulane_result_t, start, within};
use crate::status::{Result, call, destroy, gpulane_status_t, invalid};
use crate::stream::gpulane_stream_t;
use crate::worker::gpulane_worker_t;

/// A message that no other receive can take, and whose data has yet to be received.
pub struct gpulane_message_t(Message);

enum Message {
    Tagged(Claimed, Worker),
    Active(ActiveMessage),
}

/// Whose messages a receive takes.
enum Source<'a> {
    Any(&'a Worker),
    One(&'a Endpoint),
}

#[inline(always)]
fn source<'a>(
    worker: Option<&'a gpulane_worker_t>,
    from: Option<&'a gpulane_endpoint_t>,
) -> Result<Source<'a>> {
    let worker = &required(worker, "worker")?.worker;
    match from {
        Some(from) if from.0.worker().id() != worker.id() => {
            Err(invalid("`from` is another worker's endpoint"))
        }
        Some(from) => Ok(Source::One(&from.0)),
        None => Ok(Source::Any(worker)),
    }
}

/// Sends a tagged message. Up to 8 KiB of host memory end once they are on their way. Any other send ends only when the
/// peer has received it, so two peers must not both wait for a send before they post a receive.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpulane_send(
    endpoint: Option<&gpulane_endpoint_t>,
    tag: u64,
    buffer: *const c_void,
    size: usize,
    stream: gpulane_stream_t,
    options: *const gpulane_options_t,
    request: Option<&mut *mut gpulane_request_t>,
) -> gpulane_status_t {
    start(request, |request| {
        let to = &required(endpoint, "endpoint")?.0;
        // SAFETY: the caller's promise.
        let buffer = unsafe { gpulane_options_t::read(options, For::Message)?.buffer(buffer, size, stream) }?;
        with_buffer!(buffer, |buffer| request.give(to.send(tag, buffer)))
    })
}

/// Receives the next message with this tag, which may be shorter than the buffer. It takes any peer's, unless the
/// optional `from` names one of the worker's endpoints. Only then does it fail if that peer is lost.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpulane_recv(
    worker: Option<&gpulane_worker_t>,
    from: Option<&gpulane_endpoint_t>,
    tag: u64,
    buffer: *mut c_void,
    size: usize,
    stream: gpulane_stream_t,
    options: *const gpulane_options_t,
    request: Option<&mut *mut gpulane_request_t>,
) -> gpulane_status_t {
    // SAFETY: the caller's promise.
    start(request, |request| unsafe {
        let (source, options) = (source(worker, from)?, gpulane_options_t::read(options, For::Message)?);
        with_buffer!(options.buffer(buffer, size, stream)?, |buffer| request.give(match source {
            Source::Any(worker) => worker.recv(options.filter(tag), buffer),
            Source::One(from) => from.recv(options.filter(tag), buffer),
        }))
    })
}

/// Sends an active message: a header of up to 4 KiB of host memory, which the peer reads before it chooses where the
/// payload goes. It ends as gpulane_send does. Ids match as tags do, in a space of their own.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpulane_send_am(
    endpoint: Option<&gpulane_endpoint_t>,
    id: u64,
    header: *const c_void,
    header_size: usize,
    buffer: *const c_void,
    size: usize,
    stream: gpulane_stream_t,
    options: *const gpulane_options_t,
    request: Option<&mut *mut gpulane_request_t>,
) -> gpulane_status_t {
    // SAFETY: the caller's promise.
    start(request, |request| unsafe {
        let (to, header) = (&required(endpoint, "endpoint")?.0, host_bytes(header, header_size, "header")?);
        let buffer = gpulane_options_t::read(options, For::Message)?.buffer(buffer, size, stream)?;
        with_buffer!(buffer, |buffer| request.give(to.send_am(id, header, buffer)))
    })
}

/// # Safety
/// As for the two functions that it is the body of.
unsafe fn claim(
    options: *const gpulane_options_t,
    result: *mut gpulane_result_t,
    message: Option<&mut *mut gpulane_message_t>,
    wait: impl FnOnce(&gpulane_options_t) -> Result<Message>,
) -> Result {
    let message = required(message, "message")?;
    *message = std::ptr::null_mut();
    // SAFETY: the caller vouches for them.
    let (options, output) =
        unsafe { (gpulane_options_t::read(options, For::Message)?, Output::new(result, "result")?) };
    // A short header lies within the message, so that must not move again.
    let claimed = Box::leak(Box::new(gpulane_message_t(wait(&options)?)));
    if let Some(output) = output {
        output.fill(match &claimed.0 {
            Message::Tagged(tagged, _) => tagged.message().into(),
            Message::Active(active) => gpulane_result_t {
                size: active.payload_len(),
                tag: active.id(),
                sender: active.sender().into(),
                header: active.header().as_ptr().cast(),
                header_size: active.header().len(),
                ..Extensible::zeros()
            },
        });
    }
    *message = claimed;
    Ok(())
}

/// Waits for the message that gpulane_recv would take, and gives it to you. The optional `result` has its size.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpulane_claim(
    worker: Option<&gpulane_worker_t>,
    from: Option<&gpulane_endpoint_t>,
    tag: u64,
    options: *const gpulane_options_t,
    timeout: f64,
    result: *mut gpulane_result_t,
    message: Option<&mut *mut gpulane_message_t>,
) -> gpulane_status_t {
    let wait = |options: &gpulane_options_t| {
        let (worker, request) = match source(worker, from)? {
            Source::Any(worker) => (worker, worker.claim(options.filter(tag))),
            Source::One(from) => (from.worker(), from.claim(options.filter(tag))),
        };
        Ok(Message::Tagged(within(timeout, request)?, worker.clone()))
    };
    // SAFETY: the caller's promise.
    call(|| unsafe { claim(options, result, message, wait) })
}

/// The same for an active message. The optional `result` has its header too.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpulane_claim_am(
    worker: Option<&gpulane_worker_t>,
    from: Option<&gpulane_endpoint_t>,
    id: u64,
    options: *const gpulane_options_t,
    timeout: f64,
    result: *mut gpulane_result_t,
    message: Option<&mut *mut gpulane_message_t>,
) -> gpulane_status_t {
    let wait = |options: &gpulane_options_t| {
        let request = match source(worker, from)? {
            Source::Any(worker) => worker.recv_am(options.filter(id)),
            Source::One(from) => from.recv_am(options.filter(id)),
        };
        within(timeout, request).map(Message::Active)
    };
    // SAFETY: the caller's promise.
    call(|| unsafe { claim(options, result, message, wait) })
}

/// Gives an endpoint to the message's sender.
#[unsafe(no_mangle)]
pub extern "C" fn gpulane_message_reply_endpoint(
    message: Option<&gpulane_message_t>,
    endpoint: Option<&mut *mut gpulane_endpoint_t>,
) -> gpulane_status_t {
    call(|| {
        create(endpoint, "endpoint", || {
            Ok(gpulane_endpoint_t(match &required(message, "message")?.0 {
                Message::Tagged(tagged, worker) => worker.reply_to(tagged.message()),
                Message::Active(active) => active.reply_endpoint(),
            }?))
        })
    })
}

/// Receives the data of `*message`. It frees that, with its header, and sets it to NULL, unless it finds an argument
/// wrong before.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpulane_message_recv(
    message: Option<&mut Option<Box<gpulane_message_t>>>,
    buffer: *mut c_void,
    size: usize,
    stream: gpulane_stream_t,
    options: *const gpulane_options_t,
    request: Option<&mut *mut gpulane_request_t>,
) -> gpulane_status_t {
    start(request, |request| {
        // SAFETY: the caller's promise.
        let buffer = unsafe { gpulane_options_t::read(options, For::Message)?.buffer(buffer, size, stream) }?;
        let message = required(required(message, "message")?.take(), "*message")?;
        with_buffer!(buffer, |buffer| request.give(match message.0 {
            Message::Tagged(tagged, _) => tagged.receive(buffer),
            Message::Active(active) => active.receive(buffer),
        }))
    })
}

/// Leaves a tagged message to the next receive, or declines an active message's payload.
#[unsafe(no_mangle)]
pub extern "C" fn gpulane_message_destroy(message: Option<Box<gpulane_message_t>>) -> gpulane_status_t {
    destroy(message)
}
