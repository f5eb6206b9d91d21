//! Starting: the plan that `gpulane run` left, the sessions, and the devices.

use std::os::fd::{IntoRawFd, RawFd};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{LazyLock, OnceLock};

use gpulane_abi::error::{Error, Result, ensure};
use gpulane_abi::names::Visible;
use gpulane_remote_protocol::agent::{Gpu, Identity, Plan};

use crate::context::Context;
use crate::link::Link;
use crate::memory::window::Window;
use crate::{handles, report};

/// The `CUdevice_attribute`s that promise mapped or managed memory, virtual memory management, arrays, or sharing with
/// other processes and devices. They read as 0, so that programs which ask take another way.
const DENIED_ATTRIBUTES: [usize; 28] = [
    19, 83, 88, 89, 91, 96, 100, 101, 102, 103, 107, 110, 112, 114, 116, 117, 119, 121, 124, 125, 128, 132,
    141, 142, 143, 144, 145, 146,
];

pub struct Device {
    pub ordinal: i32,
    pub link: &'static Link,
    pub window: &'static Window,
    /// Among the server's GPUs.
    pub position: u32,
    pub gpu: Gpu,
    pub default_pool: u64,
    pub pool: AtomicU64,
    primary: OnceLock<&'static Context>,
}

pub struct Client {
    pub links: Vec<&'static Link>,
    pub devices: Vec<Device>,
    descriptors: Vec<RawFd>,
}

static CLIENT: OnceLock<Result<Client>> = OnceLock::new();
static IS_FORK: AtomicBool = AtomicBool::new(false);

pub fn plan() -> Result<&'static Plan> {
    static PLAN: LazyLock<Option<Plan>> = LazyLock::new(|| Plan::inherited().map_err(report::say).ok());
    PLAN.as_ref().ok_or(Error::NO_DEVICE)
}

pub fn is_fork() -> bool {
    IS_FORK.load(Relaxed)
}

pub fn get() -> Result<&'static Client> {
    let client = CLIENT.get().filter(|_| !is_fork()).ok_or(Error::NOT_INITIALIZED)?;
    client.as_ref().map_err(|error| *error)
}

pub fn init() -> Result<&'static Client> {
    CLIENT.get_or_init(connect);
    get()
}

pub fn device(ordinal: i32) -> Result<&'static Device> {
    get()?.devices.get(ordinal as usize).ok_or(Error::INVALID_DEVICE)
}

/// The entries of the plan that `CUDA_VISIBLE_DEVICES` leaves.
fn visible(gpus: &[(String, Identity)]) -> Result<Vec<&str>> {
    let Some(list) = std::env::var_os("CUDA_VISIBLE_DEVICES") else {
        return Ok(gpus.iter().map(|(entry, _)| &entry[..]).collect());
    };
    let find = |word| match Visible::parse(word)? {
        Visible::Number(number) => gpus.get(number),
        Visible::Uuid(_, start) => {
            gpus.iter().find(|(_, gpu)| !start.is_empty() && gpu.uuid_digits().starts_with(&start))
        }
    };
    let mut chosen = Vec::new();
    for (entry, _) in list.to_string_lossy().split(',').map_while(find) {
        ensure(!chosen.contains(&&entry[..]), Error::INVALID_DEVICE)?;
        chosen.push(&entry[..]);
    }
    ensure(!chosen.is_empty(), Error::NO_DEVICE).map(|()| chosen)
}

fn connect() -> Result<Client> {
    let unavailable = |problem: String| {
        report::say(problem);
        Error::DEVICE_UNAVAILABLE
    };
    let plan = plan()?;
    let (grant, agent) = plan.start_agent(&visible(&plan.gpus)?.join(" ")).map_err(unavailable)?;
    let (mut links, mut windows, mut next_address) = (Vec::new(), Vec::new(), None);
    for (index, (server, greeting)) in grant.sessions.iter().enumerate() {
        let link = Link::open(&grant, index).map_err(|cause| {
            unavailable(format!("cannot reach the session on {server} at port {}: {cause}", greeting.port))
        })?;
        let memory = greeting.gpus.iter().map(|gpu| gpu.identity.memory as u64).fold(0, u64::saturating_add);
        windows.push(&*Box::leak(Box::new(Window::reserve(link, memory, &mut next_address)?)));
        links.push(link);
    }
    let devices = (0..).zip(&grant.devices).map(|(ordinal, &(session, position))| {
        let (mut gpu, default_pool) = (grant.sessions[session].1.gpus[position].clone(), handles::fresh());
        for which in DENIED_ATTRIBUTES {
            gpu.attributes.get_mut(which).into_iter().flatten().for_each(|value| *value = 0);
        }
        let (link, window, position, pool) =
            (links[session], windows[session], position as u32, default_pool.into());
        Device { ordinal, link, window, position, gpu, default_pool, pool, primary: OnceLock::new() }
    });
    let descriptors = links.iter().flat_map(|link| link.descriptors()).chain([agent.into_raw_fd()]).collect();
    // SAFETY: both handlers are functions of this library, which is preloaded and so never unloaded.
    unsafe {
        libc::pthread_atfork(None, None, Some(leave));
        plan.debug.then(|| libc::atexit(report::summarise));
    }
    Ok(Client { devices: devices.collect(), links, descriptors })
}

/// A forked child must not keep the sessions of a parent that has died.
extern "C" fn leave() {
    if let (false, Some(Ok(client))) = (IS_FORK.swap(true, Relaxed), CLIENT.get()) {
        // SAFETY: the child has none of the threads that use them, and each of its calls now fails first.
        client.descriptors.iter().for_each(|&descriptor| _ = unsafe { libc::close(descriptor) });
    }
}

impl Device {
    /// It may not be active.
    pub fn primary(&'static self) -> &'static Context {
        self.primary.get_or_init(|| Context::new(self, true))
    }

    pub fn attribute(&self, which: u32) -> Result<i32> {
        self.gpu.attributes.get(which as usize).copied().flatten().ok_or(Error::INVALID_VALUE)
    }

    pub fn shares_server_with(&self, other: &Self) -> bool {
        std::ptr::eq(self.link, other.link)
    }

    pub fn can_access(&self, other: &Self) -> bool {
        self.shares_server_with(other) && self.gpu.peers.get(other.position as usize) == Some(&true)
    }
}
