//! Uses the public API broadly, and checks each result that the manual promises. It needs two GPUs with peer access.

use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result};
use gpulane::cudarc::driver::DevicePtr;
use gpulane::devices::DeviceMap;
use gpulane::topology::{Format, GpuUuid, ImportOptions, Link, PciBusId, PeerAccess, Protocol, Topology};
use gpulane::{
    Address, After, Atomic, Context, Endpoint, Error, Key, Lane, Layout, MemoryKind, RawBuffer, RecvBuffer,
    Refusal, RemoteKey, Rights, StreamGroup, TagFilter,
};

const PATIENCE: Duration = Duration::from_secs(30);

fn main() -> Result<()> {
    for part in [messages, active_messages, streams, memory, regions, groups, endings] {
        let (ours, theirs) = pair()?;
        part(&ours, &theirs)?;
    }
    settings()?;
    topology()?;
    devices()?;
    println!("the tour is complete");
    Ok(())
}

/// An endpoint on GPU 0, and its peer on GPU 1.
fn pair() -> Result<(Endpoint, Endpoint)> {
    let listener = Context::open(1)?.worker()?.listen("127.0.0.1:0")?;
    let ours = Context::open(0)?.worker()?.connect_to(listener.local_addr())?;
    Ok((ours, listener.accept().wait_timeout(PATIENCE)?))
}

fn messages(ours: &Endpoint, theirs: &Endpoint) -> Result<()> {
    let sends = [ours.send(0x12, vec![1u32, 2]), ours.send(0x21, vec![3u32])];
    ours.flush().wait()?;
    assert_eq!(theirs.probe(0x21).map(|message| message.len()), Some(4));
    let (buffer, message) = theirs.recv(TagFilter::masked(0x20, 0xf0), vec![0u32; 2]).wait()?;
    assert_eq!((buffer, message.tag(), message.sender()), (vec![3, 0], 0x21, ours.worker().id()));
    let (buffer, message) = theirs.worker().recv(TagFilter::ANY, vec![0u32; 2]).wait()?;
    assert_eq!((buffer, message.protocol()), (vec![1, 2], Protocol::Eager));
    sends.into_iter().try_for_each(|send| send.wait().map(drop))?;
    assert_eq!((ours.counters().sent, theirs.counters().bytes_received), (2, 12));

    let reply = theirs.worker().reply_to(&message)?.send(3, Arc::<[u8]>::from([7; 9]));
    let failure = ours.recv(3, vec![0u8; 8]).wait_deadline(Instant::now() + PATIENCE).unwrap_err();
    assert!(matches!(failure.error(), Error::TooShort { needed: 9, capacity: 8, .. }));
    assert_eq!(failure.into_buffer().map(|buffer| buffer.len()), Some(8));
    drop(reply);

    let mut unanswered = ours.recv(4, vec![0u8; 1]);
    assert!(!unanswered.test() && !unanswered.test_for(Duration::from_millis(1)));
    unanswered.cancel();
    assert!(matches!(unanswered.wait().map_err(Error::from), Err(Error::Cancelled)));
    let late = ours.recv(4, ()).wait_timeout(Duration::from_millis(1));
    assert!(matches!(late.map_err(Error::from), Err(Error::Timeout)));
    let wakeup = ours.worker().wakeup()?;
    wakeup.arm()?;
    assert!(wakeup.as_raw_fd() >= 0);
    Ok(())
}

fn active_messages(ours: &Endpoint, theirs: &Endpoint) -> Result<()> {
    let sent = ours.send_am(5, b"head", vec![9u8; 100_000]);
    let message = theirs.worker().recv_am(5).wait()?;
    assert_eq!((message.id(), message.header(), message.payload_len()), (5, &b"head"[..], 100_000));
    assert_eq!(message.reply_endpoint()?.peer(), ours.worker().id());
    assert_eq!(message.receive(vec![0u8; 100_000]).wait()?.0, sent.wait()?);
    Ok(())
}

fn streams(ours: &Endpoint, theirs: &Endpoint) -> Result<()> {
    ours.write(&b"one two"[..]).wait()?;
    assert_eq!(theirs.read_exact(vec![0u8; 4]).wait()?, b"one ");
    let (buffer, len) = theirs.read(vec![0u8; 16]).wait()?;
    assert_eq!(&buffer[..len], b"two");
    Ok(())
}

fn memory(ours: &Endpoint, theirs: &Endpoint) -> Result<()> {
    let (near, far) = (ours.worker().context(), theirs.worker().context());
    let (stream, far_stream) = (near.cuda()?.new_stream()?, far.cuda()?.default_stream());
    let values: Vec<u32> = (0..50_000).collect();
    for name in ["cuda", "cuda-async", "cuda-vmm", "cuda-managed"] {
        let kind: MemoryKind = name.parse()?;
        let mut source = near.alloc_on::<u32>(&stream, kind, values.len())?;
        stream.memcpy_htod(&values, &mut source)?;
        let received = theirs.recv(1, far.alloc_kind::<u32>(kind, values.len())?);
        assert_eq!(ours.send(1, source).wait()?.kind(), kind);
        assert_eq!(far_stream.clone_dtoh(&received.wait()?.0)?, values);
    }

    let mut pinned = near.alloc_pinned::<u32>(4)?;
    pinned.copy_from_slice(&[1, 2, 3, 4]);
    let odd = Layout::pieces([0..4, 8..12])?;
    assert_eq!((odd.len(), odd.extent()), (8, 12));
    let received = theirs.recv(2, far.alloc_pinned::<u32>(2)?);
    ours.send(2, After::new(&stream, odd.over(pinned))).wait()?.into_inner().into_inner();
    assert_eq!(received.wait()?.0[..], [1, 3]);

    let (field, mut halo) = (stream.clone_htod(&values)?, [0u32; 3]);
    let edge = field.slice(5..8);
    gpulane::scope(|scope| {
        let received = theirs.recv(3, scope.lend_mut(&mut halo));
        ours.send(3, scope.lend_gpu(&edge)).wait()?;
        received.wait()?;
        Ok::<_, Error>(())
    })?;
    assert_eq!(halo, [5, 6, 7]);

    let address = field.device_ptr(&stream).0;
    stream.synchronize()?;
    // SAFETY: the buffer owns the allocation, and nothing else uses it.
    let raw = unsafe { RawBuffer::with_owner(address, 8, field) }?;
    assert_eq!(raw.ordinal(), Some(0));
    let received = theirs.recv(4, Box::new(vec![0u32; 2]) as Box<dyn RecvBuffer>);
    ours.send(4, raw).wait()?;
    assert_eq!(received.wait().map_err(Error::from)?.1.len(), 8);
    assert_eq!(near.alloc::<u8>(4096)?.into_chunks(1024)?.len(), 4);
    Ok(())
}

fn regions(ours: &Endpoint, theirs: &Endpoint) -> Result<()> {
    let region = theirs.worker().register(vec![0u64; 4], Rights::READ_WRITE)?;
    let key = RemoteKey::from_bytes(&region.key().to_bytes())?;
    assert_eq!((key.len(), key.rights(), key.worker()), (32, Rights::READ_WRITE, ours.peer()));
    region.write(0, &[40u64])?;
    assert_eq!(ours.atomic(&key, 0, Atomic::Add(2u64)).wait()?, 40);
    assert_eq!(ours.atomic(&key, 0, Atomic::CompareSwap { expected: 42u64, new: 1 }).wait()?, 42);
    let put = ours.put(vec![5u64], &key, 8);
    ours.fence();
    assert_eq!(ours.get(vec![0u64; 2], &key, &Layout::range(0..16)?).wait()?, [1, 5]);
    put.wait()?;
    ours.put_notify(vec![6u64], &key, 16, 9, b"done").wait()?;
    assert_eq!(theirs.recv(9, vec![0u8; 4]).wait()?.0, b"done");
    let mut word = [0u64];
    region.read(16, &mut word)?;
    assert_eq!(word, [6]);
    let outside = ours.get(vec![0u64], &key, 32).wait().map_err(Error::from);
    assert!(matches!(outside, Err(Error::Refused(Refusal::OutOfBounds))));
    assert_eq!(region.deregister().wait()?, [1, 5, 6, 0]);

    let far = theirs.worker().context();
    let (mut region, stream) =
        (theirs.worker().register(far.alloc::<u8>(3)?, Rights::READ)?, far.cuda()?.default_stream());
    stream.memcpy_htod(&[1u8, 2, 3], &mut region.view_mut())?;
    assert_eq!(stream.clone_dtoh(&region.view())?, [1, 2, 3]);
    assert_eq!(ours.get(vec![0u8; 3], &region.key(), 0).wait()?, [1, 2, 3]);
    let forbidden = ours.put(vec![0u8], &region.key(), 0).wait().map_err(Error::from);
    assert!(matches!(forbidden, Err(Error::Refused(Refusal::NoRight))));
    Ok(())
}

fn groups(ours: &Endpoint, theirs: &Endpoint) -> Result<()> {
    let (near, far) = (ours.worker().context(), theirs.worker().context());
    let (stream, far_stream) = (near.cuda()?.new_stream()?, far.cuda()?.new_stream()?);
    let (edge, mut halo) = (stream.clone_htod(&[7u32; 256])?, far_stream.alloc_zeros::<u32>(256)?);
    let region = theirs.worker().register(far.alloc::<u32>(256)?, Rights::READ_WRITE)?;
    let group = StreamGroup::new(&stream).timeout(PATIENCE).put(ours, &edge, &region.key(), 0);
    let sent = group.send(ours, 1, &edge).commit()?;
    let received = StreamGroup::new(&far_stream).recv(theirs, 1, &mut halo).commit()?;
    assert_eq!(far_stream.clone_dtoh(&halo)?, [7; 256]);
    assert_eq!(received.wait()?[0].len(), 1024);
    sent.wait()?;
    assert_eq!(far_stream.clone_dtoh(&region.view())?, [7; 256]);
    Ok(())
}

fn endings(ours: &Endpoint, theirs: &Endpoint) -> Result<()> {
    let path = ours.path();
    assert_eq!((path.lane(), path.reachable(), path.link()), (Lane::CudaCopy, true, Some(Link::Pix)));
    assert_eq!(path.peer_gpu().and_then(|gpu| gpu.cuda_ordinal()), Some(1));
    assert!(!path.protocols().is_empty() && ours.fallback().is_none() && ours.status().is_ok());
    let waiting = theirs.recv(1, ());
    ours.close().wait()?;
    assert!(matches!(waiting.wait().map_err(Error::from), Err(Error::Closed)));
    Ok(())
}

fn settings() -> Result<()> {
    let key = Key::from_bytes(Key::generate()?.as_bytes())?;
    let builder = Context::builder().key(key).lanes([Lane::CudaCopy, Lane::Shm]).strict(false);
    let builder = builder.eager_limit(1024).ring(1 << 16).receive_window(1 << 20).import_cache(8);
    let builder = builder.device_staging(16 << 20).host_staging(16 << 20).copy_engines_only(true);
    let builder = builder.progress_thread(true).spin(Duration::from_micros(50)).connect_timeout(PATIENCE);
    let context = builder.stream_timeout(PATIENCE).keep_alive(PATIENCE).host()?;
    assert!(context.has_key() && context.gpu().is_none());

    let (first, second) = (context.worker()?, context.worker()?);
    let address = Address::from_bytes(&second.address()?.to_bytes())?;
    assert_eq!(context.path_to(&address)?.peer().worker(), second.id());
    let peer = first.connect(&address)?;
    peer.send(1, ()).wait()?;
    assert!(second.recv(1, ()).wait()?.1.is_empty());
    assert!(matches!(Context::open(99), Err(Error::NoSuchDevice { ordinal: 99, .. })));
    assert!(matches!(Address::from_bytes(b"nonsense"), Err(Error::Malformed { .. })));
    Ok(())
}

fn topology() -> Result<()> {
    let found = Topology::discover()?;
    let mut json = Vec::new();
    found.write(Format::Json, &mut json)?;
    let topology = Topology::from_bytes(&json, &ImportOptions::new())?;
    let gpus: Vec<_> = topology.gpus().iter().map(|gpu| gpu.sys_device()).collect();
    let first =
        topology.find_gpu(found.gpus()[0].uuid().to_string().parse::<GpuUuid>()?).context("no GPU")?;
    assert_eq!(first.bus_id().to_string().parse::<PciBusId>()?, found.gpus()[0].bus_id());
    let pair = topology.pair(gpus[0], gpus[1]).context("no pair")?;
    assert!(pair.reachable() && pair.direct().time(1 << 30) > pair.direct().latency());
    assert!(pair.staged().bandwidth().gbps() > 0.0 && topology.explain(None, Some(gpus[0])).is_some());
    assert_eq!(topology.best_connected(2, &gpus).map(|best| best.len()), Some(2));

    let options =
        ImportOptions::new().gpu_model("A100 PCIe").pcie_generation(4).peer_access(PeerAccess::None);
    let read = Topology::from_bytes(b"\tGPU0\tGPU1\nGPU0\t X \tPHB\nGPU1\tPHB\t X \n", &options)?;
    let pair = read.pair(read.gpus()[0].sys_device(), read.gpus()[1].sys_device()).context("no pair")?;
    assert_eq!((pair.link(), pair.reachable()), (Link::Phb, false));
    Ok(())
}

fn devices() -> Result<()> {
    let map: DeviceMap = "1 0".parse()?;
    assert_eq!(map.ordinals()?, [1, 0]);
    assert!(matches!("zero".parse::<DeviceMap>(), Err(Error::DeviceMap(error)) if error.entry() == "zero"));
    let devices = map.with_timeout(PATIENCE).open()?;
    assert_eq!((devices[0].index(), devices[0].properties().host_index), (0, 1));
    let (near, far) = (devices[0].new_stream()?, devices[1].new_stream()?);
    let (source, sink) = (devices[0].alloc::<u8>(4)?, far.alloc::<u8>(4)?);
    near.upload(&[1, 2, 3, 4], &source)?;
    near.set(&source.slice(3..)?, 9)?;
    far.wait(&near.record()?)?;
    near.copy(&source, &far, &sink)?;
    let mut bytes = [0; 4];
    far.download(&sink, &mut bytes)?;
    assert_eq!(bytes, [1, 2, 3, 9]);
    Ok(devices[1].synchronize()?)
}
