//! The tasks and threads that wait for a worker, and what is owed to them once its lock is released.

use std::task::Waker;

use smallvec::SmallVec;

/// Work that runs the user's code, and so must not run under the lock.
#[derive(Default)]
pub struct AfterUnlock {
    pub wakers: SmallVec<[Waker; 2]>,
    /// The buffers of dropped requests, and replaced wakers.
    pub to_drop: Vec<Box<dyn Send>>,
}

#[derive(Default)]
pub struct Waiters {
    /// Woken by the next completion or message, whichever it is.
    watchers: Vec<Waker>,
    /// How many ops have a waker of their own.
    awaited: usize,
    after_unlock: AfterUnlock,
    /// Whether the progress thread sleeps until the next frame, and so must be told of a user's calls.
    armed: bool,
    /// Whether there is work for after the unlock, or whether anybody waits may have changed.
    dirty: bool,
}

impl Waiters {
    /// Wakes whoever waits for an op that has a result. `waker` is the op's own.
    #[inline]
    pub fn wake(&mut self, waker: &mut Option<Waker>) {
        if self.any() {
            self.wake_sleepers(waker);
        }
    }

    #[cold]
    fn wake_sleepers(&mut self, waker: &mut Option<Waker>) {
        if let Some(waker) = waker.take() {
            self.awaited -= 1;
            self.after_unlock.wakers.push(waker);
            self.dirty = true;
        }
        self.wake_watchers();
    }

    #[inline]
    pub fn wake_watchers(&mut self) {
        if !self.watchers.is_empty() {
            self.after_unlock.wakers.extend(self.watchers.drain(..));
            self.dirty = true;
        }
    }

    /// Replaces the waker in an op's `slot`.
    pub fn set_waker(&mut self, slot: &mut Option<Waker>, waker: Option<&Waker>) {
        if !matches!((&*slot, waker), (Some(old), Some(new)) if old.will_wake(new)) {
            self.awaited = self.awaited + usize::from(waker.is_some()) - usize::from(slot.is_some());
            let old = std::mem::replace(slot, waker.cloned());
            self.after_unlock.to_drop.extend(old.map(|old| Box::new(old) as _));
            self.dirty = true;
        }
    }

    /// Has the next completion or message wake `waker`. With `on` false, it undoes that.
    pub fn watch(&mut self, waker: &Waker, on: bool) {
        self.watchers.retain(|known| !known.will_wake(waker));
        self.watchers.extend(on.then(|| waker.clone()));
        self.dirty = true;
    }

    pub fn drop_after_unlock(&mut self, buffer: Box<dyn Send>) {
        self.after_unlock.to_drop.push(buffer);
        self.dirty = true;
    }

    /// Whether any task or thread sleeps until it is woken.
    #[inline]
    pub fn any(&self) -> bool {
        self.awaited > 0 || !self.watchers.is_empty()
    }

    /// Makes the next unlock take its slow path.
    pub fn mark_dirty(&mut self) {
        self.dirty = true;
    }

    /// Whether the unlock has more to do than release the lock.
    #[inline]
    pub fn needs_slow_unlock(&self) -> bool {
        self.dirty || self.armed
    }

    /// Notes whether the progress thread sleeps until the next frame, and returns the earlier value.
    pub fn set_armed(&mut self, armed: bool) -> bool {
        std::mem::replace(&mut self.armed, armed)
    }

    pub fn take_after_unlock(&mut self) -> AfterUnlock {
        self.dirty = false;
        std::mem::take(&mut self.after_unlock)
    }

    #[cfg(any(test, fuzzing))]
    pub fn sizes(&self) -> [(&'static str, usize); 1] {
        [("awaited ops", self.awaited)]
    }
}
