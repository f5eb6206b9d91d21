//! A UCX worker. Its callbacks only leave notes, which the caller reads after each progress.

use std::ffi::c_void;
use std::os::fd::BorrowedFd;
use std::ptr::null_mut;

use parking_lot::Mutex;
use zerocopy::{FromBytes, FromZeros};

use super::connection::Envelope;
use super::context::UcpContext;
use super::gpu_direct::memory_type;
use super::info::{is_rdma, lanes, printed};
use super::sys::*;
use crate::cuda::Device;
use crate::memory::Span;
use crate::transport::context_info::ContextInfo;
use crate::{Result, descriptors};

/// The worker is ours alone, so any id will do.
const MESSAGE_ID: u32 = 1;

/// UCX is asked to copy a message of up to this size. Over TCP it would otherwise send even one byte in place, which is slower.
const LARGEST_COPIED: usize = 1 << 10;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Ep(usize);

/// An operation that has not ended.
pub(super) struct Request(usize);

/// Data that waits at its sender. It must be given to `fetch` or `decline`.
pub(super) struct Parcel {
    descriptor: usize,
    pub len: usize,
}

/// A message has no envelope if its header is not one.
pub(super) enum Note {
    Message { envelope: Option<Envelope>, body: Vec<u8> },
    Parcel { envelope: Option<Envelope>, frame: Vec<u8>, parcel: Parcel },
    Failed(Ep, Status),
}

/// How an operation has ended, or the request to ask later.
pub(super) type Started = Result<Request, Status>;

type Notes = Mutex<Vec<Note>>;

pub(super) struct UcpWorker {
    handle: Handle,
    notes: Box<Notes>,
    /// The GPUs that UCX has been asked about, and whether it registers their memory.
    gpus: Vec<(&'static Device, bool)>,
    pub context: UcpContext,
}

// SAFETY: the worker is made for serialized use by any thread, and its methods take it exclusively.
unsafe impl Send for UcpWorker {}

unsafe extern "C" fn on_message(
    notes: *mut c_void,
    header: *const u8,
    header_len: usize,
    data: *mut c_void,
    len: usize,
    param: *const AmRecvParam,
) -> Status {
    // SAFETY: `notes` outlives the worker, and UCX passes buffers of these lengths.
    unsafe {
        let bytes = |start, len| if len == 0 { &[][..] } else { std::slice::from_raw_parts(start, len) };
        let (mut notes, header) = ((*notes.cast::<Notes>()).lock(), bytes(header, header_len));
        if (*param).recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV == 0 {
            let (envelope, body) = (Envelope::read_from_bytes(header).ok(), bytes(data.cast(), len).to_vec());
            notes.push(Note::Message { envelope, body });
            return UCS_OK;
        }
        let (envelope, frame) = Envelope::read_from_prefix(header).ok().unzip();
        let (frame, parcel) = (frame.unwrap_or_default().to_vec(), Parcel { descriptor: data as usize, len });
        notes.push(Note::Parcel { envelope, frame, parcel });
        UCS_INPROGRESS
    }
}

unsafe extern "C" fn on_error(notes: *mut c_void, ep: Handle, status: Status) {
    // SAFETY: `notes` outlives the worker.
    unsafe { &*notes.cast::<Notes>() }.lock().push(Note::Failed(Ep(ep as usize), status));
}

fn started(pointer: StatusPtr) -> Started {
    match pointer as isize {
        status if (UCS_ERR_LAST.into()..=0).contains(&status) => Err(status as Status),
        _ => Ok(Request(pointer as usize)),
    }
}

/// Saying what the memory is spares UCX the look-up.
fn param(flags: u32, span: &Span) -> RequestParam {
    RequestParam {
        op_attr_mask: UCP_OP_ATTR_FIELD_FLAGS | UCP_OP_ATTR_FIELD_MEMORY_TYPE,
        flags,
        memory_type: memory_type(span),
        ..FromZeros::new_zeroed()
    }
}

impl UcpWorker {
    pub fn open(info: &ContextInfo) -> Result<Self> {
        let (context, mut handle) = (UcpContext::open(info)?, null_mut());
        let api = context.api;
        // An epoll set and an eventfd, gpulane's epoll set, and each transport's sockets or event channels.
        descriptors::check(3 + 3 * context.resources.len(), "start UCX")?;
        let params = WorkerParams {
            field_mask: UCP_WORKER_PARAM_FIELD_THREAD_MODE,
            thread_mode: UCS_THREAD_MODE_SERIALIZED,
            ..FromZeros::new_zeroed()
        };
        // SAFETY: the context is open.
        api.check("make a UCX worker", unsafe {
            (api.ucp_worker_create)(context.handle, &params, &mut handle)
        })?;
        let worker = Self { handle, notes: Box::default(), gpus: Vec::new(), context };
        let handler = AmHandlerParam {
            field_mask: UCP_AM_HANDLER_PARAM_FIELD_ID
                | UCP_AM_HANDLER_PARAM_FIELD_FLAGS
                | UCP_AM_HANDLER_PARAM_FIELD_CB
                | UCP_AM_HANDLER_PARAM_FIELD_ARG,
            id: MESSAGE_ID,
            flags: UCP_AM_FLAG_WHOLE_MSG,
            cb: Some(on_message),
            arg: worker.notes_pointer(),
        };
        // SAFETY: the worker is open, and the notes outlive it.
        api.check("receive with UCX", unsafe { (api.ucp_worker_set_am_recv_handler)(handle, &handler) })?;
        Ok(worker)
    }

    fn notes_pointer(&self) -> *mut c_void {
        (&raw const *self.notes).cast_mut().cast()
    }

    pub fn api(&self) -> &'static Api {
        self.context.api
    }

    pub fn address(&mut self) -> Result<Vec<u8>> {
        let (api, mut address, mut len) = (self.api(), null_mut(), 0);
        // SAFETY: on success the address has `len` bytes until it is released.
        unsafe {
            api.check(
                "get a UCX address",
                (api.ucp_worker_get_address)(self.handle, &mut address, &mut len),
            )?;
            let bytes = std::slice::from_raw_parts(address, len).to_vec();
            (api.ucp_worker_release_address)(self.handle, address);
            Ok(bytes)
        }
    }

    /// Becomes readable when an armed worker has news.
    pub fn descriptor(&mut self) -> Result<BorrowedFd<'_>> {
        let (api, mut descriptor) = (self.api(), -1);
        // SAFETY: on success the descriptor is open for as long as the worker.
        unsafe {
            api.check("wait for UCX", (api.ucp_worker_get_efd)(self.handle, &mut descriptor))?;
            Ok(BorrowedFd::borrow_raw(descriptor))
        }
    }

    /// False if it has news already.
    pub fn arm(&mut self) -> bool {
        // SAFETY: the worker is open.
        unsafe { (self.api().ucp_worker_arm)(self.handle) == UCS_OK }
    }

    /// Whether an RDMA device takes the memory of the GPU that `span` is on. The first span of each GPU decides.
    pub fn registers(&mut self, span: &Span) -> bool {
        let Some(device) = span.device.filter(|_| span.len > 0) else { return false };
        self.gpus.iter().find(|(known, _)| *known == device).map(|&(_, answer)| answer).unwrap_or_else(|| {
            let answer = self.context.registers(span);
            self.gpus.push((device, answer));
            answer
        })
    }

    /// Whether this endpoint has an RDMA transport. Two hosts with RDMA devices may share no fabric.
    pub fn has_rdma_to(&mut self, ep: Ep) -> bool {
        // SAFETY: the stream is open, and so is an endpoint that its caller knows.
        lanes(&printed(|stream| unsafe { (self.api().ucp_ep_print_info)(ep.0 as Handle, stream) }))
            .any(is_rdma)
    }

    /// `gpu` is one whose memory is in flight. UCX may copy that memory here, and aborts if no context is current.
    pub fn progress(&mut self, gpu: Option<&'static Device>) -> bool {
        let _current = gpu.map(Device::enter);
        // SAFETY: the worker is open, and those who started its operations keep their memory valid.
        unsafe { (self.api().ucp_worker_progress)(self.handle) != 0 }
    }

    /// Exchanges its notes for the caller's, which are none. So neither list is allocated anew.
    pub fn swap_notes(&mut self, notes: &mut Vec<Note>) {
        std::mem::swap(&mut *self.notes.lock(), notes)
    }

    /// UCX takes no length and checks little, so `address` must come from a peer that has been admitted.
    pub fn connect(&mut self, address: &[u8]) -> Result<Ep> {
        let params = EpParams {
            field_mask: UCP_EP_PARAM_FIELD_REMOTE_ADDRESS
                | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE
                | UCP_EP_PARAM_FIELD_ERR_HANDLER,
            address: address.as_ptr(),
            err_mode: UCP_ERR_HANDLING_MODE_PEER,
            err_handler: ErrHandler { cb: Some(on_error), arg: self.notes_pointer() },
            ..FromZeros::new_zeroed()
        };
        let (api, mut ep) = (self.api(), null_mut());
        // SAFETY: the address is one that the peer's UCX wrote, and the notes outlive the worker.
        api.check("reach the peer", unsafe { (api.ucp_ep_create)(self.handle, &params, &mut ep) })?;
        Ok(Ep(ep as usize))
    }

    /// Ends the endpoint and all its operations, without waiting for the peer.
    ///
    /// # Safety
    /// `ep` is open, and is not used again.
    pub unsafe fn close(&mut self, ep: Ep) -> Started {
        let param = RequestParam {
            op_attr_mask: UCP_OP_ATTR_FIELD_FLAGS,
            flags: UCP_EP_CLOSE_FLAG_FORCE,
            ..FromZeros::new_zeroed()
        };
        // SAFETY: the caller vouches for the endpoint.
        started(unsafe { (self.api().ucp_ep_close_nbx)(ep.0 as Handle, &param) })
    }

    /// The peer gets `data` with the header, or `as_parcel` when it asks.
    ///
    /// # Safety
    /// `ep` is open. `header` and the contiguous `data` stay valid until the operation ends.
    pub unsafe fn send(&mut self, ep: Ep, header: &[u8], data: &Span, as_parcel: bool) -> Started {
        let mut param = param(if as_parcel { UCP_AM_SEND_FLAG_RNDV } else { UCP_AM_SEND_FLAG_EAGER }, data);
        if !as_parcel && data.len <= LARGEST_COPIED {
            param.op_attr_mask |= UCP_OP_ATTR_FLAG_FAST_CMPL;
        }
        let (send, _current) = (self.api().ucp_am_send_nbx, data.device.map(|device| device.enter()));
        // SAFETY: the caller vouches for all of it.
        started(unsafe {
            send(ep.0 as Handle, MESSAGE_ID, header.as_ptr(), header.len(), data.ptr as _, data.len, &param)
        })
    }

    /// # Safety
    /// `into` is contiguous, as long as the parcel, and stays valid until the operation ends.
    pub unsafe fn fetch(&mut self, parcel: Parcel, into: &Span) -> Started {
        let (fetch, _current) = (self.api().ucp_am_recv_data_nbx, into.device.map(|device| device.enter()));
        // SAFETY: the parcel is this worker's and is used once. The caller vouches for the memory.
        started(unsafe {
            fetch(self.handle, parcel.descriptor as _, into.ptr as _, into.len, &param(0, into))
        })
    }

    /// The sender's operation ends as if the data had been taken.
    pub fn decline(&mut self, parcel: Parcel) {
        // SAFETY: the parcel is this worker's, and is used once.
        unsafe { (self.api().ucp_am_data_release)(self.handle, parcel.descriptor as _) }
    }

    pub fn status(&mut self, request: &Request) -> Option<Status> {
        // SAFETY: a request is valid until it is freed, which consumes it.
        Some(unsafe { (self.api().ucp_request_check_status)(request.0 as _) })
            .filter(|&s| s != UCS_INPROGRESS)
    }

    pub fn free(&mut self, request: Request) {
        // SAFETY: as above.
        unsafe { (self.api().ucp_request_free)(request.0 as _) }
    }
}

impl Drop for UcpWorker {
    fn drop(&mut self) {
        // UCX may have made streams and events in that GPU's context.
        let _current = self.gpus.iter().find(|(_, registers)| *registers).map(|(gpu, _)| gpu.enter());
        // SAFETY: nothing uses the worker after this. The notes and the context are dropped after it.
        unsafe { (self.api().ucp_worker_destroy)(self.handle) }
    }
}
