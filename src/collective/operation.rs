//! A collective that has been started: its result, and what keeps its memory for as long as anything can touch that.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use cudarc::driver::CudaStream;
use futures_util::task::AtomicWaker;
use parking_lot::Mutex;

use super::buffers::{Owner, Side};
use super::engine::Engine;

use crate::memory::{Borrower, Kept, Lender, RegionHold, Span, drop_later};
use crate::transport::for_teams::deadline_after;
use crate::{Error, Result};

/// How long the end of a scope waits for a collective that uses its loans, as it does for a receive.
const SCOPE_GRACE: Duration = Duration::from_millis(80);

/// How to drop the owner of a side, if the memory goes with it.
type Disposal = Option<(Span, Option<Arc<CudaStream>>)>;

#[derive(Default)]
struct Keepers {
    disposals: [Disposal; 2],
    owners: [Owner; 2],
    regions: Vec<RegionHold>,
}

pub struct Operation {
    pub engine: Arc<Engine>,
    pub waker: AtomicWaker,
    result: OnceLock<Result<()>>,
    /// Whether it may end while a peer can still write its memory, which it then keeps.
    is_owned: bool,
    is_wanted_back: AtomicBool,
    /// `None` once nothing can touch the memory.
    keepers: Mutex<Option<Keepers>>,
}

/// Whatever can touch an operation's memory holds this.
pub struct InUse(pub Arc<Operation>);

impl InUse {
    /// Unless it `is_request`, a stream goes on after its failure, so that no peer may be left writing the memory.
    pub fn new(engine: &Arc<Engine>, sides: [Option<&Side>; 2], is_request: bool) -> Result<Arc<Self>> {
        let memories = sides.map(|side| side.map(|side| &side.memory));
        let disposals = memories.map(|memory| {
            memory
                .filter(|memory| memory.lender.is_none())
                .map(|memory| (memory.span.clone(), memory.freed_on.clone()))
        });
        let in_use = Arc::new(Self(Arc::new(Operation {
            engine: engine.clone(),
            waker: AtomicWaker::new(),
            result: OnceLock::new(),
            is_owned: is_request && memories.iter().flatten().all(|memory| memory.owned),
            is_wanted_back: false.into(),
            keepers: Mutex::new(Some(Keepers { disposals, ..Keepers::default() })),
        })));
        let mut lenders = memories.into_iter().flatten().filter_map(|memory| memory.lender.as_ref());
        lenders.try_for_each(|lender| lender.lend_to(&in_use.0)).map(|()| in_use)
    }

    /// # Safety
    /// `span` lies in the operation's buffers.
    pub unsafe fn share(self: &Arc<Self>, span: Span) -> Kept {
        // SAFETY: the caller of the collective keeps its buffers, or hands them over, for as long as this exists.
        unsafe { Kept::new(Span { event: None, ..span }, self.0.is_owned, self.clone()) }
    }
}

impl Drop for InUse {
    fn drop(&mut self) {
        let Keepers { disposals, owners, regions } = self.0.keepers.lock().take().unwrap_or_default();
        drop(regions);
        for (owner, (span, freed_on)) in
            owners.into_iter().zip(disposals).filter_map(|(owner, how)| owner.zip(how))
        {
            drop_later(owner, span, freed_on);
        }
        self.0.waker.wake();
    }
}

impl Operation {
    pub fn finish(&self, result: Result<()>) {
        self.result.get_or_init(|| result);
        self.waker.wake();
    }

    pub fn is_released(&self) -> bool {
        self.keepers.lock().is_none()
    }

    /// `None` until it has ended.
    pub fn result(&self) -> Option<&Result<()>> {
        self.result.get().filter(|_| self.is_owned || self.is_released())
    }

    /// Whether the user waits for one of its regions.
    pub fn is_wanted_back(&self) -> bool {
        self.is_wanted_back.load(SeqCst)
    }

    /// Waits until nothing can touch the memory. If that takes long it fails the team, with this reason.
    pub fn recall(&self, reason: &str) {
        if !self.is_released() && !self.engine.wait(Some(deadline_after(SCOPE_GRACE)), || self.is_released())
        {
            self.engine.fail(Error::invalid(reason));
            self.engine.wait(None, || self.is_released());
        }
    }

    /// Drops the owners of its buffers: now, or when nothing can touch the memory.
    pub fn keep(&self, mut owners: [Owner; 2]) {
        if let Some(keepers) = self.keepers.lock().as_mut() {
            std::mem::swap(&mut keepers.owners, &mut owners);
        }
    }
}

impl Borrower for Operation {
    fn give_back(&self, _: &Arc<Lender>) {
        self.recall("a scope ended while a collective was using its loan");
    }

    fn wind_down(&self, _: &Arc<Lender>, hold: &RegionHold, is_awaited: bool) {
        self.keepers.lock().iter_mut().for_each(|keepers| keepers.regions.push(hold.clone()));
        self.is_wanted_back.fetch_or(is_awaited, SeqCst);
    }
}
