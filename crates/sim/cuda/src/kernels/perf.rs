//! Twins of crates/perf/src/kernels.cu.

use std::sync::atomic::Ordering::Release;

use super::{Launch, Twin};
use crate::error::Result;

pub const TWINS: &[Twin] = &[
    Twin { name: "perf_step", params: &[8, 8], run: step },
    Twin { name: "perf_matmul", params: &[8, 8, 8, 4], run: matmul },
    Twin { name: "floor_word", params: &[8, 8, 8, 4], run: word },
    Twin { name: "floor_ping_pong", params: &[8, 4, 4], run: ping_pong },
    Twin { name: "floor_pieces", params: &[8, 4], run: pieces },
];

fn step(launch: &Launch) -> Result {
    launch.update(launch.param(0), launch.param(1), |_, old: u8| old.wrapping_add(1))
}

fn matmul(launch: &Launch) -> Result {
    let n = u64::from(launch.param::<u32>(3));
    let matrix =
        |index| launch.readable(launch.param(index), (n * n).saturating_mul(4)).map(<*const u8>::cast::<f32>);
    let (a, b) = (matrix(0)?, matrix(1)?);
    // SAFETY: rows and columns are below `n`, so the element is inside the checked range.
    let at =
        |matrix: *const f32, row, column| unsafe { matrix.add((row * n + column) as usize).read_unaligned() };
    launch.update(launch.param(2), n * n, |index, _: f32| {
        (0..n).map(|k| at(a, index / n, k) * at(b, k, index % n)).sum()
    })
}

fn word(launch: &Launch) -> Result {
    launch.copy(launch.param(0), launch.param(1), 8)?;
    launch.atomic_u32(launch.param(2))?.store(launch.param(3), Release);
    Ok(())
}

fn ping_pong(launch: &Launch) -> Result {
    let (memory, done, rounds): (u64, u32, u32) = (launch.param(0), launch.param(1), launch.param(2));
    (2 * done + 1..=2 * (done + rounds)).try_for_each(|turn| {
        let to = 256 * u64::from(turn % 2);
        launch.copy(memory + to, memory + 256 - to, 16)?;
        launch.store(memory + to + 128, turn)
    })
}

fn pieces(launch: &Launch) -> Result {
    (0..u64::from(launch.grid[0])).try_for_each(|block| {
        let [to, from]: [u64; 2] = launch.load(launch.param::<u64>(0).wrapping_add(16 * block))?;
        launch.copy(to, from, launch.param::<u32>(1).into())
    })
}
