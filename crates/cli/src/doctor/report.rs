//! All the findings as JSON, and the file that a user sends to gpulane's developers.

use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, ensure};
use gpulane::Context;
use gpulane::topology::Format;
use serde::Serialize;
use serde_json::Value;

use super::checks::{Check, Status};
use super::team::{self, Collective};
use super::validate::{self, Transfer};

#[derive(Serialize)]
pub struct Report<'a> {
    version: u32,
    gpulane: &'static str,
    simulated: bool,
    checks: &'a [Check],
    #[serde(flatten)]
    validation: Option<&'a Validation>,
}

/// What `--validate` adds: its results, and enough of the machine to simulate it.
#[derive(Serialize)]
pub struct Validation {
    /// Whether it has run to its end.
    complete: bool,
    transfers: Vec<Transfer>,
    collectives: Vec<Collective>,
    system: String,
    variables: BTreeMap<String, String>,
    topology: Value,
}

impl Validation {
    /// With no results yet.
    pub fn new() -> Result<Self> {
        let mut topology = Vec::new();
        Context::host()?.topology().write(Format::Json, &mut topology)?;
        let (topology, name) = (serde_json::from_slice(&topology)?, rustix::system::uname());
        let system =
            [name.sysname(), name.release(), name.machine()].map(|part| part.to_string_lossy()).join(" ");
        let (transfers, collectives) = (Vec::new(), Vec::new());
        Ok(Self { complete: false, transfers, collectives, system, variables: variables(), topology })
    }

    /// Calls `save` after each result, since a run on a broken machine is the likeliest to be interrupted.
    pub fn run(&mut self, gpus: usize, size: usize, save: impl Fn(&Self)) {
        self.complete = validate::all(gpus, size, |transfer| {
            self.transfers.push(transfer);
            save(self);
        }) && team::all(gpus, size, |collective| {
            self.collectives.push(collective);
            save(self);
        });
    }

    pub fn tables(&self) -> String {
        let end = if self.complete { "" } else { "\nA case hung, so the rest was not tried.\n" };
        format!("{}\n{}\n{end}", validate::table(&self.transfers), team::table(&self.collectives))
    }
}

/// Those that change what gpulane does. The key is a secret.
fn variables() -> BTreeMap<String, String> {
    let is_relevant = |name: &str| {
        ["GPULANE_", "UCX_", "CUDA_"].iter().any(|prefix| name.starts_with(prefix)) && !name.contains("KEY")
    };
    let all = std::env::vars_os()
        .map(|(name, value)| [name, value].map(|text| text.to_string_lossy().into_owned()));
    all.filter(|[name, _]| is_relevant(name)).map(<(_, _)>::from).collect()
}

impl<'a> Report<'a> {
    pub fn new(simulated: bool, checks: &'a [Check], validation: Option<&'a Validation>) -> Self {
        Self { version: 1, gpulane: env!("CARGO_PKG_VERSION"), simulated, checks, validation }
    }

    pub fn failures(&self) -> usize {
        let errors = self.validation.iter().flat_map(|Validation { transfers, collectives, .. }| {
            transfers.iter().map(|each| &each.error).chain(collectives.iter().map(|each| &each.error))
        });
        self.checks.iter().filter(|check| check.status == Status::Failed).count() + errors.flatten().count()
    }

    pub fn json(&self) -> Result<String> {
        Ok(serde_json::to_string_pretty(self)?)
    }

    pub fn write(&self, path: &Path) -> Result<()> {
        fs::write(path, self.json()? + "\n").with_context(|| cannot_write(path))
    }
}

/// Fails if a report cannot go there, and leaves an earlier one as it is.
pub fn check_path(path: &Path) -> Result<()> {
    ensure!(path != Path::new("-"), "for a report on standard output, give --format json");
    File::options().create(true).append(true).open(path).map(drop).with_context(|| cannot_write(path))
}

/// A new file in the current directory.
pub fn new_path() -> Result<PathBuf> {
    let mut name = tempfile::Builder::new();
    name.prefix("gpulane-report-").suffix(".json").permissions(Permissions::from_mode(0o666));
    let file = name.tempfile_in(std::env::current_dir()?);
    Ok(file.context("there will be no report; name a file for it with --report")?.keep()?.1)
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write the report to {}", path.display())
}
