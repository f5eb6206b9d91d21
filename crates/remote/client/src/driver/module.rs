//! Modules, libraries, and the attributes of their kernels.

use std::ffi::{OsStr, c_char};
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use gpulane_abi::error::{Error, Result, ensure};
use gpulane_abi::pointers::{In, Out, Text};
use gpulane_remote_protocol::wire::is_plain_jit_option;

use crate::arguments::Function;
use crate::client::{self, device};
use crate::context::{CURRENT, Context, current};
use crate::modules::{self, Image, LIBRARIES, Library, SYMBOLS, image_at};
use crate::{calls, handles, report, streams};

/// Among a function's settings, its cache configuration.
const CACHE_CONFIG: u32 = u32::MAX;

/// The pairs of a `CUjit_option` and its value.
fn jit_options(count: u32, names: &In<u32>, values: *mut u64) -> Result<Vec<[u64; 2]>> {
    ensure(count == 0 || !values.is_null(), Error::INVALID_VALUE)?;
    // SAFETY: `count` is the length of both arrays.
    (0..count as usize)
        .map(|index| unsafe { Ok([names.at(index)?.into(), values.add(index).read()]) })
        .collect()
}

/// Those that the server's compiler gets. Options 2 to 6 are its time and its logs, which come back.
fn for_server(options: &[[u64; 2]]) -> Result<Vec<[u64; 2]>> {
    let check = |&pair: &[u64; 2]| match is_plain_jit_option(pair[0]) {
        true => Ok(pair),
        false => Err(report::unsupported(format_args!("CUjit_option {}", pair[0]))),
    };
    options.iter().filter(|[name, _]| !(2..=6).contains(name)).map(check).collect()
}

fn read_file(path: &Text) -> Result<Vec<u8>> {
    std::fs::read(OsStr::from_bytes(path.bytes()?)).map_err(|_| Error::FILE_NOT_FOUND)
}

fn add_library(place: &Out<u64>, bytes: Vec<u8>, options: &[[u64; 2]]) -> Result {
    client::get()?;
    let options = for_server(options)?;
    place.set_with(|| Ok(Library::add(handles::fresh(), Image::Owned(bytes), options).handle))
}

fn give_variable([start, len]: [u64; 2], address: &Out<u64>, size: &Out<u64>) {
    address.set_optional(start);
    size.set_optional(len);
}

/// The context in which to answer for a kernel on a device: the current one if it is there.
fn context_on(ordinal: i32) -> Result<&'static Context> {
    let primary = device(ordinal)?.primary();
    match CURRENT.get().filter(|context| context.device.ordinal == ordinal && context.id() != 0) {
        Some(context) => Ok(context),
        None => primary.start(&primary.life.lock()).map(|()| primary),
    }
}

fn in_any_context(function: Function) -> Result<Arc<modules::Function>> {
    modules::function(function, || current().or_else(|_| context_on(0)))
}

driver! {
    fn cuModuleLoadData | cuModuleLoadFatBinary(place: Out<u64>, image: *const u8) {
        // SAFETY: the caller gives an image.
        let (context, bytes) = (current()?, unsafe { image_at(image) }?);
        place.set_with(|| Ok(modules::load(context, bytes, &[], &mut Default::default())?.handle))
    }

    fn cuModuleLoad(place: Out<u64>, path: Text) {
        place.set_with(|| {
            Ok(modules::load(current()?, &read_file(&path)?, &[], &mut Default::default())?.handle)
        })
    }

    fn cuModuleLoadDataEx(place: Out<u64>, image: *const u8, count: u32, names: In<u32>, values: *mut u64) {
        let (options, mut logs) = (jit_options(count, &names, values)?, <[Vec<u8>; 2]>::default());
        // SAFETY: the caller gives an image.
        let (context, bytes) = (current()?, unsafe { image_at(image) }?);
        let loaded =
            place.set_with(|| Ok(modules::load(context, bytes, &for_server(&options)?, &mut logs)?.handle));
        for (log, name) in logs.iter().zip([3, 5]) {
            let find = |name| options.iter().position(|option| option[0] == name);
            let Some((buffer, size)) = find(name).zip(find(name + 1)) else { continue };
            if let (start @ 1.., room @ 1..) = (options[buffer][1], options[size][1] as u32 as usize) {
                let text = [&log[..log.len().min(room - 1)], &[0]].concat();
                // SAFETY: the caller gave a buffer of `room` bytes, whose size the driver replaces with what it wrote.
                unsafe {
                    (start as *mut u8).copy_from_nonoverlapping(text.as_ptr(), text.len());
                    values.add(size).write(text.len() as u64 - 1);
                }
            }
        }
        loaded
    }

    fn cuModuleUnload(handle: u64) {
        modules::module(handle)?.unload()
    }

    fn cuModuleGetFunction(place: Out<u64>, handle: u64, name: Text) {
        place.set(modules::module(handle)?.function(name.terminated()?)?.handle)
    }

    fn cuModuleGetGlobal_v2(address: Out<u64>, size: Out<u64>, handle: u64, name: Text) {
        modules::module(handle)?
            .variable(name.terminated()?)
            .map(|variable| give_variable(variable, &address, &size))
    }

    fn cuModuleGetLoadingMode(mode: Out<u32>) {
        const LAZY: u32 = 2;
        mode.set(LAZY)
    }

    fn cuLibraryLoadData(place: Out<u64>, image: *const u8, names: In<u32>, values: *mut u64, count: u32) {
        // The library's own options, which follow, only promise things about the image.
        // SAFETY: the caller gives an image.
        add_library(&place, unsafe { image_at(image) }?.into(), &jit_options(count, &names, values)?)
    }

    fn cuLibraryLoadFromFile(place: Out<u64>, path: Text, names: In<u32>, values: *mut u64, count: u32) {
        add_library(&place, read_file(&path)?, &jit_options(count, &names, values)?)
    }

    fn cuLibraryUnload(handle: u64) {
        modules::find(&LIBRARIES, handle)?.remove().iter().try_for_each(|module| module.unload())
    }

    fn cuLibraryGetModule(place: Out<u64>, handle: u64) {
        place.set(modules::find(&LIBRARIES, handle)?.module(current()?)?.handle)
    }

    fn cuLibraryGetGlobal(address: Out<u64>, size: Out<u64>, handle: u64, name: Text) {
        let variable = modules::find(&LIBRARIES, handle)?.module(current()?)?.variable(name.terminated()?)?;
        give_variable(variable, &address, &size);
        Ok(())
    }

    fn cuLibraryGetKernel(place: Out<u64>, handle: u64, name: Text) {
        let (library, name) = (modules::find(&LIBRARIES, handle)?, name.terminated()?);
        let is_named =
            |handle: &u64| modules::find(&SYMBOLS, *handle).is_ok_and(|symbol| *symbol.name == *name);
        let known = library.symbols.lock().clone().into_iter().find(is_named);
        place.set_with(|| {
            known.map_or_else(
                || {
                    // Only a server can tell whether the name exists.
                    library.module(current().or_else(|_| context_on(0))?)?.function(name)?;
                    let kernel = handles::fresh();
                    library.add_symbol(kernel, name.to_owned().into());
                    Ok(kernel)
                },
                Ok,
            )
        })
    }

    fn cuKernelGetFunction(place: Out<u64>, kernel: Function) {
        place.set(modules::function(kernel, current)?.handle)
    }

    fn cuKernelGetLibrary(place: Out<u64>, kernel: u64) {
        place.set(modules::find(&SYMBOLS, kernel)?.library.handle)
    }

    fn cuKernelGetAttribute(value: Out<i32>, attribute: u32, kernel: Function, ordinal: i32) {
        streams::within(context_on(ordinal)?, || calls::cuFuncGetAttribute(value, attribute, kernel))
            .map(drop)
    }

    fn cuKernelSetAttribute(attribute: u32, value: i32, kernel: Function, ordinal: i32) {
        streams::within(context_on(ordinal)?, || cuFuncSetAttribute(kernel, attribute, value))
    }

    fn cuKernelSetCacheConfig(kernel: Function, config: u32, ordinal: i32) {
        streams::within(context_on(ordinal)?, || cuFuncSetCacheConfig(kernel, config))
    }

    fn cuFuncSetAttribute(function: Function, attribute: u32, value: i32) {
        modules::function(function, current)?
            .set(attribute, value, || calls::cuFuncSetAttribute(function, attribute, value))
    }

    fn cuFuncSetCacheConfig(function: Function, config: u32) {
        let send = || calls::cuFuncSetCacheConfig(function, config);
        modules::function(function, current)?.set(CACHE_CONFIG, config as i32, send)
    }

    fn cuFuncGetParamInfo | cuKernelGetParamInfo(
        function: Function,
        index: usize,
        offset: Out<usize>,
        size: Out<usize>,
    ) {
        let parameter = *in_any_context(function)?.parameters.get(index).ok_or(Error::INVALID_VALUE)?;
        size.set_optional(parameter[1]);
        offset.set(parameter[0])
    }

    fn cuFuncGetName | cuKernelGetName(name: Out<*const c_char>, function: Function) {
        name.set(in_any_context(function)?.name.as_ptr())
    }

    fn cuFuncGetModule(place: Out<u64>, function: Function) {
        place.set(modules::function(function, current)?.module.handle)
    }
}
