//! An all-gather through rank 0, for ranks that know only its host and port. It lasts until their team has started.

use std::net::{SocketAddr, TcpListener};
use std::time::{Duration, Instant};

use super::exchange::{receive, send};
use super::links::blame;
use crate::transport::for_teams::{deadline_after, resolve};
use crate::{Context, Endpoint, Error, Listener, Result};

/// The ids of its active messages. A knock follows a whole hello, so that reading one never waits.
const HELLO: u64 = 1;
const KNOCK: u64 = 2;
const VERDICT: u64 = 3;
const BYTES: u64 = 4;

/// The shortest and the longest pause between tries to reach rank 0.
const PAUSES: [Duration; 2] = [Duration::from_millis(2), Duration::from_millis(250)];
/// How much longer than rank 0 the others wait, so that they hear which ranks it has missed.
const SLACK: Duration = Duration::from_secs(1);

/// A rank's job, its number and the size that it expects.
type Hello = (u64, usize, usize);

pub struct Meeting {
    rank: usize,
    /// At rank 0 those to all others, and elsewhere that to rank 0.
    endpoints: Vec<Endpoint>,
    timeout: Duration,
}

impl Meeting {
    pub fn open(context: &Context, at: &str, hello: Hello) -> Result<Self> {
        let ((_, rank, size), timeout) = (hello, context.config().team_timeout);
        let endpoints = match rank {
            _ if size == 1 => Vec::new(),
            0 => admit(listen(context, at)?, hello, timeout)?,
            _ => vec![join(context, at, hello, timeout)?],
        };
        Ok(Self { rank, endpoints, timeout })
    }

    pub fn all_gather(&self, own: &[u8]) -> Result<Vec<Vec<u8>>> {
        if self.rank != 0 {
            send(&self.endpoints[0], BYTES, &own);
            return verdict(&self.endpoints[0], self.timeout);
        }
        let deadline = deadline_after(self.timeout);
        let others = (1..)
            .zip(&self.endpoints)
            .map(|(rank, from)| receive(from, BYTES, deadline).map_err(blame(rank)));
        announce(&self.endpoints, [Ok(own.to_vec())].into_iter().chain(others).collect())
    }
}

/// Tells the others rank 0's result. That has left when this returns, as rank 0 may exit next.
fn announce<'a, T: serde::Serialize>(
    to: impl IntoIterator<Item = &'a Endpoint>,
    result: Result<T>,
) -> Result<T> {
    let tell = |to: &Endpoint| {
        send(to, VERDICT, &result.as_ref().map_err(Error::to_string));
        to.flush()
    };
    drop(crate::wait_all(to.into_iter().map(tell), if result.is_ok() { 60 * SLACK } else { SLACK }));
    result
}

fn verdict<T: serde::de::DeserializeOwned>(root: &Endpoint, timeout: Duration) -> Result<T> {
    let verdict: Result<T, String> =
        receive(root, VERDICT, deadline_after(timeout + SLACK)).map_err(blame(0))?;
    verdict.map_err(|reason| Error::Unreachable { peer: "the team".into(), reason })
}

/// Without a key only this host can be reached, and only on loopback. So any other address of this host stands for that.
fn without_key(context: &Context, at: &str) -> Result<SocketAddr> {
    let unknown = |cause| Error::io(format!("find the host and port {at:?}"), cause);
    let mut candidates = resolve(at, context.config().connect_timeout).map_err(unknown)?;
    candidates.sort_by_key(|at| (!at.ip().is_loopback(), at.is_ipv6()));
    match candidates.into_iter().find(|at| TcpListener::bind((at.ip(), 0)).is_ok()) {
        Some(own) if own.ip().is_loopback() && at.parse::<SocketAddr>().is_ok() => Ok(own),
        Some(own) => Ok(([127, 0, 0, 1], own.port()).into()),
        None => Err(Error::invalid(format!(
            "meeting at {at}, on another host, needs a key: set GPULANE_KEY or GPULANE_KEY_FILE"
        ))),
    }
}

fn listen(context: &Context, at: &str) -> Result<Listener> {
    let worker = context.worker()?;
    match at.rsplit_once(':') {
        _ if !context.has_key() => worker.listen(without_key(context, at)?),
        // A host's own name often resolves to loopback there, and to its real address elsewhere.
        Some((host, port)) if host != "localhost" && at.parse::<SocketAddr>().is_err() => {
            worker.listen(format!("[::]:{port}")).or_else(|_| worker.listen(format!("0.0.0.0:{port}")))
        }
        _ => worker.listen(at),
    }
}

fn join(context: &Context, at: &str, hello: Hello, timeout: Duration) -> Result<Endpoint> {
    let at = if context.has_key() { at.to_owned() } else { without_key(context, at)?.to_string() };
    let (worker, start) = (context.worker()?, Instant::now());
    let root = loop {
        match worker.connect_to(&at) {
            Err(Error::Unreachable { .. }) if start.elapsed() < timeout => {
                std::thread::sleep((start.elapsed() / 8).clamp(PAUSES[0], PAUSES[1]))
            }
            Err(Error::Unreachable { reason, .. }) => {
                return Err(Error::Unreachable {
                    peer: format!("rank 0 at {at} within {timeout:?}"),
                    reason,
                });
            }
            other => break other?,
        }
    };
    send(&root, HELLO, &hello);
    drop(root.send_am(KNOCK, &[], ()));
    verdict(&root, timeout).map(|()| root)
}

/// Waits for the other ranks. The port is closed before any goes on, so that a rank's next meeting cannot find this one.
fn admit(listener: Listener, (job, _, size): Hello, timeout: Duration) -> Result<Vec<Endpoint>> {
    let (deadline, mut seats, mut callers) = (deadline_after(timeout), vec![None; size - 1], Vec::new());
    let (mut accept, mut failure) = (listener.accept(), None);
    while seats.iter().any(Option::is_none) && failure.is_none() {
        if accept.test_for(PAUSES[0]) {
            let caller = std::mem::replace(&mut accept, listener.accept()).wait()?;
            callers.push((caller.recv_am(KNOCK), caller));
        }
        for (_, caller) in callers.extract_if(.., |(knock, _)| knock.test()) {
            let refusal = match receive::<Hello>(&caller, HELLO, Instant::now()) {
                Ok((theirs, ..)) if theirs != job => Error::invalid(format!(
                    "another job is meeting at {}; set MASTER_PORT",
                    listener.local_addr()
                )),
                Ok((_, rank, theirs)) => match seats.get_mut(rank.wrapping_sub(1)).filter(|_| theirs == size)
                {
                    Some(seat @ None) => {
                        *seat = Some(caller);
                        continue;
                    }
                    Some(_) => failure
                        .insert(Error::invalid(format!("two processes say that they are rank {rank}")))
                        .clone(),
                    None => failure
                        .insert(Error::invalid(format!(
                            "rank 0 expects {size} ranks, but rank {rank} expects {theirs}"
                        )))
                        .clone(),
                },
                Err(error) => error,
            };
            drop(announce::<()>([&caller], Err(refusal)));
        }
        if Instant::now() > deadline && failure.is_none() {
            let missing = Vec::from_iter(
                (1..size).filter(|rank| seats[rank - 1].is_none()).take(16).map(|rank| rank.to_string()),
            );
            let reason = format!("it has not come to {} within {timeout:?}", listener.local_addr());
            failure = (!missing.is_empty())
                .then(|| Error::Unreachable { peer: format!("rank {}", missing.join(", ")), reason });
        }
    }
    drop((accept, listener));
    let endpoints = Vec::from_iter(seats.into_iter().flatten());
    announce(&endpoints, failure.map_or(Ok(()), Err)).map(|()| endpoints)
}
