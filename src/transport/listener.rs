//! Meeting by host and port. TCP only checks the key and hands over an address: the connection then takes the best lane.

use std::fmt::Display;
use std::io;
use std::net::{SocketAddr, TcpListener, ToSocketAddrs};
use std::sync::mpsc;
use std::time::Duration;

use super::bootstrap::TcpAcceptor;
use super::bootstrap::handshake::{Admission, Caller};
use super::config::deadline_after;
use super::core::Outcome;
use super::endpoint::Endpoint;
use super::lanes::CONNECTION_DESCRIPTORS;
use super::request::Request;
use super::worker::Worker;
use crate::process::unguessable;
use crate::{Error, Result, descriptors, process};

/// A TCP port at which peers ask for a worker, with [`Worker::connect_to`].
///
/// ```
/// let context = gpulane::Context::host()?;
/// let listener = context.worker()?.listen("127.0.0.1:0")?;
/// let client = context.worker()?.connect_to(listener.local_addr())?;
/// let server = listener.accept().wait()?;
/// client.write(b"hello".to_vec()).wait()?;
/// assert_eq!(server.read_exact(vec![0u8; 5]).wait()?, b"hello");
/// # Ok::<(), gpulane::Error>(())
/// ```
#[derive(Debug)]
pub struct Listener {
    worker: Worker,
    token: u64,
    local_addr: SocketAddr,
    tcp_acceptor: Option<TcpAcceptor>,
}

impl Worker {
    /// Listens at `host:port`. Port 0 takes a free one.
    ///
    /// With a [`Key`](crate::Key), every caller must prove it. Without one, only loopback is allowed, and only processes
    /// of the same user can connect.
    pub fn listen(&self, at: impl Display) -> Result<Listener> {
        process::refuse_fork()?;
        let (at, shared, token) = (at.to_string(), self.shared(), u64::from_le_bytes(unguessable()?).max(1));
        let failed = |cause| Error::io(format!("listen on {at}"), cause);
        let candidates = resolve(&at, shared.info.config.connect_timeout).map_err(failed)?;
        if !self.context().has_key() && !candidates.iter().all(|at| at.ip().to_canonical().is_loopback()) {
            return Err(Error::invalid(format!(
                "listening on {at}, beyond loopback, needs a key: set GPULANE_KEY or GPULANE_KEY_FILE"
            )));
        }
        let socket = TcpListener::bind(&candidates[..]).map_err(failed)?;
        let mut listener = Listener {
            worker: self.clone(),
            token,
            local_addr: socket.local_addr().map_err(failed)?,
            tcp_acceptor: None,
        };
        shared.lock().listen_on_unix()?;
        shared.lock().open_accept_queue(token);
        listener.tcp_acceptor = Some(TcpAcceptor::open(vec![socket], shared, shared.address.clone(), token)?);
        Ok(listener)
    }

    /// An endpoint to the worker that listens at `host:port`. It blocks for at most the `connect_timeout`.
    pub fn connect_to(&self, at: impl Display) -> Result<Endpoint> {
        process::refuse_fork()?;
        let config = self.shared().info.config.clone();
        let caller = Caller {
            peer: at.to_string(),
            worker: None,
            deadline: deadline_after(config.connect_timeout),
            config,
        };
        // The resolver opens files too, and would report their lack as an unknown name.
        descriptors::check(CONNECTION_DESCRIPTORS, "connect")?;
        let candidates = resolve(&caller.peer, caller.time_left())
            .map_err(|cause| caller.unreachable(format!("it is no known host and port: {cause}")))?;
        let Admission { address, token, control } = caller.enter_any(&candidates)?;
        self.dial(&address, token, control)
    }
}

/// The system's resolver has no deadline, so it runs on a thread that can be left behind.
pub(crate) fn resolve(at: &str, timeout: Duration) -> io::Result<Vec<SocketAddr>> {
    if let Ok(literal) = at.parse() {
        return Ok(vec![literal]);
    }
    let ((sender, answer), at) = (mpsc::channel(), at.to_owned());
    std::thread::Builder::new().spawn(move || sender.send(at.to_socket_addrs().map(Vec::from_iter)))?;
    answer.recv_timeout(timeout).unwrap_or_else(|_| Err(io::ErrorKind::TimedOut.into()))
}

impl Listener {
    /// The address and port that it listens on.
    pub fn local_addr(&self) -> SocketAddr {
        self.local_addr
    }

    /// The worker that it leads to.
    pub fn worker(&self) -> &Worker {
        &self.worker
    }

    /// Waits for the next peer that connects. It fails with [`Error::Closed`] if the listener is dropped first.
    ///
    /// Cancel-safe: the connection of a dropped request goes to the next `accept`.
    pub fn accept(&self) -> Request<(), Endpoint> {
        let finish = |(), outcome: &Outcome, worker: std::borrow::Cow<Worker>| {
            Endpoint::on(&worker, outcome.conn, true)
                .expect("an accepted connection is counted among its handles")
        };
        self.worker.post_sink((), finish, |state, _| Ok(Some(state.post_accept(self.token))))
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.tcp_acceptor = None;
        if !process::is_fork() {
            self.worker.shared().lock().close_accept_queue(self.token);
        }
    }
}
