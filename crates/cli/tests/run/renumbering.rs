//! `--devices`, and the preload library's version of it.

use std::os::unix::process::ExitStatusExt;
use std::process::Command;

use gpulane_testkit::machine::{Machine, uuid_text};
use gpulane_testkit::{Test, program};

use crate::fixtures::{WAYS, assert_fails, client, gpulane_run, listed, preloaded, stdout};

pub fn tests() -> Vec<Test> {
    let on_dgx1 = |name: &str, body: fn()| Test::simulated(format!("renumbering::{name}"), "dgx1-v100", body);
    let mut tests = vec![
        on_dgx1("composes_with_cuda_visible_devices", composes_with_cuda_visible_devices),
        on_dgx1("is_not_applied_twice_in_children", is_not_applied_twice_in_children),
        on_dgx1("a_bad_map_stops_the_program_and_names_the_entry", a_bad_map_stops_the_program),
        on_dgx1("status_and_signals_pass_through", status_and_signals_pass_through),
        Test::simulated("renumbering::numbers_are_cudas_not_nvmls", "mixed-3", || both_give("0 2", &[0, 2])),
        Test::simulated("renumbering::names_mig_slices", "mig-a100", || {
            both_give("10000:41:00.0 1", &[2, 1])
        }),
        Test::no_driver("renumbering::a_missing_driver_is_named", || {
            assert_fails(&mut gpulane_run(&["--devices", "0"], &["true"]), 1, "no CUDA driver");
        }),
    ];
    for way in WAYS {
        tests.push(Test::simulated(format!("renumbering::is_right_through_{way}"), "dgx1-v100", move || {
            is_right(way)
        }));
        tests.push(Test::any_gpu(format!("renumbering::keeps_the_first_gpu_through_{way}"), move || {
            keeps_the_first(way)
        }));
    }
    tests
}

fn is_right(way: &str) {
    let client = client(way);
    let list = [client.as_str(), way, "list"];
    assert_eq!(listed(&mut gpulane_run(&["--devices", "0 3 2"], &list)), [0, 3, 2]);
    for variable in ["GPULANE_DEVICES", "FDUST_ALLOCATE"] {
        assert_eq!(listed(gpulane_run(&[], &list).env(variable, "7,1")), [7, 1]);
        assert_eq!(listed(preloaded(&client, &list[1..]).env(variable, "0 3 2")), [0, 3, 2]);
    }
    assert_eq!(listed(preloaded(&client, &list[1..]).env("FDUST_ALLOCATE", "@")), [0, 1, 2, 3, 4, 5, 6, 7]);

    let names = stdout(&mut gpulane_run(&["--show-numbers", "--devices", "5 3"], &list));
    let names: Vec<_> = names.lines().map(|line| line.split_once(' ').unwrap().1).collect();
    assert_eq!(names, ["Tesla V100-SXM2-16GB [gpulane 0=5]", "Tesla V100-SXM2-16GB [gpulane 1=3]"]);
}

fn keeps_the_first(way: &str) {
    let client = client(way);
    let plain = stdout(Command::new(&client).args([way, "list"]));
    let first = format!("{} [gpulane 0=0]\n", plain.lines().next().unwrap());
    let mut site = preloaded(&client, &[way, "list"]);
    assert_eq!(stdout(site.env("GPULANE_DEVICES", "0").env("GPULANE_SHOW_NUMBERS", "1")), first);
    assert_eq!(
        stdout(&mut gpulane_run(&["--show-numbers", "--devices", "0"], &[&client, way, "list"])),
        first
    );
}

#[track_caller]
fn both_give(map: &str, expected: &[usize]) {
    let client = client("dlsym");
    assert_eq!(listed(&mut gpulane_run(&["--devices", map], &[&client, "dlsym", "list"])), expected);
    assert_eq!(listed(preloaded(&client, &["dlsym", "list"]).env("GPULANE_DEVICES", map)), expected);
}

fn composes_with_cuda_visible_devices() {
    let uuid = uuid_text(&Machine::from_environment().unwrap().gpus[5].uuid);
    // SAFETY: the harness's thread does not read the environment.
    unsafe { std::env::set_var("CUDA_VISIBLE_DEVICES", format!("7,GPU-{},4,6", &uuid[..8])) };
    both_give(&format!("3 GPU-{uuid} 0000:85:00.0"), &[6, 5, 4]);
    assert_fails(&mut gpulane_run(&["--devices", "0000:06:00.0"], &["true"]), 1, "none of the 4 visible");

    let (gpulane, client) = (program("gpulane").display().to_string(), client("dlsym"));
    let inner = [&gpulane, "run", "--show-numbers", "--devices", "1", &client, "dlsym", "list"];
    assert!(stdout(&mut gpulane_run(&["--devices", "0 3"], &inner)).ends_with("[gpulane 0=3]\n"));
    assert_eq!(listed(&mut gpulane_run(&["--devices", "0 3"], &inner)), [6]);
}

fn is_not_applied_twice_in_children() {
    let client = client("proc2");
    let list = [client.as_str(), "proc2", "list"];
    let three_generations = [&list[..], &list, &["env", "GPULANE_DEVICES=1 0"], &list].concat();
    let mut site = preloaded(&client, &three_generations[1..]);
    assert_eq!(listed(site.env("GPULANE_DEVICES", "1 0")), [1, 0, 1, 0, 1, 0]);

    let mut run = preloaded(program("gpulane"), &[&["run"], &three_generations[..]].concat());
    assert_eq!(listed(run.env("GPULANE_DEVICES", "1 0")), [1, 0, 1, 0, 1, 0]);

    // The flag replaces the variable, also when the library is loaded into `gpulane` itself.
    let mut run = preloaded(program("gpulane"), &[&["run", "--devices", "2"], &list[..]].concat());
    assert_eq!(listed(run.env("GPULANE_DEVICES", "4 5 6")), [2]);
}

fn a_bad_map_stops_the_program() {
    let client = client("linked");
    for (map, message) in [
        ("0 8", "\"8\" names none of the 8 visible GPUs"),
        ("1 1", "\"1\" has already named"),
        ("zero", "\"zero\" is not a GPU's number"),
    ] {
        assert_fails(&mut gpulane_run(&["--devices", map], &["true"]), 1, message);
        assert_fails(preloaded(&client, &["linked", "list"]).env("GPULANE_DEVICES", map), 1, message);
    }
    let mut remote = preloaded(&client, &["linked", "list"]);
    assert_fails(
        remote.env("GPULANE_DEVICES", "0 localhost:7000/1"),
        1,
        "\"localhost:7000/1\" names a remote GPU",
    );
    let mut site = preloaded(&client, &["linked", "list"]);
    assert_fails(site.env("GPULANE_MEMORY_LIMIT", "lots"), 1, "GPULANE_MEMORY_LIMIT: \"lots\" is not a size");
}

fn status_and_signals_pass_through() {
    let status =
        |script| gpulane_run(&["--devices", "1", "--managed"], &["sh", "-c", script]).status().unwrap();
    assert_eq!(status("exit 42").code(), Some(42));
    assert_eq!(status("kill -USR1 $$").signal(), Some(libc::SIGUSR1));
    assert_fails(&mut gpulane_run(&[], &["/no/such/program"]), 127, "cannot run");
}
