//! Posting returns at once, whatever else the GPU is doing.

use std::thread::sleep;

use gpulane::cudarc::driver::CudaContext;
use gpulane::{Context, Layout, RawBuffer};
use gpulane_testkit::Test;

use crate::support::raw::{self, A_WHILE, Gate};
use crate::support::{Kind, assert_same, pattern};
use crate::{LEN, looped};

pub fn tests() -> Vec<Test> {
    tests!(any_gpu:
        the_first_transfer_waits_for_no_other_stream,
        nor_does_it_when_the_context_came_after_the_worker,
        a_post_does_not_wait_for_a_deferred_free,
        nor_for_the_free_of_a_dropped_requests_pinned_or_foreign_buffer,
    )
}

/// Stands for a long kernel of the program's.
fn busy_stream() -> Gate {
    raw::enter(0);
    let gate = Gate::new();
    gate.hold(raw::stream());
    gate
}

fn pieces() -> Layout {
    Layout::strided(0, 100, 10, 100).unwrap()
}

fn the_first_transfer_waits_for_no_other_stream() {
    let context = Context::open(0).unwrap();
    let (peer, [source, sink]) =
        (looped(&context), [1, 2].map(|seed| Kind::CUDA.holding(&context, &pattern(1000, seed))));
    let gate = busy_stream();
    let sending = peer.send(1, source);
    let sink = peer.recv(1, pieces().over(sink)).wait().unwrap().0.into_inner();
    let _source = sending.wait().unwrap();
    assert!(!gate.is_open());
    gate.open();
    assert_same(&sink.bytes(), &pattern(1000, 1), "the message");
}

fn nor_does_it_when_the_context_came_after_the_worker() {
    let peer = looped(&Context::open(0).unwrap());
    let stream = CudaContext::new(0).unwrap().default_stream();
    let [source, first, second] = [1, 2, 3].map(|seed| stream.clone_htod(&pattern(1000, seed)).unwrap());
    stream.synchronize().unwrap();
    let (gate, source) = (busy_stream(), std::sync::Arc::new(source));
    let post = |sink| (peer.send(1, source.clone()), peer.recv(1, sink));
    let (sending, receiving) = post(first);
    let (first, _) = (receiving.wait().unwrap().0, sending.wait().unwrap());
    // The kernels are being loaded by now, which holds up copies, but neither posts nor host messages.
    sleep(4 * A_WHILE);
    let (sending, receiving) = post(second);
    drop(peer.send(2, vec![7u8]));
    assert_eq!(peer.recv(2, vec![0u8]).wait().unwrap().0, [7]);
    assert!(!gate.is_open());
    gate.open();
    let (second, _) = (receiving.wait().unwrap().0, sending.wait().unwrap());
    assert!([first, second].iter().all(|sink| stream.clone_dtoh(sink).unwrap() == pattern(1000, 1)));
}

fn a_post_does_not_wait_for_a_deferred_free() {
    let context = Context::open(0).unwrap();
    let (peer, [source, sink, doomed]) =
        (looped(&context), [1, 2, 3].map(|seed| Kind::CUDA.holding(&context, &pattern(LEN, seed))));
    sink.bytes();
    let gate = busy_stream();
    drop(peer.recv(2, doomed));
    sleep(4 * A_WHILE);
    let (sending, receiving) = (peer.send(1, source), peer.recv(1, sink));
    drop(peer.send(3, vec![7u8]));
    assert_eq!(peer.recv(3, vec![0u8]).wait().unwrap().0, [7]);
    assert!(!gate.is_open());
    gate.open();
    assert_same(&receiving.wait().unwrap().0.bytes(), &pattern(LEN, 1), "the message");
    sending.wait().unwrap();
}

/// The worker is new, and has yet to get its stream and its staging memory.
fn nor_for_the_free_of_a_dropped_requests_pinned_or_foreign_buffer() {
    struct Foreign(u64);
    impl Drop for Foreign {
        fn drop(&mut self) {
            ok!(cuMemFree_v2(self.0));
        }
    }
    let context = Context::open(0).unwrap();
    let peers = [(); 2].map(|()| looped(&context));
    raw::enter(0);
    for (peer, is_pinned) in peers.iter().zip([true, false]) {
        let [source, sink] = [1, 2].map(|seed| Kind::CUDA.holding(&context, &pattern(LEN, seed)));
        let (ptr, pinned) = (raw::allocate(LEN), is_pinned.then(|| context.alloc_pinned::<u8>(LEN).unwrap()));
        sink.bytes();
        let gate = busy_stream();
        // SAFETY: the owner frees the memory.
        let foreign = || unsafe { RawBuffer::with_owner(ptr, LEN, Foreign(ptr)) }.unwrap();
        match pinned {
            Some(pinned) => drop(peer.recv(2, pinned)),
            None => drop(peer.recv(2, foreign())),
        }
        sleep(4 * A_WHILE);
        let (sending, receiving) = (peer.send(1, source), peer.recv(1, sink));
        drop(peer.send(3, vec![7u8]));
        assert_eq!(peer.recv(3, vec![0u8]).wait().unwrap().0, [7]);
        assert!(!gate.is_open());
        gate.open();
        assert_same(&receiving.wait().unwrap().0.bytes(), &pattern(LEN, 1), "the message");
        sending.wait().unwrap();
    }
}
