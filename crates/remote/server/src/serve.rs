//! The session's connections and threads.
//!
//! One thread at a time reads calls, and carries out the queued ones in their order. Before a call that the client
//! waits for, it leaves the reading to another thread. So no wait of one of the client's threads holds up the others.

use std::io::{self, BufReader};
use std::net::{TcpListener, TcpStream};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use gpulane::devices::server::Handover;
use gpulane_abi::error::{Error, Result};
use gpulane_remote_protocol::agent::seal;
use gpulane_remote_protocol::wire::{Header, Notice, Reader, read_frame};
use gpulane_remote_protocol::{Id, proof};
use parking_lot::Mutex;

use crate::dispatch::dispatch;
use crate::greeting::greeting;
use crate::peers::Peers;
use crate::session::{Call, Session};

/// With this many of the client's threads waiting, the calls of the others wait too.
const MOST_THREADS: usize = 256;
/// How long a caller may take to show the key. Meanwhile the real client waits.
const PROOF_TIMEOUT: Duration = Duration::from_secs(3);
/// `CU_STREAM_CAPTURE_MODE_RELAXED`.
const RELAXED: u32 = 2;

/// Serves a program until it ends, and then ends this process. It returns only if it cannot start.
pub fn serve(handover: Handover) -> io::Result<std::convert::Infallible> {
    let ordinals: Vec<_> = handover.ordinals.iter().map(|&ordinal| ordinal as i32).collect();
    let listener = TcpListener::bind((handover.ip, 0))?;
    let address = handover.worker.address().map_err(io::Error::other)?.to_bytes();
    handover.greet(seal(&greeting(&ordinals, listener.local_addr()?.port(), address)).into());
    let [calls, answers] = accept(listener, &handover.shared_key)?;

    let (quota, peers) = (handover.quota.map(|bytes| bytes as u64), Peers::new(handover.worker.clone()));
    let session = Session { ordinals, quota, peers, ..Session::default() };
    session.outbox.open(calls.try_clone()?)?;
    let input = BufReader::with_capacity(64 << 10, calls).into();
    let crew = &*Box::leak(Box::new(Crew { session, input, threads: 0.into(), busy: 0.into() }));
    // A thread that died would leave the client waiting.
    std::panic::set_hook(Box::new(|_| std::process::abort()));
    crew.add_thread()?;
    std::thread::Builder::new().name("gpulane-outbox".into()).spawn(|| crew.session.outbox.keep_sending())?;
    loop {
        let mut body = Vec::new();
        let header = read_frame(&mut &answers, &mut body).unwrap_or_else(|_| end());
        crew.session.outbox.answer(header.subject, header.ticket, body);
    }
}

/// The process's end frees all that the client had. An orderly one would wait for kernels that may never end.
fn end() -> ! {
    // SAFETY: it runs no code of this process, and so cannot race with its other threads.
    unsafe { libc::_exit(0) }
}

/// The connections, by role. The port closes once it has both.
fn accept(listener: TcpListener, key: &[u8; 32]) -> io::Result<[TcpStream; 2]> {
    let mut sockets = [None, None];
    loop {
        if let [Some(calls), Some(answers)] = sockets {
            return Ok([calls, answers]);
        }
        let (socket, caller) = listener.accept()?;
        let shown = socket.set_read_timeout(Some(PROOF_TIMEOUT)).and_then(|()| proof::demand(&socket, key));
        match shown
            .and_then(|role| socket.set_read_timeout(None).and(socket.set_nodelay(true)).map(|()| role))
        {
            Ok(role) => sockets[usize::from(role != proof::CALLS)] = Some(socket),
            Err(cause) => eprintln!("gpulane serve: {caller}: refused: {cause}"),
        }
    }
}

struct Crew {
    session: Session,
    input: Mutex<BufReader<TcpStream>>,
    threads: AtomicUsize,
    /// How many are in a call that the client waits for.
    busy: AtomicUsize,
}

impl Crew {
    fn add_thread(&'static self) -> io::Result<()> {
        std::thread::Builder::new().name("gpulane-calls".into()).spawn(|| self.work())?;
        self.threads.fetch_add(1, SeqCst);
        Ok(())
    }

    fn work(&'static self) -> ! {
        let (mut body, mut reply, mut mode) = (Vec::new(), Vec::new(), RELAXED);
        let _ = call!(cuThreadExchangeStreamCaptureMode(&raw mut mode));
        loop {
            let mut input = self.input.lock();
            let header = loop {
                let header = read_frame(&mut *input, &mut body).unwrap_or_else(|_| end());
                if header.ticket != 0 {
                    break header;
                }
                if let Err(Error(code)) = execute(&self.session, header, &body, &mut reply) {
                    let failure = [header.kind, code];
                    self.session.outbox.send(Notice::Failed, header.subject, 0, bytemuck::bytes_of(&failure));
                }
            };
            let busy = self.busy.fetch_add(1, SeqCst) + 1;
            if busy >= self.threads.load(SeqCst) && busy < MOST_THREADS {
                // Without another, the next call waits for this one.
                let _ = self.add_thread();
            }
            drop(input);
            let code = execute(&self.session, header, &body, &mut reply).err().map_or(0, |error| error.0);
            self.busy.fetch_sub(1, SeqCst);
            self.session.outbox.send(Notice::Reply, code, header.ticket, &reply);
        }
    }
}

fn execute(session: &Session, header: Header, body: &[u8], reply: &mut Vec<u8>) -> Result {
    reply.clear();
    let id = *Id::ALL.get(header.kind as usize).ok_or(Error::NOT_SUPPORTED)?;
    let context = match header.subject {
        0 => None,
        id => Some(session.contexts.read().get(&id).cloned().ok_or(Error::CONTEXT_IS_DESTROYED)?),
    };
    context.iter().try_for_each(|context| context.enter())?;
    dispatch(id, &mut Call { session, context, input: Reader(body), reply, scalars_on_device: [false; 2] })
}

/// Carries out frames of calls, with libraries whose functions do nothing.
#[cfg(fuzzing)]
pub fn feed_calls(mut frames: &[u8]) {
    let session = Session { ordinals: vec![0, 1], quota: Some(1 << 30), ..Session::default() };
    let (mut body, mut reply) = (Vec::new(), Vec::new());
    while let Ok(header) = read_frame(&mut frames, &mut body) {
        let _ = execute(&session, header, &body, &mut reply);
    }
}
