//! Recording the message that an `Eager` or `Offer` frame brings, and passing it to its channel.

use super::state::{Body, ConnId, Followup, Message, MessageId, Offered, Phase, Role, State};
use super::transfer::byte_stream::StreamReader;
use super::transfer::rma_owner::RegionOwner;
use super::transfer::{matching, receive};
use super::window;
use crate::cuda_ipc::Place;
use crate::topology::Protocol;
use crate::transport::protocol::frame::{self, Channel, MAX_HEADER, Status, flag};
use crate::transport::protocol::{Violation, message_cost};

fn split_header(payload: &[u8], len: u16) -> Result<(&[u8], &[u8]), Violation> {
    let fits = usize::from(len) <= MAX_HEADER;
    payload.split_at_checked(len.into()).filter(|_| fits).ok_or("a header that is too long")
}

/// Takes an eager message that the fast path, `eager::receive_at_once`, has left.
#[inline(never)]
pub fn on_eager(state: &mut State, id: ConnId, head: frame::Eager, payload: &[u8]) -> Result<(), Violation> {
    let (channel, tag, conn) = (Channel::decode(head.channel)?, head.tag, &mut state.conns[id]);
    let ((header, data), peer) = (split_header(payload, head.header)?, (conn.peer, conn.source));
    let cost = match channel {
        Channel::Put => return Err("a put that asks for no answer"),
        Channel::Reply => 0,
        _ => conn.credits.charge(message_cost(payload.len())).map(|()| message_cost(payload.len()))?,
    };
    conn.counters.count_received(data.len(), Protocol::Eager, true);
    let (header, body, len) = (header.to_vec(), Body::Bytes(data.to_vec()), data.len());
    let message = state.inbox.insert_with(|| Message {
        cost,
        header,
        ..Message::new(id, peer, channel, tag, len, body)
    });
    deliver(state, message)
}

#[inline]
pub fn on_offer(state: &mut State, id: ConnId, head: &frame::Offer, payload: &[u8]) -> Result<(), Violation> {
    let (channel, conn) = (Channel::decode(head.channel)?, &mut state.conns[id]);
    let ((header, data), len, op) = (split_header(payload, head.header)?, head.len as usize, head.op);
    let mut layout_bytes = 0;
    let body = match head.flags & flag::INLINE != 0 {
        true if data.len() == len => Body::Bytes(data.to_vec()),
        false if data.is_empty() && len <= isize::MAX as usize => Body::Offered(Offered {
            device: frame::peer_device(head.device),
            memory: if head.flags & flag::SCATTERED == 0 {
                conn.peer_memory(head.export, head.offset)
            } else {
                let place = Place { export: head.export, offset: head.offset };
                conn.scattered_memory(place, len).map(|(memory, size)| {
                    layout_bytes = size;
                    memory
                })?
            },
            late: head.flags & flag::LATE != 0,
            follows: head.flags & flag::FOLLOWS != 0,
            has_parts: head.flags & flag::PARTS != 0,
        }),
        _ => return Err("an offer of the wrong length"),
    };
    if head.device != frame::HOST && !conn.local {
        conn.copy_leader.on_receive(head.flags & flag::LEADS != 0);
    }
    let (pieces, pieces_bytes) = conn.layouts.take_regions(head.flags & flag::REGIONS != 0)?;
    let is_wanted = head.flags & flag::WANTED != 0;
    let cost = if channel == Channel::Reply || is_wanted {
        0
    } else {
        message_cost(payload.len() + layout_bytes + pieces_bytes)
    };
    if cost > 0 {
        conn.credits_for(head.channel).charge(cost)?;
    }
    if is_wanted && !window::judge_offer(state, id, channel, head) {
        return Ok(());
    }
    let conn = &mut state.conns[id];
    let (peer, header) = ((conn.peer, conn.source), header.to_vec());
    let message = state.inbox.insert_with(
        #[inline(always)]
        || Message { op, cost, header, ..Message::new(id, peer, channel, head.tag, len, body) },
    );
    if is_wanted && head.flags & flag::INLINE != 0 {
        // The verdict has completed its send, as if it had been eager.
        conn.counters.count_received(len, Protocol::Eager, true);
        state.inbox[message].op = 0;
    } else if op == 0 || !conn.offers.insert(op, message) {
        state.inbox.remove(message);
        return Err("an offer without a name of its own");
    }
    match channel {
        Channel::Put => RegionOwner::of(state).serve_put(message, head.at, pieces),
        _ => deliver(state, message),
    }
}

/// Passes a message to the byte stream, the get or the matcher that its channel names.
#[inline]
fn deliver(state: &mut State, id: MessageId) -> Result<(), Violation> {
    let &Message { conn, channel, tag, len, .. } = &state.inbox[id];
    match channel {
        Channel::Stream if state.inbox[id].op != 0 && state.conns[conn].declines_offers() => {
            state.deferred.follow_up(Followup::TurnAway(id))
        }
        Channel::Stream => {
            let key = state.conns[conn].stream_key();
            StreamReader::of(state).append(key, id)
        }
        Channel::Reply => match state.requests.named(conn, tag).map(|op| (op, &state.requests[op])) {
            Some((op, get))
                if matches!(get.role, Role::Get(_)) && get.phase() == Phase::Waiting && !get.is_copying() =>
            {
                if get.span.len != len {
                    state.completion().forget(id);
                    return Err("a reply of the wrong length");
                }
                receive::bind(&mut state.transfer(), op, id);
            }
            _ => state.completion().discard(id, Status::Aborted),
        },
        Channel::Plan if tag & frame::PLAN_OFFER == 0 && !state.inbox.ports.contains(&tag) => {
            state.completion().discard(id, Status::Closed)
        }
        _ => {
            state.inbox[id].order = state.inbox.next_arrival();
            matching::match_message(&mut state.transfer(), id);
        }
    }
    Ok(())
}
