//! What the users of a [`World`] check when a request ends.

use std::sync::atomic::Ordering;

use super::super::{Collected, Op, Outcome, Role};
use super::actions::Intent;
use super::memory::pattern;
use super::world::{Region, Request, World};
use crate::Error;

impl World {
    /// Polls the requests whose tasks were woken, and says whether any had ended.
    pub fn collect(&mut self) -> bool {
        let mut any = false;
        while let Some(index) =
            self.requests.iter().position(|request| request.woken.0.swap(false, Ordering::Relaxed))
        {
            let Request { node, op, woken, .. } = &self.requests[index];
            let state = &mut self.nodes[*node].state;
            let Some(collected) = state.collect(*op) else {
                state.set_waker(*op, Some(&woken.clone().into()));
                continue;
            };
            let request = self.requests.swap_remove(index);
            self.trace.note(format_args!("request {}: {}", request.number, describe(&collected)));
            match collected {
                Collected::Done(outcome) => self.succeeded(request, outcome),
                Collected::Failed(error) => {
                    let expected = self.faults
                        || (request.intent.may_wait()
                            && matches!(*error, Error::TooShort { .. } | Error::Cancelled | Error::Timeout));
                    assert!(
                        expected && !matches!(*error, Error::Protocol { .. }),
                        "{:?}: {error}",
                        request.intent
                    );
                }
                Collected::Held(_) => {
                    self.nodes[request.node].call(|state| state.detach(request.op, Box::new(request.lease)))
                }
            }
            any = true;
        }
        any
    }

    fn succeeded(&mut self, Request { number, node, intent, lease, .. }: Request, outcome: Outcome) {
        let bytes = lease.0.read();
        match intent {
            Intent::Send(name) => self.ledger.messages[name].succeeded = true,
            Intent::Recv => {
                let bytes = self.nodes[node].state.take_output(&outcome).unwrap_or(bytes);
                self.ledger.received(number, outcome, &bytes)
            }
            Intent::Payload(claim) => self.ledger.received(claim, outcome, &bytes),
            Intent::Claim => {
                let state = &mut self.nodes[node].state;
                let message =
                    outcome.small.map_or(outcome.message, |small| state.claim_small(&outcome, &small));
                let header = state.take_header(message);
                assert_eq!(header, pattern((outcome.tag >> 8) as usize, 1, 9));
                let len = if self.faults && self.rng.u8(..8) == 0 { outcome.len / 2 } else { outcome.len };
                self.start(node, Intent::Payload(number), &vec![0; len], |state, sink| {
                    Some(state.post_payload(Op::new(Role::Recv, sink), message))
                });
            }
            Intent::Write { flow, end } => {
                let written = &mut self.ledger.flows[flow].written;
                *written = end.max(*written);
            }
            Intent::Read { flow } => {
                self.ledger.flows[flow].reads.push((number, bytes[..outcome.len].to_vec()))
            }
            Intent::Put { region, at, notification } => {
                notification.into_iter().for_each(|name| self.ledger.messages[name].succeeded = true);
                let Region { memory, registered, .. } = &self.regions[region];
                assert!(!registered || memory.read()[at..][..bytes.len()] == bytes, "a put did not land");
            }
            Intent::Get { region, at, notification } => {
                notification.into_iter().for_each(|name| self.ledger.messages[name].succeeded = true);
                assert!(bytes == pattern(region, at, bytes.len()), "a get has wrong bytes")
            }
            Intent::Atomic { region } => self.ledger.counted(region, outcome.value),
            Intent::Region | Intent::Flush | Intent::Close => {}
        }
    }
}

/// A result without the names of peers, which differ from run to run.
fn describe(collected: &Collected) -> String {
    let kind = |error: &Error| format!("{error:?}").split(' ').next().unwrap().to_owned();
    match collected {
        Collected::Done(Outcome { len, tag, value, protocol, .. }) => {
            format!("{len} bytes, {:#x}, {protocol:?}", tag | value)
        }
        Collected::Failed(error) => kind(error),
        Collected::Held(error) => format!("{} and held", kind(error)),
    }
}
