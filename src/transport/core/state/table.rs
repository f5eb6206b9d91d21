//! A table of large records with versioned keys.
//!
//! It is a slot map whose values are built and dropped in their place. Moving an op in and out of `slotmap`'s is a
//! tenth of a small message's instructions.

use std::marker::PhantomData;
use std::ops::{Index, IndexMut};

use super::keys::{Word, unwire};

struct Slot<T> {
    /// The key of its value, or while it is vacant of its next one.
    key: u64,
    value: Option<T>,
}

/// A key's version is its high half, and is odd.
const FIRST_VERSION: u64 = 1 << 32;
const VERSION_STEP: u64 = 2 << 32;

pub struct Table<K, T> {
    slots: Vec<Slot<T>>,
    vacant: Vec<u32>,
    keys: PhantomData<K>,
}

impl<K, T> Default for Table<K, T> {
    fn default() -> Self {
        Self { slots: Vec::new(), vacant: Vec::new(), keys: PhantomData }
    }
}

impl<K: Word, T> Table<K, T> {
    #[inline(always)]
    pub fn insert_with(&mut self, make: impl FnOnce() -> T) -> K {
        let index = self.vacant.pop().unwrap_or_else(|| self.grow());
        let slot = &mut self.slots[index as usize];
        debug_assert!(slot.value.is_none());
        // SAFETY: the place is valid. An assignment would build the value elsewhere while it drops the `None`.
        unsafe { std::ptr::write(&raw mut slot.value, Some(make())) };
        unwire(slot.key)
    }

    #[cold]
    fn grow(&mut self) -> u32 {
        let index = u32::try_from(self.slots.len()).expect("memory runs out first");
        self.slots.push(Slot { key: FIRST_VERSION | u64::from(index), value: None });
        index
    }

    #[inline(always)]
    fn slot(&mut self, key: K) -> Option<&mut Slot<T>> {
        self.slots.get_mut(key.word() as u32 as usize).filter(|slot| slot.key == key.word())
    }

    #[inline(always)]
    pub fn get(&self, key: K) -> Option<&T> {
        self.slots.get(key.word() as u32 as usize).filter(|slot| slot.key == key.word())?.value.as_ref()
    }

    #[inline(always)]
    pub fn get_mut(&mut self, key: K) -> Option<&mut T> {
        self.slot(key)?.value.as_mut()
    }

    /// Drops the value, if there is one.
    #[inline(always)]
    pub fn remove(&mut self, key: K) {
        self.remove_quickly(key, |_| false);
    }

    /// The same, but saves dropping a value that owns nothing.
    #[inline(always)]
    pub fn remove_quickly(&mut self, key: K, owns_nothing: impl FnOnce(&T) -> bool) {
        if let Some(slot) = self.slot(key).filter(|slot| slot.value.is_some()) {
            slot.key = slot.key.wrapping_add(VERSION_STEP);
            if slot.value.as_ref().is_some_and(owns_nothing) {
                std::mem::forget(slot.value.take());
            } else {
                slot.value = None;
            }
            self.vacant.push(key.word() as u32);
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = (K, &T)> {
        self.slots.iter().filter_map(|slot| Some((unwire(slot.key), slot.value.as_ref()?)))
    }

    pub fn values(&self) -> impl Iterator<Item = &T> {
        self.iter().map(|(_, value)| value)
    }
}

impl<K: Word, T> Index<K> for Table<K, T> {
    type Output = T;

    #[inline(always)]
    fn index(&self, key: K) -> &T {
        self.get(key).expect("the key is live")
    }
}

impl<K: Word, T> IndexMut<K> for Table<K, T> {
    #[inline(always)]
    fn index_mut(&mut self, key: K) -> &mut T {
        self.get_mut(key).expect("the key is live")
    }
}

#[cfg(test)]
mod tests {
    use slotmap::Key;

    use super::super::keys::OpId;
    use super::*;

    #[test]
    fn only_the_key_of_a_live_value_finds_or_removes_it() {
        let mut table = Table::<OpId, &str>::default();
        let [first, second] = ["first", "second"].map(|name| table.insert_with(|| name));
        table.remove(first);
        // A peer can guess the next key of a vacant slot.
        let guess = unwire(first.word() + VERSION_STEP);
        for dead in [first, guess, OpId::null()] {
            assert_eq!(table.get(dead), None);
            table.remove(dead);
        }
        let [third, fourth] = ["third", "fourth"].map(|name| table.insert_with(|| name));
        assert_eq!((third, table.get(first)), (guess, None));
        assert_eq!(
            Vec::from_iter(table.iter()),
            [(third, &"third"), (second, &"second"), (fourth, &"fourth")]
        );
    }
}
