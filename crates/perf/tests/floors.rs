//! The program that measures the driver alone. Cargo builds it for `scripts/compare-peers`' test because of this one.

use std::process::Command;

#[test]
fn an_unknown_flag_is_named() {
    let output =
        Command::new(gpulane_testkit::program("gpulane-floors")).arg("--no-such-flag").output().unwrap();
    assert_eq!(output.status.code(), Some(2));
    assert!(String::from_utf8_lossy(&output.stderr).contains("--no-such-flag"));
}
