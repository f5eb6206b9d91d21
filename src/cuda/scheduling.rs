//! How the driver shares a GPU out among this process's streams, and among processes.

use std::sync::LazyLock;

use super::driver::{driver, max_connections};

/// `CU_DEVICE_ATTRIBUTE_MPS_ENABLED`. Drivers before CUDA 12.3 do not know it.
const MPS_ENABLED: u32 = 133;

/// Whether this process is a client of MPS, under which its kernels run beside other processes' and not in turns.
#[inline]
pub(crate) fn is_mps_client() -> bool {
    static IS_CLIENT: LazyLock<bool> = LazyLock::new(|| {
        driver().and_then(|driver| driver.attribute(driver.device(0)?, MPS_ENABLED)).is_ok_and(|on| on != 0)
    });
    *IS_CLIENT
}

/// How many streams of one GPU may wait for transfers at once.
///
/// Each waiting stream occupies one of the GPU's hardware queues. With all of them occupied, the copies that the
/// streams wait for could not start, so a quarter of the queues, and at least one, stay free.
pub(super) fn waiting_stream_limit() -> usize {
    let default = if is_mps_client() { 2 } else { 8 };
    let queues = max_connections().unwrap_or(default).clamp(1, 32);
    queues - (queues / 4).max(1)
}
