//! A program's own kernels on the simulated driver.

use gpulane::cudarc::driver::PushKernelArg;
use gpulane::{Context, sim};
use gpulane_testkit::Test;

use crate::support::{GRID, Kernels};

pub fn tests() -> Vec<Test> {
    let simulated = |name, body: fn()| Test::simulated(format!("twins::{name}"), "h100-1", body);
    vec![
        Test::any_gpu("twins::a_twin_runs_on_the_simulator_alone", a_twin_runs_on_the_simulator_alone),
        Test::no_driver("twins::adding_one_needs_no_driver", || {
            sim::add_twin("kernel", |_| Ok(())).unwrap();
            assert!(!sim::is_simulated() && sim::add_twin("a\0b", |_| Ok(())).is_err());
        }),
        simulated("a_write_outside_faults", || {
            faults(|launch| launch.write(launch.arg(0)?, &[0u32; 1 << 20]))
        }),
        simulated("a_misaligned_read_faults", || {
            faults(|launch| launch.read::<u32>(launch.arg::<u64>(0)? + 1, 1).map(drop))
        }),
        simulated("an_argument_of_another_size_faults", || faults(|launch| launch.arg::<u64>(2).map(drop))),
        simulated("a_panic_faults", || faults(|_| panic!("the twin's bug"))),
    ]
}

/// Launches `test_add` on four ones.
fn add() -> gpulane::Result<Vec<u32>> {
    let gpu = Kernels::load(&Context::open(0)?);
    let mut words = gpu.stream.clone_htod(&[1u32; 4])?;
    // SAFETY: these are the kernel's parameters.
    unsafe { gpu.stream.launch_builder(&gpu.add).arg(&mut words).arg(&4u64).arg(&5u32).launch(GRID) }?;
    gpu.stream.synchronize()?;
    Ok(gpu.stream.clone_dtoh(&words)?)
}

fn a_twin_runs_on_the_simulator_alone() {
    sim::add_twin("test_add", |launch| {
        let (words, value) =
            (launch.read::<u32>(launch.arg(0)?, launch.arg::<u64>(1)? as usize)?, launch.arg(2)?);
        launch.write(launch.arg(0)?, &[words.iter().sum(), value, launch.grid()[0], launch.block()[0]])
    })
    .unwrap();
    assert_eq!(sim::is_simulated(), gpulane_testkit::is_simulated());
    assert_eq!(add().unwrap(), if sim::is_simulated() { [4, 5, 128, 256] } else { [6; 4] });
}

fn faults(twin: fn(&sim::Launch) -> gpulane::Result<()>) {
    sim::add_twin("test_add", twin).unwrap();
    let Err(gpulane::Error::Cuda(error)) = add() else { panic!("the launch has succeeded") };
    assert_eq!(error.code(), Some(719));
}
