//! Peers to disturb, and the measures of what a process holds.

use std::time::{Duration, Instant};

use gpulane::{Context, Endpoint, Error, Failure, RemoteKey, Request, Worker};
use gpulane_testkit::{Channel, Peer, Test};

use crate::support::{Buffer, Kind, swap_addresses};

/// A request that takes this long has hung.
pub const HANG: Duration = Duration::from_secs(30);
/// A deadline that is meant to pass.
pub const BRIEF: Duration = Duration::from_millis(50);

/// The lanes between processes.
pub const LANES: [&str; 3] = ["cuda_ipc", "shm", "ucx"];

/// A test named `family::lane::name` that allows only this lane. One that `needs_gpu` runs on a real GPU over
/// cuda_ipc alone, as starting CUDA takes half a second a process.
pub fn on_lane(
    family: &str,
    lane: &'static str,
    name: &str,
    needs_gpu: bool,
    body: impl FnOnce() + 'static,
) -> Test {
    let name = format!("{family}::{lane}::{name}");
    let body = move || {
        (lane == "ucx").then(gpulane_testkit::need_ucx);
        body()
    };
    let test = match needs_gpu {
        false => Test::no_driver(name, body),
        true if lane == "cuda_ipc" => Test::any_gpu(name, body),
        true => Test::simulated(name, "h100-1", body),
    };
    test.env("GPULANE_LANES", lane)
}

/// A count from this variable.
pub fn count(variable: &str, default: usize) -> usize {
    std::env::var(variable)
        .map_or(default, |text| text.parse().unwrap_or_else(|_| panic!("{variable} is no count")))
}

pub fn worker() -> Worker {
    Context::open(0).unwrap().worker().unwrap()
}

/// A worker that does nothing unless it is polled, so that a test can halt it at a chosen step.
pub fn manual_worker() -> Worker {
    Context::builder().progress_thread(false).open(0).unwrap().worker().unwrap()
}

pub fn meet(channel: &mut Channel, worker: &Worker) -> Endpoint {
    worker.connect(&swap_addresses(channel, worker)).unwrap()
}

pub fn swap_keys(channel: &mut Channel, key: RemoteKey) -> RemoteKey {
    channel.send_bytes(&key.to_bytes());
    RemoteKey::from_bytes(&channel.recv_bytes()).unwrap()
}

/// Waits to be killed.
pub fn idle(parent: &mut Channel) {
    parent.recv_bytes();
}

/// Unlike [`Peer::kill`], it does not wait. Returns the moment of the signal.
pub fn strike(pid: u32) -> Instant {
    let now = Instant::now();
    // SAFETY: the process is a child that has not been reaped.
    assert_eq!(unsafe { libc::kill(pid as i32, libc::SIGKILL) }, 0);
    now
}

#[track_caller]
pub fn ended<B: Send + 'static, T>(mut request: Request<B, T>) -> Result<T, Failure<B>> {
    assert!(request.test_for(HANG), "a request hangs");
    request.wait()
}

#[track_caller]
pub fn error_of<B: Send + 'static, T>(request: Request<B, T>) -> Error {
    ended(request).err().expect("it should have failed").into()
}

/// A buffer on which no work is queued.
pub fn ready(context: &Context, kind: Kind, bytes: &[u8]) -> Buffer {
    let buffer = kind.holding(context, bytes);
    buffer.bytes();
    buffer
}

/// Gives a buffer other bytes. On a GPU it keeps its allocation, and so a peer's mapping.
pub fn refill(context: &Context, kind: Kind, mut buffer: Buffer, bytes: &[u8]) -> Buffer {
    if kind.is_host() {
        return kind.holding(context, bytes);
    }
    context.cuda().unwrap().default_stream().memcpy_htod(bytes, &mut buffer.on_gpu_mut()).unwrap();
    buffer
}

/// Another peer of the worker, whom no other's fate may disturb.
pub struct Bystander {
    endpoint: Endpoint,
    _process: Peer,
}

impl Bystander {
    pub fn of(worker: &Worker) -> Self {
        let mut process = Peer::spawn(|parent| {
            let endpoint = meet(parent, &Context::host().unwrap().worker().unwrap());
            while let Ok(message) = endpoint.recv_am(0).wait()
                && !message.header().is_empty()
            {
                endpoint.send_am(0, message.header(), ()).wait().unwrap();
            }
        });
        let bystander = Self { endpoint: meet(&mut process, worker), _process: process };
        bystander.answers();
        bystander
    }

    #[track_caller]
    pub fn answers(&self) {
        ended(self.endpoint.send_am(0, b"still there?", ())).unwrap();
        assert_eq!(ended(self.endpoint.recv_am(0)).unwrap().header(), b"still there?");
    }
}

impl Drop for Bystander {
    fn drop(&mut self) {
        drop(self.endpoint.send_am(0, &[], ()));
    }
}

/// Has the worker's first copy load the kernels and make its stream, which takes GPU memory.
pub fn warm_up(worker: &Worker) {
    let own = worker.connect(&worker.address().unwrap()).unwrap();
    let sending = own.send(0, Kind::CUDA.zeros(worker.context(), 8));
    ended(own.recv(0, Kind::CUDA.zeros(worker.context(), 8))).and(ended(sending)).unwrap();
}

/// Sends this process's warnings to a file, and returns what counts a text in them.
pub fn warnings() -> impl Fn(&str) -> usize {
    let path = gpulane_testkit::scratch().join(format!("log-{}", std::process::id()));
    let log = std::sync::Arc::new(std::fs::File::create(&path).unwrap());
    tracing_subscriber::fmt().with_max_level(tracing::Level::WARN).with_writer(log).init();
    move |text| std::fs::read_to_string(&path).unwrap().matches(text).count()
}

pub fn descriptors() -> usize {
    std::fs::read_dir("/proc/self/fd").unwrap().count()
}

/// The bytes that `malloc` has given out.
pub fn heap() -> usize {
    // SAFETY: it only reads counters.
    let info = unsafe { libc::mallinfo2() };
    info.uordblks + info.hblkhd
}

pub fn free_gpu_memory(context: &Context) -> usize {
    let cuda = context.cuda().unwrap();
    // A pool gives its free memory back at a synchronisation.
    cuda.synchronize().unwrap();
    gpulane::cudarc::driver::result::mem_get_info().unwrap().0
}
