//! Reductions on the host. src/cuda/reduce.cuh does the same on a GPU.

use half::{bf16, f16};

use super::data_type::{DataType, ReduceOp, with_type};

/// The elements that are accumulated at a time. They stay in the first-level cache.
const BLOCK: usize = 512;

/// Where elements lie. They are *wide* if they are partial results, which a half type keeps as `f32`.
#[derive(Clone, Copy)]
pub struct Elements {
    pub ptr: u64,
    pub is_wide: bool,
}

trait Number: Copy + Default + PartialOrd {
    fn plus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;
    fn over(self, divisor: u32) -> Self;
}

trait Element: Copy {
    type Wide: Number;
    fn widen(self) -> Self::Wide;
    fn narrow(wide: Self::Wide) -> Self;
}

macro_rules! numbers {
    ($($type:ty),*: $plus:expr, $times:expr, $quotient:ty) => {$(
        impl Number for $type {
            fn plus(self, other: Self) -> Self {
                $plus(self, other)
            }

            fn times(self, other: Self) -> Self {
                $times(self, other)
            }

            fn over(self, divisor: u32) -> Self {
                (self as $quotient / divisor as $quotient) as Self
            }
        }

        elements!($type, $type, std::convert::identity, std::convert::identity);
    )*};
}

macro_rules! elements {
    ($type:ty, $wide:ty, $widen:expr, $narrow:expr) => {
        impl Element for $type {
            type Wide = $wide;

            fn widen(self) -> $wide {
                $widen(self)
            }

            fn narrow(wide: $wide) -> Self {
                $narrow(wide)
            }
        }
    };
}

numbers!(i8, i16, i32, i64: Self::wrapping_add, Self::wrapping_mul, i64);
numbers!(u8, u16, u32, u64: Self::wrapping_add, Self::wrapping_mul, u64);
numbers!(f32, f64: std::ops::Add::add, std::ops::Mul::mul, Self);
elements!(f16, f32, f16::to_f32, f16::from_f32);
elements!(bf16, f32, bf16::to_f32, bf16::from_f32);

/// Combines `count` elements of the sources in their order, divides them, and writes them to `sink`.
///
/// # Safety
/// All are valid host memory for that many. The sink is one of the sources, or overlaps none.
pub unsafe fn combine(
    (data_type, op): (DataType, ReduceOp),
    sources: &[Elements],
    sink: Elements,
    count: usize,
    divisor: u32,
) {
    // SAFETY: the caller vouches for the memory.
    with_type!(data_type, T => unsafe { combine_as::<T>(op, sources, sink, count, divisor) })
}

/// # Safety
/// As for [`combine`].
#[allow(clippy::eq_op, reason = "only a NaN differs from itself")]
unsafe fn combine_as<T: Element>(
    op: ReduceOp,
    sources: &[Elements],
    sink: Elements,
    count: usize,
    divisor: u32,
) {
    let mut block = [T::Wide::default(); BLOCK];
    for first in (0..count).step_by(BLOCK) {
        let sums = &mut block[..BLOCK.min(count - first)];
        for (index, &source) in sources.iter().enumerate() {
            // SAFETY: the caller vouches for the source.
            unsafe {
                match op {
                    _ if index == 0 => fold::<T>(sums, source, first, |_, b| b),
                    ReduceOp::Sum | ReduceOp::Average => fold::<T>(sums, source, first, Number::plus),
                    ReduceOp::Product => fold::<T>(sums, source, first, Number::times),
                    ReduceOp::Min => {
                        fold::<T>(sums, source, first, |a, b| if a != a || a <= b { a } else { b })
                    }
                    ReduceOp::Max => {
                        fold::<T>(sums, source, first, |a, b| if a != a || a >= b { a } else { b })
                    }
                }
            }
        }
        if divisor > 1 {
            sums.iter_mut().for_each(|sum| *sum = sum.over(divisor));
        }
        for (index, &sum) in (first..).zip(&*sums) {
            // SAFETY: the caller vouches for the sink.
            unsafe {
                match sink.is_wide {
                    true => (sink.ptr as *mut T::Wide).add(index).write_unaligned(sum),
                    false => (sink.ptr as *mut T).add(index).write_unaligned(T::narrow(sum)),
                }
            }
        }
    }
}

/// # Safety
/// `source` has as many elements as `sums` from `first` on.
#[inline(always)]
unsafe fn fold<T: Element>(
    sums: &mut [T::Wide],
    source: Elements,
    first: usize,
    op: impl Fn(T::Wide, T::Wide) -> T::Wide,
) {
    for (index, sum) in (first..).zip(sums) {
        // SAFETY: the caller vouches for the source.
        let value = unsafe {
            match source.is_wide {
                true => (source.ptr as *const T::Wide).add(index).read_unaligned(),
                false => (source.ptr as *const T).add(index).read_unaligned().widen(),
            }
        };
        *sum = op(*sum, value);
    }
}
