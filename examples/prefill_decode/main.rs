//! Disaggregated inference: two decoders pull their requests' blocks from the live KV cache of a prefill process.
//!
//! Each decoder has several requests in flight beside its own kernels. The prefill side frees a request's blocks when it
//! is notified that they were read, or when their decoder is lost: it kills one midway, and starts it again.

mod model;
#[path = "../peers/mod.rs"]
mod peers;

use std::collections::HashMap;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use gpulane::{
    Batch, BlockTable, Blocks, CompletionQueue, Metadata, PeerEvent, Rights, StreamGroup, TagFilter,
};
use model::{BLOCKS, Cache, LAYERS, WORDS, seed};
use peers::Peer;

/// A decoder's requests, how many of them it has in flight, and the blocks of each.
const REQUESTS: usize = 8;
const IN_FLIGHT: usize = 4;
const PROMPT: usize = 9;
const PATIENCE: Duration = Duration::from_secs(60);

enum Event {
    Message(Vec<u8>, gpulane::Received),
    Peer(PeerEvent),
}

fn prefill() -> Result<()> {
    let worker = &peers::open_gpu(0)?.worker()?;
    let cache = Cache::new(worker, Rights::READ)?;
    let name = |all: Metadata, (number, layer)| all.region(format!("layer {number}"), layer);
    let metadata = cache.layers.iter().enumerate().try_fold(Metadata::new(worker)?, name)?.to_bytes();
    let message =
        || async { worker.recv_bytes(TagFilter::ANY).await.map(|(text, from)| Event::Message(text, from)) };
    let peer_event = || {
        let event = worker.peer_event();
        async { event.await.map(Event::Peer) }
    };
    let mut events = CompletionQueue::new(worker);
    events.push(message());
    events.push(peer_event());

    let mut decoders = [Peer::start(decode, 1, &metadata)?, Peer::start(decode, 2, &metadata)?];
    let (mut free, mut held) = (Vec::from_iter(0..BLOCKS as u32), HashMap::new());
    let (mut killed, mut finished) = (None, 0);
    while finished < decoders.len() || !held.is_empty() {
        match events.test_for(PATIENCE).context("the decoders are silent")?? {
            Event::Message(text, from) => {
                events.push(message());
                let (request, decoder) = (from.tag(), worker.reply_to(&from));
                if text == b"read" {
                    free.extend(held.remove(&(from.sender(), request)).into_iter().flatten());
                } else if let Some(decoder) = decoder.ok().filter(|decoder| decoder.status().is_ok()) {
                    let blocks =
                        free.split_off(free.len().checked_sub(PROMPT).context("blocks have leaked")?);
                    cache.compute(request as u32, &blocks, 0)?;
                    // The decoder learns of the blocks once the kernels have written them. This thread does not wait.
                    drop(
                        StreamGroup::new(&cache.stream)
                            .notify(&decoder, request, bytemuck::cast_slice(&blocks))
                            .commit()?,
                    );
                    held.insert((from.sender(), request), blocks);
                    if request == 104 && killed.is_none() {
                        killed = Some(decoders[0].kill(&decoder).map(|()| decoder.peer())?);
                    }
                }
            }
            Event::Peer(event) => {
                events.push(peer_event());
                let (PeerEvent::Closed { peer, .. } | PeerEvent::Lost { peer, .. }) = event else { continue };
                free.extend(
                    held.extract_if(|(holder, _), _| *holder == peer.worker()).flat_map(|(_, blocks)| blocks),
                );
                if killed == Some(peer.worker()) {
                    println!("decoder 1 is lost: its blocks are free, and it starts again");
                    decoders[0] = Peer::start(decode, 1, &metadata)?;
                } else {
                    finished += 1;
                }
            }
        }
    }
    decoders.iter_mut().try_for_each(Peer::join)?;
    println!("{} of {BLOCKS} blocks are free", free.len());
    Ok(())
}

fn decode(rank: usize, metadata: &[u8]) -> Result<()> {
    let (worker, metadata) = (peers::open_gpu(rank)?.worker()?, Metadata::from_bytes(metadata)?);
    let (cache, prefill) = (Cache::new(&worker, Rights::NONE)?, &worker.connect(metadata.address())?);
    let blocks = Blocks::new(BLOCKS, WORDS * size_of::<u32>());
    let local = &BlockTable::layers(cache.layers.iter().map(|layer| layer.as_slice()), blocks)?;
    let remote = &BlockTable::layers(metadata.keys().map(|(_, key)| key), blocks)?;

    // An earlier request is being decoded in the last block of every layer. No transfer waits for those kernels.
    let mut requests = vec![(0, vec![BLOCKS as u32 - 1])];
    cache.compute(0, &requests[0].1, 10_000)?;
    let pages = |nth: usize| (0..PROMPT).map(|page| (page * REQUESTS + nth) as u32).collect();
    requests.extend((0..REQUESTS).map(|nth| ((100 * rank + nth) as u64, pages(nth))));

    let mut in_flight = CompletionQueue::new(&worker);
    for (request, ours) in &requests[1..] {
        if in_flight.len() == IN_FLIGHT {
            in_flight.wait().transpose()?;
        }
        in_flight.push(async move {
            prefill.send(*request, b"prefill".to_vec()).await?;
            let (theirs, _) = prefill.recv(*request, vec![0u32; PROMPT]).await?;
            anyhow::Ok(
                prefill
                    .get_batch(&Batch::new(local, ours, remote, &theirs)?.notify(*request, b"read"))
                    .await?,
            )
        });
    }
    while in_flight.wait().transpose()?.is_some() {}

    for (number, layer) in cache.layers.iter().enumerate() {
        let words = cache.stream.clone_dtoh(&layer.view())?;
        for (request, blocks) in &requests {
            let holds = |(&block, word)| words[block as usize * WORDS..][..WORDS] == [word; WORDS];
            ensure!(
                blocks.iter().zip(seed(*request as u32, number)..).all(holds),
                "request {request} is wrong"
            );
        }
    }
    println!(
        "decoder {rank}: {REQUESTS} requests over {LAYERS} layers came by {} and match",
        prefill.path().lane()
    );
    Ok(prefill.close().wait()?)
}

fn main() -> Result<()> {
    peers::main(prefill, decode, &[])
}
