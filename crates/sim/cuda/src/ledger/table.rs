//! The layout of the ledger's file. All zeros is an empty table.
//!
//! A process can be killed between any two stores. So a record counts only once its serial is set,
//! and totals can always be worked out again from the records.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

/// Limits of one simulated machine. The file is sparse, so unused room costs nothing.
pub const PROCESSES: usize = 1024;
pub const BLOCKS: usize = 1 << 18;
pub const GPUS: usize = 4096;
/// A quarter of the largest file that ext4 allows.
const HEAP_BYTES: u64 = 4 << 40;

#[repr(transparent)]
pub struct Word(AtomicU64);

impl Word {
    pub fn get(&self) -> u64 {
        self.0.load(SeqCst)
    }

    pub fn set(&self, value: u64) {
        self.0.store(value, SeqCst);
    }
}

#[repr(transparent)]
pub struct Bits<const WORDS: usize>([AtomicU64; WORDS]);

impl<const WORDS: usize> Bits<WORDS> {
    pub fn contains(&self, bit: usize) -> bool {
        self.0[bit / 64].load(SeqCst) & (1 << (bit % 64)) != 0
    }

    pub fn set(&self, bit: usize, value: bool) {
        match value {
            true => self.0[bit / 64].fetch_or(1 << (bit % 64), SeqCst),
            false => self.0[bit / 64].fetch_and(!(1 << (bit % 64)), SeqCst),
        };
    }

    pub fn is_empty(&self) -> bool {
        self.0.iter().all(|word| word.load(SeqCst) == 0)
    }

    pub fn clear(&self) {
        self.0.iter().for_each(|word| word.store(0, SeqCst));
    }
}

/// One block of GPU memory.
#[repr(C)]
pub struct Record {
    /// Unique on the machine; zero in a vacant record.
    pub serial: Word,
    pub purpose: Word,
    pub gpu: Word,
    /// What it counts against the GPU's memory.
    pub charge: Word,
    /// Where its bytes are in the heap file. The length may be zero.
    pub offset: Word,
    pub len: Word,
    /// The process that made it, plus one; zero once that process has let go.
    pub owner: Word,
    /// Not zero if a descriptor was ever made for it.
    pub exported: Word,
    pub holders: Bits<{ PROCESSES / 64 }>,
}

#[repr(C)]
pub struct Table {
    /// Not zero during a change, so that the next process notices one that was cut short.
    pub changing: Word,
    pub last_serial: Word,
    /// No record from here on was ever used.
    pub records_end: Word,
    /// No record before this one is vacant.
    pub first_vacant: Word,
    /// The unused stretch of the heap that new blocks come from.
    pub gap_start: Word,
    pub gap_end: Word,
    pub processes: Bits<{ PROCESSES / 64 }>,
    pub used: [Word; GPUS],
    /// For each GPU, the GPUs to which its writes are lost.
    pub lossy: [Bits<{ GPUS / 64 }>; GPUS],
    pub records: [Record; BLOCKS],
}

impl Table {
    pub fn live(&self) -> impl Iterator<Item = (usize, &Record)> {
        let records = &self.records[..self.records_end.get() as usize];
        records.iter().enumerate().filter(|(_, record)| record.serial.get() != 0)
    }

    pub fn vacant_record(&self) -> Option<usize> {
        let start = self.first_vacant.get() as usize;
        let index = (start..BLOCKS).find(|&index| self.records[index].serial.get() == 0)?;
        self.first_vacant.set(index as u64);
        self.records_end.set(self.records_end.get().max(index as u64 + 1));
        Some(index)
    }

    /// Takes `len` bytes of the heap, moving to its widest gap when the present one is too small.
    pub fn take_heap(&self, len: u64) -> Option<u64> {
        if self.gap_end.get().saturating_sub(self.gap_start.get()) < len {
            let stored = self.live().map(|(_, record)| (record.offset.get(), record.len.get()));
            let mut taken: Vec<_> =
                stored.filter(|&(_, len)| len > 0).chain([(0, 0), (HEAP_BYTES, 0)]).collect();
            taken.sort_unstable();
            let gaps = taken.windows(2).map(|pair| (pair[0].0 + pair[0].1, pair[1].0));
            let (start, end) =
                gaps.max_by_key(|(start, end)| end - start).filter(|(start, end)| end - start >= len)?;
            self.gap_end.set(0);
            self.gap_start.set(start);
            self.gap_end.set(end);
        }
        let offset = self.gap_start.get();
        self.gap_start.set(offset + len);
        Some(offset)
    }

    pub fn recount(&self, gpus: usize) {
        self.first_vacant.set(0);
        self.used[..gpus].iter().for_each(|used| used.set(0));
        for (_, record) in self.live() {
            let used = &self.used[record.gpu.get() as usize];
            used.set(used.get() + record.charge.get());
        }
    }
}
