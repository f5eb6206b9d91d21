//! Programs that read each entry of `CUDA_VISIBLE_DEVICES` as a number, and ask NVML about the GPU of that index.

use std::process::Command;

use gpulane_testkit::machine::presets;
use gpulane_testkit::{Test, program, scratch, skip};
use nvml_wrapper::Nvml;

use crate::fixtures::{client, gpulane_run, preloaded, stdout};

pub fn tests() -> Vec<Test> {
    let mut slices_last = presets::mig_a100();
    slices_last.gpus[2].bus_id = (0, 1, 0, 0);
    vec![
        Test::any_gpu("numbers::are_nvmls", || {
            agreed(&mut run(&["--devices", "0"]));
        }),
        Test::simulated(
            "numbers::are_nvmls_where_cuda_has_another_order",
            "mixed-3",
            where_cuda_has_another_order,
        ),
        Test::simulated("numbers::are_the_machines_when_nested", "mixed-3", are_the_machines_when_nested),
        Test::simulated("numbers::serve_for_a_whole_gpu_before_any_slice", slices_last, || {
            assert_eq!(agreed(&mut run(&["--devices", "2"])), [0]);
        }),
        Test::simulated("numbers::give_way_to_uuids_from_the_first_slice_on", "mig-a100", || {
            for (map, kind) in [("1", "MIG-"), ("2", "GPU-")] {
                let output = run(&["--devices", map]).output().unwrap();
                let [shown, told] =
                    [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
                assert!(shown.lines().last().unwrap().starts_with(kind), "{output:?}");
                assert_eq!(
                    told.contains("gets UUIDs"),
                    kind == "GPU-",
                    "only a whole GPU is expected to have a number"
                );
            }
        }),
    ]
}

const REPORT: [&str; 4] = ["dlsym", "list", "printenv", "CUDA_VISIBLE_DEVICES"];

fn run(flags: &[&str]) -> Command {
    let mut command = gpulane_run(flags, &[&client("dlsym")]);
    command.args(REPORT).env("GPULANE_LEASE_DIR", scratch().join("leases"));
    command
}

/// The numbers in the variable, which must name to NVML the very GPUs that CUDA shows.
#[track_caller]
fn agreed(command: &mut Command) -> Vec<u32> {
    let Ok(nvml) = Nvml::init() else { skip("needs NVML") };
    let output = stdout(command);
    let (gpus, variable) = output.trim_end().rsplit_once('\n').unwrap();
    let numbers: Vec<u32> = variable.split(',').map(|entry| entry.parse().expect(entry)).collect();
    let by_nvml = numbers
        .iter()
        .map(|&index| nvml.device_by_index(index).unwrap().uuid().unwrap()[4..].replace('-', ""));
    assert_eq!(by_nvml.collect::<Vec<_>>(), gpus.lines().map(|line| &line[..32]).collect::<Vec<_>>());
    numbers
}

/// CUDA's GPUs 0, 1 and 2 are NVML's 2, 0 and 1.
fn where_cuda_has_another_order() {
    assert_eq!(agreed(&mut run(&["--devices", "0 2"])), [2, 1]);
    assert_eq!(agreed(&mut run(&["--lease", "3"])), [2, 0, 1]);
    assert_eq!(agreed(preloaded(client("dlsym"), &REPORT).env("GPULANE_DEVICES", "0 2")), [2, 1]);
    for (order, number) in [("PCI_BUS_ID", 0), ("FASTEST_FIRST", 2)] {
        assert_eq!(agreed(run(&["--devices", "0"]).env("CUDA_DEVICE_ORDER", order)), [number]);
    }
}

fn are_the_machines_when_nested() {
    assert_eq!(agreed(run(&["--devices", "1 0"]).env("CUDA_VISIBLE_DEVICES", "2,0")), [2, 1]);
    let mut site = preloaded(client("dlsym"), &REPORT);
    assert_eq!(agreed(site.env("GPULANE_DEVICES", "0").env("CUDA_VISIBLE_DEVICES", "2")), [1]);
    let gpulane = program("gpulane").display().to_string();
    let mut outer = gpulane_run(&["--devices", "2 0"], &[&gpulane]);
    assert_eq!(agreed(outer.args(run(&["--devices", "1"]).get_args())), [2]);
}
