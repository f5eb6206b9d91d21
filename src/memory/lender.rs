//! The owner of memory that requests use without owning it: a scope, or a region.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use crate::{BatchFault, BatchSide, Error, Result};

/// Keeps a region's buffer until its last clone is dropped, which must be with no worker locked.
pub(crate) type RegionHold = Arc<dyn Send + Sync>;

/// A worker, whose requests may be using a lender's memory, or a plan.
pub(crate) trait Borrower: Send + Sync {
    /// Cancels every use of a scope's memory, and waits until none can touch it.
    fn give_back(&self, scope: &Arc<Lender>);

    /// Cancels the receives into a region that have no message yet. Each other use keeps `hold` until it has ended.
    /// With `is_awaited`, the user waits for the buffer, and has not just dropped the region.
    fn wind_down(&self, region: &Arc<Lender>, hold: &RegionHold, is_awaited: bool);
}

enum Kind {
    Scope,
    /// The address of the one borrower that may use it, if it is host memory.
    Region(Option<usize>),
    /// It stands for the regions of a block table, each with its entry there.
    Table(Vec<(usize, Arc<Lender>)>),
}

pub(crate) struct Lender {
    kind: Kind,
    /// `None` once it lends no more. A worker lives for as long as any of its requests may touch memory.
    borrowers: Mutex<Option<Vec<Weak<dyn Borrower>>>>,
}

impl Lender {
    fn new(kind: Kind) -> Arc<Self> {
        Arc::new(Self { kind, borrowers: Mutex::new(Some(Vec::new())) })
    }

    pub fn scope() -> Arc<Self> {
        Self::new(Kind::Scope)
    }

    /// Only its `owner` can keep the CPU's copies in a host region from racing with each other.
    pub fn region(owner: &Arc<impl Borrower>, is_host: bool) -> Arc<Self> {
        Self::new(Kind::Region(is_host.then(|| Arc::as_ptr(owner).addr())))
    }

    pub fn table(regions: Vec<(usize, Arc<Self>)>) -> Arc<Self> {
        Self::new(Kind::Table(regions))
    }

    /// Whether other requests and peers may touch the same bytes meanwhile.
    #[inline]
    pub fn is_shared(&self) -> bool {
        !matches!(self.kind, Kind::Scope)
    }

    /// Whether it is `region`, or stands for it.
    pub fn covers(&self, region: &Self) -> bool {
        std::ptr::eq(self, region)
            || matches!(&self.kind, Kind::Table(all) if all.iter().any(|(_, member)| member.covers(region)))
    }

    /// Notes that `borrower` is about to use the memory. It must not be able to give it back meanwhile.
    pub fn lend_to(&self, borrower: &Arc<impl Borrower + 'static>) -> Result<()> {
        let address = Arc::as_ptr(borrower).addr();
        let gone = |entry| Error::batch(BatchSide::Local, entry, BatchFault::Deregistered);
        match &self.kind {
            Kind::Scope => self.add(borrower).ok_or_else(|| Error::invalid("the loan's scope has ended")),
            Kind::Region(_) => {
                self.check_owner(address)?;
                self.add(borrower).ok_or_else(|| Error::invalid("the slice's region has been deregistered"))
            }
            Kind::Table(regions) => regions.iter().try_for_each(|(entry, region)| {
                region.check_owner(address)?;
                region.add(borrower).ok_or_else(|| gone(*entry))
            }),
        }
    }

    fn check_owner(&self, borrower: usize) -> Result<()> {
        match self.kind {
            Kind::Region(Some(owner)) if owner != borrower => {
                Err(Error::invalid("only the worker that registered a host region can use its slices"))
            }
            _ => Ok(()),
        }
    }

    fn add(&self, borrower: &Arc<impl Borrower + 'static>) -> Option<()> {
        let mut borrowers = self.borrowers.lock();
        let borrowers = borrowers.as_mut()?;
        if !borrowers.iter().any(|known| std::ptr::addr_eq(known.as_ptr(), Arc::as_ptr(borrower))) {
            borrowers.retain(|known| known.strong_count() > 0);
            borrowers.push(Arc::downgrade(borrower) as _);
        }
        Some(())
    }

    /// Lends no more, and returns those who may still be using the memory.
    pub fn close(&self) -> Vec<Arc<dyn Borrower>> {
        let borrowers = self.borrowers.lock().take();
        borrowers.iter().flatten().filter_map(Weak::upgrade).collect()
    }
}
