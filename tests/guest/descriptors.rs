//! Sharing memory takes few of the program's file descriptors.

use gpulane::topology::Protocol;
use gpulane_testkit::Test;

use crate::support::{Kind, Side, Way, assert_same, pattern};
use crate::swap;

pub fn tests() -> Vec<Test> {
    vec![
        Way::IPC
            .test("descriptors::none_is_held_for_an_allocation", none_is_held)
            .env("GPULANE_IMPORT_CACHE", "8"),
        Way::IPC.test("descriptors::none_is_held_for_staging_on_each_connection", none_for_staging),
        Way::IPC.test("descriptors::a_burst_arrives_in_a_process_that_has_few_left", burst),
    ]
}

fn open() -> usize {
    std::fs::read_dir("/proc/self/fd").unwrap().count()
}

fn none_is_held(side: &Side) {
    swap(side, Kind::VMM, Kind::Slice);
    let (before, data) = (open(), pattern(4096, 1));
    let mut sources: Vec<_> = (0..40).map(|_| side.holding(Kind::VMM, &data)).collect();
    // Shown and never mapped, then mapped, then mapped again after the cache has evicted them.
    for sink in [Kind::Host, Kind::Slice, Kind::Slice] {
        let sends: Vec<_> = sources.drain(..).map(|source| side.peer.send(1, source)).collect();
        for _ in &sends {
            let (buffer, message) = side.peer.recv(1, side.zeros(sink, data.len())).wait().unwrap();
            assert_same(&buffer.bytes(), &data, sink);
            assert!(sink.is_host() || message.protocol() == Protocol::ZeroCopy);
        }
        sources.extend(sends.into_iter().map(|send| send.wait().unwrap()));
        assert!(open() <= before + 4, "{} descriptors after {before}", open());
        side.barrier();
    }
}

fn none_for_staging(side: &Side) {
    swap(side, Kind::Host, Kind::Host);
    let others: Vec<_> = (0..10).map(|_| side.reconnect()).inspect(Side::barrier).collect();
    let before = open();
    others.iter().for_each(|other| _ = swap(other, Kind::Host, Kind::Host));
    assert!(open() <= before + 2, "{} descriptors after {before}", open());
    side.barrier();
}

fn burst(side: &Side) {
    swap(side, Kind::VMM, Kind::Slice);
    let data = pattern(4096, 1);
    if side.first {
        let sources: Vec<_> = (0..100).map(|_| side.holding(Kind::VMM, &data)).collect();
        side.barrier();
        let sends: Vec<_> = sources.into_iter().map(|source| side.peer.send(1, source)).collect();
        return sends.into_iter().for_each(|send| drop(send.wait().unwrap()));
    }
    let limit = libc::rlimit { rlim_cur: open() as u64 + 18, rlim_max: open() as u64 + 18 };
    // SAFETY: it only reads the limits.
    assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_NOFILE, &limit) }, 0);
    side.barrier();
    for _ in 0..100 {
        std::fs::File::open("/dev/null").unwrap();
        assert_same(
            &side.peer.recv(1, side.zeros(Kind::Slice, data.len())).wait().unwrap().0.bytes(),
            &data,
            (),
        );
    }
}
