//! Hands this process over to the user's command.
//!
//! With no parent in between, the command's exit status, signals, terminal and process id need no
//! forwarding. What must outlast it is left to a [keeper](crate::keeper).

use std::ffi::{OsStr, OsString};
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};
use std::{fmt, io};

/// The command could not be started.
#[derive(Debug)]
pub struct CannotRun {
    program: OsString,
    cause: io::Error,
}

impl CannotRun {
    pub fn new(program: &OsStr, cause: io::Error) -> Self {
        Self { program: program.into(), cause }
    }

    /// The status that a shell gives in the same case.
    pub fn exit_code(&self) -> ExitCode {
        ExitCode::from(if self.cause.kind() == io::ErrorKind::NotFound { 127 } else { 126 })
    }
}

impl fmt::Display for CannotRun {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "cannot run {}: {}", self.program.display(), self.cause)
    }
}

impl std::error::Error for CannotRun {}

/// Whether a process has ended or is about to. It loses its command line before its descriptors close.
pub fn is_exiting(pid: u32) -> bool {
    std::fs::read(format!("/proc/{pid}/cmdline")).map_or(true, |line| line.is_empty())
}

/// Becomes the command `words`, set up by `prepare`. It returns only if that fails.
pub fn replace_with(words: &[OsString], prepare: impl FnOnce(&mut Command) -> &mut Command) -> CannotRun {
    let cause = prepare(Command::new(&words[0]).args(&words[1..])).exec();
    CannotRun::new(&words[0], cause)
}
