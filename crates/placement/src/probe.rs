//! Lists the GPUs that CUDA would show a process, without starting CUDA in this one.
//!
//! The driver reads `CUDA_VISIBLE_DEVICES` once, and only it knows what the variable means and in
//! which order it puts the GPUs. So a child process starts it and reports.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::io::{self, BufRead, BufReader, Write};
use std::ptr::NonNull;

use crate::Gpu;
use crate::spec::Identity;

/// Finds a function of libcuda, which has not been started in this process.
#[derive(Clone, Copy)]
pub struct Driver(fn(&CStr) -> Option<NonNull<c_void>>);

/// Variables to set, or with `None` to remove, before the driver starts.
pub(crate) type Changes<'a> = &'a [(&'a str, Option<&'a str>)];

/// Gives the `CUresult` of a failure.
macro_rules! call {
    ($driver:expr, $name:literal, $($argument:expr => $type:ty),*) => {{
        const SYMBOL_NOT_FOUND: u32 = 302;
        let address = ($driver.0)($name).ok_or(SYMBOL_NOT_FOUND)?;
        // SAFETY: the type is that of the function in cuda.h, and `Driver::new` has the promise that this is it.
        let function = unsafe { std::mem::transmute::<NonNull<c_void>, extern "C" fn($($type),*) -> u32>(address) };
        match function($($argument),*) {
            0 => Ok(()),
            code => Err(code),
        }
    }};
}

impl Driver {
    /// # Safety
    /// `find` gives libcuda's function of that name, or nothing.
    pub unsafe fn new(find: fn(&CStr) -> Option<NonNull<c_void>>) -> Self {
        Self(find)
    }

    /// In CUDA's order.
    pub(crate) fn gpus_with(self, changes: Changes) -> io::Result<Vec<Gpu>> {
        let (reader, mut writer) = io::pipe()?;
        // SAFETY: the child uses the allocator and the loader, which glibc makes safe after a fork, and a
        // driver that has not started.
        let child = unsafe { libc::fork() };
        if child == 0 {
            changes.iter().for_each(|&(name, value)| change(name, value));
            let line = self.list().unwrap_or_else(|code| format!("!{code}"));
            let _ = writeln!(writer, "{line}");
            // SAFETY: ends the child without running the program's exit handlers.
            unsafe { libc::_exit(0) };
        }
        if child < 0 {
            return Err(io::Error::last_os_error());
        }
        drop(writer);
        // One line, not all there is: a process that another thread forks meanwhile keeps the pipe open.
        let mut line = String::new();
        let read = BufReader::new(reader).read_line(&mut line);
        // SAFETY: no status is asked for. If the program has reaped the child itself, this only fails.
        while unsafe { libc::waitpid(child, std::ptr::null_mut(), 0) } < 0
            && io::Error::last_os_error().kind() == io::ErrorKind::Interrupted
        {}
        read?;
        if let Some(code) = line.strip_prefix('!') {
            return Err(io::Error::other(format!("CUDA does not start: error {}", code.trim())));
        }
        let gpus = line
            .strip_suffix('\n')
            .and_then(|line| line.split_terminator('\t').enumerate().map(parse).collect());
        gpus.ok_or_else(|| io::Error::other("the process that lists the GPUs died"))
    }

    /// `UUID DOMAIN BUS DEVICE NAME` and a tab for each GPU.
    fn list(self) -> Result<String, u32> {
        const NO_DEVICE: u32 = 100;
        match call!(self, c"cuInit", 0 => u32) {
            Err(NO_DEVICE) => return Ok(String::new()),
            other => other?,
        }
        let mut count = 0;
        call!(self, c"cuDeviceGetCount", &mut count => &mut c_int)?;
        (0..count).map(|ordinal| self.describe(ordinal)).collect()
    }

    fn describe(self, ordinal: c_int) -> Result<String, u32> {
        /// The `CUdevice_attribute`s of the PCI domain, bus and device.
        const PCI_ADDRESS: [u32; 3] = [50, 33, 34];
        /// The size of `cudaDeviceProp::name`.
        const NAME_BYTES: usize = 256;
        let (mut device, mut uuid, mut address, mut name) = (0, [0; 16], [0; 3], [0; NAME_BYTES]);
        call!(self, c"cuDeviceGet", &mut device => &mut c_int, ordinal => c_int)?;
        call!(self, c"cuDeviceGetUuid_v2", &mut uuid => &mut [u8; 16], device => c_int)?;
        for (value, attribute) in address.iter_mut().zip(PCI_ADDRESS) {
            call!(self, c"cuDeviceGetAttribute", value => &mut u32, attribute => u32, device => c_int)?;
        }
        let length = NAME_BYTES as c_int - 1;
        call!(self, c"cuDeviceGetName", name.as_mut_ptr() => *mut c_char, length => c_int, device => c_int)?;
        // SAFETY: the last byte is still zero.
        let name = unsafe { CStr::from_ptr(name.as_ptr()) }.to_string_lossy();
        let [domain, bus, slot] = address;
        Ok(format!("{} {domain} {bus} {slot} {name}\t", u128::from_be_bytes(uuid)))
    }
}

/// Not through `std::env`, whose lock another thread may have held at the fork.
fn change(name: &str, value: Option<&str>) {
    let c_string = |text| CString::new(text).unwrap_or_default();
    // SAFETY: the child has one thread, and all are C strings.
    unsafe {
        match value {
            Some(value) => libc::setenv(c_string(name).as_ptr(), c_string(value).as_ptr(), 1),
            None => libc::unsetenv(c_string(name).as_ptr()),
        }
    };
}

fn parse((ordinal, text): (usize, &str)) -> Option<Gpu> {
    let [uuid, domain, bus, device, name] = text.splitn(5, ' ').collect::<Vec<_>>().try_into().ok()?;
    let bus_id = (domain.parse().ok()?, bus.parse().ok()?, device.parse().ok()?);
    Some(Gpu {
        ordinal,
        name: name.into(),
        identity: Identity { uuid: uuid.parse::<u128>().ok()?.to_be_bytes(), bus_id },
    })
}
