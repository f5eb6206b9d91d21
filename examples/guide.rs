//! The program of docs/guide.md: a message, a region, a batch and a graph. `gpulane launch -n 2 -- guide`

use gpulane::cudarc::driver::sys::{CUgraphInstantiate_flags as Flags, CUstreamCaptureMode as Mode};
use gpulane::{Batch, BlockTable, Blocks, Metadata, Plan, Region, Rights, Team};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let team = Team::from_env()?;
    assert_eq!(team.size(), 2, "start it with: gpulane launch -n 2 --");
    let (context, worker) = (team.context(), team.worker());
    let (me, peer) = (team.rank() as u8, team.peer(1 - team.rank())?);
    let stream = context.cuda()?.new_stream()?;

    let mut row = context.alloc::<u8>(4)?;
    stream.memcpy_htod(&[me; 4], &mut row)?;
    let sent = peer.send(1, row);
    let (row, message) = peer.recv(1, context.alloc::<u8>(4)?).wait()?;
    sent.wait()?;
    println!("message: {:?}, by {}", stream.clone_dtoh(&row)?, message.protocol());

    // Byte `i` of each layer says whose it is, and where: 100 * rank + 10 * layer + i.
    let (mut layers, mut metadata) = (Vec::new(), Metadata::new(worker)?);
    for layer in 0..3 {
        let mut bytes = context.alloc::<u8>(8)?;
        stream.memcpy_htod(&Vec::from_iter((0..8).map(|i| 100 * me + 10 * layer + i)), &mut bytes)?;
        let region = worker.register(bytes, Rights::READ)?;
        metadata = metadata.region(format!("layer {layer}"), &region)?;
        layers.push(region);
    }
    let sent = peer.send(2, metadata.to_bytes());
    let theirs = Metadata::from_bytes(&peer.recv_bytes(2).wait()?.0)?;
    sent.wait()?;

    let row = peer.get(row, &theirs.key("layer 2")?, 4).wait()?;
    println!("get: {:?}", stream.clone_dtoh(&row)?);

    let blocks = Blocks::new(8, 1); // 8 blocks of 1 byte in each layer
    let local = BlockTable::layers(layers.iter().map(Region::as_slice), blocks)?;
    let remote = BlockTable::layers(theirs.keys().map(|(_, key)| key), blocks)?;
    peer.get_batch(&Batch::new(&local, &[0, 1], &remote, &[7, 5])?).wait()?;
    println!("batch: {:?}", stream.clone_dtoh(&layers[2].view())?);

    let edge = worker.register(row, Rights::NONE)?;
    let swap = Plan::builder(worker).send(peer, 3, edge.as_slice()).recv(peer, 3, edge.as_slice()).build()?;
    stream.begin_capture(Mode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
    swap.start_on(&stream)?; // your kernels go before and after this line
    let step =
        stream.end_capture(Flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH)?.ok_or("no graph")?;
    (0..101).try_for_each(|_| step.launch())?;
    stream.synchronize()?;
    swap.status()?;
    println!("graph: {:?}", stream.clone_dtoh(&edge.view())?);

    team.barrier().wait()?; // so that no region ends while the peer still reads it
    Ok(())
}
