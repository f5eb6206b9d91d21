//! A context's hardware queues. A stream that waits on a word holds one, and with all of them held no work starts.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

/// Whether the process acts as a client of MPS.
pub static IS_MPS_CLIENT: LazyLock<bool> =
    LazyLock::new(|| std::env::var_os("GPULANE_SIM_MPS").is_some_and(|value| value == "1"));

/// `cuInit` reads it, so a later change of the variable has no effect.
pub static COUNT: LazyLock<usize> = LazyLock::new(|| {
    let chosen = std::env::var("CUDA_DEVICE_MAX_CONNECTIONS").ok().and_then(|text| text.parse().ok());
    chosen.unwrap_or(if *IS_MPS_CLIENT { 2 } else { 8 }).clamp(1, 32)
});

#[derive(Default)]
pub struct Queues {
    held: AtomicUsize,
}

impl Queues {
    pub fn hold_during<T>(&self, wait: impl FnOnce() -> T) -> T {
        self.held.fetch_add(1, SeqCst);
        let result = wait();
        self.held.fetch_sub(1, SeqCst);
        result
    }

    pub fn is_any_held(&self) -> bool {
        self.held.load(SeqCst) > 0
    }

    pub fn has_free(&self) -> bool {
        self.held.load(SeqCst) < *COUNT
    }
}
