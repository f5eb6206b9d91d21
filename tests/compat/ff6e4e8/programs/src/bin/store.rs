//! Writes what a user of the library may store into the folder that its argument names, and beside each file, as
//! `NAME.fields.json`, what the library tells of it. It needs two GPUs.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context as _, Result};
use gpulane::topology::Topology;
use gpulane::{Context, Key, PeerGpu, Rights};
use serde_json::{Value, json};

fn main() -> Result<()> {
    let folder = PathBuf::from(std::env::args_os().nth(1).context("give a folder")?);
    let store = |name: &str, bytes: &[u8], fields: Value| {
        fs::write(folder.join(name), bytes)?;
        fs::write(folder.join(format!("{name}.fields.json")), format!("{fields:#}\n"))
    };

    let key = Key::generate()?;
    store("example.key", &[key.as_bytes(), b"\n"].concat(), json!({"bytes": key.as_bytes()}))?;

    let (host, gpu) = (Context::host()?.worker()?, Context::builder().key(key).open(1)?.worker()?);
    let describe = |gpu: &PeerGpu| json!({"index": gpu.sys_device().index(), "bus_id": gpu.bus_id(), "uuid": gpu.uuid()});
    for (name, address) in [("host.address", host.address()?), ("gpu-with-key.address", gpu.address()?)] {
        let fields = json!({
            "worker": address.worker().to_string(),
            "host_name": address.host_name(),
            "gpu": address.gpu().map(describe),
            "gpus": address.gpus().iter().map(describe).collect::<Vec<_>>(),
        });
        store(name, &address.to_bytes(), fields)?;
    }

    let on_host = host.register(vec![0u8; 100], Rights::READ)?;
    let on_gpu = gpu.register(gpu.context().alloc::<u32>(1 << 20)?, Rights::READ_WRITE)?;
    for (name, key) in [("host.remote-key", on_host.key()), ("gpu.remote-key", on_gpu.key())] {
        let [read, write] = [Rights::READ, Rights::WRITE].map(|right| key.rights().contains(right));
        let fields =
            json!({"worker": key.worker().to_string(), "len": key.len(), "read": read, "write": write});
        store(name, &key.to_bytes(), fields)?;
    }

    // These times are made up: `gpulane topo --calibrate` refuses a simulated machine.
    let mut topology = Topology::discover()?;
    let [first, second] = [0, 1].map(|index| Some(topology.gpus()[index].sys_device()));
    let times =
        [(8, 7), (1 << 20, 60), (1 << 28, 12_000)].map(|(bytes, us)| (bytes, Duration::from_micros(us)));
    for (from, to) in [(first, second), (first, None), (None, second)] {
        topology.calibrate(from, to, Duration::from_micros(2), &times)?;
    }
    Ok(topology.save_calibration(folder.join("dgx1.calibration"))?)
}
