//! The frames that two workers exchange: a kind byte, a packed little-endian head, and for some a payload.
//!
//! `op` names a request of the side that sends data or asks for something, and `reader` one of the side that receives.
//! `export` and `offset` name mapped memory, and export 0 is none. With the highest, `offset` is an address in the process
//! of the frame's sender. `device` is the frame's sender's sys_device.
//!
//! In UCX's terms, `Offer` is a rendezvous request to send (RTS), `Fetch` ready to receive (RTR), `Finish` the
//! acknowledgement to the sender (ATS), and `Pushed` that of a put (ATP). docs/architecture.md draws their sequences.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::Violation;
use crate::topology::{PeerSysDevice, Protocol};
use crate::{Error, Refusal};

#[cfg(target_endian = "big")]
compile_error!("gpulane's frames are little-endian");

/// The longest header of an active message, or notification of a put.
pub(crate) const MAX_HEADER: usize = 4 << 10;
/// The most data in one frame.
pub(crate) const MAX_DATA: usize = 16 << 10;
pub(crate) const MAX_FRAME: usize = 64 + MAX_HEADER + MAX_DATA;

/// Marks the tags on the plan channel that wait for a plan to be built. Others are dropped unless their port is open.
pub(crate) const PLAN_OFFER: u64 = 1 << 63;

/// The `device` of host memory.
pub(crate) const HOST: u16 = u16::MAX;

pub(crate) fn peer_device(device: u16) -> Option<PeerSysDevice> {
    (device != HOST).then(|| PeerSysDevice::from_index(device.into()))
}

/// Bits of `flags`.
pub(crate) mod flag {
    /// The data is not ready until a `Ready` follows.
    pub const LATE: u8 = 1;
    /// The `Pieces` before this frame lay out the bytes in the exported buffer.
    pub const SCATTERED: u8 = 2;
    /// The data follows the head.
    pub const INLINE: u8 = 4;
    /// The `Pieces` before this frame lay out the bytes in one region or several.
    pub const REGIONS: u8 = 8;
    /// The sender does the copies on a GPU that both use.
    pub const LEADS: u8 = 16;
    /// It is `LATE` for more than the work on the sender's stream.
    pub const FOLLOWS: u8 = 32;
    /// It takes no credit, and is the earliest send that fits the `Want` whose mask is in `at`.
    pub const WANTED: u8 = 64;
    /// The buffer is several regions, and so is not exported.
    pub const PARTS: u8 = 128;
}

/// An enum that is one byte on the wire. Its order is part of the protocol.
macro_rules! codes {
    ($(#[$doc:meta])* $name:ident { $($(#[$each:meta])* $variant:ident),* $(,)? }) => {
        $(#[$doc])*
        #[derive(Debug, Clone, Copy, PartialEq, Eq)]
        pub(crate) enum $name { $($(#[$each])* $variant),* }

        impl $name {
            #[inline]
            pub fn decode(code: u8) -> Result<Self, Violation> {
                [$(Self::$variant),*].get(usize::from(code)).copied().ok_or(concat!("an unknown ", stringify!($name)))
            }
        }
    };
}
pub(super) use codes;

codes! {
    /// What a message is for, hence what its tag means.
    Channel {
        Tag,
        /// The tag is the active message's id.
        Active,
        /// The tag is 0. Any other marks the place of a write that failed before it was sent.
        Stream,
        /// The tag is a region.
        Put,
        /// The tag is the `op` of a `Get`.
        Reply,
        /// Between the two ends of a plan's message. The tag is a port, unless it has [`PLAN_OFFER`] set.
        Plan,
    }
}

codes! {
    /// How a `Fetch` wants the data.
    Mode {
        Push,
        Bounce,
        /// Bounce buffers on a GPU that both processes use.
        SharedBounce,
        Stage,
    }
}

codes! {
    /// Which layout a `Pieces` frame is part of.
    PiecesOf { Buffer, Regions }
}

codes! {
    /// What a `Revoke` takes back.
    Revoked {
        /// A send buffer, by its `op`.
        Offer,
        /// A receive buffer, by the `op` that was asked to push into it.
        Sink,
        Region,
    }
}

codes! {
    /// What has become of a side's endpoint.
    #[derive(Default)]
    Leave {
        #[default]
        Staying,
        /// Its user has called `close`.
        Closed,
        /// For a while now, only that close or dropped sends have kept its connection open.
        Abandoned,
    }
}

codes! {
    /// How a connection ends.
    Farewell {
        Aborted,
        /// Nothing more comes from the sender's endpoint, on this connection or on the paired one.
        Done,
        /// The same, and it had never been used.
        Unused,
        /// Reply endpoints may go on using the paired one.
        Apart,
    }
}

codes! {
    /// How a request ended at the other side. The first four are successes.
    Status { Eager, ZeroCopy, Bounced, Staged, Aborted, Declined, Strict, OutOfBounds, NoRight, UnknownKey, Misaligned, Closed, Mixed }
}

impl Status {
    pub fn of(result: Result<Protocol, &Error>) -> Self {
        match result {
            Ok(Protocol::Eager) => Self::Eager,
            Ok(Protocol::ZeroCopy) => Self::ZeroCopy,
            Ok(Protocol::DeviceBounce) => Self::Bounced,
            Ok(Protocol::HostStaging) => Self::Staged,
            Err(Error::Declined) => Self::Declined,
            Err(Error::Closed) => Self::Closed,
            Err(Error::SlowPath { .. }) => Self::Strict,
            Err(Error::Refused(Refusal::OutOfBounds)) => Self::OutOfBounds,
            Err(Error::Refused(Refusal::NoRight)) => Self::NoRight,
            Err(Error::Refused(Refusal::UnknownKey)) => Self::UnknownKey,
            Err(Error::Refused(Refusal::Misaligned)) => Self::Misaligned,
            Err(Error::Refused(Refusal::Mixed)) => Self::Mixed,
            Err(_) => Self::Aborted,
        }
    }

    #[inline]
    pub fn result(self) -> Result<Protocol, Error> {
        match self {
            Self::Eager => Ok(Protocol::Eager),
            Self::ZeroCopy => Ok(Protocol::ZeroCopy),
            Self::Bounced => Ok(Protocol::DeviceBounce),
            Self::Staged => Ok(Protocol::HostStaging),
            Self::Aborted => Err(Error::Aborted),
            Self::Declined => Err(Error::Declined),
            Self::Closed => Err(Error::Closed),
            Self::Strict => {
                Err(Error::SlowPath { reason: "the peer is strict; its own request says why".into() })
            }
            Self::OutOfBounds => Err(Error::Refused(Refusal::OutOfBounds)),
            Self::NoRight => Err(Error::Refused(Refusal::NoRight)),
            Self::UnknownKey => Err(Error::Refused(Refusal::UnknownKey)),
            Self::Misaligned => Err(Error::Refused(Refusal::Misaligned)),
            Self::Mixed => Err(Error::Refused(Refusal::Mixed)),
        }
    }
}

/// A head with its kind byte.
#[repr(C, packed)]
#[derive(IntoBytes, Immutable)]
pub(crate) struct Wire<H>(u8, H);

pub(crate) trait Head: FromBytes + IntoBytes + Immutable + KnownLayout + Sized {
    const KIND: u8;

    /// The head and the payload, if the frame is one of these.
    #[inline(always)]
    fn of(frame: &[u8]) -> Option<(&Self, &[u8])> {
        Self::ref_from_prefix(frame.strip_prefix(&[Self::KIND])?).ok()
    }

    #[inline]
    fn wire(self) -> Wire<Self> {
        Wire(Self::KIND, self)
    }
}

macro_rules! frames {
    ($($(#[$doc:meta])* $kind:literal $name:ident { $($field:ident: $type:ty),* })*) => {
        $(
            $(#[$doc])*
            #[repr(C, packed)]
            #[derive(Debug, Clone, Copy, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
            pub(crate) struct $name { $(pub $field: $type),* }

            impl Head for $name {
                const KIND: u8 = $kind;
            }
        )*

        #[derive(Debug)]
        pub(crate) enum Frame<'a> { $($name(&'a $name)),* }

        impl<'a> Frame<'a> {
            /// The head, and the payload.
            #[inline(always)]
            pub fn decode(bytes: &'a [u8]) -> Result<(Self, &'a [u8]), Violation> {
                let (kind, rest) = bytes.split_first().ok_or("an empty frame")?;
                match kind {
                    $($kind => $name::ref_from_prefix(rest).map(|(head, rest)| (Self::$name(head), rest)).ok(),)*
                    _ => return Err("an unknown kind of frame"),
                }
                .ok_or("a frame that is cut short")
            }
        }

        /// Each frame's kind and fields, as the golden test records them.
        #[cfg(test)]
        const SCHEMA: &str = concat!($($kind, " ", stringify!($name), $(" ", stringify!($field), ":", stringify!($type),)* "\n"),*);
    };
}

frames! {
    /// A whole message: `header` bytes of header, then the data.
    1 Eager { channel: u8, header: u16, tag: u64 }
    /// Request to send: announces a message, and where it can be mapped. `at` is a put's offset in its region.
    2 Offer { channel: u8, flags: u8, header: u16, device: u16, tag: u64, len: u64, op: u64, export: u64, offset: u64, at: u64 }
    /// The buffer of a `LATE` offer may now be read.
    3 Ready { op: u64 }
    /// Ready to receive: asks the sender to move `len` bytes of an offer, starting at `from`. For `Stage`, `offset` is the
    /// `at` of the first.
    4 Fetch { mode: u8, flags: u8, why: u8, device: u16, op: u64, reader: u64, from: u64, len: u64, export: u64, offset: u64 }
    /// What was fetched is in the receive buffer.
    5 Pushed { reader: u64 }
    /// Part of what was fetched waits in a staging buffer.
    6 Chunk { why: u8, device: u16, len: u32, reader: u64, chunk: u64, at: u64, export: u64, offset: u64 }
    /// Part of what was fetched follows.
    7 Data { why: u8, reader: u64, at: u64 }
    /// Frees a staging buffer. With a reason, it could not be read and must be sent another way.
    8 ChunkDone { why: u8, chunk: u64 }
    /// Acknowledges an offer or a request. `value` is the bytes that were taken, or an atomic's result. In a
    /// refusal it counts from 1 to the region that refused, or is 0.
    9 Finish { status: u8, op: u64, value: u64 }
    /// Names the buffer for which the sender has incremented its revocation epoch.
    10 Revoke { what: u8, id: u64 }
    /// The next bytes of a layout follow.
    11 Pieces { of: u8 }
    /// Asks a region's owner for its bytes, which come as a message on the `Reply` channel.
    12 Get { flags: u8, op: u64, region: u64, at: u64, len: u64 }
    13 Atomic { operation: u8, bytes: u8, op: u64, region: u64, at: u64, value: u64, compare: u64 }
    /// Asks where a region can be mapped.
    14 Attach { region: u64 }
    /// The answer. Export 0 means that the owner has to serve each access.
    15 Attached { rights: u8, device: u16, region: u64, len: u64, export: u64, offset: u64 }
    /// Describes an allocation. The driver's handle follows, and its descriptors went ahead on the socket.
    16 Export { method: u8, descriptors: u8, id: u64, size: u64, pool: u64 }
    /// Where the scratch memory of a GPU is, for the check that peer copies arrive. For the host it is the marker of
    /// cross-memory attach.
    17 Probe { device: u16, export: u64, offset: u64 }
    /// Asks the peer to unmap an allocation.
    18 Release { export: u64 }
    /// The sender no longer has it mapped.
    19 Released { export: u64 }
    /// Credit for messages.
    20 Credit { bytes: u32 }
    /// Asks for a `Finish` once every earlier frame is handled.
    21 Flush { op: u64 }
    /// The last frame of a connection.
    22 Close { farewell: u8 }
    /// Part of what was fetched waits in the link, which moves it straight to where the receiver says.
    23 Bulk { why: u8, len: u32, reader: u64, at: u64 }
    /// Says what has become of the sender's endpoint, so that the peer's sends do not wait for it in vain.
    24 Leaving { leave: u8 }
    /// A receive that waits while the sender has no credit. It holds until the next `Credit`.
    25 Want { channel: u8, tag: u64, mask: u64 }
    /// Whether the last `WANTED` offer found its receive. If not, it counts as never sent.
    26 Verdict { taken: u8 }
    /// Credit for puts, gets and atomics.
    27 AccessCredit { bytes: u32 }
    /// Asks the owner to keep a region that is mapped, even past its revocation.
    28 Pin { pin: u64, region: u64 }
    /// The answer.
    29 Pinned { granted: u8, pin: u64 }
    /// The sender's kernels can no longer touch that region.
    30 Unpin { pin: u64 }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_frames_of_version_2_are_unchanged() {
        assert_eq!(SCHEMA, include_str!("frames-v2.txt"));
        let finish = Finish { status: Status::Misaligned as u8, op: 0x0102, value: 3 };
        assert_eq!(finish.wire().as_bytes(), [9, 10, 2, 1, 0, 0, 0, 0, 0, 0, 3, 0, 0, 0, 0, 0, 0, 0]);
        assert_eq!((Channel::Reply as u8, Mode::Stage as u8, Revoked::Region as u8), (4, 3, 2));
    }

    #[test]
    fn cut_and_unknown_frames_are_refused() {
        let offer = Offer::default().wire();
        let bytes = offer.as_bytes();
        assert!(matches!(Frame::decode(bytes), Ok((Frame::Offer(_), []))));
        assert!((0..bytes.len()).all(|len| Frame::decode(&bytes[..len]).is_err()));
        assert!(Frame::decode(&[200; 64]).is_err());
    }
}
