//! The side that does as it is told.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use gpulane::Endpoint;
use serde::{Deserialize, Serialize};

use crate::case::Case;
use crate::clock::Clock;
use crate::collective::measure_between;
use crate::exercise::{self, Tally};
use crate::side::{Role, Seat, hear, say};

/// Of the talk between the sides.
pub(crate) const VERSION: u32 = 1;
/// The tag of the message by which the server finds a case's connection.
pub(crate) const HELLO: u64 = 0;

/// Starts a case, on the control connection. The server answers with an [`Answer`] that holds its address and, if that
/// is no error, with another when the case is over.
#[derive(Serialize, Deserialize)]
pub(crate) struct Plan {
    pub version: u32,
    pub case: Case,
    pub seed: u64,
}

pub(crate) type Answer<T> = Result<T, String>;

/// What the client says on a case's own connection.
#[derive(Serialize, Deserialize)]
pub(crate) enum Order {
    Run(u64),
    Load,
    Check(Tally),
}

/// Serves the client at the other end until it leaves. A case that fails is the client's to report.
pub fn serve(control: &Endpoint) -> Result<()> {
    while let Some(plan) = hear::<Option<Plan>>(control)? {
        let result = follow(control, &plan);
        say(control, &result.map_err(|error| format!("{error:#}")))?;
    }
    Ok(())
}

fn follow(control: &Endpoint, Plan { version, case, seed }: &Plan) -> Result<()> {
    ensure!(
        *version == VERSION,
        "it speaks version {VERSION} of gpulane perf, and the client version {version}"
    );
    let seat = Seat::take(case, Role::Server)?;
    let mut hello = seat.worker.recv(HELLO, ());
    // An address can outgrow a header.
    let address = seat.worker.address()?.to_bytes();
    say(control, &Answer::Ok(address.len()))?;
    control.write(address).wait()?;
    while !hello.test_for(Duration::from_millis(100)) {
        control.status()?;
        // The client could not connect.
        if control.probe(HELLO).is_some() {
            return Ok(control.recv(HELLO, ()).wait().map(drop)?);
        }
    }
    let peer = seat.worker.reply_to(&hello.wait()?.1).context("cannot answer the client")?;
    let side = seat.join(peer, case, *seed)?;
    if case.test.is_collective() {
        return measure_between(&side, hear(&side.peer)?).map(drop);
    }
    let mut exercise = exercise::prepare(&side)?;
    loop {
        match hear(&side.peer)? {
            Order::Run(iterations) => exercise.run(&side, iterations, &mut Clock::total_only())?,
            Order::Load => exercise.load(&side)?,
            Order::Check(tally) => return exercise.check(&side, tally),
        }
    }
}
