//! The preload library's switches.

use std::env;

use crate::{Letter, Variables, parse_size};

const MANAGED: &str = "GPULANE_MANAGED";
const MEMORY_LIMIT: &str = "GPULANE_MEMORY_LIMIT";
const SHOW_NUMBERS: &str = "GPULANE_SHOW_NUMBERS";
const DEBUG: &str = "GPULANE_PRELOAD_DEBUG";
const FAIRYDUST_DEBUG: &str = "FDUST_FORCE_DEBUG";

/// What the preload library does besides renumbering.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Settings {
    /// Turn device allocations into managed ones.
    pub managed: bool,
    /// The most bytes that the process may hold.
    pub memory_limit: Option<u64>,
    /// Add the virtual and real number to each GPU's name.
    pub show_numbers: bool,
    /// Tell standard error what happens.
    pub debug: bool,
}

impl Settings {
    /// Reads the variables. The error names the one at fault.
    pub fn from_environment() -> Result<Self, String> {
        let read = |name| {
            env::var_os(name).map(|text| text.to_string_lossy().into_owned()).filter(|text| !text.is_empty())
        };
        let switch = |name| match read(name).as_deref() {
            None | Some("0") => Ok(false),
            Some("1") => Ok(true),
            Some(other) => Err(format!("{name}: {other:?} is neither 0 nor 1")),
        };
        let limit = read(MEMORY_LIMIT).map(|text| parse_size(&text, Letter::Binary)).transpose();
        Ok(Self {
            managed: switch(MANAGED)?,
            memory_limit: limit.map_err(|problem| format!("{MEMORY_LIMIT}: {problem}"))?,
            show_numbers: switch(SHOW_NUMBERS)?,
            debug: switch(DEBUG)? || read(FAIRYDUST_DEBUG).is_some(),
        })
    }

    /// The variables that turn these on. What is off here stays as the environment has it.
    pub fn variables(&self) -> Variables {
        let switches = [(MANAGED, self.managed), (SHOW_NUMBERS, self.show_numbers), (DEBUG, self.debug)];
        let on = switches.into_iter().filter(|(_, on)| *on).map(|(name, _)| (name, "1".into()));
        on.chain(self.memory_limit.map(|bytes| (MEMORY_LIMIT, bytes.to_string()))).collect()
    }
}
