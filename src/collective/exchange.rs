//! The small values that ranks tell each other while they form a team.

use std::time::Instant;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::transport::for_teams::VERSION;
use crate::{ActiveMessage, Endpoint, Error, Result};

/// Gives every rank's bytes, in the order of the ranks, to each rank that gives it its own.
pub type AllGather<'a> = &'a mut dyn FnMut(&[u8]) -> Result<Vec<Vec<u8>>>;

/// A rank of the first release takes it for a success whose text it cannot read, and blames the versions.
const PREAMBLE: [u8; 3] = [0, VERSION as u8, (VERSION >> 8) as u8];

pub fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_extend(value, PREAMBLE.to_vec()).unwrap_or_default()
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    let value = bytes.strip_prefix(&PREAMBLE).and_then(|rest| postcard::from_bytes(rest).ok());
    value.ok_or_else(|| {
        Error::invalid("the ranks run different versions of gpulane, or their all-gather changes the bytes")
    })
}

/// Every rank's value, or the first rank's failure. A rank that has failed takes part, so that no other waits for it.
pub fn gather<T: Serialize + DeserializeOwned>(all_gather: AllGather, own: Result<T>) -> Result<Vec<T>> {
    let all = all_gather(&encode(&own.as_ref().map_err(Error::to_string)));
    own?;
    let unpack = |(rank, bytes): (usize, &Vec<u8>)| {
        let failed = |cause| Error::Unreachable {
            peer: format!("rank {rank}"),
            reason: format!("it could not start: {cause}"),
        };
        decode::<Result<T, String>>(bytes)?.map_err(failed)
    };
    all?.iter().enumerate().map(unpack).collect()
}

/// Sends a value in the headers of active messages, which need no receive to be posted. An empty one ends it.
pub fn send(to: &Endpoint, id: u64, value: &impl Serialize) {
    // A failure is that of the connection, which the next receive or flush reports.
    encode(value)
        .chunks(ActiveMessage::MAX_HEADER)
        .chain([&[][..]])
        .for_each(|chunk| drop(to.send_am(id, chunk, ())));
}

pub fn receive<T: DeserializeOwned>(from: &Endpoint, id: u64, deadline: Instant) -> Result<T> {
    /// Far more than the addresses of any job.
    const LONGEST: usize = 256 << 20;
    let mut bytes = Vec::new();
    loop {
        match from.recv_am(id).wait_deadline(deadline)?.header() {
            [] => return decode(&bytes),
            chunk => bytes.extend(chunk),
        }
        Error::check_limit("bytes from another rank", bytes.len(), LONGEST)?;
    }
}
