//! Checking that all ranks have made the same call. It is a dissemination barrier, whose notes carry the call's header.

use super::call::{Call, Shape, compare};
use super::links::{Links, Tags, blame, overlay};
use crate::cuda::collective_abi::Header;
use crate::{RecvRequest, Result};

/// The index of the notes that every pair of an all-to-all swaps. Those of the rounds count from 0.
const PAIRWISE: usize = 63;

struct Awaited {
    rank: usize,
    ours: Header,
    theirs: RecvRequest<Vec<Header>>,
}

#[derive(Default)]
pub struct Agreement {
    round: usize,
    awaited: Vec<Awaited>,
    pub is_reached: bool,
}

impl Agreement {
    /// Says whether there was news.
    pub fn advance(&mut self, links: &Links, tags: Tags, call: &Call, shape: &Shape) -> Result<bool> {
        let mut has_news = false;
        while !self.is_reached {
            // A rank that disagrees may never send some of them, so none must hold up another.
            for index in (0..self.awaited.len()).rev() {
                let Some(result) = self.awaited[index].theirs.peek() else { continue };
                let Awaited { rank, ours, .. } = self.awaited.swap_remove(index);
                compare([(links.rank, ours), (rank, result.map_err(blame(rank))?.0[0])])?;
                has_news = true;
            }
            if !self.awaited.is_empty() {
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
        // If it cannot be sent, the team hears of that rank's loss.
        drop(links.connected(to)?.send(tag, vec![ours]));
        self.awaited.push(Awaited { rank: from, ours, theirs: links.connected(from)?.recv(tag, vec![ours]) });
        Ok(())
    }
}

/// The latest calls that sent no notes, as they were kernels or were captured. A note for one shows a rank that disagrees.
#[derive(Default)]
pub struct SilentCalls(std::collections::VecDeque<(u64, Header)>);

impl SilentCalls {
    /// More launches than a stream's queue takes.
    const REMEMBERED: usize = 4096;

    pub fn add(&mut self, number: u64, header: Header) {
        self.0.truncate(Self::REMEMBERED - 1);
        self.0.push_front((number, header));
    }

    pub fn check(&self, links: &Links) -> Result<()> {
        let rank = (links.rank + links.size() - 1) % links.size();
        let Some(before) = links.connected(rank).ok().filter(|_| !self.0.is_empty()) else { return Ok(()) };
        let Some(tag) = before.probe(Tags::FIRST_NOTES).map(|note| note.tag()) else { return Ok(()) };
        match self.0.iter().find(|&&(number, _)| Tags::call(number).note(0) == tag) {
            Some(&(_, ours)) => {
                compare([(links.rank, ours), (rank, before.recv(tag, vec![ours]).wait()?.0[0])])
            }
            None => Ok(()),
        }
    }
}
