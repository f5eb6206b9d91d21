//! Opens the files that a release has written.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use gpulane::topology::{Format, ImportOptions, Topology};
use gpulane::{Address, Context, Error, Key, PeerGpu, RemoteKey, Rights};
use gpulane_testkit::scratch;
use rustix::fs::{FlockOperation, flock};
use serde_json::{Value, json};

use crate::commands::shell;
use crate::entries;
use crate::json::{assert_keeps, read};

fn files(release: &Path, extension: &str) -> Vec<PathBuf> {
    let files: Vec<_> = entries(&release.join("stored"))
        .filter(|file| file.extension().is_some_and(|own| own == extension))
        .collect();
    assert!(!files.is_empty(), "the release has stored no {extension}");
    files
}

/// What the release told of that file.
fn fields(file: &Path) -> Value {
    read(Path::new(&format!("{}.fields.json", file.display())))
}

#[track_caller]
fn assert_whole(then: &Value, now: &Value, file: &Path) {
    assert_keeps(then, now, &|_| true, &file.display().to_string());
}

pub fn addresses(release: &Path) {
    let worker = Context::host().unwrap().worker().unwrap();
    let describe = |gpu: &PeerGpu| json!({"index": gpu.sys_device().index(), "bus_id": gpu.bus_id(), "uuid": gpu.uuid()});
    // An address states its worker's wire protocol after the magic number, the format and the length.
    let protocol = |bytes: &[u8]| u16::from_le_bytes([bytes[10], bytes[11]]);
    let present = protocol(&worker.address().unwrap().to_bytes());
    for file in files(release, "address") {
        let bytes = fs::read(&file).unwrap();
        let address = Address::from_bytes(&bytes).unwrap();
        let found = json!({
            "worker": address.worker().to_string(),
            "host_name": address.host_name(),
            "gpu": address.gpu().map(describe),
            "gpus": address.gpus().iter().map(describe).collect::<Vec<_>>(),
        });
        assert_eq!((found, address.to_bytes()), (fields(&file), bytes.clone()), "{file:?}");

        // Its worker is long gone. This side has no key, so it calls none of the ports in the address.
        match worker.connect(&address).unwrap_err() {
            Error::Version { ours, theirs, .. } => {
                assert!(
                    ours != theirs && (ours, theirs) == (present, protocol(&bytes)),
                    "{ours} and {theirs}"
                )
            }
            error => assert_eq!(protocol(&bytes), present, "an older protocol must be named, not: {error}"),
        }
    }
}

pub fn keys(release: &Path) {
    for file in files(release, "key") {
        assert_eq!(json!({"bytes": Key::from_file(&file).unwrap().as_bytes()}), fields(&file));
    }
    for file in files(release, "remote-key") {
        let bytes = fs::read(&file).unwrap();
        let key = RemoteKey::from_bytes(&bytes).unwrap();
        let [read, write] = [Rights::READ, Rights::WRITE].map(|right| key.rights().contains(right));
        let found =
            json!({"worker": key.worker().to_string(), "len": key.len(), "read": read, "write": write});
        assert_eq!((found, key.to_bytes()), (fields(&file), bytes), "{file:?}");
    }
}

pub fn topologies(release: &Path) {
    for file in files(release, "topology") {
        let mut written = Vec::new();
        Topology::from_file(&file, &ImportOptions::new()).unwrap().write(Format::Json, &mut written).unwrap();
        let (then, now) = (read(&file), serde_json::from_slice::<Value>(&written).unwrap());
        assert_whole(&then["machine"], &now["machine"], &file);
        // The rest follows from `machine`, and its estimates may improve.
        let is_fixed = |key: &str| ["uuid", "src", "dst", "link", "reachable", "calibrated"].contains(&key);
        assert_keeps(&then, &now, &is_fixed, &file.display().to_string());
    }
}

pub fn calibrations(release: &Path) {
    for file in files(release, "calibration") {
        // SAFETY: the harness's thread does not read the environment.
        unsafe { std::env::set_var("GPULANE_CALIBRATION", &file) };
        let (topology, copy) = (Topology::discover().unwrap(), scratch().join(file.file_name().unwrap()));
        let [first, second] = [0, 1].map(|index| topology.gpus()[index].sys_device());
        assert!(
            topology.pair(first, second).unwrap().direct().is_calibrated(),
            "{:?}",
            topology.assumptions()
        );
        topology.save_calibration(&copy).unwrap();
        assert_whole(&read(&file)["measurements"], &read(&copy)["measurements"], &file);
    }
}

/// A job that the release started may still be running when gpulane is upgraded.
pub fn leases(release: &Path) {
    let posted = scratch().join("leases/released.json");
    fs::create_dir(posted.parent().unwrap()).unwrap();
    for file in files(release, "lease") {
        fs::copy(&file, &posted).unwrap();
        let held = File::open(&posted).unwrap();
        flock(&held, FlockOperation::LockShared).unwrap();

        let (record, listing) = (read(&file), shell("gpulane leases --format json").output().unwrap());
        let mut expected = json!({"pids": [record["pid"]]});
        for key in ["job", "gpus", "wanted", "since", "command"] {
            expected[key] = record[key].clone();
        }
        assert_whole(&json!([expected]), &serde_json::from_slice(&listing.stdout).unwrap(), &file);
        let rival = format!("gpulane run --lease 1 --no-wait --devices {} true", record["gpus"][0]["uuid"]);
        assert_eq!(shell(&rival).status().unwrap().code(), Some(75));
    }
}
