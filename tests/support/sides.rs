//! Runs one function at both ends of a connection, over each lane.

use std::time::Instant;

use gpulane::{Address, Context, Endpoint, Lane, RemoteKey, Worker};
use gpulane_testkit::{Channel, Launch, Test};

use super::{Buffer, Kind};

/// The active message id of the sides' own talk.
const ASIDE: u64 = u64::MAX;

/// How the two sides are placed.
#[derive(Debug, Clone, Copy)]
pub struct Way {
    pub name: &'static str,
    /// A simulated machine, or `None` for one GPU of either driver.
    pub machine: Option<&'static str>,
    /// The second side's GPU. The first has GPU 0.
    pub gpu: usize,
    pub same_process: bool,
    pub lanes: &'static str,
    pub lane: Lane,
    /// Whether exportable GPU memory goes zero copy.
    pub maps: bool,
}

impl Way {
    pub const IPC: Self = Self {
        name: "cuda_ipc",
        machine: None,
        gpu: 0,
        same_process: false,
        lanes: "cuda_copy,cuda_ipc,shm",
        lane: Lane::CudaIpc,
        maps: true,
    };
    pub const COPY: Self = Self { name: "cuda_copy", same_process: true, lane: Lane::CudaCopy, ..Self::IPC };
    pub const SHM: Self = Self { name: "shm", lanes: "shm", lane: Lane::Shm, maps: false, ..Self::IPC };
    pub const PCIE: Self = Self { name: "cuda_ipc_pcie", machine: Some("pcie-4"), gpu: 2, ..Self::IPC };
    /// One way for each lane of one host, on one GPU.
    pub const ONE_GPU: [Self; 3] = [Self::COPY, Self::IPC, Self::SHM];
    /// Two hosts that share loopback. Their GPUs have equal UUIDs and bus ids.
    pub const UCX: Self =
        Self { name: "ucx", lanes: "cuda_copy,cuda_ipc,shm,ucx", lane: Lane::Ucx, ..Self::SHM };

    pub fn all() -> Vec<Self> {
        let (nvlink, apart) = (Some("dgx1-v100"), Some("no-p2p-2"));
        vec![
            Self::COPY,
            Self::IPC,
            Self::SHM,
            Self::UCX,
            Self { name: "cuda_copy_nvlink", machine: nvlink, gpu: 1, ..Self::COPY },
            Self { name: "cuda_ipc_nvlink", machine: nvlink, gpu: 1, ..Self::IPC },
            Self { name: "cuda_copy_no_p2p", machine: apart, gpu: 1, maps: false, ..Self::COPY },
            Self { name: "shm_no_p2p", machine: apart, gpu: 1, lane: Lane::Shm, maps: false, ..Self::IPC },
        ]
    }

    /// A test named `way::name` that runs `body` at both sides.
    pub fn test(self, name: &str, body: Body) -> Test {
        self.test_each(name, vec![("", body)])
    }

    /// As [`test`](Self::test), for what only a real GPU can do.
    pub fn real_gpu_test(self, name: &str, body: Body) -> Test {
        Test::real_gpu(format!("{}::{name}", self.name), move || self.run(&[("", body)]))
            .env("GPULANE_LANES", self.lanes)
    }

    fn test_each(self, name: &str, bodies: Vec<(&'static str, Body)>) -> Test {
        let (name, run) = (format!("{}::{name}", self.name), move || self.run(&bodies));
        let test = match self.machine {
            Some(machine) => Test::simulated(name, machine, run),
            None => Test::any_gpu(name, run),
        };
        test.env("GPULANE_LANES", self.lanes)
    }

    fn launch(self) -> Launch {
        if self.lane != Lane::Ucx {
            return Launch::new();
        }
        gpulane_testkit::need_ucx();
        Launch::new().env("GPULANE_HOST_ID", "the second host")
    }

    fn run(self, bodies: &[(&str, Body)]) {
        exit_on_panic();
        let mut peer = (!self.same_process).then(|| self.launch().spawn(second_side));
        if let Some(peer) = &mut peer {
            let distances = bodies.iter().map(|&(_, body)| (body as usize).wrapping_sub(anchor()));
            peer.send(&(self.name, distances.collect::<Vec<_>>()));
        }
        for &(name, body) in bodies {
            let start = Instant::now();
            eprintln!("{name} begins");
            let worker = Context::open(0).unwrap().worker().unwrap();
            if let Some(peer) = &mut peer {
                let address = swap_addresses(peer, &worker);
                Side::run(self, worker, &address, true, body);
            } else {
                let other = Context::open(self.gpu).unwrap().worker().unwrap();
                let (ours, theirs) = (worker.address().unwrap(), other.address().unwrap());
                let second = std::thread::spawn(move || Side::run(self, other, &ours, false, body));
                Side::run(self, worker, &theirs, true, body);
                second.join().unwrap();
            }
            eprintln!("{name} took {:.2?}", start.elapsed());
        }
    }
}

pub type Body = fn(&Side);

fn second_side(parent: &mut Channel) {
    exit_on_panic();
    let (name, distances): (String, Vec<usize>) = parent.recv();
    let way = Way::all().into_iter().chain([Way::PCIE]).find(|way| way.name == name).unwrap();
    for distance in distances {
        // SAFETY: the parent measured the distance to such a function in this same executable.
        let body = unsafe { std::mem::transmute::<usize, Body>(distance.wrapping_add(anchor())) };
        let worker = Context::open(way.gpu).unwrap().worker().unwrap();
        let address = swap_addresses(parent, &worker);
        Side::run(way, worker, &address, false, body);
    }
}

/// Unwinding could block in a free while a stream waits, and would leave the other side waiting.
fn exit_on_panic() {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        // SAFETY: it ends the process.
        unsafe { libc::_exit(101) }
    }));
}

fn anchor() -> usize {
    static ANCHOR: u8 = 0;
    (&raw const ANCHOR).addr()
}

pub fn swap_addresses(channel: &mut Channel, worker: &Worker) -> Address {
    channel.send_bytes(&worker.address().unwrap().to_bytes());
    Address::from_bytes(&channel.recv_bytes()).unwrap()
}

/// A test for each way and each named body.
///
/// A real driver takes half a second to start in each process, so there a way's bodies share one test, `way::family`.
pub fn on_ways(ways: &[Way], family: &str, bodies: &[(&'static str, Body)]) -> Vec<Test> {
    if std::env::var("GPULANE_TEST_DRIVER").is_ok_and(|driver| driver == "real") {
        return ways.iter().map(|way| way.test_each(family, bodies.to_vec())).collect();
    }
    let each = |way: &Way| {
        bodies
            .iter()
            .map(|&body| way.test_each(&format!("{family}::{}", body.0), vec![body]))
            .collect::<Vec<_>>()
    };
    ways.iter().flat_map(each).collect()
}

/// Pairs functions with their names, for [`on_ways`].
#[macro_export]
macro_rules! named {
    ($($body:ident),* $(,)?) => { &[$((stringify!($body), $body as $crate::support::Body)),*] };
}

pub struct Side {
    pub way: Way,
    pub context: Context,
    pub worker: Worker,
    pub peer: Endpoint,
    pub first: bool,
}

impl Side {
    fn run(way: Way, worker: Worker, peer: &Address, first: bool, body: fn(&Self)) {
        let side = Self {
            way,
            context: worker.context().clone(),
            peer: worker.connect(peer).unwrap(),
            worker,
            first,
        };
        assert_eq!(side.peer.path().lane(), way.lane);
        side.barrier();
        body(&side);
        // The body may have ended the connection, or the other side may be gone already.
        let _ = side.peer.send_am(ASIDE, &[], ()).wait().and_then(|()| side.peer.recv_am(ASIDE).wait());
    }

    /// The same side with a new endpoint.
    pub fn reconnect(&self) -> Self {
        let peer = self.worker.connect(self.peer.path().peer()).unwrap();
        Self { context: self.context.clone(), worker: self.worker.clone(), peer, ..*self }
    }

    /// Pairs of kinds: every one on one GPU, and between two GPUs each kind with itself and with two others.
    pub fn kind_pairs(&self) -> Vec<(Kind, Kind)> {
        let count = Kind::ALL.len();
        let steps = if self.way.machine.is_none() { &[0, 1, 2, 3, 4, 5, 6][..] } else { &[0, 1, 3] };
        (0..count)
            .flat_map(|from| {
                steps.iter().map(move |step| (Kind::ALL[from], Kind::ALL[(from + step) % count]))
            })
            .collect()
    }

    /// A seed that differs between the sides: this one's, and the other's.
    pub fn seeds(&self, round: usize) -> (u64, u64) {
        (2 * round as u64 + u64::from(self.first), 2 * round as u64 + u64::from(!self.first))
    }

    pub fn holding(&self, kind: Kind, bytes: &[u8]) -> Buffer {
        kind.holding(&self.context, bytes)
    }

    pub fn zeros(&self, kind: Kind, len: usize) -> Buffer {
        kind.zeros(&self.context, len)
    }

    /// Sends these bytes, and returns the other side's.
    #[track_caller]
    pub fn swap(&self, bytes: &[u8]) -> Vec<u8> {
        self.peer.send_am(ASIDE, bytes, ()).wait().unwrap();
        self.peer.recv_am(ASIDE).wait().unwrap().header().to_vec()
    }

    #[track_caller]
    pub fn swap_keys(&self, key: RemoteKey) -> RemoteKey {
        RemoteKey::from_bytes(&self.swap(&key.to_bytes())).unwrap()
    }

    #[track_caller]
    pub fn barrier(&self) {
        self.swap(&[]);
    }
}
