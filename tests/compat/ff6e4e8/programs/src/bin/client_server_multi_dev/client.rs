//! The client: connects, shows how the server's GPUs translate, and reports on each pair.

use anyhow::{Context as _, Result};
use gpulane::topology::Gpu;
use gpulane::{Context, Endpoint, Path};

use crate::exchange::{self, Side};
use crate::{Options, open, workers};

/// Says whether every pair was verified.
pub fn run(options: &Options, server: &str) -> Result<bool> {
    let workers = workers(&open(options.client_devices.as_ref())?)?;
    let control = Context::host()?.worker()?.connect_to(server)?;
    exchange::swap(&control, &options.plan)?;
    let addresses = exchange::swap_addresses(&control, &workers)?;

    let simulated = std::env::var("GPULANE_SIMULATED").ok();
    if let Some(machine) = &simulated {
        println!("Simulated machine {machine}: no rates are measured.\n");
    }
    print_translation(control.path());

    println!(
        "\nclient  server  link  lane       estimate{}",
        if simulated.is_some() { "" } else { "     measured" }
    );
    let (mut verified, mut failed) = (0, 0);
    for (ours, worker) in workers.iter().enumerate() {
        for (theirs, address) in addresses.iter().enumerate() {
            // An endpoint translates the peer's GPUs and picks its lane here, once.
            let peer = worker.connect(address)?;
            let side = Side { peer: &peer, plan: &options.plan, memory: options.memory, is_client: true };
            let result = side.run(&control, ours, theirs).context("lost the server")?;
            let measured = match &result {
                Ok(gbps) if simulated.is_none() => format!("  {gbps:>6.1} GB/s"),
                _ => String::new(),
            };
            let verdict = match result {
                Ok(_) => {
                    verified += 1;
                    format!("ok, {}", how_it_moved(&peer))
                }
                Err(why) => {
                    failed += 1;
                    format!("FAILED: {why}")
                }
            };
            let path = peer.path();
            let link = path.link().map_or("-".into(), |link| link.to_string());
            let (lane, estimate) = (path.lane().to_string(), path.estimate().bandwidth());
            println!("{ours:>6}  {theirs:>6}  {link:<4}  {lane:<9}  {estimate:<11}{measured}  {verdict}");
        }
    }
    println!("{verified} pairs verified, {failed} failed");
    Ok(failed == 0)
}

/// Each process numbers GPUs in its own way, so an address carries its owner's map.
fn print_translation(path: &Path) {
    println!("The server is {}. Its GPUs:", path.peer());
    for gpu in path.peer().gpus() {
        let local = match path.translate(gpu.sys_device()).and_then(Gpu::cuda_ordinal) {
            Some(ordinal) => format!("local device {ordinal}"),
            None => "not visible here".into(),
        };
        println!("  sys_device {} -> {} -> {local}", gpu.sys_device(), gpu.bus_id());
    }
}

fn how_it_moved(peer: &Endpoint) -> String {
    let counters = peer.counters();
    let how = match () {
        () if counters.staged_bytes > 0 => "staged through host memory",
        () if counters.bounced_bytes > 0 => "staged on the GPU",
        () if counters.zero_copy_bytes > 0 => "zero copy",
        () => "sent inline",
    };
    peer.fallback().map_or(how.into(), |why| format!("{how}: {why}"))
}
