//! The sends of a connection that wait for credit.
//!
//! They leave the backlog, so puts, gets and atomics go past them. While its window is full, the receiver lists its
//! posted receives in `Want` frames. The earliest send that fits one is then offered without credit: it is *proposed*.
//! Proposals go one at a time, and keep their place here until the `Verdict`, as the receive may have gone meanwhile.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use crate::transport::address::Address;
use crate::transport::core::state::clock;
use crate::transport::core::state::keys::OpId;
use crate::transport::core::state::role::Role;
use crate::transport::protocol::Violation;
use crate::transport::protocol::frame::{Channel, Want};

/// What a sender keeps at most. Half as many receives are named at a time, and the rest once those are served.
pub const MAX_WANTS: usize = 1 << 18;

/// A stall is logged once no send has left for this long.
const LOG_AFTER: Duration = Duration::from_secs(1);

/// The channel and the tag by which a receive asks for a message.
type Name = (u8, u64);

fn fits(Want { channel, tag, mask }: Want, name: Name) -> bool {
    name.0 == channel && name.1 & mask == tag
}

#[derive(Default)]
pub struct StalledSends {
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

impl StalledSends {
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

    /// Returns its place.
    pub fn push(&mut self, op: OpId, role: Role) -> u64 {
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
        self.places
    }

    pub fn remove(&mut self, place: u64) {
        if let Some((_, Some(name))) = self.line.remove(&place) {
            self.by_name.remove(&(name, place));
        }
        (self.moved_at, self.is_logged) = (None, self.is_logged && !self.line.is_empty());
    }

    pub fn entry(&mut self, place: u64) -> Option<&mut OpId> {
        self.line.get_mut(&place).map(|(entry, _)| entry)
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

    /// The first in line, unless a proposal awaits its verdict: its place, its op, and whether it needs credit.
    pub fn first(&self) -> Option<(u64, OpId, bool)> {
        let (&place, &(op, name)) = self.line.first_key_value().filter(|_| self.proposed.is_none())?;
        Some((place, op, name.is_some()))
    }

    /// Proposes the earliest send that fits a `Want`, and returns it with that want's mask.
    ///
    /// `is_inline` says whether an op's offer carries its data, or gives `None` if the op has ended.
    pub fn propose(&mut self, is_inline: impl Fn(OpId) -> Option<bool>) -> Option<(OpId, u64)> {
        loop {
            let want = *self.wants.get(self.searched)?;
            let Some(place) = self.find(want) else {
                self.searched += 1;
                continue;
            };
            let op = self.line[&place].0;
            let Some(is_inline) = is_inline(op) else {
                self.remove(place);
                continue;
            };
            self.wants.remove(self.searched);
            self.proposed = Some((place, op, is_inline));
            return Some((op, want.mask));
        }
    }

    /// Ends the proposal. Returns its op, and whether its offer carried the data.
    pub fn on_verdict(&mut self, taken: bool) -> Result<(OpId, bool), Violation> {
        let (place, op, was_inline) = self.proposed.take().ok_or("a verdict that was not asked for")?;
        if taken {
            self.remove(place)
        } else {
            self.forget_wants()
        }
        Ok((op, was_inline))
    }

    /// Warns, once, if no send has left for a long time.
    pub fn log_if_stuck(&mut self, peer: &Address) {
        if self.awaits_log() && clock::now() - *self.moved_at.get_or_insert_with(clock::now) >= LOG_AFTER {
            self.is_logged = true;
            tracing::warn!(
                %peer,
                "{} sends are stalled: the peer's receive window is full, and it waits for none of them; \
                 it has to receive earlier messages, or raise GPULANE_RECEIVE_WINDOW",
                self.len()
            );
        }
    }
}
