//! Unpacks the embedded libraries to a directory that only this user can write.

use std::fs::{self, DirBuilder};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::{env, iter};

use rustix::fs::{StatVfsMountFlags, statvfs};
use rustix::process::geteuid;

/// Two builds of one version differ in their digest, so neither loads the other's libraries.
const VERSION: &str = concat!(env!("CARGO_PKG_VERSION"), "-", env!("EMBEDDED_DIGEST"));

static CUDA: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/sim.so"));
static NVML: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/sim-nvml.so"));
static PRELOAD: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/preload.so"));
static REMOTE: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/remote.so"));
static STAND_INS: &[(&str, &[u8])] = include!(concat!(env!("OUT_DIR"), "/stand_ins.rs"));

/// The path of the preload library, which is unpacked if need be.
pub fn preload_library() -> io::Result<PathBuf> {
    const NAME: &str = "libgpulane_preload.so";
    Ok(in_cache("preload", |directory| unpack(directory, NAME, PRELOAD))?.join(NAME))
}

/// The directory of the libraries for remote GPUs, which are unpacked if need be, and those to preload.
pub fn remote_libraries() -> io::Result<(PathBuf, Vec<PathBuf>)> {
    let all = [&[("libcuda.so.1", REMOTE)], STAND_INS].concat();
    let directory = in_cache("remote", |directory| {
        all.iter().try_for_each(|(soname, bytes)| unpack_versioned(directory, soname, bytes))
    })?;
    let preloaded = all.iter().map(|(soname, _)| directory.join(soname)).collect();
    Ok((directory, preloaded))
}

/// Also gives it the name without the version, unless another has that.
fn unpack_versioned(directory: &Path, soname: &str, bytes: &[u8]) -> io::Result<()> {
    unpack(directory, soname, bytes)?;
    // A link, not a copy: a process that opens both names must get one library.
    match symlink(soname, directory.join(soname).with_extension("")) {
        Err(error) if error.kind() != io::ErrorKind::AlreadyExists => Err(error),
        _ => Ok(()),
    }
}

/// The directory that holds the simulated libcuda and libnvidia-ml, and nothing else.
pub(crate) fn driver_directory() -> io::Result<PathBuf> {
    in_cache("sim", |directory| {
        unpack_versioned(directory, "libcuda.so.1", CUDA)?;
        unpack_versioned(directory, "libnvidia-ml.so.1", NVML)
    })
}

/// Fills a directory in the first cache that works. Compute nodes often mount homes read-only.
fn in_cache(name: &str, fill: impl Fn(&Path) -> io::Result<()>) -> io::Result<PathBuf> {
    let variable = |name| env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
    let home = variable("XDG_CACHE_HOME").or_else(|| Some(variable("HOME")?.join(".cache")));
    let temporary =
        std::path::absolute(env::temp_dir())?.join(format!("gpulane-cache-{}", geteuid().as_raw()));

    let mut failures = Vec::new();
    for root in home.map(|home| home.join("gpulane")).into_iter().chain(iter::once(temporary)) {
        let directory = root.join(VERSION).join(name);
        match prepare(&root).and_then(|()| create(&directory)).and_then(|()| fill(&directory)) {
            Ok(()) => return Ok(directory),
            Err(error) => failures.push(format!("{}: {error}", root.display())),
        }
    }
    Err(io::Error::other(format!(
        "cannot unpack gpulane's libraries ({}); set XDG_CACHE_HOME to a directory of your own",
        failures.join("; ")
    )))
}

fn create(directory: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(directory)
}

/// Makes sure that the loader can load from `root`, and that nobody else can put a library there.
fn prepare(root: &Path) -> io::Result<()> {
    if root.as_os_str().as_bytes().iter().any(|byte| b" :;".contains(byte)) {
        return Err(io::Error::other("the loader splits paths at spaces, colons and semicolons"));
    }
    create(root)?;
    let entry = fs::symlink_metadata(root)?;
    if entry.uid() != geteuid().as_raw() || fs::metadata(root)?.mode() & 0o022 != 0 {
        return Err(io::Error::other("another user can write there"));
    }
    if statvfs(root)?.f_flag.contains(StatVfsMountFlags::NOEXEC) {
        return Err(io::Error::other("it is mounted noexec"));
    }
    Ok(())
}

/// Renames the file into place, so that processes racing here never load half of it.
fn unpack(directory: &Path, name: &str, bytes: &[u8]) -> io::Result<()> {
    let path = directory.join(name);
    if !fs::read(&path).is_ok_and(|present| present == bytes) {
        let mut file = tempfile::NamedTempFile::new_in(directory)?;
        file.write_all(bytes)?;
        file.persist(&path)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn a_cache_that_others_can_write_is_refused() {
        let root = tempfile::tempdir().unwrap();
        fs::set_permissions(&root, fs::Permissions::from_mode(0o777)).unwrap();
        assert_eq!(prepare(root.path()).unwrap_err().to_string(), "another user can write there");
    }

    #[test]
    fn a_damaged_library_is_replaced() {
        let directory = tempfile::tempdir().unwrap();
        fs::write(directory.path().join("lib.so"), b"wh0le").unwrap();
        unpack(directory.path(), "lib.so", b"whole").unwrap();
        assert_eq!(fs::read(directory.path().join("lib.so")).unwrap(), b"whole");
    }
}
