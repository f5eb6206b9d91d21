//! The names of a worker's records.

use std::num::NonZeroU64;

use slotmap::{Key, KeyData};

/// A key in one word. `slotmap`'s own are two halves, and a processor stalls when it loads both just after storing them.
macro_rules! keys {
    ($($name:ident),*) => {$(
        #[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub(crate) struct $name(NonZeroU64);

        impl Default for $name {
            #[inline(always)]
            fn default() -> Self {
                KeyData::default().into()
            }
        }

        impl From<KeyData> for $name {
            #[inline(always)]
            fn from(data: KeyData) -> Self {
                Self(NonZeroU64::new(data.as_ffi()).expect("a version is odd"))
            }
        }

        impl Word for $name {
            #[inline(always)]
            fn word(self) -> u64 {
                self.0.get()
            }
        }

        // SAFETY: it gives back the data that it was made from.
        unsafe impl Key for $name {
            #[inline(always)]
            fn data(&self) -> KeyData {
                KeyData::from_ffi(self.0.get())
            }
        }
    )*};
}

/// A key that is stored as its [`wire`] form, which a table's look-up can then read without converting it.
pub trait Word: Key {
    fn word(self) -> u64;
}

keys!(OpId, ConnId, MessageId);

/// A key as the wire carries it. It is never 0.
#[inline(always)]
pub fn wire(key: impl Key) -> u64 {
    key.data().as_ffi()
}

#[inline(always)]
pub fn unwire<K: Key>(number: u64) -> K {
    KeyData::from_ffi(number).into()
}
