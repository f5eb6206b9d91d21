//! The copy engine: gathers whatever is pending into few launches, and reports what has ended.

use std::collections::VecDeque;

use super::batch::{Batch, Pieces};
use super::device::Device;
use super::driver::{CudaError, has_ended};
use super::health::Health;
use super::kernels::{AtomicEntry, Kernels, Piece};
use super::queue::{DEPTH, Queue, TABLE_BYTES};
use super::resident::Resident;
use super::via::Via;
use super::warm_up::warm_up_later;

/// While the GPU is busy with a launch, new copies are held back until there are this many, or this many bytes. A
/// launch takes 4 µs of CPU time, whatever it holds.
const GATHER_COPIES: usize = 128;
const GATHER_BYTES: u64 = 4 << 20;
/// Replaces `GATHER_BYTES` while two or more launches are in flight. The GPU is then the bottleneck, and it loses time
/// between launches, so larger ones pay.
const BACKED_UP_BYTES: u64 = 128 << 20;
/// The most copies in a [`GpuWork::Run`].
pub(crate) const LONGEST_RUN: usize = 32;
/// About how many times longer a byte takes over PCIe than within a GPU.
const HOST_SLOWNESS: u64 = 64;
/// Empty polls between two checks for a GPU fault, which leaves the flag unwritten.
const POLLS_PER_CHECK: u32 = 2048;

/// What an [`Engine`] can be given.
pub(crate) enum GpuWork {
    One(Piece, Via),
    /// Small copies within the GPU that share a token and a launch. See [`Engine::join`].
    Run(Vec<Piece>),
    Many(Box<dyn Pieces>, Via),
    Atomic(AtomicEntry),
}

/// Work that has been launched, and has yet to be reported.
struct Flight {
    sequence: u32,
    /// Where an atomic leaves its result, or 0.
    result_at: u64,
    error: Option<Box<CudaError>>,
}

/// Runs copies and atomics on one GPU.
///
/// The caller gives a token `T` with each, and [`take_ended`](Self::take_ended) returns it once the GPU no longer touches
/// that memory. Tokens come back in the order in which they were given.
pub(crate) struct Engine<T> {
    pub device: &'static Device,
    /// `None` until the first launch.
    queue: Option<Queue>,
    use_kernel: bool,
    use_resident: bool,
    /// Whether the latest launch was a command to the resident kernel. No other follows until that has ended.
    is_on_resident: bool,
    /// Those of `flights`, and then those of `pending`.
    tokens: VecDeque<T>,
    pending: VecDeque<GpuWork>,
    /// The copies of pending runs, beyond the first of each.
    joined: usize,
    /// How many were pending at the last [`awaits_more`](Self::awaits_more).
    awaited: usize,
    /// The weight of the pending copies: their bytes, scaled by how slowly those move.
    gathered: u64,
    /// A list of pieces can span several launches. This is the error of an earlier launch of the list that is first in
    /// `pending`.
    partial_error: Option<CudaError>,
    flights: VecDeque<Flight>,
    batch: Batch,
    empty_polls: u32,
    health: Health,
}

impl<T> Engine<T> {
    pub fn new(device: &'static Device, use_kernel: bool) -> Self {
        Self {
            device,
            queue: None,
            use_kernel,
            use_resident: false,
            is_on_resident: false,
            tokens: VecDeque::new(),
            pending: VecDeque::new(),
            joined: 0,
            awaited: 0,
            gathered: 0,
            partial_error: None,
            flights: VecDeque::new(),
            batch: Batch::default(),
            empty_polls: 0,
            health: Health::default(),
        }
    }

    /// Whether lone small copies go to a [`Resident`] kernel.
    pub fn with_resident(mut self, is_on: bool) -> Self {
        self.use_resident = is_on && self.use_kernel;
        self
    }

    /// # Safety
    /// Both ranges are as `via` says, and stay valid until `token` comes back.
    #[inline(always)]
    pub unsafe fn copy(&mut self, piece: Piece, via: Via, token: T) {
        let weight = piece.len.min(GATHER_BYTES) * if via.is_between_gpus() { 1 } else { HOST_SLOWNESS };
        // A copy that is worth a launch by itself counts enough to start one, however busy the GPU is.
        self.gathered += if weight < GATHER_BYTES { weight } else { BACKED_UP_BYTES };
        self.pending.push_back(GpuWork::One(piece, via));
        self.tokens.push_back(token);
    }

    /// Adds a copy within the GPU to the latest work, if both are small and that is still pending, and says whether it did.
    /// This takes a fraction of the time of a copy with a token of its own.
    ///
    /// # Safety
    /// Both ranges stay valid until the [last token](Self::last_token) comes back.
    #[inline(always)]
    pub unsafe fn join(&mut self, Piece { src, dst, len }: Piece) -> bool {
        let Some(last) = self.pending.back_mut().filter(|_| self.use_kernel && len < GATHER_BYTES) else {
            return false;
        };
        if let GpuWork::One(first @ Piece { len: ..GATHER_BYTES, .. }, Via::Device) = *last {
            let mut run = Vec::with_capacity(LONGEST_RUN);
            run.push(first);
            *last = GpuWork::Run(run);
        }
        match last {
            GpuWork::Run(run) if run.len() < LONGEST_RUN => run.push(Piece { src, dst, len }),
            _ => return false,
        }
        (self.joined, self.gathered) = (self.joined + 1, self.gathered + len);
        true
    }

    /// # Safety
    /// As [`copy`](Self::copy), for every piece. An atomic's word is aligned memory of this GPU, and stays valid as long.
    pub unsafe fn add(&mut self, work: GpuWork, token: T) {
        match work {
            // SAFETY: the caller vouches for the ranges.
            GpuWork::One(piece, via) => return unsafe { self.copy(piece, via, token) },
            GpuWork::Run(_) => unreachable!("only `join` makes one"),
            GpuWork::Many(..) => self.gathered = BACKED_UP_BYTES,
            GpuWork::Atomic(_) => {}
        }
        self.pending.push_back(work);
        self.tokens.push_back(token);
    }

    /// The token of the latest work, unless that has been returned.
    #[inline(always)]
    pub fn last_token(&mut self) -> Option<&mut T> {
        self.tokens.back_mut()
    }

    #[inline]
    pub fn is_idle(&self) -> bool {
        self.pending.is_empty() && self.flights.is_empty()
    }

    /// Whether to put off the launch, for a caller that may have more work at once. That lasts only while more does come.
    #[inline]
    pub fn awaits_more(&mut self) -> bool {
        let copies = self.pending_copies();
        copies > std::mem::replace(&mut self.awaited, copies) && !self.has_gathered_enough()
    }

    #[inline]
    fn pending_copies(&self) -> usize {
        self.pending.len() + self.joined
    }

    /// Launches now if the GPU has nothing of ours. Otherwise the work gathers until the next [`flush`](Self::flush).
    #[inline]
    pub fn start_if_idle(&mut self) {
        if self.flights.is_empty() && self.pending_copies() == 1 {
            self.flush();
        }
    }

    /// Launches one batch of the pending work, if the GPU is idle or it is worth a launch, and says whether it did.
    #[inline]
    pub fn flush(&mut self) -> bool {
        !self.pending.is_empty() && (self.flights.is_empty() || self.has_gathered_enough()) && self.launch()
    }

    #[inline]
    fn has_gathered_enough(&self) -> bool {
        let ends = self.flights.front().zip(self.flights.back());
        let is_backed_up = ends.is_some_and(|(first, last)| first.sequence != last.sequence);
        self.pending_copies() >= GATHER_COPIES
            || self.gathered >= if is_backed_up { BACKED_UP_BYTES } else { GATHER_BYTES }
    }

    /// Gives the pending work to the resident kernel, or waits for that. `None` if it is for an ordinary launch.
    fn post_to_resident(&mut self) -> Option<bool> {
        let (is_lone, device) = (self.flights.is_empty() && self.pending_copies() == 1, self.device);
        let queue = self.queue.as_mut()?;
        if self.is_on_resident && queue.finished() != queue.issued {
            return Some(false);
        }
        self.is_on_resident = false;
        let piece = match self.pending.front() {
            Some(&GpuWork::One(piece, via)) if is_lone && Resident::takes(device, piece, via) => piece,
            _ => {
                queue.resident.iter_mut().for_each(Resident::dismiss);
                return None;
            }
        };
        if queue.resident.is_none() {
            queue.resident = device.hold_off_drains().and_then(|_no_drains| Resident::new(device).ok());
        }
        let sequence = queue.signal().sequence;
        // SAFETY: nothing is in flight, and the caller of `copy` vouches for the ranges.
        unsafe { queue.resident.as_mut()?.post(piece, sequence) };
        (queue.issued, self.is_on_resident, self.gathered, self.awaited) = (sequence, true, 0, 0);
        self.land_front(sequence, 0);
        self.tend_resident();
        Some(true)
    }

    /// Launches the resident kernel, if its command is waiting for that.
    #[inline]
    fn tend_resident(&mut self) {
        let Some(queue) = self.queue.as_mut().filter(|queue| queue.finished() != queue.issued) else {
            return;
        };
        let signal = queue.signal();
        if let Some(resident) = queue.resident.as_mut().filter(|resident| resident.needs_launch())
            && let Some(_no_drains) = self.device.hold_off_drains()
            && let Err(error) = self.device.enter().and_then(|_current| resident.launch(self.device, signal))
        {
            queue.give_up();
            self.fail_from(0, &error);
        }
    }

    fn launch(&mut self) -> bool {
        if let Some(launched) = self.use_resident.then(|| self.post_to_resident()).flatten() {
            return launched;
        }
        let Some(_no_drains) = self.device.hold_off_drains() else { return false };
        let Some(mut queue) = self.queue.take().or_else(|| self.first_queue()) else { return true };
        // A table is free once its launch has ended and its results are read.
        let reported = self.flights.front().map_or(queue.issued, |flight| flight.sequence.wrapping_sub(1));
        let room = [reported, queue.finished()].iter().all(|&done| queue.issued.wrapping_sub(done) < DEPTH);
        // If the context cannot be entered, earlier launches may still run, so only a fault fails them.
        let current = room.then(|| self.device.enter());
        let room = current.as_ref().is_some_and(|current| {
            self.health.judge(current.as_ref().map(|_| true).map_err(Clone::clone)) != Ok(false)
        });
        if let Some(current) = current.filter(|_| room) {
            let (first, waiting) = (self.flights.len(), self.pending.len());
            let earlier_error = self.partial_error.clone();
            let result = current.and_then(|_current| match self.pending.front() {
                Some(GpuWork::Atomic(_)) => self.launch_atomics(&mut queue),
                _ => self.launch_copies(&mut queue),
            });
            queue.issued = queue.issued.wrapping_add(1);
            if let Some(flight) = self.flights.get_mut(first) {
                (flight.error, self.partial_error) = (earlier_error.map(Box::new), None);
            }
            if let Err(error) = result {
                // The first pending copy may have lost pieces to this batch.
                let partial = matches!(self.pending.front(), Some(GpuWork::Many(..)));
                if partial || self.pending.len() == waiting {
                    self.land_front(queue.issued, 0);
                    self.partial_error = None;
                }
                self.fail_from(first, &error);
                // Parts of the batch may be running, so its failure is reported once the stream has passed them.
                self.check_stream(&queue);
            }
        }
        if self.pending.is_empty() {
            (self.gathered, self.awaited) = (0, 0);
        }
        self.queue = Some(queue);
        room
    }

    /// Takes the queue for the first launch. If none can be made, all pending work fails with that error.
    #[cold]
    fn first_queue(&mut self) -> Option<Queue> {
        if !self.flights.is_empty() {
            // Earlier work has failed for the same reason, and has yet to be reported.
            return None;
        }
        let queue = self.device.enter().and_then(|_current| Queue::take(self.device));
        if let Err(error) = &queue {
            (0..self.pending.len()).for_each(|_| self.land_front(0, 0));
            self.fail_from(0, error);
        }
        queue.ok()
    }

    /// Moves the first pending work to `flights`, as part of the launch `sequence`.
    #[inline(always)]
    fn land_front(&mut self, sequence: u32, result_at: u64) {
        if let Some(work) = self.pending.pop_front() {
            if let GpuWork::Run(run) = work {
                self.joined -= run.len() - 1;
            }
            self.flights.push_back(Flight { sequence, result_at, error: None });
        }
    }

    fn fail_from(&mut self, first: usize, error: &CudaError) {
        for flight in self.flights.range_mut(first..) {
            flight.error.get_or_insert_with(|| Box::new(error.clone()));
        }
    }

    fn launch_atomics(&mut self, queue: &mut Queue) -> Result<(), CudaError> {
        let (kernels, list, signal) = (Kernels::of(self.device)?, queue.table(self.device)?, queue.signal());
        let mut count = 0;
        while let Some(&GpuWork::Atomic(entry)) = self.pending.front()
            && count < TABLE_BYTES / size_of::<AtomicEntry>()
        {
            let place = (list as *mut AtomicEntry).wrapping_add(count);
            // SAFETY: the place is inside a table that no launch uses.
            unsafe { place.write(entry) };
            self.land_front(signal.sequence, place as u64 + std::mem::offset_of!(AtomicEntry, value) as u64);
            count += 1;
        }
        // SAFETY: the callers of `add` vouch for the words.
        unsafe { kernels.atomics(self.device, list, count as u32, signal) }
    }

    fn launch_copies(&mut self, queue: &mut Queue) -> Result<(), CudaError> {
        let (device, signal) = (self.device, queue.signal());
        let mut batch = std::mem::take(&mut self.batch);
        batch.clear();
        let (lone, has_kernels) = (self.pending_copies() <= 2, Kernels::are_loaded(device));
        while let Some(work) = self.pending.front_mut() {
            let use_kernel = self.use_kernel && has_kernels;
            let whole = match work {
                GpuWork::Atomic(_) => break,
                _ if batch.is_full() => break,
                &mut GpuWork::One(piece, via) => {
                    // With few copies pending, one to or from the host is as quick on the GPU's DMA engines, where it
                    // takes no SMs from the program's kernels.
                    let use_kernel = use_kernel && (via.is_between_gpus() || !lone);
                    // SAFETY: the caller of `copy` vouches for the ranges.
                    unsafe { batch.add(device, queue, piece, via, use_kernel) }.map(|()| true)?
                }
                GpuWork::Run(run) if !batch.has_room_for(run.len(), use_kernel) => break,
                GpuWork::Run(run) => {
                    // SAFETY: the callers of `copy` and `join` vouch for the ranges.
                    unsafe { batch.add_run(device, queue, run, use_kernel) }.map(|()| true)?
                }
                GpuWork::Many(pieces, via) => {
                    let below = batch.kernel_below(*via, use_kernel);
                    match pieces.as_strided().filter(|copy| copy.suits_kernel(below)) {
                        // It takes a launch of its own.
                        Some(_) if !batch.is_empty() => break,
                        Some(copy) => {
                            self.batch = batch;
                            // SAFETY: the caller of `add` vouches for the ranges, and `launch` has found the table free.
                            let launched = unsafe { copy.launch(device, queue) }?;
                            pieces.pass(launched);
                            if pieces.has_ended() {
                                self.land_front(signal.sequence, 0);
                            }
                            return Ok(());
                        }
                        // SAFETY: the caller of `add` vouches for the ranges.
                        None => unsafe { batch.add_list(device, queue, &mut **pieces, *via, use_kernel)? },
                    }
                }
            };
            if whole {
                self.land_front(signal.sequence, 0);
            }
        }
        let result = batch.launch(device, queue);
        self.batch = batch;
        if self.use_kernel && !has_kernels {
            warm_up_later(device);
        }
        result
    }

    /// Launches the one piece of work that was queued, and waits for it.
    pub fn finish(mut self) -> Result<u64, CudaError> {
        crate::may_block::check("waiting for a copy");
        loop {
            self.flush();
            match self.has_ended().then(|| self.take_ended()).flatten() {
                Some((_, result)) => return result,
                None => std::thread::yield_now(),
            }
        }
    }

    /// Whether the oldest work has ended.
    #[inline(always)]
    pub fn has_ended(&mut self) -> bool {
        if self.is_on_resident {
            self.tend_resident();
        }
        let Some(flight) = self.flights.front() else { return false };
        let is_running = |queue: &Queue| (queue.finished().wrapping_sub(flight.sequence) as i32) < 0;
        let has_ended = !self.queue.as_ref().is_some_and(is_running);
        self.empty_polls = if has_ended { 0 } else { self.empty_polls + 1 };
        if self.empty_polls >= POLLS_PER_CHECK {
            self.check_health();
        }
        has_ended
    }

    /// The token of the work that [has ended](Self::has_ended), with an atomic's result.
    #[inline(always)]
    pub fn take_ended(&mut self) -> Option<(T, Result<u64, CudaError>)> {
        let flight = self.flights.pop_front()?;
        let value = match flight.result_at {
            0 => 0,
            // SAFETY: the place is inside a table that is not reused until this flight is gone.
            place => unsafe { (place as *const u64).read_volatile() },
        };
        Some((self.tokens.pop_front()?, flight.error.map_or(Ok(value), |error| Err(*error))))
    }

    /// Fails what is in flight if the GPU has faulted.
    #[cold]
    pub fn check_health(&mut self) {
        self.empty_polls = 0;
        if let Some(queue) = self.queue.take() {
            if queue.finished() != queue.issued {
                self.check_stream(&queue);
            }
            self.queue = Some(queue);
        }
    }

    fn check_stream(&mut self, queue: &Queue) {
        // SAFETY: the stream is ours.
        let query = |_current| has_ended(unsafe { self.device.driver.cuStreamQuery(queue.stream) });
        let is_idle = self.health.judge(self.device.enter().and_then(query));
        if is_idle == Ok(true) && !self.is_on_resident {
            // A launch that failed has written no flag. A resident kernel that has left is launched again instead.
            queue.give_up();
        } else if let Err(error) = is_idle {
            let finished = queue.finished();
            let ended =
                self.flights.iter().take_while(|flight| finished.wrapping_sub(flight.sequence) as i32 >= 0);
            self.fail_from(ended.count(), &error);
            if matches!(self.pending.front(), Some(GpuWork::Many(..))) {
                self.partial_error = Some(error);
            }
            queue.give_up();
        }
    }
}

impl<T> Drop for Engine<T> {
    fn drop(&mut self) {
        if let Some(queue) = self.queue.take().filter(|_| self.is_idle()) {
            queue.give_back(self.device);
        }
    }
}
