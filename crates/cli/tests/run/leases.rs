//! `--lease` and `gpulane leases`.

use std::collections::HashSet;
use std::io::{BufRead, BufReader};
use std::process::{Child, ChildStdin, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs};

use gpulane_testkit::machine::{Machine, presets, uuid_text};
use gpulane_testkit::{Test, program, scratch, skip};
use serde_json::{Value, json};

use crate::fixtures::{assert_fails, compile, gpulane_run, stdout};

pub fn tests() -> Vec<Test> {
    let on = |machine: Machine, name: &str, body: fn()| {
        Test::simulated(format!("leases::{name}"), machine, move || {
            // SAFETY: the harness's thread does not read the environment.
            unsafe {
                env::set_var("GPULANE_LEASE_DIR", scratch().join("leases"));
                ["SLURM_JOB_ID", "LSB_JOBID", "PBS_JOBID"].into_iter().for_each(|job| env::remove_var(job));
            }
            body();
        })
    };
    let on_dgx1 = |name, body| on(presets::dgx1_v100(), name, body);
    let a_cpu_each = Machine { numa_nodes: vec![vec![0], vec![1]], ..presets::dgx1_v100() };
    vec![
        on_dgx1("sixteen_racing_jobs_never_share_a_gpu", sixteen_racing_jobs_never_share_a_gpu),
        on_dgx1("the_best_connected_free_gpus_are_taken", the_best_connected_free_gpus_are_taken),
        on_dgx1("a_job_waits_or_fails_as_asked", a_job_waits_or_fails_as_asked),
        on_dgx1("the_processes_of_a_job_share_one_lease", the_processes_of_a_job_share_one_lease),
        on_dgx1("a_lease_inside_a_lease_joins_it", a_lease_inside_a_lease_joins_it),
        on_dgx1("kill_9_ends_a_lease_at_once", kill_9_ends_a_lease_at_once),
        on_dgx1("a_lease_lasts_until_the_last_process_ends", a_lease_lasts_until_the_last_process_ends),
        on_dgx1("the_list_shows_who_holds_what", the_list_shows_who_holds_what),
        on_dgx1("leftovers_hold_nothing", leftovers_hold_nothing),
        on(a_cpu_each, "cpus_are_bound_near_the_gpus", cpus_are_bound_near_the_gpus),
    ]
}

const PRINT_AND_WAIT: &[&str] = &["sh", "-c", "echo $CUDA_VISIBLE_DEVICES; exec cat"];

/// A job that holds its GPUs until its input is closed.
struct Job {
    process: Child,
    input: Option<ChildStdin>,
}

impl Job {
    fn spawn(command: &mut Command) -> Self {
        let mut process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        Self { input: process.stdin.take(), process }
    }

    fn holding(flags: &[&str]) -> (Self, Vec<usize>) {
        let mut job = Self::spawn(&mut gpulane_run(flags, PRINT_AND_WAIT));
        let gpus = job.gpus();
        (job, gpus)
    }

    /// Waits until it has them.
    fn gpus(&mut self) -> Vec<usize> {
        indices(&BufReader::new(self.process.stdout.as_mut().unwrap()).lines().next().unwrap().unwrap())
    }

    fn end(mut self) {
        self.input = None;
        assert!(self.process.wait().unwrap().success());
    }
}

/// These machines list their GPUs by bus id.
fn indices(numbers: &str) -> Vec<usize> {
    numbers.trim().split(',').map(|number| number.parse().unwrap()).collect()
}

fn listed() -> Vec<Value> {
    serde_json::from_str(&stdout(Command::new(program("gpulane")).args(["leases", "--format", "json"])))
        .unwrap()
}

#[track_caller]
fn eventually(condition: impl Fn() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(30);
    while !condition() {
        assert!(Instant::now() < deadline, "{:?}", listed());
        std::thread::sleep(Duration::from_millis(20));
    }
}

fn sixteen_racing_jobs_never_share_a_gpu() {
    // Making a directory fails if it is there, so two holders of one GPU cannot both succeed.
    let script = "IFS=,; mkdir $CUDA_VISIBLE_DEVICES && sleep 0.3 && rmdir $CUDA_VISIBLE_DEVICES && echo \"$CUDA_VISIBLE_DEVICES\"";
    let count = |job: usize| 1 + job % 3;
    let start = |job| {
        Job::spawn(
            gpulane_run(&["--lease", &count(job).to_string()], &["sh", "-c", script]).current_dir(scratch()),
        )
    };
    let mut used = HashSet::new();
    for (number, mut job) in (0..16).map(start).collect::<Vec<_>>().into_iter().enumerate() {
        let gpus = job.gpus();
        assert_eq!(gpus.len(), count(number));
        used.extend(gpus);
        job.end();
    }
    assert!(used.len() > 3, "no two jobs ran at once");
    assert_eq!(listed(), [] as [Value; 0]);
}

fn the_best_connected_free_gpus_are_taken() {
    let (_first, gpus) = Job::holding(&["--lease", "1"]);
    assert_eq!(gpus, [0]);
    assert_eq!(Job::holding(&["--lease", "4"]).1, [4, 5, 6, 7], "the only free four with NVLink between all");
    eventually(|| listed().len() == 1);
    assert_eq!(Job::holding(&["--lease", "2", "--devices", "3 0 1 5"]).1, [1, 5], "two links, not one");
}

fn a_job_waits_or_fails_as_asked() {
    let (holder, _) = Job::holding(&["--lease", "7"]);
    assert_fails(&mut gpulane_run(&["--lease", "2", "--no-wait"], &["true"]), 75, "1 of the GPUs are free");
    assert_fails(&mut gpulane_run(&["--lease", "2", "--timeout", "0.2"], &["true"]), 75, "waiting");
    assert_fails(&mut gpulane_run(&["--lease", "9"], &["true"]), 1, "only 8");
    assert_fails(&mut gpulane_run(&["--lease", "0"], &["true"]), 2, "--lease");

    let mut waiter = Job::spawn(&mut gpulane_run(&["--lease", "8"], PRINT_AND_WAIT));
    eventually(|| listed().iter().any(|lease| lease["wanted"] == 8 && lease["gpus"] == json!([])));
    holder.end();
    assert_eq!(waiter.gpus().len(), 8);
}

fn the_processes_of_a_job_share_one_lease() {
    let mut taken = HashSet::new();
    let mut jobs = Vec::new();
    let batches: [&[_]; 4] = [
        &[("SLURM_JOB_ID", "7")],
        &[("PBS_JOBID", "7")],
        &[("LSB_JOBID", "7"), ("LSB_JOBINDEX", "1")],
        &[("LSB_JOBID", "7"), ("LSB_JOBINDEX", "2")],
    ];
    for batch in batches {
        let mut ranks =
            [(); 3].map(|()| Job::spawn(gpulane_run(&["--lease", "1"], PRINT_AND_WAIT).envs(batch.to_vec())));
        let gpus: HashSet<_> = ranks.iter_mut().map(Job::gpus).collect();
        assert!(gpus.len() == 1 && taken.insert(gpus.into_iter().next()));
        jobs.extend(ranks);
    }
    jobs.into_iter().for_each(Job::end);

    let (first, gpus) = Job::holding(&["--lease", "8", "--job", "mine"]);
    let (second, same) = Job::holding(&["--lease", "8", "--job", "mine"]);
    assert_eq!(gpus, same);
    assert_fails(
        &mut gpulane_run(&["--lease", "2", "--job", "mine"], &["true"]),
        1,
        "already has a lease of 8",
    );
    first.end();
    assert_fails(&mut gpulane_run(&["--lease", "1", "--no-wait"], &["true"]), 75, "0 of the GPUs");
    second.end();
    stdout(&mut gpulane_run(&["--lease", "8", "--no-wait"], &["true"]));
}

fn a_lease_inside_a_lease_joins_it() {
    let gpulane = program("gpulane").display().to_string();
    let inner = [&gpulane, "run", "--lease", "2", "--no-wait", "printenv", "CUDA_VISIBLE_DEVICES"];
    assert_eq!(indices(&stdout(&mut gpulane_run(&["--lease", "2"], &inner))).len(), 2);
}

fn kill_9_ends_a_lease_at_once() {
    for _ in 0..5 {
        let (mut job, _) = Job::holding(&["--lease", "8", "--no-wait"]);
        job.process.kill().unwrap();
        job.process.wait().unwrap();
    }
    eventually(|| fs::read_dir(scratch().join("leases")).unwrap().count() == 0);
}

fn a_lease_lasts_until_the_last_process_ends() {
    let source = "#include <unistd.h>
                  int main(int count, char **words) {
                      for (int descriptor = 3; descriptor < 1024; descriptor++) close(descriptor);
                      return execvp(words[1], words + 1);
                  }";
    let closing = compile("closing", source, &[]).display().to_string();
    // One orphan keeps only the descriptors, the other only the environment.
    for wrapper in ["env -u GPULANE_LEASE", &closing] {
        let script =
            format!("exec 9<&0; {wrapper} sh -c '{}' <&9 & wait", "echo $CUDA_VISIBLE_DEVICES; read line");
        let mut job = Job::spawn(&mut gpulane_run(&["--lease", "8"], &["sh", "-c", &script]));
        job.gpus();
        job.process.kill().unwrap();
        job.process.wait().unwrap();
        assert_fails(&mut gpulane_run(&["--lease", "1", "--no-wait"], &["true"]), 75, "0 of the GPUs");
        job.input = None;
        eventually(|| listed().is_empty());
    }
}

fn the_list_shows_who_holds_what() {
    let table = || stdout(Command::new(program("gpulane")).arg("leases"));
    assert_eq!(table(), "No GPU is leased.\n");
    let flags = ["--lease", "2", "--devices", "6 2", "--job", "night\x1b[2J"];
    let jobs = [Job::holding(&flags).0, Job::holding(&flags).0];

    let [lease] = &listed()[..] else { panic!("{:?}", listed()) };
    let uuid = format!("GPU-{}", uuid_text(&presets::dgx1_v100().gpus[6].uuid));
    assert_eq!(lease["gpus"][0], json!({"index": 6, "uuid": uuid}));
    assert!(jobs.iter().all(|job| lease["pids"].as_array().unwrap().contains(&job.process.id().into())));
    let table = table();
    let row = table.lines().nth(1).unwrap();
    assert!(row.starts_with("6,2 ") && row.contains("night [2J") && row.ends_with("exec cat"), "{table}");
}

fn leftovers_hold_nothing() {
    let directory = scratch().join("leases");
    let (job, _) = Job::holding(&["--lease", "8"]);
    // What a power cut leaves: the files, without their locks.
    for path in fs::read_dir(&directory).unwrap().map(|entry| entry.unwrap().path()).collect::<Vec<_>>() {
        fs::copy(&path, directory.join("old").with_extension(path.extension().unwrap())).unwrap();
    }
    fs::write(directory.join("notes.json"), "not a lease").unwrap();
    job.end();
    stdout(&mut gpulane_run(&["--lease", "8", "--no-wait"], &["true"]));
    assert!(!directory.join("old.json").exists() && directory.join("notes.json").exists());
}

fn cpus_are_bound_near_the_gpus() {
    let allowed = rustix::thread::sched_getaffinity(None).unwrap();
    if !(allowed.is_set(0) && allowed.is_set(1)) {
        skip("needs CPUs 0 and 1");
    }
    let status = ["grep", "Cpus_allowed_list", "/proc/self/status"];
    for (devices, cpus) in [("1", "\t0\n"), ("6", "\t1\n"), ("1 6", "\t0-1\n")] {
        let count = devices.split(' ').count().to_string();
        let output =
            stdout(&mut gpulane_run(&["--lease", &count, "--devices", devices, "--bind-cpus"], &status));
        assert!(output.ends_with(cpus), "{devices}: {output}");
    }
}
