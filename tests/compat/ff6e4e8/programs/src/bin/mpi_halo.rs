//! A stencil on a torus, split by rows among MPI ranks. Its halos go from GPU to GPU, and a serial run checks the result.
//!
//! `mpirun -n 4 mpi_halo`. The stencil itself runs on the CPU, so that the example needs no kernel of its own.

use gpulane::mpi::Job;
use mpi::collective::SystemOperation;
use mpi::traits::{Communicator, CommunicatorCollectives};

const WIDTH: usize = 16 << 10;
const ROWS_PER_RANK: usize = 3;
const STEPS: usize = 10;
/// A tag for each way that a row travels.
const UPWARD: u64 = 0;
const DOWNWARD: u64 = 1;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

fn main() {
    let universe = mpi::initialize().expect("MPI starts once");
    let world = universe.world();
    if let Err(error) = run(&world) {
        eprintln!("rank {}: {error}", world.rank());
        world.abort(1);
    }
}

fn run(world: &impl Communicator) -> Result<()> {
    let job = Job::new(world)?;
    let (context, rank, size) = (job.context(), job.rank(), job.size());
    let (above, below) = (job.peer((rank + size - 1) % size)?, job.peer((rank + 1) % size)?);
    let (stream, ours) =
        (context.cuda()?.default_stream(), rank * ROWS_PER_RANK * WIDTH..(rank + 1) * ROWS_PER_RANK * WIDTH);
    let mut serial: Vec<u32> =
        (0..(size * ROWS_PER_RANK * WIDTH) as u32).map(|cell| cell.wrapping_mul(cell)).collect();

    let mut slab = context.alloc::<u32>(ours.len())?;
    let (mut top, mut bottom) = (context.alloc::<u32>(WIDTH)?, context.alloc::<u32>(WIDTH)?);
    stream.memcpy_htod(&serial[ours.clone()], &mut slab)?;
    for _ in 0..STEPS {
        let (first, last) = (slab.slice(..WIDTH), slab.slice(ours.len() - WIDTH..));
        (top, bottom) = gpulane::scope(|scope| -> gpulane::Result<_> {
            let halos = (above.recv(DOWNWARD, top), below.recv(UPWARD, bottom));
            let edges =
                (above.send(UPWARD, scope.lend_gpu(&first)), below.send(DOWNWARD, scope.lend_gpu(&last)));
            edges.0.wait()?;
            edges.1.wait()?;
            Ok((halos.0.wait()?.0, halos.1.wait()?.0))
        })?;
        let next = step(&stream.clone_dtoh(&top)?, &stream.clone_dtoh(&slab)?, &stream.clone_dtoh(&bottom)?);
        stream.memcpy_htod(&next, &mut slab)?;
    }

    for _ in 0..STEPS {
        serial = step(&serial[serial.len() - WIDTH..], &serial, &serial[..WIDTH]);
    }
    let (ok, mut matching) = (stream.clone_dtoh(&slab)? == serial[ours], 0);
    println!("rank {rank}: {context:?}, above by {}, below by {}", above.path().lane(), below.path().lane());
    world.all_reduce_into(&i32::from(ok), &mut matching, SystemOperation::sum());
    if rank == 0 {
        println!("{matching} of {size} ranks match the serial run after {STEPS} steps");
    }
    if ok { Ok(()) } else { Err("the result differs from the serial run".into()) }
}

/// Each neighbour has its own weight, so that halos which were swapped would show.
fn step(top: &[u32], rows: &[u32], bottom: &[u32]) -> Vec<u32> {
    let padded = [top, rows, bottom].concat();
    let cell = |at: usize| {
        let beside = |offset| padded[at - at % WIDTH + (at + offset) % WIDTH];
        let around = [padded[at - WIDTH], padded[at + WIDTH], beside(1), beside(WIDTH - 1)];
        around.into_iter().fold(padded[at], |sum, neighbour| sum.wrapping_mul(31).wrapping_add(neighbour))
    };
    (WIDTH..WIDTH + rows.len()).map(cell).collect()
}
