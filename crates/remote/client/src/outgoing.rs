//! One call on its way to a session, and the choice of whether to wait for it.

use std::hash::{DefaultHasher, Hasher};

use bytemuck::Pod;
use gpulane_abi::error::{Error, Result, ensure};
use gpulane_remote_protocol::Id;
use gpulane_remote_protocol::wire::{Header, put, put_bytes};

use crate::context::{self, Context};
use crate::link::Link;
use crate::report;

/// A context forgets what it remembers of calls when it has this many.
const MOST_REMEMBERED: usize = 1 << 16;

/// As the table defines them.
#[allow(non_camel_case_types)]
#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    queued,
    checked,
    cached,
    waits,
    syncs,
}

pub struct Outgoing {
    id: Id,
    pub mode: Mode,
    frame: Vec<u8>,
    /// Of the arguments that decide whether a `checked` call succeeds.
    pub shape: DefaultHasher,
    context: Option<&'static Context>,
    /// For a call that has no context.
    link: Option<&'static Link>,
    /// The handle that it makes.
    pub new: u64,
    /// For cuBLAS: the size of a scalar, and whether the next one and the one after it are in GPU memory.
    pub element: usize,
    pub scalars_on_device: [bool; 2],
}

impl Outgoing {
    pub fn new(id: Id, mode: Mode, element: usize) -> Self {
        let (mut frame, mut shape) = (Vec::with_capacity(512), DefaultHasher::new());
        put(&mut frame, Header::default());
        shape.write_u32(id as u32);
        Self {
            id,
            mode,
            frame,
            shape,
            context: None,
            link: None,
            new: 0,
            element,
            scalars_on_device: [false; 2],
        }
    }

    pub fn put(&mut self, value: impl Pod) -> Result {
        put(&mut self.frame, value);
        Ok(())
    }

    pub fn put_bytes(&mut self, bytes: &[u8]) -> Result {
        put_bytes(&mut self.frame, bytes);
        Ok(())
    }

    pub fn send_to(&mut self, link: &'static Link) -> Result {
        self.link = Some(link);
        Ok(())
    }

    /// All of a call's handles must be of one context.
    pub fn route(&mut self, context: &'static Context) -> Result {
        ensure(*self.context.get_or_insert(context) == context, Error::INVALID_HANDLE)
    }

    /// That of its handles so far, or else the thread's.
    pub fn context(&self) -> Result<&'static Context> {
        self.context.map_or_else(context::current, Ok)
    }

    /// The body of the reply, which is empty if it was not waited for.
    pub fn perform(&mut self) -> Result<Vec<u8>> {
        if let Some(link) = self.link {
            return self.send(link, 0, self.mode != Mode::queued);
        }
        let context = self.context()?;
        let (id, link, shape) = (context.check()?, context.device.link, self.shape.finish());
        // Most calls can spoil a capture, and the program must learn which did.
        let is_capturing = link.is_capturing();
        let key = (self.mode == Mode::cached).then(|| [&self.frame[..], &shape.to_le_bytes()].concat());
        if let Some(reply) = key.as_ref().and_then(|key| context.memo.lock().replies.get(key).cloned()) {
            return Ok(reply);
        }
        let waits = match self.mode {
            Mode::queued => is_capturing,
            Mode::checked => is_capturing || !context.memo.lock().passed.contains(&shape),
            _ => true,
        };
        let reply = self.send(link, id, waits).inspect_err(|error| _ = context.observe(*error))?;
        if waits {
            let memo = &mut *context.memo.lock();
            if memo.passed.len() + memo.replies.len() >= MOST_REMEMBERED {
                (memo.passed, memo.replies) = Default::default();
            }
            memo.passed.extend((self.mode == Mode::checked).then_some(shape));
            memo.replies.extend(key.map(|key| (key, reply.clone())));
        }
        if self.mode == Mode::syncs { context.take_deferred().map(|()| reply) } else { Ok(reply) }
    }

    fn send(&mut self, link: &Link, subject: u32, waits: bool) -> Result<Vec<u8>> {
        let len = (self.frame.len() - size_of::<Header>()) as u32;
        let header = Header { len, kind: self.id as u32, subject, ticket: 0 };
        if !waits {
            return link.push(header, &mut self.frame).map(|()| Vec::new());
        }
        report::count_round_trip(self.id);
        link.ask(header, &mut self.frame)
    }
}
