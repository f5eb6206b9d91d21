//! Large modules, kept on disk by their digest, so that a program's next run need not send them.
//!
//! It is only a cache: whatever fails here, the client sends the module.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;
use std::time::SystemTime;

use gpulane_remote_protocol::image;

/// Beyond this, those that were used longest ago are removed.
const MOST_BYTES: u64 = 2 << 30;

fn directory() -> Option<PathBuf> {
    let variable = |name| std::env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
    Some(
        variable("XDG_CACHE_HOME")
            .or_else(|| Some(variable("HOME")?.join(".cache")))?
            .join("gpulane/modules"),
    )
}

fn name(digest: &[u8; 32]) -> String {
    digest.iter().map(|byte| format!("{byte:02x}")).collect()
}

pub fn find(digest: &[u8; 32]) -> Option<Vec<u8>> {
    let path = directory()?.join(name(digest));
    let bytes = fs::read(&path).ok().filter(|bytes| image::digest(bytes) == *digest)?;
    let _ = File::open(path).and_then(|file| file.set_modified(SystemTime::now()));
    Some(bytes)
}

pub fn keep(bytes: &[u8]) -> io::Result<()> {
    let directory = directory().ok_or(io::ErrorKind::NotFound)?;
    fs::DirBuilder::new().recursive(true).mode(0o700).create(&directory)?;
    let mut file = tempfile::NamedTempFile::new_in(&directory)?;
    file.write_all(bytes)?;
    file.persist(directory.join(name(&image::digest(bytes))))?;

    let describe = |entry: fs::DirEntry| {
        let facts = entry.metadata().ok()?;
        Some((facts.modified().ok()?, facts.len(), entry.path()))
    };
    let (mut files, mut total): (Vec<_>, _) =
        (fs::read_dir(directory)?.flatten().filter_map(describe).collect(), 0);
    files.sort();
    for (_, len, path) in files.into_iter().rev() {
        total += len;
        if total > MOST_BYTES {
            fs::remove_file(path)?;
        }
    }
    Ok(())
}
