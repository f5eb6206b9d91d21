//! The progress thread's part in one of a plan's messages: hearing of the other end's failure, and passing on whatever the
//! kernels cannot.

use std::collections::VecDeque;

use super::mailbox::Shape;
use super::port::{Claim, Note, Port, Route, violation};
use crate::memory::Kept;
use crate::{Error, RecvRequest, Request, Result};

pub struct Link {
    pub port: Port,
    is_send: bool,
    shape: Shape,
    route: Route,
    staging: Option<Kept>,
    /// `None` while a payload is arriving, and once the other end is gone.
    claim: Option<Claim>,
    arriving: Option<RecvRequest<Kept>>,
    leaving: VecDeque<Request<Kept>>,
    /// How many messages or credits we have sent, and have had.
    told: u64,
    heard: u64,
}

impl Link {
    pub fn new(port: Port, is_send: bool, shape: Shape, route: Route, staging: Option<Kept>) -> Self {
        let claim = Some(port.claim());
        Self {
            port,
            is_send,
            shape,
            route,
            staging,
            claim,
            arriving: None,
            leaving: VecDeque::new(),
            told: 0,
            heard: 0,
        }
    }

    fn slot(&self, start: u64) -> Option<Kept> {
        self.staging.as_ref().map(|staging| staging.part(self.shape.slot(start), self.shape.len))
    }

    /// Takes what has come, and says whether there was any. It fails once, when nothing more will.
    pub fn listen(&mut self) -> Result<bool> {
        let before = self.heard;
        loop {
            if let Some(result) = self.arriving.as_mut().and_then(Request::peek) {
                self.arriving = None;
                result?;
            } else if let Some(result) = self.claim.as_mut().and_then(Request::peek) {
                self.claim = None;
                let (message, from) = (result?, &self.port.endpoint);
                let expected = if self.staging.is_some() && !self.is_send { self.shape.len } else { 0 };
                let may_come = self.route != Route::Direct && message.payload_len() == expected;
                match Note::of(&message, from)? {
                    Note::End { has_failed } => {
                        return Err(if has_failed { Error::Aborted } else { Error::Closed });
                    }
                    Note::Credit if may_come && self.is_send && self.heard < self.told => {}
                    Note::Data if may_come && !self.is_send && self.heard < self.told + 2 => {
                        self.arriving = self.slot(self.heard + 1).map(|slot| message.receive(slot));
                    }
                    _ => return Err(violation(from)),
                }
            } else {
                return Ok(self.heard != before);
            }
            if self.arriving.is_none() {
                (self.heard, self.claim) = (self.heard + 1, Some(self.port.claim()));
            }
        }
    }

    /// Tells the other end of the messages that our kernels have `written`, or of the starts that they have `begun`.
    pub fn tell(&mut self, written: u64, begun: u64) -> Result<()> {
        while self.route != Route::Direct
            && self.told < if self.is_send { written } else { begun.min(self.heard) }
        {
            self.told += 1;
            match self.slot(self.told) {
                _ if !self.is_send => self.port.tell(&Note::Credit),
                slot => self.leaving.push_back(self.port.send_data(slot.unwrap_or_else(Kept::nothing))),
            }
        }
        while let Some(result) = self.leaving.front_mut().and_then(Request::peek) {
            self.leaving.pop_front();
            result?;
        }
        Ok(())
    }

    /// Whether this start has yet to hear from the other end.
    pub fn awaits_peer(&self, start: u64) -> bool {
        self.route != Route::Direct && self.heard + u64::from(self.is_send) < start
    }

    /// Whether this start's message has left, if it has one.
    pub fn has_sent(&self, start: u64) -> bool {
        self.route == Route::Direct || !self.is_send || (self.told >= start && self.leaving.is_empty())
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.leaving.iter_mut().for_each(Request::cancel);
    }
}
