//! Runs a release's `commands.txt`, whose head describes it.

use std::path::Path;
use std::process::{Command, Stdio};
use std::{env, fs};

use gpulane_testkit::{need_ucx, program, scratch};

use crate::json;

pub fn work(release: &Path) {
    // Without it, `gpulane doctor` makes fewer checks.
    need_ucx();
    let list = fs::read_to_string(release.join("commands.txt")).unwrap();
    for (number, line) in list.lines().filter(|line| !line.starts_with('#')).enumerate() {
        let [name, status, keys, script] = line.splitn(4, '|').map(str::trim).collect::<Vec<_>>()[..] else {
            panic!("{line}")
        };
        let temporary = scratch().join(number.to_string());
        fs::create_dir(&temporary).unwrap();
        let output = shell(script).current_dir(release).env("TMPDIR", temporary).output().unwrap();
        assert_eq!(output.status.code(), Some(status.parse().unwrap()), "{script}: {output:?}");

        let (then, now) = (release.join("outputs").join(name), String::from_utf8(output.stdout).unwrap());
        if name.ends_with(".json") {
            let is_fixed = |key: &str| keys.split(' ').any(|fixed| fixed == key);
            json::assert_keeps(
                &json::read(&then),
                &serde_json::from_str(&now).expect(script),
                &is_fixed,
                script,
            );
        } else if name != "-" {
            assert_eq!(now, fs::read_to_string(then).unwrap(), "{script}");
        }
    }
}

/// With this build's `gpulane` on its path, and leases of its own.
pub fn shell(script: &str) -> Command {
    let path = format!("{}:{}", program("gpulane").parent().unwrap().display(), env::var("PATH").unwrap());
    let mut command = Command::new("sh");
    command.args(["-c", script]).env("PATH", path).env("GPULANE_LEASE_DIR", scratch().join("leases"));
    command.stdin(Stdio::null());
    command
}
