//! The receive window: granting credit, and getting the messages that receives wait for past a full one.
//!
//! A sender without credit is sent a list of the waiting receives, and proposes the earliest of its stalled sends that
//! fits one. The proposal is taken if the earliest receive for it is no wider than the listed one. That is the match
//! which a window without limit would have made.

use super::state::{ConnId, MAX_WANTS, Phase, State};
use super::transfer::byte_stream;
use crate::Error;
use crate::transport::protocol::frame::{Channel, Credit, Offer, Verdict};

/// Grants the credit that is due, and if the peer is still left without any, names the receives that wait.
pub fn service(state: &mut State, id: ConnId) {
    let conn = &mut state.conns[id];
    // A peer that does not read is told nothing more.
    if conn.link.is_full() || conn.ended().is_some() {
        return;
    }
    if conn.credits.is_grant_due() {
        let bytes = conn.credits.grant();
        state.conns.withdraw_wants(id);
        state.conns[id].want_list.note_room();
        state.conns.send(id, Credit { bytes });
    }
    let conn = &mut state.conns[id];
    if conn.credits.is_spent() && !conn.want_list.is_valid() {
        if !conn.want_list.is_due() {
            conn.link.set_needs_polling(true);
        } else {
            send_want_list(state, id);
        }
    }
}

#[cold]
fn send_want_list(state: &mut State, id: ConnId) {
    let conn = &state.conns[id];
    let read = byte_stream::is_starving(&state.streams, &state.requests, &state.inbox, conn.stream_key())
        .then(|| (Channel::Stream, 0.into()));
    let of =
        |channel| state.inbox.matcher(channel).receives_of(conn.source).map(move |filter| (channel, filter));
    let claims = of(Channel::Plan).chain(of(Channel::Active)).take(MAX_WANTS / 4);
    let all: Vec<_> = read.into_iter().chain(claims).chain(of(Channel::Tag)).take(MAX_WANTS / 2).collect();
    state.conns.send_want_list(id, &all);
}

/// Answers a `WANTED` offer, and says whether it is taken.
#[cold]
pub fn judge_offer(
    state: &mut State,
    id: ConnId,
    channel: Channel,
    &Offer { tag, len, at: mask, .. }: &Offer,
) -> bool {
    let (key, source) = (state.conns[id].stream_key(), state.conns[id].source);
    let reader = matches!(channel, Channel::Tag | Channel::Active | Channel::Plan)
        .then(|| state.inbox.matcher(channel).receive_for(tag, source));
    let mut taken = match reader.flatten().map(|reader| state.requests[reader].phase()) {
        Some(Phase::Posted(place)) => state.inbox.matcher(channel).mask_at(place) & mask == mask,
        _ => {
            channel == Channel::Stream
                && byte_stream::is_starving(&state.streams, &state.requests, &state.inbox, key)
        }
    };
    if let Some(reader) = reader.flatten().filter(|_| taken && channel == Channel::Tag)
        && len > state.requests[reader].span.len as u64
        && !state.requests[reader].is_unsized()
    {
        // The message stays with its sender, as it would stay in the queue.
        let error = Error::TooShort { needed: len as usize, capacity: state.requests[reader].span.len };
        state.completion().fail(reader, error);
        taken = false;
    }
    state.conns.send(id, Verdict { taken: taken.into() });
    if !taken || !state.conns.count_want_change(id) {
        state.conns.withdraw_wants(id);
    }
    taken
}
