//! A plan that has been matched: what it owns, and letting go of each part when no kernel can touch it any more.
//!
//! A peer's region goes when its owner wants it back or is gone. The user's own go when the plan fails or one of them is
//! deregistered. The rest stays until the plan is dropped and its graphs are destroyed.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};

use super::board::Board;
use super::commands::Commands;
use super::link::Link;
use super::matching::{Matched, Message, Window, running};
use super::memory::{Borrowed, Kept, PinnedRegion};
use super::port::Route;
use super::program::{Launches, Program, User};
use super::proxy::{Proxy, Work};
use super::rounds::Rounds;
use super::uses::{Barrier, Uses};
use crate::cuda::plan_abi::{SLOT_BYTES, SLOTS};
use crate::cuda::{CudaError, Device, OwnStream, Stream, is_sticky, keeping_context, reclaim};
use crate::transport::path::Carrier;
use crate::transport::runtime::progress_thread;
use crate::{Endpoint, Error, Refusal, Region, Result, Worker};

/// How long a kernel spins by default where it keeps another process off the GPU.
const TIME_SLICED_TIMEOUT: Duration = Duration::from_secs(2);

/// It makes driver calls, which may block, so it is not the progress thread.
static KEEPER: Rounds = Rounds::new("gpulane-plans");

pub struct Live {
    pub device: &'static Device,
    pub board: Arc<Board>,
    pub launches: Launches,
    pub proxy: Arc<Proxy>,
    pub is_mapped: bool,
    /// Whether its kernels may wait for something that a launch of this process has to do.
    needs_launches: bool,
    is_dropped: Arc<AtomicBool>,
    /// `None` once it has ended.
    owned: Mutex<Option<Owned>>,
}

pub struct Owned {
    pub uses: Uses,
    program: Program,
    /// `None` once the plan has been stopped.
    borrowed: Option<Arc<Borrowed>>,
    /// Each with whether the plan is of no more use without it.
    regions: Vec<(User, PinnedRegion, bool)>,
    /// Those whose closing the GPU has yet to be told of.
    closed: Vec<PinnedRegion>,
    is_doomed: bool,
    retiring: Vec<(Barrier, Box<dyn Send>)>,
    stream: Option<OwnStream>,
    _mailboxes: (Vec<Region<Kept>>, Vec<Kept>),
}

impl Live {
    /// `timeout` is the user's, if there is one.
    pub fn new(
        worker: &Worker,
        matched: Matched,
        borrowed: Arc<Borrowed>,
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
            regions.extend(theirs.map(|region| (User::Message(index), region, is_send)));
            shared.extend(ours);
            pinned.extend(staging.clone());
            links.push(Link::new(port, is_send, shape, route, staging));
        }
        let mut indices = 0..;
        accesses.retain_mut(|access| {
            let user = indices.next().map(User::Access);
            user.zip(access.mapped.take()).map(|(user, region)| regions.push((user, region, true))).is_none()
        });
        let is_only = windows.len() == 1;
        let window = |(index, Window { endpoint, key, mapped })| {
            regions.extend(mapped.map(|region| (User::Window(index), region, is_only)));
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
        let owned = Owned {
            uses: Uses::default(),
            program,
            borrowed: Some(borrowed),
            regions,
            closed: Vec::new(),
            is_doomed: false,
            retiring: Vec::new(),
            stream: None,
            _mailboxes: (shared, pinned),
        };
        let (proxy, owned) = (Arc::new(Proxy::new(work)), Mutex::new(Some(owned)));
        let live =
            Arc::new(Self { device, board, launches, proxy, is_mapped, needs_launches, is_dropped, owned });
        if pauses {
            live.board.watch_pauses(timeout)?;
        }
        let kept = live.clone();
        KEEPER.add(move || running(|| kept.tidy()))?;
        progress_thread::serve(worker.shared(), live.proxy.clone());
        Ok(live)
    }

    /// For as long as the plan has not been dropped.
    pub fn owned(&self) -> parking_lot::MappedMutexGuard<'_, Owned> {
        MutexGuard::map(self.owned.lock(), |owned| {
            owned.as_mut().expect("it ends only after the plan is dropped")
        })
    }

    /// The same for a caller that is about to let kernels use the plan.
    pub fn for_use(&self) -> Result<parking_lot::MappedMutexGuard<'_, Owned>> {
        let mut owned = self.owned();
        self.board.result()?;
        if owned.borrowed.as_ref().is_none_or(|borrowed| borrowed.is_wanted_back()) {
            return Err(deregistered());
        }
        if self.needs_launches && !owned.is_doomed {
            owned.uses.hold_off.get_or_insert_with(reclaim::hold_off);
        }
        Ok(owned)
    }

    /// Lets go of what it can, and says whether anything is left.
    pub fn tidy(&self) -> bool {
        let Some(mut guard) = self.owned.try_lock() else { return true };
        let Some(owned) = guard.as_mut() else { return false };
        let is_dropped = self.is_dropped.load(SeqCst);
        if (is_dropped || owned.uses.hold_off.is_some()) && owned.uses.are_over() {
            owned.uses.hold_off = None;
            if is_dropped && self.proxy.is_idle() {
                self.proxy.end();
                keeping_context(|| *guard = None);
                return false;
            }
        }
        if let Err(error) = self.close_what_has_ended(owned) {
            tracing::debug!(%error, "cannot update a plan on its GPU");
        }
        let Owned { retiring, uses, .. } = owned;
        keeping_context(|| retiring.retain_mut(|(barrier, _)| !barrier.has_passed(uses)));
        true
    }

    /// If it fails, the next call tries again.
    fn close_what_has_ended(&self, owned: &mut Owned) -> Result<(), CudaError> {
        // Nothing runs on a GPU that has faulted.
        let told = |result: Result<(), CudaError>| {
            result.or_else(|error| if is_sticky(&error) { Ok(()) } else { Err(error) })
        };
        let Some(borrowed) = &owned.borrowed else { return Ok(()) };
        if borrowed.is_wanted_back()
            && owned.uses.events().iter().all(|event| event.is_over())
            && self.proxy.is_idle()
        {
            self.proxy.end();
            self.board.fail(deregistered());
        }
        if self.board.has_failed() {
            told(owned.program.stop(self.board.words().failed.load(SeqCst)))?;
            let all = (
                owned.borrowed.take(),
                std::mem::take(&mut owned.regions),
                std::mem::take(&mut owned.closed),
            );
            (owned.is_doomed, owned.uses.hold_off) = (true, None);
            owned.retiring.push((owned.uses.barrier(self.device), Box::new(all)));
            return Ok(());
        }
        for (user, region, is_vital) in owned.regions.extract_if(.., |(_, region, _)| region.end().is_some())
        {
            let error = match (user, region.end().unwrap_or(Error::Closed)) {
                // A mailbox goes with its plan.
                (User::Message(_), Error::Refused(Refusal::UnknownKey)) => Error::Closed,
                (_, error) => error,
            };
            owned.program.close(user, self.board.code_for(error));
            owned.closed.push(region);
            owned.is_doomed |= is_vital;
        }
        if !owned.closed.is_empty() {
            told(owned.program.upload())?;
            owned.uses.hold_off.take_if(|_| owned.is_doomed);
            owned
                .retiring
                .push((owned.uses.barrier(self.device), Box::new(std::mem::take(&mut owned.closed))));
        }
        Ok(())
    }
}

impl Owned {
    /// The stream for starts from the host.
    pub fn own_stream(&mut self, device: &'static Device) -> Result<Stream> {
        let own = self.stream.take().map_or_else(|| OwnStream::take(device), Ok)?;
        Ok(self.stream.insert(own).stream())
    }
}

fn deregistered() -> Error {
    Error::invalid("a region of the plan has been deregistered")
}
