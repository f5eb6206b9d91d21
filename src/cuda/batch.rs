//! The copies of one launch, shared out between the kernel and the driver.

use super::device::Device;
use super::driver::CudaError;
use super::kernels::{INLINE_PIECES, Kernels, Piece};
use super::queue::{Queue, TABLE_PIECES};
use super::strided::StridedCopy;
use super::via::Via;

/// Copies of this size or more go to the driver. Its copy is then as quick as the kernel, and the 4 µs that an uneven
/// length adds to it matter little.
pub(super) const DRIVER_BYTES: u64 = 64 << 20;
/// Replaces `DRIVER_BYTES` in a launch of many copies. Below it the driver loses: each call costs the GPU about 2.5 µs,
/// which doubles the time of 4 MiB on an H200.
const CROWDED_DRIVER_BYTES: u64 = 32 << 20;
/// Replaces `DRIVER_BYTES` between a GPU and the host, where the driver's copy also leaves the SMs to the program.
const DRIVER_HOST_BYTES: u64 = 256 << 10;
/// Longer pieces are cut when they share a launch with many, so that no block has far more to do than the rest.
const CROWDED_PIECE_BYTES: u64 = 1 << 20;
/// Driver copies in one launch. With the queue's depth, this keeps the driver's own queue from filling and blocking.
const DRIVER_CALLS: usize = 64;

/// A list of copies. It is read in stretches, as a dynamic call for each piece would cost more than the GPU's copy.
pub(crate) trait Pieces: Send {
    /// Moves pieces to `table` while they are shorter than `below`, and raises `longest` to the longest of them.
    ///
    /// Returns the piece at which it stopped, which is too long or would use up the table's `room`. `None` means that the
    /// list has ended.
    fn skim(&mut self, table: &mut Vec<Piece>, room: usize, below: u64, longest: &mut u64) -> Option<Piece>;

    /// What is left of it, if both its sides are strided.
    fn as_strided(&self) -> Option<StridedCopy<'_>>;

    /// Leaves out the next `len` bytes.
    fn pass(&mut self, len: u64);

    fn has_ended(&self) -> bool;
}

#[derive(Default)]
pub(super) struct Batch {
    pieces: Vec<Piece>,
    longest: u64,
    calls: usize,
}

impl Batch {
    pub fn clear(&mut self) {
        self.pieces.clear();
        (self.longest, self.calls) = (0, 0);
    }

    pub fn is_empty(&self) -> bool {
        self.pieces.is_empty() && self.calls == 0
    }

    pub fn is_full(&self) -> bool {
        self.pieces.len() >= TABLE_PIECES || self.calls >= DRIVER_CALLS
    }

    pub fn has_room_for(&self, pieces: usize, use_kernel: bool) -> bool {
        if use_kernel {
            self.pieces.len() + pieces <= TABLE_PIECES
        } else {
            self.calls + pieces <= DRIVER_CALLS
        }
    }

    /// The length from which the next piece is better left to the driver.
    #[inline]
    pub fn kernel_below(&self, via: Via, use_kernel: bool) -> u64 {
        match via {
            Via::KernelOnly => u64::MAX,
            _ if !use_kernel => 0,
            Via::Device | Via::Peer { mapped: true, .. } if self.pieces.len() < INLINE_PIECES => DRIVER_BYTES,
            Via::Device | Via::Peer { mapped: true, .. } => CROWDED_DRIVER_BYTES,
            Via::Upload | Via::Download => DRIVER_HOST_BYTES,
            Via::Pageable | Via::Peer { .. } | Via::Relay { .. } => 0,
        }
    }

    /// Adds pieces until the batch is full, and says whether the list has ended.
    ///
    /// # Safety
    /// As [`add`](Self::add), for every piece.
    pub unsafe fn add_list(
        &mut self,
        device: &Device,
        queue: &mut Queue,
        list: &mut dyn Pieces,
        via: Via,
        use_kernel: bool,
    ) -> Result<bool, CudaError> {
        let below = self.kernel_below(via, use_kernel).min(CROWDED_PIECE_BYTES);
        while !self.is_full() {
            let Some(piece) = list.skim(&mut self.pieces, TABLE_PIECES, below, &mut self.longest) else {
                return Ok(true);
            };
            // SAFETY: the caller vouches for every piece.
            unsafe { self.add(device, queue, piece, via, use_kernel) }?;
        }
        Ok(list.has_ended())
    }

    /// Adds small copies within the GPU, for which it [has room](Self::has_room_for).
    ///
    /// # Safety
    /// As [`add`](Self::add), for every piece.
    pub unsafe fn add_run(
        &mut self,
        device: &Device,
        queue: &mut Queue,
        run: &[Piece],
        use_kernel: bool,
    ) -> Result<(), CudaError> {
        if !use_kernel {
            // SAFETY: the caller vouches for every piece.
            return run
                .iter()
                .try_for_each(|&piece| unsafe { self.add(device, queue, piece, Via::Device, false) });
        }
        self.longest = run.iter().fold(self.longest, |longest, piece| longest.max(piece.len));
        self.pieces.extend_from_slice(run);
        Ok(())
    }

    /// Keeps a piece for the kernel, or else queues the driver's copy of it now.
    ///
    /// # Safety
    /// `device` is current. Both ranges are as `via` says, and stay valid until the batch's launch has ended.
    #[inline]
    pub unsafe fn add(
        &mut self,
        device: &Device,
        queue: &mut Queue,
        piece: Piece,
        via: Via,
        use_kernel: bool,
    ) -> Result<(), CudaError> {
        if piece.len < self.kernel_below(via, use_kernel) {
            self.longest = self.longest.max(piece.len);
            self.pieces.push(piece);
            return Ok(());
        }
        self.calls += 1;
        // SAFETY: the caller vouches for the ranges.
        unsafe {
            match via {
                _ if piece.len == 0 => Ok(()),
                Via::Upload => queue.upload(device, piece),
                Via::Relay { upload } => queue.relay(device, piece, upload),
                _ => via.copy(device, piece, queue.stream),
            }
        }
    }

    /// Cuts long pieces while the table has room, as the grid gives every piece the same number of blocks.
    fn even_out(&mut self) {
        let mut index = 0;
        while index < self.pieces.len() && self.pieces.len() < TABLE_PIECES {
            let piece = &mut self.pieces[index];
            if piece.len > CROWDED_PIECE_BYTES {
                let cut = CROWDED_PIECE_BYTES;
                let rest = Piece { src: piece.src + cut, dst: piece.dst + cut, len: piece.len - cut };
                piece.len = cut;
                self.pieces.push(rest);
            }
            index += 1;
        }
    }

    /// Launches the kernel on the pieces that were kept for it. If there are none, it only queues the write of the
    /// flag, behind the driver's copies.
    pub fn launch(&mut self, device: &Device, queue: &mut Queue) -> Result<(), CudaError> {
        let signal = queue.signal();
        if self.pieces.is_empty() {
            // SAFETY: the stream and the flag are ours.
            return unsafe {
                device.driver.cuStreamWriteValue32_v2(signal.stream, signal.flag, signal.sequence, 0)
            };
        }
        let kernels = Kernels::of(device)?;
        if self.pieces.len() <= INLINE_PIECES {
            // SAFETY: the callers of `add` and `add_list` vouch for the ranges.
            return unsafe { kernels.copy(device, &self.pieces, self.longest, signal) };
        }
        if self.longest > CROWDED_PIECE_BYTES {
            self.even_out();
        }
        let table = queue.table(device)? as *mut Piece;
        // SAFETY: no launch uses this table, it holds a full batch, and it is never freed.
        unsafe {
            table.copy_from_nonoverlapping(self.pieces.as_ptr(), self.pieces.len());
            let pieces = std::slice::from_raw_parts(table, self.pieces.len());
            kernels.copy(device, pieces, self.longest.min(CROWDED_PIECE_BYTES), signal)
        }
    }
}
