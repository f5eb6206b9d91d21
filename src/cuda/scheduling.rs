//! How the driver shares a GPU out among this process's streams, and among processes.

use std::sync::{LazyLock, OnceLock};

use super::driver::driver;

/// `CU_DEVICE_ATTRIBUTE_MPS_ENABLED`. Drivers before CUDA 12.3 do not know it.
const MPS_ENABLED: u32 = 133;

static CHOSEN_QUEUES: OnceLock<Option<usize>> = OnceLock::new();

/// The driver reads its variables once, as it starts. Reading them at the same moment gives the same values.
pub(super) fn read_environment() {
    CHOSEN_QUEUES.get_or_init(|| std::env::var("CUDA_DEVICE_MAX_CONNECTIONS").ok()?.parse().ok());
}

/// Whether this process is a client of MPS, under which its kernels run beside other processes' and not in turns.
#[inline]
pub(crate) fn is_mps_client() -> bool {
    static IS_CLIENT: LazyLock<bool> = LazyLock::new(|| {
        driver().and_then(|driver| driver.attribute(driver.device(0)?, MPS_ENABLED)).is_ok_and(|on| on != 0)
    });
    *IS_CLIENT
}

/// How many streams of one GPU may wait on a word. Each holds a hardware queue, and with all held no copy can start.
pub(super) fn waiting_stream_limit() -> usize {
    let default = if is_mps_client() { 2 } else { 8 };
    let queues = CHOSEN_QUEUES.get().copied().flatten().unwrap_or(default).clamp(1, 32);
    queues - (queues / 4).max(1)
}
