//! Starting, stopping, versions and finding devices.

use std::ffi::c_char;

use gpulane_abi::names::parse_bus_id;

use crate::abi::{Out, Status, answer, answer_text, read_text, status};
use crate::inventory::{Handle, inventory, start, stop};

#[unsafe(no_mangle)]
extern "C" fn nvmlInit_v2() -> Status {
    status(start)
}

#[unsafe(no_mangle)]
extern "C" fn nvmlInitWithFlags(_flags: u32) -> Status {
    status(start)
}

#[unsafe(no_mangle)]
extern "C" fn nvmlShutdown() -> Status {
    status(stop)
}

#[unsafe(no_mangle)]
extern "C" fn nvmlErrorString(code: u32) -> *const c_char {
    let known = [
        (Status::Success, c"Success"),
        (Status::Uninitialized, c"Uninitialized"),
        (Status::InvalidArgument, c"Invalid Argument"),
        (Status::NotSupported, c"Not Supported"),
        (Status::NotFound, c"Not Found"),
        (Status::InsufficientSize, c"Insufficient Size"),
        (Status::DriverNotLoaded, c"Driver Not Loaded"),
    ];
    known
        .iter()
        .find(|(status, _)| *status as u32 == code)
        .map_or(c"Unknown Error", |(_, text)| text)
        .as_ptr()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlSystemGetDriverVersion(out: *mut u8, length: u32) -> Status {
    // SAFETY: the caller gives the buffer's length.
    unsafe { answer_text(out, length, || inventory().map(|_| "580.00".into())) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlSystemGetNVMLVersion(out: *mut u8, length: u32) -> Status {
    // SAFETY: the caller gives the buffer's length.
    unsafe { answer_text(out, length, || inventory().map(|_| "13.580.00".into())) }
}

#[unsafe(no_mangle)]
extern "C" fn nvmlSystemGetCudaDriverVersion_v2(out: Out<i32>) -> Status {
    answer(out, || Ok(13000))
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetCount_v2(out: Out<u32>) -> Status {
    answer(out, || Ok(inventory()?.cards().count() as u32))
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetHandleByIndex_v2(index: u32, out: Out<Handle>) -> Status {
    answer(out, || Ok(inventory()?.cards().nth(index as usize).ok_or(Status::InvalidArgument)?.handle))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlDeviceGetHandleByUUID(uuid: *const c_char, out: Out<Handle>) -> Status {
    // SAFETY: the caller passes a C string.
    let uuid = unsafe { read_text(uuid) };
    answer(out, || uuid.and_then(|uuid| inventory()?.find(|device| device.uuid() == uuid)))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlDeviceGetHandleByPciBusId_v2(text: *const c_char, out: Out<Handle>) -> Status {
    // SAFETY: the caller passes a C string.
    let text = unsafe { read_text(text) };
    answer(out, || {
        let bus_id = parse_bus_id(&text?).ok_or(Status::InvalidArgument)?;
        inventory()?.find(|device| device.gpu.bus_id == bus_id)
    })
}
