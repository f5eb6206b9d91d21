//! `gpulane run` itself: maps, keys and limits.

use gpulane_testkit::Test;

use crate::rig::*;
use crate::support::*;

pub fn tests() -> Vec<Test> {
    let mut tests = tests!(any_gpu:
        a_wrong_map_key_or_flag_stops_the_program_from_starting,
        a_quota_limits_memory_and_shows_as_what_is_free,
        a_server_for_one_client_takes_one_run_after_another,
    );
    tests.extend(tests!(simulated "pcie-4": the_map_decides_the_numbers_and_may_have_local_gpus));
    tests
}

fn a_wrong_map_key_or_flag_stops_the_program_from_starting() {
    let server = serve(&[]);
    let [first, missing] = [0, 99].map(|gpu| format!("{}/{gpu}", server.at));
    let cases = [
        (&missing, KEY, "--debug", "names none of the"),
        (&first, "another key, which is as long", "--debug", "key"),
        (&server.at, KEY, "--debug", "names a server but none of its GPUs"),
        (&first, KEY, "--managed", "--managed is only for this host's GPUs"),
    ];
    for (map, key, flag, message) in cases {
        let output = gpulane()
            .env("GPULANE_KEY", key)
            .args(["run", flag, "--devices", map, "--", "echo"])
            .output()
            .unwrap();
        let text = String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.code() == Some(1) && output.stdout.is_empty() && text.contains(message),
            "{text}"
        );
    }
}

fn a_quota_limits_memory_and_shows_as_what_is_free() {
    let server = serve(&["--quota", "16MiB"]);
    run_on(&format!("{}/0", server.at), |_| {
        enter(0);
        let (memory, stream) = (allocate(10 * MIB), stream());
        assert_eq!((free_memory(), code!(cuMemAlloc_v2(&mut 0, 8 * MIB))), (6 * MIB, 2));
        ok!(cuMemFree_v2(memory));
        // What a pool keeps makes room.
        ok!(cuMemFreeAsync(get!(cuMemAllocAsync(10 * MIB, stream)), stream));
        allocate(16 * MIB);
    });
}

fn a_server_for_one_client_takes_one_run_after_another() {
    let server = serve(&["--max-clients", "1"]);
    for _ in 0..2 {
        run_on(&format!("{}/0", server.at), |_| assert!(!enter(0).is_null()));
    }
}

fn the_map_decides_the_numbers_and_may_have_local_gpus() {
    fn uuids() -> Vec<[u8; 16]> {
        ok!(cuInit(0));
        (0..get!(cuDeviceGetCount())).map(|gpu| bytemuck::cast(get!(cuDeviceGetUuid_v2(gpu)).bytes)).collect()
    }
    let (server, all) = (serve(&["--devices", "2 3"]), uuids());
    let launch = gpulane_testkit::Launch::new().env("CUDA_VISIBLE_DEVICES", "1,0");
    let mut peer = start(launch, &format!("{0}/1 0 {0}/0", server.at), |test| {
        let nvml = nvml_wrapper::Nvml::init().unwrap();
        assert_eq!(nvml.device_count().unwrap(), 3);
        let digits = nvml.device_by_index(1).unwrap().uuid().unwrap().replace(['G', 'P', 'U', '-'], "");
        assert_eq!(u128::from_str_radix(&digits, 16).unwrap().to_be_bytes(), uuids()[1]);
        let [remote, local] = [0, 1].map(|gpu| (enter(gpu), allocate(64)).1);
        upload(local, &pattern(64, 1));
        ok!(cuMemcpy(remote, local, 64));
        assert_eq!(download(remote, 64), pattern(64, 1));
        test.send(&uuids());
    });
    assert_eq!(peer.recv::<Vec<[u8; 16]>>(), [all[3], all[1], all[2]]);
}
