//! Plans that cannot be built or started as they were written.

use gpulane::{After, Context, Endpoint, Error, PlanBuilder, Refusal, Rights};
use gpulane_testkit::Test;

use crate::kernels::Gpu;
use crate::plan;
use crate::support::{Side, Way};

pub fn tests() -> Vec<Test> {
    let mut tests = tests!(any_gpu: buffers_and_keys_are_checked, one_thread_can_drive_both_ends, two_starts_at_once_are_noticed);
    tests.extend(tests!(simulated "dgx1-v100": memory_and_streams_must_be_of_the_plan_s_gpu));
    tests.push(Way::IPC.test(
        "mistakes::a_message_that_does_not_fit_fails_both_ends",
        a_message_that_does_not_fit_fails_both_ends,
    ));
    let apart = Way::all().into_iter().find(|way| way.name == "shm_no_p2p").unwrap();
    tests.push(
        apart
            .test("mistakes::strict_mode_refuses_the_host", strict_mode_refuses_the_host)
            .env("GPULANE_STRICT", "1"),
    );
    tests
}

fn looped(context: &Context) -> Endpoint {
    let worker = context.worker().unwrap();
    worker.connect(&worker.address().unwrap()).unwrap()
}

#[track_caller]
fn refused(plan: PlanBuilder, cause: &str) {
    let error = plan.build().unwrap_err().to_string();
    assert!(error.contains(cause), "{error}");
}

fn buffers_and_keys_are_checked() {
    let context = Context::open(0).unwrap();
    let (peer, other, host) = (&looped(&context), &looped(&context), &looped(&Context::host().unwrap()));
    let gpu = Gpu::new(peer.worker());
    let (region, on_host) =
        (gpu.region(100, Rights::READ), peer.worker().register(vec![0u8; 8], Rights::NONE).unwrap());
    let (all, key, gone) = (region.as_slice(), region.key(), gpu.region(8, Rights::NONE).as_slice());
    refused(plan(host), "has no GPU");
    refused(plan(peer).send(peer, 1, context.alloc::<u8>(8).unwrap()), "slice of a region");
    refused(plan(peer).recv(peer, 1, on_host.as_slice()), "its worker's GPU");
    refused(plan(peer).send(peer, 1, gone), "deregistered");
    refused(plan(peer).send(other, 1, all.clone()), "of its worker");
    refused((0..1025).fold(plan(peer), |plan, tag| plan.recv(peer, tag, ())), "limit of 1024");
    let refusal = |plan: PlanBuilder| plan.build().unwrap_err();
    assert_error!(refusal(plan(peer).put(peer, all.clone(), &key, 0)), Error::Refused(Refusal::NoRight));
    assert_error!(refusal(plan(peer).get(peer, all.clone(), &key, 1)), Error::Refused(Refusal::OutOfBounds));
    assert_error!(refusal(plan(other).window(other, &key)), Error::Refused(Refusal::UnknownKey));
    let held = crate::support::raw::Gate::new();
    held.hold(gpu.stream.cu_stream());
    refused(plan(peer).send(peer, 1, After::new(&gpu.stream, all)), "leave out `After`");
    held.open();
}

fn memory_and_streams_must_be_of_the_plan_s_gpu() {
    let [ours, other] = [0, 1].map(|gpu| Context::open(gpu).unwrap());
    let peer = &looped(&ours);
    let elsewhere = peer.worker().register(other.alloc::<u8>(8).unwrap(), Rights::NONE).unwrap();
    refused(plan(peer).send(peer, 1, elsewhere.as_slice()), "which is GPU 0");
    let (plan, stream) = (plan(peer).build().unwrap(), other.cuda().unwrap().default_stream());
    assert!(plan.start_on(&stream).unwrap_err().to_string().contains("which is GPU 0"));
    assert!(plan.device_handle(&stream).is_err());
    plan.start().and_then(|()| plan.wait()).unwrap();
}

fn one_thread_can_drive_both_ends() {
    let peer = &looped(&Context::open(0).unwrap());
    let gpu = Gpu::new(peer.worker());
    let region = gpu.region(8, Rights::NONE);
    let receiver = plan(peer).recv(peer, 1, region.slice(4..).unwrap()).build().unwrap();
    let sender = plan(peer).send(peer, 1, region.slice(..4).unwrap()).build().unwrap();
    sender.ready().unwrap();
    for round in 1..4 {
        gpu.write(&region.as_slice(), &[round; 4]);
        receiver
            .start()
            .and_then(|()| sender.start())
            .and_then(|()| receiver.wait())
            .and_then(|()| sender.wait())
            .unwrap();
        assert_eq!(gpu.read(&region.as_slice()), [round; 8]);
    }
}

fn two_starts_at_once_are_noticed() {
    let peer = &looped(&Context::open(0).unwrap());
    let gpus = [(); 2].map(|()| Gpu::new(peer.worker()));
    // A start is one launch for the first, and several for the second.
    for len in [0, 1 << 20] {
        let region = gpus[0].region(len, Rights::NONE);
        let receiver = plan(peer).recv(peer, 1, region.as_slice()).build().unwrap();
        let _sender = plan(peer).send(peer, 1, region.as_slice()).build().unwrap();
        let graphs = gpus.each_ref().map(|gpu| gpu.capture(|| receiver.start_on(&gpu.stream).unwrap()));
        graphs.iter().for_each(|graph| graph.launch().unwrap());
        gpus.iter().for_each(|gpu| gpu.stream.synchronize().unwrap());
        assert!(receiver.status().unwrap_err().to_string().contains("still running"));
    }
}

fn a_message_that_does_not_fit_fails_both_ends(side: &Side) {
    let (gpu, peer) = (Gpu::new(&side.worker), &side.peer);
    let region = gpu.region(if side.first { 101 } else { 100 }, Rights::NONE);
    let plan = if side.first {
        plan(peer).send(peer, 1, region.as_slice())
    } else {
        plan(peer).recv(peer, 1, region.as_slice())
    };
    let plan = plan.build().unwrap();
    assert_error!(plan.ready().unwrap_err(), Error::TooShort { needed: 101, capacity: 100, .. });
    assert_error!(plan.status().unwrap_err(), Error::TooShort { .. });
}

fn strict_mode_refuses_the_host(side: &Side) {
    let (gpu, peer) = (Gpu::new(&side.worker), &side.peer);
    let region = gpu.region(100, Rights::READ);
    let key = side.swap_keys(region.key());
    assert_error!(
        plan(peer).window(peer, &key).build().unwrap().ready().unwrap_err(),
        Error::SlowPath { .. }
    );
    let message = if side.first {
        plan(peer).send(peer, 1, region.as_slice())
    } else {
        plan(peer).recv(peer, 1, region.as_slice())
    };
    assert_error!(message.build().unwrap().ready().unwrap_err(), Error::SlowPath { .. });
}
