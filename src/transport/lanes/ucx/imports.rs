//! Calls that UCX makes unsafely, redirected to safer replacements.
//!
//! UCX sets close-on-exec on few descriptors, opens some on a thread of its own, and has no setting for either. It also
//! crashes after `accept` has failed for lack of descriptors, and when it uses a cache that it does not have. So its
//! libraries' import tables are pointed at the functions below. That is one aligned store for each, in UCX's own data:
//! no code changes, and no other library is affected.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use libc::{dl_phdr_info, sockaddr, socklen_t};
use libloading::os::unix::Library;
use rustix::mm::{MprotectFlags, mprotect};

/// A function of each library whose imports are redirected: libucs, libuct and libucp.
const LANDMARKS: [&str; 3] = ["ucs_status_string", "uct_query_components", "ucp_get_version"];

type OnInvalidated = unsafe extern "C" fn(*mut c_void);
type Invalidate = unsafe extern "C" fn(*mut c_void, *mut c_void, OnInvalidated, *mut c_void);

/// UCX's own `ucs_rcache_region_invalidate`, if it needs a replacement.
static INVALIDATE: OnceLock<Invalidate> = OnceLock::new();

// SAFETY, for each replacement: UCX passes the arguments of the function that it stands for.

unsafe extern "C" fn socket(domain: c_int, kind: c_int, protocol: c_int) -> c_int {
    // SAFETY: see above.
    unsafe { libc::socket(domain, kind | libc::SOCK_CLOEXEC, protocol) }
}

/// Without a descriptor, the peer stays in the kernel's queue until there is one.
unsafe extern "C" fn accept(listener: c_int, address: *mut sockaddr, len: *mut socklen_t) -> c_int {
    // SAFETY: see above. The location of errno is this thread's.
    unsafe {
        let (accepted, errno) =
            (libc::accept4(listener, address, len, libc::SOCK_CLOEXEC), libc::__errno_location());
        if accepted < 0 && matches!(*errno, libc::EMFILE | libc::ENFILE | libc::ENOBUFS | libc::ENOMEM) {
            // UCX's thread comes straight back.
            std::thread::sleep(Duration::from_millis(1));
            *errno = libc::EAGAIN;
        }
        accepted
    }
}

unsafe extern "C" fn pipe(ends: *mut c_int) -> c_int {
    // SAFETY: see above.
    unsafe { libc::pipe2(ends, libc::O_CLOEXEC) }
}

unsafe extern "C" fn epoll_create(_size: c_int) -> c_int {
    // SAFETY: see above.
    unsafe { libc::epoll_create1(libc::EPOLL_CLOEXEC) }
}

unsafe extern "C" fn eventfd(value: c_uint, flags: c_int) -> c_int {
    // SAFETY: see above.
    unsafe { libc::eventfd(value, flags | libc::EFD_CLOEXEC) }
}

unsafe extern "C" fn timerfd_create(clock: c_int, flags: c_int) -> c_int {
    // SAFETY: see above.
    unsafe { libc::timerfd_create(clock, flags | libc::TFD_CLOEXEC) }
}

/// Linux passes a variadic integer as it does a named one. `mode` is ignored unless the caller had to give it.
unsafe extern "C" fn open(path: *const c_char, flags: c_int, mode: c_uint) -> c_int {
    // SAFETY: see above.
    unsafe { libc::open(path, flags | libc::O_CLOEXEC, mode) }
}

/// When an endpoint fails during a rendezvous, UCX before 1.22 takes the buffer out of its registration cache even if
/// it has none (openucx/ucx issue 11467). Its caller then deregisters the buffer at once, and `done` only schedules the
/// request's end for the next progress.
unsafe extern "C" fn invalidate(
    cache: *mut c_void,
    region: *mut c_void,
    done: OnInvalidated,
    request: *mut c_void,
) {
    // SAFETY: see above.
    unsafe {
        match INVALIDATE.get().filter(|_| !cache.is_null()) {
            Some(original) => original(cache, region, done, request),
            None => done(request),
        }
    }
}

fn replacement(name: &[u8]) -> Option<*const ()> {
    Some(match name {
        b"socket" => socket as _,
        b"accept" => accept as _,
        b"pipe" => pipe as _,
        b"epoll_create" => epoll_create as _,
        b"eventfd" => eventfd as _,
        b"timerfd_create" => timerfd_create as _,
        b"open" | b"open64" => open as _,
        b"ucs_rcache_region_invalidate" if INVALIDATE.get().is_some() => invalidate as _,
        _ => return None,
    })
}

/// Tags of ELF's dynamic section.
mod tag {
    pub const END: usize = 0;
    pub const STRINGS: usize = 5;
    pub const SYMBOLS: usize = 6;
    /// Where a table of relocations is, and its size: those of calls, and those of data, which -fno-plt uses for calls.
    pub const RELOCATIONS: [(usize, usize); 2] = [(23, 2), (7, 8)];
}

/// `Elf64_Rela`.
#[repr(C)]
struct Relocation {
    offset: usize,
    info: u64,
    addend: i64,
}

/// # Safety
/// `ucp` is libucp of this version, and is never unloaded.
pub(super) unsafe fn redirect(ucp: &Library, version: (u32, u32)) {
    // SAFETY: the type is that of rcache.h in these versions, and libucp keeps the other libraries loaded.
    unsafe {
        if version < (1, 22)
            && let Ok(original) = ucp.get::<Invalidate>("ucs_rcache_region_invalidate")
        {
            INVALIDATE.get_or_init(|| *original);
        }
        LANDMARKS.iter().flat_map(|name| ucp.get(*name)).for_each(|function| redirect_library_of(*function));
    }
}

/// # Safety
/// `function` is in one of UCX's libraries, which is never unloaded.
unsafe fn redirect_library_of(function: *const c_void) {
    unsafe extern "C" fn visit(library: *mut dl_phdr_info, _size: usize, function: *mut c_void) -> c_int {
        // SAFETY: the loader describes a loaded library, and our caller vouches for the one that matches.
        unsafe {
            let found =
                segments(&*library, libc::PT_LOAD).any(|segment| segment.contains(&(function as usize)));
            found.then(|| rewrite(&*library)).is_some().into()
        }
    }
    if cfg!(target_pointer_width = "64") {
        // SAFETY: `visit` takes what it is given.
        unsafe { libc::dl_iterate_phdr(Some(visit), function.cast_mut()) };
    }
}

fn segments(library: &dl_phdr_info, kind: u32) -> impl Iterator<Item = std::ops::Range<usize>> {
    // SAFETY: the loader lists this many headers.
    let headers = unsafe { std::slice::from_raw_parts(library.dlpi_phdr, library.dlpi_phnum.into()) };
    headers.iter().filter(move |header| header.p_type == kind).map(|header| {
        let start = (library.dlpi_addr + header.p_vaddr) as usize;
        start..start + header.p_memsz as usize
    })
}

/// # Safety
/// It is one of UCX's libraries, and is never unloaded.
unsafe fn rewrite(library: &dl_phdr_info) -> Option<()> {
    let (base, dynamic) = (library.dlpi_addr as usize, segments(library, libc::PT_DYNAMIC).next()?);
    // SAFETY: the section is pairs of a tag and a value.
    let entries: &[[usize; 2]] =
        unsafe { std::slice::from_raw_parts(dynamic.start as _, dynamic.len() / 16) };
    let value =
        |tag| entries.iter().take_while(|it| it[0] != tag::END).find(|it| it[0] == tag).map(|it| it[1]);
    // glibc has added the base to these addresses, and musl has not.
    let address = |tag| value(tag).map(|at| if at < base { base + at } else { at });
    let (symbols, strings) = (address(tag::SYMBOLS)? as *const libc::Elf64_Sym, address(tag::STRINGS)?);
    // The loader makes the whole pages of this segment read-only once it has filled them.
    let page = rustix::param::page_size();
    let sealed = segments(library, libc::PT_GNU_RELRO).next().unwrap_or_default();
    let sealed = sealed.start / page * page..sealed.end / page * page;
    for (table, size) in tag::RELOCATIONS.iter().filter_map(|&(at, size)| address(at).zip(value(size))) {
        // SAFETY: the loader has used these tables in the same way. A relocation that names a function and adds nothing
        // fills a word with its address, and the replacement has the same signature.
        unsafe {
            for relocation in
                std::slice::from_raw_parts(table as *const Relocation, size / size_of::<Relocation>())
            {
                let name = strings + (*symbols.add((relocation.info >> 32) as usize)).st_name as usize;
                let replacement =
                    replacement(CStr::from_ptr(name as _).to_bytes()).filter(|_| relocation.addend == 0);
                let (Some(replacement), slot) = (replacement, base + relocation.offset) else { continue };
                let protect = |flags| match sealed.contains(&slot) {
                    true => mprotect((slot / page * page) as _, page, flags),
                    false => Ok(()),
                };
                if let Err(cause) = protect(MprotectFlags::READ | MprotectFlags::WRITE) {
                    tracing::warn!(%cause, "child processes will inherit UCX's descriptors");
                    return None;
                }
                AtomicUsize::from_ptr(slot as _).store(replacement as usize, Ordering::Release);
                let _ = protect(MprotectFlags::READ);
            }
        }
    }
    Some(())
}
