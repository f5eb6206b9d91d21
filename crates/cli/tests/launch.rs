//! `gpulane launch`, with shell scripts as ranks.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use gpulane_testkit::{Test, program, run};
use rustix::process::{Pid, Signal, kill_process};

fn main() {
    let without_gpus = [
        (
            "ranks_get_their_variables_and_labelled_lines",
            ranks_get_their_variables_and_labelled_lines as fn(),
        ),
        ("lines_stay_whole_and_bytes_stay_as_they_are", lines_stay_whole_and_bytes_stay_as_they_are),
        ("a_failure_is_named_and_ends_the_rest", a_failure_is_named_and_ends_the_rest),
        ("the_others_may_be_left_to_go_on", the_others_may_be_left_to_go_on),
        ("signals_are_passed_on", signals_are_passed_on),
        ("ranks_do_not_outlive_a_killed_launcher", ranks_do_not_outlive_a_killed_launcher),
        (
            "a_daemon_that_keeps_the_pipe_does_not_hold_it_up",
            a_daemon_that_keeps_the_pipe_does_not_hold_it_up,
        ),
        ("mistakes_are_named", mistakes_are_named),
    ];
    run(without_gpus.into_iter().map(|(name, body)| Test::no_driver(name, body)).chain([
        Test::simulated("the_best_gpus_come_first", "dgx1-v100", the_best_gpus_come_first)
            .env("CUDA_VISIBLE_DEVICES", "0,5,6,7"),
        Test::any_gpu("its_ranks_form_a_team", its_ranks_form_a_team),
    ]))
}

fn launch(flags: &str, script: &str) -> Command {
    let mut command = Command::new(program("gpulane"));
    command.arg("launch").args(flags.split(' ')).args(["--", "sh", "-c", script]);
    command.stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

/// The status, the sorted lines of the output, and the errors.
fn finish(child: Child) -> (Option<i32>, Vec<String>, String) {
    let output = child.wait_with_output().unwrap();
    let mut lines = Vec::from_iter(String::from_utf8_lossy(&output.stdout).lines().map(String::from));
    lines.sort();
    (output.status.code(), lines, String::from_utf8_lossy(&output.stderr).into())
}

/// Starts it, and gives each rank's first line without its label.
fn started(ranks: usize, flags: &str, script: &str) -> (Child, Vec<String>) {
    let mut child = launch(&format!("-n {ranks}{flags}"), script).spawn().unwrap();
    let lines = BufReader::with_capacity(1, child.stdout.as_mut().unwrap()).lines();
    let lines = lines.take(ranks).map(|line| line.unwrap()[4..].into()).collect();
    (child, lines)
}

fn await_end(pid: &str) {
    let runs =
        || std::fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "));
    while runs() {
        std::thread::sleep(Duration::from_millis(5));
    }
}

fn ranks_get_their_variables_and_labelled_lines() {
    let script =
        "echo $RANK $LOCAL_RANK $WORLD_SIZE $LOCAL_WORLD_SIZE $MASTER_ADDR $(cat); echo $MASTER_PORT >&2";
    let mut child = launch("-n 2", script).stdin(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(b"input").unwrap();
    let (status, lines, errors) = finish(child);
    assert_eq!(
        (status, lines),
        (Some(0), vec!["[0] 0 0 2 2 127.0.0.1 input".into(), "[1] 1 1 2 2 127.0.0.1".into()])
    );
    let ports = Vec::from_iter(errors.lines().map(|line| line[4..].parse::<u16>().unwrap()));
    assert!(ports.len() == 2 && ports[0] == ports[1]);
    assert_eq!(finish(launch("-n 2 --no-labels", "echo $RANK").spawn().unwrap()).1, ["0", "1"]);
}

fn lines_stay_whole_and_bytes_stay_as_they_are() {
    let (_, lines, _) = finish(
        launch("-n 4", "for i in $(seq 500); do printf $RANK; printf '%0300d\\n' 0; done").spawn().unwrap(),
    );
    assert_eq!(lines, Vec::from_iter((0..2000).map(|nth| format!("[{0}] {0}{1:0300}", nth / 500, 0))));
    let output = launch("-n 1", r"printf 'a\r\n\377\rb\n\nlast'").output().unwrap();
    assert_eq!(output.stdout, b"[0] a\r\n[0] \xff\r[0] b\n[0] \n[0] last\n");
}

fn a_failure_is_named_and_ends_the_rest() {
    // Rank 1 and its child ignore SIGTERM.
    let script = "[ $RANK = 1 ] && trap '' TERM; sleep 600 & echo $RANK $$ $!; wait";
    let (child, pids) = started(3, " --grace 200ms", script);
    let victim =
        pids.iter().find_map(|line| line.strip_prefix("2 ")?.split(' ').next()?.parse().ok()).unwrap();
    kill_process(Pid::from_raw(victim).unwrap(), Signal::ABORT).unwrap();
    let (status, _, errors) = finish(child);
    assert!(
        status == Some(134)
            && errors.contains("rank 2 failed with signal: 6 (SIGABRT)")
            && !errors.contains("rank 1"),
        "{errors}"
    );
    pids.iter().flat_map(|line| line.split(' ').skip(1)).for_each(await_end);

    let (status, _, errors) = finish(launch("-n 3", "[ $RANK = 1 ] && exit 7; sleep 600").spawn().unwrap());
    assert!(status == Some(7) && errors.contains("rank 1 failed with exit status: 7"), "{errors}");

    // A rank that crashes on being told to end is not the cause.
    let script = "trap 'kill -ABRT $$' TERM; [ $RANK = 1 ] && sleep 0.3 && exit 7; sleep 600 & wait";
    assert_eq!(finish(launch("-n 2", script).spawn().unwrap()).0, Some(7));
}

fn the_others_may_be_left_to_go_on() {
    let (status, lines, errors) =
        finish(launch("-n 2 --keep-going", "[ $RANK = 0 ] && exit 3; sleep 0.3; echo done").spawn().unwrap());
    assert!(status == Some(3) && lines == ["[1] done"] && errors.contains("rank 0 failed"), "{errors}");
}

fn signals_are_passed_on() {
    for (signal, name) in [(Signal::TERM, "TERM"), (Signal::USR1, "USR1")] {
        let (child, _) = started(
            2,
            "",
            &format!("trap 'echo saved; exit 0' {name}; echo ready; while :; do sleep 0.05 || true; done"),
        );
        kill_process(Pid::from_child(&child), signal).unwrap();
        let (status, lines, _) = finish(child);
        assert_eq!((status, lines), (Some(0), vec!["[0] saved".into(), "[1] saved".into()]));
    }
    let (child, _) = started(2, "", "echo ready; [ $RANK = 1 ] && kill -STOP $$; exec sleep 600");
    std::thread::sleep(Duration::from_millis(200));
    kill_process(Pid::from_child(&child), Signal::TERM).unwrap();
    assert_eq!(finish(child).0, Some(143));
}

fn ranks_do_not_outlive_a_killed_launcher() {
    let (mut child, pids) = started(2, "", "echo $$; exec sleep 600");
    child.kill().and_then(|()| child.wait()).unwrap();
    assert_eq!(pids.iter().inspect(|pid| await_end(pid)).count(), 2);
}

fn a_daemon_that_keeps_the_pipe_does_not_hold_it_up() {
    let (status, lines, _) = finish(launch("-n 1", "sleep 600 & echo $!").spawn().unwrap());
    kill_process(Pid::from_raw(lines[0][4..].parse().unwrap()).unwrap(), Signal::KILL).unwrap();
    assert_eq!(status, Some(0));
}

fn mistakes_are_named() {
    let full = std::fs::File::create("/dev/full").unwrap();
    let (status, _, errors) = finish(launch("-n 1", "echo lost").stdout(full).spawn().unwrap());
    assert!(status == Some(1) && errors.contains("No space left"), "{errors}");
    for count in ["0", "1025", "many"] {
        let (status, _, errors) = finish(launch(&format!("-n {count}"), "true").spawn().unwrap());
        assert!(status == Some(2) && errors.contains("from 1 to 1024"), "{errors}");
    }
    let output = Command::new(program("gpulane"))
        .args(["launch", "-n", "2", "--", "no-such-program"])
        .output()
        .unwrap();
    assert!(
        output.status.code() == Some(127)
            && String::from_utf8_lossy(&output.stderr).contains("no-such-program")
    );
}

fn the_best_gpus_come_first() {
    // GPU 0 has no NVLink to the other three.
    let (_, lines, errors) = finish(launch("-n 3", "echo $CUDA_VISIBLE_DEVICES").spawn().unwrap());
    assert_eq!(lines, [0, 1, 2].map(|rank| format!("[{rank}] 5,6,7,0")), "{errors}");
}

fn its_ranks_form_a_team() {
    let script = format!("exec '{}' perf --team -t all_gather -m cuda -n 3", program("gpulane").display());
    let (status, lines, errors) = finish(launch("-n 3", &script).spawn().unwrap());
    assert!(
        status == Some(0)
            && lines.iter().any(|line| line.starts_with("[0] all_gather on cuda memory, 3 ranks")),
        "{errors}"
    );
}
