//! Locks on single bytes of a file. The kernel releases them, whatever the holder's PID namespace.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

fn control(file: &File, command: i32, kind: i32, byte: usize) -> io::Result<i32> {
    // SAFETY: all zeros is a valid `flock`.
    let mut lock: libc::flock = unsafe { std::mem::zeroed() };
    (lock.l_type, lock.l_start, lock.l_len) = (kind as _, byte as _, 1);
    // SAFETY: each command used here takes a pointer to a `flock`.
    while unsafe { libc::fcntl(file.as_raw_fd(), command, &mut lock) } != 0 {
        let error = io::Error::last_os_error();
        if error.kind() != io::ErrorKind::Interrupted {
            return Err(error);
        }
    }
    Ok(lock.l_type.into())
}

/// Takes the byte for this process. A forked child does not inherit it.
pub fn acquire(file: &File, byte: usize) -> io::Result<()> {
    control(file, libc::F_SETLKW, libc::F_WRLCK, byte).map(drop)
}

pub fn release(file: &File, byte: usize) {
    // Unlocking fails only for a bad descriptor, and then there is no lock.
    let _ = control(file, libc::F_SETLK, libc::F_UNLCK, byte);
}

/// Holds the byte for as long as any copy of this descriptor is open, even one inside a socket.
pub fn pin(file: &File, byte: usize) -> io::Result<()> {
    control(file, libc::F_OFD_SETLK, libc::F_RDLCK, byte).map(drop)
}

/// Whether anyone holds the byte, this process included. In doubt, yes.
pub fn is_held(file: &File, byte: usize) -> bool {
    !matches!(control(file, libc::F_OFD_GETLK, libc::F_WRLCK, byte), Ok(libc::F_UNLCK))
}
