//! The memory that a plan keeps: its user's regions and its peers'.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use parking_lot::Mutex;

use crate::memory::{Borrower, Lender, RegionHold, Span};
use crate::transport::core::PinNews;
use crate::{Endpoint, Error, Refusal, Rights};

/// Keeps the buffers of the user's regions that were dropped while the plan had slices of them.
#[derive(Default)]
pub struct Borrowed {
    holds: Mutex<Vec<RegionHold>>,
    is_wanted_back: AtomicBool,
}

impl Borrowed {
    /// Whether one of the regions has been deregistered.
    pub fn is_wanted_back(&self) -> bool {
        self.is_wanted_back.load(SeqCst)
    }

    /// With `is_awaited`, the plan ends so as to let go of it.
    pub fn keep(&self, hold: RegionHold, is_awaited: bool) {
        self.holds.lock().push(hold);
        self.is_wanted_back.fetch_or(is_awaited, SeqCst);
    }
}

impl Borrower for Borrowed {
    fn give_back(&self, _: &Arc<Lender>) {
        unreachable!("a plan takes no loan of a scope");
    }

    fn wind_down(&self, _: &Arc<Lender>, hold: &RegionHold, is_awaited: bool) {
        self.keep(hold.clone(), is_awaited);
    }
}

/// A peer's region that our kernels can use until this is dropped, whatever the peer does.
pub struct PinnedRegion {
    pub whole: Span,
    pub rights: Rights,
    pub news: Arc<PinNews>,
    endpoint: Endpoint,
    pin: u64,
}

impl PinnedRegion {
    /// Asks for the pin. `whole` is not valid until the news says that it is granted.
    pub fn ask(endpoint: &Endpoint, region: u64, (whole, rights): (Span, Rights)) -> Self {
        let (pin, news) = endpoint.worker().shared().lock().pin(endpoint.conn(), region);
        Self { whole, rights, news, endpoint: endpoint.clone(), pin }
    }

    /// Whether its owner has waited for any region that we pin, and so may be waiting for this one.
    pub fn may_be_awaited(&self) -> bool {
        self.endpoint
            .worker()
            .shared()
            .lock()
            .epoch(self.endpoint.conn())
            .is_some_and(|epoch| epoch.awaits_pins())
    }

    /// Why it should be let go, if it should.
    pub fn end(&self) -> Option<Error> {
        self.news.is_revoked.get()?;
        let ended = self.endpoint.worker().shared().lock().conn_end(self.endpoint.conn());
        Some(ended.unwrap_or(Error::Refused(Refusal::UnknownKey)))
    }
}

impl Drop for PinnedRegion {
    fn drop(&mut self) {
        self.endpoint.worker().shared().lock().unpin(self.endpoint.conn(), self.pin);
    }
}
