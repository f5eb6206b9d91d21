//! The progress thread's part in a plan. It tells kernels of peers that are gone, does what they cannot, and lets a paused
//! stream go on.
//!
//! For messages it makes no driver call, so a free that waits for the paused stream cannot hold it up.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::board::Board;
use super::commands::Commands;
use super::link::Link;
use super::matching::Access;
use super::rounds::PERIOD;
use crate::memory::Kept;
use crate::transport::runtime::progress_thread::{Service, next_look};
use crate::{Endpoint, RemoteKey, Request, Result, Rights, Worker};

pub struct Work {
    pub worker: Worker,
    pub board: Arc<Board>,
    pub links: Vec<Link>,
    /// The puts and gets that are not mapped.
    pub accesses: Vec<Access>,
    pub windows: Vec<(Endpoint, RemoteKey)>,
    pub commands: Option<Commands>,
    pub pauses: bool,
    pub timeout: Duration,
}

struct Active {
    work: Work,
    accessing: Vec<Request<Kept>>,
    /// The latest start whose accesses have been posted, and the latest that was let go on.
    posted: u64,
    resumed: u64,
    last_news: Instant,
    next_check: Instant,
}

/// It ends when the plan fails or is [ended](Self::end).
pub struct Proxy(Mutex<Option<Active>>);

impl Proxy {
    pub fn new(work: Work) -> Self {
        let now = Instant::now();
        Self(Mutex::new(Some(Active {
            work,
            accessing: Vec::new(),
            posted: 0,
            resumed: 0,
            last_news: now,
            next_check: now,
        })))
    }

    /// Whether every call that kernels have handed over is complete.
    pub fn is_idle(&self) -> bool {
        let active = self.0.lock();
        active.as_ref().is_none_or(|Active { work, .. }| {
            work.commands.as_ref().is_none_or(|calls| calls.is_idle(&work.board))
        })
    }

    /// Tells the peers that no more starts follow, and lets go of all that it has.
    pub fn end(&self) {
        let active = self.0.lock().take();
        if let Some(mut active) = active.filter(|active| !active.work.board.has_failed()) {
            active.work.links.iter_mut().for_each(|link| link.port.has_failed = false);
        }
    }
}

impl Service for Proxy {
    fn poll(&self, now: Instant) -> Option<Instant> {
        let Some(mut guard) = self.0.try_lock() else { return Some(now) };
        let active = guard.as_mut()?;
        let due = active.work.board.result().and_then(|()| active.poll(now));
        due.map_err(|error| guard.take().map(|active| active.work.board.fail(error))).ok()
    }
}

impl Active {
    fn poll(&mut self, now: Instant) -> Result<Instant> {
        let Work { worker, board, commands, pauses, .. } = &self.work;
        let (is_check_due, has_part) = (now >= self.next_check, *pauses || commands.is_some());
        if !is_check_due && !has_part {
            return Ok(self.next_check);
        }
        let (started, config) = (board.words().started.load(SeqCst), &worker.shared().info.config);
        let is_busy = started > self.resumed || commands.as_ref().is_some_and(|calls| !calls.is_idle(board));
        let (spin, mut has_news) = (config.spin, started > self.posted);
        // A kernel may be waiting for a peer's put, or for news of its death, with no thread of the user's to poll.
        if is_busy || (has_part && now - self.last_news < spin) || !config.progress_thread {
            has_news |= (worker.shared().help_siblings() | worker.shared().help()) && is_busy;
        }
        if is_check_due {
            self.check_windows();
            self.next_check = now + PERIOD;
        }
        let Work { board, links, windows, commands, timeout, .. } = &mut self.work;
        for (index, link) in links.iter_mut().enumerate() {
            has_news |= link.listen().map_err(|error| board.set_gone(index, error)).unwrap_or(true);
        }
        if let Some(commands) = commands {
            has_news |= commands.poll(board, windows, now, *timeout)?;
        }
        if self.advance(started)? | has_news {
            self.last_news = now;
        }
        Ok(if has_part { next_look(now, now - self.last_news, spin) } else { self.next_check })
    }

    fn check_windows(&self) {
        let Work { worker, board, links, windows, .. } = &self.work;
        for (index, (peer, _)) in windows.iter().enumerate() {
            // A signal that a peer sent before it closed its endpoint has been served by then.
            let error = worker.shared().try_lock(false).and_then(|state| state.conn_error(peer.conn()));
            error.into_iter().for_each(|error| board.set_gone(links.len() + index, error));
        }
    }

    /// Does what it can for the latest start, and says whether that may now go on.
    fn advance(&mut self, started: u64) -> Result<bool> {
        let Work { board, links, accesses, .. } = &mut self.work;
        if std::mem::replace(&mut self.posted, started) < started {
            self.accessing.extend(accesses.iter().map(
                |Access { endpoint, local, key, at, needed, .. }| match *needed {
                    Rights::WRITE => endpoint.put(local.clone(), key, at.clone()),
                    _ => endpoint.get(local.clone(), key, at.clone()),
                },
            ));
        }
        while let Some(result) = self.accessing.last_mut().and_then(Request::peek) {
            self.accessing.pop();
            result?;
        }
        let written = started - u64::from(!self.accessing.is_empty());
        links.iter_mut().try_for_each(|link| link.tell(written, started))?;
        if started == self.resumed {
            return Ok(false);
        }
        let mut awaited = links.iter().enumerate().filter(|(_, link)| link.awaits_peer(started)).peekable();
        let may_go_on =
            awaited.peek().is_none() && written == started && links.iter().all(|link| link.has_sent(started));
        if let Some(code) = awaited.map(|(index, _)| board.gone(index).load(SeqCst)).find(|&code| code != 0) {
            board.fail_with(code);
        } else if may_go_on {
            self.resumed = started;
            board.words().resume.store(1, SeqCst);
        }
        board.result().map(|()| may_go_on)
    }
}

impl Drop for Active {
    fn drop(&mut self) {
        self.accessing.iter_mut().for_each(Request::cancel);
    }
}
