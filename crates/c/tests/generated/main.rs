//! Checks that the files which are made from this crate's source are current, and that the interface has only grown.
//!
//! `GPULANE_TEST_REWRITE=1 cargo test -p gpulane-c` writes them.

mod fortran;
mod interface;

use std::fs;
use std::path::{Path, PathBuf};

use cbindgen::{Bindings, Builder, Config};

const CRATE: &str = env!("CARGO_MANIFEST_DIR");

fn in_repository(name: &str) -> PathBuf {
    Path::new(CRATE).join("../..").join(name)
}

fn bindings() -> Bindings {
    let config = Config::from_file(Path::new(CRATE).join("cbindgen.toml")).unwrap();
    Builder::new().with_config(config).with_src(Path::new(CRATE).join("src/lib.rs")).generate().unwrap()
}

fn check(name: &str, text: &str) {
    if std::env::var_os("GPULANE_TEST_REWRITE").is_some() {
        fs::write(in_repository(name), text).unwrap();
    }
    let is_current = fs::read_to_string(in_repository(name)).is_ok_and(|stored| stored == text);
    assert!(is_current, "{name} is out of date: run GPULANE_TEST_REWRITE=1 cargo test -p gpulane-c");
}

#[test]
fn the_header_is_current() {
    let mut header = Vec::new();
    bindings().write(&mut header);
    // cbindgen gives a long declaration either one line, or one for each argument.
    let lines =
        String::from_utf8(header).unwrap().lines().map(|line| wrap(line, "", 4) + "\n").collect::<String>();
    check("include/gpulane.h", &lines);
}

#[test]
fn the_fortran_module_is_current() {
    check("include/gpulane.f90", &fortran::module(&bindings()));
}

#[test]
fn the_interface_has_only_grown() {
    let stored = fs::read_to_string(in_repository("c-api.txt")).unwrap();
    let list = interface::grow(&stored, &bindings()).unwrap_or_else(|gone| {
        panic!("programs depend on these, which have changed or are gone:\n{}", gone.join("\n"))
    });
    check("c-api.txt", &list);
    check("crates/c/gpulane.map", &interface::version_script(&list));
}

#[test]
fn a_changed_declaration_is_noticed() {
    let (bindings, all) = (bindings(), interface::grow("", &bindings()).unwrap());
    for (ours, earlier) in [("GPULANE_NOT_READY = 1", "GPULANE_NOT_READY = 7"), ("uint64_t tag,", "int tag,")]
    {
        let gone = interface::grow(&all.replace(ours, earlier), &bindings).unwrap_err();
        assert!(!gone.is_empty() && gone.iter().all(|line| line.contains(earlier)), "{gone:?}");
    }
}

/// Breaks a line of code after commas, and ends each piece but the last with `continuation`.
fn wrap(line: &str, continuation: &str, indent: usize) -> String {
    const WIDTH: usize = 118;
    match line.get(..WIDTH).filter(|_| !line.trim_start().starts_with("//")).and_then(|head| head.rfind(", "))
    {
        Some(at) => {
            let rest = format!("{:indent$}{}", "", &line[at + 2..]);
            format!("{},{continuation}\n{}", &line[..at], wrap(&rest, continuation, indent))
        }
        None => line.into(),
    }
}
