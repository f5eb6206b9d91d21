//! What has moved over a connection.

use crate::topology::Protocol;

macro_rules! counters {
    ($($(#[$doc:meta])* $name:ident,)*) => {
        /// What has moved between an endpoint and its peer. Only completed transfers count, whichever side began them.
        #[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
        #[non_exhaustive]
        pub struct Counters {
            $($(#[$doc])* pub $name: u64,)*
        }

        impl Counters {
            pub(crate) fn plus(self, other: &Self) -> Self {
                Self { $($name: self.$name + other.$name,)* }
            }
        }
    };
}

counters! {
    /// Messages, stream writes and puts to the peer, and its gets.
    sent,
    /// Their bytes.
    bytes_sent,
    /// Messages, stream writes and puts from the peer, and gets from it. The owner of a region does not see the puts
    /// and gets that map it.
    received,
    /// Their bytes.
    bytes_received,
    /// Bytes, both ways, that travelled with their announcement.
    eager_bytes,
    /// Bytes, both ways, that were copied once, from buffer to buffer.
    zero_copy_bytes,
    /// Bytes, both ways, that passed through a buffer on a GPU.
    bounced_bytes,
    /// Bytes, both ways, that passed through host memory.
    staged_bytes,
    /// Atomics on the peer's regions.
    atomics,
    /// Requests that failed or were cancelled.
    failures,
    /// Allocations of the peer that were mapped here. It stops rising once a program reuses its buffers.
    mappings_opened,
    /// Mappings, of any peer, that were closed to make room for those. See `GPULANE_IMPORT_CACHE`.
    mappings_evicted,
}

impl Counters {
    #[inline]
    pub(crate) fn count_sent(&mut self, len: usize, protocol: Protocol) {
        self.sent += 1;
        self.bytes_sent += len as u64;
        self.count(len, protocol);
    }

    /// `whole` is false for all but the last part of a stream write.
    #[inline]
    pub(crate) fn count_received(&mut self, len: usize, protocol: Protocol, whole: bool) {
        self.received += u64::from(whole);
        self.bytes_received += len as u64;
        self.count(len, protocol);
    }

    #[inline]
    fn count(&mut self, len: usize, protocol: Protocol) {
        *match protocol {
            Protocol::Eager => &mut self.eager_bytes,
            Protocol::ZeroCopy => &mut self.zero_copy_bytes,
            Protocol::DeviceBounce => &mut self.bounced_bytes,
            Protocol::HostStaging => &mut self.staged_bytes,
        } += len as u64;
    }
}
