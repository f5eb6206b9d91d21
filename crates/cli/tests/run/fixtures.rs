//! Builds and runs the programs of these tests.

use std::ffi::{OsStr, OsString};
use std::io::Write;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use gpulane_testkit::machine::{Machine, uuid_text};
use gpulane_testkit::{Channel, Launch, program, scratch, skip};

/// The ways in which `client.c` can reach the driver.
pub const WAYS: [&str; 4] = ["linked", "dlsym", "proc1", "proc2"];

pub fn compile(name: &str, source: &str, flags: &[&str]) -> PathBuf {
    let path = scratch().join(name);
    let mut cc = Command::new("cc");
    cc.args(["-x", "c", "-", "-o"]).arg(&path).args(flags).arg("-ldl");
    let Ok(mut cc) = cc.stdin(Stdio::piped()).spawn() else { skip("needs a C compiler") };
    cc.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
    assert!(cc.wait().unwrap().success(), "{name} does not compile");
    path
}

/// The path of `client.c`, built for that way.
pub fn client(way: &str) -> String {
    let driver = driver_path();
    let flags: &[&str] = if way == "linked" { &["-DLINKED", "-x", "none", &driver] } else { &[] };
    compile(way, include_str!("programs/client.c"), flags).display().to_string()
}

/// The linker does not look in all the places where the loader does.
pub fn driver_path() -> String {
    // SAFETY: loading the driver runs only its initialisers.
    unsafe { libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_LAZY) };
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    maps.split_whitespace().find(|word| word.contains("/libcuda.so")).expect("no libcuda").into()
}

pub fn gpulane_run(flags: &[&str], words: &[&str]) -> Command {
    let mut command = Command::new(program("gpulane"));
    command.arg("run").args(flags).arg("--").args(words);
    command
}

/// A test that runs `body` under `gpulane run`.
pub fn under(flags: &'static [&str], body: fn(&mut Channel)) -> impl FnOnce() {
    let words = ["run"].iter().chain(flags).map(OsString::from);
    move || Launch::new().under([program("gpulane")]).under(words).spawn(body).join()
}

/// The machine's index of each GPU that the client lists.
#[track_caller]
pub fn listed(command: &mut Command) -> Vec<usize> {
    let gpus = Machine::from_environment().unwrap().gpus;
    let index =
        |line: &str| gpus.iter().position(|gpu| line.starts_with(&uuid_text(&gpu.uuid).replace('-', "")));
    stdout(command).lines().map(|line| index(line).unwrap()).collect()
}

/// The command as a site that preloads for everyone runs it.
pub fn preloaded(program: impl AsRef<OsStr>, arguments: &[&str]) -> Command {
    let mut command = Command::new(program);
    command.args(arguments).env("LD_PRELOAD", gpulane_simulate::preload_library().unwrap());
    command
}

/// What a command that succeeds writes to standard output.
#[track_caller]
pub fn stdout(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[track_caller]
pub fn assert_fails(command: &mut Command, code: i32, message: &str) {
    let output = command.output().unwrap();
    let said = String::from_utf8_lossy(&output.stderr).contains(message);
    assert!(output.status.code() == Some(code) && said, "{command:?}: {output:?}");
}
