//! Bare driver calls. The driver checks the addresses of a copy, and a kernel that is given a bad one faults.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use anyhow::{Result, ensure};
use gpulane::cudarc::driver::{
    CudaEvent, CudaFunction, CudaStream, LaunchConfig, PushKernelArg, result, sys,
};
use gpulane::{Context, DeviceBuffer, PinnedBuffer};
use gpulane_perf::load_kernel;

use crate::board::spin_until;

/// The ways to learn that a small copy is done.
#[derive(Clone, Copy)]
pub enum Completion {
    Event,
    Synchronize,
    WriteValue,
    Kernel,
}

impl Completion {
    pub const ALL: [Self; 4] = [Self::Event, Self::Synchronize, Self::WriteValue, Self::Kernel];
}

/// GPU 0, current on this thread.
pub struct Gpu {
    pub context: Context,
    /// From `cuMemAlloc`. It lasts as long as the process.
    pub memory: u64,
    stream: Arc<CudaStream>,
    event: CudaEvent,
    word: CudaFunction,
    pieces: CudaFunction,
    ping_pong: CudaFunction,
    /// Pinned, and never freed. Its address is the same for the GPU.
    flag: &'static AtomicU32,
    ticket: Cell<u32>,
}

impl Gpu {
    pub fn open(bytes: usize) -> Result<Self> {
        let context = Context::open(0)?;
        let cuda = context.cuda()?;
        cuda.bind_to_thread()?;
        // SAFETY: the memory is new, and is only used through the driver.
        let memory = unsafe { result::malloc_sync(bytes) }?;
        // SAFETY: it has that many bytes.
        unsafe { result::memset_d8_sync(memory, 0xA7, bytes) }?;
        cuda.synchronize()?;
        let flag = Box::leak(Box::new(context.alloc_pinned::<u32>(1)?));
        Ok(Self {
            memory,
            stream: cuda.new_stream()?,
            event: cuda.new_event(None)?,
            word: load_kernel(cuda, "floor_word")?,
            pieces: load_kernel(cuda, "floor_pieces")?,
            ping_pong: load_kernel(cuda, "floor_ping_pong")?,
            // SAFETY: the word is aligned, leaked, and reached in no other way by the CPU.
            flag: unsafe { AtomicU32::from_ptr(flag.as_mut_ptr()) },
            ticket: Cell::new(0),
            context,
        })
    }

    pub fn export(&self) -> Result<[u8; 64]> {
        let mut handle = sys::CUipcMemHandle { reserved: [0; 64] };
        // SAFETY: the driver fills the handle.
        unsafe { sys::cuIpcGetMemHandle(&mut handle, self.memory) }.result()?;
        Ok(handle.reserved.map(|byte| byte.to_ne_bytes()[0]))
    }

    pub fn import(&self, handle: [u8; 64]) -> Result<u64> {
        let handle =
            sys::CUipcMemHandle { reserved: handle.map(|byte| std::ffi::c_char::from_ne_bytes([byte])) };
        let (mut address, flags) = (0, sys::CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32);
        // SAFETY: the driver checks the handle and fills the address.
        unsafe { sys::cuIpcOpenMemHandle_v2(&mut address, handle, flags) }.result()?;
        Ok(address)
    }

    pub fn close(&self, imported: u64) -> Result<()> {
        // SAFETY: nothing on the host points into GPU memory.
        Ok(unsafe { sys::cuIpcCloseMemHandle(imported) }.result()?)
    }

    pub fn copy(&self, to: u64, from: u64, bytes: usize) -> Result<()> {
        // SAFETY: both are GPU memory, which no Rust value lives in.
        Ok(unsafe { result::memcpy_dtod_async(to, from, bytes, self.stream.cu_stream()) }?)
    }

    /// Polls an event until the stream is idle.
    pub fn wait(&self) -> Result<()> {
        // SAFETY: the event and the stream are alive.
        unsafe { result::event::record(self.event.cu_event(), self.stream.cu_stream()) }?;
        // SAFETY: as above.
        spin_until(|| match unsafe { sys::cuEventQuery(self.event.cu_event()) } {
            sys::CUresult::CUDA_ERROR_NOT_READY => Ok(None),
            status => Ok(Some(status.result()?)),
        })
    }

    pub fn copy_and_wait(&self, to: u64, from: u64, bytes: usize) -> Result<()> {
        self.copy(to, from, bytes).and_then(|()| self.wait())
    }

    /// Copies 8 bytes, and waits.
    pub fn word(&self, to: u64, from: u64, completion: Completion) -> Result<()> {
        let (stream, flag, ticket) =
            (self.stream.cu_stream(), self.flag.as_ptr() as u64, self.ticket.get() + 1);
        self.ticket.set(ticket);
        match completion {
            Completion::Event => return self.copy_and_wait(to, from, 8),
            Completion::Synchronize => {
                self.copy(to, from, 8)?;
                // SAFETY: the stream is alive.
                return Ok(unsafe { result::stream::synchronize(stream) }?);
            }
            Completion::WriteValue => {
                self.copy(to, from, 8)?;
                // SAFETY: the flag is pinned, and is read atomically.
                unsafe { sys::cuStreamWriteValue32_v2(stream, flag, ticket, 0) }.result()?;
            }
            Completion::Kernel => {
                let mut launch = self.stream.launch_builder(&self.word);
                // SAFETY: these are the kernel's parameters, and the only host memory that it writes is the flag.
                unsafe { launch.arg(&to).arg(&from).arg(&flag).arg(&ticket).launch(shape(1, 1)) }?;
            }
        }
        spin_until(|| Ok((self.flag.load(Ordering::Acquire) == ticket).then_some(())))
    }

    /// Copies the pieces, given as destination and source, with one kernel, and waits.
    pub fn pieces(&self, list: &PinnedBuffer<[u64; 2]>, piece_bytes: usize) -> Result<()> {
        let (address, piece_bytes) = (list.as_ptr() as u64, piece_bytes as u32);
        let mut launch = self.stream.launch_builder(&self.pieces);
        // SAFETY: these are the kernel's parameters, and the list outlives it.
        unsafe { launch.arg(&address).arg(&piece_bytes).launch(shape(list.len() as u32, 256)) }?;
        self.wait()
    }

    /// Has two blocks of a kernel put and signal back and forth, and waits. `memory` has 512 bytes, and began as zeros.
    pub fn ping_pong(&self, memory: &mut DeviceBuffer<u32>, done: u32, rounds: u32) -> Result<()> {
        let mut launch = self.stream.launch_builder(&self.ping_pong);
        // SAFETY: these are the kernel's parameters, and the buffer has the bytes that it uses.
        unsafe { launch.arg(&mut *memory).arg(&done).arg(&rounds).launch(shape(2, 1)) }?;
        ensure!(
            self.stream.clone_dtoh(memory)?[32] == 2 * (done + rounds),
            "the kernel's ping-pong timed out"
        );
        Ok(())
    }

    pub fn download(&self, into: &mut PinnedBuffer<u8>) -> Result<()> {
        // SAFETY: the buffer stays borrowed until the copy is done.
        unsafe { result::memcpy_dtoh_async(into, self.memory, self.stream.cu_stream()) }?;
        self.wait()
    }
}

fn shape(blocks: u32, threads: u32) -> LaunchConfig {
    LaunchConfig { grid_dim: (blocks, 1, 1), block_dim: (threads, 1, 1), shared_mem_bytes: 0 }
}
