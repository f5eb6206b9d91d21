//! What the machine has, one finding a subject.

use std::time::Duration;

use anyhow::Result;
use gpulane::topology::{Gpu, Topology};
use gpulane::{Context, CudaError, Error, Key, UcxInfo, cudarc};
use gpulane_perf::{Case, Memory, Test};
use nvml_wrapper::Nvml;
use serde::Serialize;

use super::trial::Trials;
use crate::output::columns;

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Ok,
    Slow,
    Missing,
    Failed,
}

#[derive(Serialize)]
pub struct Check {
    name: &'static str,
    pub status: Status,
    found: String,
    effect: Option<&'static str>,
    remedy: Option<&'static str>,
}

impl Check {
    fn new(name: &'static str, found: impl ToString) -> Self {
        Self { name, status: Status::Ok, found: found.to_string(), effect: None, remedy: None }
    }

    fn but(self, status: Status, effect: &'static str, remedy: &'static str) -> Self {
        Self { status, effect: Some(effect), remedy: Some(remedy), ..self }
    }
}

/// It fails only on a bad setting.
pub fn all(trials: &mut Trials) -> Result<Vec<Check>> {
    let (host, contexts) = (Context::host()?, Context::open_all());
    let gpus: Vec<&Gpu> = contexts.iter().flatten().filter_map(Context::gpu).collect();
    let mut checks = vec![driver(contexts.as_ref().err(), &gpus), nvml(), shared_memory(trials)];
    if !gpus.is_empty() {
        checks.extend((!trials.has_hung()).then(|| ipc(trials)));
        checks.extend([peer_access(host.topology(), &gpus), estimates(host.topology(), gpus[0])]);
    }
    // Without a key UCX is shown only loopback.
    let keyed = Context::builder().key(Key::generate()?);
    let ucx_info = keyed.host()?.ucx_info();
    checks.extend([ucx(&ucx_info), key(&host)]);
    let gpu_direct = |ordinal| Ok(keyed.open(ordinal)?.ucx_info()?.gpu_direct);
    checks.extend(ucx_info.iter().map(|info| rdma(info, (0..gpus.len()).map(gpu_direct))));
    Ok(checks)
}

pub fn table(checks: &[Check]) -> String {
    let mut lines = Vec::new();
    for check in checks {
        let status = match check.status {
            Status::Ok => "ok",
            Status::Slow => "slow",
            Status::Missing => "missing",
            Status::Failed => "FAILED",
        };
        lines.push([check.name, status, &check.found].map(String::from));
        for (label, text) in [("effect", check.effect), ("remedy", check.remedy)] {
            lines.extend(text.map(|text| [String::new(), String::new(), format!("{label}: {text}")]));
        }
    }
    columns(&lines)
}

fn driver(error: Option<&Error>, gpus: &[&Gpu]) -> Check {
    if let Some(error) = error {
        let remedy = match error {
            Error::Cuda(CudaError::NoDriver | CudaError::OldDriver { .. }) => {
                "install NVIDIA's driver, 525 or later; start a container with --gpus all"
            }
            _ => "check nvidia-smi, CUDA_VISIBLE_DEVICES and this user's access to /dev/nvidia*",
        };
        return Check::new("driver", error).but(Status::Missing, "only host memory can be sent", remedy);
    }
    let mut version = 0;
    // SAFETY: the driver has loaded, and writes one integer.
    let _ = unsafe { cudarc::driver::sys::cuDriverGetVersion(&mut version) };
    let alike = gpus.chunk_by(|a, b| a.name() == b.name());
    let models: Vec<_> = alike.map(|run| format!("{} x {}", run.len(), run[0].name())).collect();
    Check::new("driver", format!("CUDA {}.{}; {}", version / 1000, version % 1000 / 10, models.join(", ")))
}

fn nvml() -> Check {
    match Nvml::init().and_then(|nvml| nvml.sys_driver_version()) {
        Ok(version) => Check::new("nvml", format!("driver {version}")),
        Err(error) => Check::new("nvml", format!("libnvidia-ml.so.1 cannot be used: {error}")).but(
            Status::Missing,
            "NVLinks and hidden GPUs are not seen, so estimates and choices of GPUs are worse",
            "it comes with the driver; give a container NVIDIA_DRIVER_CAPABILITIES=compute,utility",
        ),
    }
}

fn shared_memory(trials: &mut Trials) -> Check {
    match trials.run(&Case::new(Test::TagLat, Memory::Host, 64 << 10), Duration::ZERO) {
        Ok(result) if result.lane == "shm" => Check::new("shm", "two processes swapped host memory"),
        Ok(result) => Check::new("shm", format!("two processes used the {} lane", result.lane)).but(
            Status::Slow,
            "messages within this host go through the network stack",
            "add shm to GPULANE_LANES",
        ),
        Err(error) => Check::new("shm", format!("{error:#}")).but(
            Status::Failed,
            "processes of this host cannot talk",
            "check GPULANE_LANES, and that loopback, Unix sockets and memfd_create are allowed",
        ),
    }
}

fn ipc(trials: &mut Trials) -> Check {
    let mut unmapped = Vec::new();
    for memory in [Memory::Cuda, Memory::CudaPool, Memory::CudaVmm] {
        match trials.run(&Case::new(Test::TagLat, memory, 1 << 20), Duration::ZERO) {
            Ok(result) if result.protocol.as_deref() == Some("zero copy") => {}
            Ok(result) => {
                unmapped.push(format!("{memory} memory: {}", result.fallback.unwrap_or(result.lane)))
            }
            // Some GPUs have no pools or virtual memory management at all.
            Err(error) if memory != Memory::Cuda && !trials.has_hung() => unmapped.push(format!("{error:#}")),
            Err(error) => {
                return Check::new("ipc", format!("{error:#}")).but(
                    Status::Failed,
                    "two processes cannot swap memory of GPU 0",
                    "check that it has free memory, and that `nvidia-smi -q -d COMPUTE` shows mode Default",
                );
            }
        }
    }
    if unmapped.is_empty() {
        return Check::new(
            "ipc",
            "two processes mapped each other's cuda, cuda-pool and cuda-vmm memory on GPU 0",
        );
    }
    Check::new("ipc", unmapped.join("; ")).but(
        Status::Slow,
        "such memory is copied twice between processes, or cannot be allocated",
        "leave cuda_ipc in GPULANE_LANES; start containers with --ipc host --pid host",
    )
}

fn peer_access(topology: &Topology, gpus: &[&Gpu]) -> Check {
    let ends = gpus.iter().flat_map(|a| gpus.iter().map(move |b| (a.sys_device(), b.sys_device())));
    let pairs: Vec<_> = ends.filter(|(a, b)| a != b).filter_map(|(a, b)| topology.pair(a, b)).collect();
    let (count, reasons) = (pairs.len(), pairs.iter().filter_map(|pair| pair.reason()).collect::<Vec<_>>());
    match reasons.first() {
        None if count == 0 => Check::new("peer_access", "one GPU needs none"),
        None => Check::new("peer_access", format!("all {count} ordered pairs")),
        Some(first) => {
            Check::new("peer_access", format!("{} of {count} ordered pairs lack it; {first}", reasons.len()))
                .but(
                    Status::Slow,
                    "those pairs copy through host memory",
                    "choose GPUs with `gpulane topo --best K`; on PCIe, check ACS and the IOMMU (iommu=pt)",
                )
        }
    }
}

fn estimates(topology: &Topology, gpu: &Gpu) -> Check {
    let slow = topology.slow_links();
    if !slow.is_empty() {
        return Check::new("estimates", slow.join("; ")).but(
            Status::Slow,
            "the last calibration found these paths far slower than they should be",
            "check link widths in `nvidia-smi -q` and ACS, then run `gpulane topo --calibrate` on idle GPUs",
        );
    }
    let own = topology.pair(gpu.sys_device(), gpu.sys_device());
    let source = match own.is_some_and(|pair| pair.direct().is_calibrated()) {
        true => "calibrated",
        false => "from the model; `gpulane topo --calibrate` measures them",
    };
    let notes = topology.assumptions().iter().map(|note| format!("; {note}"));
    Check::new("estimates", source.to_owned() + &notes.collect::<String>())
}

fn ucx(info: &gpulane::Result<UcxInfo>) -> Check {
    match info {
        Ok(UcxInfo { version: (major, minor, release), transports, .. }) => {
            let check =
                Check::new("ucx", format!("{major}.{minor}.{release} with {}", transports.join(", ")));
            if !transports.iter().all(|name| name.contains("/memory") || name.ends_with("/cuda")) {
                return check;
            }
            check.but(
                Status::Missing,
                "none of them is a network, so other hosts cannot be reached",
                "add tcp or rc to UCX_TLS",
            )
        }
        Err(error) => Check::new("ucx", error).but(
            Status::Missing,
            "other hosts cannot be reached; one host needs no UCX",
            "install UCX 1.12 or later, or correct GPULANE_UCX_PATH and the UCX_* variables",
        ),
    }
}

fn key(context: &Context) -> Check {
    if context.has_key() {
        return Check::new("key", "set");
    }
    Check::new("key", "neither GPULANE_KEY nor GPULANE_KEY_FILE is set").but(
        Status::Missing,
        "only this user's processes on this host can connect, unless a program or MPI brings a key",
        "(umask 077; openssl rand -hex 32 > FILE), and name FILE in GPULANE_KEY_FILE on each host",
    )
}

/// `gpu_direct` asks, for each GPU in turn, whether UCX registers its memory.
fn rdma(info: &UcxInfo, gpu_direct: impl ExactSizeIterator<Item = gpulane::Result<bool>>) -> Check {
    if !info.rdma {
        return Check::new("rdma", "UCX has no RDMA transport").but(
            Status::Slow,
            "data for other hosts goes by TCP, and GPU memory is staged through the host",
            "with InfiniBand or RoCE cards, install rdma-core and check UCX_TLS and UCX_NET_DEVICES",
        );
    }
    if gpu_direct.len() == 0 {
        return Check::new("rdma", "for host memory");
    }
    let staged = gpu_direct.enumerate().filter_map(|(ordinal, answer)| match answer {
        Ok(true) => None,
        Ok(false) => Some(format!("GPU {ordinal}")),
        Err(error) => Some(format!("GPU {ordinal} ({error})")),
    });
    match staged.collect::<Vec<_>>().join(", ") {
        staged if staged.is_empty() => Check::new("rdma", "for host and GPU memory"),
        staged => Check::new("rdma", format!("for host memory; UCX cannot register the memory of {staged}")).but(
            Status::Slow,
            "that memory is staged through the host on its way to other hosts",
            "use a UCX built --with-cuda, and load nvidia-peermem or use NVIDIA's open kernel modules for dma-buf",
        ),
    }
}
