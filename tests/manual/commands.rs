//! The manual's shell snippets. All must parse, and the `gpulane` commands that need no other host run on simulated GPUs.

use std::process::Command;

use gpulane_testkit::program;

use crate::assert_none;
use crate::page::{ROOT, pages};

/// What is wrong with a line of shell: a script that does not exist, or flags that `gpulane` does not take.
fn fault_in_command(line: &str) -> Option<String> {
    let words = shell_words::split(line).unwrap();
    if let Some(script) = words.iter().find(|word| word.starts_with("scripts/") && !ROOT.join(word).exists())
    {
        return Some(format!("there is no {script}"));
    }
    let is_gpulane = |word: &String| word.rsplit('/').next() == Some("gpulane") && !word.contains('=');
    let flags = words
        .split(is_gpulane)
        .nth(1)
        .filter(|_| !["cargo", "ssh", "cc", "mpifort"].contains(&&*words[0]))?;
    let flags = flags.iter().take_while(|word| !["--", ">", "|"].contains(&word.as_str()));
    // The flags before it are parsed, and nothing runs.
    let output = Command::new(program("gpulane")).args(flags).arg("--help").output().unwrap();
    (!output.status.success()).then(|| format!("{line}\n{}", String::from_utf8_lossy(&output.stderr)))
}

#[test]
fn each_command_parses() {
    assert_none(|page| {
        let mut faults = Vec::new();
        for (_, script) in page.blocks.iter().filter(|(language, _)| language == "sh") {
            let is_shell = Command::new("bash").args(["-n", "-c", script]).status().unwrap().success();
            faults.extend((!is_shell).then(|| format!("bash cannot read:\n{script}")));
            faults.extend(script.lines().filter_map(fault_in_command));
        }
        faults
    });
    assert!(
        ["gpulane perf -t none", "gpulane topo --bets 2", "scripts/none"]
            .map(fault_in_command)
            .iter()
            .all(Option::is_some)
    );
}

/// The line as a test can run it, if it is a `gpulane` command that stays on this host. `true` stands for the user's program,
/// and measurements are cut to one iteration.
fn runnable(line: &str) -> Option<String> {
    let words = shell_words::split(line).unwrap();
    let (variables, command) = words.split_at(words.iter().position(|word| !word.contains('='))?);
    let flags = Vec::from_iter(
        command[1..].iter().map(String::as_str).take_while(|word| !["--", ">"].contains(word)),
    );
    let ending = match flags[..] {
        _ if command[0].rsplit('/').next() != Some("gpulane") => return None,
        ["perf", "--local", ..] => "--iterations 1 --window 1",
        ["doctor", ..] => "",
        ["launch" | "run" | "sim", ..] if !flags.iter().any(|flag| flag.contains(':')) => "-- true",
        _ => return None,
    };
    Some(format!("{} gpulane {} {ending}", variables.join(" "), shell_words::join(flags)))
}

fn fault_in_run(line: &str) -> Option<String> {
    let (gpulane, folder) = (program("gpulane"), tempfile::tempdir().unwrap());
    let path = format!("{}:{}", gpulane.parent().unwrap().display(), std::env::var("PATH").unwrap());
    // Validating every pair of four GPUs takes minutes without optimisation.
    let machine = if line.contains("doctor") { "h100-1" } else { "pcie-4" };
    let output = Command::new(gpulane)
        .args(["sim", "--machine", machine, "--", "timeout", "300", "bash", "-c", line])
        .envs([("PATH", &*path), ("UCX_NET_DEVICES", "lo"), ("GPULANE_CALIBRATION", "")])
        .env("GPULANE_LEASE_DIR", folder.path().join("leases"))
        .current_dir(&folder)
        .output()
        .unwrap();
    (!output.status.success()).then(|| format!("{line}\n{}", String::from_utf8_lossy(&output.stderr)))
}

#[test]
fn each_command_for_one_host_runs() {
    let scripts = pages().into_iter().flat_map(|page| page.blocks).filter(|(language, _)| language == "sh");
    let lines =
        Vec::from_iter(scripts.flat_map(|(_, script)| Vec::from_iter(script.lines().filter_map(runnable))));
    let faults = Vec::from_iter(lines.iter().filter_map(|line| fault_in_run(line)));
    assert!(faults.is_empty() && !lines.is_empty(), "{}", faults.join("\n"));
    assert!(fault_in_run(&runnable("gpulane run --devices 9 -- ./solver").unwrap()).is_some());
    let elsewhere =
        ["gpulane perf node1", "gpulane perf --bind 0.0.0.0", "gpulane run --devices node7:7070/0 -- x"];
    assert_eq!(elsewhere.map(runnable), [None, None, None]);
}
