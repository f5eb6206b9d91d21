//! How functions are exported.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};

use gpulane_abi::error::{Error, Result};

thread_local! {
    /// Whether the call under way came through a symbol whose default stream is the thread's own.
    pub static PER_THREAD: Cell<bool> = const { Cell::new(false) };
}

pub fn guarded<T>(per_thread: bool, body: impl FnOnce() -> Result<T>) -> Result {
    let outer = PER_THREAD.replace(per_thread);
    let outcome = catch_unwind(AssertUnwindSafe(|| body().map(drop))).unwrap_or(Err(Error::UNKNOWN));
    PER_THREAD.set(outer);
    outcome
}

/// Exports the Rust function `$name` as `$symbol`. `$status` turns its result into the library's code.
macro_rules! symbol {
    ($status:path, $symbol:ident, $name:ident, [] $arguments:tt) => {
        symbol!(@ $status, stringify!($symbol), $name, false, $arguments);
    };
    ($status:path, $symbol:ident, $name:ident, [$suffix:ident] $arguments:tt) => {
        symbol!($status, $symbol, $name, [] $arguments);
        symbol!(@ $status, concat!(stringify!($symbol), "_", stringify!($suffix)), $name, true, $arguments);
    };
    (@ $status:path, $symbol:expr, $name:ident, $per_thread:literal,
        ($($argument:ident: $type:ty $(= $size:expr)?),* $(,)?)) => {
        const _: () = {
            #[unsafe(export_name = $symbol)]
            extern "C" fn exported($($argument: $type),*) -> u32 {
                $status($crate::export::guarded($per_thread, || $name($($argument),*)))
            }
        };
    };
}

/// Defines functions, and exports each under its names. `[ptsz]` or `[ptds]` adds the forms with that suffix.
macro_rules! exports {
    ($status:path; $(fn $name:ident $(| $alias:ident)* $([$suffix:ident])? ($($arguments:tt)*) $body:block)*) => {
        $(exports!(@ $status, $name, [$($alias)*], [$($suffix)?], ($($arguments)*), $body);)*
    };
    (@ $status:path, $name:ident, [$($alias:ident)*], $suffix:tt, $arguments:tt, $body:block) => {
        pub fn $name $arguments -> gpulane_abi::error::Result $body
        symbol!($status, $name, $name, $suffix $arguments);
        $(symbol!($status, $alias, $name, $suffix $arguments);)*
    };
}
