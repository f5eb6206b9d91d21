//! Twins of the calls of `gpulane_device.cuh`. They use the same memory as those do, so the host sees no difference.

use std::mem::offset_of;
use std::sync::atomic::{Ordering, fence};
use std::time::{Duration, Instant};

use bytemuck::Pod;
use parking_lot::Mutex;
use zerocopy::FromBytes;

use super::Launch;
use crate::cuda::plan_abi::{
    BoardWords, Command, PlanState, RawHandle, SLOT_BYTES, SLOTS, WindowMapping, code,
};
use crate::{Error, Result, Rights};

/// Stands for the GPU's atomics, between the twins of several streams.
static ATOMICS: Mutex<()> = Mutex::new(());

/// The header's `gpulane::Status`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the header describes them")]
pub enum Status {
    Ok,
    PeerLost,
    Timeout,
    OutOfBounds,
    NoRight,
    Revoked,
    Misaligned,
    Failed,
}

/// The header's `gpulane::Window`, from [`Launch::window`]. One call stands for that of a thread, a warp or a block.
///
/// Each gives the status that the kernel would get. An error means that the kernel would fault.
pub struct Window<'a> {
    launch: &'a Launch<'a>,
    at: u64,
    state: PlanState,
    mapping: WindowMapping,
    index: u32,
}

/// Why a call has ended early.
enum Stop {
    Code(u32),
    Fault(Error),
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::Fault(error)
    }
}

impl Launch<'_> {
    /// What `handle.window(index)` gives, where `handle` is the argument numbered `arg`.
    pub fn window(&self, arg: usize, index: u32) -> Result<Window<'_>> {
        let handle: RawHandle = zerocopy::transmute!(self.arg::<[u64; 3]>(arg)?);
        let mut state: PlanState = self.read_struct(handle.state)?;
        let mapping = if index < handle.count {
            self.read_struct(handle.mappings + u64::from(index) * size_of::<WindowMapping>() as u64)?
        } else {
            state.failed = code::OUT_OF_BOUNDS;
            WindowMapping::default()
        };
        Ok(Window { launch: self, at: handle.state, state, mapping, index })
    }

    fn read_struct<T: FromBytes>(&self, address: u64) -> Result<T> {
        Ok(T::read_from_bytes(&self.read::<u8>(address, size_of::<T>())?).expect("it has that size"))
    }
}

impl Window<'_> {
    /// Writes `items` at the byte `offset`.
    pub fn put<T: Pod>(&self, offset: u64, items: &[T]) -> Result<Status> {
        let bytes: &[u8] = bytemuck::cast_slice(items);
        self.call(|| match self.check(offset, bytes.len(), Rights::WRITE, 1)? {
            Some(address) => Ok(self.launch.write(address, bytes)?),
            None => {
                (offset..).step_by(SLOT_BYTES).zip(bytes.chunks(SLOT_BYTES)).try_for_each(|(offset, part)| {
                    self.delegate(Command::PUT, offset, part.len() as u64, part, &mut [])
                })
            }
        })
    }

    /// Fills `items` from the byte `offset`.
    pub fn get<T: Pod>(&self, items: &mut [T], offset: u64) -> Result<Status> {
        let bytes: &mut [u8] = bytemuck::cast_slice_mut(items);
        self.call(|| match self.check(offset, bytes.len(), Rights::READ, 1)? {
            Some(address) => {
                Ok(self.launch.read(address, bytes.len()).map(|read| bytes.copy_from_slice(&read))?)
            }
            None => (offset..).step_by(SLOT_BYTES).zip(bytes.chunks_mut(SLOT_BYTES)).try_for_each(
                |(offset, part)| self.delegate(Command::GET, offset, part.len() as u64, &[], part),
            ),
        })
    }

    /// Stores `value` in the word at `offset`, after the earlier puts.
    pub fn signal(&self, offset: u64, value: u64) -> Result<Status> {
        self.call(|| match self.check(offset, size_of::<u64>(), Rights::READ_WRITE, 8)? {
            Some(address) => Ok(self.store(address, value)?),
            None => self.delegate(Command::SIGNAL, offset, value, &[], &mut []),
        })
    }

    /// A [`put`](Self::put), and then a [`signal`](Self::signal).
    pub fn put_signal<T: Pod>(
        &self,
        offset: u64,
        items: &[T],
        signal_offset: u64,
        value: u64,
    ) -> Result<Status> {
        match self.put(offset, items)? {
            Status::Ok => self.signal(signal_offset, value),
            failure => Ok(failure),
        }
    }

    /// Waits until the `u64` at the address `word` is at least `value`.
    pub fn wait(&self, word: u64, value: u64) -> Result<Status> {
        self.call(|| self.reach(word, value, self.mapping.gone))
    }

    /// Waits until the earlier puts and signals are in the window.
    pub fn flush(&self) -> Result<Status> {
        self.call(|| match self.mapping.base {
            0 => self.served(self.load(self.at + offset_of!(PlanState, tickets) as u64)?),
            _ => Ok(()),
        })
    }

    /// The address of `len` bytes at `offset`, for [`Launch::read`] or [`Launch::write`]. `None` where the header's is null.
    pub fn ptr(&self, offset: u64, len: usize, needed: Rights) -> Option<u64> {
        self.check(offset, len, needed, 1).ok().flatten().filter(|_| self.state.failed == 0)
    }

    /// Its size in bytes.
    pub fn size(&self) -> u64 {
        self.mapping.len
    }

    fn call(&self, work: impl FnOnce() -> Result<(), Stop>) -> Result<Status> {
        let code = match if self.state.failed == 0 { work() } else { Err(Stop::Code(self.state.failed)) } {
            Ok(()) => return Ok(Status::Ok),
            Err(Stop::Fault(error)) => return Err(error),
            Err(Stop::Code(code)) => code,
        };
        let _atomically = ATOMICS.lock();
        for failed in [self.at, self.state.board] {
            if self.load::<u32>(failed)? == 0 {
                self.store(failed, code)?;
            }
        }
        Ok(match code & 0xff {
            code::PEER_LOST => Status::PeerLost,
            code::TIMED_OUT => Status::Timeout,
            code::OUT_OF_BOUNDS => Status::OutOfBounds,
            code::NO_RIGHT => Status::NoRight,
            code::REVOKED => Status::Revoked,
            code::MISALIGNED => Status::Misaligned,
            _ => Status::Failed,
        })
    }

    /// The address of those bytes, if the window is mapped.
    fn check(&self, offset: u64, len: usize, needed: Rights, alignment: u64) -> Result<Option<u64>, Stop> {
        let WindowMapping { base, len: size, rights, closed, .. } = self.mapping;
        Err(Stop::Code(match () {
            () if closed != 0 => closed,
            () if offset.saturating_add(len as u64) > size => code::OUT_OF_BOUNDS,
            () if !Rights(rights as u8).contains(needed) => code::NO_RIGHT,
            () if base != 0 && !(base + offset).is_multiple_of(alignment) => code::MISALIGNED,
            () => return Ok((base != 0).then_some(base + offset)),
        }))
    }

    fn load<T: Pod>(&self, address: u64) -> Result<T> {
        self.launch.read::<T>(address, 1).map(|word| word[0]).inspect(|_| fence(Ordering::SeqCst))
    }

    fn store<T: Pod>(&self, address: u64, value: T) -> Result<()> {
        fence(Ordering::SeqCst);
        self.launch.write(address, &[value])
    }

    fn reach(&self, word: u64, value: u64, gone: u64) -> Result<(), Stop> {
        let start = Instant::now();
        loop {
            let late =
                if start.elapsed().as_nanos() > self.state.timeout_ns.into() { code::TIMED_OUT } else { 0 };
            let codes = [self.load(self.state.board)?, if gone == 0 { 0 } else { self.load(gone)? }, late];
            if self.load::<u64>(word)? >= value {
                return Ok(());
            } else if let Some(code) = codes.into_iter().find(|&code| code != 0) {
                return Err(Stop::Code(code));
            }
            std::thread::sleep((start.elapsed() / 8).min(Duration::from_millis(1)));
        }
    }

    fn served(&self, count: u64) -> Result<(), Stop> {
        self.reach(self.state.board + offset_of!(BoardWords, served) as u64, count, 0)
    }

    fn delegate(
        &self,
        operation: u32,
        offset: u64,
        value: u64,
        put: &[u8],
        get: &mut [u8],
    ) -> Result<(), Stop> {
        let (tickets, atomically) = (self.at + offset_of!(PlanState, tickets) as u64, ATOMICS.lock());
        let ticket: u64 = self.load(tickets)?;
        self.store(tickets, ticket + 1)?;
        drop(atomically);
        let (index, lap) = (ticket % SLOTS as u64, ticket / SLOTS as u64);
        let (turn, slot) = (
            self.at + offset_of!(PlanState, turns) as u64 + 8 * index,
            self.state.slots + index * SLOT_BYTES as u64,
        );
        self.served((ticket + 1).saturating_sub(SLOTS as u64))?;
        self.reach(turn, lap, 0)?;
        self.launch.write(slot, put)?;
        let command = self.state.commands + index * size_of::<Command>() as u64;
        self.launch.write(command + offset_of!(Command, offset) as u64, &[offset, value])?;
        self.launch.write(command + offset_of!(Command, operation) as u64, &[operation, self.index])?;
        self.store(command, ticket + 1)?;
        if operation == Command::GET {
            self.served(ticket + 1)?;
            get.copy_from_slice(&self.launch.read(slot, get.len())?);
        }
        Ok(self.store(turn, lap + 1)?)
    }
}

opaque_debug!(Window<'_>);
