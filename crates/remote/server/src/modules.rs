//! Modules, their kernels and variables, and launches.

use std::ffi::CString;
use std::sync::Arc;

use gpulane_abi::error::{Error, Result, ensure};
use gpulane_remote_protocol::image;
use gpulane_remote_protocol::kind::MODULE;
use gpulane_remote_protocol::wire::{LaunchAttribute, Reader, is_plain_jit_option, put, put_bytes};

use crate::arguments::{Attributes, Bytes, Gone, Module, On, Stream};
use crate::cache;
use crate::memory::Range;
use crate::session::{Call, Raw};

/// The most bytes of parameters that any GPU takes.
const PARAMETER_BYTES: usize = 32764;
const LOG_BYTES: usize = 16 << 10;

pub struct Function {
    pub raw: Raw,
    pub context: u32,
    module: u64,
    offsets: Vec<usize>,
    /// Of all its parameters.
    size: usize,
}

/// Replies with the driver's result, its log of information and its log of errors.
///
/// A digest other than zero asks to keep the module, or without `image` to use the one that was kept.
pub fn load_module(
    call: &mut Call,
    (): On,
    id: u64,
    digest: [u8; 32],
    options: Bytes,
    image: Bytes,
) -> Result {
    call.context()?;
    let mut options: Vec<[u64; 2]> = Reader(options).all()?;
    ensure(options.iter().all(|[option, _]| is_plain_jit_option(*option)), Error::NOT_SUPPORTED)?;
    let kept = image.is_empty().then(|| cache::find(&digest).ok_or(Error::FILE_NOT_FOUND)).transpose()?;
    let bytes = kept.as_deref().unwrap_or(image);
    ensure(image::is_whole(bytes), Error::INVALID_IMAGE)?;
    // Aligned, and with the zero that ends a text.
    let mut words: Vec<u64> = bytemuck::pod_collect_to_vec(bytes);
    words.push(0);

    let mut logs = [vec![0u8; LOG_BYTES], vec![0u8; LOG_BYTES]];
    for (log, option) in logs.iter_mut().zip([3, 5]) {
        options.extend([[option, log.as_mut_ptr() as u64], [option + 1, LOG_BYTES as u64]]);
    }
    let (names, mut values): (Vec<_>, Vec<_>) =
        options.iter().map(|&[name, value]| (name as u32, value)).unzip();
    let loaded =
        get!(cuModuleLoadDataEx(words.as_ptr(), names.len() as u32, names.as_ptr(), values.as_mut_ptr())
            as Raw);
    if loaded.is_ok() && kept.is_none() && digest != [0; 32] && !cfg!(fuzzing) {
        let _ = cache::keep(image);
    }
    put(call.reply, loaded.and_then(|raw| call.add(id, MODULE, raw)).err().map_or(0, |error| error.0));
    logs.iter()
        .for_each(|log| put_bytes(call.reply, log.split(|&byte| byte == 0).next().unwrap_or_default()));
    Ok(())
}

pub fn unload_module(call: &mut Call, Gone(module): Gone<MODULE>) -> Result {
    call.session.functions.write().retain(|_, function| function.module != module.id);
    call.session.memory.release(&call.session.peers, |range| range.module == Some(module.id));
    call.context()?.enter()?;
    call!(cuModuleUnload(module.raw))
}

fn terminated(name: &[u8]) -> Result<CString> {
    CString::new(name).map_err(|_| Error::INVALID_VALUE)
}

/// Replies with the offset and the size of each parameter.
pub fn get_function(call: &mut Call, module: Module, id: u64, name: Bytes) -> Result {
    let (name, context) = (terminated(name)?, call.context()?.id);
    let raw = get!(cuModuleGetFunction(module.raw, name.as_ptr()) as Raw)?;
    let mut function = Function { raw, context, module: module.id, offsets: Vec::new(), size: 0 };
    for index in 0..PARAMETER_BYTES {
        let [mut offset, mut size] = [0usize; 2];
        match call!(cuFuncGetParamInfo(raw, index, &raw mut offset, &raw mut size)) {
            Err(Error::INVALID_VALUE) => break,
            other => other?,
        }
        put(call.reply, [offset, size]);
        function.offsets.push(offset);
        function.size = function.size.max(offset + size);
    }
    call.session.functions.write().insert(id, Arc::new(function));
    Ok(())
}

/// Replies with the address and the size.
pub fn get_global(call: &mut Call, module: Module, name: Bytes) -> Result {
    let (name, context, mut len) = (terminated(name)?, call.context()?.clone(), 0u64);
    let address = get!(cuModuleGetGlobal_v2(&raw mut len, module.raw, name.as_ptr()) as u64)?;
    call.session.memory.add_variable(address, Range { len, context, module: Some(module.id) });
    put(call.reply, [address, len]);
    Ok(())
}

/// `CUlaunchConfig`.
#[repr(C)]
struct Config([u32; 3], [u32; 3], u32, Raw, *const LaunchAttribute, u32);

#[allow(clippy::too_many_arguments)]
pub fn launch(
    call: &mut Call,
    function: Arc<Function>,
    Stream(stream): Stream,
    grid: [u32; 3],
    block: [u32; 3],
    shared: u32,
    Attributes(attributes): Attributes,
    parameters: Bytes,
) -> Result {
    ensure(function.context == call.context()?.id, Error::INVALID_HANDLE)?;
    ensure(parameters.len() == function.size, Error::INVALID_VALUE)?;
    let list: Vec<_> = function.offsets.iter().map(|&offset| parameters[offset..].as_ptr()).collect();
    let (raw, [x, y, z], [width, height, depth], list) = (function.raw, grid, block, list.as_ptr());
    match &attributes[..] {
        [] => call!(cuLaunchKernel(raw, x, y, z, width, height, depth, shared, stream, list, 0usize)),
        [only] if (only.id[0], only.value[0]) == (LaunchAttribute::COOPERATIVE, 1) => {
            call!(cuLaunchCooperativeKernel(raw, x, y, z, width, height, depth, shared, stream, list))
        }
        all => {
            let config = Config(grid, block, shared, stream, all.as_ptr(), all.len() as u32);
            call!(cuLaunchKernelEx(&raw const config, raw, list, 0usize))
        }
    }
}

/// Replies with how many clusters fit on the GPU at once.
pub fn active_clusters(
    call: &mut Call,
    function: Arc<Function>,
    grid: [u32; 3],
    block: [u32; 3],
    shared: u32,
    Attributes(all): Attributes,
) -> Result {
    let config = Config(grid, block, shared, 0, all.as_ptr(), all.len() as u32);
    get!(cuOccupancyMaxActiveClusters(function.raw, &raw const config) as i32)
        .map(|count| put(call.reply, count))
}
