//! Runs each test in a process of its own: this program again, told by a variable which test it is.

use std::collections::HashSet;
use std::error::Error;
use std::fmt::Display;
use std::fs::{self, File};
use std::io::Read;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{self, Command, ExitCode, ExitStatus};
use std::sync::mpsc;
use std::time::Duration;
use std::{env, io, thread};

use gpulane_machine::presets;
use gpulane_simulate::{Simulation, prepended};
use libtest_mimic::{Arguments, Completion, Trial};
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions};

use crate::test::{Needs, Setting, Test};
use crate::{channel, peer, turn};

const DRIVER_VARIABLE: &str = "GPULANE_TEST_DRIVER";
/// In a test's process, the name of the test.
pub(crate) const NAME_VARIABLE: &str = "GPULANE_TEST_NAME";
const SCRATCH_VARIABLE: &str = "GPULANE_TEST_SCRATCH";
/// The file there in which a test or its peer leaves the reason for skipping.
const SKIP_FILE: &str = ".skipped";
/// On the simulated driver, this many more tests run at once than there are cores. Tests spend about half their time
/// waiting for a peer or a timeout. The number is small, so that a busy test still meets its deadlines.
const EXTRA_THREADS: usize = 2;
/// A test has up to 17 CUDA contexts, which take turns on the GPU. One test for each core can use up an H100's memory.
const THREADS_ON_A_GPU: usize = 4;

/// Runs the tests that the command line selects, and exits. Call it from `main`, before anything
/// with a side effect: each test and each peer enters `main` again.
pub fn run(tests: impl IntoIterator<Item = Test>) -> ! {
    peer::run_if_peer();
    if let Ok(name) = env::var(NAME_VARIABLE) {
        let test = tests.into_iter().find(|test| test.setting.name == name);
        run_body(
            test.unwrap_or_else(|| panic!("{name} is no longer listed: names must be the same on each run")),
        );
    }

    let real = match env::var(DRIVER_VARIABLE).as_deref() {
        Ok("real") => true,
        Ok("sim") | Err(_) => false,
        Ok(other) => panic!("{DRIVER_VARIABLE} is {other:?}; it must be \"sim\" or \"real\""),
    };
    let mut arguments = Arguments::from_args();
    let cores = thread::available_parallelism().map_or(1, usize::from);
    arguments.test_threads.get_or_insert(if real { THREADS_ON_A_GPU } else { cores + EXTRA_THREADS });
    let mut names = HashSet::new();
    let trial = |Test { setting, .. }| {
        assert!(names.insert(setting.name.clone()), "two tests are called {}", setting.name);
        let unsuited = match (&setting.needs, real) {
            (Needs::Simulated(_), true) => Some("needs a simulated machine"),
            (Needs::RealGpu, false) => Some("needs a real GPU"),
            _ => None,
        };
        let capture = !arguments.nocapture;
        Trial::ignorable_test(setting.name.clone(), move || match unsuited {
            Some(reason) => Ok(Completion::ignored_with(reason)),
            None => Ok(turn::take(setting.alone, real, || supervise(setting, real, capture))??),
        })
        // cargo-nextest learns what is ignored from the list alone.
        .with_ignored_flag(arguments.list && unsuited.is_some())
    };
    libtest_mimic::run(&arguments, tests.into_iter().map(trial).collect()).exit()
}

/// A directory for the test and its peers, which is removed however the test ends.
pub fn scratch() -> PathBuf {
    env::var_os(SCRATCH_VARIABLE).expect("this is for the body of a test").into()
}

/// Ends the test, from its own process or a peer, and has it reported as ignored.
pub fn skip(reason: impl Display) -> ! {
    fs::write(scratch().join(SKIP_FILE), reason.to_string()).expect("cannot record the reason for skipping");
    // Should the reason be lost, the test must not look as if it had passed.
    process::exit(1)
}

fn run_body(test: Test) -> ! {
    // The test has its own process group, which Ctrl-C does not reach. The harness's end of this
    // socket closes when it dies.
    let mut harness = channel::take_stdin();
    thread::spawn(move || {
        let _ = harness.read_to_end(&mut Vec::new());
        rustix::process::kill_current_process_group(Signal::KILL)
    });
    process::exit(i32::from((test.body)() != ExitCode::SUCCESS))
}

fn supervise(setting: Setting, real: bool, capture: bool) -> Result<Completion, Box<dyn Error>> {
    let scratch = tempfile::Builder::new().prefix("gpulane-test-").tempdir()?;
    let (log, skipped) = (scratch.path().join(".output"), scratch.path().join(SKIP_FILE));
    let mut command = Command::new(env::current_exe()?);
    let _simulation = choose_driver(&mut command, setting.needs, real, scratch.path())?;
    command.env(NAME_VARIABLE, &setting.name).env(SCRATCH_VARIABLE, scratch.path()).envs(setting.environment);
    if capture {
        let log = File::options().create(true).append(true).open(&log)?;
        command.stdout(log.try_clone()?).stderr(log);
    }

    let status = run_group(command, setting.timeout)?;
    if let Ok(reason) = fs::read_to_string(skipped) {
        return Ok(Completion::ignored_with(reason));
    }
    let ending = match status {
        Some(status) if status.success() => return Ok(Completion::Completed),
        Some(status) => format!("the test ended with {status}"),
        None => format!("the test was killed after {:?}", setting.timeout),
    };
    Err(format!("{}{ending}", String::from_utf8_lossy(&fs::read(log).unwrap_or_default())).into())
}

fn choose_driver(
    command: &mut Command,
    needs: Needs,
    real: bool,
    scratch: &Path,
) -> io::Result<Option<Simulation>> {
    // The developer's own settings must not decide a test's result.
    for variable in ["GPULANE_DEVICES", "GPULANE_LANES", "GPULANE_HOST_ID", "GPULANE_KEY", "GPULANE_KEY_FILE"]
    {
        command.env_remove(variable);
    }
    // No test listens beyond loopback, and shared memory must not pass for a network.
    command.env("UCX_NET_DEVICES", "lo").env("UCX_TLS", "tcp");
    let machine = match needs {
        Needs::Simulated(machine) => machine(),
        Needs::AnyGpu if !real => presets::h100_1(),
        Needs::AnyGpu | Needs::RealGpu => return Ok(None),
        Needs::NoDriver => {
            // The loader gives up at the first file of the right name, even an empty one.
            for name in ["libcuda.so", "libcuda.so.1", "libnvidia-ml.so", "libnvidia-ml.so.1"] {
                File::create(scratch.join(name))?;
            }
            command.env("LD_LIBRARY_PATH", prepended(scratch, "LD_LIBRARY_PATH"));
            return Ok(None);
        }
    };
    let simulation = Simulation::new(&machine)?;
    command.envs(simulation.environment()).env_remove("CUDA_VISIBLE_DEVICES").env_remove("CUDA_DEVICE_ORDER");
    Ok(Some(simulation))
}

/// Runs `command` as a new process group, and kills what is left of that group. `None` is a timeout.
fn run_group(mut command: Command, timeout: Duration) -> io::Result<Option<ExitStatus>> {
    let (_lifeline, theirs) = UnixStream::pair()?;
    let mut child = command.stdin(OwnedFd::from(theirs)).process_group(0).spawn()?;
    let leader = Pid::from_child(&child);
    let (ended, has_ended) = mpsc::channel();
    thread::spawn(move || {
        // Not reaping the leader keeps its id, and so the group's, from passing to a stranger.
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
        let _ = rustix::io::retry_on_intr(|| rustix::process::waitid(WaitId::Pid(leader), options));
        ended.send(())
    });
    let in_time = has_ended.recv_timeout(timeout).is_ok();
    let _ = rustix::process::kill_process_group(leader, Signal::KILL);
    let status = child.wait()?;
    Ok(in_time.then_some(status))
}
