//! Starts programs on simulated GPUs. It embeds the simulated driver, and the libraries of `gpulane run` too.
//!
//! ```
//! use gpulane_simulate::Simulation;
//!
//! let simulation = Simulation::new(&gpulane_machine::presets::dgx1_v100())?;
//! let status = std::process::Command::new("true").envs(simulation.environment()).status()?;
//! assert!(status.success());
//! # Ok::<(), std::io::Error>(())
//! ```

mod cache;
mod sysfs;

use std::ffi::OsString;
use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::{env, fs, io};

use gpulane_machine::{DIRECTORY_VARIABLE, MACHINE_FILE, Machine};
use tempfile::TempDir;

pub use cache::{preload_library, remote_libraries};

/// Holds the machine's name. Programs read it to label their output; the library never does.
pub const SIMULATED_VARIABLE: &str = "GPULANE_SIMULATED";
/// Names the directory that stands for `/sys`.
pub const SYSFS_VARIABLE: &str = "GPULANE_SYSFS_ROOT";

/// One simulated host. Dropping it removes its files.
#[derive(Debug)]
pub struct Simulation {
    name: String,
    directory: TempDir,
    libraries: PathBuf,
}

impl Simulation {
    /// Unpacks the simulated driver if need be, and writes the machine's files to a temporary directory.
    pub fn new(machine: &Machine) -> io::Result<Self> {
        machine.validate().map_err(|problem| io::Error::new(io::ErrorKind::InvalidInput, problem))?;
        let libraries = cache::driver_directory()?;
        let directory = tempfile::Builder::new()
            .prefix("gpulane-sim-")
            .permissions(Permissions::from_mode(0o700))
            .tempdir()?;
        fs::write(directory.path().join(MACHINE_FILE), serde_json::to_vec(machine)?)?;
        sysfs::write(machine, &directory.path().join("sys"))?;
        Ok(Self { name: machine.name.clone(), directory, libraries })
    }

    /// The variables that put a process, and its children, on this machine.
    pub fn environment(&self) -> Vec<(&'static str, OsString)> {
        vec![
            ("LD_LIBRARY_PATH", prepended(&self.libraries, "LD_LIBRARY_PATH")),
            (DIRECTORY_VARIABLE, self.directory().into()),
            (SYSFS_VARIABLE, self.directory().join("sys").into()),
            (SIMULATED_VARIABLE, self.name.as_str().into()),
        ]
    }

    /// The directory that the machine's processes share.
    pub fn directory(&self) -> &Path {
        self.directory.path()
    }
}

/// The value of a colon-separated `variable` with `first` in front, once.
pub fn prepended(first: &Path, variable: &str) -> OsString {
    let mut list = first.as_os_str().to_owned();
    if let Some(rest) = env::var_os(variable).filter(|rest| !rest.is_empty()) {
        for entry in env::split_paths(&rest).filter(|entry| entry != first) {
            list.push(":");
            list.push(entry);
        }
    }
    list
}
