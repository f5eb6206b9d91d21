//! Verified transfers with a time limit, since the machine under examination may be one that hangs.

use std::process::Command;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use gpulane_perf::{Case, Client, Effort, Measurement};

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
        let (client, in_process) = (self.client.take(), self.in_process);
        let measure = move || -> Result<_> {
            let mut client = client.map_or_else(|| start(in_process), Ok)?;
            let result = client.measure(&case, Effort { iterations: None, time, matmul: None }, drop)?;
            Ok((client, result))
        };
        let (client, measurement) = self.within_limit(measure)?;
        self.client = Some(client);
        Ok(measurement)
    }

    /// Does `work` on a thread, which is left behind if it hangs.
    pub fn within_limit<T: Send + 'static>(
        &mut self,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (sender, receiver) = mpsc::channel();
        std::thread::Builder::new().spawn(move || drop(sender.send(work())))?;
        match receiver.recv_timeout(LIMIT) {
            Ok(result) => result,
            Err(RecvTimeoutError::Disconnected) => bail!("the measuring thread panicked"),
            Err(RecvTimeoutError::Timeout) => {
                self.hung = true;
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
