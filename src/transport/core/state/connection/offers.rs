//! The peer's unfinished messages, by the number of its op.

use std::collections::VecDeque;

use hashbrown::HashMap;

use crate::transport::core::state::keys::MessageId;

/// Messages that are pulled as they arrive usually end in that order, and no frame names them meanwhile. So they wait in a
/// plain line, and are indexed only if one is looked for.
#[derive(Default)]
pub struct Offers {
    line: VecDeque<(u64, MessageId)>,
    by_name: HashMap<u64, MessageId>,
}

impl Offers {
    /// Adds one, unless its name is taken.
    #[inline]
    pub fn insert(&mut self, name: u64, message: MessageId) -> bool {
        self.index().try_insert(name, message).is_ok()
    }

    /// Adds one that has its receive. If the peer has repeated a name, it cannot revoke this one, which ends with that receive.
    #[inline(always)]
    pub fn append(&mut self, name: u64, message: MessageId) {
        self.line.push_back((name, message));
    }

    pub fn get(&mut self, name: u64) -> Option<MessageId> {
        self.index().get(&name).copied()
    }

    #[inline(always)]
    pub fn remove(&mut self, name: u64, message: MessageId) {
        if self.line.front() == Some(&(name, message)) {
            self.line.pop_front();
        } else {
            self.unindex(name, message);
        }
    }

    #[inline(never)]
    fn unindex(&mut self, name: u64, message: MessageId) {
        self.index().entry(name).and_replace_entry_with(|_, other| (other != message).then_some(other));
    }

    #[inline]
    fn index(&mut self) -> &mut HashMap<u64, MessageId> {
        while let Some((name, message)) = self.line.pop_front() {
            self.by_name.entry(name).or_insert(message);
        }
        &mut self.by_name
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.line.len() + self.by_name.len()
    }

    /// All of them, in no order.
    pub fn messages(&self) -> impl Iterator<Item = MessageId> {
        self.line.iter().map(|&(_, message)| message).chain(self.by_name.values().copied())
    }
}

#[test]
fn offers_in_line_are_found_and_removed_in_any_order_and_a_repeated_name_displaces_none() {
    let [a, b, c, d] = [1, 2, 3, 4].map(|index| slotmap::KeyData::from_ffi(1 << 32 | index).into());
    let mut offers = Offers::default();
    [(1, a), (2, b), (3, c), (3, d)].into_iter().for_each(|(name, message)| offers.append(name, message));
    offers.remove(1, a);
    assert_eq!((offers.len(), Vec::from_iter(offers.messages())), (3, vec![b, c, d]));
    offers.remove(3, d);
    assert_eq!([1, 2, 3].map(|name| offers.get(name)), [None, Some(b), Some(c)]);
    offers.append(4, d);
    assert_eq!([offers.insert(4, a), offers.insert(1, a)], [false, true]);
    [(3, c), (1, a), (4, d), (2, b)].into_iter().for_each(|(name, message)| offers.remove(name, message));
    assert_eq!(offers.len(), 0);
}
