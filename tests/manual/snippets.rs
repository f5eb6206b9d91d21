//! The manual's Rust snippets that no example has, each with the variables that it takes for granted.

use std::sync::Arc;

use gpulane::cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use gpulane::cudarc::driver::{CudaFunction, CudaSlice, CudaStream, LaunchConfig, PushKernelArg};
use gpulane::devices::{DeviceMap, Launch};
use gpulane::*;

type Outcome = std::result::Result<(), Box<dyn std::error::Error>>;
type Numbers = CudaSlice<f32>;
type Bytes = Region<DeviceBuffer<u8>>;

/// What most snippets start from.
struct Given {
    context: Context,
    worker: Worker,
    peer: Endpoint,
    left: Endpoint,
    right: Endpoint,
    stream: Arc<CudaStream>,
    key: RemoteKey,
}

fn messages(numbers: Numbers) -> Outcome {
    let context = gpulane::Context::open(0)?;
    let peer = context.worker()?.connect_to("localhost:13337")?;
    let numbers = peer.send(7, numbers).wait()?; // the request gives the buffer back
    let (numbers, message) = peer.recv(8, numbers).wait()?;
    Ok(())
}

fn active_messages(Given { context, worker, peer, .. }: Given, payload: Numbers) -> Outcome {
    let sent = peer.send_am(3, b"layer 12", payload); // `()` is no payload

    let message = worker.recv_am(3).wait()?;
    let space = context.alloc::<u8>(message.payload_len())?;
    let (payload, _) = message.receive(space).wait()?;
    Ok(())
}

fn settings() -> Outcome {
    let context = gpulane::Context::builder().share_pool(true).open(0)?; // or GPULANE_SHARE_POOL=1
    let context = gpulane::Context::builder().strict(true).device_staging(16 << 20).open(0)?;
    Ok(())
}

fn allocator(Given { context, worker, peer, stream, .. }: Given, values: Vec<f32>) -> Outcome {
    // It is allocated and freed in stream order.
    let mut buffer = context.alloc_on::<f32>(&stream, MemoryKind::CudaAsync, 1 << 20)?;
    stream.memcpy_htod(&values, &mut buffer)?;
    let buffer = peer.send(7, buffer).wait()?; // follows the upload

    let buffer = worker.unmap(buffer).wait()?; // for each worker that used it; then free it
    Ok(())
}

fn pinned(stream: Arc<CudaStream>, on_gpu: Numbers, mut pinned: PinnedBuffer<f32>) -> Outcome {
    stream.memcpy_dtoh(&on_gpu, &mut pinned)?; // has ended on return, as with a Vec
    stream.memcpy_dtoh(&on_gpu, &mut pinned[..])?; // still running: synchronise before the next use
    Ok(())
}

fn loans(peer: Endpoint, field: Numbers, mut other: Numbers, n: usize) -> Outcome {
    let (edge, mut halo) = (field.slice(0..n), other.slice_mut(n..2 * n));
    gpulane::scope(|scope| {
        let received = peer.recv(7, scope.lend_gpu_mut(&mut halo));
        peer.send(7, scope.lend_gpu(&edge)).wait()?;
        received.wait()?;
        Ok::<_, gpulane::Error>(())
    })?;
    Ok(())
}

fn regions(Given { context, worker, peer, .. }: Given, source: Numbers, sink: Numbers) -> Outcome {
    // The owner.
    let region = worker.register(context.alloc::<u8>(1 << 20)?, Rights::READ_WRITE)?;
    let bytes = region.key().to_bytes(); // send these by any means

    // A peer.
    let key = RemoteKey::from_bytes(&bytes)?;
    let source = peer.put(source, &key, 4096).wait()?; // the bytes are now in the region
    let sink = peer.get(sink, &key, 4096).wait()?;
    let earlier = peer.atomic(&key, 0, Atomic::Add(1u64)).wait()?;
    Ok(())
}

fn slices(Given { context, worker, peer, stream, key, .. }: Given) -> Outcome {
    let cache = worker.register(context.alloc::<u8>(2 << 20)?, Rights::NONE)?;
    let first = peer.get(cache.slice(..1 << 20)?, &key, 0);
    let second = peer.recv(7, After::new(&stream, cache.slice(1 << 20..)?));
    Ok(())
}

fn metadata(worker: Worker, weights: Bytes) -> Outcome {
    let blob = Metadata::new(&worker)?.region("weights", &weights)?.to_bytes(); // the owner

    let theirs = Metadata::from_bytes(&blob)?; // a peer
    let (peer, key) = (worker.connect(theirs.address())?, theirs.key("weights")?);
    Ok(())
}

fn batches(peer: Endpoint, layers: Vec<Bytes>, theirs: Metadata, pages: usize, tag: u64) -> Outcome {
    // Once: each layer is a region, with `pages` blocks of 4 KiB.
    let blocks = Blocks::new(pages, 4096);
    let local = BlockTable::layers(layers.iter().map(Region::as_slice), blocks)?;
    let remote = BlockTable::layers(theirs.keys().map(|(_, key)| key), blocks)?;

    // For each prompt: their blocks 40 and 7 of every layer become our blocks 0 and 1.
    let request = peer.get_batch(&Batch::new(&local, &[0, 1], &remote, &[40, 7])?.notify(tag, b"read"));
    Ok(())
}

fn stream_group(Given { left, right, stream, .. }: Given, edge: Numbers, mut halo: Numbers) -> Outcome {
    // Launch the kernel that writes `edge`.
    let exchange = StreamGroup::new(&stream).send(&right, 1, &edge).recv(&left, 1, &mut halo).commit()?;
    // Launch the kernel that reads `halo`, and queue more steps.
    exchange.wait()?;
    Ok(())
}

fn plan(given: Given, mode: CUstreamCaptureMode, flags: CUgraphInstantiate_flags, steps: u32) -> Outcome {
    const LEN: usize = 4096;
    let Given { context, worker, left, right, stream, .. } = given;
    let grid = worker.register(context.alloc::<u8>(2 * LEN)?, Rights::NONE)?;
    let (edge, halo) = (grid.slice(..LEN)?, grid.slice(LEN..)?);
    let swap = Plan::builder(&worker).send(&right, 1, edge).recv(&left, 1, halo).build()?;

    stream.begin_capture(mode)?;
    // Launch the kernel that reads the halo and writes the edge.
    swap.start_on(&stream)?;
    let step = stream.end_capture(flags)?.unwrap();

    (0..steps).try_for_each(|_| step.launch())?;
    stream.synchronize()?;
    swap.status()?;
    Ok(())
}

fn kernel(given: Given, step: CudaFunction, edge: Numbers, arrived: u64, shape: LaunchConfig) -> Outcome {
    let Given { worker, peer, stream, key, .. } = given;
    let plan = Plan::builder(&worker).window(&peer, &key).build()?;
    let handle = plan.device_handle(&stream)?;
    // SAFETY: these are the kernel's parameters.
    unsafe { stream.launch_builder(&step).arg(&handle).arg(&edge).arg(&arrived).arg(&1u32).launch(shape) }?;
    drop(handle);
    plan.wait()?;
    Ok(())
}

mod collectives {
    use gpulane::{ReduceOp, Team};

    fn main() -> gpulane::Result<()> {
        let team = Team::from_env()?;
        let stream = team.context().cuda()?.default_stream();
        let mut gradient = stream.clone_htod(&[team.rank() as f32; 4])?;
        team.all_reduce(&mut gradient, ReduceOp::Average).wait()?;
        println!("{:?}", stream.clone_dtoh(&gradient)?);
        Ok(())
    }
}

fn shrink(mut team: Team, [step, restore_checkpoint]: [fn(&Team) -> Result<()>; 2]) -> Outcome {
    while let Err(error) = step(&team) {
        eprintln!("{error}");
        team = team.shrink()?;
        restore_checkpoint(&team)?;
    }
    Ok(())
}

fn topology() -> Outcome {
    let topology = gpulane::topology::Topology::discover()?;
    let (a, b) = (topology.gpus()[0].sys_device(), topology.gpus()[1].sys_device());
    let pair = topology.pair(a, b).expect("both are GPUs");
    let protocol = pair.protocol(1 << 20, true);
    println!("{}, {protocol}: 1 MiB in {:?}", pair.link(), pair.estimate(protocol).time(1 << 20));
    Ok(())
}

#[cfg(feature = "mpi")]
fn job() -> Outcome {
    use ::mpi;
    let universe = mpi::initialize().unwrap();
    let job = gpulane::mpi::Job::new(&universe.world())?;
    let next = job.peer((job.rank() + 1) % job.size())?; // connects on first use
    let sent = next.send(7, job.context().alloc::<f32>(1024)?);
    job.worker().recv(7, job.context().alloc::<f32>(1024)?).wait()?;
    sent.wait()?;
    job.team()?.barrier().wait()?; // collectives; every rank makes the first call of `team`
    Ok(())
}

fn devices(ptx: &str, mut result: Vec<f32>) -> Outcome {
    let devices = DeviceMap::from_env()?.open()?;
    let (near, far) = (devices[0].new_stream()?, devices[1].new_stream()?);
    let (input, output) = (devices[1].alloc::<f32>(1024)?, devices[0].alloc::<f32>(1024)?);
    let scale = devices[1].load_ptx(ptx)?.kernel("scale")?;

    far.upload(&[1.0; 1024], &input)?;
    // SAFETY: these are the kernel's parameters.
    unsafe { far.launch(&Launch::new(&scale, [4, 1, 1], [256, 1, 1]).buffer(&input).value(&2.0f32)) }?;
    far.copy(&input, &near, &output)?;
    near.download(&output, &mut result)?;
    Ok(())
}

fn twin() -> Outcome {
    // extern "C" __global__ void scale(float *values, unsigned count, float factor)
    gpulane::sim::add_twin("scale", |launch| {
        let (values, count, factor) = (launch.arg(0)?, launch.arg::<u32>(1)?, launch.arg::<f32>(2)?);
        let old = launch.read::<f32>(values, count as usize)?;
        launch.write(values, &Vec::from_iter(old.iter().map(|value| value * factor)))
    })?;
    Ok(())
}
