//! The ranks' processes: passing signals on, and ending all when one fails.

use std::fmt;
use std::io::Write;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, ExitCode, ExitStatus};
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};

use anyhow::Result;

use crate::process::is_exiting;
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process_group, waitid};
use signal_hook::iterator::Signals;
use signal_hook::low_level::emulate_default_handler;

const PASSED_ON: [Signal; 8] = [
    Signal::HUP,
    Signal::INT,
    Signal::QUIT,
    Signal::TERM,
    Signal::USR1,
    Signal::USR2,
    Signal::TSTP,
    Signal::CONT,
];

/// The rank that is held to have failed the job.
#[derive(Debug, Clone, Copy)]
pub struct Failed {
    rank: usize,
    status: ExitStatus,
}

impl Failed {
    /// The status that a shell would give for that rank.
    pub fn exit_code(&self) -> ExitCode {
        ExitCode::from(
            self.status.code().or(self.status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8
        )
    }
}

impl fmt::Display for Failed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rank {} failed with {}", self.rank, self.status)
    }
}

impl std::error::Error for Failed {}

/// Each leads a process group. None is reaped before this is dropped, so that its number cannot go to another process.
pub struct Ranks {
    children: Vec<Child>,
    signals: Receiver<i32>,
    have_succeeded: bool,
}

impl Ranks {
    pub fn new() -> Result<Self> {
        let caught = PASSED_ON.into_iter().filter(|&signal| !is_ignored(signal)).chain([Signal::CHILD]);
        let (mut caught, (sender, signals)) = (Signals::new(caught.map(Signal::as_raw))?, mpsc::channel());
        std::thread::Builder::new().spawn(move || {
            // Once the ranks have ended, a signal is for us.
            caught
                .forever()
                .filter(|&signal| sender.send(signal).is_err())
                .for_each(|signal| drop(emulate_default_handler(signal)))
        })?;
        Ok(Self { children: Vec::new(), signals, have_succeeded: false })
    }

    pub fn add(&mut self, child: Child) -> &mut Child {
        self.children.push(child);
        self.children.last_mut().expect("it was just added")
    }

    fn signal(&self, signal: Signal) {
        // A group may have only a zombie left.
        self.children.iter().for_each(|child| _ = kill_process_group(Pid::from_child(child), signal));
    }

    fn status(&self, rank: usize) -> Result<Option<ExitStatus>> {
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        let status = waitid(WaitId::Pid(Pid::from_child(&self.children[rank])), options)?;
        Ok(status
            .and_then(|status| status.exit_status().map(|code| code << 8).or(status.terminating_signal()))
            .map(ExitStatus::from_raw))
    }

    /// Waits until all have ended.
    pub fn supervise(mut self, keep_going: bool, grace: Duration) -> Result<()> {
        let (mut running, mut failures) = (Vec::from_iter(0..self.children.len()), Vec::<Failed>::new());
        let (mut sent, mut deadline) = (Vec::<i32>::new(), None::<Instant>);
        // Those that were still well when they were told to end.
        let mut told = Vec::new();
        loop {
            for rank in std::mem::take(&mut running) {
                match self.status(rank)? {
                    None => running.push(rank),
                    Some(status)
                        if status.success()
                            || status.signal().is_some_and(|signal| sent.contains(&signal)) => {}
                    Some(status) => failures.push(Failed { rank, status }),
                }
            }
            if running.is_empty() {
                break;
            }
            if !failures.is_empty() && !keep_going && sent.is_empty() {
                told.extend(running.iter().copied().filter(|&rank| !is_exiting(self.children[rank].id())));
                self.pass_on(Signal::TERM.as_raw());
                (sent, deadline) = (vec![Signal::TERM.as_raw()], Instant::now().checked_add(grace));
            }
            match self.signals.recv_timeout(
                deadline.map_or(Duration::MAX, |at| at.saturating_duration_since(Instant::now())),
            ) {
                Ok(signal) => self.pass_on(signal),
                Err(_) => {
                    self.signal(Signal::KILL);
                    sent.push(Signal::KILL.as_raw());
                    deadline = None;
                }
            }
        }
        self.have_succeeded = failures.is_empty();
        // A crashed process takes a while to let go of its GPU, so ranks that only lost it can be the first to exit.
        failures.sort_by_key(|failed| (told.contains(&failed.rank), failed.status.signal().is_none()));
        drop(self);
        failures.iter().skip(1).for_each(|failed| _ = writeln!(std::io::stderr(), "gpulane: {failed} too"));
        failures.first().map_or(Ok(()), |&failed| Err(failed.into()))
    }

    fn pass_on(&self, signal: i32) {
        PASSED_ON.into_iter().filter(|known| known.as_raw() == signal).for_each(|signal| self.signal(signal));
        if signal == Signal::TSTP.as_raw() {
            let _ = emulate_default_handler(signal);
        } else if [Signal::HUP, Signal::INT, Signal::QUIT, Signal::TERM].map(Signal::as_raw).contains(&signal)
        {
            // A rank that is stopped could not end otherwise.
            self.signal(Signal::CONT);
        }
    }
}

/// A job that has failed leaves nothing running.
impl Drop for Ranks {
    fn drop(&mut self) {
        if !self.have_succeeded {
            self.signal(Signal::KILL);
        }
        self.children.iter_mut().for_each(|child| drop(child.wait()));
    }
}

/// As under `nohup`. The ranks then inherit that.
fn is_ignored(signal: Signal) -> bool {
    // SAFETY: zeros are a valid action, and the call only reads the present one into it.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal.as_raw(), std::ptr::null(), &mut action) == 0
            && action.sa_sigaction == libc::SIG_IGN
    }
}
