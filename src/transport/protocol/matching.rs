//! Matching messages with receives: the earliest receive that fits, and the earliest message.

use std::collections::VecDeque;

use super::filter::{ANYONE, Source, TagFilter, Wanted};
use super::queues::{NodeId, Queues};
use super::unexpected::{QueuedAt, Unexpected};

/// The length of the line, which cancelling a receive has to search.
const MAX_LINE: usize = 1024;

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum PostedAt {
    Line,
    Queue(NodeId),
}

/// The receives that share a mask, and either all name a sender or none does.
struct Class {
    mask: u64,
    directed: bool,
    count: usize,
}

/// `R` names a receive and `M` a message. A message costs one look-up for each class, however many receives wait.
pub(crate) struct Matcher<R, M> {
    /// The oldest receives, while they all want the same. A window of equal receives then needs no look-up.
    line: VecDeque<R>,
    line_wants: Wanted,
    /// The receives that came after those.
    posted: Queues<Wanted, (u64, R)>,
    /// None is empty, unless it is the only one.
    classes: Vec<Class>,
    serial: u64,
    unexpected: Unexpected<M>,
}

impl<R, M> Default for Matcher<R, M> {
    fn default() -> Self {
        let (line, line_wants, posted, classes, serial, unexpected) = Default::default();
        Self { line, line_wants, posted, classes, serial, unexpected }
    }
}

impl<R: Copy + Default + PartialEq, M: Copy + Default> Matcher<R, M> {
    #[inline(always)]
    pub fn post(&mut self, filter: TagFilter, from: Option<Source>, receive: R) -> PostedAt {
        let wanted = Wanted::new(filter, from);
        if self.line.is_empty() {
            self.line_wants = wanted;
        }
        if self.posted.is_empty() && self.line_wants == wanted && self.line.len() < MAX_LINE {
            self.line.push_back(receive);
            return PostedAt::Line;
        }
        PostedAt::Queue(self.enqueue(wanted.tag, wanted.mask, wanted.from, receive))
    }

    #[inline(never)]
    fn enqueue(&mut self, tag: u64, mask: u64, from: Source, receive: R) -> NodeId {
        let directed = from != ANYONE;
        match &mut self.classes[..] {
            [only] if (only.mask, only.directed) == (mask, directed) => only.count += 1,
            _ => self.join_class(mask, directed),
        }
        self.serial += 1;
        self.posted.push(Wanted { tag, mask, from }, (self.serial, receive))
    }

    #[inline(never)]
    fn join_class(&mut self, mask: u64, directed: bool) {
        match self.classes.iter_mut().find(|class| (class.mask, class.directed) == (mask, directed)) {
            Some(class) => class.count += 1,
            None => {
                self.classes.retain(|class| class.count > 0);
                self.classes.push(Class { mask, directed, count: 1 });
            }
        }
    }

    #[inline(always)]
    pub fn unpost(&mut self, at: PostedAt, receive: R) {
        match at {
            PostedAt::Line if self.line.front() == Some(&receive) => drop(self.line.pop_front()),
            PostedAt::Line => self.leave_line(receive),
            PostedAt::Queue(node) => self.dequeue(node),
        }
    }

    #[cold]
    fn leave_line(&mut self, receive: R) {
        if let Some(index) = self.line.iter().rposition(|other| *other == receive) {
            self.line.remove(index);
        }
    }

    #[inline(never)]
    fn dequeue(&mut self, node: NodeId) {
        match &mut self.classes[..] {
            [only] => only.count -= 1,
            _ => self.leave_class(node),
        }
        self.posted.remove(node);
    }

    #[inline(never)]
    fn leave_class(&mut self, node: NodeId) {
        let Wanted { mask, from, .. } = self.posted.key(node);
        let same = |class: &Class| (class.mask, class.directed) == (mask, from != ANYONE);
        if let Some(index) = self.classes.iter().position(same) {
            self.classes[index].count -= 1;
            if self.classes[index].count == 0 {
                self.classes.swap_remove(index);
            }
        }
    }

    /// The receive that a message would go to. It stays posted.
    #[inline(always)]
    pub fn receive_for(&self, tag: u64, from: Source) -> Option<R> {
        match self.line.front() {
            Some(&receive) if self.line_wants.fits(tag, from) => Some(receive),
            _ => self.earliest(tag, from),
        }
    }

    #[inline(always)]
    fn first_of(&self, class: &Class, tag: u64, from: Source) -> Option<(u64, R)> {
        let (mask, from) = (class.mask, if class.directed { from } else { ANYONE });
        self.posted.iter(Wanted { tag: tag & mask, mask, from }).next()
    }

    #[inline(never)]
    fn earliest(&self, tag: u64, from: Source) -> Option<R> {
        let firsts = self.classes.iter().filter_map(|class| self.first_of(class, tag, from));
        firsts.min_by_key(|&(serial, _)| serial).map(|(_, receive)| receive)
    }

    /// What the receives want that could take a message from this source, oldest first.
    pub fn receives_of(&self, from: Source) -> impl Iterator<Item = TagFilter> {
        let line = self.line.iter().map(|&receive| (self.line_wants, (0, receive)));
        let mut all: Vec<_> = line
            .chain(self.posted.entries())
            .filter(|(wants, _)| [from, ANYONE].contains(&wants.from))
            .collect();
        all.sort_by_key(|&(_, (serial, _))| serial);
        all.into_iter().map(|(Wanted { tag, mask, .. }, _)| TagFilter::masked(tag, mask))
    }

    pub fn mask_at(&self, at: PostedAt) -> u64 {
        match at {
            PostedAt::Line => self.line_wants.mask,
            PostedAt::Queue(node) => self.posted.key(node).mask,
        }
    }

    /// See [`Unexpected::insert`].
    pub fn queue(&mut self, tag: u64, from: Source, order: u64, message: M) -> QueuedAt {
        self.unexpected.insert(tag, from, order, message)
    }

    pub fn unqueue(&mut self, at: QueuedAt) {
        self.unexpected.remove(at);
    }

    #[inline(always)]
    pub fn has_messages(&self) -> bool {
        !self.unexpected.is_empty()
    }

    /// The message that a receive would take. It stays queued.
    #[inline(always)]
    pub fn message_for(&mut self, filter: TagFilter, from: Option<Source>) -> Option<M> {
        if self.has_messages() { self.unexpected.find(Wanted::new(filter, from)) } else { None }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn it_matches_as_two_plain_lists_would(
            steps in prop::collection::vec((0..5u8, 0..4u64, prop::sample::select(vec![0, 1, 2, u64::MAX]), 0..3u64), 1..200),
        ) {
            let mut matcher = Matcher::<usize, usize>::default();
            let mut posted: Vec<(usize, TagFilter, Option<Source>, PostedAt)> = Vec::new();
            let mut queued: Vec<(usize, u64, Source, QueuedAt)> = Vec::new();
            let fits = |filter: TagFilter, from: Option<Source>, tag: u64, sender| {
                tag & filter.parts().1 == filter.parts().0 && from.is_none_or(|from| from == sender)
            };
            for (id, (action, tag, mask, peer)) in steps.into_iter().enumerate() {
                if action < 2 {
                    let (filter, from) = (TagFilter::masked(tag, mask), (peer > 0).then_some(Source(peer)));
                    let expected = queued.iter().position(|m| fits(filter, from, m.1, m.2));
                    prop_assert_eq!(matcher.message_for(filter, from), expected.map(|at| queued[at].0));
                    match expected {
                        Some(at) => matcher.unqueue(queued.remove(at).3),
                        None => posted.push((id, filter, from, matcher.post(filter, from, id))),
                    }
                } else if action < 4 {
                    let sender = Source(peer + 1);
                    let expected = posted.iter().position(|r| fits(r.1, r.2, tag, sender));
                    prop_assert_eq!(matcher.receive_for(tag, sender), expected.map(|at| posted[at].0));
                    match expected {
                        Some(at) => matcher.unpost(posted[at].3, posted.remove(at).0),
                        None => {
                            // Some come back after later ones.
                            let order = if action == 2 { 1000 + id } else { 1000 - id };
                            let at = matcher.queue(tag, sender, order as u64, order);
                            queued.insert(queued.partition_point(|m| m.0 < order), (order, tag, sender, at));
                        }
                    }
                } else if !posted.is_empty() {
                    let (receive, .., at) = posted.remove(id % posted.len());
                    matcher.unpost(at, receive);
                }
            }
        }
    }

    #[test]
    fn equal_receives_keep_their_order_past_the_end_of_the_line_and_when_some_are_cancelled() {
        let mut matcher = Matcher::<usize, usize>::default();
        let mut places: Vec<_> = (0..2 * MAX_LINE).map(|id| matcher.post(7.into(), None, id)).collect();
        assert_eq!(places.iter().filter(|&&at| at == PostedAt::Line).count(), MAX_LINE);
        (1..places.len()).step_by(2).for_each(|id| matcher.unpost(places[id], id));
        // There is room in the line again, but this one must not overtake those that are queued.
        places.push(matcher.post(7.into(), None, places.len()));
        for id in (0..places.len()).step_by(2) {
            assert_eq!([7, 8].map(|tag| matcher.receive_for(tag, Source(1))), [Some(id), None]);
            matcher.unpost(places[id], id);
        }
        assert_eq!(matcher.receive_for(7, Source(1)), None);
        assert_eq!(matcher.post(8.into(), None, 0), PostedAt::Line);
    }
}
