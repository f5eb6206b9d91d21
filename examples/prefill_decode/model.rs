//! A KV cache with one allocation for each layer, and a stand-in for the model that writes it.

use std::sync::Arc;
use std::time::Duration;

use gpulane::cudarc::driver::{CudaFunction, CudaStream, LaunchConfig, PushKernelArg};
use gpulane::{DeviceBuffer, Region, Result, Rights, Worker, sim};

pub const LAYERS: usize = 32;
pub const BLOCKS: usize = 80;
pub const WORDS: usize = 1024;

pub struct Cache {
    pub layers: Vec<Region<DeviceBuffer<u32>>>,
    pub stream: Arc<CudaStream>,
    attend: CudaFunction,
}

/// The word that fills the first of a request's blocks. Each later block has the next number.
pub fn seed(request: u32, layer: usize) -> u32 {
    request << 16 | (layer as u32) << 8
}

/// What the kernel does, for machines without a GPU.
fn twin(launch: &sim::Launch) -> Result<()> {
    let (layer, blocks) =
        (launch.arg::<u64>(0)?, launch.read::<u32>(launch.arg(1)?, launch.grid()[0] as usize)?);
    std::thread::sleep(Duration::from_micros(launch.arg::<u32>(3)?.into()));
    let fill = |(block, word)| launch.write(layer + 4 * WORDS as u64 * u64::from(block), &[word; WORDS]);
    blocks.into_iter().zip(launch.arg::<u32>(2)?..).try_for_each(fill)
}

impl Cache {
    pub fn new(worker: &Worker, rights: Rights) -> Result<Self> {
        sim::add_twin("attend", twin)?;
        let (context, cuda) = (worker.context(), worker.context().cuda()?);
        let layers = (0..LAYERS).map(|_| Ok(worker.register(context.alloc(BLOCKS * WORDS)?, rights)?));
        let attend = cuda.load_module(include_str!("model.ptx").into())?.load_function("attend")?;
        Ok(Self { layers: layers.collect::<Result<_>>()?, stream: cuda.new_stream()?, attend })
    }

    /// Queues a kernel for each layer, which takes `micros` and fills these blocks.
    pub fn compute(&self, request: u32, blocks: &[u32], micros: u32) -> Result<()> {
        let (grid_dim, block_dim) = ((blocks.len() as u32, 1, 1), (WORDS as u32, 1, 1));
        let blocks = self.stream.clone_htod(blocks)?;
        for (number, layer) in self.layers.iter().enumerate() {
            let (layer, seed, mut launch) =
                (layer.view(), seed(request, number), self.stream.launch_builder(&self.attend));
            launch.arg(&layer).arg(&blocks).arg(&seed).arg(&micros);
            // SAFETY: these are the kernel's parameters, and the blocks lie within the layer.
            unsafe { launch.launch(LaunchConfig { grid_dim, block_dim, shared_mem_bytes: 0 }) }?;
        }
        Ok(())
    }
}
