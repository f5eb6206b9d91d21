//! Names: of errors, and of functions by CUDA version. And the one way into the driver that is not published.

use std::ffi::{CStr, CString, c_char, c_void};
use std::sync::LazyLock;

use gpulane_abi::error::{Error, describe, ensure};
use gpulane_abi::pointers::{Out, Text};
use gpulane_abi::versions::{Status, resolve};

use crate::report;

/// The path of the file that has this code.
fn file_of(address: *const c_void) -> Option<&'static CStr> {
    // SAFETY: it only fills the structure, whose name lasts as long as the file is loaded.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        (libc::dladdr(address, &mut info) != 0 && !info.dli_fname.is_null())
            .then(|| CStr::from_ptr(info.dli_fname))
    }
}

fn own_file() -> Option<&'static CStr> {
    file_of(own_file as *const c_void)
}

fn find(symbol: &str, per_thread: bool) -> Option<usize> {
    static LIBRARY: LazyLock<usize> = LazyLock::new(|| {
        // SAFETY: it is loaded already, so nothing runs.
        own_file()
            .map_or(0, |path| unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) }
                as usize)
    });
    let suffixes = if per_thread { &["_ptsz", "_ptds", ""][..] } else { &[""] };
    let is_drivers = symbol.strip_prefix("cu").is_some_and(|rest| rest.starts_with(char::is_uppercase));
    suffixes.iter().filter(|_| is_drivers).find_map(|suffix| {
        let name = CString::new(format!("{symbol}{suffix}")).ok()?;
        // SAFETY: only the address is taken.
        Some(unsafe { libc::dlsym(*LIBRARY as _, name.as_ptr()) } as usize).filter(|&address| address != 0)
    })
}

/// The name of the file whose code has called this library.
fn caller() -> String {
    let mut frames = [std::ptr::null_mut(); 32];
    // SAFETY: the array has that many places.
    let count = unsafe { libc::backtrace(frames.as_mut_ptr(), frames.len() as i32) };
    let mut files = frames[..count as usize].iter().filter_map(|&frame| file_of(frame));
    let path =
        files.find(|&file| Some(file) != own_file()).map_or("this program".into(), CStr::to_string_lossy);
    path.rsplit('/').next().unwrap_or_default().into()
}

/// What to do about a file that has asked for a private table, unless it works without one.
fn advice(file: &str) -> Option<&'static str> {
    let is = |names: &str| names.split(' ').any(|name| file.starts_with(&format!("lib{name}")));
    Some(match () {
        () if is("nvrtc nvJitLink nvvm") => return None,
        () if is("cudnn") => "in PyTorch, set torch.backends.cudnn.enabled = False",
        () if is("cudart cublas") => "load it by its name, not by its path",
        () if is("cufft curand cusolver cusparse nccl nvshmem cupti cufile npp nvjpeg") => {
            "gpulane has no replacement for that library"
        }
        () => "rebuild it with `nvcc -cudart shared`",
    })
}

driver! {
    fn cuGetErrorName(code: u32, name: Out<*const c_char>) {
        name.set(std::ptr::null())?;
        name.set(describe(code).ok_or(Error::INVALID_VALUE)?.name.as_ptr())
    }

    fn cuGetErrorString(code: u32, text: Out<*const c_char>) {
        // A server's driver may have codes that are not listed, and programs print this text unchecked.
        text.set(describe(code).map_or(c"an error that gpulane has no text for", |names| names.text).as_ptr())
    }

    fn cuGetProcAddress_v2(name: Text, function: Out<usize>, version: i32, flags: u64, status: Out<u32>) {
        let (address, found) = resolve(name.get()?, version, flags, find)?;
        status.set_optional(found as u32);
        function.set(address)
    }

    fn cuGetProcAddress(name: Text, function: Out<usize>, version: i32, flags: u64) {
        let status = Out::collect(|status| cuGetProcAddress_v2(name, function, version, flags, status))?;
        ensure(status == Status::Found as u32, Error::NOT_FOUND)
    }

    fn cuGetExportTable(table: Out<usize>) {
        table.set_optional(0);
        let file = caller();
        if let Some(advice) = advice(&file) {
            report::say_once(format!(
                "{file} cannot use remote GPUs: it has NVIDIA's runtime built in, which needs the private tables \
                 of NVIDIA's driver; {advice}"
            ));
        }
        Err(Error::NOT_SUPPORTED)
    }
}
