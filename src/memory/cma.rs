//! Cross-memory attach: the kernel's one copy between the ordinary memory of two processes.
//!
//! The kernel names a process by its id, which may pass to another process, or to another program by `exec`. So each
//! process keeps a *marker*, a page at a random address, and every system call touches the peer's marker first. The kernel
//! stops at the first fault, so no data is written to a process that lacks the page, and none is taken from one whose
//! page does not hold the peer's identity.

use std::io;
use std::sync::LazyLock;

use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use crate::process;

/// Neither the kernel nor CUDA places anything in this range of addresses, which is as long as its start.
const MARKER_RANGE: u64 = 1 << 45;
/// The largest page of any Linux.
const MARKER_ALIGNMENT: u64 = 64 << 10;
/// The kernel copies less than 2 GiB in one call.
const LONGEST_CALL: usize = 1 << 30;
const WORD: usize = size_of::<u64>();

/// The address of this process's marker: a word with its identity, and one for peers to write.
pub(crate) fn marker() -> Option<u64> {
    static MARKER: LazyLock<Option<u64>> = LazyLock::new(|| {
        let wanted = (MARKER_RANGE + process::random() % MARKER_RANGE) / MARKER_ALIGNMENT * MARKER_ALIGNMENT;
        let (access, flags) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE);
        // SAFETY: without `FIXED` no mapping is replaced, and the new one holds two words.
        unsafe {
            let page = mm::mmap_anonymous(wanted as *mut _, 2 * WORD, access, flags).ok()?;
            page.cast::<u64>().write(process::id());
            mm::madvise(page, 2 * WORD, Advice::LinuxDontFork).ok()?;
            (page as u64 == wanted).then_some(wanted)
        }
    });
    *MARKER
}

/// Another process of this host.
#[derive(Debug, Clone, Copy)]
pub(crate) struct PeerProcess {
    pub pid: i32,
    /// Its [`process::id`] and its [`marker`].
    pub id: u64,
    pub marker: u64,
}

/// One copy between our memory and a peer's.
pub(crate) struct CrossCopy {
    pub peer: PeerProcess,
    pub ours: u64,
    pub theirs: u64,
    pub len: usize,
    pub writes: bool,
}

impl CrossCopy {
    /// # Safety
    /// Our bytes are valid, and may be written unless it `writes` the peer's.
    pub unsafe fn run(&self) -> io::Result<()> {
        let call = if self.writes { libc::process_vm_writev } else { libc::process_vm_readv };
        let range = |start: u64, len| libc::iovec { iov_base: start as *mut _, iov_len: len };
        let marker = self.peer.marker.wrapping_add(if self.writes { WORD as u64 } else { 0 });
        for done in (0..self.len).step_by(LONGEST_CALL) {
            let (len, mut word) = (LONGEST_CALL.min(self.len - done), 0u64);
            let ours = [range(&raw mut word as u64, WORD), range(self.ours + done as u64, len)];
            let theirs = [range(marker, WORD), range(self.theirs.wrapping_add(done as u64), len)];
            // SAFETY: the caller vouches for our bytes, and the kernel checks the peer's.
            let copied = unsafe { call(self.peer.pid, ours.as_ptr(), 2, theirs.as_ptr(), 2, 0) };
            if copied < 0 {
                return Err(io::Error::last_os_error());
            } else if copied as usize != WORD + len {
                return Err(io::Error::from_raw_os_error(libc::EFAULT));
            } else if !self.writes && word != self.peer.id {
                return Err(io::Error::from_raw_os_error(libc::ESRCH));
            }
        }
        Ok(())
    }
}

#[test]
#[cfg_attr(miri, ignore)]
fn a_process_without_the_marker_is_neither_written_nor_believed() {
    let this = PeerProcess { pid: std::process::id() as i32, id: process::id(), marker: marker().unwrap() };
    let copy = |peer, writes| {
        let (mut ours, mut theirs) = (1u64, 2u64);
        let copy =
            CrossCopy { peer, ours: &raw mut ours as u64, theirs: &raw mut theirs as u64, len: WORD, writes };
        // SAFETY: both words are ours.
        (unsafe { copy.run() }.is_ok(), ours, theirs)
    };
    assert_eq!([copy(this, false), copy(this, true)], [(true, 2, 2), (true, 1, 1)]);
    let elsewhere = PeerProcess { marker: this.marker ^ (1 << 40), ..this };
    assert_eq!([copy(elsewhere, false), copy(elsewhere, true)], [(false, 1, 2); 2]);
    assert!(!copy(PeerProcess { id: !this.id, ..this }, false).0);
}
