//! Twins of the library's src/cuda/reduce.cuh and combine.cu.

use bytemuck::{AnyBitPattern, Pod};
use half::{bf16, f16};

use super::{Launch, Twin};
use crate::error::{Error, Result, ensure};

pub const TWINS: &[Twin] = &[Twin { name: "gpulane_combine", params: &[size_of::<Combine>()], run: combine }];

const F16: u32 = 9;
const BF16: u32 = 10;

#[repr(C)]
#[derive(Clone, Copy, AnyBitPattern)]
pub struct Math {
    data_type: u32,
    op: u32,
}

pub struct Ends {
    /// Each with whether it is wide.
    pub sources: Vec<(u64, bool)>,
    pub sinks: Vec<u64>,
    pub divisor: u32,
    pub has_wide_sinks: bool,
    pub is_aligned: bool,
}

/// Gives the bytes of the result, from those of each source.
macro_rules! fold {
    ($type:ty, $sources:expr, $op:expr, $divisor:expr, $plus:expr, $times:expr, $quotient:ty) => {{
        let mut sums: Vec<$type> = bytemuck::pod_collect_to_vec(&$sources[0]);
        for source in &$sources[1..] {
            for (a, b) in sums.iter_mut().zip(bytemuck::pod_collect_to_vec::<u8, $type>(source)) {
                let is_nan = (*a).partial_cmp(a).is_none();
                *a = match $op {
                    2 => $times(*a, b),
                    3 | 4 if is_nan || ($op == 3 && *a <= b) || ($op == 4 && *a >= b) => *a,
                    3 | 4 => b,
                    _ => $plus(*a, b),
                };
            }
        }
        if $divisor > 1 {
            sums.iter_mut().for_each(|sum| *sum = (*sum as $quotient / $divisor as $quotient) as $type);
        }
        bytemuck::cast_slice(&sums).to_vec()
    }};
}

fn convert<A: Pod, B: Pod>(bytes: &[u8], each: impl Fn(A) -> B) -> Vec<u8> {
    bytemuck::cast_slice(&Vec::from_iter(bytemuck::pod_collect_to_vec(bytes).into_iter().map(each))).to_vec()
}

impl Ends {
    pub fn combine(&self, launch: &Launch, Math { data_type, op }: Math, len: u64) -> Result {
        let mut addresses = self.sources.iter().map(|source| source.0).chain(self.sinks.iter().copied());
        ensure(
            !self.is_aligned || len < 16 || addresses.all(|at| at.is_multiple_of(16)),
            Error::MISALIGNED_ADDRESS,
        )?;
        if let ([(source, _)], 1) = (&self.sources[..], self.divisor) {
            return self.sinks.iter().try_for_each(|&sink| launch.copy(sink, *source, len));
        }
        let mut sources = Vec::new();
        for &(address, is_wide) in &self.sources {
            let len = len << u32::from(is_wide);
            // SAFETY: the range was just checked.
            let bytes = unsafe { std::slice::from_raw_parts(launch.readable(address, len)?, len as usize) };
            sources.push(match data_type {
                F16 if !is_wide => convert(bytes, f16::to_f32),
                BF16 if !is_wide => convert(bytes, bf16::to_f32),
                _ => bytes.to_vec(),
            });
        }
        macro_rules! integers {
            ($type:ty) => {
                fold!($type, sources, op, self.divisor, <$type>::wrapping_add, <$type>::wrapping_mul, i128)
            };
        }
        let result: Vec<u8> = match data_type {
            1 => integers!(i8),
            2 => integers!(u8),
            3 => integers!(i16),
            4 => integers!(u16),
            5 => integers!(i32),
            6 => integers!(u32),
            7 => integers!(i64),
            8 => integers!(u64),
            12 => fold!(f64, sources, op, self.divisor, std::ops::Add::add, std::ops::Mul::mul, f64),
            _ => fold!(f32, sources, op, self.divisor, std::ops::Add::add, std::ops::Mul::mul, f32),
        };
        let result = match data_type {
            F16 if !self.has_wide_sinks => convert(&result, f16::from_f32),
            BF16 if !self.has_wide_sinks => convert(&result, bf16::from_f32),
            _ => result,
        };
        for &sink in &self.sinks {
            // SAFETY: the range is checked.
            unsafe { launch.writable(sink, result.len() as u64)?.copy_from(result.as_ptr(), result.len()) };
        }
        Ok(())
    }
}

#[repr(C)]
#[derive(Clone, Copy, AnyBitPattern)]
struct Combine {
    math: Math,
    sink: u64,
    wide_sources: u64,
    len: u32,
    piece: u32,
    source_count: u32,
    divisor: u32,
    is_sink_wide: u32,
    is_aligned: u32,
    sources: [u64; 64],
}

fn combine(launch: &Launch) -> Result {
    let job: Combine = launch.param(0);
    let is_covered =
        job.piece > 0 && job.piece.is_multiple_of(16) && launch.grid == [job.len.div_ceil(job.piece), 1, 1];
    ensure(
        is_covered && launch.block == [256, 1, 1] && (1..=64).contains(&job.source_count),
        Error::LAUNCH_FAILED,
    )?;
    let sources = (0..job.source_count as usize)
        .map(|nth| (job.sources[nth], job.wide_sources >> nth & 1 != 0))
        .collect();
    let (has_wide_sinks, is_aligned) = (job.is_sink_wide != 0, job.is_aligned != 0);
    Ends { sources, sinks: vec![job.sink], divisor: job.divisor, has_wide_sinks, is_aligned }.combine(
        launch,
        job.math,
        job.len.into(),
    )
}
