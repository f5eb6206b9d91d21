//! An `LD_PRELOAD` library that renumbers a program's GPUs, caps its memory and makes its allocations
//! managed. It has no constructor: until a program calls CUDA, it only forwards `dlsym`.
//!
//! `hooks` lists the driver functions that it stands in for. A program reaches them by linking, through
//! `dlsym` (`loader`) or through `cuGetProcAddress` (`lookup`).

mod devices;
mod driver;
mod hooks;
mod loader;
mod lookup;
mod memory;

use std::fmt;
use std::io::Write;
use std::sync::OnceLock;

use gpulane_placement::Settings;

/// Read at the first call. If they are wrong, `cuInit` says so and fails.
fn checked_settings() -> &'static Result<Settings, String> {
    static SETTINGS: OnceLock<Result<Settings, String>> = OnceLock::new();
    SETTINGS.get_or_init(Settings::from_environment)
}

fn settings() -> Settings {
    checked_settings().as_ref().copied().unwrap_or_default()
}

/// One write, so that the lines of several processes do not mix. A closed stderr is not our concern.
fn report(message: fmt::Arguments) {
    let _ = std::io::stderr().write_all(format!("gpulane[{}]: {message}\n", std::process::id()).as_bytes());
}

fn debug(message: fmt::Arguments) {
    if settings().debug {
        report(message);
    }
}
