//! Clients of MPS have few hardware queues.

use gpulane::topology::Protocol;
use gpulane::{Context, Error, StreamGroup};
use gpulane_testkit::{Channel, Peer, Test};

use crate::support::{Kind, assert_same, pattern, swap_addresses};
use crate::{LEN, looped};

pub fn tests() -> Vec<Test> {
    let tests = tests!(simulated "h100-1": one_stream_waits, routes_are_those_of_a_shared_gpu);
    tests.into_iter().map(|test| test.env("GPULANE_SIM_MPS", "1")).collect()
}

fn one_stream_waits() {
    let context = Context::open(0).unwrap();
    let (peer, streams) = (looped(&context), [(); 2].map(|()| context.cuda().unwrap().new_stream().unwrap()));
    let [mut first, mut second] = [(); 2].map(|()| context.alloc::<u8>(LEN).unwrap());
    let waiting = StreamGroup::new(&streams[0]).recv(&peer, 1, &mut first).commit().unwrap();
    assert_error!(
        StreamGroup::new(&streams[1]).recv(&peer, 2, &mut second).commit().unwrap_err(),
        Error::Limit { limit: 1, .. }
    );
    peer.send(1, pattern(LEN, 1)).wait().unwrap();
    waiting.wait().unwrap();
    assert!(streams[0].clone_dtoh(&first).unwrap() == pattern(LEN, 1));
}

fn routes_are_those_of_a_shared_gpu() {
    fn swap(channel: &mut Channel) {
        let context = Context::open(0).unwrap();
        let worker = context.worker().unwrap();
        let peer = worker.connect(&swap_addresses(channel, &worker)).unwrap();
        for (kind, protocol) in [(Kind::CUDA, Protocol::ZeroCopy), (Kind::Slice, Protocol::HostStaging)] {
            let sending = peer.send(1, kind.holding(&context, &pattern(1000, 1)));
            let (sink, message) = peer.recv(1, kind.zeros(&context, 1000)).wait().unwrap();
            assert_same(&sink.bytes(), &pattern(1000, 1), kind);
            assert_eq!(message.protocol(), protocol);
            sending.wait().unwrap();
        }
        channel.barrier();
    }
    let mut other = Peer::spawn(swap);
    swap(&mut other);
}
