use std::fmt::Debug;
use std::process::Command;
use std::time::{Duration, Instant};

use gpulane::Result;
use gpulane::devices::{Buffer, Device, DeviceMap, Kernel, Launch, Stream};
use gpulane_testkit::{Test, need_ucx, program};

pub use gpulane_testkit::Server;

pub const KEY: &str = "the key of the tests' own servers";
pub const PTX: &str = include_str!("../../../../tests/kernels/kernels.ptx");
pub const MIB: usize = 1 << 20;

/// Where a test's device is.
#[derive(Clone, Copy, PartialEq)]
pub enum Place {
    Local,
    /// A server that the same-host lanes reach.
    Near,
    /// A server that calls itself another host, so that UCX reaches it over loopback.
    Far,
}

pub const PLACES: [(Place, &str); 3] = [(Place::Local, "local"), (Place::Near, "near"), (Place::Far, "far")];

pub fn gpulane() -> Command {
    Command::new(program("gpulane"))
}

pub fn serve(place: Place, flags: &[&str]) -> Server {
    serve_by(&mut gpulane(), place, flags)
}

pub fn serve_by(command: &mut Command, place: Place, flags: &[&str]) -> Server {
    if place == Place::Far {
        need_ucx();
        command.env("GPULANE_HOST_ID", format!("{:?}", Instant::now()));
    }
    Server::start(command, "127.0.0.1", flags)
}

pub fn open(map: impl AsRef<str>) -> Vec<Device> {
    map.as_ref().parse::<DeviceMap>().unwrap().open().unwrap()
}

/// GPU 0 of each place, with a server of its own for each remote one.
pub fn open_places(places: &[Place]) -> (Vec<Device>, Vec<Server>) {
    let mut servers = Vec::new();
    let entry = |&place: &Place| match place {
        Place::Local => "0".into(),
        _ => {
            servers.push(serve(place, &[]));
            format!("{}/0", servers[servers.len() - 1].at)
        }
    };
    let map = DeviceMap::new(places.iter().map(entry)).unwrap();
    (map.open().unwrap(), servers)
}

/// One test for each place.
pub fn everywhere(name: &str, body: fn(&Device) -> Result<()>) -> [Test; 3] {
    PLACES.map(|(place, label)| {
        Test::any_gpu(format!("{name}::{label}"), move || {
            let (devices, _servers) = open_places(&[place]);
            body(&devices[0])
        })
    })
}

/// A stream with the tests' kernels.
pub struct Rig {
    pub stream: Stream,
    fill: Kernel,
    add: Kernel,
}

impl Rig {
    pub fn new(device: &Device) -> Result<Self> {
        let module = device.load_ptx(PTX)?;
        Ok(Self {
            stream: device.new_stream()?,
            fill: module.kernel("test_fill")?,
            add: module.kernel("test_add")?,
        })
    }

    /// Writes [`pattern`] after a delay.
    pub fn fill(&self, buffer: &Buffer<u8>, seed: u32, delay_ms: u64) -> Result<()> {
        let (len, delay) = (buffer.len() as u64, delay_ms * 1_000_000);
        let launch = Launch::new(&self.fill, [8, 1, 1], [256, 1, 1])
            .buffer(buffer)
            .value(&len)
            .value(&seed)
            .value(&delay);
        // SAFETY: the kernel stays within the buffer.
        unsafe { self.stream.launch(&launch) }
    }

    pub fn add(&self, buffer: &Buffer<u32>, value: u32) -> Result<()> {
        let len = buffer.len() as u64;
        // SAFETY: the kernel stays within the buffer.
        unsafe {
            self.stream.launch(
                &Launch::new(&self.add, [2, 1, 1], [64, 1, 1]).buffer(buffer).value(&len).value(&value),
            )
        }
    }

    pub fn read<T: bytemuck::Pod>(&self, buffer: &Buffer<T>) -> Result<Vec<T>> {
        let mut items = vec![T::zeroed(); buffer.len()];
        self.stream.download(buffer, &mut items).map(|()| items)
    }
}

/// As in `test_fill`.
pub fn pattern(len: usize, seed: u32) -> Vec<u8> {
    let byte = |index: u32| {
        (index.wrapping_mul(2_654_435_761).wrapping_add(seed.wrapping_mul(0x9E37_79B9)) >> 24) as u8
    };
    (0..len as u32).map(byte).collect()
}

#[track_caller]
pub fn fails<T: Debug>(result: Result<T>, words: &[&str]) {
    let message = result.unwrap_err().to_string();
    assert!(words.iter().all(|word| message.contains(word)), "{message:?} lacks some of {words:?}");
}

#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(30);
    while !holds() {
        assert!(Instant::now() < deadline, "it never happened that {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// The process ids of a server's sessions.
pub fn sessions(server: &Server) -> Vec<i32> {
    let is_child = |pid: &i32| status(*pid).is_some_and(|(_, parent)| parent == server.child.id());
    let entries = std::fs::read_dir("/proc").unwrap().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).filter(is_child).collect()
}

/// A process's state letter and its parent.
pub fn status(pid: i32) -> Option<(char, u32)> {
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    let mut fields = stat.rsplit_once(')')?.1.split_whitespace();
    Some((fields.next()?.chars().next()?, fields.next()?.parse().ok()?))
}
