//! The entries of the fuzz targets for what a peer on this host can write.

use std::os::fd::{AsRawFd, RawFd};
use std::time::Duration;

use rustix::net::{self, SocketAddrUnix, SocketFlags};

use super::ring::{Ring, Segment};
use super::{AccessEpochs, RING_SIZES, RevocationEpoch, UnixAcceptor, socket};
use crate::memory::SharedMemory;
use crate::process;
use crate::transport::protocol::WorkerId;
use crate::transport::protocol::frame::MAX_FRAME;
use crate::transport::signal::Signal;

/// Calls at a Unix acceptor of its own. `script` is packets: a count of descriptors, a length and the bytes.
pub fn feed_packets(mut script: &[u8]) {
    let (worker, signal) = (WorkerId(process::random()), Signal::new().unwrap());
    let mut unix_acceptor = UnixAcceptor::open(worker, None, &signal).unwrap();
    let caller = socket::open(SocketFlags::empty()).unwrap();
    let name = SocketAddrUnix::new_abstract_name(format!("gpulane-{worker}").as_bytes()).unwrap();
    net::connect(&caller, &name).unwrap();
    let (_, ring) = SharedMemory::create(Segment::size(*RING_SIZES.start())).unwrap();
    while let Some((&[count, len], rest)) = script.split_first_chunk() {
        let (packet, rest) = rest.split_at(rest.len().min(len.into()));
        let descriptors: Vec<_> = (0..count % 3).map(|_| ring.try_clone().unwrap()).collect();
        if socket::send(&caller, packet, &descriptors).is_err() {
            break;
        }
        script = rest;
    }
    // The accepted socket took one of the next few numbers.
    let ready: Vec<RawFd> = (0..caller.as_raw_fd() + 8).collect();
    for (_, mut link) in unix_acceptor.admit(&signal, Duration::ZERO) {
        link.take_descriptors(1);
        let _ = (link.service(&ready), link.recv(&mut Vec::new()));
    }
}

/// Uses a ring whose peer writes anywhere in it. Each step is the place of a word, its value and a frame's length.
pub fn feed_ring(script: &[u8]) {
    let size = Segment::size(*RING_SIZES.start());
    // On the heap, where the sanitizer sees an access outside it.
    let segment = Segment::private(*RING_SIZES.start());
    let (mut ring, mut frame, mut accesses) =
        (Ring::new(segment.clone(), 0), Vec::new(), AccessEpochs::default());
    let epoch = RevocationEpoch::new(&ring, None);
    for &[low, high, value @ .., len] in script.as_chunks::<11>().0 {
        // Every word that the ring reads begins a cache line.
        let place = usize::from(u16::from_le_bytes([low, high])) * 64 % size;
        segment.atomic(place).store(u64::from_le_bytes(value), std::sync::atomic::Ordering::Relaxed);
        ring.send(&[&[0; MAX_FRAME][..(usize::from(len) * usize::from(len) / 3).min(MAX_FRAME)]]);
        while ring.recv(&mut frame) == Ok(true) {
            assert!(frame.len() <= MAX_FRAME);
        }
        ring.take_sleeper();
        epoch.is_safe(epoch.revoke());
        accesses.begin_access(&epoch).into_iter().for_each(|access| accesses.end_access(&epoch, access));
    }
}
