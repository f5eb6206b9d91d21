//! Counting and dropping the messages that departed peers have left unread.

use super::state::{ConnId, Departed, State};
use super::transfer::byte_stream::StreamReader;
use crate::Error;

/// Counts the messages of a connection that has ended while it waits for `accept`.
pub fn shelve(state: &mut State, id: ConnId) {
    let conn = &mut state.conns[id];
    conn.is_shelved = true;
    let (source, cost, key) = (conn.source, conn.credits.held(), conn.stream_key());
    state.inbox.departed_mut().count(
        source,
        cost,
        state.streams.has_unread(key).then_some(key),
        state.conns.has_source(source),
    );
}

/// Undoes [`shelve`], as the connection is being accepted or forgotten.
pub fn unshelve(state: &mut State, id: ConnId) {
    let conn = &mut state.conns[id];
    if std::mem::take(&mut conn.is_shelved) {
        state.inbox.departed_mut().forget(conn.source);
    }
}

/// Drops the messages of the peers that left first, until a quarter of the bound is free.
#[cold]
pub fn evict(state: &mut State) {
    let window = state.env.config().receive_window;
    let (bound, (doomed, streams)) =
        (Departed::bound(window), state.inbox.departed_mut().evict_oldest(window));
    let messages = state.inbox.select(|message| message.queued.is_some() && doomed.contains(&message.source));
    tracing::warn!(
        "dropped {} messages and {} streams that {} departed peers had left unread, to keep within {bound} bytes; \
             receive them sooner, or raise GPULANE_RECEIVE_WINDOW",
        messages.len(),
        streams.len(),
        doomed.len()
    );
    messages.into_iter().for_each(|message| state.completion().forget(message));
    for key in streams {
        StreamReader::of(state).break_off(
            key,
            Error::Limit { what: "bytes left unread by departed peers", got: bound + 1, limit: bound },
        );
    }
    for key in state.inbox.departed_mut().take_forgotten() {
        StreamReader::of(state).forget_if_unconnected(key);
    }
}
