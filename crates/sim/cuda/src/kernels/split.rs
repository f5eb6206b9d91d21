//! The twin of examples/split_over_hosts/smooth.cu.

use super::{Launch, Twin};
use crate::error::Result;

pub const TWINS: &[Twin] = &[Twin { name: "smooth", params: &[8, 8, 4], run: smooth }];

fn smooth(launch: &Launch) -> Result {
    let cells = u64::from(launch.param::<u32>(2));
    let before = launch.readable(launch.param(0), (cells + 2) * 4)?.cast::<[u32; 3]>();
    launch.update(launch.param::<u64>(1) + 4, cells, |index, _: u32| {
        // SAFETY: the three cells lie in the checked range.
        let [left, middle, right] = unsafe { before.byte_add(index as usize * 4).read_unaligned() };
        left.wrapping_add(middle.wrapping_mul(2)).wrapping_add(right) / 4
    })
}
