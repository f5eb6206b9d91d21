//! What `gpulane serve` runs. It is public for the command line only, and may change in any release.
//!
//! A GPU fault spoils a whole process, so each client gets a process of its own, the session. The listening process
//! creates no CUDA context. It kills a session when the client's connection to it ends, whatever that is doing.

mod handover;
mod session;

use std::io::{self, Read, Write};
use std::net::IpAddr;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

pub use handover::{Handed, Handover, Sessions};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
pub use session::run_session;

use super::protocol::{self, Admission, Hello, id};
use crate::{Endpoint, Error, Listener, Result};

/// How long a client may take to ask, and a session to start. The client waits longer.
const PATIENCE: Duration = Duration::from_secs(60);

/// What a server offers.
pub struct Server {
    /// CUDA's numbers for the GPUs.
    pub ordinals: Vec<usize>,
    /// The most bytes of buffers that one client may hold.
    pub quota: Option<usize>,
    /// The most clients at once.
    pub max_clients: usize,
    /// Makes a command that calls [`run_session`].
    pub session: fn() -> Command,
    /// Takes a line for the operator.
    pub log: fn(String),
}

/// What a session reads from its standard input, a socket, before it writes an [`Admission`] there.
#[derive(Serialize, Deserialize)]
struct Brief {
    ordinals: Vec<usize>,
    quota: Option<usize>,
    shared_key: [u8; 32],
    /// Where the server listens.
    ip: IpAddr,
}

fn write_message(mut socket: &UnixStream, message: &impl Serialize) -> io::Result<()> {
    let bytes = protocol::encode(message);
    socket.write_all(&[&(bytes.len() as u32).to_le_bytes(), &bytes[..]].concat())
}

fn read_message<T: DeserializeOwned>(mut socket: &UnixStream) -> io::Result<T> {
    let (mut len, mut bytes) = ([0; 4], Vec::new());
    socket.read_exact(&mut len)?;
    socket.take(u32::from_le_bytes(len).into()).read_to_end(&mut bytes)?;
    protocol::take(&mut &bytes[..]).map_err(io::Error::other)
}

/// Returns when the other process has ended.
fn wait_for_end(mut socket: &UnixStream) {
    let _ = socket.set_read_timeout(None).and_then(|()| io::copy(&mut socket, &mut io::sink()));
}

/// A session's process, which ends when this is dropped.
struct Session {
    child: Child,
    socket: UnixStream,
}

impl Drop for Session {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

impl Server {
    /// Serves the clients of a listener whose context has a key. It returns only if that fails.
    pub fn run(self, listener: &Listener) -> Result<std::convert::Infallible> {
        if !listener.worker().context().has_key() {
            return Err(Error::invalid("a server runs its clients' code, so it needs a key"));
        }
        let (server, clients) = (Arc::new(self), Arc::new(AtomicUsize::new(0)));
        let ip = listener.local_addr().ip();
        loop {
            let (client, theirs, clients) = (listener.accept().wait()?, server.clone(), clients.clone());
            let attend = move || {
                let ending = theirs.attend(&client, &clients, ip).unwrap_or_else(|error| error.to_string());
                (theirs.log)(format!("{}: {ending}", client.path().peer()));
            };
            if let Err(cause) = std::thread::Builder::new().name("gpulane-client".into()).spawn(attend) {
                (server.log)(format!("cannot start a thread for a client: {cause}"));
            }
        }
    }

    /// Stays with one client, and says how that ended.
    fn attend(&self, client: &Endpoint, clients: &AtomicUsize, ip: IpAddr) -> Result<String> {
        let hello = protocol::read::<Hello>(client.recv_am(id::HELLO).wait_timeout(PATIENCE)?);
        let has_room = clients.fetch_add(1, Ordering::Relaxed) < self.max_clients;
        let started = match hello {
            Ok(hello) if has_room => self.start(client, &hello, ip),
            Ok(_) => {
                Err(format!("it already has the {} clients that --max-clients allows", self.max_clients))
            }
            Err(error) => Err(error.to_string()),
        };
        let (session, admission): (_, Admission) = match started {
            Ok((session, admission)) => (Some(session).filter(|_| admission.is_ok()), admission),
            Err(reason) => (None, Err(reason)),
        };
        drop(protocol::send(client, id::HELLO, protocol::encode(&admission)));
        let ending = session.map(|session| self.watch(client, session));
        clients.fetch_sub(1, Ordering::Relaxed);
        let _ = client.close().wait_timeout(PATIENCE);
        Ok(ending.unwrap_or_else(|| format!("refused: {}", admission.err().unwrap_or_default())))
    }

    fn start(&self, client: &Endpoint, hello: &Hello, ip: IpAddr) -> Result<(Session, Admission), String> {
        let shared_key = hello.shared_key(client.worker().context().key().expect("run has checked it"));
        let brief = Brief { ordinals: self.ordinals.clone(), quota: self.quota, shared_key, ip };
        let start = || {
            let (socket, theirs) = UnixStream::pair()?;
            let child =
                (self.session)().stdin(OwnedFd::from(theirs)).stdout(Stdio::from(io::stderr())).spawn()?;
            let session = Session { child, socket };
            session.socket.set_read_timeout(Some(PATIENCE))?;
            write_message(&session.socket, &brief)?;
            read_message(&session.socket).map(|admission| (session, admission))
        };
        start().map_err(|cause: io::Error| format!("it cannot start a session: {cause}"))
    }

    /// Waits until the client or its session goes, and ends the other.
    fn watch(&self, client: &Endpoint, mut session: Session) -> String {
        let pid = session.child.id();
        (self.log)(format!("{}: session {pid} started", client.path().peer()));
        let Session { child, socket } = &mut session;
        std::thread::scope(|scope| {
            let watcher = std::thread::Builder::new().spawn_scoped(scope, || {
                wait_for_end(socket);
                client.abort();
            });
            if watcher.is_ok() {
                let _ = client.recv_am(id::NEVER).wait();
            }
            let _ = child.kill();
        });
        match std::os::unix::process::ExitStatusExt::signal(&child.wait().unwrap_or_default()) {
            None | Some(libc::SIGKILL) => format!("session {pid} ended"),
            Some(signal) => format!("session {pid} crashed with signal {signal}"),
        }
    }
}
