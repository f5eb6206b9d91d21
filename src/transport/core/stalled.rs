//! Sends that wait for credit, at their sender.
//!
//! They step out of the backlog, so puts, gets and atomics go past them. And while its window is full, a receiver names
//! the receives that it has waiting (see `wanting`). The earliest send that fits one is offered without credit. Such
//! offers go one at a time, and keep their place here until the verdict, as the receive may have gone meanwhile.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use super::State;
use super::state::{ConnId, OpId, Phase, Role, clock};
use super::wanting::MAX_WANTS;
use crate::Error;
use crate::topology::Protocol;
use crate::transport::protocol::Violation;
use crate::transport::protocol::frame::{Channel, Offer, Want, flag};

/// A stall is logged once no send has left for this long.
const LOG_AFTER: Duration = Duration::from_secs(1);

/// The channel and the tag by which a receive asks for a message.
type Name = (u8, u64);

fn fits(Want { channel, tag, mask }: Want, name: Name) -> bool {
    name.0 == channel && name.1 & mask == tag
}

#[derive(Default)]
pub(super) struct Stalled {
    /// Sends, and the flushes behind them, by their place in line.
    line: BTreeMap<u64, (OpId, Option<Name>)>,
    by_name: BTreeSet<(Name, u64)>,
    places: u64,
    wants: VecDeque<Want>,
    /// How many of those are known to fit no send.
    searched: usize,
    /// The offer that awaits its verdict: its place, and whether it carried its data.
    proposed: Option<(u64, OpId, bool)>,
    /// When a send last left.
    moved_at: Option<Instant>,
    is_logged: bool,
}

impl Stalled {
    #[inline]
    pub fn len(&self) -> usize {
        self.line.len()
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.line.is_empty()
    }

    pub fn ops(&self) -> impl Iterator<Item = OpId> {
        self.line.values().map(|&(op, _)| op)
    }

    pub fn push(&mut self, op: OpId, role: Role) {
        let name = match role {
            Role::Send { channel: Channel::Stream, .. } => Some((Channel::Stream as u8, 0)),
            Role::Send { channel, tag } => Some((channel as u8, tag)),
            _ => None,
        };
        self.places += 1;
        self.line.insert(self.places, (op, name));
        self.by_name.extend(name.map(|name| (name, self.places)));
        let fitting =
            name.and_then(|name| self.wants.range(..self.searched).position(|&want| fits(want, name)));
        self.searched = fitting.unwrap_or(self.searched);
    }

    fn remove(&mut self, place: u64) {
        if let Some((_, Some(name))) = self.line.remove(&place) {
            self.by_name.remove(&(name, place));
        }
        (self.moved_at, self.is_logged) = (None, self.is_logged && !self.line.is_empty());
    }

    /// The entry of an op that is in line.
    pub fn entry(&mut self, op: OpId) -> Option<&mut OpId> {
        self.line.values_mut().map(|(entry, _)| entry).find(|entry| **entry == op)
    }

    pub fn is_proposed(&self, op: OpId) -> bool {
        self.proposed.is_some_and(|(_, proposed, _)| proposed == op)
    }

    /// The place of the earliest send that fits.
    fn find(&self, want @ Want { channel, tag, mask }: Want) -> Option<u64> {
        if mask == u64::MAX {
            let name = (channel, tag);
            return self.by_name.range((name, 0)..=(name, u64::MAX)).next().map(|&(_, place)| place);
        }
        self.line
            .iter()
            .find(|(_, (_, name))| name.is_some_and(|name| fits(want, name)))
            .map(|(&place, _)| place)
    }

    pub fn on_want(&mut self, want: Want) -> Result<(), Violation> {
        self.wants.push_back(want);
        if self.wants.len() > MAX_WANTS { Err("too many receives named") } else { Ok(()) }
    }

    pub fn forget_wants(&mut self) {
        (self.wants, self.searched) = Default::default();
    }

    pub fn awaits_log(&self) -> bool {
        !self.line.is_empty() && !self.is_logged
    }
}

impl State {
    /// Sends what has credit again, and otherwise what the peer waits for.
    pub(super) fn issue_stalled(&mut self, conn: ConnId) {
        while let Some(state) = self.conns.get(conn).filter(|conn| conn.stalled_sends.proposed.is_none())
            && let Some((&place, &(id, name))) = state.stalled_sends.line.first_key_value()
        {
            let is_blocked = self.requests.is_running(id) && name.is_some() && !state.credits.may_send();
            if is_blocked && !state.peer_declines() {
                return self.propose(conn);
            }
            if is_blocked {
                self.conns[conn].stalled_sends.remove(place);
                self.fail(id, Error::Closed);
            } else if !self.requests.is_running(id) || self.issue_in_turn(conn, id) {
                self.conns.get_mut(conn).into_iter().for_each(|conn| conn.stalled_sends.remove(place));
            } else {
                return;
            }
        }
    }

    fn propose(&mut self, conn: ConnId) {
        while let stalled = &mut self.conns[conn].stalled_sends
            && let Some(&want) = stalled.wants.get(stalled.searched)
        {
            let Some(place) = stalled.find(want) else {
                stalled.searched += 1;
                continue;
            };
            let id = stalled.line[&place].0;
            let Some(&Role::Send { channel, tag }) = self.requests.running(id).map(|op| &op.role) else {
                stalled.remove(place);
                continue;
            };
            stalled.wants.remove(stalled.searched);
            self.conns[conn].stalled_sends.proposed = Some((place, id, self.fits_frame(&self.requests[id])));
            let head =
                Offer { channel: channel as u8, flags: flag::WANTED, tag, at: want.mask, ..Offer::default() };
            return self.offer(conn, id, head, 0);
        }
    }

    pub(super) fn on_verdict(&mut self, conn: ConnId, taken: bool) -> Result<(), Violation> {
        let state = &mut self.conns[conn];
        let (place, id, had_data) =
            state.stalled_sends.proposed.take().ok_or("a verdict that was not asked for")?;
        let op = self.requests.get_mut(id).filter(|op| op.phase == Phase::Offered);
        if !taken {
            state.stalled_sends.forget_wants();
            op.into_iter().for_each(|op| op.phase = Phase::Queued);
            return Ok(());
        }
        state.stalled_sends.remove(place);
        state.messages += 1;
        match op.filter(|_| had_data).map(|op| op.left) {
            Some(len) => self.taken(id, len, Protocol::Eager),
            None => Ok(()),
        }
    }

    pub(super) fn log_stalls(&mut self) {
        for &id in &self.live {
            let conn = &mut self.conns[id];
            let stalled = &mut conn.stalled_sends;
            if stalled.awaits_log()
                && clock::now() - *stalled.moved_at.get_or_insert_with(clock::now) >= LOG_AFTER
            {
                stalled.is_logged = true;
                tracing::warn!(
                    peer = %conn.path.peer(),
                    "{} sends are stalled: the peer's receive window is full, and it waits for none of them; \
                     it has to receive earlier messages, or raise GPULANE_RECEIVE_WINDOW",
                    stalled.len()
                );
            }
        }
    }
}
