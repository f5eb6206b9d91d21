//! A worker as its handles and the progress thread share it: the lock, and waiting.

use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, OnceLock, Weak};
use std::task::{Wake, Waker};
use std::thread::Thread;
use std::time::{Duration, Instant};

use super::lock::{Mutex, MutexGuard};
use super::thread_slot::{THREAD_SLOTS, thread_slot};
use crate::cuda::keeping_context;
use crate::memory::{Borrower, Lender, RegionHold};
use crate::transport::address::Address;
use crate::transport::config::deadline_after;
use crate::transport::context_info::ContextInfo;
use crate::transport::core::{AfterUnlock, GRACE, State};
use crate::transport::protocol::WorkerId;
use crate::transport::signal::Signal;
use crate::{Result, process};

/// A waiter makes this many rounds of progress each time that it takes the lock, and takes it this often between two
/// readings of the clock.
const ROUNDS_PER_LOCK: usize = 8;
const LOCKS_PER_LOOK: u32 = 8;
/// After this long without news a waiter yields, in case the peer needs its core. A GPU copy takes less.
pub(crate) const YIELD_AFTER: Duration = Duration::from_micros(20);

pub(crate) struct Shared {
    pub info: Arc<ContextInfo>,
    pub address: Address,
    pub signal: Arc<Signal>,
    state: Mutex<State>,
    /// Since the progress thread last looked: whether a user's thread has taken the lock, and has made progress.
    pub touched: AtomicBool,
    pub polled: AtomicBool,
    /// Threads that are polling in a wait.
    pub spinners: AtomicU32,
    /// See [`State::is_wanted`].
    pub wanted: AtomicBool,
    /// Connected workers of this process. A waiter progresses them too, so that one thread can drive both ends.
    siblings: parking_lot::Mutex<Vec<Weak<Shared>>>,
    /// The hidden workers of the threads that share this one, by their slots. A waiter progresses its own.
    thread_workers: [OnceLock<Arc<Shared>>; THREAD_SLOTS],
    /// Whether it has any of either.
    has_siblings: AtomicBool,
}

/// The lock. Releasing it wakes peers and tasks, and keeps the progress thread informed.
pub(crate) struct Locked<'a> {
    state: Option<MutexGuard<'a, State>>,
    shared: &'a Shared,
    by_user: bool,
}

impl Deref for Locked<'_> {
    type Target = State;

    #[inline]
    fn deref(&self) -> &State {
        self.state.as_ref().expect("only drop takes the guard")
    }
}

impl DerefMut for Locked<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut State {
        self.state.as_mut().expect("only drop takes the guard")
    }
}

impl Drop for Locked<'_> {
    #[inline]
    fn drop(&mut self) {
        if self.needs_slow_unlock() { self.unlock_and_wake() } else { self.wake_peers() }
    }
}

impl Locked<'_> {
    /// Does what can be done without waiting for a peer or a GPU, and says whether there was anything.
    #[inline]
    pub fn progress(&mut self) -> bool {
        self.round(|state| state.round(false))
    }

    /// Makes one of [`State`]'s kinds of round. It then runs the round's long copies, and releases the lock during each.
    #[inline(always)]
    pub fn round(&mut self, round: impl FnOnce(&mut State) -> bool) -> bool {
        round(self) | (self.has_tasks() && self.run_tasks())
    }

    #[inline(never)]
    fn run_tasks(&mut self) -> bool {
        let ((short, tasks), config) = (self.take_tasks(), &self.shared.info.config);
        let any = short.is_some() || !tasks.is_empty();
        for task in short.into_iter().chain(tasks) {
            let state = self.state.as_mut().expect("only drop takes the guard");
            let finished = MutexGuard::unlocked(state, || task.run(config));
            state.finish_task(finished);
        }
        any
    }

    #[cold]
    fn unlock_and_wake(&mut self) {
        self.commit();
        if self.has_tasks() {
            self.run_tasks();
        }
        let (AfterUnlock { wakers, to_drop }, wanted) = (self.take_after_unlock(), self.is_wanted());
        let was_wanted = self.shared.wanted.swap(wanted, Ordering::SeqCst);
        // The user may have started something that the sleeping progress thread has to poll.
        let kick = self.by_user && (self.set_armed(false) || (wanted && !was_wanted));
        self.state = None;
        if kick {
            self.shared.signal.kick();
        }
        wakers.into_iter().for_each(Waker::wake);
        if !to_drop.is_empty() {
            // A buffer's owner may call CUDA, on a thread that is capturing or while another is.
            keeping_context(|| drop(to_drop));
        }
    }
}

impl Shared {
    pub fn new(info: Arc<ContextInfo>) -> Result<Self> {
        let (id, signal) = (WorkerId(process::random()), Arc::new(Signal::new()?));
        let (touched, polled, spinners, wanted, siblings, thread_workers, has_siblings) = Default::default();
        let (address, state) = (info.address(id), Mutex::new(State::new(info.clone(), id, signal.clone())));
        Ok(Self {
            info,
            address,
            signal,
            state,
            touched,
            polled,
            spinners,
            wanted,
            siblings,
            thread_workers,
            has_siblings,
        })
    }

    /// The caller has made sure that this process is no fork.
    #[inline]
    pub fn lock(&self) -> Locked<'_> {
        self.touched.store(true, Ordering::Relaxed);
        Locked { state: Some(self.state.lock()), shared: self, by_user: true }
    }

    #[inline]
    pub fn try_lock(&self, by_user: bool) -> Option<Locked<'_>> {
        self.state.try_lock().map(|state| Locked { state: Some(state), shared: self, by_user })
    }

    /// The lock, for a thread that is about to make progress.
    #[inline]
    pub fn lock_to_poll(&self) -> Locked<'_> {
        self.polled.store(true, Ordering::Relaxed);
        self.lock()
    }

    /// Progresses the worker, unless another thread is at it.
    pub fn help(&self) -> bool {
        self.polled.store(true, Ordering::Relaxed);
        self.try_lock(true).is_some_and(|mut state| state.round(State::test_round))
    }

    pub fn add_sibling(&self, sibling: &Arc<Self>) {
        let mut siblings = self.siblings.lock();
        siblings.retain(|known| known.strong_count() > 0 && known.as_ptr() != Arc::as_ptr(sibling));
        siblings.push(Arc::downgrade(sibling));
        self.has_siblings.store(true, Ordering::Relaxed);
    }

    pub fn add_thread_worker(self: &Arc<Self>, slot: usize, worker: &Arc<Self>) {
        self.thread_workers[slot].get_or_init(|| worker.clone());
        self.has_siblings.store(true, Ordering::Relaxed);
        worker.add_sibling(self);
    }

    #[inline]
    pub fn help_siblings(&self) -> bool {
        self.has_siblings.load(Ordering::Relaxed) && self.help_others()
    }

    fn help_others(&self) -> bool {
        let sibling = |index: usize| self.siblings.lock().get(index).map(Weak::upgrade);
        let help = |other: &Self| other.spinners.load(Ordering::Relaxed) == 0 && other.help();
        let is_shared = self.thread_workers.iter().any(|worker| worker.get().is_some());
        let own = is_shared.then(|| self.thread_workers[thread_slot()].get()).flatten();
        (0..)
            .map_while(sibling)
            .flatten()
            .fold(own.is_some_and(|own| help(own)), |busy, sibling| busy | help(&sibling))
    }

    /// Progresses other threads' workers that have been left alone, as a flush may be waiting for their copies.
    fn help_thread_workers(&self) -> bool {
        let is_left = |worker: &&Arc<Self>| worker.spinners.load(Ordering::Relaxed) == 0;
        self.thread_workers
            .iter()
            .filter_map(OnceLock::get)
            .filter(is_left)
            .fold(false, |busy, worker| busy | worker.help())
    }

    /// Makes progress until `check` has a result or the deadline passes. Before sleeping, it lets `register` arrange
    /// to be woken when `check` may have changed; the progress thread then makes the progress.
    #[inline]
    pub fn wait<T>(
        &self,
        deadline: Option<Instant>,
        mut check: impl FnMut(&mut State) -> Option<T>,
        register: impl FnMut(&mut State, &Waker, bool),
    ) -> Option<T> {
        let mut state = self.lock_to_poll();
        match check(&mut state) {
            None => self.wait_longer(state, deadline, check, register),
            result => result,
        }
    }

    #[inline(never)]
    fn wait_longer<'a, T>(
        &'a self,
        mut state: Locked<'a>,
        deadline: Option<Instant>,
        mut check: impl FnMut(&mut State) -> Option<T>,
        mut register: impl FnMut(&mut State, &Waker, bool),
    ) -> Option<T> {
        state.round(|state| state.short_round(false));
        if let Some(result) = check(&mut state) {
            return Some(result);
        }
        loop {
            self.count_spinner(&state, true);
            drop(state);
            let (result, last) = self.spin(deadline, &mut check);
            self.count_spinner(&last, false);
            drop(last);
            if self.wanted.load(Ordering::SeqCst) {
                self.signal.kick();
            }
            if result.is_some() || deadline.is_some_and(|deadline| deadline <= Instant::now()) {
                return result;
            }
            let waker = Waker::from(Arc::new(Unpark(std::thread::current())));
            state = self.lock();
            if let Some(result) = check(&mut state) {
                return Some(result);
            }
            register(&mut state, &waker, true);
            drop(state);
            match deadline {
                Some(deadline) => {
                    std::thread::park_timeout(deadline.saturating_duration_since(Instant::now()))
                }
                None => std::thread::park(),
            }
            state = self.lock();
            register(&mut state, &waker, false);
        }
    }

    /// Only the lock's holder changes the count, which spares a reply the time of an atomic instruction.
    #[inline(always)]
    fn count_spinner(&self, _locked: &Locked<'_>, begins: bool) {
        let count = self.spinners.load(Ordering::Relaxed);
        self.spinners.store(if begins { count + 1 } else { count - 1 }, Ordering::Release);
    }

    /// Polls until `check` has a result or it is time to sleep, and returns with the lock held.
    #[inline]
    fn spin<T>(
        &self,
        deadline: Option<Instant>,
        check: &mut impl FnMut(&mut State) -> Option<T>,
    ) -> (Option<T>, Locked<'_>) {
        let (mut quiet_since, mut was_idle) = (None, false);
        loop {
            let (mut busy, mut has_looked) = (false, false);
            for _ in 0..LOCKS_PER_LOOK {
                busy |= self.help_siblings();
                let Some(mut state) = self.try_lock(true) else { continue };
                has_looked = true;
                for _ in 0..ROUNDS_PER_LOCK {
                    was_idle = !state.round(|state| state.short_round(was_idle));
                    busy |= !was_idle;
                    if let Some(result) = check(&mut state) {
                        return (Some(result), state);
                    }
                }
                drop(state);
                // Gives another thread a chance at the lock.
                std::hint::spin_loop();
            }
            // Other threads have the lock all the time, and may have completed the request.
            if !has_looked {
                let mut state = self.lock();
                busy |= state.round(|state| state.short_round(false));
                if let Some(result) = check(&mut state) {
                    return (Some(result), state);
                }
            }
            let now = Instant::now();
            let quiet = now - *quiet_since.insert(quiet_since.filter(|_| !busy).unwrap_or(now));
            if quiet >= self.info.config.spin || deadline.is_some_and(|deadline| deadline <= now) {
                let mut state = self.lock();
                state.progress();
                return (check(&mut state), state);
            }
            if quiet > YIELD_AFTER && !self.help_thread_workers() {
                std::thread::yield_now();
            }
        }
    }

    /// Fails the ops of a scope or a stream group, and waits until nothing can touch their memory.
    pub fn recall<T>(&self, group: &Arc<T>) {
        if !process::is_fork() {
            let is_over = |state: &mut State| state.end_recall(group).then_some(());
            if self.lock().recall(group, true) {
                self.wait(Some(deadline_after(GRACE)), is_over, State::watch);
                self.lock().recall(group, false);
            }
            self.wait(None, is_over, State::watch);
        }
    }
}

impl Borrower for Shared {
    fn give_back(&self, scope: &Arc<Lender>) {
        self.recall(scope);
    }

    fn wind_down(&self, region: &Arc<Lender>, hold: &RegionHold, _is_awaited: bool) {
        self.lock().wind_down(region, hold);
    }
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}
