//! Loading the site's UCX.

use std::error::Error as _;
use std::ffi::{CStr, OsString, c_int};
use std::mem::MaybeUninit;
use std::path::PathBuf;
use std::sync::OnceLock;

use libloading::os::unix::Library;

use super::hooks::Hooks;
use super::sys::{API_VERSION, Api, Status, UCS_OK};
use super::{apart, failure, imports};
use crate::process::variable;
use crate::{Result, descriptors};

const NAME: &str = "libucp.so.0";
const ADVICE: &str = "install UCX 1.12 or later (libucx0 on Debian and Ubuntu, ucx on Red Hat and conda-forge), \
                      or point GPULANE_UCX_PATH at its libucp.so.0";
/// The signals that UCX takes over as it loads, and the variables with which a site asks for that.
const SIGNALS: [(&[c_int], &[&str]); 2] = [
    (&[libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE], &["UCX_HANDLE_ERRORS", "UCX_ERROR_SIGNALS"]),
    (&[libc::SIGHUP], &["UCX_DEBUG_SIGNO"]),
];

pub(super) struct Ucx {
    pub api: Api,
    pub hooks: Hooks,
}

pub(super) fn get() -> Result<&'static Ucx> {
    static UCX: OnceLock<Result<Ucx, String>> = OnceLock::new();
    let loaded = match UCX.get() {
        Some(loaded) => loaded,
        // A failure to load is final, so a passing shortage must not cause one.
        None => descriptors::check(1, "load UCX").and_then(|()| apart(|| Ok(UCX.get_or_init(load))))?,
    };
    loaded.as_ref().map_err(|reason| failure(format!("{reason}; {ADVICE}")))
}

fn load() -> Result<Ucx, String> {
    let (library, hooks) = keeping_signal_handlers(|| match variable("GPULANE_UCX_PATH") {
        Some(path) => open(find_in(path.into()).into()),
        None => open(NAME.into()).or_else(|error| bundled().ok_or(error).and_then(open)),
    })?;
    let library = &*std::mem::ManuallyDrop::new(library);
    // SAFETY: it is never closed, and was asked for as libucp.
    let api = unsafe { Api::find(library) }.map_err(|name| format!("the library has no {name}"))?;
    let (major, minor, release) = api.version();
    tracing::debug!("loaded UCX {major}.{minor}.{release}");
    if (major, minor) < API_VERSION {
        return Err(format!("UCX {major}.{minor} is too old"));
    }
    // SAFETY: as above.
    unsafe { imports::redirect(library, (major, minor)) };
    Ok(Ucx { api, hooks })
}

/// `path` is the library, its directory, or the prefix that UCX was installed to.
fn find_in(path: PathBuf) -> PathBuf {
    let mut places = [".", "lib", "lib64"].into_iter().map(|folder| path.join(folder).join(NAME));
    places.find(|place| place.exists()).unwrap_or(path)
}

/// The UCX that ucx1-sys built, if the program still lies in Cargo's build folder. Linking to it instead would keep
/// the program from starting anywhere but under `cargo run`.
fn bundled() -> Option<OsString> {
    let program = std::env::current_exe().ok().filter(|_| cfg!(feature = "bundled-ucx"))?;
    let builds = program
        .ancestors()
        .skip(1)
        .take(2)
        .flat_map(|folder| folder.join("build").read_dir())
        .flatten()
        .flatten();
    let builds = builds.filter(|build| build.file_name().to_string_lossy().starts_with("ucx1-sys-"));
    builds
        .map(|build| build.path().join("out/lib").join(NAME))
        .find(|library| library.exists())
        .map(Into::into)
}

fn open(name: OsString) -> Result<(Library, Hooks), String> {
    // SAFETY: without its hooks, UCX's constructors set up only its own state, and the signal handlers that the caller
    // puts back.
    Hooks::loading(&name, || unsafe { Library::new(&name) })
        .map_err(|error| error.source().map_or(error.to_string(), ToString::to_string))
}

fn action_of(signal: c_int) -> libc::sigaction {
    let mut action = MaybeUninit::<libc::sigaction>::zeroed();
    // SAFETY: it only reads the action into room for one, and zeros are one too.
    unsafe {
        libc::sigaction(signal, std::ptr::null(), action.as_mut_ptr());
        action.assume_init()
    }
}

fn is_in_libucs(function: usize) -> bool {
    let mut found = MaybeUninit::<libc::Dl_info>::zeroed();
    // SAFETY: on success it has filled in the library's path.
    let path = unsafe {
        (libc::dladdr(function as _, found.as_mut_ptr()) != 0)
            .then(|| CStr::from_ptr(found.assume_init().dli_fname))
    };
    path.is_some_and(|path| {
        path.to_string_lossy().rsplit('/').next().is_some_and(|file| file.starts_with("libucs"))
    })
}

/// A program's crashes and hang-ups stay its own, unless the site asks for UCX's handlers.
fn keeping_signal_handlers<T>(load: impl FnOnce() -> T) -> T {
    let unasked = SIGNALS.iter().filter(|(_, names)| names.iter().all(|name| variable(name).is_none()));
    let before: Vec<_> = unasked.flat_map(|(signals, _)| *signals).map(|&it| (it, action_of(it))).collect();
    let loaded = load();
    // A handler that another thread has installed meanwhile stays.
    for (signal, action) in before.iter().filter(|(signal, _)| is_in_libucs(action_of(*signal).sa_sigaction))
    {
        // SAFETY: this was the signal's action a moment ago.
        unsafe { libc::sigaction(*signal, action, std::ptr::null_mut()) };
    }
    loaded
}

impl Api {
    pub fn version(&self) -> (u32, u32, u32) {
        let (mut major, mut minor, mut release) = (0, 0, 0);
        // SAFETY: it writes three integers.
        unsafe { (self.ucp_get_version)(&mut major, &mut minor, &mut release) };
        (major, minor, release)
    }

    pub fn describe(&self, status: Status) -> String {
        // SAFETY: it returns a static string for any status.
        unsafe { CStr::from_ptr((self.ucs_status_string)(status)) }.to_string_lossy().into_owned()
    }

    pub fn check(&self, action: &str, status: Status) -> Result<()> {
        if status == UCS_OK {
            return Ok(());
        }
        let cause = self.describe(status);
        Err(failure(format!("cannot {action}: {cause}; check UCX_TLS and UCX_NET_DEVICES")))
    }
}
