//! `gpulane devices`.

use std::path::PathBuf;

use anyhow::Result;
use gpulane::devices::{Device, DeviceMap};
use gpulane::{Context, Key};

use crate::output::{self, Format};

const EXAMPLES: &str = "\
Examples:
  gpulane devices --devices \"0 3 2\"
  gpulane devices --devices \"@ node7:7070/@\" --key-file gpu.key --estimates";

/// Lists the local and remote GPUs that a device map selects, with their virtual numbers
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Numbers, UUIDs, bus ids or @, each with host:port/ before it if it is remote [default: $GPULANE_DEVICES, or @]
    #[arg(long, value_name = "SPEC")]
    devices: Option<DeviceMap>,
    /// The servers' key [default: $GPULANE_KEY or $GPULANE_KEY_FILE]
    #[arg(long, value_name = "FILE")]
    key_file: Option<PathBuf>,
    /// Add the estimated GB/s of a copy to each device
    #[arg(long)]
    estimates: bool,
    /// How to write the list
    #[arg(long, value_enum, default_value = "table")]
    format: Format,
}

#[derive(serde::Serialize)]
struct Row {
    index: usize,
    host: String,
    host_index: usize,
    name: String,
    uuid: String,
    bus_id: String,
    total_memory: usize,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    bandwidth_gbps: Vec<f64>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    bandwidth_range_gbps: Vec<[f64; 2]>,
}

pub fn run(args: Args) -> Result<()> {
    let mut settings = Context::builder();
    if let Some(file) = &args.key_file {
        settings = settings.key(Key::from_file(file)?);
    }
    let devices = args.devices.map_or_else(DeviceMap::from_env, Ok)?.open_with(&settings)?;
    let targets = if args.estimates { &devices[..] } else { &[] };
    let rows = devices.iter().map(|device| row(device, targets)).collect::<Result<Vec<_>>>()?;
    let text = match args.format {
        Format::Table => table(&rows),
        Format::Json => serde_json::to_string_pretty(&rows)?,
    };
    output::print(&text)
}

fn row(device: &Device, targets: &[Device]) -> Result<Row> {
    let estimates = targets.iter().map(|to| device.estimate_to(to)).collect::<Result<Vec<_>, _>>()?;
    let (properties, ranges) =
        (device.properties(), estimates.iter().map(|estimate| estimate.bandwidth_range()));
    Ok(Row {
        index: properties.index,
        host: properties.host.clone().unwrap_or_else(|| "local".into()),
        host_index: properties.host_index,
        name: properties.name.clone(),
        uuid: properties.uuid.to_string(),
        bus_id: properties.bus_id.to_string(),
        total_memory: properties.total_memory,
        bandwidth_gbps: estimates.iter().map(|estimate| estimate.bandwidth().gbps()).collect(),
        bandwidth_range_gbps: ranges.map(|range| [range.start().gbps(), range.end().gbps()]).collect(),
    })
}

fn table(rows: &[Row]) -> String {
    let heads = ["device", "host", "GPU", "name", "memory", "bus id", "UUID"].map(String::from);
    let targets = (0..rows[0].bandwidth_gbps.len()).map(|index| format!("GB/s to {index}"));
    let mut lines: Vec<Vec<String>> = vec![heads.into_iter().chain(targets).collect()];
    lines.extend(rows.iter().map(|row| {
        let memory = format!("{:.1} GiB", row.total_memory as f64 / f64::from(1 << 30));
        let cells: [&dyn ToString; 7] = [
            &row.index,
            &row.host,
            &row.host_index,
            &row.name.escape_debug(),
            &memory,
            &row.bus_id,
            &row.uuid,
        ];
        let rates = row.bandwidth_gbps.iter().map(|gbps| format!("{gbps:.1}"));
        cells.into_iter().map(|cell| cell.to_string()).chain(rates).collect()
    }));
    output::columns(&lines)
}
