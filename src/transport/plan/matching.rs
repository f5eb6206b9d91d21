//! Matching a plan's messages with its peers' plans, and mapping what its kernels will touch.
//!
//! A sender offers, the receiver accepts, and the sender confirms the route. Offers leave when the plan is built, and each
//! note is answered as it comes, so no message waits for another.

use std::task::Poll;
use std::time::{Duration, Instant};

use super::mailbox::Shape;
use super::memory::PinnedRegion;
use super::port::{self, Claim, Note, Port, Route, violation};
use super::rounds::PERIOD;
use crate::cuda::Device;
use crate::memory::Kept;
use crate::transport::protocol::frame::MAX_DATA;
use crate::{
    ActiveMessage, At, Endpoint, Error, Refusal, Region, RemoteKey, Request, Result, Rights, wait_any,
};

pub enum Action {
    Send { tag: u64, local: Kept },
    Recv { tag: u64, local: Kept },
    Access { local: Kept, key: RemoteKey, at: At, needed: Rights },
    Window { key: RemoteKey },
}

pub struct Item {
    pub endpoint: Endpoint,
    pub action: Action,
}

/// A send or a receive that has found its other end.
pub struct Message {
    pub port: Port,
    pub is_send: bool,
    pub local: Kept,
    pub shape: Shape,
    pub route: Route,
    /// What the peer writes: a sender's credits, or a receiver's mailbox. And the peer's counterpart.
    pub ours: Option<Region<Kept>>,
    pub theirs: Option<PinnedRegion>,
    /// The mailbox of a staged message.
    pub staging: Option<Kept>,
    pub follows_served: bool,
}

pub struct Access {
    pub endpoint: Endpoint,
    pub local: Kept,
    pub key: RemoteKey,
    pub at: At,
    pub needed: Rights,
    pub mapped: Option<PinnedRegion>,
}

pub struct Window {
    pub endpoint: Endpoint,
    pub key: RemoteKey,
    pub mapped: Option<PinnedRegion>,
}

#[derive(Default)]
pub struct Matched {
    pub messages: Vec<Message>,
    pub accesses: Vec<Access>,
    pub windows: Vec<Window>,
    pub is_time_sliced: bool,
}

/// Takes its offer back when it is dropped.
struct Offer(Request<Vec<u8>>);

impl Drop for Offer {
    fn drop(&mut self) {
        self.0.cancel();
    }
}

/// The note that a message awaits.
enum Stage {
    Offer(Endpoint, Kept),
    Accept(Message, Offer),
    Confirm(Message),
}

/// A plan whose offers are out, and whose receives have their places in the queue.
pub struct Matching {
    device: &'static Device,
    /// The next note of each message that is not matched yet, and in the same order, what that is for.
    claims: Vec<Claim>,
    stages: Vec<Stage>,
    matched: Matched,
}

struct Waiter<'a> {
    device: &'static Device,
    /// Called between waits. It fails if it is time to give up.
    check: &'a dyn Fn() -> Result<()>,
}

impl Waiter<'_> {
    fn wait<B: Send + 'static, T>(&self, mut request: Request<B, T>) -> Result<T> {
        while !request.test_for(PERIOD) {
            (self.check)()?;
        }
        Ok(request.wait()?)
    }

    fn poll<T>(&self, endpoint: &Endpoint, mut step: impl FnMut() -> Poll<Result<T>>) -> Result<T> {
        let since = Instant::now();
        loop {
            endpoint.worker().progress();
            if let Poll::Ready(result) = step() {
                return result;
            }
            (self.check)()?;
            std::thread::sleep((since.elapsed() / 4).clamp(Duration::from_micros(10), PERIOD));
        }
    }

    /// Maps and pins a region, if our kernels can reach it.
    fn map(&self, endpoint: &Endpoint, key: &RemoteKey) -> Result<Option<PinnedRegion>> {
        let (conn, lock) = (endpoint.conn(), || endpoint.worker().shared().lock());
        if !key.on_gpu {
            return Ok(None);
        }
        let Some(mapped) = self.poll(endpoint, || lock().map_for_kernels(conn, key.region, self.device))?
        else {
            return Ok(None);
        };
        let region = PinnedRegion::ask(endpoint, key.region, mapped);
        let is_granted = self.poll(endpoint, || match (region.end(), region.news.is_granted.get()) {
            (Some(error), _) => Poll::Ready(Err(error)),
            (None, answer) => answer.map_or(Poll::Pending, |&answer| Poll::Ready(Ok(answer))),
        })?;
        if is_granted { Ok(Some(region)) } else { Err(Error::Refused(Refusal::UnknownKey)) }
    }

    /// The same for a user's region. Strict mode refuses one that is not mapped.
    fn map_or_note(&self, endpoint: &Endpoint, key: &RemoteKey) -> Result<Option<PinnedRegion>> {
        let mapped = self.map(endpoint, key)?;
        if mapped.is_none() && key.on_gpu {
            self.note_unmapped(endpoint)?;
        }
        Ok(mapped)
    }

    /// The same for the `len` bytes whose key the other end of a message has sent, if it has.
    fn map_shared(
        &self,
        endpoint: &Endpoint,
        key: Option<Vec<u8>>,
        len: usize,
    ) -> Result<Option<PinnedRegion>> {
        let Some(key) = key else { return Ok(None) };
        match self.map(endpoint, &RemoteKey::from_bytes(&key).map_err(|_| violation(endpoint))?) {
            Ok(Some(region)) if region.whole.len < len || !region.whole.ptr.is_multiple_of(16) => {
                Err(violation(endpoint))
            }
            Err(Error::Refused(_)) => Err(Error::Aborted),
            other => other,
        }
    }

    fn note_unmapped(&self, endpoint: &Endpoint) -> Result<()> {
        endpoint.worker().shared().lock().note_unmapped(endpoint.conn(), self.device)
    }

    /// Gives a message what its route needs, and no more.
    fn settle(&self, message: &mut Message, route: Route) -> Result<()> {
        message.route = route;
        if route == Route::Staged {
            (message.ours, message.theirs) = (None, None);
            message.staging = Some(Kept::pinned(self.device, message.shape.size())?);
            self.note_unmapped(&message.port.endpoint)?;
        }
        Ok(())
    }
}

impl Message {
    /// A note from the other end, unless it is the last.
    fn read(&self, heard: &ActiveMessage) -> Result<Note> {
        match Note::of(heard, &self.port.endpoint)? {
            Note::End { .. } => Err(Error::Aborted),
            note => Ok(note),
        }
    }

    pub fn our_memory(&self) -> Option<u64> {
        self.ours.as_ref().map(|region| region.as_slice().ptr())
    }

    pub fn their_memory(&self) -> Option<u64> {
        self.theirs.as_ref().map(|region| region.whole.ptr)
    }

    fn new(port: Port, is_send: bool, local: Kept, shape: Shape, ours: Option<Region<Kept>>) -> Self {
        Self {
            port,
            is_send,
            local,
            shape,
            route: Route::Staged,
            ours,
            theirs: None,
            staging: None,
            follows_served: false,
        }
    }
}

fn key_of(region: &Option<Region<Kept>>) -> Option<Vec<u8>> {
    region.as_ref().map(|region| region.key().to_bytes())
}

impl Matching {
    /// It waits for no peer.
    pub fn begin(items: Vec<Item>, device: &'static Device) -> Result<Self> {
        let (mut claims, mut stages, mut matched) = (Vec::new(), Vec::new(), Matched::default());
        for Item { endpoint, action } in items {
            match action {
                Action::Send { tag, local } => {
                    let shape = Shape { len: local.span.len };
                    let share = || Shape::CREDIT.share(endpoint.worker(), device);
                    let credits = endpoint.path().maps.then(share).transpose()?;
                    let (port, offer) = Port::offer(&endpoint, tag, shape.len, key_of(&credits));
                    claims.push(port.claim());
                    stages.push(Stage::Accept(Message::new(port, true, local, shape, credits), Offer(offer)));
                }
                Action::Recv { tag, local } => {
                    claims.push(port::claim_offer(&endpoint, tag));
                    stages.push(Stage::Offer(endpoint, local));
                }
                Action::Access { local, key, at, needed } => {
                    matched.accesses.push(Access { endpoint, local, key, at, needed, mapped: None })
                }
                Action::Window { key } => matched.windows.push(Window { endpoint, key, mapped: None }),
            }
        }
        Ok(Self { device, claims, stages, matched })
    }

    /// It gives up when `check` fails, which it calls at least every [`PERIOD`].
    pub fn finish(
        self,
        check: &dyn Fn() -> Result<()>,
        is_time_sliced: impl Fn() -> bool,
    ) -> Result<Matched> {
        let Self { device, mut claims, mut stages, mut matched } = self;
        let waiter = Waiter { device, check };
        for Access { endpoint, key, mapped, .. } in &mut matched.accesses {
            *mapped = waiter.map_or_note(endpoint, key)?;
        }
        for Window { endpoint, key, mapped } in &mut matched.windows {
            *mapped = waiter.map_or_note(endpoint, key)?;
        }
        while !claims.is_empty() {
            check()?;
            let Some((index, heard)) = wait_any(&mut claims, PERIOD) else { continue };
            match stages.remove(index) {
                Stage::Offer(from, local) => {
                    let message = accept(&waiter, &from, local, heard?, is_time_sliced())?;
                    claims.push(message.port.claim());
                    stages.push(Stage::Confirm(message));
                }
                Stage::Accept(mut message, _offer) => {
                    let (to, note) = (message.port.endpoint.peer(), message.read(&heard?)?);
                    let is_served = |access: &Access| access.mapped.is_none() && access.endpoint.peer() == to;
                    message.follows_served = matched.accesses.iter().any(is_served);
                    confirm(&waiter, &mut message, note, is_time_sliced())?;
                    matched.messages.push(message);
                }
                Stage::Confirm(mut message) => match message.read(&heard?)? {
                    Note::Confirm { route, follows_served }
                        if route == Route::Staged || message.ours.is_some() =>
                    {
                        message.follows_served = follows_served;
                        waiter.settle(&mut message, route)?;
                        matched.messages.push(message);
                    }
                    _ => return Err(violation(&message.port.endpoint)),
                },
            }
        }
        Ok(Matched { is_time_sliced: is_time_sliced(), ..matched })
    }
}

fn accept(
    waiter: &Waiter,
    from: &Endpoint,
    local: Kept,
    offer: ActiveMessage,
    is_time_sliced: bool,
) -> Result<Message> {
    let Note::Offer { port, len, credits } = Note::of(&offer, from)? else { return Err(violation(from)) };
    let (port, shape, capacity) = (Port::answer(from, port), Shape { len: len as usize }, local.span.len);
    waiter.wait(offer.receive(vec![0u8; MAX_DATA + 1]))?;
    if shape.len > capacity {
        port.tell(&Note::TooShort { capacity: capacity as u64 });
        return Err(Error::TooShort { needed: shape.len, capacity });
    }
    let theirs = waiter.map_shared(from, credits, Shape::CREDIT.size())?;
    let share = |_| shape.share(from.worker(), waiter.device);
    let mailbox = theirs.as_ref().map(share).transpose()?;
    port.tell(&Note::Accept { mailbox: key_of(&mailbox), is_time_sliced });
    Ok(Message { theirs, ..Message::new(port, false, local, shape, mailbox) })
}

fn confirm(waiter: &Waiter, message: &mut Message, note: Note, is_time_sliced: bool) -> Result<()> {
    let (to, follows_served) = (&message.port.endpoint, message.follows_served);
    let must_not_spin = match note {
        Note::Accept { mailbox, is_time_sliced: theirs } if mailbox.is_none() || message.ours.is_some() => {
            message.theirs = waiter.map_shared(to, mailbox, message.shape.size())?;
            theirs || is_time_sliced
        }
        Note::TooShort { capacity } => {
            return Err(Error::TooShort { needed: message.shape.len, capacity: capacity as usize });
        }
        _ => return Err(violation(to)),
    };
    let route = match message.theirs {
        None => Route::Staged,
        Some(_) if must_not_spin || follows_served => Route::Signalled,
        Some(_) => Route::Direct,
    };
    // The peer is told first, so that it does not take the end of the credits for a failure.
    message.port.tell(&Note::Confirm { route, follows_served });
    waiter.settle(message, route)
}
