//! `gpulane run` with GPUs of servers: the program gets gpulane's CUDA libraries in place of NVIDIA's.

use std::ffi::OsString;
use std::{env, io};

use anyhow::{Context, Result, anyhow};
use gpulane_remote_protocol::agent::{PLAN_VARIABLE, Plan, seal};
use gpulane_simulate::prepended;

use crate::process;

/// What the agent must see as it was, since it uses the real driver.
const KEPT: [&str; 3] = ["LD_PRELOAD", "LD_LIBRARY_PATH", "CUDA_VISIBLE_DEVICES"];
/// PyTorch would otherwise prefer cuDNN's attention to its own kernels.
const NO_CUDNN_ATTENTION: &str = "TORCH_CUDNN_SDPA_DEPRIORITIZED";

fn environment() -> io::Result<Vec<(String, Option<OsString>)>> {
    let mut kept = match Plan::inherited() {
        Ok(outer) => outer.environment.into_iter().filter(|(name, _)| KEPT.contains(&&name[..])).collect(),
        Err(_) => Vec::from(KEPT.map(|name| (name.into(), env::var_os(name)))),
    };
    // The program may change its directory before it starts CUDA.
    if let Some(file) = env::var_os("GPULANE_KEY_FILE").filter(|file| !file.is_empty()) {
        kept.push(("GPULANE_KEY_FILE".into(), Some(std::path::absolute(file)?.into())));
    }
    Ok(kept)
}

/// Asks the servers once, so that a wrong map or key is reported before the program starts.
fn plan(map: &str, debug: bool) -> Result<Plan> {
    let program = env::current_exe().context("cannot find the gpulane command")?.into();
    let mut plan = Plan { program, environment: environment()?, gpus: Vec::new(), driver_version: 0, debug };
    let (grant, _agent) = plan.start_agent(map).map_err(|problem| anyhow!(problem))?;
    for (number, &(session, position)) in grant.devices.iter().enumerate() {
        let (server, greeting) = &grant.sessions[session];
        let (identity, is_local) = (greeting.gpus[position].identity.clone(), grant.local == Some(session));
        let entry = format!(
            "{}GPU-{}",
            if is_local { String::new() } else { format!("{server}/") },
            identity.uuid_digits()
        );
        if debug {
            eprintln!("gpulane: GPU {number} is {entry} ({})", identity.name);
        }
        plan.gpus.push((entry, identity));
    }
    plan.driver_version =
        grant.sessions.iter().map(|(_, greeting)| greeting.driver_version).min().unwrap_or(0);
    Ok(plan)
}

pub fn run(map: &str, debug: bool, command: &[OsString]) -> Result<()> {
    let (plan, (directory, libraries)) = (plan(map, debug)?, gpulane_simulate::remote_libraries()?);
    let mut preload: Vec<OsString> = libraries.into_iter().map(Into::into).collect();
    // After those that are there already, as AddressSanitizer must come first.
    preload.splice(..0, env::var_os("LD_PRELOAD").filter(|list| !list.is_empty()));
    let failure = process::replace_with(command, |command| {
        command
            .env(PLAN_VARIABLE, seal(&plan))
            .env("LD_PRELOAD", preload.join(":".as_ref()))
            .env("LD_LIBRARY_PATH", prepended(&directory, "LD_LIBRARY_PATH"))
            // Triton links its launchers to the libcuda that it finds there.
            .env("TRITON_LIBCUDA_PATH", &directory)
            .env(NO_CUDNN_ATTENTION, env::var_os(NO_CUDNN_ATTENTION).unwrap_or("1".into()))
            .env_remove("CUDA_VISIBLE_DEVICES")
    });
    Err(failure.into())
}
