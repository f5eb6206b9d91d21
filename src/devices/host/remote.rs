//! A session on a server. A thread sends the queued calls: those that arrive during one send make up the next batch.

use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;
use std::time::Duration;

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::Host;
use crate::devices::protocol::{self, Admission, Answer, Call, GpuFacts, Hello, Welcome, id};
use crate::{Address, Context, Endpoint, Error, Result, Worker, WorkerId};

/// A caller that finds this many bytes queued sends them itself, and so cannot outrun the server.
const LONGEST_QUEUE: usize = 256 << 10;
/// A session starts the CUDA driver, which takes many seconds on a large host without persistence mode.
const ADMISSION_TIMEOUT: Duration = Duration::from_secs(90);

/// A connection to a server's listener. The session lives as long as it does.
pub struct Lobby {
    name: String,
    endpoint: Endpoint,
}

impl Lobby {
    /// `context` has the server's key.
    pub fn enter(name: &str, context: &Context) -> Result<Self> {
        if !context.has_key() {
            let reason = "a server needs its key; set GPULANE_KEY_FILE or GPULANE_KEY";
            return Err(Error::Key { peer: name.into(), reason });
        }
        Ok(Self { name: name.into(), endpoint: context.worker()?.connect_to(name)? })
    }

    /// The same for all names of one server.
    pub fn server(&self) -> WorkerId {
        self.endpoint.peer()
    }

    /// Asks for a session whose worker has `shared_key`.
    pub fn ask(&self, shared_key: [u8; 32]) -> Result<()> {
        let key = self.endpoint.worker().context().key().expect("entering has checked it");
        // If it fails, so does the wait for the answer.
        drop(protocol::send(&self.endpoint, id::HELLO, protocol::encode(&Hello::new(key, shared_key)?)));
        Ok(())
    }

    fn unreachable(&self, reason: String) -> Error {
        Error::Unreachable { peer: self.name.clone(), reason }
    }

    /// Waits for the session.
    pub fn welcome(&self) -> Result<Welcome> {
        let admission = self.endpoint.recv_am(id::HELLO).wait_timeout(ADMISSION_TIMEOUT);
        let admission =
            admission.map_err(|cause| self.unreachable(format!("it started no session: {cause}")))?;
        protocol::read::<Admission>(admission)?.map_err(|reason| self.unreachable(reason))
    }

    /// Connects `worker` to the session, with this first message.
    pub fn open(&self, worker: &Worker, welcome: &Welcome, id: u64, request: &[u8]) -> Result<Endpoint> {
        let address = Address::from_bytes(&welcome.address)?;
        let open = || {
            let endpoint = worker.connect(&address)?;
            protocol::send(&endpoint, id, request.to_vec()).wait_timeout(ADMISSION_TIMEOUT)?;
            endpoint.flush().wait_timeout(ADMISSION_TIMEOUT)?;
            Ok(endpoint)
        };
        open().map_err(|cause: Error| self.unreachable(format!("its session is out of reach: {cause}")))
    }

    /// Waits for the session, and connects `worker` to it.
    pub fn join(self, worker: &Worker, timeout: Duration) -> Result<(Remote, Vec<GpuFacts>)> {
        let welcome = self.welcome()?;
        let open = |id| self.open(worker, &welcome, id, &[]);
        let (calls, data) = (open(id::OPEN_CALLS)?, open(id::OPEN_DATA)?);
        let (queue, turn, has_calls, lost) = Default::default();
        let line = Arc::new(Line { lobby: self, calls, data, timeout, queue, turn, has_calls, lost });
        let (thread, theirs) = (std::thread::Builder::new().name("gpulane-calls".into()), line.clone());
        let sender = thread.spawn(move || theirs.keep_sending());
        let sender = Some(sender.map_err(|cause| Error::io("start the devices' thread", cause))?);
        Ok((Remote { line, sender }, welcome.gpus))
    }
}

pub struct Remote {
    line: Arc<Line>,
    sender: Option<JoinHandle<()>>,
}

struct Line {
    lobby: Lobby,
    calls: Endpoint,
    /// Apart from `calls`, so that a session which has stopped reading those still gets the data that it waits for.
    data: Endpoint,
    timeout: Duration,
    queue: Mutex<Vec<u8>>,
    /// Held from taking a batch until it is sent, which keeps batches in order. It holds the spare buffer.
    turn: Mutex<Vec<u8>>,
    has_calls: Condvar,
    lost: OnceLock<Error>,
}

impl Line {
    fn keep_sending(&self) {
        let mut queue = self.queue.lock();
        while self.lost.get().is_none() {
            if queue.is_empty() {
                self.has_calls.wait(&mut queue);
            } else {
                // A failure is kept in `lost`.
                MutexGuard::unlocked(&mut queue, || drop(self.flush()));
            }
        }
    }

    fn flush(&self) -> Result<()> {
        let mut spare = self.turn.lock();
        let batch = std::mem::replace(&mut *self.queue.lock(), std::mem::take(&mut *spare));
        *spare = match batch.is_empty() {
            true => batch,
            false => protocol::send(&self.calls, id::CALLS, batch)
                .wait_timeout(self.timeout)
                .map_err(|cause| self.lose(cause.into()))?,
        };
        spare.clear();
        spare.shrink_to(2 * LONGEST_QUEUE);
        self.check()
    }

    fn check(&self) -> Result<()> {
        self.lost.get().cloned().map_or(Ok(()), Err)
    }

    /// Ending the lobby's connection ends the session, so that no other host waits for it.
    fn lose(&self, cause: Error) -> Error {
        let reason = match cause {
            Error::PeerLost { reason, .. } => reason,
            Error::Timeout => format!("it did not answer within the map's timeout of {:?}", self.timeout),
            other => other.to_string(),
        };
        let error =
            self.lost.get_or_init(|| Error::PeerLost { peer: format!("server {}", self.lobby.name), reason });
        [&self.calls, &self.data, &self.lobby.endpoint].into_iter().for_each(Endpoint::abort);
        let _queue = self.queue.lock();
        self.has_calls.notify_one();
        error.clone()
    }
}

impl Host for Remote {
    fn push(&self, call: Call<'_>) {
        if self.line.lost.get().is_none() {
            protocol::append(&mut self.line.queue.lock(), &call);
            self.line.has_calls.notify_one();
        }
    }

    fn relieve(&self) -> Result<()> {
        if self.line.queue.lock().len() >= LONGEST_QUEUE { self.line.flush() } else { self.line.check() }
    }

    fn answer(&self, serial: u64) -> Result<Answer> {
        self.line.flush()?;
        let message = self.line.calls.recv_am(serial).wait_timeout(self.line.timeout).map_err(Error::from);
        message.and_then(protocol::read).map_err(|cause| self.lose(cause))
    }

    fn data(&self) -> Result<Endpoint> {
        self.line.flush().map(|()| self.line.data.clone())
    }

    fn timeout(&self) -> Duration {
        self.line.timeout
    }

    fn address(&self) -> Result<Address> {
        self.line.check().map(|()| self.line.data.path().peer().clone())
    }

    fn client_bytes(&self) -> u64 {
        let bytes = |endpoint: &Endpoint| endpoint.counters().bytes_sent + endpoint.counters().bytes_received;
        bytes(&self.line.calls) + bytes(&self.line.data)
    }

    fn lose(&self, cause: Error) -> Error {
        self.line.lose(cause)
    }
}

impl Drop for Remote {
    fn drop(&mut self) {
        self.line.lose(Error::Closed);
        let _ = self.sender.take().map(JoinHandle::join);
    }
}
