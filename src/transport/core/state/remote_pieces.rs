//! The bytes of a peer's regions that a put or get names, if they are not one range.

use std::sync::Arc;

use zerocopy::{FromBytes, IntoBytes};

use crate::memory::{LONGEST_ENCODING, Layout, MAX_PARTS};
use crate::{BatchFault, BatchSide, Error, Refusal};

/// A region of a batch, and the entry of the user's table that named it.
#[derive(Debug, Clone, Copy)]
pub(crate) struct BatchRegion {
    pub id: u64,
    pub entry: usize,
}

#[derive(Clone)]
pub(crate) struct RemotePieces {
    pub layout: Layout,
    /// The parts of the layout, for a batch. Otherwise it lies in the op's target.
    pub regions: Option<Arc<[BatchRegion]>>,
}

impl From<Layout> for RemotePieces {
    fn from(layout: Layout) -> Self {
        Self { layout, regions: None }
    }
}

impl RemotePieces {
    pub const LONGEST_ENCODING: usize = (1 + MAX_PARTS) * size_of::<u64>() + LONGEST_ENCODING;

    /// The number of regions, their ids, and the layout.
    pub fn encode(&self) -> Vec<u8> {
        let regions = self.regions.as_deref().unwrap_or_default();
        let mut bytes = regions.len().as_bytes().to_vec();
        regions.iter().for_each(|region| bytes.extend(region.id.as_bytes()));
        self.layout.encode(&mut bytes);
        bytes
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let (count, rest) = usize::read_from_prefix(bytes).ok().filter(|&(count, _)| count <= MAX_PARTS)?;
        let (ids, layout) = rest.split_at_checked(count * size_of::<u64>())?;
        let region = |(entry, &id)| BatchRegion { id: u64::from_le_bytes(id), entry };
        let regions = (count > 0).then(|| ids.as_chunks().0.iter().enumerate().map(region).collect());
        Some(Self { layout: Layout::decode(layout)?, regions })
    }

    /// The error for a refusal by the region that is this part of the layout. A batch's names its entry.
    pub fn refused(this: Option<&Self>, part: usize, refusal: Refusal) -> Error {
        match this.and_then(|pieces| pieces.regions.as_ref()?.get(part)) {
            Some(region) => Error::batch(BatchSide::Remote, region.entry, BatchFault::Refused(refusal)),
            None => Error::Refused(refusal),
        }
    }
}
