//! One worker's state, with what the progress thread would do for it.

use std::collections::VecDeque;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::task::Waker;
use std::time::Instant;

use super::super::state::{Task, clock};
use super::super::{ConnId, Origin, Rest, State};
use crate::transport::address::{Address, Fields};
use crate::transport::lanes::Link;
use crate::transport::lanes::mock::Wire;
use crate::transport::path::{Carrier, Path};
use crate::transport::protocol::WorkerId;
use crate::transport::signal::{Signal, event_descriptor};
use crate::{Context, process};

pub(super) struct Node {
    pub state: State,
    pub address: Address,
    /// Stands for its pidfd.
    pub process: Arc<OwnedFd>,
    /// Set while it sleeps, with the time at which it wants a look.
    asleep: Option<Option<Instant>>,
    /// Whether each of its tasks takes until a later visit, as one does that runs on another thread.
    pub has_slow_tasks: bool,
    /// The tasks that such threads have taken, each thread's in their order.
    threads: VecDeque<VecDeque<Task>>,
}

impl Node {
    /// Peers take it for a worker of the process with this identity.
    pub fn new(context: &Context, process: u64) -> Self {
        let id = WorkerId(process::serial());
        let address = Address(Arc::new(Fields { process, ..Fields::clone(&context.info.address(id).0) }));
        let state = State::new(context.info.clone(), id, Arc::new(Signal::new().unwrap()));
        Self {
            state,
            address,
            process: Arc::new(event_descriptor().unwrap()),
            asleep: None,
            has_slow_tasks: false,
            threads: VecDeque::new(),
        }
    }

    pub fn wire(ends: [&Self; 2], carrier: Carrier, room: usize) -> (Arc<Wire>, [Box<dyn Link>; 2]) {
        let processes = match carrier {
            Carrier::Process => Some([None, None]),
            Carrier::Socket => Some(ends.map(|end| Some(end.process.clone()))),
            Carrier::Network => None,
        };
        Wire::new(ends.map(|end| end.state.env.signal().clone()), processes, room)
    }

    pub fn join(
        &mut self,
        link: Box<dyn Link>,
        peer: Address,
        carrier: Carrier,
        pair_index: u64,
        origin: Origin,
    ) -> ConnId {
        let path = Arc::new(Path::new(self.state.env.info(), peer, carrier));
        self.call(|state| state.add_conn(link, path, pair_index, origin))
    }

    /// As a user's call: it takes the lock, and releasing that wakes peers, tasks and the progress thread.
    pub fn call<T>(&mut self, call: impl FnOnce(&mut State) -> T) -> T {
        let result = call(&mut self.state);
        self.asleep = None;
        self.state.commit();
        let (short, rest) = self.state.take_tasks();
        let tasks: VecDeque<_> = short.into_iter().chain(rest).collect();
        self.threads.extend((!tasks.is_empty()).then_some(tasks));
        while !self.has_slow_tasks && self.run_task() {}
        self.state.take_after_unlock().wakers.into_iter().for_each(Waker::wake);
        result
    }

    /// Runs the next task of the next thread, if there is one.
    fn run_task(&mut self) -> bool {
        let Some(mut thread) = self.threads.pop_front() else { return false };
        let finished = thread.pop_front().unwrap().run(self.state.env.config());
        self.threads.extend((!thread.is_empty()).then_some(thread));
        self.state.finish_task(finished);
        self.asleep = None;
        true
    }

    /// One round of progress, unless it sleeps and nothing has woken it. Says whether it had to be awake.
    pub fn visit(&mut self) -> bool {
        self.run_task();
        let restless = self.asleep.is_none() || self.state.env.signal().is_raised();
        if restless || self.asleep.flatten().is_some_and(|due| due <= clock::now()) {
            let rest = self.call(|state| if state.round(false) { Rest::Poll } else { state.rest() });
            if let Rest::Sleep(until) = rest {
                self.asleep = Some(until);
            }
        }
        restless || self.asleep.is_none() || !self.threads.is_empty()
    }

    /// The tables that still have entries, and how many.
    pub fn leftovers(&self) -> Vec<(&'static str, usize)> {
        let state = &self.state;
        let sizes = [
            ("streams", state.streams.keys().count()),
            ("unready ops", state.order.unready()),
            ("retries", state.deferred.retries()),
        ];
        sizes
            .into_iter()
            .chain(state.blocking.sizes())
            .chain(state.conns.sizes())
            .chain(state.requests.sizes())
            .chain(state.inbox.sizes())
            .chain(state.regions.sizes())
            .chain(state.waiters.sizes())
            .filter(|&(_, size)| size > 0)
            .collect()
    }
}
