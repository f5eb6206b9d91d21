//! The memory that a plan keeps: its user's regions, pinned slots, and its peers' regions.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use parking_lot::Mutex;

use crate::cuda::pointer::Class;
use crate::cuda::{Device, reclaim};
use crate::memory::{Borrower, Description, Lender, PinnedBuffer, RecvBuffer, RegionHold, SendBuffer, Span};
use crate::transport::core::PinNews;
use crate::{Endpoint, Error, Refusal, Result, Rights};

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
}

impl Borrower for Borrowed {
    fn give_back(&self, _: &Arc<Lender>) {
        unreachable!("a plan takes no loan of a scope");
    }

    fn wind_down(&self, _: &Arc<Lender>, hold: &RegionHold, is_awaited: bool) {
        self.holds.lock().push(hold.clone());
        self.is_wanted_back.fetch_or(is_awaited, SeqCst);
    }
}

/// Memory with whatever keeps it valid, as the buffer of any number of requests.
#[derive(Clone)]
pub struct Kept {
    pub span: Span,
    /// Whether nothing else will use the memory, so that a peer may still write it after a failure.
    is_ours: bool,
    _owner: Arc<dyn Send + Sync>,
}

impl Kept {
    /// # Safety
    /// `owner` keeps the memory valid, and no Rust reference sees it.
    pub unsafe fn new(span: Span, is_ours: bool, owner: Arc<dyn Send + Sync>) -> Self {
        Self { span, is_ours, _owner: owner }
    }

    pub fn nothing() -> Self {
        Self { span: Span::EMPTY, is_ours: true, _owner: Arc::new(()) }
    }

    /// New pinned memory. Freeing it waits for the GPU, which is left to the reclaim thread.
    pub fn pinned(device: &'static Device, len: usize) -> Result<Self> {
        struct FreedLater(Option<PinnedBuffer<u8>>);

        impl Drop for FreedLater {
            fn drop(&mut self) {
                let buffer = self.0.take();
                reclaim::defer(move || drop(buffer));
            }
        }
        let mut buffer = PinnedBuffer::<u8>::zeroed(device, len)?;
        let span = Span { class: Class::Pinned, ..Span::host(buffer.as_mut_ptr() as u64, len) };
        // SAFETY: the buffer is never read as a slice again.
        Ok(unsafe { Self::new(span, true, Arc::new(FreedLater(Some(buffer)))) })
    }

    /// These of its bytes, which must be contiguous.
    pub fn part(&self, offset: usize, len: usize) -> Self {
        let span = self.span.clone().slice(offset as u64, len).expect("a part lies within its whole");
        Self { span, ..self.clone() }
    }
}

impl SendBuffer for Kept {
    fn source(&self) -> Result<Description> {
        Ok(Description { owned: self.is_ours, ..Description::owned(self.span.clone()) })
    }
}

impl RecvBuffer for Kept {
    fn sink(&mut self) -> Result<Description> {
        self.source()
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
