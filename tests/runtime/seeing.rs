//! Counters, the protocol table, tracing, strict mode and settings.

use std::time::Duration;

use gpulane::topology::Protocol;
use gpulane::{Atomic, Context, Error, Rights};
use gpulane_testkit::{Launch, Test, scratch};

use crate::named;
use crate::support::{Kind, Side, Way, on_ways};

pub fn tests() -> Vec<Test> {
    let mut tests = on_ways(&Way::all(), "seeing", named![counters_add_up, the_table_predicts_the_protocol]);
    tests.push(Way::IPC.test("a_slow_fallback_warns_once", a_slow_fallback_warns_once));
    tests.push(Way::IPC.test("strict_mode_refuses_only_fallbacks", strict_mode).env("GPULANE_STRICT", "1"));
    tests.extend(tests!(no_driver: a_bad_setting_names_its_variable));
    tests.push(
        Test::no_driver("seeing::a_variable_overrides_the_builder", overrides)
            .env("GPULANE_EAGER_LIMIT", "1KiB"),
    );
    tests
}

fn swap(side: &Side, kind: Kind, len: usize) -> gpulane::Result<Protocol> {
    let send = side.peer.send(1, side.zeros(kind, len));
    let (received, sent) = (side.peer.recv(1, side.zeros(kind, len)).wait(), send.wait());
    assert_eq!(received.is_ok(), sent.is_ok());
    Ok(received?.1.protocol())
}

fn counters_add_up(side: &Side) {
    let region = side.worker.register(vec![0u64], Rights::READ_WRITE).unwrap();
    let key = side.swap_keys(region.key());
    // The other side's traffic counts as it arrives, so only this side acts.
    if !side.first {
        for (kind, len) in [(Kind::Host, 100), (Kind::CUDA, 5000), (Kind::Slice, 400_000)] {
            let (buffer, _) = side.peer.recv(1, side.zeros(kind, len)).wait().unwrap();
            side.peer.send(1, buffer).wait().unwrap();
        }
        return drop(side.peer.recv(2, ()).wait());
    }
    let before = side.peer.counters();
    let mut expected = before;
    for (kind, len) in [(Kind::Host, 100), (Kind::CUDA, 5000), (Kind::Slice, 400_000)] {
        *match swap(side, kind, len as usize).unwrap() {
            Protocol::Eager => &mut expected.eager_bytes,
            Protocol::ZeroCopy => &mut expected.zero_copy_bytes,
            Protocol::DeviceBounce => &mut expected.bounced_bytes,
            _ => &mut expected.staged_bytes,
        } += 2 * len;
        (expected.sent, expected.received) = (expected.sent + 1, expected.received + 1);
        (expected.bytes_sent, expected.bytes_received) =
            (expected.bytes_sent + len, expected.bytes_received + len);
    }
    side.peer.atomic(&key, 0, Atomic::Add(1u64)).wait().unwrap();
    side.peer.recv(3, ()).wait_timeout(Duration::ZERO).unwrap_err();
    (expected.atomics, expected.failures) = (1, 1);
    let after = side.peer.counters();
    assert_eq!(after.mappings_opened > 0, !side.way.same_process && side.way.lane != gpulane::Lane::Ucx);
    expected.mappings_opened = after.mappings_opened;
    assert_eq!(after, expected);
    side.peer.send(2, ()).wait().unwrap();
}

fn the_table_predicts_the_protocol(side: &Side) {
    let rows = side.peer.path().protocols();
    for (memory, kind) in [("host", Kind::Host), ("exportable GPU", Kind::CUDA), ("other GPU", Kind::Slice)] {
        for len in [1, 8192, 16384, 256 << 10, 512 << 10, 2 << 20] {
            let fitting: Vec<_> =
                rows.iter().filter(|row| row.memory == memory && row.sizes.contains(&len)).collect();
            let [row] = fitting[..] else { panic!("{memory}, {len}: {rows:#?}") };
            assert!(!row.reason.is_empty());
            assert_eq!(swap(side, kind, len).unwrap(), row.protocol, "{len}: {row}");
        }
    }
}

fn a_slow_fallback_warns_once(side: &Side) {
    let path = scratch().join(format!("log-{}", side.first));
    let log = std::sync::Arc::new(std::fs::File::create(&path).unwrap());
    tracing_subscriber::fmt().with_max_level(tracing::Level::DEBUG).with_writer(log).init();
    let count = |text: &str| std::fs::read_to_string(&path).unwrap().matches(text).count();

    for kind in [Kind::Host, Kind::CUDA] {
        swap(side, kind, 1 << 20).unwrap();
    }
    assert_eq!((count("WARN"), side.peer.fallback()), (0, None));
    side.barrier();
    for len in [8, 1 << 20, 8] {
        swap(side, Kind::Slice, len).unwrap();
    }
    assert_eq!((count("WARN"), count(&side.peer.fallback().unwrap())), (1, 1));

    side.peer.recv(2, ()).wait_timeout(Duration::ZERO).unwrap_err();
    side.worker.connect(&side.worker.address().unwrap()).unwrap().abort();
    for event in ["mapped a peer's allocation", "a request failed", "connected", "a connection ended"] {
        assert!(count(event) > 0, "{event}");
    }
}

fn strict_mode(side: &Side) {
    for len in [8, 1 << 20] {
        assert_error!(swap(side, Kind::Slice, len).unwrap_err(), Error::SlowPath { ref reason, .. } if reason.contains("exported"));
        assert_eq!(swap(side, Kind::CUDA, len).unwrap(), Protocol::ZeroCopy);
        swap(side, Kind::Host, len).unwrap();
    }
}

fn a_bad_setting_names_its_variable() {
    let long = "x".repeat(256);
    let ranges = [
        ("EAGER_LIMIT", "17KiB"),
        ("RING", "1"),
        ("IMPORT_CACHE", "0"),
        ("LANES", "shm,"),
        ("HOST_ID", &long),
    ];
    // The manual's table is the list, so that it cannot name a variable that nothing reads.
    let rows = include_str!("../../docs/configuration.md").lines().filter(|row| !row.contains("any text"));
    let names: Vec<_> = rows.filter_map(|row| row.strip_prefix("| `GPULANE_")?.split('`').next()).collect();
    assert!(names.len() >= 13, "{names:?}");
    for (name, value) in names.into_iter().map(|name| (name, "bad")).chain(ranges) {
        let name = format!("GPULANE_{name}");
        let mut other = Launch::new().env(&name, value).spawn(|parent| {
            let error = Context::host().unwrap_err();
            assert_error!(&error, Error::Config { .. });
            parent.send(&error.to_string());
        });
        let message: String = other.recv();
        assert!(message.starts_with(&format!("{name} is {value:?}, but must be ")), "{message}");
    }
    assert_error!(Context::builder().ring(1).host().unwrap_err(), Error::Config { name: "GPULANE_RING", .. });
}

fn overrides() {
    let context = Context::builder().eager_limit(7).host().unwrap();
    let path = context.path_to(&context.worker().unwrap().address().unwrap()).unwrap();
    assert_eq!(path.protocols()[0].sizes, 0..=1024);
}
