//! The process's one background thread. It watches every descriptor, and progresses the workers that nobody polls.

use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::shared::Shared;
use crate::transport::core::{Rest, TICK};
use crate::transport::protocol::WorkerId;
use crate::transport::signal::Poller;
use crate::{Error, Result, process};

/// A worker is taken over once its user has left it alone for this long.
const TAKEOVER: Duration = Duration::from_millis(1);
/// How long to poll for more frames before asking to be woken, which costs both sides a system call.
const LINGER: Duration = Duration::from_micros(100);
/// Between looks at a GPU or a peer that is taking long: an eighth of the time so far, within these bounds.
const BACKOFF: [Duration; 2] = [Duration::from_micros(50), Duration::from_millis(2)];
const ROUNDS_PER_VISIT: usize = 16;

/// Work that is polled beside the workers, such as a plan's.
pub(crate) trait Service: Send + Sync {
    /// Returns when it wants the next call at the latest, or `None` if it has ended.
    fn poll(&self, now: Instant) -> Option<Instant>;
}

/// When to look again at what gives no signal, and has had no news for the time `quiet`.
pub(crate) fn next_look(now: Instant, quiet: Duration, spin: Duration) -> Instant {
    if quiet < spin { now } else { now + (quiet / 8).clamp(BACKOFF[0], BACKOFF[1]) }
}

struct Registry {
    workers: Vec<Weak<Shared>>,
    newcomers: Vec<Arc<Shared>>,
    new_services: Vec<Arc<dyn Service>>,
    started: bool,
}

static REGISTRY: Mutex<Registry> = Mutex::new(Registry {
    workers: Vec::new(),
    newcomers: Vec::new(),
    new_services: Vec::new(),
    started: false,
});

pub(crate) fn adopt(worker: &Arc<Shared>) -> Result<()> {
    let (poller, mut registry) = (Poller::get()?, REGISTRY.lock());
    if !registry.started {
        let thread = std::thread::Builder::new().name("gpulane-progress".into());
        thread.spawn(|| run(poller)).map_err(|cause| Error::io("start the progress thread", cause))?;
        registry.started = true;
    }
    registry.workers.retain(|known| known.strong_count() > 0);
    registry.workers.push(Arc::downgrade(worker));
    registry.newcomers.push(worker.clone());
    worker.signal.kick();
    Ok(())
}

/// Has the thread poll `service`, which uses `worker`.
pub(crate) fn serve(worker: &Shared, service: Arc<dyn Service>) {
    REGISTRY.lock().new_services.push(service);
    worker.signal.kick();
}

fn workers() -> Vec<Arc<Shared>> {
    REGISTRY.lock().workers.iter().filter_map(Weak::upgrade).collect()
}

pub(crate) fn find(id: WorkerId) -> Option<Arc<Shared>> {
    workers().into_iter().find(|worker| worker.address.worker() == id)
}

/// Progresses every worker of this process once, and says whether any had something to do.
pub fn progress_all() -> bool {
    !process::is_fork() && workers().iter().fold(false, |busy, worker| busy | worker.help())
}

fn run(poller: &Poller) {
    let (mut schedules, mut services) = (Vec::<WorkerSchedule>::new(), Vec::new());
    loop {
        schedules.extend(REGISTRY.lock().newcomers.drain(..).map(WorkerSchedule::new));
        services.append(&mut REGISTRY.lock().new_services);
        let running = process::running();
        let now = Instant::now();
        let mut next = schedules.iter_mut().filter_map(|schedule| schedule.visit(now)).min();
        services.retain(|service| {
            service.poll(now).map(|due| next = Some(next.map_or(due, |next| next.min(due)))).is_some()
        });
        schedules.retain(|schedule| !schedule.finished);
        drop(running);
        let timeout = next.map(|next| next.saturating_duration_since(now));
        if timeout == Some(Duration::ZERO) {
            std::thread::yield_now();
        }
        poller.wait(timeout, |key, descriptor| {
            let find = |schedules: &[WorkerSchedule]| {
                schedules.iter().position(|schedule| schedule.worker.signal.key == key)
            };
            if find(&schedules).is_none() {
                schedules.extend(REGISTRY.lock().newcomers.drain(..).map(WorkerSchedule::new));
            }
            if let Some(index) = find(&schedules) {
                schedules[index].worker.signal.raise(Some(descriptor));
            }
        });
    }
}

/// When the progress thread next looks at one worker.
struct WorkerSchedule {
    worker: Arc<Shared>,
    /// When to look again, short of a kick.
    due: Option<Instant>,
    /// Until then the worker is left to its user.
    users_until: Instant,
    last_work: Instant,
    last_tick: Instant,
    finished: bool,
}

impl WorkerSchedule {
    fn new(worker: Arc<Shared>) -> Self {
        let now = Instant::now();
        Self { worker, due: Some(now), users_until: now, last_work: now, last_tick: now, finished: false }
    }

    /// Returns when it wants the next visit.
    fn visit(&mut self, now: Instant) -> Option<Instant> {
        let signal = &self.worker.signal;
        if signal.take_kick() {
            self.last_work = now;
        } else if self.due.is_none_or(|due| now < due) {
            return self.due;
        }
        if now >= self.last_tick + TICK / 2 {
            self.last_tick = now;
            signal.raise_quietly();
        }
        self.due = self.leave_to_user(now).unwrap_or_else(|| self.drive(now));
        self.due
    }

    /// When to look again, if it is not ours to drive now.
    fn leave_to_user(&mut self, now: Instant) -> Option<Option<Instant>> {
        let worker = &*self.worker;
        let (wanted, spinning) =
            (worker.wanted.load(Ordering::SeqCst), worker.spinners.load(Ordering::SeqCst) > 0);
        if wanted && !spinning {
            return None;
        }
        if !worker.info.config.progress_thread {
            // Its user makes all progress, and only needs the signal to be raised for the periodic work.
            return Some(Some(now + TICK));
        }
        if now < self.users_until {
            return Some(Some(self.users_until));
        }
        let polled = worker.polled.swap(false, Ordering::Relaxed) || spinning;
        if !worker.touched.swap(false, Ordering::Relaxed) && !polled {
            return None;
        }
        // A user who posts and never polls must not starve the transfers.
        if !polled && let Some(mut state) = worker.try_lock(false) {
            (0..ROUNDS_PER_VISIT).all(|_| state.progress());
        }
        self.users_until = now + TAKEOVER;
        Some(Some(self.users_until))
    }

    /// Progresses a worker that no user polls, and returns when to look at it again.
    fn drive(&mut self, now: Instant) -> Option<Instant> {
        let Some(mut state) = self.worker.try_lock(false) else {
            return Some(now + BACKOFF[0].min((now - self.last_work) / 8));
        };
        state.set_armed(false);
        if state.progress() {
            (0..ROUNDS_PER_VISIT).all(|_| state.progress());
            self.last_work = now;
        }
        self.finished = state.is_finished();
        let (quiet, spin) = (now - self.last_work, self.worker.info.config.spin);
        if quiet.is_zero() || quiet < LINGER.min(spin) {
            return Some(now);
        }
        match state.rest() {
            Rest::Poll => Some(next_look(now, quiet, spin)),
            Rest::Sleep(until) => {
                state.set_armed(true);
                until.map(|until| until.max(now + BACKOFF[0]))
            }
        }
    }
}
