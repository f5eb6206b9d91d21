//! A window in each direction at once. Both sides do the same.

use std::collections::VecDeque;

use anyhow::Result;
use gpulane::{RecvRequest, Request};

use super::channel::{Channel, Tagged};
use super::remote::{Access, Target};
use super::{Exercise, Tally, Window, wait};
use crate::clock::Clock;
use crate::memory::Payload;
use crate::side::Side;

/// Each place of the window has a buffer to send and one to receive into.
pub struct Swap<P: Payload>(Window<(P, P), (Request<P>, RecvRequest<P>)>);

impl<P: Payload> Swap<P> {
    pub fn new(side: &Side) -> Result<Self> {
        let buffers = || side.buffers::<P>(side.case.window());
        Ok(Self(Window::new(VecDeque::from_iter(buffers()?.into_iter().zip(buffers()?)))))
    }
}

impl<P: Payload> Exercise for Swap<P> {
    fn run(&mut self, side: &Side, iterations: u64, clock: &mut Clock) -> Result<()> {
        side.meet()?;
        clock.start();
        self.0.run(
            iterations,
            |(out, into), _| {
                let receiving = Tagged::post(&side.peer, into)?;
                Ok((Tagged::send(&side.peer, out), receiving))
            },
            |(sending, receiving)| Ok((wait(sending)?, Tagged::finish(receiving)?)).inspect(|_| clock.lap()),
        )?;
        side.meet()?;
        clock.stop();
        Ok(())
    }

    fn load(&mut self, side: &Side) -> Result<()> {
        let (mut outgoing, mut incoming) = self.0.idle.drain(..).unzip();
        side.fill(&mut outgoing)?;
        side.clear(&mut incoming)?;
        self.0.idle.extend(outgoing.into_iter().zip(incoming));
        Ok(())
    }

    fn check(self: Box<Self>, side: &Side, tally: Tally) -> Result<()> {
        side.check(&mut self.0.idle.into_iter().map(|(_, into)| into).collect(), tally.longest_round, 0)
    }
}

/// Each side has a region, and puts to or gets from the other's.
pub struct Mutual<P: Payload> {
    target: Box<Target>,
    access: Box<Access<P>>,
}

impl<P: Payload> Mutual<P> {
    pub fn new(side: &Side) -> Result<Self> {
        Ok(Self { target: Box::new(Target::new(side)?), access: Box::new(Access::new(side)?) })
    }
}

impl<P: Payload> Exercise for Mutual<P> {
    fn run(&mut self, side: &Side, iterations: u64, clock: &mut Clock) -> Result<()> {
        self.target.run(side, iterations, clock)?;
        self.access.run(side, iterations, clock)?;
        // The time runs until the slower side has ended.
        clock.start();
        side.meet()?;
        clock.stop();
        Ok(())
    }

    fn load(&mut self, side: &Side) -> Result<()> {
        self.access.load(side)
    }

    fn check(self: Box<Self>, side: &Side, tally: Tally) -> Result<()> {
        self.target.check(side, tally).and(self.access.check(side, tally))
    }
}
