//! What is known of the way to a peer, once its devices are translated to ours.

use std::fmt;
use std::ops::RangeInclusive;

use smallvec::SmallVec;

use super::address::Address;
use super::context_info::{ContextInfo, Machine};
use super::lanes::{Lane, Lanes};
use super::protocol::frame::Mode;
use super::protocol::{Case, Reach, Route, VERSION, Why};
use crate::cuda::is_mps_client;
use crate::topology::{Estimate, Gpu, Link, Pair, PeerSysDevice, Protocol, SysDevice};
use crate::{Error, Result, process};

/// What an H100 takes to turn from one process's work to another's.
const PROCESS_SWITCH_NS: u32 = 145_000;
/// Below this, copies through the host are as quick as two kernels even where nothing switches, as under MPS.
const SMALLEST_BOUNCE: usize = 256 << 10;

/// What carries a connection's frames.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Carrier {
    Process,
    Socket,
    Network,
}

impl Carrier {
    /// The best one that both sides allow.
    pub fn best(info: &ContextInfo, peer: &Address) -> Result<Self> {
        if peer.0.protocol != VERSION {
            return Err(Error::Version {
                what: "the peer's protocol",
                ours: VERSION,
                theirs: peer.0.protocol,
            });
        }
        let (lanes, same_host) = (common_lanes(info, peer), peer.0.host == info.machine.host);
        if same_host && peer.0.process == process::id() && lanes.has(Lane::CudaCopy) {
            Ok(Self::Process)
        } else if same_host && lanes.has_socket() {
            Ok(Self::Socket)
        } else if lanes.has(Lane::Ucx) {
            Ok(Self::Network)
        } else {
            Err(peer.unreachable("no lane that both sides allow leads there; see GPULANE_LANES"))
        }
    }

    pub fn allows_network(info: &ContextInfo, peer: &Address) -> bool {
        common_lanes(info, peer).has(Lane::Ucx)
    }
}

fn common_lanes(info: &ContextInfo, peer: &Address) -> Lanes {
    Lanes(info.config.lanes.0 & peer.0.lanes.0)
}

/// The way from a context to a peer's: the lane, the peer's GPUs in local terms, and what a transfer costs.
///
/// This is the topology's prediction. [`Endpoint::fallback`](crate::Endpoint::fallback) tells if it proved wrong.
#[derive(Clone)]
pub struct Path {
    peer: Address,
    machine: &'static Machine,
    gpu: Option<&'static Gpu>,
    pub(crate) carrier: Carrier,
    /// Whether GPU memory may be exported to the peer.
    pub(crate) maps: bool,
    /// Whether the network is used only because the socket of a peer on this host is out of reach.
    detour: bool,
    /// For each GPU in the peer's address.
    translated: SmallVec<[Option<SysDevice>; 16]>,
    pair: Option<Pair>,
    /// Unset if either context is host-only.
    denial: Option<Why>,
    estimate: Estimate,
    eager_limit: usize,
    bounce_threshold: usize,
    cma: bool,
}

impl Path {
    pub(crate) fn new(info: &ContextInfo, peer: Address, carrier: Carrier) -> Self {
        let (machine, topology) = (info.machine, &info.machine.topology);
        let same_host = peer.0.host == machine.host;
        let find = |uuid| topology.find_gpu(uuid).filter(|_| same_host).map(Gpu::sys_device);
        let translated = peer.gpus().iter().map(|gpu| find(gpu.uuid())).collect();
        let (ours, theirs) = (info.gpu.map(Gpu::sys_device), peer.gpu().and_then(|gpu| find(gpu.uuid())));
        let pair = ours.zip(theirs).and_then(|(ours, theirs)| topology.pair(ours, theirs));
        let maps = match carrier {
            Carrier::Process => true,
            // A process cannot open its own IPC handles.
            Carrier::Socket => {
                common_lanes(info, &peer).has(Lane::CudaIpc) && peer.0.process != process::id()
            }
            Carrier::Network => false,
        };
        let detour = carrier == Carrier::Network && same_host && common_lanes(info, &peer).has_socket();
        let denial = ours.and(peer.gpu()).and_then(|_| denial(carrier, detour, maps, pair.as_ref()));
        let estimate = match pair {
            _ if carrier == Carrier::Network => topology.network_estimate(ours),
            Some(pair) if denial.is_none() => pair.estimate(pair.protocol(1 << 30, true)),
            _ => topology.staged_estimate(ours, theirs),
        };
        let eager_limit = info.config.eager_limit;
        Self {
            peer,
            machine,
            gpu: info.gpu,
            carrier,
            maps,
            detour,
            translated,
            pair,
            denial,
            estimate,
            eager_limit,
            bounce_threshold: info.config.bounce_threshold,
            cma: info.config.cma,
        }
    }

    /// The peer's address.
    pub fn peer(&self) -> &Address {
        &self.peer
    }

    /// The lane that carries data between the two contexts.
    pub fn lane(&self) -> Lane {
        match self.carrier {
            Carrier::Process => Lane::CudaCopy,
            Carrier::Socket if self.reachable() => Lane::CudaIpc,
            Carrier::Socket => Lane::Shm,
            Carrier::Network => Lane::Ucx,
        }
    }

    /// The local entry for one of the peer's GPUs. `None` if it is on another host, or not visible here.
    ///
    /// A GPU that only NVML shows here has an entry, without a [`cuda_ordinal`](Gpu::cuda_ordinal).
    #[inline]
    pub fn translate(&self, device: PeerSysDevice) -> Option<&Gpu> {
        self.machine.topology.gpu(self.translated[self.peer.position(device)?]?)
    }

    /// The local entry for the GPU of the peer's context.
    pub fn peer_gpu(&self) -> Option<&Gpu> {
        self.translate(self.peer.gpu()?.sys_device())
    }

    /// What joins the two contexts' GPUs, if both are on this host and visible.
    pub fn link(&self) -> Option<Link> {
        self.pair.map(|pair| pair.link())
    }

    /// Whether this context's GPU can map the memory of the peer's, so that transfers need no host staging.
    pub fn reachable(&self) -> bool {
        self.pair.is_some() && self.denial.is_none()
    }

    /// Why it is not [`reachable`](Self::reachable).
    pub fn reason(&self) -> Option<String> {
        match self.denial {
            _ if self.reachable() => None,
            _ if self.peer.0.host != self.machine.host => Some("the peer is on another host".into()),
            _ if self.detour => Some(self.explain(Why::NoSocket)),
            Some(Why::Natural) => Some("the connection uses the ucx lane".into()),
            Some(why) => Some(self.explain(why)),
            None => Some("one of the two contexts has no GPU".into()),
        }
    }

    /// What a transfer between the two contexts' memory costs, for buffers that can be exported.
    #[inline]
    pub fn estimate(&self) -> Estimate {
        self.estimate
    }

    /// The same for the protocol that a transfer takes, as [`protocols`](Self::protocols) predicts it or
    /// [`Counters`](crate::Counters) show it. One that this path cannot use gives [`estimate`](Self::estimate).
    pub fn estimate_for(&self, protocol: Protocol) -> Estimate {
        let Some(pair) = self.pair.filter(|_| self.reachable()) else { return self.estimate };
        let takes_turns = || self.carrier == Carrier::Socket && pair.link() == Link::Same && !is_mps_client();
        match protocol {
            // Each process makes one of the two copies.
            Protocol::DeviceBounce if takes_turns() => pair.estimate(protocol).delayed(PROCESS_SWITCH_NS),
            _ => pair.estimate(protocol),
        }
    }

    /// Which protocol serves which message, and why.
    pub fn protocols(&self) -> Vec<ProtocolRow> {
        let row = |memory, sizes, protocol, reason: &str| ProtocolRow {
            memory,
            sizes,
            protocol,
            reason: reason.into(),
        };
        let (limit, local) = (self.eager_limit, self.carrier == Carrier::Process);
        let large = limit + 1..=usize::MAX;
        let mut rows = vec![row("host", 0..=limit, Protocol::Eager, "the data fits in the announcement")];
        rows.push(match self.carrier {
            Carrier::Process => row("host", large, Protocol::ZeroCopy, "both buffers are in this process"),
            Carrier::Socket if self.cma => row(
                "host",
                large,
                Protocol::ZeroCopy,
                "the kernel copies between the processes, where it allows that",
            ),
            _ => row("host", large, Protocol::HostStaging, "another process cannot map the buffer"),
        });
        let (Some(ours), Some(theirs)) = (self.gpu, self.peer.gpu()) else { return rows };
        let reach = self.reach(ours.sys_device(), theirs.sys_device());
        for (memory, mappable) in [("exportable GPU", true), ("other GPU", local)] {
            for len in (0..usize::BITS).map(|log| 1usize << log) {
                let (reach, obstacle) = (reach.as_ref().map_err(|&why| why), Why::NotExportable);
                let (messages, is_answer, can_push, leads) = (1, false, false, true);
                let case =
                    Case { len, messages, is_answer, reach, can_pull: mappable, can_push, leads, obstacle };
                let (protocol, reason) = match case.route() {
                    Route::Pull | Route::Fetch(Mode::Push, _) => {
                        (Protocol::ZeroCopy, "one side maps the other's buffer".into())
                    }
                    Route::Fetch(Mode::Bounce | Mode::SharedBounce, why) => {
                        (Protocol::DeviceBounce, self.explain(why))
                    }
                    Route::Fetch(Mode::Stage, why) => (Protocol::HostStaging, self.explain(why)),
                };
                let end = if len > usize::MAX / 2 { usize::MAX } else { len };
                match rows.last_mut().filter(|last| (last.memory, last.protocol) == (memory, protocol)) {
                    Some(last) => last.sizes = *last.sizes.start()..=end,
                    None => rows.push(row(memory, len / 2 + 1..=end, protocol, &reason)),
                }
            }
        }
        rows
    }

    /// How a local GPU reaches one of the peer's.
    pub(crate) fn reach(&self, ours: SysDevice, theirs: PeerSysDevice) -> Result<Reach, Why> {
        let theirs = self.translate(theirs).map(Gpu::sys_device);
        let pair = theirs.and_then(|theirs| self.machine.topology.pair(ours, theirs));
        match (denial(self.carrier, self.detour, self.maps, pair.as_ref()), pair) {
            (Some(why), _) => Err(why),
            (None, Some(pair)) if theirs != Some(ours) => Ok(Reach::Peer(pair)),
            (None, _) if self.bounce_threshold > 0 => {
                Ok(Reach::Same { bounce_from: [self.bounce_threshold; 2] })
            }
            (None, pair) => {
                Ok(Reach::Same { bounce_from: [2, 1].map(|switches| bounce_from(pair, switches)) })
            }
        }
    }

    pub(crate) fn explain(&self, why: Why) -> String {
        let detail = self.pair.filter(|_| why == Why::NoPeerAccess).and_then(|pair| pair.reason());
        detail.unwrap_or_else(|| why.describe().into())
    }
}

/// The size from which two processes on one GPU are quicker with a bounce buffer than through the host.
///
/// Each makes one of the two copies, so a GPU that is time-sliced has to switch between them. Copies to and from the host
/// switch nothing.
fn bounce_from(pair: Option<Pair>, switches: u32) -> usize {
    let Some(pair) = pair.filter(|_| !is_mps_client()) else { return SMALLEST_BOUNCE };
    let ns_per_byte = |protocol| 1.0 / pair.estimate(protocol).bandwidth().gbps();
    let saved = ns_per_byte(Protocol::HostStaging) - ns_per_byte(Protocol::DeviceBounce);
    ((f64::from(switches * PROCESS_SWITCH_NS) / saved) as usize).max(SMALLEST_BOUNCE)
}

fn denial(carrier: Carrier, detour: bool, maps: bool, pair: Option<&Pair>) -> Option<Why> {
    match pair {
        _ if detour => Some(Why::NoSocket),
        _ if carrier == Carrier::Network => Some(Why::Natural),
        _ if !maps => Some(Why::LaneOff),
        None => Some(Why::UnknownGpu),
        Some(pair) => (!pair.reachable()).then_some(Why::NoPeerAccess),
    }
}

impl fmt::Debug for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Path({} to {})", self.lane(), self.peer)
    }
}

/// One row of [`Path::protocols`].
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct ProtocolRow {
    /// The memory of both sides: `host`, `exportable GPU` or `other GPU`.
    pub memory: &'static str,
    /// The sizes in bytes, to the nearest power of two.
    pub sizes: RangeInclusive<usize>,
    /// How such a message moves.
    pub protocol: Protocol,
    /// Why.
    pub reason: String,
}

impl fmt::Display for ProtocolRow {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sizes = match *self.sizes.end() {
            usize::MAX => format!("{} B and up", self.sizes.start()),
            end => format!("{} to {end} B", self.sizes.start()),
        };
        write!(f, "{:<15} {sizes:<20} {:<22} {}", self.memory, self.protocol, self.reason)
    }
}
