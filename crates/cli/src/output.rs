//! What the subcommands' reports share.

use std::io::{self, Write};

use anyhow::{Context, Result};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Format {
    Table,
    Json,
}

/// Writes `text` and a newline to standard output.
pub fn print(text: &str) -> Result<()> {
    written(writeln!(io::stdout(), "{text}"))
}

/// Writes `text` and a newline to standard error. Unlike `eprintln!`, it does not panic if the reader has left.
pub fn note(text: &str) {
    let _ = writeln!(io::stderr(), "{text}");
}

pub fn error(error: &anyhow::Error) {
    note(&format!("gpulane: {error:#}"));
}

/// A reader that leaves early, as in `gpulane topo | head`, is no failure.
pub fn written(result: io::Result<()>) -> Result<()> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        other => other.context("cannot write to standard output"),
    }
}

/// Lines of equally many cells, in aligned columns.
pub fn columns(lines: &[impl AsRef<[String]>]) -> String {
    let width = |column: usize| lines.iter().map(|line| line.as_ref()[column].chars().count()).max();
    let widths: Vec<_> = (0..lines[0].as_ref().len()).filter_map(width).collect();
    let join = |line: &[String]| {
        let cells = line.iter().zip(&widths).map(|(cell, width)| format!("{cell:width$}  "));
        cells.collect::<String>().trim_end().to_owned()
    };
    lines.iter().map(|line| join(line.as_ref())).collect::<Vec<_>>().join("\n")
}
