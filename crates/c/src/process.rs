//! What a Rust program's `main` would see to: the log, and the process's exit.

use std::sync::Once;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use tracing_subscriber::filter::LevelFilter;
use tracing_subscriber::fmt::format::Writer;

use crate::status::{Result, even_at_exit, gpulane_status_t};

static IS_EXITING: AtomicBool = AtomicBool::new(false);

/// Whether the library's threads have stopped, so that a wait might never end. C++ destroys its globals after that.
#[inline(always)]
pub(crate) fn is_exiting() -> bool {
    IS_EXITING.load(Relaxed)
}

/// Ends the use of gpulane in this process, which only a program that calls cudaDeviceReset needs: gpulane frees memory on
/// threads of its own, even after its handles are gone, and this stops them. Let all operations end first, the peers' with
/// this process too. Later calls give GPULANE_ERROR_FINALIZED, but destroying, deregistering and freeing still succeed.
#[unsafe(no_mangle)]
pub extern "C" fn gpulane_finalize() -> gpulane_status_t {
    even_at_exit(|| if IS_EXITING.swap(true, Relaxed) { Ok(()) } else { Ok(gpulane::finalize()?) })
}

/// Makes a context or a team, one of which comes before every other handle.
pub(crate) fn first_use<T>(make: impl FnOnce() -> Result<T>) -> Result<T> {
    extern "C" fn on_exit() {
        IS_EXITING.store(true, Relaxed);
    }
    static LOGGING: Once = Once::new();
    static WATCHING: Once = Once::new();
    LOGGING.call_once(start_log);
    // The library has its own handler by now, so ours runs just before that.
    // SAFETY: it is a plain function, and the library is never unloaded.
    make().inspect(|_| WATCHING.call_once(|| _ = unsafe { libc::atexit(on_exit) }))
}

/// Writes the library's `tracing` events to standard error. A bad level is no failure, which a team's other ranks would not learn of.
fn start_log() {
    // In place of the time. Ranks often share one terminal.
    let label: fn(&mut Writer) -> std::fmt::Result = |line| write!(line, "gpulane[{}]", std::process::id());
    let text = std::env::var_os("GPULANE_LOG_LEVEL").filter(|text| !text.is_empty()).unwrap_or("warn".into());
    let level = text.to_string_lossy().trim().parse::<LevelFilter>().ok();
    let log = tracing_subscriber::fmt().with_timer(label).with_target(false).log_internal_errors(false);
    _ = log.with_max_level(level.unwrap_or(LevelFilter::WARN)).with_writer(std::io::stderr).try_init();
    if level.is_none() {
        tracing::warn!("GPULANE_LOG_LEVEL is {text:?}, but must be off, warn or debug");
    }
}
