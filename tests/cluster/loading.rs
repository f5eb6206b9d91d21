//! What loading and starting UCX does to the process.

use std::ffi::{CStr, c_int, c_void};
use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicUsize, Ordering};

use gpulane::{Context, Lane, Worker};
use gpulane_testkit::{Test, need_ucx, skip};

use crate::support::pattern;

pub fn tests() -> Vec<Test> {
    let test =
        |name: &str, body: fn()| Test::no_driver(format!("loading::{name}"), body).env("UCX_TLS", "all");
    // With every symbol bound at once, libucm cannot be loaded ahead of the rest.
    let bound_at_once = |test: Test| test.env("LD_BIND_NOW", "1");
    vec![
        test("libc_is_not_patched", libc_is_not_patched),
        bound_at_once(test("libc_is_not_patched_when_symbols_are_bound_at_once", libc_is_not_patched)),
        test("libc_is_not_patched_when_the_site_insists_on_a_cache", libc_is_not_patched)
            .env("UCX_RCACHE_ENABLE", "y")
            .env("UCX_MEM_CUDA_HOOK_MODE", "none")
            .env("UCX_WARN_UNUSED_ENV_VARS", "n"),
        Test::any_gpu("loading::cuda_is_not_patched", cuda_is_not_patched).env("UCX_TLS", "all"),
        Test::any_gpu("loading::cuda_is_not_patched_when_the_site_lists_its_transport", cuda_is_not_patched)
            .env("UCX_TLS", "tcp,self,cuda_copy"),
        test("a_site_can_ask_for_the_hooks", a_site_can_ask_for_the_hooks).env("UCX_MEM_EVENTS", "yes"),
        test("a_later_user_of_ucx_gets_its_hooks", || another_user_hears_of_munmap(false)),
        bound_at_once(test("a_later_user_gets_its_hooks_when_symbols_are_bound_at_once", || {
            another_user_hears_of_munmap(false)
        })),
        test("an_earlier_user_of_ucx_keeps_its_hooks", || another_user_hears_of_munmap(true)),
        test("signal_handlers_are_left_alone", signal_handlers),
        test("one_signal_setting_does_not_bring_the_other_handlers", signal_handlers)
            .env("UCX_DEBUG_SIGNO", "0"),
    ]
}

/// A worker that has sent itself a large message through UCX.
pub fn use_ucx() -> Worker {
    need_ucx();
    let worker = Context::builder().lanes([Lane::Ucx]).host().unwrap().worker().unwrap();
    let (own, data) = (worker.connect(&worker.address().unwrap()).unwrap(), pattern(1 << 20, 1));
    let sending = own.send(1, data.clone());
    assert!(worker.recv(1, vec![0u8; data.len()]).wait().unwrap().0 == data);
    sending.wait().unwrap();
    worker
}

/// The first bytes of the functions that UCX would overwrite.
fn libc_code() -> [[u8; 16]; 5] {
    // SAFETY: libc has these functions, and its code is readable.
    [c"mmap", c"munmap", c"mremap", c"madvise", c"brk"]
        .map(|name| unsafe { libc::dlsym(libc::RTLD_NEXT, name.as_ptr()).cast::<[u8; 16]>().read_volatile() })
}

fn libc_is_not_patched() {
    let state = || (libc_code(), std::env::vars_os().collect::<Vec<_>>());
    let before = state();
    let _workers = [use_ucx(), use_ucx()];
    assert_eq!(state(), before);
}

fn cuda_is_not_patched() {
    // SAFETY: the driver has these functions, and its code is readable.
    let code = || unsafe {
        let driver = libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_LAZY);
        [c"cuMemAlloc_v2", c"cuMemFree_v2"]
            .map(|name| libc::dlsym(driver, name.as_ptr()).cast::<[u8; 16]>().read_volatile())
    };
    let (before, _worker) = (code(), use_ucx());
    if !std::fs::read_to_string("/proc/self/maps").unwrap().contains("libuct_cuda") {
        skip("this UCX has no CUDA");
    }
    assert_eq!(code(), before);
}

fn a_site_can_ask_for_the_hooks() {
    let before = libc_code();
    use_ucx();
    assert_ne!(libc_code(), before);
}

/// The libucp that gpulane would load.
pub fn library_path() -> String {
    std::env::var("GPULANE_UCX_PATH").map_or("libucp.so.0".into(), |prefix| prefix + "/lib/libucp.so.0")
}

/// It asks for memory events as an MPI's registration cache does.
fn another_user_hears_of_munmap(comes_first: bool) {
    /// `UCM_EVENT_VM_UNMAPPED`.
    const UNMAPPED: c_int = 1 << 17;
    const LEN: usize = 77 << 12;
    static HEARD: AtomicUsize = AtomicUsize::new(0);
    extern "C" fn on_event(_kind: c_int, &[address, len]: &[usize; 2], _argument: *mut c_void) {
        if len == LEN {
            HEARD.store(address, Ordering::SeqCst);
        }
    }
    type Subscribe =
        extern "C" fn(c_int, c_int, extern "C" fn(c_int, &[usize; 2], *mut c_void), *mut c_void) -> i8;
    need_ucx();
    let _earlier = (!comes_first).then(use_ucx);
    let path = std::ffi::CString::new(library_path()).unwrap();
    const NAME: &CStr = c"ucm_set_event_handler";
    // SAFETY: the type is that of ucm.h.
    let subscribe: Option<Subscribe> = unsafe {
        std::mem::transmute(libc::dlsym(libc::dlopen(path.as_ptr(), libc::RTLD_LAZY), NAME.as_ptr()))
    };
    assert_eq!(subscribe.unwrap()(UNMAPPED, 0, on_event, std::ptr::null_mut()), 0);
    let _later = use_ucx();
    // SAFETY: nothing else knows the mapping.
    let address = unsafe {
        let address =
            libc::mmap(std::ptr::null_mut(), LEN, 0, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1, 0);
        libc::munmap(address, LEN);
        address
    };
    assert_eq!(HEARD.load(Ordering::SeqCst), address as usize);
}

fn signal_handlers() {
    // SAFETY: each call reads into room for one structure.
    let state = || unsafe {
        let handlers =
            [libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGHUP, libc::SIGFPE].map(|signal| {
                let mut action = MaybeUninit::<libc::sigaction>::zeroed();
                libc::sigaction(signal, std::ptr::null(), action.as_mut_ptr());
                action.assume_init().sa_sigaction
            });
        let mut stack = MaybeUninit::<libc::stack_t>::zeroed();
        libc::sigaltstack(std::ptr::null(), stack.as_mut_ptr());
        (handlers, stack.assume_init().ss_sp)
    };
    let before = state();
    let _worker = use_ucx();
    assert_eq!(state(), before);
}
