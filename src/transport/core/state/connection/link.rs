//! A connection's link, with the frames that wait for room on it.

use std::collections::VecDeque;

use crate::transport::lanes::{BulkLink, Link};

pub struct FrameLink {
    /// Gone once the connection has ended.
    link: Option<Box<dyn Link>>,
    /// Frames for which the link had no room.
    overflow: VecDeque<Vec<u8>>,
    /// Whether something waits for an event that raises no signal, such as room on the link.
    needs_polling: bool,
    /// Whether frames were written since the peer was last woken.
    is_uncommitted: bool,
}

impl FrameLink {
    pub fn new(link: Box<dyn Link>) -> Self {
        Self { link: Some(link), overflow: VecDeque::new(), needs_polling: false, is_uncommitted: false }
    }

    /// The link itself, unless the connection has ended.
    #[inline(always)]
    pub fn get(&mut self) -> Option<&mut (dyn Link + 'static)> {
        self.link.as_deref_mut()
    }

    pub fn bulk(&mut self) -> Option<&mut dyn BulkLink> {
        self.get()?.bulk()
    }

    /// Sends a frame now, or returns false if there is no room.
    #[inline]
    pub fn try_send(&mut self, parts: &[&[u8]]) -> bool {
        let sent = self.overflow.is_empty() && self.link.as_mut().is_some_and(|link| link.send(parts));
        self.needs_polling |= !sent;
        sent
    }

    /// Sends a frame now, or once there is room. `Connections::wrote` must follow.
    #[inline]
    pub fn send(&mut self, parts: &[&[u8]]) {
        if !self.try_send(parts) && self.link.is_some() {
            self.overflow.push_back(parts.concat());
        }
    }

    /// Sends as many of the waiting frames as there is room for.
    pub fn send_overflow(&mut self) {
        let Some(link) = &mut self.link else { return };
        while self.overflow.front().is_some_and(|frame| link.send(&[frame])) {
            self.overflow.pop_front();
        }
        self.needs_polling |= !self.overflow.is_empty();
    }

    /// How many frames wait for room.
    #[inline]
    pub fn overflow(&self) -> usize {
        self.overflow.len()
    }

    #[inline]
    pub fn is_full(&self) -> bool {
        !self.overflow.is_empty()
    }

    #[inline]
    pub fn needs_polling(&self) -> bool {
        self.needs_polling
    }

    /// Set it to have the next round of progress service this connection, and the worker not sleep until then.
    #[inline]
    pub fn set_needs_polling(&mut self, needs_polling: bool) {
        self.needs_polling = needs_polling;
    }

    /// Notes that frames were written, and says whether they are the first since the last [`commit`](Self::commit).
    #[inline]
    pub fn mark_written(&mut self) -> bool {
        !std::mem::replace(&mut self.is_uncommitted, true)
    }

    /// Wakes the peer, if it sleeps.
    #[inline]
    pub fn commit(&mut self) {
        self.is_uncommitted = false;
        self.link.iter_mut().for_each(|link| link.commit());
    }

    /// Drops the link, and the frames that never fitted on it.
    pub fn close(&mut self) {
        self.link.take().iter_mut().for_each(|link| link.commit());
        self.overflow = VecDeque::new();
    }
}
