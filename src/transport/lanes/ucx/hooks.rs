//! Keeping UCX from patching the code of a running process.
//!
//! UCX's registration cache has to hear of every `munmap` and `cuMemFree`. So its library libucm overwrites the first
//! instructions of libc's functions as it loads, and of CUDA's when a cache is made. A thread that is in one of them
//! at that moment crashes. With libucm's memory events off, nothing is patched and no cache can be made, so no
//! registration can go stale.
//!
//! The events are off only while gpulane loads or starts UCX. An MPI that starts later gets its hooks when it asks.

use std::ffi::{OsStr, c_char, c_void};
use std::path::Path;
use std::sync::atomic::{AtomicI32, AtomicPtr, Ordering};

use libloading::os::unix::{Library, RTLD_LAZY};
use parking_lot::Mutex;

use crate::process::variable;

const UCM: &str = "libucm.so.0";

/// libucm's switch for memory events.
pub(super) struct Hooks {
    enabled: Option<&'static AtomicI32>,
    /// Whether someone else loaded UCX, or the site's variables choose the hooks.
    pub are_wanted: bool,
}

/// `enable_events`, the second `int` of `ucm_global_config_t` in every version of ucm.h.
fn switch(library: &Library) -> Option<&'static AtomicI32> {
    // SAFETY: the symbol is that structure, and UCX's libraries are never unloaded.
    unsafe {
        library.get::<*mut i32>("ucm_global_opts").ok().map(|options| AtomicI32::from_ptr(options.add(1)))
    }
}

impl Hooks {
    /// Runs `load`, which loads the libucp of this `name`.
    pub fn loading<E>(name: &OsStr, load: impl FnOnce() -> Result<Library, E>) -> Result<(Library, Self), E> {
        // SAFETY: it loads nothing.
        let is_loaded = unsafe { Library::open(Some(UCM), RTLD_LAZY | libc::RTLD_NOLOAD) }.is_ok();
        let are_wanted = is_loaded
            || ["UCX_MEM_EVENTS", "UCX_MEM_MMAP_HOOK_MODE"].into_iter().any(|name| variable(name).is_some());
        if are_wanted {
            let library = load()?;
            let enabled = switch(&library);
            return Ok((library, Self { enabled, are_wanted }));
        }
        let ucm = start_ucm_without_events(name);
        let library = if ucm.is_some() { load() } else { with_events_off_in_the_environment(load) }?;
        let enabled = switch(&library);
        // From 1.13 on, loading has replaced our setting with the site's, unless ours came through the environment.
        // SAFETY: the symbol is not used.
        if ucm.is_none() || unsafe { library.get::<*const c_void>("ucm_set_global_opts") }.is_err() {
            enabled.inspect(|enabled| enabled.store(1, Ordering::SeqCst));
        }
        Ok((library, Self { enabled, are_wanted }))
    }

    /// Runs `start`, which makes a UCX context, so that it gets no cache and installs no hook.
    pub fn withheld<T>(&self, start: impl FnOnce() -> T) -> T {
        static TURN: Mutex<()> = Mutex::new(());
        let _turn = TURN.lock();
        let before = self.enabled.map(|enabled| (enabled, enabled.swap(0, Ordering::SeqCst)));
        let started = start();
        before.inspect(|(enabled, before)| enabled.store(*before, Ordering::SeqCst));
        started
    }
}

/// libucm patches libc when it is initialised, which happens once. Here it happens before the rest of UCX can ask.
fn start_ucm_without_events(ucp: &OsStr) -> Option<Library> {
    let path = match ucp.as_encoded_bytes().contains(&b'/') {
        true => Path::new(ucp).canonicalize().ok()?.with_file_name(UCM),
        false => UCM.into(),
    };
    // SAFETY: libucm's constructors set up only its own state. UCX 1.12's function takes optional settings, and later
    // versions' take nothing.
    unsafe {
        let ucm = Library::open(Some(&path), RTLD_LAZY | libc::RTLD_NODELETE).ok()?;
        let initialise = *ucm.get::<unsafe extern "C" fn(*const c_void)>("ucm_library_init").ok()?;
        switch(&ucm)?.store(0, Ordering::SeqCst);
        initialise(std::ptr::null());
        Some(ucm)
    }
}

/// For a libucm that cannot load by itself, as when it was linked with `-z now`.
///
/// `setenv` may free the list that another thread is reading. This puts a longer copy in its place, and frees neither.
fn with_events_off_in_the_environment<T>(load: impl FnOnce() -> T) -> T {
    unsafe extern "C" {
        static mut environ: *mut *const c_char;
    }
    // SAFETY: it is null or a list that ends with null, and a program with threads does not change it.
    let (environment, original, entries) = unsafe {
        let environment = AtomicPtr::from_ptr(&raw mut environ);
        let original = environment.load(Ordering::SeqCst);
        let entry =
            move |index| (!original.is_null()).then(|| *original.add(index)).filter(|entry| !entry.is_null());
        (environment, original, (0..).map_while(entry))
    };
    // Of two entries with one name, `getenv` takes the first, and the program's own can only be empty.
    let longer = [c"UCX_MEM_EVENTS=no".as_ptr()].into_iter().chain(entries).chain([std::ptr::null()]);
    let longer = longer.collect::<Vec<_>>().leak().as_mut_ptr();
    environment.store(longer, Ordering::SeqCst);
    let loaded = load();
    let _ = environment.compare_exchange(longer, original, Ordering::SeqCst, Ordering::SeqCst);
    loaded
}
