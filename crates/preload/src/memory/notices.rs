//! Tells the user about memory that escapes `--managed` or the limit, once for each kind, when the program first asks
//! for it.

use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::driver::{cuDeviceTotalMem_v2, get};
use crate::log::report;
use crate::settings::settings;

/// Returns true on the first call only. A `Once` would hang a child that was forked while another thread was printing.
fn is_first(told: &AtomicBool) -> bool {
    !told.swap(true, Ordering::Relaxed)
}

/// `cuMemMap` takes only the driver's own physical memory, so managed memory cannot stand in for it.
pub(super) fn physical_memory(device: c_int) {
    static TOLD: AtomicBool = AtomicBool::new(false);
    if !settings().managed || !is_first(&TOLD) {
        return;
    }
    let card = get(|bytes| cuDeviceTotalMem_v2(bytes, device)).ok();
    let too_large = match settings().memory_limit.zip(card) {
        Some((limit, card)) if limit > card as u64 => format!(
            " The program is told of {} MiB, but the card has {} MiB, so a pool that is sized by the limit will not fit.",
            limit >> 20,
            card >> 20
        ),
        _ => String::new(),
    };
    report(format_args!(
        "this program allocates with cuMemCreate, which cannot be managed: that memory stays on the card.{too_large} \
         To have it managed, set XLA_PYTHON_CLIENT_ALLOCATOR=cuda_async for JAX, or \
         PYTORCH_CUDA_ALLOC_CONF=expandable_segments:False for PyTorch"
    ));
}

/// A graph takes its memory at each launch, and the driver shares that among graphs as it sees fit.
pub(crate) fn graph_memory() {
    static TOLD: AtomicBool = AtomicBool::new(false);
    escapes(&TOLD, "inside a CUDA graph", "allocate before the capture, or turn the program's graphs off");
}

/// The driver chooses an array's layout, and tells its size only for arrays that have no memory of their own.
pub(crate) fn array() {
    static TOLD: AtomicBool = AtomicBool::new(false);
    escapes(&TOLD, "CUDA arrays", "leave room for them on the card");
}

fn escapes(told: &AtomicBool, what: &str, remedy: &str) {
    let fate = match (settings().managed, settings().memory_limit) {
        (true, Some(_)) => "is neither managed nor counted against the memory limit",
        (true, None) => "is not managed",
        (false, Some(_)) => "is not counted against the memory limit",
        (false, None) => return,
    };
    if is_first(told) {
        report(format_args!("this program allocates {what}, and that memory {fate}; {remedy}"));
    }
}
