//! What goes wrong in a [`World`]: cancels, timeouts, drops, closes, cuts and kills.

use super::super::{State, cancel};
use super::actions::Intent;
use super::world::{Handle, Request, World};
use crate::Error;
use crate::transport::path::Carrier;

impl World {
    pub fn disturb(&mut self, Handle { node, conn, wire, .. }: Handle) {
        let request = self.rng.choice(0..self.requests.len());
        let target = request.map(|index| (self.requests[index].node, self.requests[index].op));
        let target =
            target.filter(|_| request.is_some_and(|index| self.requests[index].intent != Intent::Region));
        match (self.rng.u32(..100), request, target) {
            (0..40, Some(index), Some(_)) => self.give_up(index),
            (40..55, Some(index), Some((node, op))) => {
                self.note_given_up(index);
                self.nodes[node].call(|state| cancel::give_up(state, op, Error::Timeout))
            }
            (55..72, Some(index), Some(_)) => self.drop_request(index),
            (72..79, ..) => {
                self.rng.choice(0..self.regions.len()).into_iter().for_each(|at| self.deregister(at))
            }
            (79..85, ..) => self.start(node, Intent::Close, &[], |state, _| state.post_close(conn).ok()?),
            (85..88, ..) => self.nodes[node].call(|state| state.abort(conn)),
            (88..94, ..) => {
                self.incoming
                    .extend(self.handles.extract_if(.., |other| (other.node, other.conn) == (node, conn)));
                self.nodes[node].call(|state| state.drop_handle(conn));
            }
            (94..97, ..) if self.carrier != Carrier::Process => self.wires[wire].0.cut(),
            (97, ..) if self.carrier != Carrier::Process => self.kill(node),
            (98, ..) => self.drop_worker(node),
            _ => {}
        }
    }

    /// Ends a receive as a `select!` or a timeout does, which is no fault and must lose nothing.
    pub fn lose_patience(&mut self) {
        let is_receive = |&index: &usize| {
            matches!(self.requests[index].intent, Intent::Recv | Intent::Claim | Intent::Read { .. })
        };
        let receives: Vec<_> = (0..self.requests.len()).filter(is_receive).collect();
        match self.rng.choice(receives) {
            Some(index) if self.rng.bool() => self.drop_request(index),
            Some(index) => self.give_up(index),
            None => {}
        }
    }

    fn give_up(&mut self, index: usize) {
        let Request { node, op, .. } = self.requests[index];
        self.note_given_up(index);
        let by_timeout = self.rng.bool();
        self.nodes[node].call(|state| if by_timeout { _ = state.time_out(op) } else { state.cancel(op) });
    }

    /// What it gives back may now come after what later receives have taken.
    fn note_given_up(&mut self, index: usize) {
        let Request { number, intent, node, op, .. } = self.requests[index];
        if self.nodes[node].state.requests[op].has_taken() {
            self.ledger.returns.push(number + 1..=self.posted);
            if let Intent::Read { flow } = intent {
                let is_later = |other: &Request| other.intent == intent && other.number > number;
                let flow = &mut self.ledger.flows[flow];
                flow.is_shuffled |= flow.reads.iter().any(|&(later, _)| later > number)
                    || self.requests.iter().any(|other| {
                        is_later(other) && self.nodes[node].state.requests[other.op].has_taken()
                    });
            }
        }
    }

    /// As `Request`'s `drop`.
    pub fn drop_request(&mut self, index: usize) {
        self.note_given_up(index);
        let Request { node, op, lease, .. } = self.requests.swap_remove(index);
        self.nodes[node].call(|state| {
            if state.collect_unless_taken(op).is_none() {
                state.detach(op, Box::new(lease));
            }
        });
    }

    fn drop_worker(&mut self, node: usize) {
        for index in 0..self.regions.len() {
            if self.regions[index].node == node {
                self.deregister(index);
            }
        }
        while let Some(index) = self.requests.iter().position(|request| request.node == node) {
            if let Intent::Read { flow } = self.requests[index].intent {
                let number = self.requests[index].number;
                self.ledger.flows[flow].reads.retain(|&(later, _)| later < number);
            }
            self.drop_request(index);
        }
        for Handle { conn, .. } in self.handles.extract_if(.., |handle| handle.node == node) {
            self.nodes[node].call(|state| state.drop_handle(conn));
        }
        self.incoming.retain(|handle| handle.node != node);
        self.nodes[node].call(State::shut_down);
        self.dropped.push(node);
    }

    /// Its memory stays as it is, as a mapping of a dead process's does.
    fn kill(&mut self, node: usize) {
        self.wires.iter().filter(|(_, ends)| ends.contains(&node)).for_each(|(wire, _)| wire.cut());
        self.handles.retain(|handle| handle.node != node);
        self.incoming.retain(|handle| handle.node != node);
        for Request { number, intent, lease, .. } in
            self.requests.extract_if(.., |request| request.node == node)
        {
            if let Intent::Read { flow } = intent {
                self.ledger.flows[flow].reads.retain(|&(later, _)| later < number);
            }
            self.remains.push(lease);
        }
        self.context.cuda().into_iter().for_each(|cuda| cuda.synchronize().unwrap());
        rustix::io::write(&self.nodes[node].process, &1u64.to_ne_bytes()).unwrap();
        self.dead.push(node);
    }
}
