//! Plans, and their handles for kernels. Each buffer of a plan is registered for it.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use gpulane::cudarc::driver::CudaStream;
use gpulane::{DeviceHandle, Plan, PlanBuilder, RawBuffer, RecvBuffer, Region, Rights, Worker};

use crate::arguments::{Extensible, choose, create, read, required, seconds, setting, struct_size};
use crate::endpoint::gpulane_endpoint_t;
use crate::layout::gpulane_layout_t;
use crate::options::{detect, place};
use crate::process::is_exiting;
use crate::rma::gpulane_rkey_t;
use crate::status::{Result, call, destroy, gpulane_status_t, invalid, not_ready};
use crate::stream::{gpu_of, gpulane_stream_t};
use crate::worker::gpulane_worker_t;

/// Transfers that are matched and mapped once, and then started any number of times, also by a CUDA graph.
pub struct gpulane_plan_t(Arc<Built>);

struct Built {
    plan: Plan,
    regions: Vec<Region<RawBuffer>>,
    gpu: Option<usize>,
    /// Before that there is nothing to wait for, and it may still be waiting for its peers.
    is_used: AtomicBool,
}

/// Keeps a plan's windows mapped for the kernels that are launched while it exists.
pub struct gpulane_device_handle_t {
    /// It borrows from the fields below, which are dropped after it.
    _handle: DeviceHandle<'static>,
    _stream: Arc<CudaStream>,
    _plan: Arc<Built>,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub enum gpulane_item_kind_t {
    /// A message. It matches the same tag in a plan of the peer's, and never an ordinary request.
    GPULANE_ITEM_SEND = 1,
    GPULANE_ITEM_RECV = 2,
    /// An access to the peer's region, at `offset` or in `remote_layout`. The peer needs no plan.
    GPULANE_ITEM_PUT = 3,
    GPULANE_ITEM_GET = 4,
    /// A peer's region for your own kernels, which number the windows in their order. It has no buffer.
    GPULANE_ITEM_WINDOW = 5,
}

use gpulane_item_kind_t::*;

/// A transfer or a window of a plan. The layouts are optional.
#[repr(C)]
pub struct gpulane_item_t {
    pub struct_size: usize,
    pub kind: MaybeUninit<gpulane_item_kind_t>,
    pub endpoint: Option<&'static gpulane_endpoint_t>,
    /// On the worker's GPU.
    pub buffer: *mut c_void,
    pub size: usize,
    pub layout: Option<&'static gpulane_layout_t>,
    pub tag: u64,
    pub rkey: Option<&'static gpulane_rkey_t>,
    pub offset: usize,
    pub remote_layout: Option<&'static gpulane_layout_t>,
}

// SAFETY: see its fields.
unsafe impl Extensible for gpulane_item_t {}

impl gpulane_item_t {
    /// # Safety
    /// Its buffer stays valid for as long as the plan can be started.
    unsafe fn add_to(
        &self,
        plan: PlanBuilder,
        worker: &Worker,
        regions: &mut Vec<Region<RawBuffer>>,
    ) -> Result<PlanBuilder> {
        let kinds =
            [GPULANE_ITEM_SEND, GPULANE_ITEM_RECV, GPULANE_ITEM_PUT, GPULANE_ITEM_GET, GPULANE_ITEM_WINDOW];
        let kind = choose(self.kind, "kind", &kinds.map(|kind| (kind, kind)))?;
        let (peer, key) = (&required(self.endpoint, "endpoint")?.0, || required(self.rkey, "rkey")?.unpack());
        let is_access = matches!(kind, GPULANE_ITEM_PUT | GPULANE_ITEM_GET);
        if !is_access && (self.offset > 0 || self.remote_layout.is_some()) {
            return Err(invalid("only a put or a get takes an `offset` or a `remote_layout`"));
        }
        let at = place(self.offset, self.remote_layout)?;
        let mut buffer = || -> Result<Box<dyn RecvBuffer>> {
            // SAFETY: the caller vouches for it.
            let region = worker.register(unsafe { detect(self.buffer, self.size) }?, Rights::NONE)?;
            let whole = region.as_slice();
            regions.push(region);
            Ok(match self.layout {
                Some(layout) => Box::new(layout.0.over(whole)),
                None => Box::new(whole),
            })
        };
        Ok(match kind {
            GPULANE_ITEM_SEND => plan.send(peer, self.tag, buffer()?),
            GPULANE_ITEM_RECV => plan.recv(peer, self.tag, buffer()?),
            GPULANE_ITEM_PUT => plan.put(peer, buffer()?, &key()?, at),
            GPULANE_ITEM_GET => plan.get(peer, buffer()?, &key()?, at),
            GPULANE_ITEM_WINDOW => plan.window(peer, &key()?),
        })
    }
}

impl Built {
    /// # Safety
    /// The stream outlives the result.
    unsafe fn use_on(&self, stream: gpulane_stream_t) -> Result<Option<Arc<CudaStream>>> {
        self.plan.ready()?;
        self.is_used.store(true, Relaxed);
        // SAFETY: the caller vouches for it, and a plan has a GPU.
        unsafe { stream.borrow(self.gpu) }
    }
}

impl Drop for Built {
    /// After a failure, the progress thread may still be at a start whose stream has gone on. Only deregistering waits for
    /// that. It would also end the graphs of a plan that has not failed.
    fn drop(&mut self) {
        if *self.is_used.get_mut() && !is_exiting() && self.plan.wait().is_err() {
            let requests = Vec::from_iter(self.regions.drain(..).map(Region::deregister));
            requests.into_iter().for_each(|mut request| _ = request.test_released(Duration::MAX));
        }
    }
}

/// Makes a plan of up to 1,024 items, and does not wait for its peers. `timeout` bounds the matching and each wait on the
/// GPU; 0 is GPULANE_STREAM_TIMEOUT's 60 s. The items' buffers must stay valid until the plan is destroyed, and its
/// graphs have ended. Their endpoints and layouts may be destroyed at once.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpulane_plan_create(
    worker: Option<&gpulane_worker_t>,
    items: *const gpulane_item_t,
    count: usize,
    timeout: f64,
    plan: Option<&mut *mut gpulane_plan_t>,
) -> gpulane_status_t {
    let make = || {
        let (worker, mut regions) = (&required(worker, "worker")?.worker, Vec::new());
        let mut builder = setting(timeout)?.into_iter().fold(Plan::builder(worker), PlanBuilder::timeout);
        crate::arguments::check_count(count, "items", 1024)?;
        for nth in 0..count {
            // SAFETY: the caller's promise. The items are as large as the first says, whichever release they are of.
            let add = || unsafe {
                let first = required(NonNull::new(items.cast_mut()), "items")?;
                let (size, item) = (struct_size(first, "items[0]")?, first.as_ptr());
                let item = item.byte_add(nth * size);
                if item.cast::<usize>().read_unaligned() != size {
                    return Err(invalid("its struct_size is not that of the first"));
                }
                required(read(item, "items")?, "items")?.add_to(builder, worker, &mut regions)
            };
            builder = add().map_err(|why| why.about(format_args!("item {nth}")))?;
        }
        let (gpu, is_used) = (gpu_of(worker.context()), false.into());
        Ok(gpulane_plan_t(Arc::new(Built { plan: builder.build()?, regions, gpu, is_used })))
    };
    call(|| create(plan, "plan", make))
}

/// Starts it once, in the order of `stream`. If that is capturing, each launch of the graph starts it. With
/// GPULANE_NO_STREAM it follows only its earlier starts. The first start waits for the peers' plans. Each start ends when
/// its receives, puts and gets have landed and its send buffers may be reused.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpulane_plan_start(
    plan: Option<&gpulane_plan_t>,
    stream: gpulane_stream_t,
) -> gpulane_status_t {
    call(|| {
        let built = &required(plan, "plan")?.0;
        // SAFETY: the caller's promise.
        let stream = unsafe { built.use_on(stream) }?;
        Ok(stream.map_or_else(|| built.plan.start(), |stream| built.plan.start_on(&stream))?)
    })
}

/// Waits until it is matched, and its starts so far and the kernels of its destroyed device handles have ended. Launches
/// of graphs do not count.
#[unsafe(no_mangle)]
pub extern "C" fn gpulane_plan_wait(plan: Option<&gpulane_plan_t>, timeout: f64) -> gpulane_status_t {
    call(|| required(plan, "plan")?.0.plan.test_for(seconds(timeout)?)?.then_some(()).ok_or_else(not_ready))
}

/// Fails with the cause if the plan has failed, which is for good. A stream goes on after a failure, and its kernels see
/// whatever the buffers hold. So call this after synchronising, before you trust their results.
#[unsafe(no_mangle)]
pub extern "C" fn gpulane_plan_status(plan: Option<&gpulane_plan_t>) -> gpulane_status_t {
    call(|| Ok(required(plan, "plan")?.0.plan.status()?))
}

/// First waits as gpulane_plan_wait does, if it has been started. Graphs that have captured it go on working.
#[unsafe(no_mangle)]
pub extern "C" fn gpulane_plan_destroy(plan: Option<Box<gpulane_plan_t>>) -> gpulane_status_t {
    destroy(plan)
}

/// Fills your `argument`, a gpulane::DeviceHandle of gpulane_device.cuh, for kernels on `stream`. Launch them, and then destroy
/// `handle`, with no capture beginning or ending in between. The stream must last until then.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpulane_device_handle_create(
    plan: Option<&gpulane_plan_t>,
    stream: gpulane_stream_t,
    argument: *mut c_void,
    size: usize,
    handle: Option<&mut *mut gpulane_device_handle_t>,
) -> gpulane_status_t {
    // SAFETY: the caller's promise. The handle keeps the two `Arc`s that it borrows from.
    let make = || unsafe {
        let (built, argument) =
            (required(plan, "plan")?.0.clone(), required(NonNull::new(argument), "argument")?);
        let stream =
            built.use_on(stream)?.ok_or_else(|| invalid("a device handle needs its kernels' stream"))?;
        let handle = (*Arc::as_ptr(&built)).plan.device_handle(&*Arc::as_ptr(&stream))?;
        let bytes = handle.as_bytes();
        if size != bytes.len() {
            return Err(invalid(format_args!(
                "`size` is {size}, but a gpulane::DeviceHandle has {} bytes",
                bytes.len()
            )));
        }
        argument.cast::<u8>().as_ptr().copy_from(bytes.as_ptr(), size);
        Ok(gpulane_device_handle_t { _handle: handle, _stream: stream, _plan: built })
    };
    call(|| create(handle, "handle", make))
}

/// The kernels that have been launched, and the graph that has captured them, keep the windows.
#[unsafe(no_mangle)]
pub extern "C" fn gpulane_device_handle_destroy(
    handle: Option<Box<gpulane_device_handle_t>>,
) -> gpulane_status_t {
    destroy(handle)
}
