//! What the processes of one simulated machine share: its GPUs' memory, and who holds each block.
//!
//! There are three files, however many allocations. `ledger` is the table; a process holds a lock on
//! one byte of it for life, so the others can tell when it is gone and release what it held. `heap`
//! is sparse and holds the bytes. An exported descriptor is an open `exports`, which pins the byte
//! with the block's number and has that number as its file position.

mod lock;
mod table;

use std::collections::BTreeMap;
use std::fs::File;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use parking_lot::Mutex;
use rustix::fs::{self, FallocateFlags, SeekFrom};

use self::table::{BLOCKS, GPUS, PROCESSES, Record, Table};
use crate::abi::Opaque;
use crate::error::{Error, Result, ensure};
use crate::memory::{Mapping, PAGE};

/// The byte of the ledger that guards the table. Those before it stand for processes.
const TABLE_LOCK: usize = PROCESSES;
/// Nothing reports that a descriptor was closed, so every so many new blocks we look.
const SWEEP_INTERVAL: u64 = 256;

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    /// From `cuMemAlloc`.
    Plain = 1,
    /// From `cuMemCreate`.
    Physical,
    /// From an exportable pool.
    Pooled,
    /// The identity of an exportable pool; no bytes.
    Pool,
    /// Accounts for memory that stays inside one process; no bytes.
    Charge,
    /// The counters of an interprocess event.
    Event,
}

pub struct Ledger {
    table: &'static Table,
    file: File,
    heap: File,
    exports: File,
    exports_path: PathBuf,
    capacity: Vec<u64>,
    process: usize,
    /// How many [`Block`]s this process has for each record.
    holds: Mutex<BTreeMap<usize, usize>>,
}

/// A hold on a block. The block lasts until every hold and exported descriptor is gone.
pub struct Block {
    ledger: &'static Ledger,
    index: usize,
    is_owner: bool,
}

impl Ledger {
    /// Enters this process. `capacity` is the size of each GPU's memory.
    pub fn join(directory: &Path, capacity: Vec<u64>) -> Result<&'static Self> {
        ensure(capacity.len() <= GPUS, Error::NOT_SUPPORTED)?;
        let open =
            |path: &Path| File::options().read(true).write(true).create(true).truncate(false).open(path);
        let exports_path = std::path::absolute(directory.join("exports"))?;
        let file = open(&directory.join("ledger"))?;
        file.set_len(size_of::<Table>() as u64)?;
        let mapping = std::mem::ManuallyDrop::new(Mapping::shared(&file, 0, size_of::<Table>() as u64)?);
        let mut ledger = Self {
            // SAFETY: the mapping is page-aligned, large enough and never unmapped; a table is only atomics.
            table: unsafe { &*(mapping.address() as *const Table) },
            file,
            heap: open(&directory.join("heap"))?,
            exports: open(&exports_path)?,
            exports_path,
            capacity,
            process: 0,
            holds: Mutex::default(),
        };
        ledger.process = ledger.change(|_| {
            ledger.sweep();
            let process = (0..PROCESSES).find(|&process| !ledger.table.processes.contains(process));
            let process = process.ok_or(Error::DEVICE_UNAVAILABLE)?;
            lock::acquire(&ledger.file, process)?;
            ledger.table.processes.set(process, true);
            Ok(process)
        })?;
        Ok(Box::leak(Box::new(ledger)))
    }

    fn change<T>(&self, change: impl FnOnce(&mut BTreeMap<usize, usize>) -> Result<T>) -> Result<T> {
        let mut holds = self.holds.lock();
        lock::acquire(&self.file, TABLE_LOCK)?;
        if self.table.changing.get() != 0 {
            self.table.recount(self.capacity.len());
        }
        self.table.changing.set(1);
        let result = change(&mut holds);
        self.table.changing.set(0);
        lock::release(&self.file, TABLE_LOCK);
        result
    }

    /// Releases what dead processes and closed descriptors held.
    fn sweep(&self) {
        let is_dead =
            |&process: &usize| self.table.processes.contains(process) && !lock::is_held(&self.file, process);
        let dead: Vec<usize> = (0..PROCESSES).filter(is_dead).collect();
        for (index, record) in self.table.live() {
            for &process in &dead {
                record.holders.set(process, false);
                if record.owner.get() == process as u64 + 1 {
                    record.owner.set(0);
                }
            }
            self.free_if_unheld(index);
        }
        dead.iter().for_each(|&process| self.table.processes.set(process, false));
    }

    fn free_if_unheld(&self, index: usize) {
        let record = &self.table.records[index];
        if !record.holders.is_empty() || (record.exported.get() != 0 && lock::is_held(&self.exports, index)) {
            return;
        }
        if record.len.get() > 0 {
            let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            // A file system that cannot punch holes only wastes room.
            let _ = fs::fallocate(&self.heap, punch, record.offset.get(), record.len.get());
        }
        record.serial.set(0);
        let used = &self.table.used[record.gpu.get() as usize];
        used.set(used.get() - record.charge.get());
        self.table.first_vacant.set(self.table.first_vacant.get().min(index as u64));
    }

    fn free_now(&self, gpu: usize) -> u64 {
        self.capacity[gpu].saturating_sub(self.table.used[gpu].get())
    }

    pub fn free_bytes(&self, gpu: usize) -> Result<u64> {
        self.change(|_| {
            self.sweep();
            Ok(self.free_now(gpu))
        })
    }

    pub fn allocate(&'static self, purpose: Purpose, gpu: usize, size: u64) -> Result<Block> {
        let size = size.checked_next_multiple_of(PAGE).ok_or(Error::OUT_OF_MEMORY)?;
        let len = if purpose == Purpose::Charge { 0 } else { size };
        let charge = if purpose == Purpose::Event { 0 } else { size };
        self.change(|holds| {
            let serial = self.table.last_serial.get() + 1;
            self.table.last_serial.set(serial);
            if self.free_now(gpu) < charge || serial.is_multiple_of(SWEEP_INTERVAL) {
                self.sweep();
            }
            ensure(self.free_now(gpu) >= charge, Error::OUT_OF_MEMORY)?;
            let index = self.table.vacant_record().ok_or(Error::OUT_OF_MEMORY)?;
            let offset = self.table.take_heap(len).ok_or(Error::OUT_OF_MEMORY)?;
            if len > 0 && self.heap.metadata()?.len() < offset + len {
                self.heap.set_len(offset + len)?;
            }
            let record = &self.table.records[index];
            record.purpose.set(purpose as u64);
            record.gpu.set(gpu as u64);
            record.charge.set(charge);
            record.offset.set(offset);
            record.len.set(len);
            record.owner.set(self.process as u64 + 1);
            record.exported.set(0);
            record.holders.clear();
            record.serial.set(serial);
            self.table.used[gpu].set(self.table.used[gpu].get() + charge);
            Ok(self.hold(holds, index, true))
        })
    }

    fn hold(&'static self, holds: &mut BTreeMap<usize, usize>, index: usize, is_owner: bool) -> Block {
        *holds.entry(index).or_default() += 1;
        self.table.records[index].holders.set(self.process, true);
        Block { ledger: self, index, is_owner }
    }

    /// Tells this machine's tickets from other bytes, those of another simulated machine included.
    fn stamp(&self) -> Result<u64> {
        Ok(fs::fstat(&self.file)?.st_ino ^ u64::from_le_bytes(*b"gpulane\0"))
    }

    /// Opens a block that its owner still holds. Also gives the ticket's note.
    pub fn redeem(&'static self, ticket: Opaque, purpose: Purpose) -> Result<(Block, [u64; 3])> {
        let (words, _) = ticket.0.as_chunks();
        let [stamp, index, serial, first, second, third] =
            std::array::from_fn(|word| u64::from_le_bytes(words[word]));
        ensure(stamp == self.stamp()? && index < BLOCKS as u64, Error::INVALID_VALUE)?;
        self.change(|holds| {
            let record = &self.table.records[index as usize];
            let owner = record.owner.get().checked_sub(1);
            let alive = owner.is_some_and(|owner| lock::is_held(&self.file, owner as usize));
            ensure(alive && record.serial.get() == serial, Error::INVALID_HANDLE)?;
            ensure(record.purpose.get() == purpose as u64, Error::INVALID_VALUE)?;
            Ok((self.hold(holds, index as usize, false), [first, second, third]))
        })
    }

    /// Opens the block behind a descriptor from [`Block::export`].
    pub fn import(&'static self, descriptor: usize, purpose: Purpose) -> Result<Block> {
        let descriptor = i32::try_from(descriptor).map_err(|_| Error::INVALID_VALUE)?;
        // SAFETY: not -1, and only asked about; if it is not open, the calls fail.
        let descriptor = unsafe { BorrowedFd::borrow_raw(descriptor) };
        let (theirs, ours) = (fs::fstat(descriptor)?, fs::fstat(&self.exports)?);
        ensure((theirs.st_dev, theirs.st_ino) == (ours.st_dev, ours.st_ino), Error::INVALID_VALUE)?;
        let index = fs::tell(descriptor)? as usize;
        self.change(|holds| {
            let record = self.table.records.get(index).ok_or(Error::INVALID_VALUE)?;
            ensure(record.serial.get() != 0 && record.purpose.get() == purpose as u64, Error::INVALID_VALUE)?;
            Ok(self.hold(holds, index, false))
        })
    }

    pub fn loses_writes(&self, from: usize, to: usize) -> bool {
        from != to && self.table.lossy[from].contains(to)
    }

    pub fn set_loses_writes(&self, from: usize, to: usize, lose: bool) {
        self.table.lossy[from].set(to, lose);
    }
}

impl Block {
    fn record(&self) -> &'static Record {
        &self.ledger.table.records[self.index]
    }

    pub fn serial(&self) -> u64 {
        self.record().serial.get()
    }

    pub fn gpu(&self) -> usize {
        self.record().gpu.get() as usize
    }

    /// What it counts against the GPU's memory.
    pub fn size(&self) -> u64 {
        self.record().charge.get()
    }

    pub fn was_made_here(&self) -> bool {
        self.record().owner.get() == self.ledger.process as u64 + 1
    }

    /// The file that holds its bytes, and their offset.
    pub fn storage(&self) -> (&File, u64) {
        (&self.ledger.heap, self.record().offset.get())
    }

    pub fn map(&self) -> Result<Mapping> {
        let (file, offset) = self.storage();
        Mapping::shared(file, offset, self.record().len.get())
    }

    /// Bytes that name the block to other processes, with three words of the caller's.
    pub fn ticket(&self, note: [u64; 3]) -> Result<Opaque> {
        let words = [self.ledger.stamp()?, self.index as u64, self.serial(), note[0], note[1], note[2]];
        let mut ticket = Opaque([0; 64]);
        ticket.0[..size_of_val(&words)].copy_from_slice(words.map(u64::to_le_bytes).as_flattened());
        Ok(ticket)
    }

    /// A descriptor that names the block and keeps it alive.
    pub fn export(&self) -> Result<OwnedFd> {
        let file = File::open(&self.ledger.exports_path)?;
        self.record().exported.set(1);
        lock::pin(&file, self.index)?;
        fs::seek(&file, SeekFrom::Start(self.index as u64))?;
        Ok(file.into())
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        // If the table cannot be locked, the block is released when this process ends.
        let _ = self.ledger.change(|holds| {
            if self.is_owner {
                self.record().owner.set(0);
            }
            let count = holds.entry(self.index).or_insert(1);
            *count -= 1;
            if *count == 0 {
                holds.remove(&self.index);
                self.record().holders.set(self.ledger.process, false);
                self.ledger.free_if_unheld(self.index);
            }
            Ok(())
        });
    }
}
