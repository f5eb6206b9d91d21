//! Two ranks run one kernel each, which computes, puts its result to the other rank, and uses what that has put.

#[path = "../peers/mod.rs"]
mod peers;

use anyhow::{Result, ensure};
use gpulane::cudarc::driver::{LaunchConfig, PushKernelArg};
use gpulane::{Address, Endpoint, Plan, RemoteKey, Rights, sim};
use peers::Peer;

/// As in square.cu.
const BLOCKS: u32 = 8;
const THREADS: u32 = 256;
const NUMBERS: u32 = BLOCKS * THREADS;

fn squares(first: u32) -> Vec<u32> {
    (first..first + NUMBERS).map(|number| number * number).collect()
}

fn sum(numbers: &[u32]) -> u32 {
    numbers.iter().fold(0, |sum, &number| sum.wrapping_add(number))
}

/// What the kernel does, for machines without a GPU.
fn twin(launch: &sim::Launch) -> gpulane::Result<()> {
    let (peer, inbox, data_at) = (launch.window(0, 0)?, launch.arg::<u64>(1)?, 8 * u64::from(BLOCKS));
    peer.put_signal(data_at, &squares(launch.arg(2)?), 0, 1)?;
    if peer.wait(inbox, 1)? == sim::Status::Ok {
        launch.write(launch.arg(3)?, &[sum(&launch.read(inbox + data_at, NUMBERS as usize)?)])?;
    }
    Ok(())
}

fn run(rank: u32, peer: &Endpoint) -> Result<()> {
    sim::add_twin("square", twin)?;
    let (worker, context) = (peer.worker(), peer.worker().context());
    let (stream, mut total) = (context.cuda()?.new_stream()?, context.alloc::<u32>(1)?);
    let kernel = context.cuda()?.load_module(include_str!("square.ptx").into())?.load_function("square")?;
    let inbox =
        worker.register(context.alloc::<u32>((2 * BLOCKS + NUMBERS) as usize)?, Rights::READ_WRITE)?;
    peer.send(1, inbox.key().to_bytes()).wait()?;
    let key = RemoteKey::from_bytes(&peer.recv_bytes(1).wait()?.0)?;
    let plan = Plan::builder(worker).window(peer, &key).build()?;

    let (handle, view, first) = (plan.device_handle(&stream)?, inbox.view(), rank * NUMBERS);
    let shape = LaunchConfig { grid_dim: (BLOCKS, 1, 1), block_dim: (THREADS, 1, 1), shared_mem_bytes: 0 };
    // SAFETY: these are the kernel's parameters, and the region is an `Inbox`.
    unsafe {
        stream.launch_builder(&kernel).arg(&handle).arg(&view).arg(&first).arg(&mut total).launch(shape)
    }?;
    drop(handle);
    plan.wait()?;

    ensure!(
        stream.clone_dtoh(&total)?[0] == sum(&squares((1 - rank) * NUMBERS)),
        "rank {rank} has a wrong sum"
    );
    println!("rank {rank}: the kernel summed {NUMBERS} squares that came by {}", peer.path().lane());
    // Neither leaves while the other's signal may still await its answer.
    peer.send(2, ()).wait()?;
    Ok(peer.recv(2, ()).wait().map(drop)?)
}

fn second(rank: usize, first: &[u8]) -> Result<()> {
    let peer = peers::open_gpu(rank)?.worker()?.connect(&Address::from_bytes(first)?)?;
    peer.send(0, ()).wait()?;
    run(1, &peer)
}

fn first() -> Result<()> {
    let worker = peers::open_gpu(0)?.worker()?;
    let mut second = Peer::start(second, 1, &worker.address()?.to_bytes())?;
    let (_, hello) = worker.recv(0, ()).wait_timeout(std::time::Duration::from_secs(60))?;
    run(0, &worker.reply_to(&hello)?)?;
    second.join()
}

fn main() -> Result<()> {
    peers::main(first, second, &[])
}
