//! What a test is and what it needs.

use std::ffi::OsString;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Command, ExitCode, Termination};
use std::time::Duration;

use gpulane_machine::{Machine, presets};

use crate::runner::NAME_VARIABLE;
use crate::{Server, program};

/// Long enough for a debug build on a busy two-core machine.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(90);

/// A [`Machine`], or the name of a preset.
pub trait IntoMachine: Send + 'static {
    /// Panics on an unknown name.
    fn into_machine(self) -> Machine;
}

impl IntoMachine for Machine {
    fn into_machine(self) -> Machine {
        self
    }
}

impl IntoMachine for &'static str {
    fn into_machine(self) -> Machine {
        presets::by_name(self).unwrap_or_else(|| panic!("no simulated machine is called {self}"))
    }
}

pub(crate) enum Needs {
    Simulated(Box<dyn FnOnce() -> Machine + Send>),
    AnyGpu,
    RealGpu,
    NoDriver,
}

/// How a test's process is started.
pub(crate) struct Setting {
    pub name: String,
    pub needs: Needs,
    pub environment: Vec<(OsString, OsString)>,
    pub timeout: Duration,
    pub alone: bool,
}

/// One test. Its body fails by panicking or by returning `Err`.
#[must_use]
pub struct Test {
    pub(crate) setting: Setting,
    pub(crate) body: Box<dyn FnOnce() -> ExitCode>,
}

impl Test {
    fn new<R: Termination>(name: String, needs: Needs, body: impl FnOnce() -> R + 'static) -> Self {
        let setting =
            Setting { name, needs, environment: Vec::new(), timeout: DEFAULT_TIMEOUT, alone: false };
        Self { setting, body: Box::new(|| body().report()) }
    }

    /// Runs on that simulated machine, and is skipped on the real driver.
    pub fn simulated<R: Termination>(
        name: impl Into<String>,
        machine: impl IntoMachine,
        body: impl FnOnce() -> R + 'static,
    ) -> Self {
        Self::new(name.into(), Needs::Simulated(Box::new(|| machine.into_machine())), body)
    }

    /// Runs on both drivers. The simulated machine is `h100-1`.
    pub fn any_gpu<R: Termination>(name: impl Into<String>, body: impl FnOnce() -> R + 'static) -> Self {
        Self::new(name.into(), Needs::AnyGpu, body)
    }

    /// Runs on the real driver only.
    pub fn real_gpu<R: Termination>(name: impl Into<String>, body: impl FnOnce() -> R + 'static) -> Self {
        Self::new(name.into(), Needs::RealGpu, body)
    }

    /// Runs where neither libcuda nor NVML loads, even if they are installed.
    pub fn no_driver<R: Termination>(name: impl Into<String>, body: impl FnOnce() -> R + 'static) -> Self {
        Self::new(name.into(), Needs::NoDriver, body)
    }

    /// Its name.
    pub fn name(&self) -> &str {
        &self.setting.name
    }

    /// This test as `remote::NAME`: its body runs under `gpulane run`, with the GPUs behind a server.
    ///
    /// The original must be listed too. With a `reason`, it is reported as skipped.
    pub fn remote(mut self, reason: Option<&'static str>) -> Self {
        let original = self.setting.name.clone();
        self.setting.name.insert_str(0, "remote::");
        self.body = Box::new(move || {
            reason.inspect(|reason| crate::skip(reason));
            let server = Server::start(&mut Command::new(program("gpulane")), "127.0.0.1", &[]);
            let (_lifeline, theirs) = UnixStream::pair().expect("cannot make a socket pair");
            let mut command = Command::new(program("gpulane"));
            command.args(["run", "--devices", &format!("{}/@", server.at), "--"]);
            command
                .arg(std::env::current_exe().expect("cannot find this program"))
                .env(NAME_VARIABLE, original);
            let mut child = command.stdin(OwnedFd::from(theirs)).spawn().expect("cannot run gpulane");
            let is_success = child.wait().is_ok_and(|status| status.success());
            ExitCode::from(u8::from(!is_success))
        });
        self.env("GPULANE_KEY", "the key of the tests' own servers")
    }

    /// Sets a variable for the test and its peers.
    pub fn env(mut self, name: impl Into<OsString>, value: impl Into<OsString>) -> Self {
        self.setting.environment.push((name.into(), value.into()));
        self
    }

    /// Replaces the 90 seconds after which the test and all that it started are killed.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.setting.timeout = timeout;
        self
    }

    /// Runs no other test of this program meanwhile, nor on a real GPU one of another, as a test of free memory needs.
    pub fn alone(mut self) -> Self {
        self.setting.alone = true;
        self
    }
}
