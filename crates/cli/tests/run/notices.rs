//! What standard error tells of memory that escapes `--managed` or the limit.

use std::process::Command;

use gpulane_testkit::{Test, is_simulated};

use crate::fixtures::{client, compile, driver_path, gpulane_run};

const LIMITED: &[&str] = &["--managed", "--memory-limit", "64MiB"];

pub fn tests() -> Vec<Test> {
    vec![
        Test::any_gpu("notices::cu_mem_create_is_not_managed", cu_mem_create_is_not_managed),
        Test::simulated(
            "notices::a_limit_above_the_card_is_named",
            "dgx1-v100",
            a_limit_above_the_card_is_named,
        ),
        Test::any_gpu("notices::a_captured_allocation_is_named", a_captured_allocation_is_named),
        Test::any_gpu(
            "notices::arrays_and_graph_nodes_are_named_once",
            arrays_and_graph_nodes_are_named_once,
        ),
        Test::any_gpu("notices::host_memory_is_left_alone", host_memory_is_left_alone),
    ]
}

/// Standard output and standard error of a command that succeeds.
#[track_caller]
fn outputs(mut command: Command) -> [String; 2] {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {output:?}");
    [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap())
}

fn told(flags: &[&str], task: &str) -> String {
    let [_, errors] = outputs(gpulane_run(flags, &[&client("proc2"), "proc2", task]));
    errors
}

fn cu_mem_create_is_not_managed() {
    for flags in [LIMITED, &LIMITED[..1]] {
        let notice = told(flags, "create");
        let remedies = ["XLA_PYTHON_CLIENT_ALLOCATOR=cuda_async", "expandable_segments:False"];
        assert!(notice.contains("cannot be managed") && !notice.contains("the card has"), "{notice}");
        assert!(remedies.iter().all(|remedy| notice.contains(remedy)), "{notice}");
    }
    assert_eq!([told(&LIMITED[1..], "create"), told(LIMITED, "allocate")], ["", ""]);
}

fn a_limit_above_the_card_is_named() {
    let notice = told(&["--managed", "--memory-limit", "32GiB"], "create");
    assert!(notice.contains("told of 32768 MiB, but the card has 16384 MiB"), "{notice}");
}

fn a_captured_allocation_is_named() {
    for (flags, fate) in [
        (LIMITED, "is neither managed nor counted"),
        (&LIMITED[..1], "is not managed"),
        (&LIMITED[1..], "is not counted"),
    ] {
        let notice = told(flags, "capture");
        assert!(notice.contains("inside a CUDA graph") && notice.contains(fate), "{notice}");
    }
}

fn unusual() -> String {
    let source = include_str!("programs/unusual.c");
    let stand_in =
        is_simulated().then(|| compile("stand-in.so", source, &["-shared", "-fPIC", "-DSTAND_IN"]));
    let (driver, mut flags) = (driver_path(), vec!["-x", "none"]);
    flags.extend(stand_in.iter().map(|path| path.to_str().unwrap()).chain([driver.as_str()]));
    compile("unusual", source, &flags).display().to_string()
}

fn arrays_and_graph_nodes_are_named_once() {
    let program = unusual();
    for (how, what) in
        [("array", "arrays"), ("3d-array", "arrays"), ("mipmap", "arrays"), ("graph-node", "graph")]
    {
        let [results, notice] = outputs(gpulane_run(LIMITED, &[&program, how]));
        assert!(
            results == "0 0\n" && notice.lines().count() == 1 && notice.contains(what),
            "{how}: {results}{notice}"
        );
        assert_eq!(outputs(gpulane_run(&["--show-numbers"], &[&program, how])), ["0 0\n", ""]);
    }
}

/// Not every driver offers it, so the results are held against those without gpulane.
fn host_memory_is_left_alone() {
    let program = unusual();
    for how in ["host", "host-pool"] {
        let alone = outputs(gpulane_run(&[], &[&program, how]));
        assert_eq!(outputs(gpulane_run(LIMITED, &[&program, how])), alone, "{how}");
    }
}
