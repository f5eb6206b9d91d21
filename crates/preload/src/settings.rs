//! The settings that `gpulane run` passes in the environment.

use std::sync::OnceLock;

use gpulane_placement::Settings;

/// Reads the settings at the first call. If they are wrong, `cuInit` says so and fails.
pub(crate) fn checked_settings() -> &'static Result<Settings, String> {
    static SETTINGS: OnceLock<Result<Settings, String>> = OnceLock::new();
    SETTINGS.get_or_init(Settings::from_environment)
}

/// The settings, or the defaults if they are wrong.
pub(crate) fn settings() -> Settings {
    checked_settings().as_ref().copied().unwrap_or_default()
}
