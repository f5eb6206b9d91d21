//! Starts an example's peers, as a job launcher would: as copies of its process, or with `--threads` as threads of it.

#![allow(dead_code, reason = "each example uses a part of it")]

use std::io::{Read, Write};
use std::process::{Child, Command, Stdio};
use std::thread::JoinHandle;

use anyhow::{Context, Result, anyhow, bail, ensure};

/// What a peer runs, given its rank and the bytes that it was started with.
pub type Body = fn(usize, &[u8]) -> Result<()>;

/// Runs `first` in the process that the user started, and `peer` in those that it starts. `flags` are the example's own.
pub fn main(first: fn() -> Result<()>, peer: Body, flags: &[&str]) -> Result<()> {
    let is_known = |word: &String| word == "--threads" || flags.contains(&word.as_str());
    match &std::env::args().skip(1).filter(|word| !is_known(word)).collect::<Vec<_>>()[..] {
        [] => first(),
        [flag, rank] if flag == "--rank" => {
            let mut bytes = Vec::new();
            std::io::stdin().read_to_end(&mut bytes)?;
            peer(rank.parse()?, &bytes)
        }
        _ => bail!(
            "the options are {}",
            [flags, &["--threads, which runs all peers in one process"]].concat().join(" and ")
        ),
    }
}

pub fn has_flag(flag: &str) -> bool {
    std::env::args().any(|word| word == flag)
}

/// The context of a rank's GPU. The ranks go round the GPUs that there are.
pub fn open_gpu(rank: usize) -> Result<gpulane::Context> {
    let gpus =
        gpulane::Context::host()?.topology().gpus().iter().filter(|gpu| gpu.cuda_ordinal().is_some()).count();
    Ok(gpulane::Context::open(rank % gpus.max(1))?)
}

pub enum Peer {
    Process(Child),
    Thread(Option<JoinHandle<Result<()>>>),
}

impl Peer {
    pub fn start(body: Body, rank: usize, bytes: &[u8]) -> Result<Self> {
        if has_flag("--threads") {
            let bytes = bytes.to_vec();
            return Ok(Self::Thread(Some(std::thread::spawn(move || body(rank, &bytes)))));
        }
        let mut command = Command::new(std::env::current_exe()?);
        command.args(std::env::args().skip(1));
        let mut child = command.args(["--rank", &rank.to_string()]).stdin(Stdio::piped()).spawn()?;
        child.stdin.take().context("it has no input")?.write_all(bytes)?;
        Ok(Self::Process(child))
    }

    /// Kills a process. A thread cannot be killed, so its connection is cut instead.
    pub fn kill(&mut self, connection: &gpulane::Endpoint) -> Result<()> {
        match self {
            Self::Process(child) => child.kill()?,
            Self::Thread(_) => connection.abort(),
        }
        Ok(())
    }

    /// Waits for its end, and fails if it has.
    pub fn join(&mut self) -> Result<()> {
        match self {
            Self::Process(child) => ensure!(child.wait()?.success(), "a peer has failed"),
            Self::Thread(thread) => thread
                .take()
                .context("it has ended")?
                .join()
                .map_err(|_| anyhow!("a peer has panicked"))??,
        }
        Ok(())
    }
}

/// No process outlives a failure of the first.
impl Drop for Peer {
    fn drop(&mut self) {
        if let Self::Process(child) = self {
            let _ = child.kill().and_then(|()| child.wait());
        }
    }
}
