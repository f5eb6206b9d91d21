//! Checking that all ranks have made the same call. It is a dissemination barrier, whose notes carry the call's header.

use std::collections::VecDeque;

use super::call::{Call, Shape, compare};
use super::links::{Links, Tags, blame, overlay};
use crate::cuda::collective_abi::Header;
use crate::{RecvRequest, Request, Result};

/// The index of the notes that every pair of an all-to-all swaps. Those of the rounds count from 0.
const PAIRWISE: usize = 63;

struct Awaited {
    rank: usize,
    ours: Header,
    theirs: RecvRequest<Vec<Header>>,
}

impl Awaited {
    /// `None` until the note has come.
    fn check(&mut self, links: &Links) -> Option<Result<()>> {
        let note = self.theirs.peek()?.map_err(blame(self.rank));
        Some(note.and_then(|(note, _)| compare([(links.rank, self.ours), (self.rank, note[0])])))
    }
}

#[derive(Default)]
pub struct Agreement {
    round: usize,
    awaited: Vec<Awaited>,
    /// They end at once, unless the `eager_limit` is less than a note.
    sent: Vec<Request<Vec<Header>>>,
    pub is_reached: bool,
}

impl Agreement {
    /// Says whether there was news.
    pub fn advance(&mut self, links: &Links, tags: Tags, call: &Call, shape: &Shape) -> Result<bool> {
        let mut has_news = false;
        while !self.is_reached {
            // A rank that disagrees may never send some of them, so none must hold up another.
            for index in (0..self.awaited.len()).rev() {
                let Some(result) = self.awaited[index].check(links) else { continue };
                self.awaited.swap_remove(index);
                result?;
                has_news = true;
            }
            // If one cannot be sent, the team hears of that rank's loss.
            self.sent.retain_mut(|request| request.peek().is_none());
            if !self.awaited.is_empty() || !self.sent.is_empty() {
                break;
            }
            match overlay(links.rank, links.size()).nth(self.round) {
                Some(ends) => self.swap(links, ends, tags.note(self.round), call.header([shape.len; 2]))?,
                None => self.is_reached = true,
            }
            let partners = if self.round == 0 { shape.blocks.len() } else { 0 };
            for rank in (0..partners).filter(|&rank| rank != links.rank) {
                self.swap(links, [rank; 2], tags.note(PAIRWISE), call.header(shape.between(rank)))?;
            }
            self.round += 1;
        }
        Ok(has_news)
    }

    fn swap(&mut self, links: &Links, [to, from]: [usize; 2], tag: u64, ours: Header) -> Result<()> {
        self.sent.push(links.connected(to)?.send(tag, vec![ours]));
        self.awaited.push(Awaited { rank: from, ours, theirs: links.connected(from)?.recv(tag, vec![ours]) });
        Ok(())
    }
}

/// The latest calls that sent no notes, as they were kernels. A note for one shows a rank that disagrees.
#[derive(Default)]
pub struct SilentCalls {
    calls: VecDeque<(u64, Header)>,
    stray: Option<Awaited>,
}

impl SilentCalls {
    /// More launches than a stream's queue takes.
    const REMEMBERED: usize = 4096;

    pub fn add(&mut self, number: u64, header: Header) {
        self.calls.truncate(Self::REMEMBERED - 1);
        self.calls.push_front((number, header));
    }

    pub fn check(&mut self, links: &Links) -> Result<()> {
        let rank = (links.rank + links.size() - 1) % links.size();
        let find = || {
            let before = links.connected(rank).ok().filter(|_| !self.calls.is_empty())?;
            let tag = before.probe(Tags::FIRST_NOTES)?.tag();
            let &(_, ours) = self.calls.iter().find(|&&(number, _)| Tags::call(number).note(0) == tag)?;
            Some(Awaited { rank, ours, theirs: before.recv(tag, vec![ours]) })
        };
        self.stray = self.stray.take().or_else(find);
        let Some(result) = self.stray.as_mut().and_then(|stray| stray.check(links)) else { return Ok(()) };
        self.stray = None;
        result
    }
}
