//! One GPU's entry to the library.

use std::fmt;
use std::sync::{Arc, OnceLock};

use bytemuck::Pod;
use cudarc::driver::{CudaContext, CudaStream};

use super::address::Address;
use super::config::{Config, ContextBuilder};
use super::context_info::{ContextInfo, Machine};
use super::lanes::ucx::UcxInfo;
use super::path::{Carrier, Path};
use super::secret::Key;
use super::worker::Worker;
use crate::cuda::driver::{code, driver};
use crate::cuda::{Device, keeping_context, pool};
use crate::memory::{Allocation, Arenas, DeviceBuffer, MemoryKind, PinnedBuffer, SharedBuffer};
use crate::topology::{Gpu, Topology};
use crate::{Error, Result, process};

/// The communication context of one GPU, or of the host. It makes workers, and memory that needs no staging.
///
/// Contexts are cheap: those of a process share one topology, one import cache and one staging budget. Opening one
/// creates no CUDA context, unless it [shares the pool](ContextBuilder::share_pool). No call depends on the thread's current
/// CUDA context, or changes it. A worker takes buffers of any GPU, and its context says which one its estimates and address are about.
#[derive(Clone)]
pub struct Context {
    pub(super) info: Arc<ContextInfo>,
    cuda: Arc<Cudarc>,
    /// Those of the host and of its GPU, once it has allocated from them.
    arenas: Arc<[OnceLock<Arc<Arenas>>; 2]>,
}

#[derive(Default)]
struct Cudarc(OnceLock<Arc<CudaContext>>);

impl Drop for Cudarc {
    /// cudarc makes a context current to release it.
    fn drop(&mut self) {
        if let Some(cuda) = self.0.take() {
            keeping_context(|| drop(cuda));
        }
    }
}

/// The GPUs that CUDA shows, or why it shows none.
fn visible_gpus() -> Result<&'static [Gpu]> {
    let machine = Machine::get()?;
    match driver() {
        Err(error) if error.code() != Some(code::NO_DEVICE) => Err(error.into()),
        _ => Ok(machine.visible()),
    }
}

impl ContextBuilder {
    fn build(&self, gpu: Option<&'static Gpu>) -> Result<Context> {
        let info = ContextInfo { config: self.config()?, machine: Machine::get()?, gpu };
        if let Some(ordinal) = gpu.and_then(Gpu::cuda_ordinal).filter(|_| info.config.share_pool) {
            pool::share_current(Device::get(ordinal)?)?;
        }
        Ok(Context { info: Arc::new(info), cuda: Arc::default(), arenas: Arc::default() })
    }

    /// As [`Context::open`].
    pub fn open(&self, ordinal: usize) -> Result<Context> {
        let gpus = visible_gpus()?;
        self.build(Some(gpus.get(ordinal).ok_or(Error::NoSuchDevice { ordinal, count: gpus.len() })?))
    }

    /// As [`Context::open_all`].
    pub fn open_all(&self) -> Result<Vec<Context>> {
        (0..visible_gpus()?.len().max(1)).map(|ordinal| self.open(ordinal)).collect()
    }

    /// As [`Context::from_cuda`].
    pub fn from_cuda(&self, cuda: &Arc<CudaContext>) -> Result<Context> {
        let context = Context { cuda: Arc::new(Cudarc(cuda.clone().into())), ..self.open(cuda.ordinal())? };
        context.device().map(|_| context)
    }

    /// As [`Context::host`].
    pub fn host(&self) -> Result<Context> {
        self.build(None)
    }
}

impl Context {
    /// Starts from the default settings.
    pub fn builder() -> ContextBuilder {
        ContextBuilder::default()
    }

    /// The context of the GPU with this CUDA ordinal.
    pub fn open(ordinal: usize) -> Result<Self> {
        Self::builder().open(ordinal)
    }

    /// A context for each visible GPU, in CUDA's order. It is an error if there is none.
    pub fn open_all() -> Result<Vec<Self>> {
        Self::builder().open_all()
    }

    /// The context of the GPU that a program already uses through cudarc. Its buffers then share cudarc's tracking.
    pub fn from_cuda(cuda: &Arc<CudaContext>) -> Result<Self> {
        Self::builder().from_cuda(cuda)
    }

    /// A context with no GPU. It works on a machine that has no driver.
    pub fn host() -> Result<Self> {
        Self::builder().host()
    }

    /// Its GPU, unless it is host-only.
    pub fn gpu(&self) -> Option<&Gpu> {
        self.info.gpu
    }

    /// This machine's devices.
    pub fn topology(&self) -> &Topology {
        &self.info.machine.topology
    }

    /// A new worker.
    pub fn worker(&self) -> Result<Worker> {
        Worker::new(self)
    }

    /// What an endpoint to this address would find. It connects to nothing and changes nothing.
    pub fn path_to(&self, peer: &Address) -> Result<Path> {
        Ok(Path::new(&self.info, peer.clone(), Carrier::best(&self.info, peer)?))
    }

    /// Whether it has a [`Key`](crate::Key), from its builder or from `GPULANE_KEY` or `GPULANE_KEY_FILE`.
    pub fn has_key(&self) -> bool {
        self.info.config.key.is_some()
    }

    pub(crate) fn keep_alive(&self) -> std::time::Duration {
        self.info.config.keep_alive
    }

    /// Starts UCX as a worker of this context would, and tells what it found. It opens no port.
    ///
    /// A context without a [`Key`](crate::Key) keeps UCX on loopback, so it finds no other network device.
    /// If UCX has both CUDA and RDMA, this allocates a little on the context's GPU, to see whether it can be registered.
    pub fn ucx_info(&self) -> Result<UcxInfo> {
        process::refuse_fork()?;
        UcxInfo::find(&self.info, || self.gpu().map(|_| self.alloc_kind(MemoryKind::Cuda, 4096)).transpose())
    }

    /// A context like this one, but for its key.
    pub(crate) fn with_key(&self, key: Key) -> Self {
        let ContextInfo { config, machine, gpu } = &*self.info;
        let info = ContextInfo { config: Config { key: Some(key), ..config.clone() }, machine, gpu: *gpu };
        Self { info: Arc::new(info), ..self.clone() }
    }

    pub(crate) fn host_id(&self) -> &str {
        &self.info.machine.host
    }

    /// The first call loads gpulane's kernels, so that no post has to.
    pub(crate) fn device(&self) -> Result<&'static Device> {
        process::refuse_fork()?;
        let ordinal = self.info.gpu.and_then(Gpu::cuda_ordinal);
        let device = Device::get(
            ordinal.ok_or_else(|| Error::invalid("a host-only context has no GPU; use Context::open"))?,
        )?;
        if !self.info.config.copy_engines_only {
            device.warm_up();
        }
        Ok(device)
    }

    /// cudarc's context for its GPU.
    ///
    /// The process's first call for a GPU loads gpulane's kernels, which waits for the kernels that are running there.
    /// So do the allocators and [`from_cuda`](Self::from_cuda).
    pub fn cuda(&self) -> Result<&Arc<CudaContext>> {
        let ordinal = self.device()?.ordinal;
        if let Some(cuda) = self.cuda.0.get() {
            return Ok(cuda);
        }
        let cuda = keeping_context(|| CudaContext::new(ordinal))?;
        Ok(self.cuda.0.get_or_init(|| cuda))
    }

    pub(crate) fn arenas(&self, device: Option<&'static Device>) -> (&Arc<Arenas>, usize) {
        let arenas = self.arenas[usize::from(device.is_some())].get_or_init(|| Arenas::of(device));
        (arenas, self.info.config.arena_limit)
    }

    /// `len` zeros in `cuMemAlloc` memory, on the default stream.
    ///
    /// Buffers are cut from larger allocations that stay mapped in peers, so a new one is as quick to send as an old one.
    /// A peer on this host that is sent one can reach its neighbours. See [`ContextBuilder::arena_limit`].
    pub fn alloc<T: Pod>(&self, len: usize) -> Result<DeviceBuffer<T>> {
        self.alloc_kind(MemoryKind::Cuda, len)
    }

    /// `len` zeros in GPU memory of this kind, on the default stream. Peers can map all kinds but managed memory.
    pub fn alloc_kind<T: Pod>(&self, kind: MemoryKind, len: usize) -> Result<DeviceBuffer<T>> {
        self.alloc_on(&self.cuda()?.default_stream(), kind, len)
    }

    /// The same on one of this GPU's streams. [`MemoryKind::CudaAsync`] is allocated and freed in its order.
    pub fn alloc_on<T: Pod>(
        &self,
        stream: &Arc<CudaStream>,
        kind: MemoryKind,
        len: usize,
    ) -> Result<DeviceBuffer<T>> {
        let device = self.device()?;
        let (ours, theirs) = (device.ordinal, stream.context().ordinal());
        if ours != theirs {
            return Err(Error::invalid(format!(
                "the stream is on GPU {theirs}, but the context is on GPU {ours}"
            )));
        }
        DeviceBuffer::zeroed(stream, kind, len, self.arenas(Some(device)))
    }

    /// `len` zeros in host memory that the other processes of this host can map.
    pub fn alloc_shared<T: Pod>(&self, len: usize) -> Result<SharedBuffer<T>> {
        process::refuse_fork()?;
        SharedBuffer::zeroed(len, self.arenas(None))
    }

    /// Frees the memory that gpulane's allocators keep for later buffers, on this GPU and on the host.
    ///
    /// They do that by themselves when they run short. Call it before another allocator needs the memory. It waits up to
    /// a second for the frees, and for the peers that have to close their mappings first.
    pub fn trim(&self) -> Result<()> {
        process::refuse_fork()?;
        let ordinal = self.info.gpu.and_then(Gpu::cuda_ordinal);
        Allocation::trim(Device::all().find(|device| Some(device.ordinal) == ordinal));
        Ok(())
    }

    /// `len` zeros in pinned host memory.
    pub fn alloc_pinned<T: Pod>(&self, len: usize) -> Result<PinnedBuffer<T>> {
        PinnedBuffer::zeroed(self.device()?, len)
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.gpu() {
            Some(gpu) => write!(f, "Context({gpu})"),
            None => f.write_str("Context(host)"),
        }
    }
}
