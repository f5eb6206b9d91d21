//! How the survivors of a team agree on who they are, while more of them may die.
//!
//! The lowest living rank *coordinates*: it sends a roster to the others in ascending order, and then a commit in descending
//! order. If it dies the next rank takes over, with the roster if it has one. So once any rank has a commit, all have that
//! roster. And a rank that has one, and has gone on, is never waited for by a higher one.
//!
//! A rank that is too late counts as dead. It is told so, as it would otherwise take all the others for dead when it came.

use super::exchange::{receive, send};
use super::links::{Links, id, overlay};
use crate::transport::for_teams::deadline_after;
use crate::{Endpoint, Error, Result};

/// Ranks of the old team, each with the address of its new worker.
type Roster = Vec<(usize, Vec<u8>)>;

pub fn left_out() -> Error {
    Error::invalid("the other ranks have gone on without this one, which came too late")
}

fn tell_left_out(endpoint: &Endpoint) {
    drop(endpoint.send_am(id::LEFT_OUT, &[], ()));
}

pub fn agree(links: &Links, address: Vec<u8>) -> Result<Roster> {
    let roster = elect(links, address)?;
    let absent = overlay(links.rank, links.size())
        .flatten()
        .filter(|&rank| roster.iter().all(|&(member, _)| member != rank));
    absent.filter_map(|rank| links.connected(rank).ok()).for_each(tell_left_out);
    Ok(roster)
}

fn elect(links: &Links, address: Vec<u8>) -> Result<Roster> {
    let check = || if links.peers.worker.recv_am(id::LEFT_OUT).test() { Err(left_out()) } else { Ok(()) };
    check()?;
    let (timeout, mut adopted) = (links.peers.worker.context().config().team_timeout, None::<Roster>);
    for coordinator in (0..links.rank).filter_map(|rank| links.connect(rank).ok()) {
        // It waits as long for the ranks that do not come.
        let deadline = deadline_after(2 * timeout);
        send(coordinator, id::JOIN, &address);
        let committed = receive(coordinator, id::ROSTER, deadline).and_then(|roster: Roster| {
            adopted = Some(roster.clone());
            receive::<()>(coordinator, id::COMMIT, deadline).map(|()| roster)
        });
        match committed {
            Ok(roster) => return Ok(roster),
            Err(Error::Timeout) => tell_left_out(coordinator),
            Err(_) => {}
        }
    }
    let higher = Vec::from_iter(
        (links.rank + 1..links.size()).filter_map(|rank| Some((rank, links.connect(rank).ok()?))),
    );
    let roster = adopted.unwrap_or_else(|| {
        let deadline = deadline_after(timeout);
        let joined =
            higher.iter().filter_map(|&(rank, from)| Some((rank, receive(from, id::JOIN, deadline).ok()?)));
        [(links.rank, address)].into_iter().chain(joined).collect()
    });
    check()?;
    let deadline = deadline_after(timeout);
    let deliver = |rank: usize, to: &Endpoint| {
        // A rank that was left out only learns that, if it ever looks.
        if roster.iter().any(|&(member, _)| member == rank) {
            to.flush().test_for(deadline.saturating_duration_since(std::time::Instant::now()));
        }
    };
    for &(rank, to) in &higher {
        send(to, id::ROSTER, &roster);
        deliver(rank, to);
    }
    for &(rank, to) in higher.iter().rev() {
        send(to, id::COMMIT, &());
        deliver(rank, to);
    }
    Ok(roster)
}
