//! Who looks after a team's collectives: a thread that waits for one, or else the progress thread.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Once, Weak};
use std::time::{Duration, Instant};

use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};

use super::links::Links;
use super::queue::Queue;
use crate::cuda::{keeping_context, reclaim};
use crate::transport::for_teams::{Kick, PERIOD, Service, YIELD_AFTER, next_look};
use crate::{Error, Result, process};

static ALL: Mutex<Vec<Weak<Engine>>> = Mutex::new(Vec::new());

pub struct Engine {
    /// `None` once the team has been dropped, and all its work has ended.
    queue: Mutex<Option<Queue>>,
    waiters: AtomicUsize,
    /// Whether a task waits to be woken.
    is_awaited: AtomicBool,
    is_dropped: AtomicBool,
    kick: Kick,
    spin: Duration,
}

impl Engine {
    pub fn start(links: &Arc<Links>) -> Arc<Self> {
        static AT_EXIT: Once = Once::new();
        let (worker, (waiters, is_awaited, is_dropped)) = (&links.peers.worker, Default::default());
        let (queue, spin) = (Mutex::new(Some(Queue::new(links.clone()))), worker.context().config().spin);
        let engine = Arc::new(Self { queue, waiters, is_awaited, is_dropped, kick: worker.kick(), spin });
        worker.serve(engine.clone());
        AT_EXIT.call_once(|| process::at_exit(say_farewells));
        let mut all = ALL.lock();
        all.retain(|other| other.strong_count() > 0);
        all.push(Arc::downgrade(&engine));
        engine
    }

    /// For as long as the team has not been dropped. It is not for [`Queue::poll`].
    pub fn queue(&self) -> MappedMutexGuard<'_, Queue> {
        MutexGuard::map(self.queue.lock(), |queue| {
            queue.as_mut().expect("it ends only after the team is dropped")
        })
    }

    /// Does one round, unless another thread is at it.
    fn round<T>(&self, now: Instant, then: impl FnOnce(&Queue) -> T) -> Option<T> {
        within(self.queue.try_lock()?, |queue| {
            queue.poll(now);
            then(queue)
        })
    }

    pub fn progress(&self) {
        self.round(Instant::now(), |_| ());
    }

    /// For a caller that has started a collective, and will not wait for it.
    pub fn set_going(&self) {
        let needs_host = within(self.queue.lock(), |queue| {
            // A loop of calls does the periodic work itself. It would otherwise be put to sleep by the progress thread's turns.
            let now = Instant::now();
            if now + PERIOD / 2 >= queue.next_check {
                queue.next_check = now;
            }
            if queue.needs_host() || queue.next_check == now {
                queue.poll(now);
            }
            queue.needs_host()
        });
        if needs_host == Some(true) {
            self.kick.now();
        }
    }

    /// For a task that waits to be woken.
    pub fn hurry(&self) {
        self.progress();
        self.is_awaited.store(true, SeqCst);
        self.kick.now();
    }

    /// Makes progress until `is_over`, and says whether that was before the deadline. It polls for a while, then sleeps.
    pub fn wait(&self, deadline: Option<Instant>, is_over: impl Fn() -> bool) -> bool {
        if process::is_fork() {
            return true;
        }
        let (mut waiter, mut news) = (Waiter::new(self), Instant::now());
        loop {
            let now = Instant::now();
            if let Some((last_news, has_work)) =
                self.round(now, |queue| (queue.health.last_news, queue.needs_host()))
            {
                (news, waiter.leaves_work) = (news.max(last_news), has_work);
            }
            let (quiet, is_over) = (now.saturating_duration_since(news), is_over());
            if is_over || deadline.is_some_and(|deadline| now >= deadline) {
                break is_over;
            }
            match next_look(now, quiet, self.spin) - now {
                Duration::ZERO if quiet < YIELD_AFTER => std::hint::spin_loop(),
                Duration::ZERO => std::thread::yield_now(),
                pause => std::thread::sleep(pause),
            }
        }
    }

    /// Why a collective has failed, if one has. It waits while that has yet to be explained.
    pub fn status(&self) -> Result<()> {
        let look = |queue: &Queue| queue.error.is_none().then(|| queue.health.failure.clone());
        let mut failure = within(self.queue.lock(), |queue| {
            queue.poll(Instant::now());
            look(queue)
        });
        while let Some(None) = failure {
            self.wait(None, || self.queue.lock().as_ref().is_none_or(|queue| queue.error.is_none()));
            failure = self.queue.lock().as_ref().map(look);
        }
        failure.flatten().flatten().map_or(Ok(()), Err)
    }

    /// Fails the team at every rank, and gives the cause to report.
    pub fn fail(&self, error: Error) -> Error {
        if let Some(queue) = self.queue.lock().as_mut() {
            queue.error.get_or_insert_with(|| (error.clone(), Instant::now()));
        }
        self.status().err().unwrap_or(error)
    }

    /// For when the team is dropped. If nothing is under way, it leaves the team here and not in the background.
    pub fn close(&self) {
        self.is_dropped.store(true, SeqCst);
        within(self.queue.lock(), |queue| {
            queue.next_check = Instant::now();
            queue.poll(queue.next_check);
        });
        let left = leave(&mut self.queue.lock());
        keeping_context(|| drop(left));
    }
}

/// Keeps the progress thread away while a thread of the user's makes the progress.
struct Waiter<'a> {
    engine: &'a Engine,
    leaves_work: bool,
}

impl<'a> Waiter<'a> {
    fn new(engine: &'a Engine) -> Self {
        engine.waiters.fetch_add(1, SeqCst);
        Self { engine, leaves_work: true }
    }
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        self.engine.waiters.fetch_sub(1, SeqCst);
        if self.leaves_work || self.engine.is_awaited.load(SeqCst) {
            self.engine.kick.now();
        }
    }
}

/// Does `work` unless the queue has ended, unlocks it, and then wakes those whose collectives that has ended.
fn within<T>(mut guard: MutexGuard<'_, Option<Queue>>, work: impl FnOnce(&mut Queue) -> T) -> Option<T> {
    let queue = guard.as_mut()?;
    let (result, ended) = (work(queue), std::mem::take(&mut queue.health.ended));
    drop(guard);
    drop(ended);
    Some(result)
}

/// Takes the queue if it is empty, and tells the other ranks.
fn leave(queue: &mut Option<Queue>) -> Option<Queue> {
    queue
        .take_if(|queue| queue.is_empty())
        .inspect(|queue| queue.health.watch.say_farewell(&queue.health.links, queue.next))
}

impl Service for Engine {
    fn poll(&self, now: Instant) -> Option<Instant> {
        if self.waiters.load(SeqCst) > 0 {
            return Some(now + PERIOD);
        }
        let Some(guard) = self.queue.try_lock() else { return Some(now + YIELD_AFTER) };
        let is_urgent = |queue: &Queue| {
            queue.needs_host() || (self.is_awaited.load(SeqCst) && !queue.launched.is_empty())
        };
        let due = within(guard, |queue| {
            if is_urgent(queue) || now >= queue.next_check {
                queue.poll(now);
            }
            self.is_awaited.fetch_and(!queue.launched.is_empty(), SeqCst);
            let quiet = now.saturating_duration_since(queue.health.last_news);
            if is_urgent(queue) { next_look(now, quiet, self.spin) } else { queue.next_check }
        });
        let left = self.is_dropped.load(SeqCst).then(|| leave(&mut *self.queue.try_lock()?)).flatten();
        left.map_or(due, |left| {
            reclaim::defer(move || drop(left));
            None
        })
    }
}

/// A process that exits without dropping its teams has not died: slower ranks can still end the calls that it has ended.
extern "C" fn say_farewells() {
    if process::is_fork() {
        return;
    }
    for engine in Vec::from_iter(ALL.lock().iter().filter_map(Weak::upgrade)) {
        if let Some(queue) = engine.queue.try_lock_for(PERIOD).as_deref_mut().and_then(Option::as_mut) {
            let ended = queue.launched.partition_point(|launched| launched.end.is_over());
            // Their wakers must not run now.
            queue.launched.drain(..ended).for_each(std::mem::forget);
            queue.health.watch.say_farewell(&queue.health.links, queue.unfinished());
        }
    }
}
