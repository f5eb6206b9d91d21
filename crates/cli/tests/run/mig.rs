//! Choosing MIG slices that CUDA does not list, before driver 570 and from it.

use std::process::Command;

use gpulane_testkit::machine::{Machine, presets, uuid_text};
use gpulane_testkit::{Test, program, scratch};

use crate::fixtures::{assert_fails, client, gpulane_run, listed, preloaded};

/// In each machine, GPUs 0 and 1 are slices of one card, and 2 and 3 are whole.
pub fn tests() -> Vec<Test> {
    let mut machine = presets::mig_a100();
    let mut second = machine.gpus[2].clone();
    (second.uuid, second.bus_id.1) = (presets::uuid("second", 3), 0x42);
    machine.gpus.push(second);
    let old = Machine { single_mig_slice: true, ..machine.clone() };
    let mut shared = machine.clone();
    shared.gpus[..2].iter_mut().for_each(|slice| slice.shared_gpu_instance = Some(1));

    let mut tests = vec![
        Test::simulated("mig::from_570_two_gpu_instances_work_together", machine, || {
            both_give(&format!("{} 0 3", uuid(1)), &[1, 0, 3]);
            assert_eq!(listed(&mut lease("4", "all", &list())), [0, 1, 2, 3]);
        }),
        Test::simulated("mig::before_570_a_slice_is_alone", old.clone(), before_570_a_slice_is_alone),
        Test::simulated("mig::from_570_a_gpu_instance_shows_one_slice", shared.clone(), || {
            both_give("@", &[0, 2, 3]);
            both_give(&format!("{} 1", uuid(1)), &[1, 2]);
            both_refuse(&format!("0 {}", uuid(1)), &format!("{} cannot be used beside", uuid(1)));
            assert_fails(&mut lease("4", "all", &list()), 1, "cannot lease 4 of these GPUs together");
        }),
    ];
    for (name, machine) in [("before_570", old), ("in_one_gpu_instance", shared)] {
        tests.push(Test::simulated(
            format!("mig::{name}_each_slice_can_be_leased"),
            machine.clone(),
            each_is_leased,
        ));
        tests.push(Test::simulated(
            format!("mig::{name}_a_job_keeps_to_its_slices"),
            machine,
            a_job_keeps_to_its_slices,
        ));
    }
    tests
}

fn uuid(index: usize) -> String {
    let gpu = &Machine::from_environment().unwrap().gpus[index];
    format!("{}-{}", if gpu.mig_parent.is_some() { "MIG" } else { "GPU" }, uuid_text(&gpu.uuid))
}

fn list() -> Vec<String> {
    vec![client("dlsym"), "dlsym".into(), "list".into()]
}

fn both(map: &str) -> [Command; 2] {
    let client = client("dlsym");
    let mut site = preloaded(&client, &["dlsym", "list"]);
    site.env("GPULANE_DEVICES", map);
    [gpulane_run(&["--devices", map], &[&client, "dlsym", "list"]), site]
}

#[track_caller]
fn both_give(map: &str, expected: &[usize]) {
    both(map).iter_mut().for_each(|command| assert_eq!(listed(command), expected, "{command:?}"));
}

#[track_caller]
fn both_refuse(map: &str, message: &str) {
    both(map).iter_mut().for_each(|command| assert_fails(command, 1, message));
}

fn lease(count: &str, job: &str, words: &[String]) -> Command {
    let mut command = gpulane_run(&["--lease", count, "--no-wait", "--job", job], &[]);
    command.args(words).env("GPULANE_LEASE_DIR", scratch().join("leases"));
    command
}

fn before_570_a_slice_is_alone() {
    both_give("@", &[0]);
    both_give(&uuid(1), &[1]);
    both_give(&format!("{} {}", uuid(3), &uuid(2)[..12]), &[3, 2]);
    both_refuse(&format!("0 {}", uuid(1)), "before driver 570");
    both_refuse(&format!("{} 0", uuid(2)), &format!("{} cannot be used beside", uuid(2)));
    both_refuse("MIG-00000000", "names none");
    assert_eq!(listed(&mut lease("2", "pair", &list())), [2, 3]);
    assert_fails(&mut lease("3", "three", &list()), 1, "cannot lease 3 of these GPUs together");
}

/// Each job lists its GPU, and then starts the next with `variable` as the only trace of itself.
fn chain_of_leases(jobs: usize, variable: &[&str]) -> Command {
    let (gpulane, list, mut words) = (program("gpulane").display().to_string(), list(), Vec::new());
    for job in 0..jobs {
        let flags =
            [&gpulane, "run", "--lease", "1", "--no-wait", "--job", &job.to_string()].map(String::from);
        words.extend(
            ["env"].iter().chain(variable).map(|word| word.to_string()).chain(flags).chain(list.clone()),
        );
    }
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]).env("GPULANE_LEASE_DIR", scratch().join("leases"));
    command
}

fn each_is_leased() {
    let mut gpus = listed(&mut chain_of_leases(4, &["-u", "CUDA_VISIBLE_DEVICES"]));
    gpus.sort();
    assert_eq!(gpus, [0, 1, 2, 3]);
}

fn a_job_keeps_to_its_slices() {
    let granted = format!("CUDA_VISIBLE_DEVICES={},{}", uuid(1), uuid(0));
    let mut gpus = listed(&mut chain_of_leases(2, &[&granted]));
    gpus.sort();
    assert_eq!(gpus, [0, 1]);
    assert_fails(&mut chain_of_leases(3, &[&granted]), 75, "0 of the GPUs are free");
    for hiding in [uuid(0), "0".into(), format!("{},-1,{}", uuid(0), uuid(1))] {
        for mut command in both(&uuid(1)) {
            assert_fails(command.env("CUDA_VISIBLE_DEVICES", &hiding), 1, "names none");
        }
    }
}
