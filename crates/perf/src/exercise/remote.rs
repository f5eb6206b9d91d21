//! Puts, gets and atomics on the server's region, which has a part for each request in flight.

use anyhow::{Context, Result, ensure};
use gpulane::{At, Atomic, Region, RemoteKey, Request, Rights};

use super::{Exercise, Tally, Window, wait};
use crate::case::Test;
use crate::clock::Clock;
use crate::data::Slot;
use crate::memory::{Bytes, Payload, boxed_zeros};
use crate::side::{Role, Side, hear, say};

fn is_get(side: &Side) -> bool {
    matches!(side.case.test, Test::Get | Test::GetBw | Test::GetBibw)
}

fn slots(side: &Side, sender: Role) -> impl Iterator<Item = Slot> {
    (0..side.case.window()).map(move |index| Slot { sender, index, base: index * side.case.extent() })
}

fn hear_key(side: &Side) -> Result<RemoteKey> {
    Ok(RemoteKey::from_bytes(&hear::<Vec<u8>>(&side.peer)?)?)
}

/// The server's half. It makes progress while it waits for the client's next order.
pub struct Target {
    region: Region<Box<dyn Bytes>>,
    /// The warm-up's too.
    operations: u64,
}

impl Target {
    pub fn new(side: &Side) -> Result<Self> {
        let (memory, len) = (side.case.memory, side.case.window() * side.case.extent());
        let mut buffer = boxed_zeros(&side.allocator, memory, len)
            .with_context(|| format!("cannot allocate {len} bytes of {memory}"))?;
        if is_get(side) {
            slots(side, side.role).try_for_each(|slot| side.data.fill(&mut *buffer, slot))?;
        }
        let region = side.peer.worker().register(buffer, Rights::READ_WRITE).map_err(gpulane::Error::from)?;
        say(&side.peer, &region.key().to_bytes())?;
        Ok(Self { region, operations: 0 })
    }
}

impl Exercise for Target {
    fn run(&mut self, side: &Side, iterations: u64, _: &mut Clock) -> Result<()> {
        self.operations += iterations;
        side.signal()
    }

    /// The warm-up put only zeros.
    fn load(&mut self, _: &Side) -> Result<()> {
        Ok(())
    }

    fn check(self: Box<Self>, side: &Side, tally: Tally) -> Result<()> {
        let buffer = wait(self.region.deregister())?;
        if side.case.test == Test::Atomic {
            let mut word = [0; 8];
            buffer.read(0, &mut word)?;
            let (sum, expected) = (u64::from_ne_bytes(word), self.operations);
            ensure!(sum == expected, "wrong data: {expected} additions of one made {sum}");
        } else if !is_get(side) {
            let mut used = slots(side, side.role.other()).take(tally.longest_round as usize);
            used.try_for_each(|slot| side.data.check(&*buffer, slot, 0))?;
        }
        Ok(())
    }
}

fn time<B, R>(
    side: &Side,
    (window, iterations, clock): (&mut Window<B, R>, u64, &mut Clock),
    mut post: impl FnMut(B, usize) -> R,
    finish: impl Fn(R) -> Result<B>,
) -> Result<()> {
    side.wait()?;
    clock.start();
    window.run(
        iterations,
        |buffer, index| Ok(post(buffer, index)),
        |request| finish(request).inspect(|_| clock.lap()),
    )?;
    clock.stop();
    Ok(())
}

/// The client's half of puts or gets.
pub struct Access<P: Payload> {
    window: Window<P, Request<P>>,
    key: RemoteKey,
    parts: Vec<At>,
}

impl<P: Payload> Access<P> {
    pub fn new(side: &Side) -> Result<Self> {
        let part = |slot: Slot| match side.case.pieces {
            1 => Ok(slot.base.into()),
            _ => side.data.layout(side.role.other(), slot.base).map(|layout| At::from(&layout)),
        };
        let parts = slots(side, side.role.other()).map(part).collect::<Result<_>>()?;
        Ok(Self { window: Window::new(side.buffers(side.case.window())?), key: hear_key(side)?, parts })
    }
}

impl<P: Payload> Exercise for Access<P> {
    fn run(&mut self, side: &Side, iterations: u64, clock: &mut Clock) -> Result<()> {
        let (Self { window, key, parts }, peer) = (self, &side.peer);
        let (round, finish) = ((window, iterations, clock), wait::<P, P>);
        if is_get(side) {
            time(side, round, |buffer, index| peer.get(buffer, key, parts[index].clone()), finish)
        } else {
            time(side, round, |buffer, index| peer.put(buffer, key, parts[index].clone()), finish)
        }
    }

    fn load(&mut self, side: &Side) -> Result<()> {
        if is_get(side) { side.clear(&mut self.window.idle) } else { side.fill(&mut self.window.idle) }
    }

    fn check(mut self: Box<Self>, side: &Side, tally: Tally) -> Result<()> {
        if is_get(side) { side.check(&mut self.window.idle, tally.longest_round, 0) } else { Ok(()) }
    }
}

/// The client's half of atomics. All of them add one to the region's first word.
pub struct Adder {
    window: Window<(), Request<(), u64>>,
    key: RemoteKey,
}

impl Adder {
    pub fn new(side: &Side) -> Result<Self> {
        Ok(Self { window: Window::new(vec![(); side.case.window()]), key: hear_key(side)? })
    }
}

impl Exercise for Adder {
    fn run(&mut self, side: &Side, iterations: u64, clock: &mut Clock) -> Result<()> {
        let post = |(), _| side.peer.atomic(&self.key, 0, Atomic::Add(1u64));
        time(side, (&mut self.window, iterations, clock), post, |request| wait(request).map(drop))
    }

    fn load(&mut self, _: &Side) -> Result<()> {
        Ok(())
    }

    fn check(self: Box<Self>, _: &Side, _: Tally) -> Result<()> {
        Ok(())
    }
}
