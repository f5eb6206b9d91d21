//! Renumbering, and the numbers in a GPU's name.

use std::env;
use std::error::Error as StdError;
use std::ffi::{CStr, c_char, c_int};
use std::sync::OnceLock;

use gpulane_placement::spec::Spec;
use gpulane_placement::{Driver, Inventory, real_number, take_map};

use crate::driver::{Error, Result, cuDeviceGetUuid_v2, get};
use crate::loader;
use crate::log::{debug, report};
use crate::settings::{checked_settings, settings};

/// Applies the environment's device map, before the driver first reads `CUDA_VISIBLE_DEVICES`.
///
/// A wrong map or setting fails every `cuInit`. To run on other GPUs than those asked for, or with
/// no limit, would be worse.
pub(crate) fn renumber_once() -> Result {
    static OUTCOME: OnceLock<Result> = OnceLock::new();
    *OUTCOME.get_or_init(|| {
        if let Err(problem) = checked_settings() {
            report(format_args!("{problem}"));
            return Err(Error::INVALID_VALUE);
        }
        // SAFETY: as in `set`.
        let Some((variable, map)) = (unsafe { take_map() }) else { return Ok(()) };
        apply(&map).map_err(|problem| {
            report(format_args!("{variable}: {problem}"));
            // OpenCL, and this process's children, go on regardless. They must then find no GPU.
            set("CUDA_VISIBLE_DEVICES", "");
            Error::INVALID_DEVICE
        })
    })
}

fn apply(map: &str) -> std::result::Result<(), Box<dyn StdError + Send + Sync>> {
    let spec: Spec = map.parse()?;
    spec.require_local()?;
    if !loader::load_driver() {
        return Err("libcuda.so.1 cannot be loaded".into());
    }
    // SAFETY: `in_driver` looks in libcuda alone.
    let mut inventory = Inventory::new(unsafe { Driver::new(loader::in_driver) })?;
    let chosen = inventory.resolve(&spec)?;
    inventory.require_together(&chosen)?;
    for (number, gpu) in chosen.iter().enumerate() {
        debug(format_args!("GPU {number} is GPU {} ({})", gpu.ordinal, gpu.uuid()));
    }
    inventory.renumber(&chosen).into_iter().for_each(|(variable, value)| set(variable, &value));
    Ok(())
}

fn set(variable: &str, value: &str) {
    // SAFETY: the environment is the only way to tell the driver. Another thread that reads it at this
    // moment runs the risk that any program takes which sets CUDA_VISIBLE_DEVICES for itself.
    unsafe { env::set_var(variable, value) }
}

/// Appends ` [gpulane 1=3]` to the name of virtual GPU 1, which is real GPU 3, as far as it fits.
///
/// # Safety
/// `name` is a buffer of `length` bytes that holds a C string.
pub(crate) unsafe fn add_numbers(name: *mut c_char, length: c_int, device: c_int) {
    const OPENING: &str = " [gpulane ";
    if !settings().show_numbers || length <= 0 {
        return;
    }
    // SAFETY: the caller's promise. strnlen stays within the buffer even if the driver filled it.
    let used = unsafe { libc::strnlen(name, length as usize) };
    // SAFETY: there is a terminator, as just checked.
    if used == length as usize || unsafe { CStr::from_ptr(name) }.to_string_lossy().contains(OPENING) {
        return;
    }
    let real = get(|uuid| cuDeviceGetUuid_v2(uuid, device)).ok().and_then(|uuid| real_number(&uuid));
    let mut numbers = format!("{OPENING}{device}={}]", real.unwrap_or(device as usize)).into_bytes();
    numbers.truncate(length as usize - used - 1);
    numbers.push(0);
    // SAFETY: it was cut to fit.
    unsafe { name.add(used).copy_from_nonoverlapping(numbers.as_ptr().cast(), numbers.len()) };
}
