//! How a worker learns that one of its descriptors is ready, and how the progress thread is woken.
//!
//! A worker that polls makes no system call: the progress thread waits on every descriptor and sets a flag.

use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec};

use crate::{Error, Result, descriptors, process};

/// The process's one epoll set.
pub(crate) struct Poller {
    epoll: OwnedFd,
    /// An eventfd, which a kick writes while the progress thread sleeps.
    bell: OwnedFd,
    sleeping: AtomicBool,
    kicked: AtomicBool,
}

pub(crate) fn event_descriptor() -> Result<OwnedFd> {
    rustix::event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)
        .map_err(|cause| Error::io("create an eventfd", cause))
}

impl Poller {
    pub fn get() -> Result<&'static Self> {
        static POLLER: OnceLock<Poller> = OnceLock::new();
        if let Some(poller) = POLLER.get() {
            return Ok(poller);
        }
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)
            .map_err(|cause| Error::io("create an epoll set", cause))?;
        let bell = event_descriptor()?;
        descriptors::keep_spare();
        Ok(POLLER.get_or_init(|| Self { epoll, bell, sleeping: false.into(), kicked: false.into() }))
    }

    /// Waits for a kick or an event, and passes each event's signal key and descriptor to `ready`.
    pub fn wait(&self, timeout: Option<Duration>, mut ready: impl FnMut(u32, RawFd)) {
        if timeout != Some(Duration::ZERO) {
            self.sleeping.store(true, Ordering::SeqCst);
            if !self.kicked.load(Ordering::SeqCst) {
                // epoll's own timeout counts whole milliseconds.
                let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
                let mut both =
                    [PollFd::new(&self.epoll, PollFlags::IN), PollFd::new(&self.bell, PollFlags::IN)];
                if rustix::event::poll(&mut both, timeout.as_ref()).is_ok() && !both[1].revents().is_empty() {
                    let _ = rustix::io::read(&self.bell, &mut [0; 8]);
                }
            }
            self.sleeping.store(false, Ordering::SeqCst);
        }
        self.kicked.swap(false, Ordering::SeqCst);
        let mut events = [const { std::mem::MaybeUninit::uninit() }; 64];
        if let Ok((events, _)) = epoll::wait(&self.epoll, &mut events, Some(&Timespec::default())) {
            events
                .iter()
                .map(|event| event.data.u64())
                .for_each(|data| ready((data >> 32) as u32, data as RawFd));
        }
    }
}

/// One worker's two flags. The progress thread *raises* one when a descriptor is ready, and any thread *kicks* the other
/// to have the progress thread look at the worker.
pub(crate) struct Signal {
    pub key: u32,
    poller: &'static Poller,
    raised: AtomicBool,
    ready: Mutex<Vec<RawFd>>,
    kicked: AtomicBool,
}

impl Signal {
    pub fn new() -> Result<Self> {
        let (raised, ready, kicked) = Default::default();
        Ok(Self { key: process::serial() as u32, poller: Poller::get()?, raised, ready, kicked })
    }

    /// Has new input on `descriptor` raise this signal, until it is closed. Its reader must drain it each time.
    pub fn watch(&self, descriptor: impl AsFd) -> Result<()> {
        let data = EventData::new_u64(u64::from(self.key) << 32 | descriptor.as_fd().as_raw_fd() as u64);
        epoll::add(&self.poller.epoll, descriptor, data, EventFlags::IN | EventFlags::RDHUP | EventFlags::ET)
            .map_err(|cause| Error::io("watch a descriptor", cause))
    }

    /// Has the worker service its links at its next progress.
    pub fn raise(&self, descriptor: Option<RawFd>) {
        let mut ready = self.ready.lock();
        if let Some(descriptor) = descriptor.filter(|descriptor| !ready.contains(descriptor)) {
            ready.push(descriptor);
        }
        self.raised.store(true, Ordering::Release);
        drop(ready);
        self.kick();
    }

    /// The same from the progress thread itself, for the worker's periodic work.
    pub fn raise_quietly(&self) {
        self.raised.store(true, Ordering::Release);
    }

    #[inline]
    pub fn is_raised(&self) -> bool {
        self.raised.load(Ordering::Acquire)
    }

    /// Lowers the signal, and returns the descriptors that raised it.
    pub fn lower(&self) -> Vec<RawFd> {
        let mut ready = self.ready.lock();
        self.raised.store(false, Ordering::Relaxed);
        std::mem::take(&mut *ready)
    }

    /// Has the progress thread look at this worker again.
    pub fn kick(&self) {
        self.kicked.store(true, Ordering::SeqCst);
        if !self.poller.kicked.swap(true, Ordering::SeqCst) && self.poller.sleeping.load(Ordering::SeqCst) {
            let _ = rustix::io::write(&self.poller.bell, &1u64.to_ne_bytes());
        }
    }

    pub fn take_kick(&self) -> bool {
        self.kicked.load(Ordering::SeqCst) && self.kicked.swap(false, Ordering::SeqCst)
    }
}
