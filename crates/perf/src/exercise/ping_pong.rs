//! A message and its reply.

use std::collections::VecDeque;
use std::marker::PhantomData;

use anyhow::{Context, Result};

use super::channel::Channel;
use super::{Exercise, Tally, wait};
use crate::clock::Clock;
use crate::kernels::Step;
use crate::memory::Payload;
use crate::side::{Role, Side};

/// Each side posts its next receive while its own message is under way, so that it waits before the next arrives.
pub struct PingPong<C, P> {
    /// Each holds one buffer between rounds.
    outgoing: VecDeque<P>,
    incoming: VecDeque<P>,
    step: Option<Step>,
    channel: PhantomData<C>,
}

impl<C: Channel, P: Payload> PingPong<C, P> {
    pub fn new(side: &Side) -> Result<Self> {
        let step = side.case.compute.then(|| Step::load(side.allocator.cuda()?)).transpose()?;
        Ok(Self { outgoing: side.buffers(1)?, incoming: side.buffers(1)?, step, channel: PhantomData })
    }

    #[inline(always)]
    fn send(&self, side: &Side, mut buffer: P) -> Result<gpulane::Request<P>> {
        if let Some(step) = &self.step {
            buffer = buffer.visit(&side.layout, |bytes| bytes.compute(step))?;
        }
        Ok(C::send(&side.peer, buffer))
    }

    fn ping(
        &self,
        side: &Side,
        [mut out, mut into]: [P; 2],
        iterations: u64,
        clock: &mut Clock,
    ) -> Result<[P; 2]> {
        side.wait()?;
        clock.start();
        for iteration in 0..iterations {
            let sending = self.send(side, out)?;
            // Here the clock delays nothing, and two readings are still a round trip apart.
            if iteration > 0 {
                clock.lap();
            }
            let receiving = C::post(&side.peer, into)?;
            out = wait(sending)?;
            into = C::finish(receiving)?;
        }
        clock.lap();
        clock.stop();
        Ok([out, into])
    }

    fn pong(&self, side: &Side, [mut out, into]: [P; 2], iterations: u64) -> Result<[P; 2]> {
        side.signal()?;
        let mut receiving = C::post(&side.peer, into)?;
        for _ in 1..iterations {
            let into = C::finish(receiving)?;
            let sending = self.send(side, out)?;
            receiving = C::post(&side.peer, into)?;
            out = wait(sending)?;
        }
        let into = C::finish(receiving)?;
        Ok([wait(self.send(side, out)?)?, into])
    }
}

impl<C: Channel, P: Payload> Exercise for PingPong<C, P> {
    fn run(&mut self, side: &Side, iterations: u64, clock: &mut Clock) -> Result<()> {
        let buffers =
            self.outgoing.pop_front().zip(self.incoming.pop_front()).context("an earlier round failed")?;
        let [out, into] = match side.role {
            Role::Client => self.ping(side, buffers.into(), iterations, clock)?,
            Role::Server => self.pong(side, buffers.into(), iterations)?,
        };
        self.outgoing.push_back(out);
        self.incoming.push_back(into);
        Ok(())
    }

    fn load(&mut self, side: &Side) -> Result<()> {
        side.fill(&mut self.outgoing)?;
        side.clear(&mut self.incoming)
    }

    fn check(mut self: Box<Self>, side: &Side, tally: Tally) -> Result<()> {
        // Each step added one to every byte, modulo 256.
        let added = if self.step.is_some() { tally.total as u8 } else { 0 };
        side.check(&mut self.incoming, tally.longest_round, added)
    }
}
