//! Sockets that a forked child does not keep.
//!
//! A peer learns of this process's death from the end of a socket, which comes only once every copy of it is closed.
//! A child that has forked without `exec` cannot use gpulane, so it closes its copies at once.

use std::cell::RefCell;
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

use crate::process;

type Open = std::collections::BTreeSet<RawFd>;

/// Locked across a fork, so the child finds exactly these open. parking_lot's lock cannot be released in a child.
static OPEN: Mutex<Open> = Mutex::new(Open::new());

thread_local! {
    /// `ManuallyDrop` keeps it usable while the thread's other locals are destroyed.
    static HELD: RefCell<ManuallyDrop<Option<MutexGuard<'static, Open>>>> =
        const { RefCell::new(ManuallyDrop::new(None)) };
}

fn lock() -> MutexGuard<'static, Open> {
    OPEN.lock().unwrap_or_else(PoisonError::into_inner)
}

extern "C" fn before_fork() {
    HELD.with_borrow_mut(|held| **held = Some(lock()));
}

extern "C" fn in_parent() {
    HELD.with_borrow_mut(|held| **held = None);
}

extern "C" fn in_child() {
    let Some(mut open) = HELD.with_borrow_mut(|held| held.take()) else { return };
    for &descriptor in open.iter() {
        // SAFETY: its owner neither uses nor closes it in a fork.
        unsafe { libc::close(descriptor) };
    }
    // A grandchild must not close these numbers again, and the allocator may be locked.
    std::mem::forget(std::mem::take(&mut *open));
}

#[derive(Debug)]
pub(crate) struct CloseOnFork(ManuallyDrop<OwnedFd>);

impl CloseOnFork {
    /// No fork comes between the making of the descriptor and its listing, so `make` must not block.
    pub fn open<E>(make: impl FnOnce() -> Result<OwnedFd, E>) -> Result<Self, E> {
        static HANDLERS: Once = Once::new();
        HANDLERS.call_once(|| {
            // SAFETY: the handlers are plain functions, and the child's neither allocates nor waits.
            unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
        });
        let mut open = lock();
        let descriptor = make()?;
        open.insert(descriptor.as_raw_fd());
        Ok(Self(ManuallyDrop::new(descriptor)))
    }

    pub fn adopt(descriptor: impl Into<OwnedFd>) -> Self {
        let Ok(adopted) = Self::open(|| Ok::<_, std::convert::Infallible>(descriptor.into()));
        adopted
    }
}

impl Deref for CloseOnFork {
    type Target = OwnedFd;

    fn deref(&self) -> &OwnedFd {
        &self.0
    }
}

impl AsFd for CloseOnFork {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Drop for CloseOnFork {
    fn drop(&mut self) {
        if !process::is_fork() {
            let mut open = lock();
            open.remove(&self.0.as_raw_fd());
            // SAFETY: this is its last use.
            unsafe { ManuallyDrop::drop(&mut self.0) };
        }
    }
}
