//! Verified transfers with a time limit, since the machine under examination may be one that hangs.

use std::process::Command;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use gpulane_perf::{Case, Client, Effort, Measurement};
use rustix::process::{Pid, Signal, kill_process};

const LIMIT: Duration = Duration::from_secs(120);

/// Runs cases with one peer, which it starts on first use and again after a failure.
pub struct Trials {
    in_process: bool,
    client: Option<Client>,
    hung: bool,
}

impl Trials {
    pub fn new(in_process: bool) -> Self {
        Self { in_process, client: None, hung: false }
    }

    /// Whether a case never ended. Its thread may hold the driver's locks, so no other should be tried.
    pub fn has_hung(&self) -> bool {
        self.hung
    }

    /// Times `case` for about `time`, and checks every byte that arrived.
    pub fn run(&mut self, case: &Case, time: Duration) -> Result<Measurement> {
        let name = format!("{} of {} bytes on {} memory", case.test, case.bytes(), case.memory);
        self.measure(case.clone(), time).context(name)
    }

    fn measure(&mut self, case: Case, time: Duration) -> Result<Measurement> {
        case.check()?;
        let (effort, in_process) = (Effort { iterations: None, time, matmul: None }, self.in_process);
        let mut client =
            self.client.take().map_or_else(|| self.within_limit(None, move || start(in_process)), Ok)?;
        let (measurement, client) =
            self.within_limit(client.child_id(), move || Ok((client.measure(&case, effort, drop)?, client)))?;
        self.client = Some(client);
        Ok(measurement)
    }

    /// Does `work` on a thread, which is left behind if it hangs. The `child` that it waits for is then killed, as that
    /// would keep its GPU and our output open.
    pub fn within_limit<T: Send + 'static>(
        &mut self,
        child: Option<u32>,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (sender, receiver) = mpsc::channel();
        std::thread::Builder::new().spawn(move || drop(sender.send(work())))?;
        match receiver.recv_timeout(LIMIT) {
            Ok(result) => result,
            Err(RecvTimeoutError::Disconnected) => bail!("the measuring thread panicked"),
            Err(RecvTimeoutError::Timeout) => {
                self.hung = true;
                if let Some(child) = child.and_then(|id| Pid::from_raw(id as i32)) {
                    let _ = kill_process(child, Signal::KILL);
                }
                bail!("it did not end in {} s", LIMIT.as_secs())
            }
        }
    }
}

fn start(in_process: bool) -> Result<Client> {
    if in_process {
        return Client::with_thread();
    }
    Client::with_child(Command::new(std::env::current_exe()?).args(["perf", "--serve-parent"]))
}
