//! `gpulane doctor`, the completions and the help.

use std::path::PathBuf;
use std::process::{Command, Output};
use std::time::Duration;

use gpulane::topology::Topology;
use gpulane_testkit::{Test, program, run, scratch};
use serde_json::Value;

fn main() {
    let tests = [
        Test::any_gpu("validation_passes_on_this_machine", validation_passes_on_this_machine),
        Test::simulated("pairs_without_peer_access_are_explained", "no-p2p-2", staged_pairs_are_explained),
        Test::simulated("a_failed_transfer_fails_the_validation", "no-p2p-2", a_failed_transfer_fails)
            .env("GPULANE_STRICT", "1"),
        Test::simulated("the_report_has_the_machine_and_no_key", "no-p2p-2", the_report_has_the_machine)
            .env("GPULANE_KEY", "a secret of thirty-two bytes ....")
            .env("GPULANE_SPIN", "1ms"),
        Test::simulated(
            "an_interrupted_run_leaves_its_results",
            "hgx-h100",
            an_interrupted_run_leaves_its_results,
        ),
        Test::simulated("every_feature_is_tried_over_nvlink", "hgx-h100", every_feature_is_tried)
            .env("CUDA_VISIBLE_DEVICES", "0,1"),
        Test::simulated("a_lane_that_is_off_is_named", "h100-1", a_lane_that_is_off_is_named)
            .env("GPULANE_LANES", "cuda_copy,shm"),
        Test::simulated("a_link_that_measured_slow_is_named", "h100-1", a_link_that_measured_slow_is_named),
        Test::no_driver("what_is_missing_has_a_remedy", what_is_missing_has_a_remedy)
            .env("GPULANE_UCX_PATH", "/no/such/ucx"),
        Test::no_driver("ucx_lists_its_transports", ucx_lists_its_transports),
        Test::no_driver("every_subcommand_has_examples_and_completes", every_subcommand_has_examples),
    ];
    run(tests.map(|test| test.env("UCX_NET_DEVICES", "lo")))
}

fn gpulane(words: &str) -> Output {
    Command::new(program("gpulane")).args(words.split_whitespace()).current_dir(scratch()).output().unwrap()
}

#[track_caller]
fn text(words: &str, status: i32) -> String {
    let output = gpulane(words);
    let text = String::from_utf8_lossy(&output.stdout).into_owned();
    assert_eq!(output.status.code(), Some(status), "{text}{}", String::from_utf8_lossy(&output.stderr));
    text
}

#[track_caller]
fn report(flags: &str, status: i32) -> Value {
    serde_json::from_str(&text(&format!("doctor --format json {flags}"), status)).unwrap()
}

fn check<'a>(report: &'a Value, name: &str) -> &'a Value {
    report["checks"].as_array().unwrap().iter().find(|check| check["name"] == name).unwrap()
}

fn validation_passes_on_this_machine() {
    let simulated = std::env::var_os("GPULANE_SIMULATED").is_some();
    let table = text(if simulated { "doctor --validate --size 1MiB" } else { "doctor --validate" }, 0);
    println!("{table}");
    let lines: Vec<_> =
        table.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect();
    for start in
        ["driver ok CUDA 1", "ipc ok", "1 0 to 0 ok cuda_copy zero copy", "2 0 to 0 ok cuda_ipc zero copy"]
    {
        assert!(lines.iter().any(|line| line.starts_with(start)), "no line starts with {start}");
    }
    assert_eq!(table.contains("simulated"), simulated);
    assert!(lines.iter().any(|line| line.starts_with("all_to_all 2 ok")));
    let [file] = &reports()[..] else { panic!("it writes one report") };
    let report: Value = serde_json::from_slice(&std::fs::read(file).unwrap()).unwrap();
    assert_eq!(report["simulated"], simulated);
}

fn reports() -> Vec<PathBuf> {
    let files = std::fs::read_dir(scratch()).unwrap().map(|entry| entry.unwrap().path());
    files.filter(|file| file.to_str().unwrap().contains("report")).collect()
}

fn the_report_has_the_machine() {
    assert_eq!(text("doctor --validate --report no/such/folder.json", 1), "", "it is refused at once");
    text("doctor --validate --size 1001 --report report.json", 0);
    assert_eq!(reports(), [scratch().join("report.json")]);
    let written = std::fs::read_to_string(&reports()[0]).unwrap();
    let report: Value = serde_json::from_str(&written).unwrap();
    assert!(report["variables"]["GPULANE_SPIN"] == "1ms" && !written.contains("a secret"), "{written}");
    std::fs::write(scratch().join("machine.json"), report["topology"].to_string()).unwrap();
    assert_eq!(text("topo --from machine.json --format json", 0), text("topo --format json", 0));
}

fn an_interrupted_run_leaves_its_results() {
    let file = scratch().join("report.json");
    std::fs::write(&file, "earlier").unwrap();
    let mut doctor = Command::new(program("gpulane"));
    doctor.args(["doctor", "--validate", "--size", "4KiB", "--report"]).arg(&file);
    assert!(!doctor.env("GPULANE_SPIN", "bad").output().unwrap().status.success());
    assert_eq!(std::fs::read_to_string(&file).unwrap(), "earlier");

    let mut running = doctor.env_remove("GPULANE_SPIN").spawn().unwrap();
    let so_far = loop {
        match serde_json::from_slice::<Value>(&std::fs::read(&file).unwrap()) {
            Ok(report) if report["transfers"][0].is_object() => break report,
            _ => std::thread::sleep(Duration::from_millis(20)),
        }
    };
    running.kill().and_then(|()| running.wait()).unwrap();
    assert!(so_far["complete"] == false && so_far["transfers"][0]["error"].is_null());
}

fn every_feature_is_tried() {
    let report = report("--validate --size 64KiB", 0);
    assert!(reports().is_empty(), "the JSON is the report");
    for transfer in report["transfers"].as_array().unwrap() {
        let passed =
            |test| transfer["results"].as_array().unwrap().iter().find(|result| result["test"] == test);
        assert!(
            ["put_batch", "get_batch", "all_reduce"].map(passed).iter().all(Option::is_some),
            "{transfer}"
        );
        if transfer["from"] != transfer["to"] {
            assert_eq!(passed("graph_swap").unwrap()["protocol"], "device bounce buffers");
            assert_eq!(passed("kernel_lat").unwrap()["protocol"], "zero copy");
            assert_eq!(passed("all_reduce").unwrap()["is_kernel"], true);
        }
    }
    let collectives = report["collectives"].as_array().unwrap();
    assert!(collectives.len() == 5 && report["complete"] == true);
    assert!(
        collectives
            .iter()
            .all(|each| each["error"].is_null() && each["results"][1]["size"].as_u64() >= Some(32 << 10))
    );
}

fn staged_pairs_are_explained() {
    let report = report("--validate --size 256KiB", 0);
    assert_eq!(check(&report, "peer_access")["status"], "slow");
    let transfers = report["transfers"].as_array().unwrap();
    assert_eq!(transfers.len(), 8);
    for transfer in transfers {
        let large = &transfer["results"][1];
        let explained = large["fallback"].as_str().is_some_and(|why| why.contains("no peer access"));
        assert_eq!(explained, transfer["from"] != transfer["to"], "{transfer}");
        assert!(transfer["error"].is_null() && large["estimated_bandwidth_gbps"].as_f64() > Some(0.0));
    }
}

fn a_failed_transfer_fails() {
    let report = report("--validate --size 256KiB", 1);
    let transfers = report["transfers"].as_array().unwrap();
    assert_eq!(transfers.len(), 8, "it goes on after a failure");
    for transfer in transfers.iter().filter(|transfer| transfer["from"] != transfer["to"]) {
        assert!(transfer["error"].as_str().unwrap().contains("strict mode"), "{transfer}");
        let failed = transfer["failed"].as_array().unwrap();
        assert!(failed.contains(&"transfers".into()) && failed.contains(&"plans".into()), "{transfer}");
    }
}

fn a_lane_that_is_off_is_named() {
    let report = report("", 0);
    let ipc = check(&report, "ipc");
    assert!(ipc["status"] == "slow" && ipc["found"].as_str().unwrap().contains("cuda_ipc"), "{ipc}");
}

fn a_link_that_measured_slow_is_named() {
    let (mut topology, file) = (Topology::discover().unwrap(), scratch().join("calibration.json"));
    let gpu = Some(topology.gpus()[0].sys_device());
    let times = [(8, Duration::from_micros(10)), (256 << 20, Duration::from_secs(1))];
    topology.calibrate(None, gpu, Duration::ZERO, &times).unwrap();
    topology.save_calibration(&file).unwrap();
    let output =
        Command::new(program("gpulane")).arg("doctor").env("GPULANE_CALIBRATION", file).output().unwrap();
    let text = String::from_utf8_lossy(&output.stdout);
    let line = text.lines().find(|line| line.starts_with("estimates")).unwrap();
    assert!(line.contains(" slow ") && line.contains("host memory to GPU 0"), "{text}");
}

fn what_is_missing_has_a_remedy() {
    let report = report("", 0);
    assert!(report["version"] == 1 && report["simulated"] == false && report.get("transfers").is_none());
    for missing in ["driver", "nvml", "ucx", "key"].map(|name| check(&report, name)) {
        assert!(missing["status"] == "missing" && missing["remedy"].is_string(), "{missing}");
    }
    assert_eq!(check(&report, "shm")["status"], "ok");
    let output = gpulane("doctor --validate");
    assert!(
        !output.status.success() && String::from_utf8_lossy(&output.stderr).contains("no GPU to validate")
    );
}

fn ucx_lists_its_transports() {
    let report = report("", 0);
    let found = check(&report, "ucx")["found"].as_str().unwrap();
    if found.contains("libucp.so.0: cannot open") {
        gpulane_testkit::skip("UCX is not installed");
    }
    assert!(found.starts_with("1.") && found.contains("tcp/lo"), "{found}");
    let no_network =
        Command::new(program("gpulane")).arg("doctor").env("UCX_TLS", "sm,self").output().unwrap();
    assert!(
        String::from_utf8_lossy(&no_network.stdout).contains("add tcp or rc to UCX_TLS"),
        "{no_network:?}"
    );
}

fn every_subcommand_has_examples() {
    let help = text("--help", 0);
    let listed = help.lines().skip_while(|line| *line != "Commands:").skip(1);
    let names: Vec<_> = listed.map_while(|line| line.split_whitespace().next()).collect();
    assert!(names.contains(&"doctor"), "{help}");
    let scripts = ["bash", "zsh", "fish"].map(|shell| text(&format!("completions {shell}"), 0));
    for name in names.into_iter().filter(|&name| name != "help") {
        let help = text(&format!("{name} --help"), 0);
        let examples = help.split_once("\nExample").map_or("", |(_, examples)| examples);
        assert!(examples.contains(&format!("gpulane {name}")), "{help}");
        assert!(scripts.iter().all(|script| script.contains(name)));
    }
}
