//! The library's `tracing` events, on standard error.

use std::sync::Once;

use tracing_subscriber::filter::LevelFilter;
use tracing_subscriber::fmt::format::Writer;

use crate::status::{Result, invalid};

/// The level of the first call counts.
pub(crate) fn start() -> Result {
    static STARTED: Once = Once::new();
    let text = std::env::var_os("GPULANE_LOG_LEVEL").unwrap_or_default();
    let text = text.to_string_lossy();
    let level = if text.is_empty() { Ok(LevelFilter::WARN) } else { text.trim().parse() };
    let level = level
        .map_err(|_| invalid(format!("GPULANE_LOG_LEVEL is {text:?}, but must be off, warn or debug")))?;
    STARTED.call_once(|| {
        // In place of the time. Ranks often share one terminal.
        let label: fn(&mut Writer) -> std::fmt::Result =
            |line| write!(line, "gpulane[{}]", std::process::id());
        let log = tracing_subscriber::fmt().with_timer(label).with_target(false).log_internal_errors(false);
        _ = log.with_max_level(level).with_writer(std::io::stderr).try_init();
    });
    Ok(())
}
