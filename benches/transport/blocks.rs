//! Blocks of a KV cache and faces of a grid, from another process. Each transfer has new indices or a new layout, and the
//! time includes making them.

use std::process::Command;
use std::time::{Duration, Instant};

use criterion::Criterion;
use gpulane::{Batch, BlockTable, Blocks, Context, Layout, Metadata, Region, Result, Rights, Worker};
use gpulane::{DeviceBuffer, Endpoint};

use crate::{Group, bench, group, print_ratio};

/// Starts the second process.
pub const SERVE: &str = "--serve-blocks";
const LAYERS: usize = 32;
const BLOCK: usize = 4 << 10;

/// The blocks of each layer. The simulator only tests the benchmark, with few.
fn per_layer() -> usize {
    if gpulane::sim::is_simulated() { 25 } else { 100_000 / LAYERS }
}

/// Pages of each of 64 layers in one allocation.
fn pages() -> usize {
    if gpulane::sim::is_simulated() { 16 } else { 2048 }
}

/// A sixteenth of the pages of every layer: 8,192 pieces.
fn some_pages(first: u64, page: usize) -> Layout {
    let pages = pages();
    let starts = (0..pages / 16).map(|nth| (first as usize + nth * 37) % pages * page);
    Layout::pieces(starts.map(|at| at..at + page)).unwrap().repeated(64, pages * page).unwrap()
}

struct Memory {
    layers: Vec<Region<DeviceBuffer<u8>>>,
    paged: Region<DeviceBuffer<u8>>,
}

impl Memory {
    fn new(worker: &Worker) -> Result<Self> {
        let region = |len| Ok(worker.register(worker.context().alloc(len)?, Rights::READ)?);
        let layers = (0..LAYERS).map(|_| region(per_layer() * BLOCK)).collect::<Result<_>>()?;
        Ok(Self { layers, paged: region(64 * pages() * 8 * BLOCK)? })
    }
}

/// Owns the far regions, and sends as many scattered messages as it is asked for.
pub fn serve(parent: &str) -> Result<()> {
    let worker = Context::open(0)?.worker()?;
    let (peer, memory) = (worker.connect_to(parent)?, Memory::new(&worker)?);
    let mut regions = memory.layers.iter().chain([&memory.paged]).enumerate();
    let metadata = regions
        .try_fold(Metadata::new(&worker)?, |all, (nth, region)| all.region(nth.to_string(), region))?;
    peer.send(0, metadata.to_bytes()).wait()?;
    while let Ok((count, _)) = peer.recv(0, vec![0u64]).wait() {
        for round in 0..count[0] {
            peer.send(1, some_pages(7 * round, 8 * BLOCK).over(memory.paged.as_slice())).wait()?;
        }
    }
    Ok(())
}

fn timed(iterations: u64, step: impl FnMut(u64)) -> Duration {
    let start = Instant::now();
    (0..iterations).for_each(step);
    start.elapsed()
}

pub fn run(criterion: &mut Criterion, context: &Context) {
    let listener = context.worker().unwrap().listen("127.0.0.1:0").unwrap();
    let mut command = Command::new(std::env::current_exe().unwrap());
    let mut server = command.args([SERVE, &listener.local_addr().to_string()]).spawn().unwrap();
    let (peer, memory) = (listener.accept().wait().unwrap(), Memory::new(listener.worker()).unwrap());
    let metadata = Metadata::from_bytes(&peer.recv_bytes(0).wait().unwrap().0).unwrap();
    let mut group = group(criterion, "blocks");
    batches(&mut group, &peer, &memory, &metadata);
    layouts(&mut group, &peer, &memory, &metadata);
    peer.close().wait().unwrap();
    assert!(server.wait().unwrap().success());
}

fn batches(group: &mut Group, peer: &Endpoint, memory: &Memory, metadata: &Metadata) {
    let (context, bytes) = (peer.worker().context(), LAYERS * per_layer() * BLOCK);
    let stream = context.cuda().unwrap().new_stream().unwrap();
    let (from, mut to) = (context.alloc::<u8>(bytes).unwrap(), context.alloc::<u8>(bytes).unwrap());
    let driver = bench(group, "100000/driver", |iterations| {
        timed(iterations, |_| stream.memcpy_dtod(&from, &mut to).and_then(|()| stream.synchronize()).unwrap())
    });
    let (slices, keys) =
        (|| memory.layers.iter().map(Region::as_slice), || metadata.keys().take(LAYERS).map(|(_, key)| key));
    let blocks = Blocks::new(per_layer(), BLOCK);
    let flat = (BlockTable::flat(slices(), blocks).unwrap(), BlockTable::flat(keys(), blocks).unwrap());
    let layers = (BlockTable::layers(slices(), blocks).unwrap(), BlockTable::layers(keys(), blocks).unwrap());
    for (name, (local, remote)) in [("flat", flat), ("layers", layers)] {
        let shuffled = |seed| {
            let mut indices = Vec::from_iter(0..local.len() as u32);
            fastrand::Rng::with_seed(seed).shuffle(&mut indices);
            indices
        };
        let lists = [0, 1, 2, 3, 4].map(shuffled);
        let list = |nth: u64| &lists[nth as usize % lists.len()];
        let batch = |n| Batch::new(&local, list(n), &remote, list(n + 1)).unwrap();
        bench(group, &format!("100000/{name}/new"), |iterations| timed(iterations, |n| drop(batch(n))));
        let time = bench(group, &format!("100000/{name}/whole"), |iterations| {
            timed(iterations, |n| peer.get_batch(&batch(n)).wait().unwrap())
        });
        print_ratio(&format!("100,000 blocks of a {name} table, to the driver's one copy"), time, driver);
    }
}

fn layouts(group: &mut Group, peer: &Endpoint, memory: &Memory, metadata: &Metadata) {
    let key = metadata.key(&LAYERS.to_string()).unwrap();
    let get = |local: Layout, remote: Layout| {
        drop(peer.get(local.over(memory.paged.as_slice()), &key, &remote).wait().unwrap())
    };
    let [_, long] = [BLOCK, 8 * BLOCK].map(|page| {
        bench(group, &format!("8192_of_{page}/get"), |iterations| {
            timed(iterations, |n| get(some_pages(n, page), some_pages(7 * n, page)))
        })
    });
    let message = bench(group, &format!("8192_of_{}/message", 8 * BLOCK), |iterations| {
        peer.send(0, vec![iterations]).wait().unwrap();
        timed(iterations, |n| {
            drop(peer.recv(1, some_pages(n, 8 * BLOCK).over(memory.paged.as_slice())).wait().unwrap())
        })
    });
    print_ratio("a message with pieces at both ends, to the get", message, long);
    // Each cell of these faces has a line of the GPU's cache to itself.
    for side in [pages() / 8, 2 * pages()] {
        let face = || Layout::strided(0, 4, side, 128).unwrap().repeated(side, 128 * (side + 2)).unwrap();
        bench(group, &format!("face_of_{side}"), |iterations| timed(iterations, |_| get(face(), face())));
    }
}
