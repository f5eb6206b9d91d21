//! What a twin sees of its launch: the shape, the parameters and checked memory.

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::{Duration, Instant};

use bytemuck::AnyBitPattern;

use crate::abi::rights;
use crate::context::Context;
use crate::driver::Driver;
use crate::error::{Error, Result, ensure};
use crate::memory::{Mapping, Region};

/// Each access is checked as the GPU would check it. A range outside an allocation, or one that this
/// context has no right to, is error 700; a misaligned word is error 716.
pub struct Launch {
    pub grid: [u32; 3],
    pub block: [u32; 3],
    params: Vec<Vec<u8>>,
    driver: &'static Driver,
    context: &'static Context,
    /// Keep the pointers that were handed out valid until the kernel ends.
    touched: RefCell<Vec<Arc<Region>>>,
    sinks: RefCell<Vec<Mapping>>,
}

impl Launch {
    pub fn new(
        driver: &'static Driver,
        context: &'static Context,
        [grid, block]: [[u32; 3]; 2],
        params: Vec<Vec<u8>>,
    ) -> Self {
        Self { grid, block, params, driver, context, touched: RefCell::default(), sinks: RefCell::default() }
    }

    /// How many threads the grid has.
    pub fn threads(&self) -> u64 {
        self.grid.iter().chain(&self.block).fold(1, |product, &side| product.saturating_mul(side.into()))
    }

    /// A parameter as it was at the launch. A pointer is a `u64`.
    ///
    /// # Panics
    /// If the twin did not declare a parameter of that size there.
    pub fn param<T: AnyBitPattern>(&self, index: usize) -> T {
        bytemuck::pod_read_unaligned(self.param_bytes(index))
    }

    pub fn params(&self) -> &[Vec<u8>] {
        &self.params
    }

    pub fn param_bytes(&self, index: usize) -> &[u8] {
        &self.params[index]
    }

    /// Fails once the context has faulted. A twin that waits or loops must call it.
    pub fn check(&self) -> Result {
        self.context.check()
    }

    /// Leaves the core to others for a moment, in a wait that began at `since`. It fails as [`check`](Self::check) does.
    pub fn pause(&self, since: Instant) -> Result {
        std::thread::sleep((since.elapsed() / 8).min(Duration::from_millis(1)));
        self.check()
    }

    fn translate(&self, address: u64, len: u64, needed: u32) -> Result<*mut u8> {
        if len == 0 {
            return Ok(std::ptr::dangling_mut::<u128>().cast());
        }
        let allowed = |region: &Region| region.kernel_rights(self.context) & needed == needed;
        let span = self.driver.space.span(address, len, allowed).ok_or(Error::ILLEGAL_ADDRESS)?;
        if span.region.loses_writes_from(self.driver, self.context.gpu) && needed == rights::READ_WRITE {
            let sink = Mapping::private(len)?;
            let pointer = sink.address() as *mut u8;
            self.sinks.borrow_mut().push(sink);
            return Ok(pointer);
        }
        let mut touched = self.touched.borrow_mut();
        // A twin mostly goes back and forth between a few buffers.
        if !touched.iter().rev().take(4).any(|region| Arc::ptr_eq(region, &span.region)) {
            touched.push(span.region);
        }
        Ok(span.host as *mut u8)
    }

    /// A host pointer to `len` bytes, valid until the twin returns.
    pub fn readable(&self, address: u64, len: u64) -> Result<*const u8> {
        self.translate(address, len, rights::READ).map(<*mut u8>::cast_const)
    }

    /// A host pointer to `len` bytes, valid until the twin returns.
    pub fn writable(&self, address: u64, len: u64) -> Result<*mut u8> {
        self.translate(address, len, rights::READ_WRITE)
    }

    pub fn copy(&self, destination: u64, source: u64, len: u64) -> Result {
        let (destination, source) = (self.writable(destination, len)?, self.readable(source, len)?);
        // SAFETY: both ranges were just checked.
        unsafe { destination.copy_from(source, len as usize) };
        Ok(())
    }

    pub fn load<T: AnyBitPattern>(&self, address: u64) -> Result<T> {
        aligned::<T>(address)?;
        // SAFETY: the range is checked, and any bytes make a `T`.
        Ok(unsafe { self.readable(address, size_of::<T>() as u64)?.cast::<T>().read_volatile() })
    }

    pub fn store<T: Copy>(&self, address: u64, value: T) -> Result {
        aligned::<T>(address)?;
        // SAFETY: the range is checked and aligned.
        unsafe { self.writable(address, size_of::<T>() as u64)?.cast::<T>().write_volatile(value) };
        Ok(())
    }

    /// Replaces each of `count` elements by a function of its index and its old value.
    pub fn update<T: AnyBitPattern>(
        &self,
        address: u64,
        count: u64,
        mut new: impl FnMut(u64, T) -> T,
    ) -> Result {
        aligned::<T>(address)?;
        let len = count.checked_mul(size_of::<T>() as u64).ok_or(Error::ILLEGAL_ADDRESS)?;
        let elements = self.writable(address, len)?.cast::<T>();
        for index in 0..count {
            // SAFETY: the range is checked and aligned, and any bytes make a `T`.
            unsafe {
                let element = elements.add(index as usize);
                element.write(new(index, element.read()));
            }
        }
        Ok(())
    }

    pub fn atomic_u32(&self, address: u64) -> Result<&AtomicU32> {
        aligned::<AtomicU32>(address)?;
        // SAFETY: checked, aligned, and mapped for as long as `self` lives.
        Ok(unsafe { AtomicU32::from_ptr(self.writable(address, 4)?.cast()) })
    }

    pub fn atomic_u64(&self, address: u64) -> Result<&AtomicU64> {
        aligned::<AtomicU64>(address)?;
        // SAFETY: checked, aligned, and mapped for as long as `self` lives.
        Ok(unsafe { AtomicU64::from_ptr(self.writable(address, 8)?.cast()) })
    }
}

/// A host address is aligned as its device address is, since both kinds of region start on 512 bytes.
fn aligned<T>(address: u64) -> Result {
    ensure(address.is_multiple_of(align_of::<T>() as u64), Error::MISALIGNED_ADDRESS)
}
