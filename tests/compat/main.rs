//! The two promises of docs/install.md: what was written against a release keeps working, and what was stored with it
//! opens whole. Each folder here holds one release and is never edited. scripts/check-compat runs its programs.

mod commands;
mod json;
mod stored;

use std::collections::{BTreeMap, HashSet};
use std::fs;
use std::path::{Path, PathBuf};

use gpulane_testkit::{Test, run, skip};
use sha2::{Digest, Sha256};

/// Each release's folder, and the SHA-256 of the `SHA256SUMS` in it.
const RELEASES: &[(&str, &str)] =
    &[("ff6e4e8", "75adca46d699d6758723aacf48338c7d410e1feef3041b57dae8ebaa57e063ec")];

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

/// It gets the release's folder.
type Check = fn(&Path);

fn main() {
    let checks: [(&str, Check); 7] = [
        ("its_api_is_still_there", its_api_is_still_there),
        ("its_command_lines_work", commands::work),
        ("its_addresses_open_whole", stored::addresses),
        ("its_keys_open_whole", stored::keys),
        ("its_topologies_open_whole", stored::topologies),
        ("its_calibrations_open_whole", stored::calibrations),
        ("its_leases_still_hold", stored::leases),
    ];
    let mut tests = vec![Test::no_driver("every_release_is_listed", every_release_is_listed)];
    for &(release, seal) in RELEASES {
        tests.push(Test::no_driver(format!("{release}::is_unedited"), move || {
            is_unedited(&folder(release), seal)
        }));
        tests.extend(checks.map(|(name, check)| {
            Test::simulated(format!("{release}::{name}"), "dgx1-v100", move || check(&folder(release)))
                .env("GPULANE_CALIBRATION", "")
        }));
    }
    run(tests)
}

fn folder(name: &str) -> PathBuf {
    let releases = Path::new(ROOT).join("tests/compat");
    if !releases.exists() {
        skip("needs the source tree");
    }
    releases.join(name)
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path())
}

fn every_release_is_listed() {
    let folders: HashSet<_> = entries(&folder("")).filter(|path| path.is_dir()).collect();
    assert_eq!(folders, RELEASES.iter().map(|(release, _)| folder(release)).collect());
}

fn checksum(file: &Path) -> String {
    Sha256::digest(fs::read(file).unwrap()).iter().map(|byte| format!("{byte:02x}")).collect()
}

fn files_below(path: PathBuf) -> Vec<PathBuf> {
    if path.is_dir() { entries(&path).flat_map(files_below).collect() } else { vec![path] }
}

fn is_unedited(release: &Path, seal: &str) {
    const ADVICE: &str = "users have this as it was, so mend gpulane instead";
    let manifest = release.join("SHA256SUMS");
    assert_eq!(checksum(&manifest), seal, "the list of files has changed; {ADVICE}");
    let text = fs::read_to_string(&manifest).unwrap();
    let lines = text.lines().map(|line| line.split_once("  ").unwrap());
    let mut sums: BTreeMap<_, _> = lines.map(|(sum, name)| (release.join(name), sum)).collect();
    for file in files_below(release.into()).into_iter().filter(|file| *file != manifest) {
        assert_eq!(sums.remove(&file), Some(&*checksum(&file)), "{file:?} is new or edited; {ADVICE}");
    }
    assert!(sums.is_empty(), "{:?} are missing", sums.keys());
}

/// `scripts/public-api --check` and the tests of crates/c hold the present lists against the code.
fn its_api_is_still_there(release: &Path) {
    let has_c = release.join("c-api.txt").exists();
    for list in ["public-api.txt"].into_iter().chain(has_c.then_some("c-api.txt")) {
        let [then, now] = [release, Path::new(ROOT)].map(|at| fs::read_to_string(at.join(list)).unwrap());
        let [then, now] = [&then, &now].map(|text| text.lines().collect::<HashSet<_>>());
        let gone: Vec<_> = then.difference(&now).copied().collect();
        assert!(gone.is_empty(), "these have left {list}, or have changed:\n{}", gone.join("\n"));
        if list == "c-api.txt" {
            let version = |line: &&str| line.split(' ').next().unwrap().parse::<u32>().unwrap();
            let is_sealed = now
                .difference(&then)
                .map(version)
                .min()
                .is_none_or(|added| Some(added) > then.iter().map(version).max());
            assert!(is_sealed, "a released version of the C interface has grown; raise GPULANE_API_VERSION");
        }
    }
}
