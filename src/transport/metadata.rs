//! A worker's address and its named regions in one blob, and that blob's format.

use hashbrown::HashMap;

use super::address::{Address, TRUNCATED, check_preamble};
use super::key::RemoteKey;
use super::region::Region;
use super::worker::Worker;
use crate::memory::RecvBuffer;
use crate::{Error, Result};

const MAGIC: [u8; 4] = *b"GPLM";
const FORMAT: u16 = 1;

/// Version 1 follows the magic and the format's number, in postcard's encoding: the address, and each region's name,
/// base address and key. Addresses and keys are in their own formats.
type Stored = (Vec<u8>, Vec<(String, u64, Vec<u8>)>);

/// All that a peer needs to connect to a worker and to use its regions. Whoever has it can use them.
///
/// ```
/// use gpulane::{Metadata, Rights};
///
/// # let context = gpulane::Context::host()?;
/// # let (worker, other) = (context.worker()?, context.worker()?);
/// let weights = worker.register(vec![1u8, 2, 3], Rights::READ)?;
/// let blob = Metadata::new(&worker)?.region("weights", &weights)?.to_bytes();
///
/// let theirs = Metadata::from_bytes(&blob)?;
/// let peer = other.connect(theirs.address())?;
/// assert_eq!(peer.get(vec![0u8; 2], &theirs.key("weights")?, 1).wait()?, [2, 3]);
/// # Ok::<(), gpulane::Error>(())
/// ```
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Metadata {
    address: Address,
    /// Each one's name, the address of its first byte, and its key.
    regions: Vec<(String, u64, RemoteKey)>,
    by_name: HashMap<String, usize>,
}

impl Metadata {
    /// The worker's [address](Worker::address), with no regions yet.
    pub fn new(worker: &Worker) -> Result<Self> {
        Ok(Self { address: worker.address()?, regions: Vec::new(), by_name: HashMap::new() })
    }

    /// Adds one of the worker's regions, under a name that no other has.
    pub fn region<B: RecvBuffer>(mut self, name: impl Into<String>, region: &Region<B>) -> Result<Self> {
        let name = name.into();
        match self.add(name.clone(), region.as_slice().ptr(), region.key()) {
            Ok(()) => Ok(self),
            Err(reason) => Err(Error::invalid(format!("cannot add the region {name:?}: {reason}"))),
        }
    }

    fn add(&mut self, name: String, base: u64, key: RemoteKey) -> Result<(), &'static str> {
        if key.worker() != self.address.worker() {
            return Err("a region belongs to another worker");
        }
        self.by_name.try_insert(name.clone(), self.regions.len()).map_err(|_| "two regions have one name")?;
        self.regions.push((name, base, key));
        Ok(())
    }

    /// What to [connect](Worker::connect) to.
    pub fn address(&self) -> &Address {
        &self.address
    }

    /// The key of the region with this name.
    pub fn key(&self, name: &str) -> Result<RemoteKey> {
        let missing = || Error::invalid(format!("{} has listed no region named {name:?}", self.address));
        self.by_name.get(name).map(|&index| self.regions[index].2).ok_or_else(missing)
    }

    /// Each region's name and key, in the order that they were added.
    pub fn keys(&self) -> impl Iterator<Item = (&str, RemoteKey)> {
        self.regions.iter().map(|(name, _, key)| (name.as_str(), *key))
    }

    /// The key and the offset of the `len` bytes at the address `ptr` in the worker's process, if a region holds them.
    pub fn find(&self, ptr: u64, len: usize) -> Option<(RemoteKey, usize)> {
        self.regions.iter().find_map(|&(_, base, key)| {
            let offset = ptr.checked_sub(base)? as usize;
            (offset.checked_add(len)? <= key.len()).then_some((key, offset))
        })
    }

    /// The blob, in a form that every later release reads.
    pub fn to_bytes(&self) -> Vec<u8> {
        let regions = self.regions.iter().map(|(name, base, key)| (name.clone(), *base, key.to_bytes()));
        let stored: Stored = (self.address.to_bytes(), regions.collect());
        postcard::to_extend(&stored, [&MAGIC[..], &FORMAT.to_le_bytes()].concat()).expect("a vector has room")
    }

    /// Reads what [`to_bytes`](Self::to_bytes) wrote.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let what = "metadata blob";
        check_preamble(what, bytes, MAGIC, FORMAT)?;
        let malformed = |reason| Error::Malformed { what, reason };
        let (address, regions) =
            match postcard::take_from_bytes::<Stored>(&bytes[MAGIC.len() + size_of_val(&FORMAT)..]) {
                Ok((stored, [])) => stored,
                Ok(_) => return Err(malformed("other bytes follow it")),
                Err(postcard::Error::DeserializeUnexpectedEnd) => return Err(malformed(TRUNCATED)),
                Err(_) => return Err(malformed("a length or a name in it is damaged")),
            };
        let mut this =
            Self { address: Address::from_bytes(&address)?, regions: Vec::new(), by_name: HashMap::new() };
        for (name, base, key) in regions {
            this.add(name, base, RemoteKey::from_bytes(&key)?).map_err(malformed)?;
        }
        Ok(this)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Context, Rights};

    const V1: &[u8] = include_bytes!("metadata-v1.bin");

    #[test]
    fn a_blob_of_version_1_opens_whole() {
        let metadata = Metadata::from_bytes(V1).unwrap();
        assert_eq!(metadata.address().to_string(), "process 4242 on node7, GPU 10000:86:00.0");
        assert!(
            metadata
                .keys()
                .map(|(name, key)| (name, key.region, key.len()))
                .eq([("k", 9, 4096), ("v", 10, 4096)])
        );
        assert_eq!(metadata.find(0x3005, 4091), Some((metadata.key("v").unwrap(), 5)));
        assert_eq!(metadata.to_bytes(), V1);
    }

    #[test]
    fn damaged_foreign_and_newer_blobs_say_so() {
        let text = |bytes: &[u8]| Metadata::from_bytes(bytes).unwrap_err().to_string();
        assert!((0..V1.len()).all(|len| text(&V1[..len]).contains("truncated")));
        assert_eq!(text(&[V1, b"\n"].concat()), "not a gpulane metadata blob: other bytes follow it");
        assert!(
            text(b"GPLA\x01\x00").contains("other bytes than") && text(b"GPLM\x02\x00").contains("version 2")
        );
    }

    #[test]
    fn a_repeated_name_a_foreign_region_and_a_missing_name_are_refused() {
        let [worker, other] = [(); 2].map(|()| Context::host().unwrap().worker().unwrap());
        let region = worker.register(vec![0u8], Rights::READ).unwrap();
        let metadata = Metadata::new(&worker).unwrap().region("a", &region).unwrap();
        assert!(metadata.key("b").unwrap_err().to_string().ends_with("has listed no region named \"b\""));
        let repeated = metadata.region("a", &region).unwrap_err();
        assert_eq!(repeated.to_string(), "cannot add the region \"a\": two regions have one name");
        assert!(Metadata::new(&other).unwrap().region("a", &region).is_err());
    }
}
