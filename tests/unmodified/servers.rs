//! Two servers in one map.

use std::ptr::null_mut;

use gpulane_testkit::{Channel, Server, Test, need_ucx};

use crate::rig::*;
use crate::support::*;

pub fn tests() -> Vec<Test> {
    tests!(any_gpu:
        copies_go_straight_on_one_host,
        copies_go_straight_between_hosts,
        an_event_orders_two_servers,
        a_blocking_copy_follows_the_work_of_both_devices,
    )
}

fn on_two(second: Server, entry: fn(&mut Channel)) -> String {
    let first = serve(&[]);
    run_on(&format!("{}/0 {}/0", first.at, second.at), entry)
}

#[allow(non_snake_case)]
fn copy_across(_: &mut Channel) {
    const LEN: usize = 16 * MIB;
    // Twice, so that the second round's addresses are the first's, with other memory behind them.
    for seed in [1, 2] {
        let [source, target] = [0, 1].map(|gpu| (enter(gpu), allocate(LEN)).1);
        assert!(source.abs_diff(target) >= 1 << 37);
        assert_eq!((get!(cuDeviceCanAccessPeer(0, 1)), device_pointer(source)), (0, None));
        enter(0);
        let stream = stream();
        assert_eq!(Fill::load().launch(stream, source, LEN, seed), 0);
        ok!(cuMemcpyAsync(target, source, LEN, stream));
        ok!(cuStreamSynchronize(stream));
        let expected = pattern(LEN, seed);
        assert_eq!(download(target + LEN as u64 - 64, 64), expected[LEN - 64..]);

        let (srcMemoryType, srcHost, srcArray) =
            (CUmemorytype::CU_MEMORYTYPE_DEVICE, std::ptr::null(), null_mut());
        let (dstMemoryType, dstHost, dstArray) = (srcMemoryType, null_mut(), srcArray);
        #[rustfmt::skip]
        let rows = CUDA_MEMCPY2D {
            srcXInBytes: 1, srcY: 0, srcMemoryType, srcHost, srcDevice: target, srcArray, srcPitch: 100,
            dstXInBytes: 0, dstY: 0, dstMemoryType, dstHost, dstDevice: source, dstArray, dstPitch: 3,
            WidthInBytes: 2, Height: 2,
        };
        ok!(cuMemcpy2DAsync_v2(&rows, null_mut()));
        assert_eq!(download(source, 6), [1, 2, 2, 101, 102, 5].map(|index| expected[index]));
        [source, target].into_iter().for_each(|memory| ok!(cuMemFree_v2(memory)));
    }
}

fn assert_direct(second: Server) {
    let [_, sent, received] = traffic(&on_two(second, copy_across));
    assert!(sent + received < MIB, "{sent} and {received} bytes");
}

fn copies_go_straight_on_one_host() {
    assert_direct(serve(&[]));
}

fn copies_go_straight_between_hosts() {
    need_ucx();
    assert_direct(Server::start(gpulane().env("GPULANE_HOST_ID", "another"), "127.0.0.1", &[]));
}

fn a_blocking_copy_follows_the_work_of_both_devices() {
    on_two(serve(&[]), |_| {
        let [target, source] = [1, 0].map(|gpu| (enter(gpu), allocate(64)).1);
        let (fill, gate) = (Fill::load(), Gate::new());
        assert_eq!(fill.run(source, 64, 1), 0);
        gate.hold(null_mut());
        gate.open_after(4 * A_WHILE);
        assert_eq!(fill.launch(null_mut(), source, 64, 2), 0);
        enter(1);
        ok!(cuMemcpy(target, source, 64));
        assert_eq!(download(target, 64), pattern(64, 2));
    });
}

fn an_event_orders_two_servers() {
    on_two(serve(&[]), |_| {
        let [(first, source), (second, target)] = [0, 1].map(|gpu| (enter(gpu), (stream(), allocate(64))).1);
        enter(0);
        let (event, page, gate) = (event(), pinned(64), Gate::new());
        upload(source, &pattern(64, 5));
        gate.hold(first);
        gate.open_after(2 * A_WHILE);
        ok!(cuMemcpyAsync(page, source, 64, first));
        ok!(cuEventRecord(event, first));
        ok!(cuStreamWaitEvent(second, event, 0));
        ok!(cuMemcpyAsync(target, page, 64, second));
        ok!(cuStreamSynchronize(second));
        assert_eq!(download(target, 64), pattern(64, 5));
    });
}
