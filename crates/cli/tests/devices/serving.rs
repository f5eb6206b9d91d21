//! Keys, quotas, isolation, and the loss of a client or a server.

use std::time::Duration;

use gpulane::devices::{Buffer, DeviceMap, Launch};
use gpulane::{Context, Error, Key, Result};
use gpulane_testkit::sim_control::call_count;
use gpulane_testkit::{Network, Peer, Test, is_simulated, program, scratch};
use rustix::process::{Pid, Resource, Rlimit, Signal, getrlimit, kill_process, prlimit};

use crate::support::*;

pub fn tests() -> Vec<Test> {
    let mut tests = vec![
        Test::any_gpu(
            "a_server_needs_a_key_and_so_do_its_clients",
            a_server_needs_a_key_and_so_do_its_clients,
        ),
        Test::any_gpu(
            "refused_callers_are_logged_without_a_flood",
            refused_callers_are_logged_without_a_flood,
        ),
        Test::any_gpu("a_session_makes_no_named_shared_memory", a_session_makes_no_named_shared_memory),
        Test::any_gpu("each_client_has_a_quota_of_its_own", each_client_has_a_quota_of_its_own),
        Test::any_gpu(
            "a_full_server_says_so_until_a_client_leaves",
            a_full_server_says_so_until_a_client_leaves,
        ),
        Test::simulated("a_gpu_fault_spares_other_clients", "h100-1", a_gpu_fault_spares_other_clients),
        Test::simulated(
            "the_listener_creates_no_cuda_context",
            "h100-1",
            the_listener_creates_no_cuda_context,
        ),
        Test::any_gpu("a_pulled_cable_ends_both_sides", a_pulled_cable_ends_both_sides)
            .env("GPULANE_KEEP_ALIVE", "3s"),
        Test::any_gpu("a_fork_gets_an_error_and_spoils_nothing", a_fork_gets_an_error_and_spoils_nothing),
    ];
    for (place, label) in &PLACES[1..] {
        let name = |name: &str| format!("{name}::{label}");
        tests.extend([
            Test::any_gpu(name("a_server_short_of_descriptors_says_so_and_lives"), || {
                a_server_short_of_descriptors_says_so_and_lives(*place)
            }),
            Test::any_gpu(name("a_vanished_clients_memory_is_freed"), || {
                a_vanished_clients_memory_is_freed(*place)
            })
            .alone(),
            Test::any_gpu(name("a_lone_call_goes_out_by_itself"), || a_lone_call_goes_out_by_itself(*place))
                .alone(),
            Test::any_gpu(name("a_lost_server_fails_only_its_devices"), || {
                a_lost_server_fails_only_its_devices(*place)
            }),
            Test::any_gpu(name("a_stopped_server_is_given_up_in_time"), || {
                a_stopped_server_is_given_up_in_time(*place)
            }),
        ]);
    }
    tests
}

fn a_server_needs_a_key_and_so_do_its_clients() -> Result<()> {
    let refusal = |command: &mut std::process::Command| {
        let output = command.env_remove("GPULANE_KEY").output().unwrap();
        assert!(
            !output.status.success() && String::from_utf8_lossy(&output.stderr).contains("key"),
            "{output:?}"
        );
    };
    refusal(gpulane().args(["serve", "--listen", "127.0.0.1:0"]));

    let file = scratch().join("key");
    let mut options = std::fs::OpenOptions::new();
    let created =
        std::os::unix::fs::OpenOptionsExt::mode(options.write(true).create_new(true), 0o600).open(&file);
    std::io::Write::write_all(&mut created.unwrap(), b"another key, kept in a file\n").unwrap();
    let server = serve(Place::Near, &["--key-file", file.to_str().unwrap()]);
    let map = DeviceMap::new([format!("{}/0", server.at)])?;
    refusal(gpulane().args(["devices", "--devices", &map.to_string()]));
    fails(map.open(), &[&server.at, "key"]);
    assert!(sessions(&server).is_empty());
    map.with_key(&server.at, Key::from_file(&file)?).open()?[0].synchronize()
}

fn refused_callers_are_logged_without_a_flood() -> Result<()> {
    let file = scratch().join("log");
    let server = serve_by(gpulane().stderr(std::fs::File::create(&file).unwrap()), Place::Near, &[]);
    let log = || std::fs::read_to_string(&file).unwrap();
    let wrong = Context::builder().key(Key::generate()?).host()?.worker()?;
    fails(wrong.connect_to(&server.at), &["different key"]);
    eventually("the wrong key is logged", || log().ends_with(": refused: it has the wrong key\n"));
    assert!(log().starts_with("gpulane serve: 127.0.0.1:"), "{}", log());

    let keyless = std::net::TcpStream::connect(&server.at).unwrap().local_addr().unwrap();
    eventually("the caller is named", || log().contains(&format!("{keyless}: refused: it gave no proof")));

    (0..200).for_each(|_| fails(wrong.connect_to(&server.at), &["different key"]));
    eventually("the log says that it leaves some out", || log().contains("only counted"));
    assert!(log().lines().count() < 50, "{}", log());
    Ok(())
}

/// The server kills a session whenever its client goes, so a segment that has a name for a moment could stay for good.
fn a_session_makes_no_named_shared_memory() -> Result<()> {
    let server = serve_by(gpulane().env_remove("UCX_TLS"), Place::Far, &[]);
    let device = open(format!("{}/0", server.at)).remove(0);
    device.synchronize()?;
    let [session] = sessions(&server)[..] else { panic!("there is not one session") };
    let maps = std::fs::read_to_string(format!("/proc/{session}/maps")).unwrap();
    assert!(maps.contains("libucp") && !maps.contains("ucx_shm_posix") && !maps.contains("/SYSV"), "{maps}");
    Ok(())
}

fn a_server_short_of_descriptors_says_so_and_lives(place: Place) -> Result<()> {
    let server = serve(place, &[]);
    let pid = Pid::from_child(&server.child);
    let limit =
        Some(std::fs::read_dir(format!("/proc/{}/fd", server.child.id())).unwrap().count() as u64 + 64);
    prlimit(Some(pid), Resource::Nofile, Rlimit { current: limit, ..getrlimit(Resource::Nofile) }).unwrap();
    let (worker, mut held) = (Context::host()?.worker()?, Vec::new());
    let refusal = (0..64).try_for_each(|_| worker.connect_to(&server.at).map(|peer| held.push(peer)));
    fails(refusal, &["file descriptors", "ulimit -n"]);
    held.drain(..).for_each(|peer| peer.abort());
    eventually("a client gets in again", || worker.connect_to(&server.at).is_ok());
    Ok(())
}

fn each_client_has_a_quota_of_its_own() -> Result<()> {
    let server = serve(Place::Near, &["--quota", "8MiB"]);
    let (ours, theirs) = (open(format!("{}/0 0", server.at)), open(format!("{}/0", server.at)));
    let (device, rig) = (&ours[0], Rig::new(&ours[0])?);
    let (held, _others) = (device.alloc::<u8>(6 * MIB)?, theirs[0].alloc::<u8>(6 * MIB)?);
    device.synchronize().and(theirs[0].synchronize())?;
    for refused in [device.alloc::<u8>(3 * MIB), device.alloc_managed(3 * MIB), rig.stream.alloc(3 * MIB)] {
        rig.stream.set(&refused?, 1)?;
    }
    fails(device.synchronize(), &["alloc of 3145728 bytes", "quota", "8388608"]);
    rig.stream.alloc::<u8>(3 * MIB)?;
    fails(device.synchronize(), &["quota"]);

    // A dropped buffer makes room even though a slow copy still needs it.
    let (slow, source) = (Rig::new(&ours[1])?, ours[1].alloc(4096)?);
    slow.fill(&source, 1, 200)?;
    slow.stream.copy(&source, &rig.stream, &held.slice(..4096)?)?;
    drop(held);
    device.alloc::<u8>(8 * MIB)?;
    device.synchronize()
}

fn a_full_server_says_so_until_a_client_leaves() {
    let server = serve(Place::Near, &["--max-clients", "1"]);
    let map = DeviceMap::new([format!("{}/0", server.at)]).unwrap();
    let first = map.open().unwrap();
    fails(map.open(), &[&server.at, "--max-clients"]);
    drop(first);
    eventually("another client gets in", || map.open().is_ok());
}

/// Only a process itself can count its driver calls, so this one listens as `gpulane serve` does.
fn the_listener_creates_no_cuda_context() -> Result<()> {
    let contexts = || call_count("cuDevicePrimaryCtxRetain") + call_count("cuCtxCreate");
    let session = || {
        let mut command = gpulane();
        command.args(["serve", "--session"]);
        command
    };
    let (ordinals, listener) =
        (DeviceMap::from_env()?.ordinals()?, Context::host()?.worker()?.listen("127.0.0.1:0")?);
    let map = format!("{}/0", listener.local_addr());
    let server =
        gpulane::devices::server::Server { ordinals, quota: None, max_clients: 1, session, log: drop };
    std::thread::spawn(move || server.run(&listener));

    // A client that has only remote devices and host memory needs no context either.
    let device = open(map).remove(0);
    let (rig, words) = (Rig::new(&device)?, device.alloc::<u32>(2)?);
    rig.add(&words, 5)?;
    assert_eq!((rig.read(&words)?, contexts()), (vec![5; 2], 0));
    Context::open(0)?.alloc::<u8>(1)?;
    assert_ne!(contexts(), 0, "the count would not have shown one");
    Ok(())
}

fn a_gpu_fault_spares_other_clients() -> Result<()> {
    let server = serve(Place::Near, &[]);
    let [careless, careful] = [(); 2].map(|()| open(format!("{}/0", server.at)).remove(0));
    let (rig, words) = (Rig::new(&careful)?, careful.alloc::<u32>(2)?);
    rig.add(&words, 1)?;
    let (stream, add) = (careless.new_stream()?, careless.load_ptx(PTX)?.kernel("test_add")?);
    // SAFETY: the null pointer faults in the server's session.
    unsafe { stream.launch(&Launch::new(&add, [1; 3], [1; 3]).value(&0u64).value(&1u64).value(&1u32)) }?;
    fails(stream.synchronize(), &["launch of test_add", "ILLEGAL_ADDRESS"]);
    fails(stream.download(&careless.alloc::<u8>(MIB)?, &mut vec![0; MIB]), &["ILLEGAL_ADDRESS"]);
    rig.add(&words, 1)?;
    assert_eq!(rig.read(&words)?, [2; 2]);
    Ok(())
}

fn a_vanished_clients_memory_is_freed(place: Place) -> Result<()> {
    let (server, watcher) = (serve(place, &[]), open("0").remove(0));
    let free = || watcher.usage().unwrap().free_memory;
    let before = free();
    let mut client = Peer::spawn(|parent| {
        let device = open(format!("{}/0", parent.recv::<String>())).remove(0);
        let (rig, buffer) = (Rig::new(&device).unwrap(), device.alloc::<u8>(256 * MIB).unwrap());
        device.synchronize().unwrap();
        // A minute of kernels, and a free that keeps the session's thread in the driver until they end.
        (0..60).for_each(|_| rig.fill(&buffer.slice(..1).unwrap(), 1, 1000).unwrap());
        drop(buffer);
        std::thread::sleep(Duration::from_millis(200));
        parent.barrier();
        parent.barrier();
    });
    client.send(&server.at);
    client.barrier();
    assert!(free() <= before - 256 * MIB);
    client.kill();
    eventually("the session ends", || sessions(&server).is_empty());
    eventually("the memory is free", || free() >= before - 16 * MIB);
    Ok(())
}

fn a_lone_call_goes_out_by_itself(place: Place) -> Result<()> {
    let (devices, _servers) = open_places(&[Place::Local, place]);
    devices[1].usage()?;
    let free = || devices[0].usage().unwrap().free_memory;
    let before = free();
    let buffer = devices[1].alloc::<u8>(128 * MIB)?;
    eventually("the server allocates", || free() <= before - 128 * MIB);
    drop(buffer);
    eventually("the server frees", || free() > before - 128 * MIB);
    Ok(())
}

fn a_stopped_server_is_given_up_in_time(place: Place) -> Result<()> {
    type Wait = fn(&Rig, &Buffer<u8>) -> Result<()>;
    let waits: [Wait; 4] = [
        |rig, _| rig.stream.synchronize(),
        |rig, buffer| rig.stream.upload(&vec![1; buffer.len()], buffer),
        |rig, buffer| rig.read(buffer).map(drop),
        |rig, buffer| loop {
            rig.stream.set(buffer, 1)?;
        },
    ];
    let servers = waits.map(|_| serve(place, &[]));
    let entries = servers.iter().map(|server| format!("{}/0", server.at)).chain(["0".into()]);
    // A real GPU takes seconds to make a context.
    let timeout = Duration::from_secs(if is_simulated() { 5 } else { 20 });
    let devices = DeviceMap::new(entries)?.with_timeout(timeout).open()?;
    let stop_and_wait = |index: usize| -> Result<()> {
        let (rig, buffer) = (Rig::new(&devices[index])?, devices[index].alloc::<u8>(MIB)?);
        rig.fill(&buffer, 1, 100)?;
        assert!(rig.read(&buffer)? == pattern(MIB, 1));
        let [session] = sessions(&servers[index])[..] else { panic!("there is not one session") };
        kill_process(Pid::from_raw(session).unwrap(), Signal::STOP).unwrap();
        eventually("the session stops", || status(session).is_some_and(|(state, _)| state == 'T'));
        let error = waits[index](&rig, &buffer).unwrap_err();
        assert!(matches!(error, Error::PeerLost { .. }), "{index}: {error}");
        fails(devices[index].synchronize(), &[&servers[index].at, &format!("timeout of {timeout:?}")]);
        eventually("the session ends", || status(session).is_none_or(|(state, _)| state == 'Z'));
        Ok(())
    };
    std::thread::scope(|scope| {
        (0..waits.len()).for_each(|index| drop(scope.spawn(move || stop_and_wait(index).unwrap())));
    });
    let spared = &devices[waits.len()];
    assert_eq!(Rig::new(spared)?.read(&spared.alloc::<u8>(3)?)?, [0; 3]);
    Ok(())
}

fn a_lost_server_fails_only_its_devices(place: Place) -> Result<()> {
    let (devices, mut servers) = open_places(&[place, place, place, Place::Local]);
    let rigs = devices.iter().map(Rig::new).collect::<Result<Vec<_>>>()?;
    let buffers = devices.iter().map(|device| device.alloc::<u8>(MIB)).collect::<Result<Vec<_>>>()?;
    // One loses its listening process, and one only its session.
    for (lost, spared) in [(0, 2), (1, 3)] {
        let [session] = sessions(&servers[lost])[..] else { panic!("there is not one session") };
        let copy = || rigs[lost].stream.copy(&buffers[lost], &rigs[spared].stream, &buffers[spared]);
        copy().and(devices[spared].synchronize())?;
        (0..20).try_for_each(|_| rigs[lost].fill(&buffers[lost], 1, 1000))?;
        copy()?;
        match lost {
            0 => servers[0].child.kill().unwrap(),
            _ => kill_process(Pid::from_raw(session).unwrap(), Signal::KILL).unwrap(),
        }
        fails(devices[spared].synchronize(), &[&format!("copy from device {lost} to device {spared}")]);
        let error = devices[lost].synchronize().unwrap_err();
        assert!(
            matches!(error, Error::PeerLost { .. }) && error.to_string().contains(&servers[lost].at),
            "{error}"
        );
        fails(copy(), &[&servers[lost].at]);
        eventually("the session ends", || status(session).is_none_or(|(state, _)| state == 'Z'));
    }
    rigs[2].fill(&buffers[2], 6, 0)?;
    rigs[2].stream.copy(&buffers[2], &rigs[3].stream, &buffers[3])?;
    assert!(rigs[3].read(&buffers[3])? == pattern(MIB, 6) && devices[3].index() == 3);
    open(format!("{}/0", servers[1].at))[0].synchronize()
}

fn a_pulled_cable_ends_both_sides() {
    let network = Network::new(2);
    let server = Server::start(&mut network.command(1, program("gpulane")), network.ip(1), &[]);
    let mut client = network.launch(0).spawn(|parent| {
        let devices = open(format!("0 {}/0", parent.recv::<String>()));
        let (stream, buffer) = (devices[1].new_stream().unwrap(), devices[1].alloc::<u8>(MIB).unwrap());
        stream.synchronize().unwrap();
        parent.barrier();
        parent.barrier();
        fails(stream.upload(&pattern(MIB, 1), &buffer).and(stream.synchronize()), &["lost server"]);
        devices[0].synchronize().unwrap();
    });
    client.send(&server.at);
    client.barrier();
    network.cut(1);
    client.barrier();
    client.join();
    eventually("the session ends", || sessions(&server).is_empty());
}

fn a_fork_gets_an_error_and_spoils_nothing() -> Result<()> {
    let (devices, _servers) = open_places(&[Place::Local, Place::Near]);
    let (rig, words) = (Rig::new(&devices[1])?, devices[1].alloc::<u32>(2)?);
    rig.add(&words, 1)?;
    // SAFETY: the child calls only gpulane, which refuses, and then `_exit`.
    unsafe {
        let (child, mut status) = (libc::fork(), -1);
        if child == 0 {
            let refused = devices.iter().all(|device| matches!(device.synchronize(), Err(Error::Forked)));
            drop((rig, words, devices));
            libc::_exit(i32::from(!refused));
        }
        assert_eq!((libc::waitpid(child, &mut status, 0), status), (child, 0));
    }
    assert_eq!(rig.read(&words)?, [1; 2]);
    Ok(())
}
