//! A detached process that keeps something until a command and all its descendants have ended,
//! however they end.
//!
//! The descendants inherit a pipe, which the kernel closes for them. Some programs close every
//! descriptor in their children, as Python does, so the keeper then looks for processes that still
//! carry a marker in their environment.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd, IntoRawFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::thread;
use std::time::Duration;

use rustix::io::FdFlags;
use rustix::process::{Pid, WaitOptions};

/// How often the keeper looks at a process that does not hold the pipe.
const POLL: Duration = Duration::from_millis(50);
/// Above the numbers that shell scripts take for themselves.
const FIRST_BEQUEATHED: RawFd = 100;

/// Starts a keeper that drops `resource` after the last descendant of this process. Here it is forgotten.
///
/// The caller puts `marker` in the command's environment. Of this process's descriptors the keeper has
/// only `keep`. It calls `on_stragglers` if it finds processes that have outlived the pipe.
pub fn start<T>(
    mut resource: T,
    marker: (&str, OsString),
    keep: Option<RawFd>,
    on_stragglers: impl FnOnce(&mut T),
) -> io::Result<()> {
    let (mut reader, writer) = io::pipe()?;
    let command = std::process::id();
    if !fork_detached(&[Some(reader.as_raw_fd()), keep])? {
        std::mem::forget(resource);
        return bequeath(writer);
    }
    let _ = reader.read_to_end(&mut Vec::new());
    let marker = [marker.0.as_bytes(), b"=", marker.1.as_bytes()].concat();
    let command_runs = || !crate::process::is_exiting(command);
    if command_runs() || find_marked(&marker).is_some() {
        on_stragglers(&mut resource);
        wait_while(command_runs);
        while let Some(process) = find_marked(&marker) {
            wait_while(|| is_marked(&process, &marker));
        }
    }
    drop(resource);
    std::process::exit(0)
}

/// Leaves a copy of a descriptor open for the command and its descendants.
pub fn bequeath(descriptor: impl AsFd) -> io::Result<()> {
    let copy = rustix::io::fcntl_dupfd_cloexec(&descriptor, FIRST_BEQUEATHED)
        .or_else(|_| rustix::io::dup(&descriptor))?;
    rustix::io::fcntl_setfd(&copy, FdFlags::empty())?;
    let _inherited = copy.into_raw_fd();
    Ok(())
}

fn wait_while(condition: impl Fn() -> bool) {
    while condition() {
        thread::sleep(POLL);
    }
}

fn find_marked(marker: &[u8]) -> Option<String> {
    let names = fs::read_dir("/proc").ok()?.filter_map(|entry| entry.ok()?.file_name().into_string().ok());
    names.filter(|name| name.parse::<u32>().is_ok()).find(|process| is_marked(process, marker))
}

fn is_marked(process: &str, marker: &[u8]) -> bool {
    let environment = fs::read(format!("/proc/{process}/environ")).unwrap_or_default();
    environment.split(|&byte| byte == 0).any(|entry| entry == marker)
}

/// Forks a process that is not our child, has no terminal and has only `keep` open. True in that process.
fn fork_detached(keep: &[Option<RawFd>]) -> io::Result<bool> {
    if let Some(middle) = fork()? {
        // Waiting fails only if our parent had us ignore SIGCHLD, and then there is no status to read.
        let status = rustix::process::waitpid(Some(middle), WaitOptions::empty()).ok().flatten();
        return match status.and_then(|(_, status)| status.exit_status()) {
            None | Some(0) => Ok(false),
            Some(errno) => Err(io::Error::from_raw_os_error(errno)),
        };
    }
    // The second fork keeps the command from finding, and waiting for, a child that it did not start.
    let status = match detach(keep).and_then(|()| fork()) {
        Ok(None) => return Ok(true),
        Ok(Some(_keeper)) => 0,
        Err(error) => error.raw_os_error().unwrap_or(libc::EIO),
    };
    // SAFETY: ends this copy without running the parent's exit handlers.
    unsafe { libc::_exit(status) }
}

fn detach(keep: &[Option<RawFd>]) -> io::Result<()> {
    rustix::process::setsid()?;
    let null = File::options().read(true).write(true).open("/dev/null")?.into_raw_fd();
    let entries = fs::read_dir("/proc/self/fd")?.flatten();
    let open: Vec<RawFd> = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
    for descriptor in open.into_iter().filter(|&descriptor| !keep.contains(&Some(descriptor))) {
        // Whoever reads the command's output waits until every copy of it is closed.
        // SAFETY: the descriptor stays open, so whatever owns it may still close it.
        unsafe { libc::dup2(null, descriptor) };
    }
    Ok(())
}

fn fork() -> io::Result<Option<Pid>> {
    // SAFETY: the child only allocates, which the C library makes safe after a fork, and makes system calls.
    match unsafe { libc::fork() } {
        -1 => Err(io::Error::last_os_error()),
        child => Ok(Pid::from_raw(child)),
    }
}
