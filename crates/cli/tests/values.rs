//! Sizes, times and `host:port` are read alike by every subcommand.

use std::io::{BufRead, BufReader, Read};
use std::process::{Child, Command, Stdio};

use gpulane_testkit::{Test, program, run, scratch, skip};

fn main() {
    run([
        Test::simulated(
            "a_size_with_a_whole_unit_is_the_same_everywhere",
            "h100-1",
            a_whole_unit_is_the_same,
        ),
        Test::simulated(
            "a_unit_of_one_letter_keeps_its_meaning_and_says_so",
            "h100-1",
            one_letter_is_announced,
        ),
        Test::simulated("a_time_has_a_unit_or_is_seconds", "h100-1", a_time_has_a_unit_or_is_seconds),
        Test::simulated("a_port_may_follow_an_ipv4_address", "h100-1", || ports_follow("127.0.0.1")),
        Test::simulated("a_port_may_follow_a_name", "h100-1", || ports_follow("localhost")),
        Test::simulated("a_port_may_follow_an_ipv6_address", "h100-1", || {
            if std::net::TcpListener::bind("[::1]:0").is_err() {
                skip("this machine has no IPv6 loopback address");
            }
            ports_follow("[::1]");
        }),
        Test::no_driver("a_bad_value_is_named", a_bad_value_is_named),
    ])
}

fn gpulane(words: &str) -> Command {
    let mut command = Command::new(program("gpulane"));
    command.args(words.split(' ')).env("GPULANE_LEASE_DIR", scratch().join("leases"));
    command.env("GPULANE_KEY", "a key for loopback tests");
    command
}

/// Standard output and standard error.
#[track_caller]
fn ends_with(status: i32, words: &str) -> [String; 2] {
    let output = gpulane(words).output().unwrap();
    assert_eq!(output.status.code(), Some(status), "{words}: {output:?}");
    [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap())
}

/// What `perf`, `run` and `doctor` make of a size, each with what it tells of that.
fn readings(size: &str) -> [(u64, String); 3] {
    [
        (format!("perf --local -n 1 --format json -s {size}"), "/size"),
        (format!("run --memory-limit {size} printenv GPULANE_MEMORY_LIMIT"), ""),
        (format!("doctor --validate --format json --size {size}"), "/transfers/0/results/1/size"),
    ]
    .map(|(words, field)| {
        let [output, errors] = ends_with(0, &words);
        let output: serde_json::Value = serde_json::from_str(&output).unwrap();
        let told = errors.lines().filter(|line| line.contains("is read as")).collect();
        (output.pointer(field).and_then(|bytes| bytes.as_u64()).unwrap(), told)
    })
}

fn a_whole_unit_is_the_same() {
    for (size, bytes) in [("64Ki", 65536), (".5MB", 500_000), ("1e4", 10_000)] {
        assert_eq!(readings(size), [(); 3].map(|()| (bytes, String::new())), "{size}");
    }
}

fn one_letter_is_announced() {
    let [perf, run, doctor] = readings("64k");
    assert_eq!([perf.0, run.0, doctor.0], [64_000, 65_536, 65_536]);
    assert!(perf.1.contains("64k is read as 64kB here, 64000 bytes"), "{perf:?}");
    assert!(run.1.contains("64k is read as 64kiB here, 65536 bytes") && run == doctor, "{run:?}");
    let [_, serve] = ends_with(1, "serve --quota 64k --key-file /no/such/key");
    assert!(serve.starts_with(&run.1), "{serve}");
}

fn a_time_has_a_unit_or_is_seconds() {
    let holder = format!("run --lease 1 {} run --lease 1 --job other", program("gpulane").display());
    for time in ["0.2", "200ms", "0.2s"] {
        ends_with(0, &format!("perf --local --time {time}"));
        let start = std::time::Instant::now();
        ends_with(75, &format!("{holder} --timeout {time} true"));
        assert!(start.elapsed().as_millis() >= 200, "{time}");
    }
}

struct Server(Child);

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// It ends the first line of a server.
fn port(output: impl Read) -> u16 {
    let line = BufReader::new(output).lines().next().unwrap().unwrap();
    line.rsplit_once(':').and_then(|(_, port)| port.parse().ok()).expect(&line)
}

fn ports_follow(host: &str) {
    let mut command = gpulane(&format!("perf --keep-serving --bind {host}:0"));
    let mut perf = Server(command.stderr(Stdio::piped()).spawn().unwrap());
    let at = port(perf.0.stderr.as_mut().unwrap());
    for place in [format!("{host}:{at}"), format!("{host} -p {at}"), format!("{host}:{at} -p {at}")] {
        ends_with(0, &format!("perf {place} -n 1"));
    }
    assert!(ends_with(1, &format!("perf {host}:{at} -p 0"))[1].contains("two ports"));

    let mut serve =
        Server(gpulane(&format!("serve --listen {host}:0")).stdout(Stdio::piped()).spawn().unwrap());
    let at = port(serve.0.stdout.as_mut().unwrap());
    assert!(ends_with(0, &format!("devices --devices {host}:{at}/0"))[0].contains("H100"));
}

fn a_bad_value_is_named() {
    for (status, words, cause) in [
        (2, "perf --local --time soon", "\"soon\" is not a time"),
        (2, "run --lease 1 --timeout soon true", "\"soon\" is not a time"),
        (2, "perf --local -s lots", "\"lots\" is not a size"),
        (2, "serve --quota lots", "\"lots\" is not a size"),
        (2, "perf 127.0.0.1:65536", "\"127.0.0.1:65536\" is no host:port"),
        (1, "serve --listen 127.0.0.1:65536", "\"127.0.0.1:65536\" is no host:port"),
    ] {
        let [_, errors] = ends_with(status, words);
        assert!(errors.contains(cause), "{words}: {errors}");
    }
}
