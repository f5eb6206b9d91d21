//! The side that leads and keeps the time.

use std::time::Duration;

use anyhow::{Error, Result, anyhow, bail};
use gpulane::{Address, Endpoint};

use crate::case::Case;
use crate::clock::Clock;
use crate::collective::measure_between;
use crate::exercise::{self, Exercise, Tally};
use crate::measure::{Effort, Measurement};
use crate::peer::Helper;
use crate::server::{Answer, HELLO, Order, Plan, VERSION};
use crate::side::{Role, Seat, Side, hear, say};

/// Runs cases, one at a time, with a peer that [`serve`](crate::serve)s.
pub struct Client {
    control: Endpoint,
    /// Dropped after the goodbye.
    helper: Option<Helper>,
}

impl Client {
    pub(crate) fn new(control: Endpoint, helper: Option<Helper>) -> Self {
        Self { control, helper }
    }

    /// The id of the peer's process, if this client started one.
    pub fn child_id(&self) -> Option<u32> {
        if let Some(Helper::Process(child)) = &self.helper { Some(child.id()) } else { None }
    }

    /// Sets both sides up for `case`.
    pub fn start(&mut self, case: &Case) -> Result<Session<'_>> {
        let (control, side) = (&self.control, self.join(case)?);
        let prepared = exercise::prepare(&side).map(|exercise| (exercise, side));
        let running = Some(prepared.map_err(|error| blame(control, error))?);
        Ok(Session { control, running, tally: Tally::default() })
    }

    /// Measures a collective in a team of the two sides.
    pub(crate) fn measure_as_team(&mut self, case: &Case, effort: Effort) -> Result<Measurement> {
        let side = self.join(case)?;
        match say(&side.peer, &effort).and_then(|()| measure_between(&side, effort)) {
            Ok(measurement) => answer::<()>(&self.control).map(|()| measurement),
            Err(error) => {
                drop(side);
                Err(blame(&self.control, error))
            }
        }
    }

    /// Tells the server of `case`, and connects to its worker for that.
    fn join(&self, case: &Case) -> Result<Side> {
        let (control, seat, seed) = (&self.control, Seat::take(case, Role::Client)?, fastrand::u64(..));
        say(control, &Some(Plan { version: VERSION, case: case.clone(), seed }))?;
        let len = answer::<usize>(control)?.min(Address::MAX_BYTES);
        let address = control.read_exact(vec![0u8; len]).wait()?;
        let peer = connect(&seat, &address, case).or_else(|error| {
            control.send(HELLO, ()).wait()?;
            answer::<()>(control).and(Err(error))
        })?;
        seat.join(peer, case, seed).map_err(|error| blame(control, error))
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        if say(&self.control, &None::<Plan>).is_ok() {
            let _ = self.control.close().wait_timeout(Duration::from_secs(1));
        }
    }
}

fn connect(seat: &Seat, address: &[u8], case: &Case) -> Result<Endpoint> {
    let peer = seat.worker.connect(&Address::from_bytes(address)?)?;
    let (path, lane) = (peer.path(), peer.path().lane().to_string());
    if let Some(wanted) = case.lane.as_ref().filter(|&wanted| *wanted != lane) {
        let reason = path.reason().unwrap_or_else(|| "GPULANE_LANES overrides --lane".into());
        bail!("the connection uses {lane} instead of {wanted}: {reason}");
    }
    peer.send(HELLO, ()).wait()?;
    // The send ends before a refusal can come back.
    peer.flush().wait()?;
    Ok(peer)
}

fn answer<T: serde::de::DeserializeOwned>(control: &Endpoint) -> Result<T> {
    hear::<Answer<T>>(control)?.map_err(|error| anyhow!("the peer failed: {error}"))
}

/// The cause of a failed case, whose connection has been ended. A side that only saw that end does not know it.
fn blame(control: &Endpoint, ours: Error) -> Error {
    use gpulane::Error::{Aborted, Closed, PeerLost, RankFailed, RankLost};
    let cause =
        ours.downcast_ref().or_else(|| ours.downcast_ref::<gpulane::Failure<()>>().map(|f| f.error()));
    match (
        matches!(cause, Some(Aborted | Closed | PeerLost { .. } | RankFailed { .. } | RankLost { .. })),
        answer::<()>(control),
    ) {
        (true, Err(theirs)) => theirs,
        _ => ours,
    }
}

/// A case that both sides are ready to run. Warm it up, [`load`](Self::load) it, time it, then [`check`](Self::check).
pub struct Session<'a> {
    control: &'a Endpoint,
    /// Unset once the case has ended.
    running: Option<(Box<dyn Exercise>, Side)>,
    tally: Tally,
}

impl Session<'_> {
    fn order(
        &mut self,
        order: Order,
        ours: impl FnOnce(&mut dyn Exercise, &Side) -> Result<()>,
    ) -> Result<()> {
        let (exercise, side) = self.running.as_mut().ok_or_else(ended)?;
        say(&side.peer, &order).and_then(|()| ours(&mut **exercise, side)).map_err(|error| {
            self.running = None;
            blame(self.control, error)
        })
    }

    pub(crate) fn round(&mut self, iterations: u64, clock: &mut Clock) -> Result<()> {
        self.tally.total += iterations;
        self.tally.longest_round = self.tally.longest_round.max(iterations);
        self.order(Order::Run(iterations), |exercise, side| exercise.run(side, iterations, clock))
    }

    /// Times one or more iterations.
    pub fn run(&mut self, iterations: u64) -> Result<Duration> {
        let mut clock = Clock::total_only();
        self.round(iterations.max(1), &mut clock).map(|()| clock.elapsed())
    }

    /// Puts random data in the buffers that are sent, and clears the others.
    pub fn load(&mut self) -> Result<()> {
        self.tally = Tally::default();
        self.order(Order::Load, |exercise, side| exercise.load(side))
    }

    pub(crate) fn peer(&self) -> Result<&Endpoint> {
        Ok(&self.running.as_ref().ok_or_else(ended)?.1.peer)
    }

    /// Fails unless the rounds since the load delivered the right bytes, at both sides.
    pub fn check(mut self) -> Result<()> {
        self.order(Order::Check(self.tally), |_, _| Ok(()))?;
        let (exercise, side) = self.running.take().ok_or_else(ended)?;
        answer::<()>(self.control).and(exercise.check(&side, self.tally))
    }
}

fn ended() -> Error {
    anyhow!("the case has already failed")
}

impl Drop for Session<'_> {
    fn drop(&mut self) {
        if self.running.take().is_some() {
            let _ = answer::<()>(self.control);
        }
    }
}
