//! What MPI makes of the random cases. It belongs to tests/mpi.rs.

use std::cell::RefCell;
use std::path::Path;

use gpulane::{DataType, ReduceOp, Team};
use mpi::collective::SystemOperation;
use mpi::datatype::{Partition, PartitionMut};
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, CommunicatorCollectives, Equivalence, Root};

use crate::cases::{Case, Kind, check, decode, encode};

const CASES: u64 = 50;

/// An empty vector of bytes has the address 1, which Open MPI takes for `MPI_IN_PLACE`.
fn allocated<T>(items: impl IntoIterator<Item = T>) -> Vec<T> {
    let mut allocated = Vec::with_capacity(1);
    allocated.extend(items);
    allocated
}

fn reduce<T: Equivalence + bytemuck::Pod>(world: &SimpleCommunicator, case: &Case, input: &[u8]) -> Vec<u8> {
    let (input, mut output) =
        (allocated(bytemuck::pod_collect_to_vec::<u8, T>(input)), allocated(vec![T::zeroed(); case.count]));
    let root = world.process_at_rank(case.root as i32);
    let op = match case.op {
        ReduceOp::Product => SystemOperation::product(),
        ReduceOp::Min => SystemOperation::min(),
        ReduceOp::Max => SystemOperation::max(),
        _ => SystemOperation::sum(),
    };
    match case.kind {
        Kind::AllReduce => world.all_reduce_into(&input[..], &mut output[..], op),
        Kind::ReduceScatter => world.reduce_scatter_block_into(&input[..], &mut output[..], op),
        _ if world.rank() == root.root_rank() => root.reduce_into_root(&input[..], &mut output[..], op),
        _ => root.reduce_into(&input[..], op),
    }
    bytemuck::cast_slice(&output).to_vec()
}

fn ask_mpi(world: &SimpleCommunicator, case: &Case, rank: usize, input: &[u8]) -> Vec<u8> {
    let (root, is_root) = (world.process_at_rank(case.root as i32), rank == case.root);
    let (input, mut output) =
        (&allocated(input.iter().copied())[..], allocated((0..case.lens(rank)[1]).map(|_| 0u8)));
    match case.kind {
        Kind::Broadcast => {
            output[..input.len()].copy_from_slice(input);
            root.broadcast_into(&mut output[..]);
        }
        Kind::AllGather => world.all_gather_into(input, &mut output[..]),
        Kind::Gather if is_root => root.gather_into_root(input, &mut output[..]),
        Kind::Gather => root.gather_into(input),
        Kind::Scatter if is_root => root.scatter_into_root(input, &mut output[..]),
        Kind::Scatter => root.scatter_into(&mut output[..]),
        Kind::AllToAll => {
            let lens = case.counts(rank).map(|counts| {
                Vec::from_iter(counts.iter().map(|count| (count * case.data_type.size()) as i32))
            });
            let starts = lens.each_ref().map(|lens| {
                Vec::from_iter(lens.iter().scan(0, |end, len| Some(std::mem::replace(end, *end + len))))
            });
            let sent = Partition::new(input, &lens[0][..], &starts[0][..]);
            world.all_to_all_varcount_into(
                &sent,
                &mut PartitionMut::new(&mut output[..], &lens[1][..], &starts[1][..]),
            );
        }
        Kind::Reduce | Kind::AllReduce | Kind::ReduceScatter => {
            // MPI has no half types and no average.
            let wide = if matches!(case.data_type, DataType::F16 | DataType::Bf16) {
                DataType::F32
            } else {
                case.data_type
            };
            let reduce = match wide {
                DataType::I8 => reduce::<i8>,
                DataType::U8 => reduce::<u8>,
                DataType::I16 => reduce::<i16>,
                DataType::U16 => reduce::<u16>,
                DataType::I32 => reduce::<i32>,
                DataType::U32 => reduce::<u32>,
                DataType::I64 => reduce::<i64>,
                DataType::U64 => reduce::<u64>,
                DataType::F32 => reduce::<f32>,
                _ => reduce::<f64>,
            };
            output =
                case.finish(decode(wide, &reduce(world, case, &encode(wide, decode(case.data_type, input)))));
        }
    }
    output
}

/// Runs under `mpirun`, and leaves MPI's results in `folder`. An even number of ranks makes its team from the communicator.
pub fn compare(folder: &Path) {
    let universe = mpi::initialize().unwrap();
    let (world, results) = (universe.world(), RefCell::new(Vec::new()));
    let oracle = |case: &Case, rank, input: &[u8]| {
        let result = ask_mpi(&world, case, rank, input);
        results.borrow_mut().push(result.clone());
        result
    };
    match world.size() % 2 {
        0 => check(gpulane::mpi::Job::new(&world).unwrap().team().unwrap(), CASES, &oracle),
        _ => check(&Team::from_env().unwrap(), CASES, &oracle),
    }
    std::fs::write(folder.join(world.rank().to_string()), postcard::to_stdvec(&results.take()).unwrap())
        .unwrap();
}

/// Checks the same cases against the results that [`compare`] has left.
pub fn compare_again(team: &Team, folder: &Path) {
    let bytes = std::fs::read(folder.join(team.rank().to_string())).unwrap();
    let results = RefCell::new(postcard::from_bytes::<Vec<Vec<u8>>>(&bytes).unwrap().into_iter());
    check(team, CASES, &|_, _, _| results.borrow_mut().next().unwrap());
}
