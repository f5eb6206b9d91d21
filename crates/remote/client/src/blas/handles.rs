//! The libraries' handles, and cuBLAS's helpers for copies.

use std::collections::BTreeMap;

use gpulane_abi::error::{Error, Result, ensure};
use gpulane_abi::pointers::Out;
use gpulane_remote_protocol::kind::BLAS;
use gpulane_remote_protocol::wire::{BlasSettings, Rows};
use parking_lot::Mutex;

use crate::arguments::{Gone, On, Stream};
use crate::driver::copy::copy_rows;
use crate::memory::Claim::{self, Device, Host};
use crate::{calls, handles, runtime};

static SETTINGS: Mutex<BTreeMap<u64, BlasSettings>> = Mutex::new(BTreeMap::new());

pub fn with<T>(handle: u64, visit: impl FnOnce(&mut BlasSettings) -> T) -> Result<T> {
    SETTINGS.lock().get_mut(&handle).map(visit).ok_or(Error::INVALID_HANDLE)
}

fn set_mode(handle: u64, which: usize, value: u32, is_valid: bool) -> Result {
    ensure(is_valid, Error::INVALID_VALUE)
        .and_then(|()| with(handle, |settings| settings.modes[which] = value))
}

fn get_mode(handle: u64, which: usize, place: &Out<u32>) -> Result {
    place.set(with(handle, |settings| settings.modes[which])?)
}

/// A column of a matrix is a row of a copy. Each side is its address and its leading dimension, the destination first.
fn copy_matrix(
    [rows, columns, element]: [i32; 3],
    sides: [(u64, i32); 2],
    claims: [Claim; 2],
    stream: Option<Stream>,
) -> Result {
    runtime::enter()?;
    ensure(
        rows >= 0 && columns >= 0 && element > 0 && sides.iter().all(|side| side.1 > 0),
        Error::INVALID_VALUE,
    )?;
    let bytes = |count: i32| count as usize * element as usize;
    let [to, from] = sides.map(|(address, step)| Rows {
        address,
        width: bytes(rows),
        height: columns as usize,
        pitch: bytes(step),
    });
    copy_rows((to, claims[0]), (from, claims[1]), stream)
}

macro_rules! copies {
    ($($matrix:ident $vector:ident $claims:expr $(, $stream:ident)?;)*) => { exports! { super::status; $(
        fn $matrix(rows: i32, columns: i32, element: i32, from: u64, lda: i32, to: u64, ldb: i32 $(, $stream: Stream)?) {
            copy_matrix([rows, columns, element], [(to, ldb), (from, lda)], $claims, None$(.or(Some($stream)))?)
        }

        fn $vector(count: i32, element: i32, from: u64, step_x: i32, to: u64, step_y: i32 $(, $stream: Stream)?) {
            let is_dense = (step_x, step_y) == (1, 1) && count > 0;
            let [rows, columns, lda, ldb] =
                if is_dense { [count, 1, count, count] } else { [1, count, step_x, step_y] };
            $matrix(rows, columns, element, from, lda, to, ldb $(, $stream)?)
        }
    )* } };
}

copies! {
    cublasSetMatrix cublasSetVector [Device, Host];
    cublasGetMatrix cublasGetVector [Host, Device];
    cublasSetMatrixAsync cublasSetVectorAsync [Device, Host], stream;
    cublasGetMatrixAsync cublasGetVectorAsync [Host, Device], stream;
}

exports! { super::status;
    fn cublasCreate_v2(place: Out<u64>) {
        place.set_with(|| {
            let (context, handle) = (runtime::enter()?, handles::fresh());
            calls::create_blas(On(context), handle)?;
            handles::add(handle, BLAS, context);
            SETTINGS.lock().insert(
                handle,
                BlasSettings { workspace: BlasSettings::DEFAULT_WORKSPACE, ..Default::default() },
            );
            Ok(handle)
        })
    }

    fn cublasDestroy_v2(handle: u64) {
        SETTINGS.lock().remove(&handle);
        calls::cublasDestroy_v2(Gone(handle)).map(drop)
    }

    // As in cuBLAS, it also brings the default workspace back.
    fn cublasSetStream_v2(handle: u64, stream: u64) {
        with(handle, |settings| {
            (settings.stream, settings.workspace) = (stream, BlasSettings::DEFAULT_WORKSPACE)
        })
    }

    fn cublasGetStream_v2(handle: u64, stream: Out<u64>) {
        stream.set(with(handle, |settings| settings.stream)?)
    }

    fn cublasSetWorkspace_v2(handle: u64, address: u64, len: u64) {
        ensure(address.is_multiple_of(256), Error::INVALID_VALUE)?;
        with(handle, |settings| settings.workspace = [address, len])
    }

    fn cublasSetPointerMode_v2(handle: u64, mode: u32) {
        set_mode(handle, 0, mode, mode <= 1)
    }
    fn cublasSetMathMode(handle: u64, mode: u32) {
        set_mode(handle, 1, mode, mode < 32)
    }
    fn cublasSetAtomicsMode(handle: u64, mode: u32) {
        set_mode(handle, 2, mode, mode <= 1)
    }
    fn cublasSetSmCountTarget(handle: u64, count: i32) {
        set_mode(handle, 3, count as u32, count >= 0)
    }
    fn cublasGetPointerMode_v2(handle: u64, mode: Out<u32>) {
        get_mode(handle, 0, &mode)
    }
    fn cublasGetMathMode(handle: u64, mode: Out<u32>) {
        get_mode(handle, 1, &mode)
    }
    fn cublasGetAtomicsMode(handle: u64, mode: Out<u32>) {
        get_mode(handle, 2, &mode)
    }
    fn cublasGetSmCountTarget(handle: u64, count: Out<u32>) {
        get_mode(handle, 3, &count)
    }

    // It has no settings, and the server has one for each context.
    fn cublasLtCreate(place: Out<u64>) {
        runtime::enter().and_then(|_| place.set(handles::fresh()))
    }
    fn cublasLtDestroy(handle: u64) {
        ensure(handle != 0, Error::INVALID_HANDLE)
    }
}
