//! What collectives reduce, and how.

use std::any::TypeId;

/// Defines an enum whose variants are numbered from 1, for the wire and for kernels. Their order is part of the protocol.
macro_rules! coded {
    ($(#[$doc:meta])* $vis:vis enum $name:ident { $($(#[$each:meta])* $variant:ident = $text:literal,)* }) => {
        $(#[$doc])*
        #[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        $vis enum $name { $($(#[$each])* $variant,)* }

        impl $name {
            pub(super) const ALL: &[Self] = &[$(Self::$variant),*];

            /// 0 stands for none.
            pub(super) fn code(value: Option<Self>) -> u8 {
                value.map_or(0, |value| value as u8 + 1)
            }

            pub(super) fn from_code(code: u8) -> Option<Self> {
                Self::ALL.get(usize::from(code.checked_sub(1)?)).copied()
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(match self { $(Self::$variant => $text,)* })
            }
        }
    };
}
pub(super) use coded;

coded! {
    /// The type of a collective's elements. `F16` and `Bf16` are the `half` crate's types, and are accumulated in `f32`.
    #[allow(missing_docs, reason = "each is the Rust type of that name")]
    pub enum DataType {
        I8 = "i8",
        U8 = "u8",
        I16 = "i16",
        U16 = "u16",
        I32 = "i32",
        U32 = "u32",
        I64 = "i64",
        U64 = "u64",
        F16 = "f16",
        Bf16 = "bf16",
        F32 = "f32",
        F64 = "f64",
    }
}

coded! {
    /// How a reduction combines the ranks' elements.
    pub enum ReduceOp {
        /// Integers wrap around.
        Sum = "sum",
        /// Integers wrap around.
        Product = "product",
        /// It is a NaN if any element is.
        Min = "minimum",
        /// It is a NaN if any element is.
        Max = "maximum",
        /// The sum divided by the number of ranks. For integers it is rounded towards zero.
        Average = "average",
    }
}

/// Evaluates `$body` with `$T` as the Rust type of a [`DataType`].
macro_rules! with_type {
    ($data_type:expr, $T:ident => $body:expr) => {
        with_type!($data_type, $T, $body, I8 i8, U8 u8, I16 i16, U16 u16, I32 i32, U32 u32, I64 i64, U64 u64,
            F16 half::f16, Bf16 half::bf16, F32 f32, F64 f64)
    };
    ($data_type:expr, $T:ident, $body:expr, $($variant:ident $type:ty),*) => {
        match $data_type {
            $(DataType::$variant => {
                type $T = $type;
                $body
            })*
        }
    };
}
pub(super) use with_type;

impl DataType {
    /// The bytes of one element.
    pub fn size(self) -> usize {
        with_type!(self, T => size_of::<T>())
    }

    pub(super) fn of(type_id: TypeId) -> Option<Self> {
        let words = [(TypeId::of::<isize>(), Self::I64), (TypeId::of::<usize>(), Self::U64)];
        let all = Self::ALL.iter().map(|&each| (with_type!(each, T => TypeId::of::<T>()), each));
        all.chain(words).find(|&(id, _)| id == type_id).map(|(_, found)| found)
    }

    pub(super) fn is_half(self) -> bool {
        matches!(self, Self::F16 | Self::Bf16)
    }
}
