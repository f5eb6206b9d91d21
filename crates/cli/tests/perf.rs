//! `gpulane perf` and scripts/compare-peers. Nothing here depends on a speed.

use std::io::{BufRead, BufReader, Read};
use std::process::{Child, Command, Output, Stdio};

use gpulane_testkit::{Network, Test, program, run, skip};
use serde_json::{Value, json};

const TESTS: &str = "tag_lat tag_bw tag_cold put put_bw get get_bw am_lat am_bw stream_lat stream_bw atomic \
                     tag_bibw put_bibw get_bibw put_batch get_batch";

macro_rules! tests {
    ($constructor:ident $arguments:tt: $($body:ident),* $(,)?) => { [$(tests!(@one $constructor $arguments $body)),*] };
    (@one $constructor:ident ($($machine:expr)?) $body:ident) => { Test::$constructor(stringify!($body), $($machine,)? $body) };
}

fn main() {
    let each_test = TESTS
        .split(' ')
        .map(|test| Test::any_gpu(format!("{test}_verifies_its_data"), move || verifies(test)));
    let any = tests!(any_gpu(): the_gpu_can_start_the_transfers, each_memory_takes_its_protocol, a_lane_can_be_forced, computing_peers_count_their_steps,
        a_matrix_product_is_timed_alone_and_beside, a_sweep_is_a_list_a_table_or_a_picture);
    let none = tests!(no_driver(): the_json_has_its_keys_and_its_figures_agree, bad_flags_are_named,
        a_server_on_loopback_ends_after_its_client, a_server_can_outlive_failed_and_killed_clients,
        a_client_fails_when_its_server_dies, a_connection_that_ucx_refuses_is_an_error);
    let apart = tests!(simulated("no-p2p-2"): all_pairs_show_which_are_staged, simulated_figures_are_labelled,
        a_failure_is_blamed_on_its_side,
        a_server_on_another_host_is_reached_over_ucx, the_comparison_goes_on_after_a_failed_step,
        the_comparison_times_every_workload);
    let collectives = [
        Test::any_gpu("collectives_verify_their_data", collectives_verify_their_data),
        Test::simulated("collectives_show_their_algorithm", "dgx1-v100", collectives_show_their_algorithm),
    ];
    run(each_test.chain(any).chain(none).chain(apart).chain(collectives))
}

fn collectives_verify_their_data() {
    let tests = [("all_reduce", 1.0, 4.0 / 3.0), ("broadcast", 1.0, 1.0)];
    for (test, parts, bus) in tests
        .into_iter()
        .chain(["all_gather", "reduce_scatter", "all_to_all"].map(|test| (test, 3.0, 2.0 / 3.0)))
    {
        for flags in ["-m host", "-m cuda", "-m cuda-async --start stream", "-m cuda --start graph"] {
            let result = local(&format!("--ranks 3 -t {test} {flags} -s 10004 -n 16"));
            let [time, bandwidth, on_bus] =
                ["latency_mean_us", "bandwidth_gbps", "bus_bandwidth_gbps"].map(|key| number(&result[key]));
            assert_eq!(
                (&result["test"], &result["ranks"], &result["iterations"]),
                (&json!(test), &json!(3), &json!(16))
            );
            assert!(
                (bandwidth * time * 1e3 / parts - 10004.0).abs() < 1e-3
                    && (on_bus / bandwidth - bus).abs() < 1e-9,
                "{result}"
            );
        }
    }
    fails("--local -t all_reduce -s 6", "multiple of 4");
    fails("--local --ranks 3", "need a collective");
    fails("127.0.0.1:1 -t broadcast", "no server");
    fails("--local -t all_to_all --algorithm ring", "these can: one-shot");
}

fn collectives_show_their_algorithm() {
    let table = text(&succeeds("--local --ranks 8 -t all_reduce -m cuda -s 8,1MiB -n 2").stdout);
    assert!(
        ["busbw", "tree, one kernel", "ring, one kernel"].iter().all(|part| table.contains(part)),
        "{table}"
    );
    assert_eq!(local("--ranks 4 -t all_reduce -m cuda -n 2 --algorithm two-shot")["algorithm"], "two-shot");
}

fn perf(flags: &str) -> Command {
    let mut command = Command::new(program("gpulane"));
    command.arg("perf").args(flags.split_whitespace());
    command
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into()
}

#[track_caller]
fn succeeds(flags: &str) -> Output {
    let output = perf(flags).output().unwrap();
    assert!(output.status.success(), "{flags}: {}", text(&output.stderr));
    output
}

#[track_caller]
fn fails(flags: &str, cause: &str) {
    let output = perf(flags).output().unwrap();
    let error = text(&output.stderr);
    assert!(matches!(output.status.code(), Some(1 | 2)) && error.contains(cause), "{flags}: {output:?}");
}

#[track_caller]
fn local(flags: &str) -> Value {
    serde_json::from_slice(&succeeds(&format!("--local --format json {flags}")).stdout).unwrap()
}

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap()
}

/// The command fails unless the right bytes arrived. 7 iterations leave a window of 3 partly used.
fn verifies(test: &str) {
    let window = if test.ends_with("bw") || test == "atomic" { 3 } else { 1 };
    let shapes =
        if test == "atomic" { &["-s 8"][..] } else { &["-s 100003", "-s 100 --pieces 37 --pitch 333"] };
    for (memory, shape) in ["host", "host-shared", "cuda"]
        .into_iter()
        .flat_map(|memory| shapes.iter().map(move |shape| (memory, shape)))
    {
        let result = local(&format!("-t {test} -m {memory} {shape} -O {window} -n 7"));
        assert_eq!(
            [&result["test"], &result["window"], &result["iterations"]],
            [&json!(test), &json!(window), &json!(7)]
        );
    }
}

fn the_gpu_can_start_the_transfers() {
    for (flags, protocol) in [
        ("graph_lat -m cuda -s 100003 --compute", "device bounce buffers"),
        ("graph_swap -m cuda-async -s 100 --pieces 37 --pitch 333", "device bounce buffers"),
        ("graph_swap -m cuda -s 100003 --compute --lane shm", "host staging"),
        ("kernel_lat -m cuda -s 100003", "zero copy"),
        ("kernel_lat -m cuda-async -s 9", "host staging"),
    ] {
        let result = local(&format!("-t {flags} -n 103"));
        assert_eq!([&result["protocol"], &result["iterations"]], [&json!(protocol), &json!(103)], "{flags}");
    }
    fails("--local -t graph_lat", "needs GPU memory");
}

fn each_memory_takes_its_protocol() {
    let memories = [
        ("host-shared", "zero copy"),
        ("cuda", "zero copy"),
        ("cuda-pool", "zero copy"),
        ("cuda-vmm", "zero copy"),
        ("cuda-async", "device bounce"),
        ("cuda-managed", "device bounce"),
    ];
    for (memory, protocol) in memories {
        let result = local(&format!("-t tag_bw -m {memory} -s 16MiB -O 2 -n 4"));
        assert!(result["protocol"].as_str().unwrap().starts_with(protocol), "{result}");
    }
}

fn a_lane_can_be_forced() {
    for lane in ["cuda_copy", "cuda_ipc", "shm"] {
        assert_eq!(local(&format!("-m cuda -n 3 --lane {lane}"))["lane"], lane);
    }
    fails("--local -m host --lane cuda_ipc", "uses shm instead of cuda_ipc");
}

/// More steps than a byte can count.
fn computing_peers_count_their_steps() {
    assert_eq!(local("-m cuda-async -s 5000 --compute -n 260")["iterations"], 260);
}

fn a_matrix_product_is_timed_alone_and_beside() {
    let times = &local("-t put_bw -m cuda -O 4 -n 40 --matmul 64 --copy-engines-only")["matmul"];
    assert!(
        times["side"] == 64 && number(&times["alone_us"]) > 0.0 && number(&times["beside_us"]) > 0.0,
        "{times}"
    );
    fails("--local -m cuda --matmul 100", "multiple of 64");
}

fn a_sweep_is_a_list_a_table_or_a_picture() {
    let sweep = "-t put -m cuda -s 3,1KiB..4KiB -n 2";
    let sizes: Vec<_> =
        local(sweep).as_array().unwrap().iter().map(|result| result["size"].clone()).collect();
    assert_eq!(sizes, [3, 1024, 2048, 4096]);
    let table = text(&succeeds(&format!("--local {sweep}")).stdout);
    let lines = table.lines().filter(|line| !line.starts_with("* Over 25% from the estimate"));
    assert!(lines.count() == 6 && table.contains("estimate") && table.contains(" 2 KiB "), "{table}");
    let svg = text(&succeeds(&format!("--local {sweep} --format svg")).stdout);
    assert!(
        svg.starts_with("<svg") && svg.trim_end().ends_with("</svg>") && svg.contains("put on cuda memory"),
        "{svg}"
    );
    assert_eq!(svg.matches("<circle").count(), 2 * sizes.len());
}

fn the_json_has_its_keys_and_its_figures_agree() {
    let result = local("-t tag_lat -s 1000 --time 30ms");
    let mut keys: Vec<_> = result.as_object().unwrap().keys().map(String::as_str).collect();
    keys.sort_unstable();
    let expected = "bandwidth_gbps estimate_gap estimated_bandwidth_gbps estimated_latency_us fallback gpu iterations lane \
        latency_max_us latency_mean_us latency_min_us latency_p90_us latency_p99_us latency_us matmul memory \
        messages_per_s peer_gpu pieces protocol simulated size test version window";
    assert_eq!((keys.join(" "), &result["version"]), (expected.into(), &json!(1)));
    let [min, median, p90, p99, max, mean] = ["min_", "", "p90_", "p99_", "max_", "mean_"]
        .map(|which| number(&result[format!("latency_{which}us")]));
    assert!([0.0, min, median, p90, p99, max].is_sorted() && min <= mean, "{result}");
    let (rate, gbps) = (number(&result["messages_per_s"]), number(&result["bandwidth_gbps"]));
    assert!(
        (rate * mean / 1e6 - 1.0).abs() < 1e-9 && (rate * 1000.0 / 1e9 / gbps - 1.0).abs() < 1e-9,
        "{result}"
    );
}

fn bad_flags_are_named() {
    for (flags, cause) in [
        ("-t put", "<HOST|--local|--team>"),
        ("--local -s 0", "not a size"),
        ("--local -s 9..8", "ends before it starts"),
        ("--local -n 0", "--iterations"),
        ("--local -t put -O 0", "window must be"),
        ("--local -t tag_lat -O 2", "takes no window"),
        ("--local -t atomic -s 16", "8 bytes"),
        ("--local --pieces 0", "--pieces must be"),
        ("--local --pieces 2 --pitch 4", "overlap"),
        ("--local -s 8EiB --pieces 1000", "1 TiB"),
        ("--local --compute", "GPU memory"),
        ("--local --all-pairs", "GPU memory"),
        ("--local --format svg", "several sizes"),
        ("--local --lane fast", "no lane"),
        ("--local --peer-cpu 99999", "no CPU 99999"),
        ("--local -m cuda", "libcuda"),
        ("127.0.0.1 --lane cuda_copy", "use --local"),
    ] {
        fails(flags, cause);
    }
}

struct Server {
    process: Child,
    log: BufReader<std::process::ChildStderr>,
    /// The flags that lead a client to it.
    place: String,
}

impl Server {
    fn start(flags: &str) -> Self {
        Self::listening(perf(&format!("-p 0 {flags}")), "127.0.0.1")
    }

    fn listening(mut command: Command, ip: &str) -> Self {
        let mut process = command.stderr(Stdio::piped()).spawn().unwrap();
        let mut server =
            Self { log: BufReader::new(process.stderr.take().unwrap()), process, place: String::new() };
        let line = server.line();
        let port =
            line.strip_prefix(&format!("Waiting for a client on {ip}:")).unwrap_or_else(|| panic!("{line}"));
        server.place = format!("{ip} -p {port}");
        server
    }

    fn line(&mut self) -> String {
        self.log.by_ref().lines().next().unwrap().unwrap()
    }

    /// Returns once the client has finished a short case and gone on to the many that follow.
    fn busy_client(&self) -> (Child, impl Read + use<>) {
        let flags = format!("{} --time 200ms -s 8{}", self.place, ",8".repeat(1000));
        let mut client = perf(&flags).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let mut table = client.stdout.take().unwrap();
        table.read_exact(&mut [0]).unwrap();
        (client, table)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

fn a_server_on_loopback_ends_after_its_client() {
    let mut server = Server::start("");
    assert!(text(&succeeds(&format!("{} -t get -s 8,16 -n 5", server.place)).stdout).contains("16 B"));
    assert!(server.process.wait().unwrap().success());
}

fn a_server_can_outlive_failed_and_killed_clients() {
    let server = Server::start("--keep-serving");
    fails(&format!("{} --peer-cpu 99999", server.place), "the peer failed");
    let (mut client, _table) = server.busy_client();
    client.kill().and_then(|()| client.wait()).unwrap();
    succeeds(&format!("{} -n 5", server.place));
}

fn a_client_fails_when_its_server_dies() {
    let server = Server::start("");
    let (client, _table) = server.busy_client();
    drop(server);
    let output = client.wait_with_output().unwrap();
    assert!(output.status.code() == Some(1) && text(&output.stderr).contains("lost"), "{output:?}");
}

fn a_connection_that_ucx_refuses_is_an_error() {
    // With no UCX at all, the error names it too.
    let output = perf("--local --lane ucx -m host -n 1").env("UCX_TLS", "self").output().unwrap();
    assert!(output.status.code() == Some(1) && text(&output.stderr).contains("UCX"), "{output:?}");
}

fn a_server_on_another_host_is_reached_over_ucx() {
    let network = Network::new(2);
    let on = |host, flags: &str| {
        let mut command = network.command(host, program("gpulane"));
        command.arg("perf").args(flags.split(' '));
        command
    };
    let ip = network.ip(0).to_string();
    let mut server = Server::listening(on(0, &format!("-p 0 --bind {ip}")), &ip);
    let output = on(1, &format!("{} -t get_bw -m cuda -s 300000 -O 3 -n 7 --format json", server.place))
        .output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");
    assert_eq!(serde_json::from_slice::<Value>(&output.stdout).unwrap()["lane"], "ucx");
    assert!(server.process.wait().unwrap().success());
}

fn all_pairs_show_which_are_staged() {
    let results = local("-t put -m cuda -s 64KiB -n 2 --all-pairs");
    let way = |result: &Value| {
        json!([result["gpu"], result["peer_gpu"], result["lane"], result["fallback"].is_string()])
    };
    let ways: Vec<_> = results.as_array().unwrap().iter().map(way).collect();
    let expected = json!([
        [0, 0, "cuda_ipc", false],
        [0, 1, "shm", true],
        [1, 0, "shm", true],
        [1, 1, "cuda_ipc", false]
    ]);
    assert_eq!(json!(ways), expected);
    assert!(number(&results[1]["estimated_latency_us"]) > number(&results[0]["estimated_latency_us"]));
}

fn simulated_figures_are_labelled() {
    let output = succeeds("--local -m cuda -s 8,16 -n 2 --format svg");
    assert!([output.stdout, output.stderr].iter().all(|stream| text(stream).contains("mean nothing")));
    assert_eq!(local("-m cuda -n 2")["simulated"], true);
}

fn a_failure_is_blamed_on_its_side() {
    fails("--local -m cuda --gpu 2", "on cuda: there is no GPU 2");
    fails("--local -m cuda --peer-gpu 2", "the peer failed: there is no GPU 2");
    fails("--local -t put -m cuda -s 512GiB", "on cuda: cannot allocate");
}

fn comparison() -> Command {
    let script = std::path::Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../../scripts/compare-peers"));
    if !script.exists() {
        skip("the source tree is not here");
    }
    Command::new(script)
}

fn the_comparison_times_every_workload() {
    let flags = ["--rows=growth,buffers,weights,pages,threads,host-threads", "--step-limit=60", "--gpulane"];
    let output = comparison().args(flags).arg(program("gpulane")).output().unwrap();
    let (report, log) = (text(&output.stdout), text(&output.stderr));
    assert!(report.contains(", 0 not measured") && !report.contains("Failed"), "{report}{log}");
    assert!(
        report.contains("| a round trip, 1,000 idle endpoints |") && report.contains("four workers: "),
        "{report}"
    );
    let flags = ["--rows=one-source", "--only=gpulane", "--gpulane"];
    let output = comparison().args(flags).arg(program("gpulane")).output().unwrap();
    assert!(output.status.success() && text(&output.stdout).contains(" GB/s |"), "{output:?}");
}

fn the_comparison_goes_on_after_a_failed_step() {
    // A directory with no UCX in it.
    let flags = [
        "--rows=get,compute",
        "--cpus=none",
        "--step-limit=60",
        "--ucx",
        env!("CARGO_MANIFEST_DIR"),
        "--gpulane",
    ];
    let output = comparison().args(flags).arg(program("gpulane")).output().unwrap();
    let (report, log) = (text(&output.stdout), text(&output.stderr));
    let rows: Vec<Vec<_>> = report
        .lines()
        .filter(|line| line.starts_with("| get"))
        .map(|row| row.split(" | ").collect())
        .collect();
    let [target, floor] = &rows[..] else { panic!("{report}{log}") };
    assert!(target[1].ends_with("µs") && target[2].is_empty() && target[6] == "not measured |", "{report}");
    assert!(floor[2].ends_with("µs") && floor[5].contains("met"), "{report}");
    assert!(
        report.contains("mean nothing") && report.matches("ucx_perftest was not found").count() == 2,
        "{report}"
    );
    assert_eq!(output.status.code(), Some(1));
}
