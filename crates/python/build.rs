//! With the feature `command`, builds the `gpulane` command and puts it where a wheel keeps its programs.
//!
//! maturin builds either a module or a program, and stable Cargo cannot depend on a program. So a second Cargo builds it.

use std::error::Error;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=build.rs");
    // A check or a lint has no use for the program.
    if env::var_os("CARGO_FEATURE_COMMAND").is_none() || env::var_os("CLIPPY_ARGS").is_some() {
        return Ok(());
    }
    let workspace = Path::new(&env::var("CARGO_MANIFEST_DIR")?).join("../..").canonicalize()?;
    for source in ["src", "include", "crates", "Cargo.toml", "Cargo.lock"] {
        println!("cargo::rerun-if-changed={}", workspace.join(source).display());
    }
    let (out, target) = (PathBuf::from(env::var("OUT_DIR")?), env::var("TARGET")?);
    let (profile, directory) =
        if env::var("PROFILE")? == "release" { ("release", "release") } else { ("dev", "debug") };
    // The outer Cargo has locked its own target directory.
    let target_dir = out.ancestors().nth(2).unwrap_or(&out).join("gpulane-command");

    let mut cargo = Command::new(env::var("CARGO")?);
    cargo.current_dir(workspace).args([
        "build",
        "--package=gpulane-cli",
        "--profile",
        profile,
        "--target",
        &target,
    ]);
    cargo.args(["--config", &format!("profile.{profile}.strip=true")]);
    cargo.env("CARGO_TARGET_DIR", &target_dir).env("CARGO_BUILD_BUILD_DIR", &target_dir);
    if !cargo.status()?.success() {
        return Err("the gpulane command did not build".into());
    }
    let scripts = out.join(format!("gpulane-{}.data/scripts", env::var("CARGO_PKG_VERSION")?));
    fs::create_dir_all(&scripts)?;
    fs::copy(target_dir.join(target).join(directory).join("gpulane"), scripts.join("gpulane"))?;
    Ok(())
}
