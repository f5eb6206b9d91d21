//! Twins of tests/kernels/kernels.cu.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use super::{Launch, Twin};
use crate::error::Result;

pub const TWINS: &[Twin] = &[
    Twin { name: "test_fill", params: &[8, 8, 4, 8], run: fill },
    Twin { name: "test_check", params: &[8, 8, 4, 8], run: check },
    Twin { name: "test_add", params: &[8, 8, 4], run: add },
];

/// As in the kernel.
const LONGEST_DELAY: Duration = Duration::from_secs(2);

fn pattern(index: u64, seed: u32) -> u8 {
    let mixed = (index as u32).wrapping_mul(2_654_435_761).wrapping_add(seed.wrapping_mul(0x9E37_79B9));
    (mixed.wrapping_add((index >> 32) as u32) >> 24) as u8
}

fn fill(launch: &Launch) -> Result {
    let seed = launch.param(2);
    std::thread::sleep(Duration::from_nanos(launch.param(3)).min(LONGEST_DELAY));
    launch.update(launch.param(0), launch.param(1), |index, _| pattern(index, seed))
}

fn check(launch: &Launch) -> Result {
    let (len, seed) = (launch.param(1), launch.param(2));
    let bytes = launch.readable(launch.param(0), len)?;
    // SAFETY: the index is inside the checked range.
    let wrong =
        (0..len).filter(|&index| unsafe { bytes.add(index as usize).read() } != pattern(index, seed)).count();
    if wrong > 0 {
        launch.atomic_u64(launch.param(3))?.fetch_add(wrong as u64, SeqCst);
    }
    Ok(())
}

fn add(launch: &Launch) -> Result {
    let value = launch.param(2);
    launch.update(launch.param(0), launch.param(1), |_, old: u32| old.wrapping_add(value))
}
