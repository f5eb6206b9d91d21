//! All the findings as JSON, and the file that a user sends to gpulane's developers.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result};
use gpulane::Context;
use gpulane::topology::Format;
use serde::Serialize;
use serde_json::Value;

use super::checks::{Check, Status};
use super::team::{self, Collective};
use super::validate::{self, Transfer};

#[derive(Serialize)]
pub struct Report {
    version: u32,
    gpulane: &'static str,
    simulated: bool,
    checks: Vec<Check>,
    #[serde(flatten)]
    pub validation: Option<Validation>,
}

/// What `--validate` adds: its results, and enough of the machine to simulate it.
#[derive(Serialize)]
pub struct Validation {
    pub transfers: Vec<Transfer>,
    pub collectives: Vec<Collective>,
    system: String,
    variables: BTreeMap<String, String>,
    topology: Value,
}

impl Validation {
    pub fn of(gpus: &[Context], size: usize) -> Result<Self> {
        let mut topology = Vec::new();
        Context::host()?.topology().write(Format::Json, &mut topology)?;
        let topology = serde_json::from_slice(&topology)?;
        let (transfers, is_whole) = validate::all(gpus.len(), size)?;
        let collectives = if is_whole { team::all(gpus.len(), size) } else { Vec::new() };
        let name = rustix::system::uname();
        let system =
            [name.sysname(), name.release(), name.machine()].map(|part| part.to_string_lossy()).join(" ");
        Ok(Self { transfers, collectives, system, variables: variables(), topology })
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

impl Report {
    pub fn new(simulated: bool, checks: Vec<Check>) -> Self {
        Self { version: 1, gpulane: env!("CARGO_PKG_VERSION"), simulated, checks, validation: None }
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
}

/// Where the report goes.
pub struct ReportFile {
    file: File,
    path: PathBuf,
}

impl ReportFile {
    pub fn at(path: &Path) -> Result<Self> {
        Ok(Self { file: File::create(path).with_context(|| cannot_write(path))?, path: path.into() })
    }

    /// In the current directory, under a name that replaces nothing.
    pub fn anew() -> Result<Self> {
        let made = tempfile::Builder::new()
            .prefix("gpulane-report-")
            .suffix(".json")
            .tempfile_in(std::env::current_dir()?);
        let (file, path) = made.context("cannot write the report here; name a file with --report")?.keep()?;
        Ok(Self { file, path })
    }

    pub fn write(mut self, report: &Report) -> Result<()> {
        writeln!(self.file, "{}", report.json()?).with_context(|| cannot_write(&self.path))?;
        eprintln!("The report is in {}. Please send it to gpulane's developers.", self.path.display());
        Ok(())
    }
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write the report to {}", path.display())
}
