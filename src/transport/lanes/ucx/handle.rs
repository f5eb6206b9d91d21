//! A worker's handle on UCX, the links that it gives out, and their last frames when the process exits.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::sync::{Arc, Once, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{PollFlags, Timespec};

use super::control_socket::{Call, Contact, ControlSocket, record};
use super::failure;
use super::state::{UcxConnId, UcxState};
use super::worker::UcpWorker;
use crate::cuda::pointer::Class;
use crate::cuda::reclaim;
use crate::memory::Span;
use crate::transport::address::Address;
use crate::transport::config::deadline_after;
use crate::transport::context_info::ContextInfo;
use crate::transport::lanes::{Broken, BulkLink, Hello, Link};
use crate::transport::signal::Signal;
use crate::{Error, Result, process};

/// How long an exiting process waits for peers to take its last frames.
const EXIT_PATIENCE: Duration = Duration::from_secs(2);
/// A record is the first thing that fills a socket's buffer, so it hardly ever waits.
const RECORD_PATIENCE: Duration = Duration::from_secs(1);

static HANDLES: Mutex<Vec<Weak<UcxHandle>>> = Mutex::new(Vec::new());

pub(crate) struct UcxHandle {
    /// Gone once the process exits.
    state: Mutex<Option<UcxState>>,
    /// An epoll set that passes on one event of UCX each time that it is armed. Were UCX's own descriptor watched,
    /// every packet would wake the progress thread, even while the user polls.
    bell: OwnedFd,
    signal: Arc<Signal>,
    /// How long a dropped link may take to deliver its last frames.
    patience: Duration,
    /// Whether frames may wait for the next progress, which takes a thread that is sure to make some.
    gathers: bool,
}

impl UcxHandle {
    pub fn open(info: &ContextInfo, signal: &Arc<Signal>) -> Result<Arc<Self>> {
        crate::may_block::check("starting UCX");
        let mut ucp = UcpWorker::open(info)?;
        let failed = |cause| Error::io("watch UCX's descriptor", cause);
        let bell = epoll::create(epoll::CreateFlags::CLOEXEC).map_err(failed)?;
        epoll::add(&bell, ucp.descriptor()?, EventData::new_u64(0), EventFlags::ONESHOT).map_err(failed)?;
        signal.watch(&bell)?;
        let (state, patience) = (Mutex::new(Some(UcxState::new(ucp)?)), info.config.connect_timeout);
        let handle = Arc::new(Self {
            state,
            bell,
            signal: signal.clone(),
            patience,
            gathers: info.config.progress_thread,
        });
        static AT_EXIT: Once = Once::new();
        // Coming after UCX has started, it runs before UCX's own.
        AT_EXIT.call_once(|| process::at_exit(on_exit));
        let mut handles = HANDLES.lock();
        handles.retain(|known| known.strong_count() > 0);
        handles.push(Arc::downgrade(&handle));
        Ok(handle)
    }

    fn with<T>(&self, work: impl FnOnce(&mut UcxState) -> T) -> Option<T> {
        self.state.lock().as_mut().map(work)
    }

    /// Adds a connection, and writes the record that `introduce` makes. An error goes to the peer too.
    fn link(
        self: &Arc<Self>,
        control: ControlSocket,
        peer: &Address,
        introduce: impl FnOnce(&mut UcxState, UcxConnId, Contact) -> Result<(u8, Vec<u8>)>,
    ) -> Result<UcxLink> {
        let conn = self.with(|state| {
            let claim = state.claim_for(peer.worker()).inspect_err(|error| control.refuse(error))?;
            let (conn, contact) = state.add(control, peer.worker())?;
            state.conns[conn].claim = claim;
            let (introduction, deadline) =
                (introduce(state, conn, contact), Instant::now() + RECORD_PATIENCE);
            let control = &mut state.conns[conn].control;
            let written = introduction.inspect_err(|error| control.refuse(error)).and_then(|(kind, body)| {
                control
                    .write_record(kind, &body, deadline)
                    .map_err(|cause| control.explain(cause).error(peer))
            });
            written.map(|()| conn).inspect_err(|_| state.remove(conn))
        });
        Ok(UcxLink { handle: self.clone(), conn: conn.ok_or_else(|| failure("the process is exiting"))?? })
    }

    /// Asks for a connection, and waits up to `patience` in case it is refused. After that, frames wait in the link for
    /// the answer. The caller does not hold the worker's lock, as the peer may be calling too.
    pub fn call(
        self: &Arc<Self>,
        control: ControlSocket,
        peer: &Address,
        hello: &Hello,
        patience: Duration,
    ) -> Result<Box<dyn Link>> {
        let (socket, deadline) = (control.share(), deadline_after(patience));
        let link =
            self.link(control, peer, |_, _, contact| Ok((record::CALL, Call::encode(hello, &contact))))?;
        let is_answered = |state: &mut UcxState| {
            state.listen(link.conn);
            let conn = &mut state.conns[link.conn];
            match conn.broken.take_if(|broken| matches!(broken, Broken::Rejected(_))) {
                Some(Broken::Rejected(rejection)) => Err(rejection.error(peer)),
                _ => Ok(conn.remote.is_some() || conn.has_ended),
            }
        };
        while self.with(is_answered).transpose()? == Some(false)
            && socket.wait(PollFlags::IN, deadline).is_ok()
        {}
        self.signal.watch(&socket)?;
        self.signal.raise(Some(socket.as_fd().as_raw_fd()));
        Ok(Box::new(link))
    }

    /// Grants one. The signal already watches the control socket.
    pub fn answer(self: &Arc<Self>, control: ControlSocket, call: Call) -> Result<(Hello, Box<dyn Link>)> {
        let descriptor = control.as_fd().as_raw_fd();
        let link = self.link(control, &call.hello.address, |state, conn, contact| {
            state.join(conn, call.contact).map(|()| (record::WELCOME, contact.encode()))
        })?;
        self.signal.raise(Some(descriptor));
        Ok((call.hello, Box::new(link)))
    }

    /// Says whether anything happened, and whether it has connections or operations left. Adds to `landed` each bulk
    /// transfer that has ended, with the reason if it failed.
    pub fn progress(&self, landed: &mut Vec<(u64, Option<String>)>) -> (bool, bool) {
        let progress = |state: &mut UcxState| {
            let busy = state.progress();
            landed.append(&mut state.landed);
            (busy, !state.conns.is_empty() || state.has_flights())
        };
        self.with(progress).unwrap_or_default()
    }

    /// Looks at those of its descriptors that are `ready`, and says whether UCX has news.
    pub fn attend(&self, ready: &[RawFd]) -> bool {
        let rang = ready.contains(&self.bell.as_raw_fd());
        if rang {
            let _ = epoll::wait(&self.bell, &mut [MaybeUninit::uninit()], Some(&Timespec::default()));
        }
        self.with(|state| state.attend(|descriptor| ready.contains(&descriptor)));
        rang
    }

    /// Has UCX's next event raise the signal. False if it has to be polled instead.
    pub fn arm(&self) -> bool {
        let arm = |state: &mut UcxState| {
            let once = EventFlags::IN | EventFlags::ONESHOT;
            // Not every transport has an event for the end of a send.
            !state.has_flights()
                && state.landed.is_empty()
                && state.ucp.arm()
                && state
                    .ucp
                    .descriptor()
                    .is_ok_and(|ucx| epoll::modify(&self.bell, ucx, EventData::new_u64(0), once).is_ok())
        };
        self.with(arm).unwrap_or(true)
    }

    pub fn is_closing_connections(&self) -> bool {
        self.with(|state| state.conns.values().any(|conn| conn.closing.is_some())) == Some(true)
    }

    /// Forces a bulk transfer to end, which ends every connection to its peer.
    pub fn abandon(&self, transfer: u64, reason: &str) {
        self.with(|state| state.abandon(transfer, reason));
    }
}

/// Delivers what was sent, as the ring of a same-host peer would, and stops UCX while its library is whole.
extern "C" fn on_exit() {
    if process::is_fork() {
        return;
    }
    let handles: Vec<_> = HANDLES.lock().iter().filter_map(Weak::upgrade).collect();
    let mut states: Vec<UcxState> =
        handles.iter().filter_map(|handle| handle.state.try_lock_for(EXIT_PATIENCE)?.take()).collect();
    for state in &mut states {
        state.conns_where(|_| true).into_iter().for_each(|conn| state.close(conn, EXIT_PATIENCE));
    }
    while states.iter().any(|state| !state.conns.is_empty()) {
        states.iter_mut().for_each(|state| state.attend(|_| true));
        if !states.iter_mut().fold(false, |busy, state| busy | state.progress()) {
            std::thread::sleep(Duration::from_micros(200));
        }
    }
}

struct UcxLink {
    handle: Arc<UcxHandle>,
    conn: UcxConnId,
}

impl Link for UcxLink {
    fn send(&mut self, parts: &[&[u8]]) -> bool {
        let send = |state: &mut UcxState| {
            if state.conns[self.conn].outbox.len() > 1 {
                state.flush(self.conn);
            }
            let conn = &mut state.conns[self.conn];
            !conn.has_ended && conn.write(parts)
        };
        self.handle.with(send).unwrap_or(false)
    }

    fn commit(&mut self) {
        let flush = if self.handle.gathers { UcxState::flush_or_gather } else { UcxState::flush };
        self.handle.with(|state| flush(state, self.conn));
    }

    fn recv(&mut self, frame: &mut Vec<u8>) -> Result<bool, Broken> {
        let recv = |state: &mut UcxState| {
            let conn = &mut state.conns[self.conn];
            conn.parcel.take().into_iter().for_each(|parcel| state.ucp.decline(parcel));
            match conn.read(frame).map_err(Broken::Violation)? {
                true => Ok(true),
                false => conn.broken.take().map_or(Ok(false), Err),
            }
        };
        self.handle.with(recv).unwrap_or(Ok(false))
    }

    fn arm(&mut self) -> bool {
        let is_quiet = |state: &mut UcxState| {
            state.conns[self.conn].inbox.is_empty() && !state.conns[self.conn].has_ended
        };
        self.handle.with(is_quiet).unwrap_or(true)
    }

    /// The `UcxHandle` reads the control socket, and `recv` tells of its end.
    fn service(&mut self, _ready: &[RawFd]) -> Result<(), Broken> {
        Ok(())
    }

    fn bulk(&mut self) -> Option<&mut dyn BulkLink> {
        Some(self)
    }
}

impl BulkLink for UcxLink {
    fn reaches(&self, span: &Span) -> bool {
        let by_rdma = |state: &mut UcxState| {
            // Each time that UCX is given GPU memory it sets SYNC_MEMOPS, which can wait for a stream that in turn waits
            // for a transfer.
            state.conns[self.conn].remote.as_ref().is_some_and(|remote| remote.takes_gpu_memory)
                && !reclaim::holds_a_stream()
                && state.ucp.registers(span)
        };
        // A NIC cannot register managed memory, nor most memory of pools and VMM.
        span.layout.is_none()
            && (span.is_host() || (span.class == Class::Legacy && self.handle.with(by_rdma) == Some(true)))
    }

    unsafe fn send(&mut self, frame: &[u8], data: &Span, transfer: u64) {
        // SAFETY: the caller vouches for the memory.
        self.handle.with(|state| unsafe { state.send_bulk(self.conn, frame, data, transfer) });
    }

    unsafe fn receive(&mut self, into: &Span, transfer: u64) {
        // SAFETY: the caller vouches for the memory.
        self.handle.with(|state| unsafe { state.receive_bulk(self.conn, into, transfer) });
    }
}

impl Drop for UcxLink {
    fn drop(&mut self) {
        self.handle.with(|state| state.close(self.conn, self.handle.patience));
    }
}
