//! A plan that has been matched, from the set-up of its parts to their end.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Once, Weak};
use std::time::{Duration, Instant};

use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};

use super::board::Board;
use super::commands::Commands;
use super::link::Link;
use super::matching::{Matched, Message, Window};
use super::memory::Borrowed;
use super::owned::{Foreign, Owned};
use super::port::Route;
use super::program::{Launches, Program};
use super::proxy::{Proxy, Work};
use super::rounds::{PERIOD, Rounds};
use super::tasks::User;
use crate::cuda::plan_abi::{SLOT_BYTES, SLOTS};
use crate::cuda::{Device, OwnStream, keeping_context, reclaim};
use crate::memory::Kept;
use crate::transport::path::Carrier;
use crate::transport::runtime::progress_thread;
use crate::{Endpoint, Result, Worker, process};

/// How long a kernel spins by default where it keeps another process off the GPU.
const TIME_SLICED_TIMEOUT: Duration = Duration::from_secs(2);

/// It makes driver calls, which may block, so it is not the progress thread.
static KEEPER: Rounds = Rounds::new("gpulane-plans", process::running);
static ALL: Mutex<Vec<Weak<Live>>> = Mutex::new(Vec::new());

pub struct Live {
    pub device: &'static Device,
    pub board: Arc<Board>,
    pub launches: Launches,
    pub proxy: Arc<Proxy>,
    pub is_mapped: bool,
    /// It is gone once no kernel can touch the user's regions.
    pub borrowed: Weak<Borrowed>,
    /// Whether its kernels may wait for something that a launch of this process has to do.
    needs_launches: bool,
    /// Set when the keeper has found it locked. A loop of starts would keep it so, and does the keeper's work instead.
    was_missed: AtomicBool,
    is_dropped: Arc<AtomicBool>,
    /// `None` once it has ended.
    owned: Mutex<Option<Owned>>,
}

impl Live {
    /// `timeout` is the user's, if there is one.
    pub fn new(
        worker: &Worker,
        matched: Matched,
        borrowed: Arc<Borrowed>,
        stream: Option<OwnStream>,
        timeout: Option<Duration>,
        is_dropped: Arc<AtomicBool>,
    ) -> Result<Arc<Self>> {
        let (device, default) = (worker.context().device()?, worker.shared().info.config.stream_timeout);
        let spin_default = if matched.is_time_sliced { default.min(TIME_SLICED_TIMEOUT) } else { default };
        let (spin_timeout, timeout) = (timeout.unwrap_or(spin_default), timeout.unwrap_or(default));
        let (board, has_commands) =
            (Board::new(device)?, matched.windows.iter().any(|window| window.mapped.is_none()));
        let slots = has_commands.then(|| Kept::pinned(device, SLOTS * SLOT_BYTES)).transpose()?;
        let (program, launches) =
            Program::new(worker.context(), &matched, &board, slots.as_ref(), spin_timeout)?;

        let Matched { messages, mut accesses, windows, .. } = matched;
        let is_served = has_commands || accesses.iter().any(|access| access.mapped.is_none());
        let is_mapped = !is_served && messages.iter().all(|message| message.route != Route::Staged);
        let is_here = |peer: &Endpoint| peer.path().carrier == Carrier::Process;
        let needs_launches = is_served
            || messages.iter().any(|message| message.follows_served || is_here(&message.port.endpoint))
            || windows.iter().any(|window| is_here(&window.endpoint) || worker.regions().has_unmappable());

        let (mut regions, mut links, mut shared, mut pinned) =
            (Vec::new(), Vec::new(), Vec::new(), Vec::from_iter(slots.clone()));
        for (index, Message { port, is_send, shape, route, ours, theirs, staging, .. }) in
            messages.into_iter().enumerate()
        {
            regions.extend(theirs.map(|region| (User::Message(index), region)));
            shared.extend(ours);
            pinned.extend(staging.clone());
            links.push(Link::new(port, is_send, shape, route, staging));
        }
        let mut indices = 0..;
        accesses.retain_mut(|access| {
            let user = indices.next().map(User::Access);
            user.zip(access.mapped.take()).map(|(user, region)| regions.push((user, region))).is_none()
        });
        let window = |(index, Window { endpoint, key, mapped })| {
            regions.extend(mapped.map(|region| (User::Window(index), region)));
            (endpoint, key)
        };
        let (windows, pauses) = (windows.into_iter().enumerate().map(window).collect(), launches.pauses);
        let commands = slots.map(Commands::new);
        let work = Work {
            worker: worker.clone(),
            board: board.clone(),
            links,
            accesses,
            windows,
            commands,
            pauses,
            timeout,
        };
        let (borrowed, ours) = (Arc::downgrade(&borrowed), Some(borrowed));
        let owned = Owned::new(device, program, Foreign { ours, theirs: regions }, (shared, pinned), stream);
        let (proxy, owned) = (Arc::new(Proxy::new(work)), Mutex::new(Some(owned)));
        let live = Arc::new(Self {
            device,
            board,
            launches,
            proxy,
            is_mapped,
            borrowed,
            needs_launches,
            was_missed: false.into(),
            is_dropped,
            owned,
        });
        if pauses {
            live.board.watch_pauses(timeout)?;
        }
        let kept = live.clone();
        KEEPER.add(move || {
            // A user's thread may keep the lock for as long as a launch blocks.
            let owned = kept.owned.try_lock();
            kept.was_missed.store(owned.is_none(), SeqCst);
            owned.is_none_or(|mut owned| kept.tidy(&mut owned))
        })?;
        progress_thread::serve(worker.shared(), live.proxy.clone());
        list(&live);
        Ok(live)
    }

    /// For as long as the plan has not been dropped.
    pub fn owned(&self) -> MappedMutexGuard<'_, Owned> {
        MutexGuard::map(self.owned.lock(), |owned| {
            owned.as_mut().expect("it ends only after the plan is dropped")
        })
    }

    /// The same for a caller that is about to let kernels use the plan. gpulane's frees are put off from now on, as one
    /// would wait for those kernels and block the transfers that their peers may be waiting for.
    pub fn for_use(&self) -> Result<MappedMutexGuard<'_, Owned>> {
        let_chores_run();
        let mut owned = self.owned();
        if self.was_missed.swap(false, SeqCst) {
            keeping_context(|| owned.release(&self.board, &self.proxy));
        }
        self.board.result().and_then(|()| owned.check_regions())?;
        owned.uses.hold_off();
        Ok(owned)
    }

    /// Stops putting frees off, unless work is queued or a graph could need our launches. Other graphs must not keep memory
    /// from being freed for as long as they live.
    fn relax(&self, owned: &mut Owned) {
        owned.uses.relax(self.needs_launches && !self.board.has_failed());
    }

    /// For when the plan has been dropped. If nothing uses it, it ends here and not in the background.
    pub fn tidy_now(&self) {
        self.tidy(&mut self.owned.lock());
    }

    /// Lets go of what it can, and says whether anything is left.
    fn tidy(&self, left: &mut Option<Owned>) -> bool {
        let Some(owned) = left else { return false };
        if self.is_dropped.load(SeqCst) && owned.uses.are_over() && self.proxy.is_idle() {
            self.proxy.end();
            keeping_context(|| *left = None);
            return false;
        }
        self.relax(owned);
        keeping_context(|| owned.release(&self.board, &self.proxy));
        true
    }
}

fn list(live: &Arc<Live>) {
    static AT_EXIT: Once = Once::new();
    AT_EXIT.call_once(|| process::at_exit(await_dropped));
    let mut all = ALL.lock();
    all.retain(|other| other.strong_count() > 0);
    all.push(Arc::downgrade(live));
}

fn all() -> Vec<Arc<Live>> {
    ALL.lock().iter().filter_map(Weak::upgrade).collect()
}

/// A new plan's stream for starts from the host. Making one can wait for the whole GPU, and so for the other end of a start.
/// Hence it is made with the plan, unless work may be waiting even now: then the first such start gets one.
pub fn stream_unless_any_waits(device: &'static Device) -> Option<OwnStream> {
    let is_quiet = |live: &Arc<Live>| {
        let Some(mut owned) = live.owned.try_lock_for(PERIOD) else { return false };
        owned.as_mut().is_none_or(|owned| {
            live.relax(owned);
            !owned.uses.has_tokens()
        })
    };
    all().iter().all(is_quiet).then(|| reclaim::try_run(|| OwnStream::take(device).ok()))??
}

/// A loop that starts plans again as soon as they end would put frees off for ever. So now and then, if there are any and
/// no plan is busy, they run first.
fn let_chores_run() {
    static LAST: Mutex<Option<Instant>> = Mutex::new(None);
    if !reclaim::is_held_off() {
        return;
    }
    let mut last = LAST.lock();
    if last.is_none_or(|last| last.elapsed() > PERIOD) {
        *last = Some(Instant::now());
        drop(last);
        for live in all() {
            live.owned
                .try_lock()
                .iter_mut()
                .filter_map(|owned| owned.as_mut())
                .for_each(|owned| live.relax(owned));
        }
        reclaim::catch_up();
    }
}

/// The driver releases a graph's hold on a plan a moment after the graph is destroyed. Until the plan has ended it keeps its
/// worker, whose peers would take an exit for a death. This runs before the handler that stops our threads.
extern "C" fn await_dropped() {
    let deadline = Instant::now() + 5 * PERIOD;
    let is_ending = |live: &Arc<Live>| {
        live.is_dropped.load(SeqCst) && live.owned.try_lock().is_none_or(|owned| owned.is_some())
    };
    while !process::is_fork() && all().iter().any(is_ending) && Instant::now() < deadline {
        std::thread::sleep(PERIOD / 10);
    }
}
