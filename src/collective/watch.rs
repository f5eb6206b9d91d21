//! Hearing that a team can go no further, and passing that on.
//!
//! A rank that fails or leaves, or loses a neighbour in the overlay, floods a notice. That names the first call that cannot
//! end, so that a slow rank still ends the ones before it.

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::links::{Links, blame, id, overlay};
use crate::{ActiveMessage, Error, Request};

/// Long enough for a notice to cross one host's ranks, and short enough to report a death within 100 ms.
pub const GRACE: Duration = Duration::from_millis(30);

#[derive(Serialize, Deserialize)]
enum Cause {
    Lost(usize, String),
    Failed(usize, String),
    Mismatch([usize; 2], [String; 2]),
    Timeout,
}

impl Cause {
    fn of(error: &Error, own_rank: usize) -> Self {
        // It must fit in a message's header.
        let short = |text: &str| text.chars().take(ActiveMessage::MAX_HEADER / 10).collect();
        match error {
            Error::RankLost { rank, reason } => Self::Lost(*rank, short(reason)),
            Error::RankFailed { rank, reason } => Self::Failed(*rank, short(reason)),
            Error::Mismatch { ranks, calls } => {
                Self::Mismatch(*ranks, calls.each_ref().map(|call| short(call)))
            }
            Error::Timeout => Self::Timeout,
            other => Self::Failed(own_rank, short(&other.to_string())),
        }
    }

    fn into_error(self) -> Error {
        match self {
            Self::Lost(rank, reason) => Error::RankLost { rank, reason },
            Self::Failed(rank, reason) => Error::RankFailed { rank, reason },
            Self::Mismatch(ranks, calls) => Error::Mismatch { ranks, calls: Box::new(calls) },
            Self::Timeout => Error::Timeout,
        }
    }
}

/// How much of a team's work ends. A lesser one ends more.
#[derive(Clone, Copy, PartialEq, PartialOrd, Serialize, Deserialize)]
struct Reach {
    first_call: u64,
    /// The rank has only left, with all that it had started done. So graphs that are running may yet succeed.
    is_farewell: bool,
}

struct Doom {
    reach: Reach,
    cause: Error,
    since: Instant,
}

pub struct Watch {
    /// The neighbours in the overlay that have not left.
    listening: Vec<(usize, Request<(), ActiveMessage>)>,
    doom: Option<Doom>,
}

impl Watch {
    /// Connects the overlay. If it cannot, the team has failed.
    pub fn new(links: &Links) -> Self {
        let (mut watch, mut failure) = (Self { listening: Vec::new(), doom: None }, None);
        for rank in overlay(links.rank, links.size()).flatten() {
            match links.connect(rank) {
                Ok(_) if watch.listening.iter().any(|(known, _)| *known == rank) => {}
                Ok(endpoint) => watch.listening.push((rank, endpoint.recv_am(id::NOTICE))),
                Err(error) => failure = failure.or(Some(error)),
            }
        }
        failure.into_iter().for_each(|error| watch.fail(links, 0, error));
        watch
    }

    /// `unfinished` is the number of this rank's first call that has not ended.
    pub fn listen(&mut self, links: &Links, unfinished: u64) {
        let (mut index, mut losses) = (0, Vec::new());
        while let Some((rank, request)) = self.listening.get_mut(index) {
            let Some(result) = request.peek() else {
                index += 1;
                continue;
            };
            let garbled =
                |_| Error::RankFailed { rank: *rank, reason: "it sent a notice that makes no sense".into() };
            let notice = result
                .map_err(blame(*rank))
                .and_then(|message| postcard::from_bytes(message.header()).map_err(garbled));
            let has_left =
                matches!(notice, Ok((Reach { is_farewell: true, .. }, Cause::Lost(who, _))) if who == *rank);
            match links.connected(*rank).ok().filter(|_| notice.is_ok() && !has_left) {
                Some(endpoint) => *request = endpoint.recv_am(id::NOTICE),
                None => drop(self.listening.remove(index)),
            }
            match notice {
                Ok((reach, cause)) => self.learn(links, reach, cause.into_error()),
                Err(error) => losses.push(error),
            }
        }
        // A rank may have exited because of what another's notice tells.
        losses.into_iter().for_each(|error| self.fail(links, unfinished, error));
    }

    fn tell(&self, links: &Links, reach: Reach, cause: &Error) {
        let notice = postcard::to_stdvec(&(reach, Cause::of(cause, links.rank))).unwrap_or_default();
        let neighbours = self.listening.iter().filter_map(|(rank, _)| links.connected(*rank).ok());
        neighbours.for_each(|endpoint| drop(endpoint.send_am(id::NOTICE, &notice, ())));
    }

    fn learn(&mut self, links: &Links, reach: Reach, cause: Error) {
        if self.doom.as_ref().is_none_or(|doom| reach < doom.reach) {
            let first = self.doom.take().filter(|doom| !doom.reach.is_farewell);
            let (cause, since) = first.map_or((cause, Instant::now()), |doom| (doom.cause, doom.since));
            self.tell(links, reach, &cause);
            self.doom = Some(Doom { reach, cause, since });
        }
    }

    /// Ends the calls from `first_call` on, and all graphs, at every rank.
    pub fn fail(&mut self, links: &Links, first_call: u64, cause: Error) {
        self.learn(links, Reach { first_call, is_farewell: false }, cause);
    }

    /// This rank makes no call from `first_call` on.
    pub fn say_farewell(&self, links: &Links, first_call: u64) {
        self.tell(links, Reach { first_call, is_farewell: true }, &blame(links.rank)(Error::Closed));
    }

    /// Why a call with this number cannot start, if it cannot.
    pub fn cause_to_refuse(&self, number: u64) -> Option<Error> {
        self.doom.as_ref().filter(|doom| number >= doom.reach.first_call).map(|doom| doom.cause.clone())
    }

    /// Why a call that is under way must stop, or a graph's launch if there is no `number`. A rank that exits with no
    /// farewell may have done its part, so that leaves some time.
    pub fn cause_to_stop(&self, number: Option<u64>, now: Instant) -> Option<Error> {
        let Doom { reach, cause, since } = self.doom.as_ref()?;
        let applies = number.map_or(!reach.is_farewell, |number| number >= reach.first_call);
        (applies && (reach.is_farewell || now >= *since + GRACE)).then(|| cause.clone())
    }

    /// Fails the team for an error of this rank's, and gives the cause to report.
    ///
    /// A rank that seems to be at fault may have given up because of another. So that error is first held back for a while,
    /// with `None`, in case a notice names the real cause.
    pub fn explain(
        &mut self,
        links: &Links,
        (error, since): &(Error, Instant),
        unfinished: u64,
        now: Instant,
    ) -> Option<Error> {
        let mut cause = error.clone();
        if matches!(error, Error::RankLost { .. } | Error::RankFailed { .. }) {
            self.listen(links, unfinished);
            match self
                .doom
                .as_ref()
                .filter(|doom| !doom.reach.is_farewell || unfinished >= doom.reach.first_call)
            {
                Some(doom) => cause = doom.cause.clone(),
                None if now < *since + GRACE => return None,
                None => {}
            }
        }
        self.fail(links, unfinished, cause);
        self.doom.as_ref().map(|doom| doom.cause.clone())
    }
}

#[test]
fn the_notice_of_version_2_is_unchanged() {
    let notice = (Reach { first_call: 300, is_farewell: true }, Cause::Failed(7, "x".into()));
    assert_eq!(postcard::to_stdvec(&notice).unwrap(), [0xac, 2, 1, 1, 7, 1, b'x']);
}
