//! Builds the shared libraries that this crate embeds.
//!
//! Stable Cargo cannot depend on another package's `cdylib`, so a second Cargo builds them.

use std::error::Error;
use std::hash::{DefaultHasher, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

/// The NAME of each package `gpulane-NAME`, and its directory.
const LIBRARIES: &[(&str, &str)] = &[
    ("sim", "crates/sim/cuda"),
    ("sim-nvml", "crates/sim/nvml"),
    ("preload", "crates/preload"),
    ("remote", "crates/remote/client"),
];

/// The sonames of NVIDIA's other libraries whose functions the remote libcuda has, each with its version if it is a runtime.
const STAND_INS: &[(&str, Option<u32>)] = &[
    ("libnvidia-ml.so.1", None),
    ("libcudart.so.13", Some(13000)),
    ("libcudart.so.12", Some(12090)),
    ("libcublas.so.13", None),
    ("libcublas.so.12", None),
    ("libcublasLt.so.13", None),
    ("libcublasLt.so.12", None),
];

fn main() -> Result<(), Box<dyn Error>> {
    let workspace = Path::new(&env::var("CARGO_MANIFEST_DIR")?).join("../../..").canonicalize()?;
    let out = PathBuf::from(env::var("OUT_DIR")?);
    if env::var_os("CARGO_CFG_MIRI").is_some() {
        // Miri can neither build nor load them.
        LIBRARIES.iter().try_for_each(|(name, _)| fs::write(out.join(format!("{name}.so")), []))?;
        fs::write(out.join("stand_ins.rs"), "&[]")?;
        println!("cargo::rustc-env=EMBEDDED_DIGEST=none");
        return Ok(());
    }
    let built = build(&workspace, &out)?;

    let mut digest = DefaultHasher::new();
    for (name, directory) in LIBRARIES {
        let library = built.join(format!("libgpulane_{}.so", name.replace('-', "_")));
        let bytes = fs::read(&library)?;
        digest.write(&bytes);
        fs::write(out.join(format!("{name}.so")), bytes)?;
        watch_sources(&fs::read_to_string(library.with_extension("d"))?);
        watch(&workspace.join(directory).join("Cargo.toml"));
    }
    let mut list = String::new();
    for &(soname, runtime) in STAND_INS {
        digest.write(&fs::read(link_stand_in(&built, &out, soname, runtime)?)?);
        list += &format!("({soname:?}, include_bytes!(concat!(env!(\"OUT_DIR\"), \"/{soname}\"))),");
    }
    fs::write(out.join("stand_ins.rs"), format!("&[{list}]"))?;
    watch(&workspace.join("Cargo.lock"));
    println!("cargo::rustc-env=EMBEDDED_DIGEST={:016x}", digest.finish());
    Ok(())
}

/// Returns the directory that holds the libraries.
fn build(workspace: &Path, out: &Path) -> Result<PathBuf, Box<dyn Error>> {
    // The outer Cargo has locked its own target directory. This one lies beside `OUT_DIR`'s parent
    // rather than in it, so that check, clippy, build and test all share one build.
    let target_dir = out.ancestors().nth(2).unwrap_or(out).join("gpulane-embedded");
    let target = env::var("TARGET")?;
    let (profile, directory) =
        if env::var("PROFILE")? == "release" { ("release", "release") } else { ("dev", "debug") };

    let mut cargo = Command::new(env::var("CARGO")?);
    cargo.current_dir(workspace).args(["build", "--quiet", "--profile", profile, "--target", &target]);
    cargo.args(["--config", &format!("profile.{profile}.strip='debuginfo'")]);
    cargo.args(LIBRARIES.iter().map(|(name, _)| format!("--package=gpulane-{name}")));
    cargo.env("CARGO_TARGET_DIR", &target_dir).env("CARGO_BUILD_BUILD_DIR", &target_dir);
    // Lints and instrumentation of the outer build have no place in libraries that other programs load.
    for variable in ["RUSTC_WORKSPACE_WRAPPER", "CLIPPY_ARGS", "RUSTFLAGS", "CARGO_ENCODED_RUSTFLAGS"] {
        cargo.env_remove(variable);
    }
    if !cargo.status()?.success() {
        return Err("the embedded libraries did not build".into());
    }
    Ok(target_dir.join(target).join(directory))
}

/// A library with NVIDIA's soname and symbol version, whose functions are those of the remote libcuda that it needs.
///
/// The loader binds a versioned reference to a symbol without a version. So only the one function that tells the two
/// runtimes apart is here.
fn link_stand_in(
    built: &Path,
    out: &Path,
    soname: &str,
    runtime: Option<u32>,
) -> Result<PathBuf, Box<dyn Error>> {
    let function =
        |version| format!("int cudaRuntimeGetVersion(int *v) {{ return v ? (*v = {version}, 0) : 1; }}");
    fs::write(out.join("stand_in.c"), runtime.map(function).unwrap_or_default())?;
    fs::write(
        out.join("stand_in.map"),
        format!("{} {{ global: cuda*; local: *; }};", soname.replace('-', "_")),
    )?;
    let mut linker = Command::new(env::var("RUSTC_LINKER").unwrap_or("cc".into()));
    linker
        .current_dir(out)
        .args(["-shared", "-fPIC", "-nostdlib", "-s", "stand_in.c", "-o", soname, "-L"])
        .arg(built);
    linker.arg(format!("-Wl,-soname,{soname},--version-script=stand_in.map,-rpath,$ORIGIN,--no-as-needed"));
    if !linker.arg("-lgpulane_remote").status()?.success() {
        return Err(format!("{soname} did not link").into());
    }
    Ok(out.join(soname))
}

/// Reads a Makefile rule, `library: source source…`, in which a space inside a path is escaped.
fn watch_sources(rule: &str) {
    for source in rule.replace("\\ ", "\0").split_whitespace().skip(1) {
        watch(Path::new(&source.replace('\0', " ")));
    }
}

fn watch(path: &Path) {
    println!("cargo::rerun-if-changed={}", path.display());
}
