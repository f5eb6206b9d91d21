//! The messages that wait for a receive, and finding the earliest that fits one without looking at the others.

use std::collections::BTreeMap;

use super::filter::{ANYONE, Source, Wanted};
use super::queues::{NodeId, Queues};

/// Views that are kept up to date. Programs use one or two masks.
const MAX_VIEWS: usize = 8;

#[derive(Debug, Clone, Copy)]
pub(crate) struct QueuedAt(NodeId, NodeId);

#[derive(Clone, Copy, Default)]
struct Arrived<M> {
    order: u64,
    message: M,
}

/// The first message of each tag and sender, sorted for the receives that have one mask.
///
/// A view is made when such a receive first looks, and lasts for as long as any message waits.
struct View<M> {
    mask: u64,
    directed: bool,
    firsts: BTreeMap<(u64, Source, u64), M>,
}

impl<M> View<M> {
    fn key(&self, (tag, from): (u64, Source), order: u64) -> (u64, Source, u64) {
        (tag & self.mask, if self.directed { from } else { ANYONE }, order)
    }
}

pub(super) struct Unexpected<M> {
    by_tag: Queues<u64, Arrived<M>>,
    by_tag_and_sender: Queues<(u64, Source), Arrived<M>>,
    views: Vec<View<M>>,
}

impl<M> Default for Unexpected<M> {
    fn default() -> Self {
        Self { by_tag: Queues::default(), by_tag_and_sender: Queues::default(), views: Vec::new() }
    }
}

impl<M: Copy + Default> Unexpected<M> {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.by_tag.is_empty()
    }

    /// `order` counts arrivals, so a message that a receive has given back takes its old place.
    pub fn insert(&mut self, tag: u64, from: Source, order: u64, message: M) -> QueuedAt {
        let (entry, later) = (Arrived { order, message }, |other: &Arrived<M>| other.order > order);
        self.change((tag, from), |this| {
            QueuedAt(
                this.by_tag.insert(tag, entry, later),
                this.by_tag_and_sender.insert((tag, from), entry, later),
            )
        })
    }

    pub fn remove(&mut self, at: QueuedAt) {
        self.by_tag.remove(at.0);
        if self.is_empty() {
            self.views.clear();
        }
        self.change(self.by_tag_and_sender.key(at.1), |this| this.by_tag_and_sender.remove(at.1));
    }

    /// Changes the messages of one tag and sender, and shows the views which is then their first.
    #[inline(always)]
    fn change<T>(&mut self, name: (u64, Source), change: impl FnOnce(&mut Self) -> T) -> T {
        if self.views.is_empty() {
            return change(self);
        }
        let first = |this: &Self| this.by_tag_and_sender.iter(name).next();
        let (before, result, after) = (first(self), change(self), first(self));
        if before.map(|first| first.order) != after.map(|first| first.order) {
            for view in &mut self.views {
                before.into_iter().for_each(|old| _ = view.firsts.remove(&view.key(name, old.order)));
                after
                    .into_iter()
                    .for_each(|new| _ = view.firsts.insert(view.key(name, new.order), new.message));
            }
        }
        result
    }

    /// The earliest message that fits.
    #[inline(never)]
    pub fn find(&mut self, Wanted { tag, mask, from }: Wanted) -> Option<M> {
        match (mask, from) {
            (u64::MAX, ANYONE) => self.by_tag.iter(tag).next().map(|first| first.message),
            (u64::MAX, _) => self.by_tag_and_sender.iter((tag, from)).next().map(|first| first.message),
            _ => {
                let firsts = &self.view(mask, from != ANYONE).firsts;
                firsts.range((tag, from, 0)..=(tag, from, u64::MAX)).next().map(|(_, &message)| message)
            }
        }
    }

    fn view(&mut self, mask: u64, directed: bool) -> &View<M> {
        let known = self.views.iter().position(|view| (view.mask, view.directed) == (mask, directed));
        let index = known.unwrap_or_else(|| {
            let mut view = View { mask, directed, firsts: BTreeMap::new() };
            let firsts = self.by_tag_and_sender.firsts();
            view.firsts = firsts.map(|(name, first)| (view.key(name, first.order), first.message)).collect();
            self.views.truncate(MAX_VIEWS - 1);
            self.views.push(view);
            self.views.len() - 1
        });
        // The one that was used longest ago makes way for the next new one.
        self.views[..=index].rotate_right(1);
        &self.views[0]
    }
}
