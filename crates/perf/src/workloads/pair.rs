//! The two processes, which run the same workloads in step.

use std::process::{Child, Command};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use gpulane::{Address, Context, Endpoint, RecvBuffer, RemoteKey, Request, Worker};

/// Tells the second process where the first listens.
const LEADER: &str = "GPULANE_WORKLOADS_LEADER";
const PATIENCE: Duration = Duration::from_secs(30);
const TALK: u64 = u64::MAX;

pub struct Pair {
    pub context: Context,
    pub peer: Endpoint,
    pub leads: bool,
    follower: Option<Child>,
}

/// Lets the buffer of a failed request go, since an `anyhow::Error` cannot hold it.
#[inline(always)]
pub fn wait<B: Send, T>(request: Request<B, T>) -> Result<T> {
    Ok(request.wait().map_err(gpulane::Error::from)?)
}

/// `full`, or on the simulator, which only tests the workloads, a small part of it.
pub fn scaled(full: usize) -> usize {
    if gpulane::sim::is_simulated() { (full / 64).max(4) } else { full }
}

/// The microseconds that `work` takes for each of `count` items.
pub fn time_each(count: usize, work: impl FnOnce() -> Result<()>) -> Result<f64> {
    let start = Instant::now();
    work().map(|()| start.elapsed().as_secs_f64() * 1e6 / count as f64)
}

pub fn median(rounds: usize, round: impl FnMut(usize) -> Result<f64>) -> Result<f64> {
    let mut times = (0..rounds).map(round).collect::<Result<Vec<_>>>()?;
    times.sort_by(f64::total_cmp);
    Ok(times[rounds / 2])
}

impl Pair {
    pub fn start(arguments: &[String]) -> Result<Self> {
        let context = Context::open(0)?;
        if let Ok(leader) = std::env::var(LEADER) {
            return Ok(Self {
                peer: context.worker()?.connect_to(leader)?,
                context,
                leads: false,
                follower: None,
            });
        }
        let (listener, mut command) =
            (context.worker()?.listen("127.0.0.1:0")?, Command::new(std::env::current_exe()?));
        let follower = Some(command.args(arguments).env(LEADER, listener.local_addr().to_string()).spawn()?);
        Ok(Self { peer: listener.accept().wait_timeout(PATIENCE)?, context, leads: true, follower })
    }

    pub fn end(self) -> Result<()> {
        self.peer.close().wait()?;
        if let Some(mut follower) = self.follower {
            ensure!(follower.wait()?.success(), "the second process failed");
        }
        Ok(())
    }

    /// Sends these bytes, and returns the other side's.
    fn swap(&self, bytes: Vec<u8>) -> Result<Vec<u8>> {
        let sent = self.peer.send(TALK, bytes);
        let (theirs, _) = wait(self.peer.recv_bytes(TALK))?;
        wait(sent).map(|_| theirs)
    }

    pub fn meet(&self) -> Result<()> {
        self.swap(Vec::new()).map(drop)
    }

    pub fn swap_keys(&self, key: RemoteKey) -> Result<RemoteKey> {
        Ok(RemoteKey::from_bytes(&self.swap(key.to_bytes())?)?)
    }

    pub fn swap_addresses(&self, worker: &Worker) -> Result<Address> {
        Ok(Address::from_bytes(&self.swap(worker.address()?.to_bytes())?)?)
    }

    /// The leader sends the buffer, and the follower receives into it.
    pub fn pass<B: RecvBuffer>(&self, buffer: B) -> Result<B> {
        if self.leads { wait(self.peer.send(1, buffer)) } else { Ok(wait(self.peer.recv(1, buffer))?.0) }
    }

    /// The median time of a step that both sides take.
    pub fn time(&self, rounds: usize, mut step: impl FnMut(usize) -> Result<()>) -> Result<f64> {
        self.meet()?;
        median(scaled(rounds), |round| time_each(1, || step(round)))
    }
}
