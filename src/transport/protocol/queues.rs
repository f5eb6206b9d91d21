//! Many first-in, first-out queues, found by key, from which any entry can be removed in constant time.

use std::hash::Hash;

use hashbrown::HashMap;

/// An entry. It must be removed only once.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct NodeId(u32);

const NONE: u32 = u32::MAX;

/// A queue is a ring of nodes. One of them is its head, whose value means nothing.
#[derive(Clone, Copy)]
struct Node<K, V> {
    key: K,
    value: V,
    previous: u32,
    next: u32,
}

pub(super) struct Queues<K, V> {
    nodes: Vec<Node<K, V>>,
    /// The first of the unused nodes, which are chained by `next`.
    unused: u32,
    /// The head of one queue that is found without hashing, and may be empty. Most programs use one key at a time.
    near: u32,
    /// The heads of the other queues, none of which is empty.
    far: HashMap<K, u32>,
    len: usize,
}

impl<K, V> Default for Queues<K, V> {
    fn default() -> Self {
        Self { nodes: Vec::new(), unused: NONE, near: NONE, far: HashMap::new(), len: 0 }
    }
}

impl<K: Copy + Default + Eq + Hash, V: Copy + Default> Queues<K, V> {
    #[inline(always)]
    fn node(&mut self, index: u32) -> &mut Node<K, V> {
        &mut self.nodes[index as usize]
    }

    #[inline(always)]
    fn allocate(&mut self, node: Node<K, V>) -> u32 {
        if self.unused == NONE {
            self.grow();
        }
        let index = self.unused;
        self.unused = std::mem::replace(self.node(index), node).next;
        index
    }

    #[cold]
    fn grow(&mut self) {
        self.unused = self.nodes.len() as u32;
        self.nodes.push(Node { key: K::default(), value: V::default(), previous: NONE, next: NONE });
    }

    #[inline(always)]
    fn free(&mut self, index: u32) {
        self.node(index).next = std::mem::replace(&mut self.unused, index);
    }

    #[inline(always)]
    fn is_near(&self, key: &K) -> bool {
        self.nodes.get(self.near as usize).is_some_and(|head| head.key == *key)
    }

    #[inline(never)]
    fn far_head(&self, key: K) -> Option<u32> {
        self.far.get(&key).copied()
    }

    /// The head for a key that is not the near one.
    #[inline(never)]
    fn open(&mut self, key: K) -> u32 {
        if let Some(head) = self.far_head(key) {
            return head;
        }
        if let Some(head) = self.nodes.get_mut(self.near as usize).filter(|head| head.next == self.near) {
            head.key = key;
            return self.near;
        }
        let head = self.allocate(Node { key, value: V::default(), previous: NONE, next: NONE });
        (self.node(head).previous, self.node(head).next) = (head, head);
        if self.near == NONE {
            self.near = head;
        } else {
            self.far.insert(key, head);
        }
        head
    }

    #[inline(never)]
    fn close(&mut self, head: u32) {
        self.far.remove(&self.nodes[head as usize].key);
        self.free(head);
    }

    #[inline(always)]
    pub fn push(&mut self, key: K, value: V) -> NodeId {
        let head = if self.is_near(&key) { self.near } else { self.open(key) };
        let last = self.node(head).previous;
        let index = self.allocate(Node { key, value, previous: last, next: head });
        (self.node(last).next, self.node(head).previous) = (index, index);
        self.len += 1;
        NodeId(index)
    }

    /// Adds an entry ahead of those that are `later`, which are the last of their queue.
    pub fn insert(&mut self, key: K, value: V, later: impl Fn(&V) -> bool) -> NodeId {
        let NodeId(index) = self.push(key, value);
        let Node { previous: last, next: head, .. } = *self.node(index);
        if last != head && later(&self.nodes[last as usize].value) {
            let mut next = self.node(head).next;
            while !later(&self.nodes[next as usize].value) {
                next = self.node(next).next;
            }
            (self.node(last).next, self.node(head).previous) = (head, last);
            let previous = std::mem::replace(&mut self.node(next).previous, index);
            (self.node(index).previous, self.node(index).next) = (previous, next);
            self.node(previous).next = index;
        }
        NodeId(index)
    }

    #[inline(always)]
    pub fn iter(&self, key: K) -> impl Iterator<Item = V> {
        let head = if self.is_near(&key) { Some(self.near) } else { self.far_head(key) };
        let mut at = head;
        std::iter::from_fn(move || {
            at = Some(self.nodes[at? as usize].next).filter(|&next| Some(next) != head);
            Some(self.nodes[at? as usize].value)
        })
    }

    fn keys(&self) -> impl Iterator<Item = K> {
        let near = self.nodes.get(self.near as usize).map(|head| head.key);
        near.into_iter().chain(self.far.keys().copied())
    }

    /// Every entry, in no order between queues.
    pub fn entries(&self) -> impl Iterator<Item = (K, V)> {
        self.keys().flat_map(|key| self.iter(key).map(move |value| (key, value)))
    }

    /// The first entry of each queue.
    pub fn firsts(&self) -> impl Iterator<Item = (K, V)> {
        self.keys().filter_map(|key| Some((key, self.iter(key).next()?)))
    }

    #[inline(always)]
    pub fn key(&self, NodeId(index): NodeId) -> K {
        self.nodes[index as usize].key
    }

    #[inline(always)]
    pub fn remove(&mut self, NodeId(index): NodeId) {
        let Node { previous, next, .. } = *self.node(index);
        debug_assert!(self.node(previous).next == index && self.node(next).previous == index);
        (self.node(previous).next, self.node(next).previous) = (next, previous);
        self.free(index);
        self.len -= 1;
        if previous == next && next != self.near {
            self.close(next);
        }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }
}
