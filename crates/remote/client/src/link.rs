//! The connections to one session. A thread sends the queued calls in batches, and another reads what comes back.

use std::io::{self, BufReader, Write};
use std::net::{Shutdown, TcpStream};
use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::*};
use std::sync::mpsc::{self, SyncSender, TryRecvError};
use std::time::{Duration, Instant};

use gpulane_abi::error::{Error, Result, ensure};
use gpulane_remote_protocol::agent::Grant;
use gpulane_remote_protocol::proof;
use gpulane_remote_protocol::wire::{Header, Notice, Reader, put_frame, read_frame};
use hashbrown::HashMap;
use parking_lot::{Condvar, Mutex};

use crate::arguments::Via;
use crate::{calls, client, context, errands, report};

/// A caller that finds this many bytes queued sends them itself, and so cannot outrun the server.
const LONGEST_QUEUE: usize = 64 << 10;
/// The sender's rest after a batch. Meanwhile calls are queued without the cost of waking it.
const LINGER: Duration = Duration::from_micros(20);
/// How long a caller looks for its reply before it sleeps.
const SPIN: Duration = Duration::from_micros(200);

pub struct Link {
    pub name: String,
    /// Among the client's sessions.
    pub index: u32,
    /// Of the session's worker.
    pub address: Vec<u8>,
    /// It grows when a call is sent, and again when its reply has come.
    pub activity: AtomicU64,
    /// How many streams began a capture. One of any context here may have joined it.
    pub captures: AtomicU32,
    /// Whether a stream has ever waited for a word of GPU memory, which the program may set at any time.
    pub has_gates: AtomicBool,
    calls: TcpStream,
    answers: Mutex<TcpStream>,
    queue: Mutex<Vec<u8>>,
    has_calls: Condvar,
    /// Held from taking a batch until it is sent, which keeps batches in order. It holds the spare buffer.
    turn: Mutex<Vec<u8>>,
    tickets: AtomicU32,
    waiters: Mutex<HashMap<u32, SyncSender<Result<Vec<u8>>>>>,
    is_lost: AtomicBool,
}

/// Programs' host functions run on these threads, and expect a C thread's stack.
pub fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> io::Result<()> {
    std::thread::Builder::new().name(name.into()).stack_size(8 << 20).spawn(body).map(drop)
}

impl Link {
    pub fn open(grant: &Grant, index: usize) -> io::Result<&'static Self> {
        let (name, greeting) = grant.sessions[index].clone();
        let link = &*Box::leak(Box::new(Self {
            name,
            index: index as u32,
            address: greeting.address,
            activity: 0.into(),
            captures: 0.into(),
            has_gates: false.into(),
            calls: grant.connect(index, proof::CALLS)?,
            answers: grant.connect(index, proof::ANSWERS)?.into(),
            queue: Mutex::default(),
            has_calls: Condvar::new(),
            turn: Mutex::default(),
            tickets: 0.into(),
            waiters: Mutex::default(),
            is_lost: false.into(),
        }));
        spawn("gpulane-calls", || link.keep_sending())?;
        spawn("gpulane-notices", || link.lose(&link.keep_reading())).map(|()| link)
    }

    pub fn descriptors(&self) -> [RawFd; 2] {
        [self.calls.as_raw_fd(), self.answers.lock().as_raw_fd()]
    }

    pub fn is_capturing(&self) -> bool {
        self.captures.load(Relaxed) > 0
    }

    pub fn check(&self) -> Result {
        ensure(!self.is_lost.load(Acquire), Error::DEVICE_UNAVAILABLE)
    }

    fn keep_sending(&self) {
        loop {
            self.has_calls.wait_while(&mut self.queue.lock(), |queue| queue.is_empty());
            self.flush(&[]);
            std::thread::sleep(LINGER);
        }
    }

    /// Sends the queue, and then `last`. It is the reading thread that draws the consequences of a failure.
    fn flush(&self, last: &[u8]) {
        let mut batch = self.turn.lock();
        std::mem::swap(&mut *self.queue.lock(), &mut *batch);
        report::BYTES_SENT.fetch_add((batch.len() + last.len()) as u64, Relaxed);
        if (&self.calls).write_all(&batch).and_then(|()| (&self.calls).write_all(last)).is_err() {
            let _ = self.calls.shutdown(Shutdown::Both);
        }
        batch.clear();
    }

    fn send(&self, frame: &[u8], at_once: bool) {
        if frame.len() >= LONGEST_QUEUE {
            return self.flush(frame);
        }
        let mut queue = self.queue.lock();
        queue.extend_from_slice(frame);
        let is_due = at_once || queue.len() >= LONGEST_QUEUE;
        drop(queue);
        if is_due { self.flush(&[]) } else { _ = self.has_calls.notify_one() }
    }

    /// `frame` starts with room for `header`.
    pub fn push(&self, header: Header, frame: &mut [u8]) -> Result {
        self.check()?;
        frame[..size_of::<Header>()].copy_from_slice(bytemuck::bytes_of(&header));
        self.send(frame, header.ticket != 0);
        // Only now, so that a wait which has seen this count is behind the call.
        self.activity.fetch_add(1, SeqCst);
        Ok(())
    }

    /// Sends a call, and waits for its reply.
    pub fn ask(&self, header: Header, frame: &mut [u8]) -> Result<Vec<u8>> {
        let (ticket, (sender, reply)) = (self.tickets.fetch_add(2, Relaxed) + 1, mpsc::sync_channel(1));
        self.waiters.lock().insert(ticket, sender);
        self.push(Header { ticket, ..header }, frame)
            .inspect_err(|_| _ = self.waiters.lock().remove(&ticket))?;
        let start = Instant::now();
        let outcome = loop {
            match reply.try_recv() {
                Err(TryRecvError::Empty) if start.elapsed() < SPIN => std::thread::yield_now(),
                Err(_) => break reply.recv().unwrap_or(Err(Error::DEVICE_UNAVAILABLE)),
                Ok(outcome) => break outcome,
            }
        };
        self.activity.fetch_add(1, SeqCst);
        outcome
    }

    pub fn answer(&self, errand: u32, ticket: u32, body: &[u8]) {
        let mut frame = Vec::new();
        put_frame(&mut frame, 0, errand, ticket, body);
        report::BYTES_SENT.fetch_add(frame.len() as u64, Relaxed);
        if self.answers.lock().write_all(&frame).is_err() {
            let _ = self.calls.shutdown(Shutdown::Both);
        }
    }

    fn keep_reading(&'static self) -> io::Error {
        let (mut input, mut body) = (BufReader::with_capacity(64 << 10, &self.calls), Vec::new());
        loop {
            let header = match read_frame(&mut input, &mut body) {
                Ok(header) => header,
                Err(cause) => return cause,
            };
            report::BYTES_RECEIVED.fetch_add((size_of::<Header>() + body.len()) as u64, Relaxed);
            if self.take_notice(header, &body).is_err() {
                return io::Error::other("it sent a malformed notice");
            }
        }
    }

    fn take_notice(&'static self, Header { kind, subject, ticket, .. }: Header, body: &[u8]) -> Result {
        match Notice::ALL.get(kind as usize).ok_or(Error::INVALID_VALUE)? {
            Notice::Reply => {
                let waiter = self.waiters.lock().remove(&ticket).ok_or(Error::INVALID_VALUE)?;
                let _ = waiter.send(ensure(subject == 0, Error(subject)).map(|()| body.to_vec()));
            }
            Notice::Failed => {
                let [call, code] = Reader(body).take()?;
                context::find(|context| context.id() == subject)
                    .iter()
                    .for_each(|context| context.defer(call, Error(code)));
            }
            Notice::Data => errands::deliver(self, subject, body)?,
            Notice::Ask => errands::run(self, subject, ticket)?,
            Notice::Release => errands::forget(&[subject]),
            Notice::Print => report::print(subject, body),
            Notice::Beat => {}
        }
        Ok(())
    }

    /// Only the reading thread calls it, so no download lands after a call has said that the server is lost.
    fn lose(&'static self, cause: &io::Error) {
        let reason = match cause.kind() {
            io::ErrorKind::WouldBlock | io::ErrorKind::TimedOut => {
                "it was silent for GPULANE_KEEP_ALIVE".into()
            }
            io::ErrorKind::UnexpectedEof => "its session has ended".into(),
            _ => cause.to_string(),
        };
        report::say(format_args!("lost the server {}: {reason}", self.name));
        self.is_lost.store(true, Release);
        self.waiters.lock().clear();
        let _ = self.calls.shutdown(Shutdown::Both);
        errands::fail(|context| context.device.link.index == self.index, Error::DEVICE_UNAVAILABLE);
        for link in client::get().iter().flat_map(|client| &client.links) {
            let _ = calls::forget_peer(Via(link), self.index);
        }
    }
}
