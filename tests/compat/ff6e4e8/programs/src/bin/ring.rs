//! MPI ranks pass part of an array round a ring, in stream order.

use gpulane::StreamGroup;
use gpulane::mpi::Job;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let universe = mpi::initialize().ok_or("MPI has already started")?;
    let job = Job::new(&universe.world())?;
    let (rank, size) = (job.rank(), job.size());
    let (left, right) = ((rank + size - 1) % size, (rank + 1) % size);
    let stream = job.context().cuda()?.default_stream();

    let field = stream.clone_htod(&[rank as u32; 4096])?;
    let mut halo = stream.alloc_zeros::<u32>(1024)?;
    let edge = field.slice(3072..);
    let group =
        StreamGroup::new(&stream).send(job.peer(right)?, 1, &edge).recv(job.peer(left)?, 1, &mut halo);
    group.commit()?.wait()?;

    assert_eq!(stream.clone_dtoh(&halo)?, [left as u32; 1024]);
    println!("rank {rank} has the edge of rank {left}");
    Ok(())
}
