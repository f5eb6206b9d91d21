//! Messages to the user, on standard error.

use std::fmt;
use std::io::Write;

use crate::settings::settings;

/// Prints a line with a single write, so that the lines of several processes do not mix. Errors are ignored, as the
/// program may have closed its standard error.
pub(crate) fn report(message: fmt::Arguments) {
    let _ = std::io::stderr().write_all(format!("gpulane[{}]: {message}\n", std::process::id()).as_bytes());
}

/// Prints a line if the user asked for debug output.
pub(crate) fn debug(message: fmt::Arguments) {
    if settings().debug {
        report(message);
    }
}
