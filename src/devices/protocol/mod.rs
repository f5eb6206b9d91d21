//! What a client and a server say to each other.
//!
//! Each message is the payload of an active message, in postcard's encoding, with [`VERSION`] as its header. Enums go
//! by position: add variants at the end. Memory is named by handle and offset, never by address.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::cuda::program::Shape;
use crate::process::unguessable;
use crate::{ActiveMessage, Endpoint, Error, Key, Request, Result};

pub const VERSION: u16 = 2;
/// The longest PTX text, and the longest message, which has room for that and the calls before it.
pub const MAX_PTX: usize = 64 << 20;
const MAX_MESSAGE: usize = MAX_PTX + (16 << 20);

/// Ids of active messages. An answer or a transfer has a serial number as its id.
pub mod id {
    /// To the listener: a [`Hello`](super::Hello). Back from it: an [`Admission`](super::Admission).
    pub const HELLO: u64 = 1;
    /// To a session, once each: "this connection carries calls", and "this one carries data".
    pub const OPEN_CALLS: u64 = 2;
    pub const OPEN_DATA: u64 = 3;
    /// To a session: any number of [`Call`](super::Call)s.
    pub const CALLS: u64 = 4;
    /// Nobody sends it, so waiting for it is waiting for the connection's end.
    pub const NEVER: u64 = 5;
    pub const FIRST_SERIAL: u64 = 256;
}

/// The client's number for a stream, buffer, module, kernel or event.
pub type Handle = u64;
/// The client's number for one of the processes that hold its GPUs.
pub type Peer = u32;
pub const CLIENT: Peer = 0;

/// Asks for a session. All sessions of one client share a key of its choice, so that they can reach each other.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Hello {
    pub nonce: [u8; 32],
    /// The shared key, hidden from whoever lacks the server's.
    pub masked_key: [u8; 32],
}

impl Hello {
    pub fn new(server: &Key, shared: [u8; 32]) -> Result<Self> {
        let nonce = unguessable()?;
        Ok(Self { nonce, masked_key: mask(server, &nonce, shared) })
    }

    pub fn shared_key(&self, server: &Key) -> [u8; 32] {
        mask(server, &self.nonce, self.masked_key)
    }
}

/// Doing it twice undoes it.
fn mask(key: &Key, nonce: &[u8; 32], bytes: [u8; 32]) -> [u8; 32] {
    let pad = key.derive(nonce);
    std::array::from_fn(|index| bytes[index] ^ pad[index])
}

/// A session, or why there is none.
pub type Admission = Result<Welcome, String>;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Welcome {
    /// Of the session's worker.
    pub address: Vec<u8>,
    pub gpus: Vec<GpuFacts>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct GpuFacts {
    pub name: String,
    pub uuid: [u8; 16],
    /// PCI domain, bus and device.
    pub bus_id: (u32, u8, u8),
    pub compute_capability: (u32, u32),
    pub memory: usize,
    pub multiprocessors: u32,
}

/// `len` bytes, from `offset` bytes into a buffer.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Extent {
    pub buffer: Handle,
    pub offset: usize,
    pub len: usize,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Call<'a> {
    /// A position in [`Welcome::gpus`].
    pub gpu: usize,
    #[serde(borrow)]
    pub command: Command<'a>,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum Command<'a> {
    NewStream {
        stream: Handle,
    },
    Allocate {
        buffer: Handle,
        size: usize,
        allocator: Allocator,
    },
    Load {
        module: Handle,
        ptx: &'a str,
    },
    FindKernel {
        kernel: Handle,
        module: Handle,
        name: &'a str,
    },
    Release {
        handle: Handle,
    },
    Set {
        stream: Handle,
        to: Extent,
        value: u8,
    },
    Write {
        stream: Handle,
        to: Extent,
        bytes: &'a [u8],
    },
    Copy {
        stream: Handle,
        from: Extent,
        to: Extent,
    },
    Launch {
        stream: Handle,
        kernel: Handle,
        shape: Shape,
        arguments: SmallVec<[Argument<'a>; 6]>,
    },
    Record {
        stream: Handle,
        event: Handle,
    },
    Wait {
        stream: Handle,
        event: Handle,
    },
    Send(Transfer),
    Receive(Transfer),
    /// The [`Answer`] comes back with the id `serial`.
    Ask {
        serial: u64,
        question: Question<'a>,
    },
}

impl Command<'_> {
    /// The stream that it gives work to.
    pub fn stream(&self) -> Option<Handle> {
        match *self {
            Self::Set { stream, .. }
            | Self::Write { stream, .. }
            | Self::Copy { stream, .. }
            | Self::Launch { stream, .. }
            | Self::Record { stream, .. }
            | Self::Wait { stream, .. }
            | Self::Send(Transfer { stream, .. })
            | Self::Receive(Transfer { stream, .. }) => Some(stream),
            _ => None,
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Allocator {
    Plain,
    Managed,
    Pool { stream: Handle },
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Argument<'a> {
    Value(&'a [u8]),
    Buffer(Extent),
}

/// One side of a transfer: an active message with the id `serial`. A header means "the sender failed", and says why.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Transfer {
    pub stream: Handle,
    pub peer: Peer,
    pub serial: u64,
    /// Without memory, it only orders the receiving stream after the sending one.
    pub memory: Option<Extent>,
    pub purpose: Purpose,
}

/// The call that a transfer is part of. The numbers are virtual devices.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Purpose {
    Upload,
    Download,
    Copy { from: usize, to: usize },
    Wait { on: usize },
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum Question<'a> {
    /// Waits for a stream, or for all streams of the GPU.
    Drain {
        stream: Option<Handle>,
    },
    /// Waits for one or two events.
    Reach {
        event: Handle,
        since: Option<Handle>,
    },
    Usage,
    /// Connects to a worker, for the transfers with `peer`.
    Link {
        peer: Peer,
        address: &'a [u8],
    },
    /// Estimates a copy to a GPU of the worker at `address`.
    Estimate {
        address: &'a [u8],
        uuid: [u8; 16],
    },
}

pub type Answer = Result<Reply, Fault>;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum Reply {
    Done,
    Milliseconds(f32),
    Usage { free_memory: usize, server_bytes: u64 },
    Estimate { gbps: f64, range_gbps: [f64; 2], latency_ns: u32, overhead_ns: u32 },
}

/// A call that failed.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Fault {
    pub call: String,
    pub cause: String,
    pub code: Option<u32>,
}

impl Fault {
    pub fn new(call: impl Into<String>, error: &Error) -> Self {
        let code = if let Error::Cuda(error) = error { error.code() } else { None };
        Self { call: call.into(), cause: error.to_string(), code }
    }
}

pub fn append(bytes: &mut Vec<u8>, message: &impl Serialize) {
    postcard::to_io(message, bytes).expect("a vector takes any message");
}

pub fn encode(message: &impl Serialize) -> Vec<u8> {
    let mut bytes = Vec::new();
    append(&mut bytes, message);
    bytes
}

/// Takes one message from the front of `bytes`.
pub fn take<'a, T: Deserialize<'a>>(bytes: &mut &'a [u8]) -> Result<T> {
    let malformed = |_| Error::Malformed { what: "device message", reason: "it cannot be decoded" };
    let (message, rest) = postcard::take_from_bytes(bytes).map_err(malformed)?;
    *bytes = rest;
    Ok(message)
}

pub fn send(to: &Endpoint, id: u64, bytes: Vec<u8>) -> Request<Vec<u8>> {
    to.send_am(id, &VERSION.to_le_bytes(), bytes)
}

pub fn payload(message: ActiveMessage) -> Result<Vec<u8>> {
    let theirs = message.header().first_chunk().map_or(0, |&version| u16::from_le_bytes(version));
    if theirs != VERSION {
        return Err(Error::Version { what: "the peer's device protocol", ours: VERSION, theirs });
    }
    let len = message.payload_len();
    Error::check_limit("bytes in a device message", len, MAX_MESSAGE)?;
    Ok(message.receive(vec![0; len]).wait()?.0)
}

pub fn read<T: DeserializeOwned>(message: ActiveMessage) -> Result<T> {
    take(&mut &payload(message)?[..])
}

#[cfg(test)]
mod tests;
