//! The reserve of file descriptors that gpulane leaves to the program.
//!
//! Whatever opens descriptors on a peer's behalf, or in numbers that grow, asks here first.

use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::Mutex;
use rustix::event::{EventfdFlags, eventfd};
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

use crate::{Error, Result};

/// Descriptor numbers that one system call looks at.
const WINDOW: usize = 320;

/// The sum of all [`Claim`]s.
static CLAIMED: AtomicUsize = AtomicUsize::new(0);
/// See [`with_spare`].
static SPARE: Mutex<Option<OwnedFd>> = Mutex::new(None);

/// A sixteenth of the limit. A small limit still leaves enough for a log file, a name look-up and a child process.
fn reserve(limit: usize) -> usize {
    (limit / 16).clamp(16, 256)
}

fn limit() -> usize {
    getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX).min(i32::MAX as u64) as usize
}

/// Fails, with the cause, unless `count` more descriptors can be opened without touching the reserve.
///
/// `action` follows "cannot" in the error. The check takes two system calls unless the limit is near, and opens nothing.
pub(crate) fn check(count: usize, action: &str) -> Result<()> {
    let limit = limit();
    let reserve = reserve(limit);
    if are_free(reserve + count + CLAIMED.load(Ordering::Relaxed), limit) {
        return Ok(());
    }
    let action =
        format!("{action} and leave the program {reserve} of its {limit} file descriptors (see ulimit -n)");
    Err(Error::io(action, Errno::MFILE))
}

/// Whether `wanted` of the numbers below `limit` are unused.
///
/// The kernel hands out the lowest free number, so the search starts at the top, and nearly always ends in the first
/// window. `poll` marks each number that is not open, and unlike a listing of /proc needs no descriptor itself.
fn are_free(mut wanted: usize, limit: usize) -> bool {
    let mut end = limit;
    while wanted > 0 && end > 0 {
        let start = end.saturating_sub(if end == limit { wanted } else { WINDOW });
        let mut numbers: Vec<_> =
            (start..end).map(|fd| libc::pollfd { fd: fd as i32, events: 0, revents: 0 }).collect();
        // SAFETY: the array has this length. With no events and no timeout, nothing happens to an open file.
        if unsafe { libc::poll(numbers.as_mut_ptr(), numbers.len() as libc::nfds_t, 0) } < 0 {
            match std::io::Error::last_os_error().kind() {
                std::io::ErrorKind::Interrupted => continue,
                // Without an answer, opening a descriptor is the only test.
                _ => return true,
            }
        }
        wanted = wanted.saturating_sub(numbers.iter().filter(|fd| fd.revents & libc::POLLNVAL != 0).count());
        end = start;
    }
    wanted == 0
}

/// Descriptors that will be opened later, by code that cannot ask first. They count as open until this is dropped.
pub(crate) struct Claim(usize);

/// As [`check`], and sets the descriptors aside.
pub(crate) fn claim(count: usize, action: &str) -> Result<Claim> {
    CLAIMED.fetch_add(count, Ordering::Relaxed);
    let claim = Claim(count);
    check(0, action).map(|()| claim)
}

impl Drop for Claim {
    fn drop(&mut self) {
        CLAIMED.fetch_sub(self.0, Ordering::Relaxed);
    }
}

/// Makes sure that [`with_spare`] has a descriptor to give up.
pub(crate) fn keep_spare() {
    let mut spare = SPARE.lock();
    *spare = spare.take().or_else(|| eventfd(0, EventfdFlags::CLOEXEC).ok());
}

/// Runs `work`, which opens one descriptor and closes it again, even if the program has used up the reserve.
///
/// Telling a caller that there are no descriptors takes one.
pub(crate) fn with_spare<T>(work: impl FnOnce() -> T) -> T {
    let mut spare = SPARE.lock();
    *spare = None;
    let result = work();
    drop(spare);
    keep_spare();
    result
}

/// Whether another process of this user has used about half of its descriptors, and so may soon refuse a connection.
pub(crate) fn may_be_short(pid: i32) -> bool {
    let mut limits = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: it only reads the limits into room for them.
    if pid <= 0 || unsafe { libc::prlimit(pid, libc::RLIMIT_NOFILE, std::ptr::null(), &mut limits) } != 0 {
        return false;
    }
    // From Linux 6.2 on, this directory's size is its number of entries. Before, the table's size bounds that.
    let counted = std::fs::metadata(format!("/proc/{pid}/fd")).map(|folder| folder.len() as usize);
    let open = counted.ok().filter(|&count| count > 0).or_else(|| {
        let status = std::fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
        status.lines().find_map(|line| line.strip_prefix("FDSize:")?.trim().parse().ok())
    });
    let limit = limits.rlim_cur as usize;
    open.is_some_and(|open| open + reserve(limit) >= limit / 2)
}

#[test]
#[cfg_attr(miri, ignore = "Miri has no poll")]
fn open_numbers_do_not_count_as_free() {
    use std::os::fd::AsRawFd;
    let open = eventfd(0, EventfdFlags::CLOEXEC).unwrap();
    let limit = open.as_raw_fd() as usize + 1;
    assert!(!are_free(limit, limit));
    assert!(are_free(16, self::limit()));
    let error = check(self::limit(), "test").unwrap_err().to_string();
    assert!(error.contains("ulimit -n") && error.contains("Too many open files"), "{error}");
}
