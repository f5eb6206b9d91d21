//! A worker's address, and its format.
//!
//! Version 1 is a [`Head`], then an [`Entry`] for each GPU, then sections: a kind byte, a 16-bit length and that many
//! bytes. A reader skips sections that it does not know. All numbers are little-endian.

use std::fmt;
use std::net::{Ipv6Addr, SocketAddr};
use std::sync::Arc;

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::lanes::Lanes;
use super::protocol::WorkerId;
use super::protocol::frame::{HOST, peer_device};
use crate::topology::{GpuUuid, PciBusId, PeerSysDevice};
use crate::{Error, Result};

const MAGIC: [u8; 4] = *b"GPLA";
const FORMAT: u16 = 1;
pub(super) const MAX_TCP_ADDRESSES: usize = 32;

/// Kinds of section.
mod section {
    pub const HOST_ID: u8 = 1;
    pub const HOST_NAME: u8 = 2;
    /// Where peers with the key call for the ucx lane: each an IPv6 or mapped IPv4 address, and a port.
    pub const TCP_ADDRESSES: u8 = 3;
}

#[repr(C, packed)]
#[derive(FromBytes, IntoBytes, Immutable)]
struct Head {
    magic: [u8; 4],
    format: u16,
    len: u32,
    protocol: u16,
    lanes: u8,
    device: u16,
    gpus: u16,
    pid: u32,
    process: u64,
    worker: u64,
}

#[repr(C, packed)]
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
struct Entry {
    sys_device: u16,
    domain: u32,
    bus: u8,
    device: u8,
    function: u8,
    uuid: [u8; 16],
}

/// One of a peer's GPUs, as its address lists it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct PeerGpu {
    pub(super) sys_device: PeerSysDevice,
    pub(super) bus_id: PciBusId,
    pub(super) uuid: GpuUuid,
}

impl PeerGpu {
    /// The peer's own number for it.
    pub fn sys_device(&self) -> PeerSysDevice {
        self.sys_device
    }

    /// Its PCI address on the peer's host.
    pub fn bus_id(&self) -> PciBusId {
        self.bus_id
    }

    /// Its identity.
    pub fn uuid(&self) -> GpuUuid {
        self.uuid
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct Fields {
    pub protocol: u16,
    pub lanes: Lanes,
    pub host: String,
    pub host_name: String,
    /// For messages only. `process` is the identity.
    pub pid: u32,
    pub process: u64,
    pub worker: WorkerId,
    pub device: Option<PeerSysDevice>,
    /// In ascending order of sys_device.
    pub gpus: Vec<PeerGpu>,
    pub tcp_addresses: Vec<SocketAddr>,
}

/// All that a peer needs to connect to a worker: its host, its process, and the GPUs that it sees.
///
/// Send [`to_bytes`](Self::to_bytes) to the peer by any means.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Address(pub(super) Arc<Fields>);

impl Address {
    /// The size of the longest address. One GPU adds 25 bytes.
    pub const MAX_BYTES: usize = 128 << 10;

    /// The address in a form that every later release reads.
    pub fn to_bytes(&self) -> Vec<u8> {
        let fields = &*self.0;
        let tcp_addresses: Vec<u8> = fields.tcp_addresses.iter().flat_map(encode_tcp_address).collect();
        let mut sections = vec![
            (section::HOST_ID, fields.host.as_bytes()),
            (section::HOST_NAME, fields.host_name.as_bytes()),
        ];
        sections.extend((!tcp_addresses.is_empty()).then_some((section::TCP_ADDRESSES, &tcp_addresses[..])));
        let len = size_of::<Head>()
            + fields.gpus.len() * size_of::<Entry>()
            + sections.iter().map(|(_, content)| 3 + content.len()).sum::<usize>();
        let head = Head {
            magic: MAGIC,
            format: FORMAT,
            len: len as u32,
            protocol: fields.protocol,
            lanes: fields.lanes.0,
            device: fields.device.map_or(HOST, |device| device.index() as u16),
            gpus: fields.gpus.len() as u16,
            pid: fields.pid,
            process: fields.process,
            worker: fields.worker.0,
        };
        let mut bytes = Vec::with_capacity(len);
        bytes.extend(head.as_bytes());
        for &PeerGpu { sys_device, bus_id, uuid } in &fields.gpus {
            let (domain, bus, device, function) =
                (bus_id.domain(), bus_id.bus(), bus_id.device(), bus_id.function());
            let sys_device = sys_device.index() as u16;
            bytes.extend(
                Entry { sys_device, domain, bus, device, function, uuid: *uuid.as_bytes() }.as_bytes(),
            );
        }
        for (kind, content) in sections {
            bytes.push(kind);
            bytes.extend((content.len() as u16).to_le_bytes());
            bytes.extend(content);
        }
        bytes
    }

    /// Reads what [`to_bytes`](Self::to_bytes) wrote.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        Error::check_limit("bytes in an address", bytes.len(), Self::MAX_BYTES)?;
        check_preamble("address", bytes, MAGIC, FORMAT)?;
        let bad = |reason| Error::Malformed { what: "address", reason };
        let (head, rest) = Head::read_from_prefix(bytes).map_err(|_| bad(TRUNCATED))?;
        if head.len as usize != bytes.len() {
            return Err(bad(if bytes.len() < head.len as usize {
                TRUNCATED
            } else {
                "other bytes follow it"
            }));
        }
        let (entries, mut rest) = <[Entry]>::ref_from_prefix_with_elems(rest, head.gpus.into())
            .map_err(|_| bad("it lists more GPUs than it holds"))?;
        if entries.iter().any(|entry| entry.sys_device == HOST) {
            return Err(bad("a GPU has the number that stands for the host"));
        }
        let gpu = |entry: &Entry| PeerGpu {
            sys_device: PeerSysDevice::from_index(entry.sys_device.into()),
            bus_id: PciBusId::new(entry.domain, entry.bus, entry.device, entry.function),
            uuid: GpuUuid::from_bytes(entry.uuid),
        };
        let mut fields = Fields {
            protocol: head.protocol,
            lanes: Lanes(head.lanes),
            host: String::new(),
            host_name: String::new(),
            pid: head.pid,
            process: head.process,
            worker: WorkerId(head.worker),
            device: peer_device(head.device),
            gpus: entries.iter().map(gpu).collect(),
            tcp_addresses: Vec::new(),
        };
        while !rest.is_empty() {
            let split = rest.split_first_chunk().and_then(|(&[kind, low, high], rest)| {
                Some((kind, rest.split_at_checked(u16::from_le_bytes([low, high]).into())?))
            });
            let (kind, (content, after)) = split.ok_or(bad("a section is longer than the address"))?;
            let text = || str::from_utf8(content).map(str::to_owned).map_err(|_| bad("a name is not UTF-8"));
            match kind {
                section::HOST_ID => fields.host = text()?,
                section::HOST_NAME => fields.host_name = text()?,
                section::TCP_ADDRESSES => match content.as_chunks() {
                    (tcp_addresses, []) if tcp_addresses.len() <= MAX_TCP_ADDRESSES => {
                        fields.tcp_addresses = tcp_addresses.iter().map(decode_tcp_address).collect()
                    }
                    _ => return Err(bad("its list of ports is cut short or too long")),
                },
                _ => {}
            }
            rest = after;
        }
        let address = Self(Arc::new(fields));
        if !address.gpus().is_sorted_by(|a, b| a.sys_device.index() < b.sys_device.index()) {
            Err(bad("its GPUs are out of order"))
        } else if address.0.device.is_some() && address.gpu().is_none() {
            Err(bad("it does not list its own GPU"))
        } else if address.0.host.is_empty() || head.worker == 0 {
            Err(bad("it names no host or no worker"))
        } else {
            Ok(address)
        }
    }

    /// The worker that it leads to.
    pub fn worker(&self) -> WorkerId {
        self.0.worker
    }

    /// The name of the worker's host. Identity does not depend on it.
    pub fn host_name(&self) -> &str {
        &self.0.host_name
    }

    /// The GPU of the worker's context, unless that is host-only.
    pub fn gpu(&self) -> Option<&PeerGpu> {
        Some(&self.0.gpus[self.position(self.0.device?)?])
    }

    /// Every GPU that the worker's process can use.
    pub fn gpus(&self) -> &[PeerGpu] {
        &self.0.gpus
    }

    pub(super) fn position(&self, device: PeerSysDevice) -> Option<usize> {
        self.0.gpus.binary_search_by_key(&device.index(), |gpu| gpu.sys_device.index()).ok()
    }

    pub(super) fn with_tcp_addresses(&self, tcp_addresses: Vec<SocketAddr>) -> Self {
        Self(Arc::new(Fields { tcp_addresses, ..Fields::clone(&self.0) }))
    }

    pub(crate) fn unreachable(&self, reason: impl Into<String>) -> Error {
        Error::Unreachable { peer: self.to_string(), reason: reason.into() }
    }
}

fn encode_tcp_address(address: &SocketAddr) -> impl Iterator<Item = u8> + use<> {
    let ip = match address {
        SocketAddr::V4(address) => address.ip().to_ipv6_mapped(),
        SocketAddr::V6(address) => *address.ip(),
    };
    ip.octets().into_iter().chain(address.port().to_le_bytes())
}

fn decode_tcp_address(&[ip @ .., low, high]: &[u8; 18]) -> SocketAddr {
    SocketAddr::new(Ipv6Addr::from(ip).to_canonical(), u16::from_le_bytes([low, high]))
}

pub(super) const TRUNCATED: &str = "it is truncated";

/// Checks the four letters and the version with which each stored format begins.
pub(super) fn check_preamble(what: &'static str, bytes: &[u8], magic: [u8; 4], ours: u16) -> Result<()> {
    if !magic.starts_with(&bytes[..bytes.len().min(magic.len())]) {
        return Err(Error::Malformed { what, reason: "it begins with other bytes than gpulane writes" });
    }
    match bytes.first_chunk().map(|&[_, _, _, _, low, high]| u16::from_le_bytes([low, high])) {
        None => Err(Error::Malformed { what, reason: TRUNCATED }),
        Some(theirs) if theirs != ours => Err(Error::Version { what, ours, theirs }),
        Some(_) => Ok(()),
    }
}

/// `process 4242 on node7, GPU 0000:86:00.0`.
impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "process {} on {}", self.0.pid, self.0.host_name.escape_debug())?;
        self.gpu().map_or(Ok(()), |gpu| write!(f, ", GPU {}", gpu.bus_id))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const V1: &[u8] = b"GPLA\x01\x00\x4c\x00\x00\x00\x01\x00\x0f\x03\x00\x01\x00\x92\x10\x00\x00\
        \x01\x02\x03\x04\x05\x06\x07\x08\x11\x12\x13\x14\x15\x16\x17\x18\
        \x03\x00\x00\x00\x01\x00\x86\x00\x00abcdefghijklmnop\
        \x01\x03\x00box\x02\x05\x00node7";

    #[test]
    fn an_address_of_version_1_opens_whole() {
        let address = Address::from_bytes(V1).unwrap();
        assert_eq!(address.to_string(), "process 4242 on node7, GPU 10000:86:00.0");
        assert_eq!((address.worker().0, address.0.process), (0x1817161514131211, 0x0807060504030201));
        assert_eq!(address.gpu().unwrap().uuid().as_bytes(), b"abcdefghijklmnop");
        assert_eq!(address.to_bytes(), V1);
    }

    #[test]
    fn the_ports_of_version_1_are_unchanged() {
        let tcp_addresses = b"\x03\x24\x00\0\0\0\0\0\0\0\0\0\0\xff\xff\x0a\0\0\x07\x19\x34\
            \xfd\0\0\0\0\0\0\0\0\0\0\0\0\0\0\x07\x50\x00";
        let mut bytes = [V1, tcp_addresses].concat();
        bytes[6] += tcp_addresses.len() as u8;
        let address = Address::from_bytes(&bytes).unwrap();
        assert_eq!(
            address.0.tcp_addresses,
            ["10.0.0.7:13337".parse().unwrap(), "[fd00::7]:80".parse().unwrap()]
        );
        assert_eq!(address.to_bytes(), bytes);
    }

    #[test]
    fn every_truncation_says_so() {
        for len in 0..V1.len() {
            assert!(Address::from_bytes(&V1[..len]).unwrap_err().to_string().contains("truncated"), "{len}");
        }
    }

    #[test]
    fn foreign_and_newer_addresses_are_told_apart() {
        assert!(matches!(Address::from_bytes(b"GET / HTTP/1.1"), Err(Error::Malformed { .. })));
        assert!(matches!(Address::from_bytes(b"GPLA\x02\x00"), Err(Error::Version { theirs: 2, .. })));
    }

    #[test]
    fn a_gpu_with_the_hosts_number_is_refused() {
        let mut bytes = V1.to_vec();
        bytes[size_of::<Head>()..][..2].fill(0xff);
        assert!(Address::from_bytes(&bytes).unwrap_err().to_string().contains("stands for the host"));
    }

    #[test]
    fn an_unknown_section_is_skipped() {
        let mut bytes = [V1, b"\xfe\x02\x00hi"].concat();
        bytes[6] += 5;
        assert_eq!(Address::from_bytes(&bytes).unwrap(), Address::from_bytes(V1).unwrap());
    }
}
