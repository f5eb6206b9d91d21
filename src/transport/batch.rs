//! One put or get over blocks of many regions.

use std::sync::Arc;

use cudarc::driver::CudaStream;

use super::block_table::BlockTable;
use super::core::{Op, OpBuffer, RemotePieces, Rights, Role, Target};
use super::endpoint::Endpoint;
use super::key::RemoteKey;
use super::region_slice::RegionSlice;
use super::request::Request;
use super::worker::give_back;
use crate::memory::{Description, Layout, SendBuffer};
use crate::{BatchFault, BatchSide, Error, Result};

/// Blocks of a local table, each paired with a block of a remote one, for one put or get with one request.
///
/// Everything is checked before a byte moves, and [`Error::Batch`] names the entry that is wrong. A batch follows no
/// work on its regions, except that of the stream that it [names](Self::after). It can be posted any number of times.
///
/// ```
/// use gpulane::{Batch, BlockTable, Blocks, Rights};
///
/// # let context = gpulane::Context::host()?;
/// # let (worker, owner) = (context.worker()?, context.worker()?);
/// # let peer = worker.connect(&owner.address()?)?;
/// // Two layers of three blocks of two bytes, at each end.
/// let theirs = [owner.register(b"aabbcc".to_vec(), Rights::READ)?, owner.register(b"AABBCC".to_vec(), Rights::READ)?];
/// let ours = [worker.register(b"......".to_vec(), Rights::NONE)?, worker.register(b"......".to_vec(), Rights::NONE)?];
/// let local = BlockTable::layers(ours.iter().map(|layer| layer.as_slice()), Blocks::new(3, 2))?;
/// let remote = BlockTable::layers(theirs.iter().map(|layer| layer.key()), Blocks::new(3, 2))?;
///
/// peer.get_batch(&Batch::new(&local, &[0, 2], &remote, &[2, 1])?.notify(7, b"done")).wait()?;
/// assert_eq!(owner.recv_bytes(7).wait()?.0, b"done");
/// let [first, second] = ours.map(|layer| layer.deregister().wait());
/// assert_eq!([first?, second?], [b"cc..bb", b"CC..BB"]);
/// # Ok::<(), gpulane::Error>(())
/// ```
#[derive(Debug, Clone)]
pub struct Batch {
    local: (BlockTable<RegionSlice>, Layout),
    remote: (BlockTable<RemoteKey>, Layout),
    notification: Option<(u64, Vec<u8>)>,
    after: Option<Arc<CudaStream>>,
}

impl Batch {
    /// Pairs the local block `local_blocks[i]` with the remote block `remote_blocks[i]`, for up to
    /// [`Layout::MAX_PIECES`] pairs. The two must have as many pieces, of the same length.
    ///
    /// If a destination block is named twice, its bytes are undefined.
    pub fn new(
        local: &BlockTable<RegionSlice>,
        local_blocks: &[u32],
        remote: &BlockTable<RemoteKey>,
        remote_blocks: &[u32],
    ) -> Result<Self> {
        let (ours, theirs) = (local_blocks.len(), remote_blocks.len());
        if ours != theirs {
            let side = if ours > theirs { BatchSide::Local } else { BatchSide::Remote };
            return Err(Error::batch(
                side,
                ours.min(theirs),
                BatchFault::Unpaired { local: ours, remote: theirs },
            ));
        }
        Error::check_limit("blocks in a batch", ours, Layout::MAX_PIECES)?;
        let (local_layout, remote_layout) = (local.layout(local_blocks)?, remote.layout(remote_blocks)?);
        let to_compare = if local.is_regular() && remote.is_regular() { 1 } else { ours };
        for (entry, (&ours, &theirs)) in local_blocks.iter().zip(remote_blocks).take(to_compare).enumerate() {
            let (local, remote) = (local.size_of(ours), remote.size_of(theirs));
            if local != remote {
                let ((local_pieces, local_len), (remote_pieces, remote_len)) = (local, remote);
                let fault = BatchFault::Size { local_pieces, local_len, remote_pieces, remote_len };
                return Err(Error::batch(BatchSide::Local, entry, fault));
            }
        }
        let (local, remote) = ((local.clone(), local_layout), (remote.clone(), remote_layout));
        Ok(Self { local, remote, notification: None, after: None })
    }

    /// Pairs each block of one table with the block of the same number in the other.
    pub fn all(local: &BlockTable<RegionSlice>, remote: &BlockTable<RemoteKey>) -> Result<Self> {
        Error::check_limit("blocks in a batch", local.len().max(remote.len()), Layout::MAX_PIECES)?;
        let indices = |count: usize| Vec::from_iter(0..count as u32);
        Self::new(local, &indices(local.len()), remote, &indices(remote.len()))
    }

    /// Once all its bytes have moved, the peer is sent this message, as by [`Endpoint::put_notify`].
    pub fn notify(self, tag: u64, notification: &[u8]) -> Self {
        Self { notification: Some((tag, notification.to_vec())), ..self }
    }

    /// It starts after the work that is queued on `stream` when it is posted.
    pub fn after(self, stream: &Arc<CudaStream>) -> Self {
        Self { after: Some(stream.clone()), ..self }
    }

    /// The bytes that it moves.
    pub fn len(&self) -> usize {
        self.local.1.len()
    }

    /// Whether it moves nothing.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The local blocks. They stay valid for a request that their lender has admitted.
    pub(super) fn describe(&self) -> Result<Description> {
        let (regions, layout) = (self.local.0.regions(), &self.local.1);
        let span = match &regions.slices[..] {
            // With its allocation, a peer can map it.
            [only] => only.source()?.select(layout)?.span,
            _ => regions.parts.select(layout).expect("the table's blocks lie within its regions"),
        };
        let (owned, lender) =
            (regions.slices.iter().all(RegionSlice::is_owned), Some(regions.lender.clone()));
        let blocks = Description { owned, lender, ..Description::owned(span) };
        match &self.after {
            Some(stream) => blocks.after(stream),
            None => Ok(blocks),
        }
    }

    /// The op of a put, which needs the right to write, or of a get.
    pub(super) fn op(&self, endpoint: &Endpoint, local: OpBuffer, needed: Rights) -> Result<Op> {
        let (remote, layout) = (self.remote.0.regions(), self.remote.1.clone());
        if local.span().len != layout.len() {
            return Err(Error::invalid("a layout cannot be laid over a batch"));
        }
        let pieces = RemotePieces { layout, regions: Some(remote.regions.clone()) };
        for (part, key) in remote.keys.iter().enumerate() {
            endpoint
                .check_key(key, needed)
                .map_err(|refusal| RemotePieces::refused(Some(&pieces), part, refusal))?;
        }
        let target = Target { region: remote.keys[0].region, at: 0, on_gpu: remote.keys[0].on_gpu };
        let op = Op::new(Role::access(target, needed), local).with_pieces(Some(pieces));
        match &self.notification {
            Some((tag, bytes)) => op.with_notification(*tag, bytes),
            None => Ok(op),
        }
    }
}

impl Endpoint {
    fn post_batch(&self, batch: &Batch, needed: Rights) -> Request<()> {
        // SAFETY: a region keeps its memory for the ops that its lender has admitted.
        unsafe {
            self.worker().post(
                (),
                |()| batch.describe(),
                give_back,
                |state, local| state.post(self.conn(), batch.op(self, local, needed)?).map(Some),
            )
        }
    }

    /// Writes the batch's local blocks into its remote ones.
    ///
    /// Not cancel-safe: a dropped request still writes and notifies.
    pub fn put_batch(&self, batch: &Batch) -> Request<()> {
        self.post_batch(batch, Rights::WRITE)
    }

    /// Fills the batch's local blocks from its remote ones.
    ///
    /// Not cancel-safe: a dropped request still fills them, and notifies.
    pub fn get_batch(&self, batch: &Batch) -> Request<()> {
        self.post_batch(batch, Rights::READ)
    }
}
