//! The examples, run as a user runs them.

use std::io::{BufRead, BufReader, Lines};
use std::process::{Child, ChildStdout, Command, Stdio};

use gpulane_testkit::{Test, is_simulated, program, run, skip};

fn main() {
    let tests = [
        Test::simulated("all_64_pairs_of_a_dgx1_verify", "dgx1-v100", all_64_pairs_of_a_dgx1_verify),
        Test::simulated("sides_may_number_gpus_differently", "dgx1-v100", sides_may_number_gpus_differently),
        Test::simulated("sides_may_see_different_gpus", "dgx1-v100", sides_may_see_different_gpus),
        Test::simulated("device_lists_pick_the_pairs", "dgx1-v100", device_lists_pick_the_pairs),
        Test::simulated("every_mode_moves_every_memory", "no-p2p-2", every_mode_moves_every_memory),
        Test::simulated("a_server_takes_clients_at_once", "pcie-4", a_server_takes_clients_at_once),
        Test::simulated("a_failed_pair_fails_the_program", "no-p2p-2", a_failed_pair_fails_the_program),
        Test::simulated("bad_input_is_named", "pcie-4", bad_input_is_named),
        Test::simulated("ipv6_loopback_works", "h100-1", ipv6_loopback_works),
        Test::no_driver("a_missing_driver_is_named", || fails(example(&["--local"]), "libcuda")),
        Test::any_gpu("one_gpu_goes_zero_copy", one_gpu_goes_zero_copy),
        Test::any_gpu("managed_runs_verify", managed_runs_verify),
        Test::any_gpu("hello_goes_zero_copy_alone_and_as_two_ranks", || {
            let line = "[1.0, 2.0, 3.0] arrived by zero copy";
            assert_eq!(stdout(Command::new(program("hello"))), format!("{line}\n"));
            assert_eq!(as_two_ranks("hello"), [0, 1].map(|rank| format!("[{rank}] {line}")));
        }),
        Test::any_gpu("the_guide_prints_what_it_says", the_guide_prints_what_it_says),
        Test::simulated(
            "the_guide_prints_what_it_says_over_nvlink",
            "hgx-h100",
            the_guide_prints_what_it_says,
        ),
    ];
    run(tests
        .into_iter()
        .chain(on_every_lane("prefill_decode", prefill_decode))
        .chain(on_every_lane("stencil_3d", stencil_3d))
        .chain(on_every_lane("stencil_3d --graph", stencil_3d))
        .chain(on_every_lane("compute_and_put", compute_and_put)))
}

/// The lines of rank 0, and then those of rank 1.
fn as_two_ranks(example: &str) -> Vec<String> {
    let mut command = Command::new(program("gpulane"));
    command.args(["launch", "-n", "2", "--"]).arg(program(example));
    let mut lines = Vec::from_iter(stdout(command).lines().map(String::from));
    lines.sort_by_key(|line| line.starts_with("[1]"));
    lines
}

fn the_guide_prints_what_it_says() {
    let shown = include_str!("../docs/guide.md").lines().filter(|line| line.starts_with("[0] "));
    let printed = as_two_ranks("guide");
    assert_eq!(printed[..4], Vec::from_iter(shown));
    assert_eq!(printed[6], "[1] batch: [27, 25, 122, 123, 124, 125, 126, 127]");
}

/// Runs an example on each lane of one GPU, and on machines with several. `check` gets its output and the lane.
fn on_every_lane(example: &'static str, check: fn(&str, &str)) -> Vec<Test> {
    let (words, example) = (example, example.replace(" --", "_"));
    let test = |machine: Option<&'static str>, lane: &'static str| {
        let body = move || {
            let mut words = words.split(' ');
            let mut command = Command::new(program(words.next().unwrap()));
            command.args(words);
            match lane {
                "cuda_copy" => command.arg("--threads").env("CUDA_DEVICE_MAX_CONNECTIONS", "32"),
                "shm" if machine.is_none() => command.env("GPULANE_LANES", "shm"),
                "ucx" => {
                    gpulane_testkit::need_ucx();
                    command.env("GPULANE_LANES", "ucx").env("GPULANE_KEY", gpulane_testkit::Network::KEY)
                }
                _ => &mut command,
            };
            check(&stdout(command), lane)
        };
        match machine {
            Some(machine) => Test::simulated(format!("{example}::{lane}::{machine}"), machine, body),
            None => Test::any_gpu(format!("{example}::{lane}"), body),
        }
    };
    let several = [("dgx1-v100", "cuda_ipc"), ("dgx1-v100", "cuda_copy"), ("pcie-4", "cuda_ipc")];
    let one_gpu = ["cuda_ipc", "cuda_copy", "shm", "ucx"].map(|lane| test(None, lane));
    one_gpu.into_iter().chain(several.map(|(machine, lane)| test(Some(machine), lane))).collect()
}

fn example(words: &[&str]) -> Command {
    let mut command = Command::new(program("client_server_multi_dev"));
    command.args(words);
    command
}

#[track_caller]
fn stdout(mut command: Command) -> String {
    let output = command.stderr(Stdio::inherit()).output().unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    println!("{text}");
    assert!(output.status.success(), "{command:?} ended with {}", output.status);
    text
}

#[track_caller]
fn verifies(command: Command, pairs: usize) -> String {
    let text = stdout(command);
    assert_eq!(text.lines().last().unwrap(), format!("{pairs} pairs verified, 0 failed"));
    text
}

#[track_caller]
fn fails(mut command: Command, message: &str) {
    let output = command.output().unwrap();
    assert!(matches!(output.status.code(), Some(1 | 2)), "{output:?}");
    assert!(String::from_utf8_lossy(&output.stderr).contains(message), "{output:?}");
}

fn count(text: &str, words: &[&str]) -> usize {
    text.lines().filter(|line| words.iter().all(|word| line.contains(word))).count()
}

struct Server {
    child: Child,
    port: String,
    _lines: Lines<BufReader<ChildStdout>>,
}

impl Server {
    fn start(visible: &str, clients: &str) -> Self {
        let mut command = example(&["-p", "0", "--clients", clients]);
        let mut child = command.env("CUDA_VISIBLE_DEVICES", visible).stdout(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
        let port = lines.next().unwrap().unwrap().strip_prefix("listening on 127.0.0.1:").unwrap().into();
        Self { child, port, _lines: lines }
    }

    fn client(&self, visible: &str, words: &[&str]) -> Command {
        let mut command = example(&["-a", "127.0.0.1", "-p", &self.port, "-s", "70001"]);
        command.args(words).env("CUDA_VISIBLE_DEVICES", visible);
        command
    }

    fn succeeded(mut self) -> bool {
        self.child.wait().unwrap().success()
    }
}

fn all_64_pairs_of_a_dgx1_verify() {
    let text = verifies(example(&["--local", "-s", "300001"]), 64);
    // Each GPU has NVLinks to four others, and no peer access to the remaining three.
    assert_eq!(count(&text, &["cuda_ipc", "ok, zero copy"]), 8 * 5);
    assert_eq!(count(&text, &["shm", "ok, staged through host memory [1]"]), 8 * 3);
    assert_eq!([count(&text, &["peer access"]), count(&text, &["[1] ", "peer access"])], [1, 1]);
    // At this size a copy over one NVLink gets about half of the link's 24.2 GB/s.
    assert_eq!(count(&text, &["NV1 ", " 13.7 GB/s"]), 8 * 2);
    assert_eq!(count(&text, &["measured"]), 1, "only the notice that nothing is");
}

fn sides_may_number_gpus_differently() {
    let server = Server::start("7,6,5,4,3,2,1,0", "1");
    let text = verifies(server.client("2,0,1,3,6,7,4,5", &[]), 64);
    for (theirs, ours) in [5, 4, 7, 6, 3, 0, 2, 1].into_iter().enumerate() {
        assert_eq!(count(&text, &[&format!("sys_device {theirs} "), &format!("local device {ours}")]), 1);
    }
    assert_eq!(count(&text, &["zero copy"]), 8 * 5);
    assert!(server.succeeded());
}

fn sides_may_see_different_gpus() {
    let server = Server::start("5,1,0", "1");
    let text = verifies(server.client("0,3", &[]), 6);
    assert_eq!(count(&text, &["not visible here"]), 2);
    assert_eq!(count(&text, &["sys_device 2 ", "local device 0"]), 1);
    assert!(server.succeeded());
}

fn device_lists_pick_the_pairs() {
    let lists = ["--local", "--client-devices", "0000:06:00.0", "--server-devices", "7 0 1", "-s", "70001"];
    let text = verifies(example(&lists), 3);
    let lanes: Vec<_> =
        text.lines().filter(|line| line.contains("ok,")).map(|line| line.contains("cuda_ipc")).collect();
    assert_eq!(lanes, [false, true, true]);
}

fn every_mode_moves_every_memory() {
    for mode in ["stream", "tag", "am", "rma"] {
        for memory in ["host", "host-pinned", "cuda", "cuda-async", "cuda-vmm", "cuda-managed"] {
            let words = ["--local", "--client-devices", "0", "-c", mode, "-m", memory];
            let mut command = example(&words);
            command.args(["-v", "5", "-s", "30001", "-i", "2"]);
            verifies(command, 2);
        }
        verifies(example(&["--local", "-c", mode, "-s", "0"]), 4);
    }
}

fn a_server_takes_clients_at_once() {
    let server = Server::start("0,1", "4");
    // This one never finishes, so the others can only be served beside it.
    let mut endless = server.client("3", &["-i", "4000000000"]).stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(endless.stdout.take().unwrap()).lines();
    lines.next().unwrap().unwrap();
    std::thread::scope(|scope| {
        for mode in ["stream", "am", "rma"] {
            let client = server.client("1,2", &["-c", mode]);
            scope.spawn(|| verifies(client, 4));
        }
    });
    endless.kill().unwrap();
    endless.wait().unwrap();
    assert!(!server.succeeded(), "one of its clients was lost");
}

fn a_failed_pair_fails_the_program() {
    let output = example(&["--local"]).env("GPULANE_STRICT", "1").output().unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    assert_eq!(output.status.code(), Some(1), "{text}");
    assert_eq!(count(&text, &["FAILED", "strict mode"]), 2, "{text}");
    assert_eq!(text.lines().last().unwrap(), "2 pairs verified, 2 failed");
}

fn bad_input_is_named() {
    fails(example(&["--local", "--client-devices", "9"]), "9");
    fails(example(&["--local", "--server-devices", "first"]), "first");
    fails(example(&["--local", "-m", "tape"]), "cuda-vmm");
    let server = Server::start("0", "0");
    let client = server.client("0", &[]);
    assert!(server.succeeded());
    fails(client, "cannot reach 127.0.0.1");
}

fn ipv6_loopback_works() {
    if std::net::TcpListener::bind("[::1]:0").is_err() {
        skip("this machine has no IPv6 loopback address");
    }
    verifies(example(&["--local", "-6"]), 1);
}

const FIRST_GPU: [&str; 5] = ["--local", "--client-devices", "0", "--server-devices", "0"];

fn one_gpu_goes_zero_copy() {
    let text = verifies(example(&FIRST_GPU), 1);
    let row = text.lines().find(|line| line.contains("cuda_ipc") && line.contains("ok, zero copy")).unwrap();
    // A busy GPU earns the row a reason. A fallback must not.
    let is_slow = row.ends_with("ok, zero copy [1]") && text.contains("\n[1] over 25% from the estimate");
    assert!(row.ends_with("ok, zero copy") || is_slow, "{text}");
    assert_eq!(row.matches("GB/s").count(), if is_simulated() { 1 } else { 2 });
}

fn managed_runs_verify() {
    let mut command = Command::new(program("gpulane"));
    command.args(["run", "--managed", "--"]).arg(program("client_server_multi_dev"));
    command.args(FIRST_GPU).args(["-s", "65536"]);
    assert_eq!(count(&verifies(command, 1), &["ok, staged"]), 1);
}

fn prefill_decode(text: &str, lane: &str) {
    assert_eq!(count(text, &[&format!("8 requests over 32 layers came by {lane} and match")]), 2);
    assert_eq!(count(text, &["decoder 1 is lost"]), 1);
    assert_eq!(text.lines().last(), Some("80 of 80 blocks are free"));
}

fn compute_and_put(text: &str, lane: &str) {
    assert_eq!(count(text, &[&format!("summed 2048 squares that came by {lane}")]), 2);
}

fn stencil_3d(text: &str, lane: &str) {
    assert_eq!(count(text, &[&format!("by {lane} match the serial run")]), 8);
}
