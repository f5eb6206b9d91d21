//! This machine's GPUs, a peer's in our terms, and estimates.

use std::ffi::{c_char, c_int};
use std::fmt::Display;

use gpulane::topology::{Estimate, Gpu};

use crate::arguments::{Extensible, Output, required};
use crate::context::{GPULANE_NO_GPU, gpulane_context_t};
use crate::endpoint::gpulane_endpoint_t;
use crate::status::gpulane_status_t::GPULANE_ERROR_NO_GPU;
use crate::status::{Failure, Result, call, copy_text, gpulane_status_t};

/// A GPU of the topology map. Those that CUDA shows come first, in its order.
#[repr(C)]
pub struct gpulane_gpu_t {
    pub struct_size: usize,
    /// Its number in this process's map, or GPULANE_NO_GPU.
    pub sys_device: c_int,
    /// GPULANE_NO_GPU if CUDA does not show it here.
    pub cuda_ordinal: c_int,
    pub bus_id: [c_char; 24],
    pub uuid: [c_char; 48],
    pub name: [c_char; 96],
}

/// The way to another GPU or to a peer, and what a transfer there is estimated to cost.
#[repr(C)]
pub struct gpulane_path_t {
    pub struct_size: usize,
    /// The peer's worker, as a result's `sender` names it.
    pub peer: u64,
    /// The other GPU's number in the peer's map, and in ours. Either may be GPULANE_NO_GPU.
    pub peer_sys_device: c_int,
    pub sys_device: c_int,
    /// A transfer takes `latency + size / bandwidth` seconds. The true bandwidth is likely to lie in the range.
    pub latency: f64,
    pub bandwidth: f64,
    pub bandwidth_range: [f64; 2],
    /// "cuda_copy", "cuda_ipc", "shm" or "ucx", for an endpoint.
    pub lane: [c_char; 16],
    /// As nvidia-smi names it, such as "NV18", or "".
    pub link: [c_char; 16],
    /// Whether this GPU can map the other's memory, and if not, why.
    pub reachable: c_int,
    pub reason: [c_char; 252],
}

// SAFETY: see its fields.
unsafe impl Extensible for gpulane_gpu_t {}
// SAFETY: see its fields.
unsafe impl Extensible for gpulane_path_t {}

fn chars<const N: usize>(text: Option<impl Display>) -> [c_char; N] {
    let mut chars = [0; N];
    text.inspect(|text| copy_text(&text.to_string(), &mut chars));
    chars
}

pub(crate) fn gpu_number(gpu: Option<usize>) -> c_int {
    gpu.map_or(GPULANE_NO_GPU, |gpu| gpu as c_int)
}

fn sys_device(gpu: Option<&Gpu>) -> c_int {
    gpu_number(gpu.map(|gpu| gpu.sys_device().index()))
}

fn describe(gpu: Option<&Gpu>) -> gpulane_gpu_t {
    gpulane_gpu_t {
        struct_size: 0,
        sys_device: sys_device(gpu),
        cuda_ordinal: gpu_number(gpu.and_then(Gpu::cuda_ordinal)),
        bus_id: chars(gpu.map(Gpu::bus_id)),
        uuid: chars(gpu.map(Gpu::uuid)),
        name: chars(gpu.map(Gpu::name)),
    }
}

fn estimated(estimate: Estimate) -> gpulane_path_t {
    let range = estimate.bandwidth_range();
    gpulane_path_t {
        latency: estimate.time(0).as_secs_f64(),
        bandwidth: estimate.bandwidth().gbps() * 1e9,
        bandwidth_range: [range.start(), range.end()].map(|end| end.gbps() * 1e9),
        peer_sys_device: GPULANE_NO_GPU,
        ..Extensible::zeros()
    }
}

fn no_gpu(sys_device: c_int, map: &str, count: usize) -> Failure {
    Failure::new(
        GPULANE_ERROR_NO_GPU,
        format!("there is no sys_device {sys_device} in {map} of {count} GPUs"),
    )
}

fn find(context: &gpulane_context_t, sys_device: c_int) -> Result<&Gpu> {
    let gpus = context.0.topology().gpus();
    gpus.get(sys_device as usize).ok_or_else(|| no_gpu(sys_device, "this map", gpus.len()))
}

/// Counts the GPUs in this machine's map. Their sys_devices run from 0.
#[unsafe(no_mangle)]
pub extern "C" fn gpulane_gpu_count(
    context: Option<&gpulane_context_t>,
    count: Option<&mut c_int>,
) -> gpulane_status_t {
    call(|| {
        *required(count, "count")? = required(context, "context")?.0.topology().gpus().len() as c_int;
        Ok(())
    })
}

/// Fills your `gpu` from this machine's map.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpulane_gpu_query(
    context: Option<&gpulane_context_t>,
    sys_device: c_int,
    gpu: *mut gpulane_gpu_t,
) -> gpulane_status_t {
    call(|| {
        // SAFETY: the caller's promise.
        let gpu = unsafe { Output::required(gpu, "gpu") }?;
        gpu.fill(describe(Some(find(required(context, "context")?, sys_device)?)));
        Ok(())
    })
}

/// Fills your `path` for two sys_devices of this machine.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpulane_pair_query(
    context: Option<&gpulane_context_t>,
    source: c_int,
    destination: c_int,
    path: *mut gpulane_path_t,
) -> gpulane_status_t {
    call(|| {
        // SAFETY: the caller's promise.
        let (context, path) = (required(context, "context")?, unsafe { Output::required(path, "path") }?);
        let (from, to) = (find(context, source)?.sys_device(), find(context, destination)?.sys_device());
        let pair = context.0.topology().pair(from, to).expect("both are GPUs of this map");
        path.fill(gpulane_path_t {
            sys_device: destination,
            link: chars(Some(pair.link())),
            reachable: pair.reachable().into(),
            reason: chars(pair.reason()),
            ..estimated(pair.estimate(pair.protocol(1 << 30, true)))
        });
        Ok(())
    })
}

/// Fills your `path` for the way from the endpoint's context to its peer's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpulane_endpoint_query(
    endpoint: Option<&gpulane_endpoint_t>,
    path: *mut gpulane_path_t,
) -> gpulane_status_t {
    call(|| {
        // SAFETY: the caller's promise.
        let (way, path) =
            (required(endpoint, "endpoint")?.0.path(), unsafe { Output::required(path, "path") }?);
        path.fill(gpulane_path_t {
            peer: way.peer().worker().into(),
            peer_sys_device: gpu_number(way.peer().gpu().map(|gpu| gpu.sys_device().index())),
            sys_device: sys_device(way.peer_gpu()),
            lane: chars(Some(way.lane())),
            link: chars(way.link()),
            reachable: way.reachable().into(),
            reason: chars(way.reason()),
            ..estimated(way.estimate())
        });
        Ok(())
    })
}

/// Fills your `gpu` with our entry for a sys_device of the peer's. If we have none, as for a GPU of another host, it
/// gets only the bus id and the UUID.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpulane_translate(
    endpoint: Option<&gpulane_endpoint_t>,
    peer_sys_device: c_int,
    gpu: *mut gpulane_gpu_t,
) -> gpulane_status_t {
    call(|| {
        // SAFETY: the caller's promise.
        let (way, gpu) = (required(endpoint, "endpoint")?.0.path(), unsafe { Output::required(gpu, "gpu") }?);
        let listed = way.peer().gpus();
        let theirs = listed.iter().find(|gpu| gpu.sys_device().index() == peer_sys_device as usize);
        let theirs = theirs.ok_or_else(|| no_gpu(peer_sys_device, "the peer's map", listed.len()))?;
        let (bus_id, uuid) = (chars(Some(theirs.bus_id())), chars(Some(theirs.uuid())));
        gpu.fill(gpulane_gpu_t { bus_id, uuid, ..describe(way.translate(theirs.sys_device())) });
        Ok(())
    })
}
