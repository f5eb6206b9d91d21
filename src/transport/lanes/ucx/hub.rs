//! A worker's handle on UCX, the links that it gives out, and their last frames when the process exits.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::sync::{Arc, Once, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{PollFlags, Timespec};

use super::board::{Board, LineId};
use super::failure;
use super::lifeline::{Call, Contact, Lifeline, record};
use super::worker::UcpWorker;
use crate::cuda::pointer::Class;
use crate::cuda::reclaim;
use crate::memory::Span;
use crate::transport::address::Address;
use crate::transport::config::deadline_after;
use crate::transport::home::Home;
use crate::transport::lanes::{Broken, BulkLink, Hello, Link};
use crate::transport::signal::Signal;
use crate::{Error, Result, process};

/// How long an exiting process waits for peers to take its last frames.
const EXIT_PATIENCE: Duration = Duration::from_secs(2);
/// A record is the first thing that fills a socket's buffer, so it hardly ever waits.
const RECORD_PATIENCE: Duration = Duration::from_secs(1);

static HUBS: Mutex<Vec<Weak<Hub>>> = Mutex::new(Vec::new());

pub(crate) struct Hub {
    /// Gone once the process exits.
    board: Mutex<Option<Board>>,
    /// An epoll set that passes on one event of UCX each time that it is armed. Were UCX's own descriptor watched,
    /// every packet would wake the monitor thread, even while the user polls.
    bell: OwnedFd,
    signal: Arc<Signal>,
    /// How long a dropped link may take to deliver its last frames.
    patience: Duration,
}

impl Hub {
    pub fn open(home: &Home, signal: &Arc<Signal>) -> Result<Arc<Self>> {
        let mut ucp = UcpWorker::open(home)?;
        let failed = |cause| Error::io("watch UCX's descriptor", cause);
        let bell = epoll::create(epoll::CreateFlags::CLOEXEC).map_err(failed)?;
        epoll::add(&bell, ucp.descriptor()?, EventData::new_u64(0), EventFlags::ONESHOT).map_err(failed)?;
        signal.watch(&bell)?;
        let (board, patience) = (Mutex::new(Some(Board::new(ucp)?)), home.config.connect_timeout);
        let hub = Arc::new(Self { board, bell, signal: signal.clone(), patience });
        static AT_EXIT: Once = Once::new();
        // SAFETY: the handler is a plain function. Coming after UCX has started, it runs before UCX's own.
        AT_EXIT.call_once(|| _ = unsafe { libc::atexit(on_exit) });
        let mut hubs = HUBS.lock();
        hubs.retain(|known| known.strong_count() > 0);
        hubs.push(Arc::downgrade(&hub));
        Ok(hub)
    }

    fn with<T>(&self, work: impl FnOnce(&mut Board) -> T) -> Option<T> {
        self.board.lock().as_mut().map(work)
    }

    /// Adds a line, and writes the record that `introduce` makes. An error goes to the peer too.
    fn link(
        self: &Arc<Self>,
        lifeline: Lifeline,
        peer: &Address,
        introduce: impl FnOnce(&mut Board, LineId, Contact) -> Result<(u8, Vec<u8>)>,
    ) -> Result<UcxLink> {
        let line = self.with(|board| {
            let claim = board.claim_for(peer.worker()).inspect_err(|error| lifeline.refuse(error))?;
            let (line, contact) = board.add(lifeline, peer.worker())?;
            board.lines[line].claim = claim;
            let (introduction, deadline) =
                (introduce(board, line, contact), Instant::now() + RECORD_PATIENCE);
            let lifeline = &mut board.lines[line].lifeline;
            let written =
                introduction.inspect_err(|error| lifeline.refuse(error)).and_then(|(kind, body)| {
                    lifeline
                        .write_record(kind, &body, deadline)
                        .map_err(|cause| lifeline.explain(cause).error(peer))
                });
            written.map(|()| line).inspect_err(|_| board.remove(line))
        });
        Ok(UcxLink { hub: self.clone(), line: line.ok_or_else(|| failure("the process is exiting"))?? })
    }

    /// Asks for a connection, and waits up to `patience` in case it is refused. After that, frames wait in the link for
    /// the answer. The caller does not hold the worker's lock, as the peer may be calling too.
    pub fn call(
        self: &Arc<Self>,
        lifeline: Lifeline,
        peer: &Address,
        hello: &Hello,
        patience: Duration,
    ) -> Result<Box<dyn Link>> {
        let (socket, deadline) = (lifeline.share(), deadline_after(patience));
        let link =
            self.link(lifeline, peer, |_, _, contact| Ok((record::CALL, Call::encode(hello, &contact))))?;
        let is_answered = |board: &mut Board| {
            board.listen(link.line);
            let line = &mut board.lines[link.line];
            match line.broken.take_if(|broken| matches!(broken, Broken::Rejected(_))) {
                Some(Broken::Rejected(rejection)) => Err(rejection.error(peer)),
                _ => Ok(line.far.is_some() || line.has_ended),
            }
        };
        while self.with(is_answered).transpose()? == Some(false)
            && socket.wait(PollFlags::IN, deadline).is_ok()
        {}
        self.signal.watch(&socket)?;
        self.signal.raise(Some(socket.as_fd().as_raw_fd()));
        Ok(Box::new(link))
    }

    /// Grants one. The signal already watches the lifeline.
    pub fn answer(self: &Arc<Self>, lifeline: Lifeline, call: Call) -> Result<(Hello, Box<dyn Link>)> {
        let descriptor = lifeline.as_fd().as_raw_fd();
        let link = self.link(lifeline, &call.hello.address, |board, line, contact| {
            board.join(line, call.contact).map(|()| (record::WELCOME, contact.encode()))
        })?;
        self.signal.raise(Some(descriptor));
        Ok((call.hello, Box::new(link)))
    }

    /// Says whether anything happened, and whether it has lines or operations left. Adds to `landed` each bulk
    /// transfer that has ended, with the reason if it failed.
    pub fn progress(&self, landed: &mut Vec<(u64, Option<String>)>) -> (bool, bool) {
        let progress = |board: &mut Board| {
            let busy = board.progress();
            landed.append(&mut board.landed);
            (busy, !board.lines.is_empty() || board.has_flights())
        };
        self.with(progress).unwrap_or_default()
    }

    /// Looks at those of its descriptors that are `ready`, and says whether UCX has news.
    pub fn attend(&self, ready: &[RawFd]) -> bool {
        let rang = ready.contains(&self.bell.as_raw_fd());
        if rang {
            let _ = epoll::wait(&self.bell, &mut [MaybeUninit::uninit()], Some(&Timespec::default()));
        }
        self.with(|board| board.attend(|descriptor| ready.contains(&descriptor)));
        rang
    }

    /// Has UCX's next event raise the signal. False if it has to be polled instead.
    pub fn arm(&self) -> bool {
        let arm = |board: &mut Board| {
            let once = EventFlags::IN | EventFlags::ONESHOT;
            // Not every transport has an event for the end of a send.
            !board.has_flights()
                && board.landed.is_empty()
                && board.ucp.arm()
                && board
                    .ucp
                    .descriptor()
                    .is_ok_and(|ucx| epoll::modify(&self.bell, ucx, EventData::new_u64(0), once).is_ok())
        };
        self.with(arm).unwrap_or(true)
    }

    pub fn is_closing_lines(&self) -> bool {
        self.with(|board| board.lines.values().any(|line| line.closing.is_some())) == Some(true)
    }

    /// Forces a bulk transfer to end, which ends every connection to its peer.
    pub fn abandon(&self, transfer: u64, reason: &str) {
        self.with(|board| board.abandon(transfer, reason));
    }
}

/// Delivers what was sent, as the ring of a same-host peer would, and stops UCX while its library is whole.
extern "C" fn on_exit() {
    if process::is_fork() {
        return;
    }
    let hubs: Vec<_> = HUBS.lock().iter().filter_map(Weak::upgrade).collect();
    let mut boards: Vec<Board> =
        hubs.iter().filter_map(|hub| hub.board.try_lock_for(EXIT_PATIENCE)?.take()).collect();
    for board in &mut boards {
        board.lines_where(|_| true).into_iter().for_each(|line| board.close(line, EXIT_PATIENCE));
    }
    while boards.iter().any(|board| !board.lines.is_empty()) {
        boards.iter_mut().for_each(|board| board.attend(|_| true));
        if !boards.iter_mut().fold(false, |busy, board| busy | board.progress()) {
            std::thread::sleep(Duration::from_micros(200));
        }
    }
}

struct UcxLink {
    hub: Arc<Hub>,
    line: LineId,
}

impl Link for UcxLink {
    fn send(&mut self, parts: &[&[u8]]) -> bool {
        let send = |board: &mut Board| {
            if board.lines[self.line].outbox.len() > 1 {
                board.flush(self.line);
            }
            let line = &mut board.lines[self.line];
            !line.has_ended && line.write(parts)
        };
        self.hub.with(send).unwrap_or(false)
    }

    fn commit(&mut self) {
        self.hub.with(|board| board.flush(self.line));
    }

    fn recv(&mut self, frame: &mut Vec<u8>) -> Result<bool, Broken> {
        let recv = |board: &mut Board| {
            let line = &mut board.lines[self.line];
            line.parcel.take().into_iter().for_each(|parcel| board.ucp.decline(parcel));
            match line.read(frame).map_err(Broken::Violation)? {
                true => Ok(true),
                false => line.broken.take().map_or(Ok(false), Err),
            }
        };
        self.hub.with(recv).unwrap_or(Ok(false))
    }

    fn arm(&mut self) -> bool {
        let is_quiet =
            |board: &mut Board| board.lines[self.line].inbox.is_empty() && !board.lines[self.line].has_ended;
        self.hub.with(is_quiet).unwrap_or(true)
    }

    /// The hub reads the lifeline, and `recv` tells of its end.
    fn service(&mut self, _ready: &[RawFd]) -> Result<(), Broken> {
        Ok(())
    }

    fn bulk(&mut self) -> Option<&mut dyn BulkLink> {
        Some(self)
    }
}

impl BulkLink for UcxLink {
    fn reaches(&self, span: &Span) -> bool {
        let by_rdma = |board: &mut Board| {
            // Each time that UCX is given GPU memory it sets SYNC_MEMOPS, which can wait for a stream that in turn waits
            // for a transfer.
            board.lines[self.line].far.as_ref().is_some_and(|far| far.takes_gpu_memory)
                && !reclaim::holds_a_stream()
                && board.ucp.registers(span)
        };
        // A NIC cannot register managed memory, nor most memory of pools and VMM.
        span.layout.is_none()
            && (span.is_host() || (span.class == Class::Legacy && self.hub.with(by_rdma) == Some(true)))
    }

    unsafe fn send(&mut self, frame: &[u8], data: &Span, transfer: u64) {
        // SAFETY: the caller vouches for the memory.
        self.hub.with(|board| unsafe { board.send_bulk(self.line, frame, data, transfer) });
    }

    unsafe fn receive(&mut self, into: &Span, transfer: u64) {
        // SAFETY: the caller vouches for the memory.
        self.hub.with(|board| unsafe { board.receive_bulk(self.line, into, transfer) });
    }
}

impl Drop for UcxLink {
    fn drop(&mut self) {
        self.hub.with(|board| board.close(self.line, self.hub.patience));
    }
}
