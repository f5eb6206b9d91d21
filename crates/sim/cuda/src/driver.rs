//! The state of the driver in one process.

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use gpulane_machine::{DIRECTORY_VARIABLE, Gpu, MACHINE_FILE, Machine};
use parking_lot::Mutex;

use crate::abi::{Handle, Location};
use crate::api::event::Event;
use crate::api::graph::{Executable, Owned};
use crate::api::module::{Function, Module};
use crate::context::{self, Context};
use crate::error::{Error, Result, ensure};
use crate::graph::Graph;
use crate::handles::Handles;
use crate::ledger::Ledger;
use crate::memory::{Physical, Pool, Space};
use crate::stream::Stream;
use crate::{entry, visible};

/// A visible GPU.
pub struct Device {
    pub ordinal: i32,
    /// Its index in the machine, which every process agrees on.
    pub gpu: usize,
    pub description: Gpu,
    pub primary: &'static Context,
    pub default_pool: Arc<Pool>,
    pub current_pool: Mutex<Arc<Pool>>,
}

pub struct Driver {
    pub devices: Vec<Device>,
    pub ledger: &'static Ledger,
    pub space: Space,
    pub contexts: Handles<&'static Context>,
    pub streams: Handles<Arc<Stream>>,
    pub events: Handles<Arc<Event>>,
    pub modules: Handles<Arc<Module>>,
    pub functions: Handles<Arc<Function>>,
    pub graphs: Handles<Arc<Graph>>,
    pub executables: Handles<Arc<Executable>>,
    pub user_objects: Handles<Owned>,
    pub pools: Handles<Arc<Pool>>,
    pub physical: Handles<Arc<Physical>>,
}

static DRIVER: OnceLock<Result<Driver>> = OnceLock::new();
static FORKED: AtomicBool = AtomicBool::new(false);

pub fn init() -> Result {
    ensure(!FORKED.load(Relaxed), Error::NOT_INITIALIZED)?;
    DRIVER.get_or_init(Driver::start).as_ref().map(drop).map_err(|error| *error)
}

pub fn get() -> Result<&'static Driver> {
    match DRIVER.get() {
        Some(Ok(driver)) if !FORKED.load(Relaxed) => Ok(driver),
        _ => Err(Error::NOT_INITIALIZED),
    }
}

fn read_machine() -> std::result::Result<(PathBuf, Machine), String> {
    let directory = std::env::var_os(DIRECTORY_VARIABLE)
        .map(PathBuf::from)
        .ok_or_else(|| format!("{DIRECTORY_VARIABLE} is not set; start the program with `gpulane sim`"))?;
    let path = directory.join(MACHINE_FILE);
    let text = std::fs::read(&path).map_err(|error| format!("{}: {error}", path.display()))?;
    let machine = serde_json::from_slice(&text).map_err(|error| format!("{}: {error}", path.display()))?;
    Ok((directory, machine))
}

impl Driver {
    fn start() -> Result<Self> {
        extern "C" fn in_child() {
            FORKED.store(true, Relaxed);
        }
        let (directory, machine) = read_machine().map_err(|reason| {
            eprintln!("simulated CUDA driver: {reason}");
            Error::NO_DEVICE
        })?;
        std::sync::LazyLock::force(&crate::queues::COUNT);
        let visible = visible::select(&machine)?;
        let sizes = machine.gpus.iter().map(|gpu| gpu.memory_bytes).collect();
        let ledger = Ledger::join(&directory, sizes).inspect_err(|_| {
            eprintln!("simulated CUDA driver: cannot set up its files in {}", directory.display());
        })?;
        // SAFETY: the handler only stores to an atomic, and the library is never unloaded.
        unsafe { libc::pthread_atfork(None, None, Some(in_child)) };

        let (contexts, pools) = (Handles::default(), Handles::default());
        let devices = (0..).zip(visible).map(|(ordinal, gpu)| {
            let (primary, default_pool) = (Context::new(ordinal, gpu, true), Pool::local(gpu, None));
            contexts.insert(primary.handle, primary);
            pools.insert(default_pool.handle, default_pool.clone());
            let (description, current_pool) = (machine.gpus[gpu].clone(), Mutex::new(default_pool.clone()));
            Device { ordinal, gpu, description, primary, default_pool, current_pool }
        });
        Ok(Self {
            devices: devices.collect(),
            ledger,
            space: Space::new()?,
            contexts,
            streams: Handles::default(),
            events: Handles::default(),
            modules: Handles::default(),
            functions: Handles::default(),
            graphs: Handles::default(),
            executables: Handles::default(),
            user_objects: Handles::default(),
            pools,
            physical: Handles::default(),
        })
    }

    pub fn device(&self, ordinal: i32) -> Result<&Device> {
        usize::try_from(ordinal).ok().and_then(|index| self.devices.get(index)).ok_or(Error::INVALID_DEVICE)
    }

    pub fn device_at(&self, location: Location) -> Result<&Device> {
        ensure(location.kind == Location::DEVICE, Error::INVALID_VALUE)?;
        self.device(location.id)
    }

    /// The ordinal of a GPU of the machine, if this process sees it.
    pub fn ordinal_of(&self, gpu: usize) -> Option<i32> {
        self.devices.iter().find(|device| device.gpu == gpu).map(|device| device.ordinal)
    }

    pub fn context(&self, handle: Handle) -> Result<&'static Context> {
        self.contexts.get(handle).map_err(|_| Error::INVALID_CONTEXT)
    }

    /// The calling thread's context, if it is usable.
    pub fn current(&self) -> Result<&'static Context> {
        let context = context::current().ok_or(Error::INVALID_CONTEXT)?;
        context.check()?;
        Ok(context)
    }

    /// The stream behind a handle. The special handles need a current context.
    pub fn stream(&self, handle: Handle) -> Result<Arc<Stream>> {
        const LEGACY: Handle = 1;
        const PER_THREAD: Handle = 2;
        match handle {
            0 if entry::per_thread_default() => Ok(self.current()?.per_thread_stream()),
            0 | LEGACY => Ok(self.current()?.legacy_stream().clone()),
            PER_THREAD => Ok(self.current()?.per_thread_stream()),
            _ => self.streams.get(handle).and_then(|stream| stream.context.check().map(|()| stream)),
        }
    }

    /// The stream for a launch, a copy or the like. These need a current context whatever the stream.
    pub fn stream_for_work(&self, handle: Handle) -> Result<Arc<Stream>> {
        context::current().ok_or(Error::INVALID_CONTEXT)?;
        self.stream(handle).inspect(|stream| stream.context.wait_while_stopped())
    }

    /// Ends a context: its work, memory, streams, events and modules.
    pub fn tear_down(&self, context: &'static Context) {
        context.deactivate();
        self.space.remove_all_of(context);
        self.streams.retain(|stream| stream.context != context);
        self.events.retain(|event| event.context != context);
        self.modules.retain(|module| module.context != context);
        self.functions.retain(|function| function.context != context);
        for other in self.contexts.all() {
            other.peers.write().remove(&context.handle);
        }
    }
}

impl Device {
    /// Whether it can map the memory of a GPU of the machine, its own included.
    pub fn reaches(&self, gpu: usize) -> bool {
        gpu == self.gpu || (self.description.mig_parent.is_none() && self.description.peers.contains(&gpu))
    }
}
