//! The messages that peers have left behind. A connection's window no longer bounds them, so they share one bound.

use super::State;
use super::state::{ConnId, Departed, StreamKey};
use crate::Error;
use crate::transport::protocol::Source;

impl State {
    /// Counts the messages of a connection that has ended while it waits for `accept`.
    pub(super) fn shelve(&mut self, id: ConnId) {
        let conn = &mut self.conns[id];
        conn.is_shelved = true;
        let (source, cost, key) = (conn.source, conn.credits.held(), conn.stream_key());
        self.count_departed(source, cost, self.streams.has_unread(key).then_some(key));
    }

    pub(super) fn unshelve(&mut self, id: ConnId) {
        let conn = &mut self.conns[id];
        if std::mem::take(&mut conn.is_shelved) {
            self.inbox.departed_mut().forget(conn.source);
        }
    }

    /// Counts messages whose connection has been forgotten, and notes the stream that is kept for them.
    pub(super) fn count_departed(&mut self, source: Source, cost: usize, stream: Option<StreamKey>) {
        let is_connected = self.conns.iter().any(|conn| conn.source == source && !conn.is_shelved);
        self.inbox.departed_mut().count(source, cost, stream, is_connected);
    }

    #[inline]
    pub(super) fn has_too_much_departed(&self) -> bool {
        self.inbox.departed().is_over_bound(self.env.config().receive_window)
    }

    /// Drops the messages of the peers that left first, until a quarter of the bound is free.
    #[cold]
    pub(super) fn drop_oldest_departed(&mut self) {
        let window = self.env.config().receive_window;
        let (bound, (doomed, streams)) =
            (Departed::bound(window), self.inbox.departed_mut().evict_oldest(window));
        let messages =
            self.inbox.select(|message| message.queued.is_some() && doomed.contains(&message.source));
        tracing::warn!(
            "dropped {} messages and {} streams that {} departed peers had left unread, to keep within {bound} bytes; \
             receive them sooner, or raise GPULANE_RECEIVE_WINDOW",
            messages.len(),
            streams.len(),
            doomed.len()
        );
        messages.into_iter().for_each(|message| self.forget(message));
        for key in streams {
            self.break_stream(
                key,
                Error::Limit { what: "bytes left unread by departed peers", got: bound + 1, limit: bound },
            );
        }
        for key in self.inbox.departed_mut().take_forgotten() {
            if !self.conns.iter().any(|conn| conn.stream_key() == key) {
                self.forget_stream(key);
            }
        }
    }
}
