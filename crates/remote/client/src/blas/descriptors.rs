//! cuBLASLt's descriptors. The server makes them anew for each call, which takes less than a round trip.

use std::collections::BTreeMap;

use gpulane_abi::error::{Error, Result, ensure};
use gpulane_abi::pointers::{In, Out};
use gpulane_remote_protocol::wire::LT_LAST_ATTRIBUTE;
use parking_lot::Mutex;

use crate::{handles, report};

pub const OPERATION: u8 = 0;
pub const LAYOUT: u8 = 1;
pub const PREFERENCE: u8 = 2;
const LONGEST_VALUE: usize = 64;

pub struct Description {
    kind: u8,
    /// The arguments of the function that made it.
    pub made_with: [u64; 4],
    pub attributes: BTreeMap<u32, Vec<u8>>,
}

static DESCRIPTIONS: Mutex<BTreeMap<u64, Description>> = Mutex::new(BTreeMap::new());

pub fn with<T>(handle: u64, kind: u8, visit: impl FnOnce(&mut Description) -> T) -> Result<T> {
    DESCRIPTIONS
        .lock()
        .get_mut(&handle)
        .filter(|found| found.kind == kind)
        .map(visit)
        .ok_or(Error::INVALID_VALUE)
}

fn create(place: &Out<u64>, kind: u8, made_with: [u64; 4]) -> Result {
    let handle = handles::fresh();
    place.set(handle).map(|()| {
        _ = DESCRIPTIONS.lock().insert(handle, Description { kind, made_with, attributes: BTreeMap::new() })
    })
}

fn set(handle: u64, kind: u8, attribute: u32, value: &In<u8>, len: usize) -> Result {
    ensure((1..=LONGEST_VALUE).contains(&len), Error::INVALID_VALUE)?;
    if attribute > LT_LAST_ATTRIBUTE {
        return Err(report::unsupported(format_args!("cuBLASLt's attribute {attribute}")));
    }
    // SAFETY: `len` is the caller's length for `value`.
    let value = unsafe { value.to_vec(len) }?;
    with(handle, kind, |description| _ = description.attributes.insert(attribute, value))
}

exports! { super::status;
    fn cublasLtMatmulDescCreate(place: Out<u64>, compute: u32, scale: u32) {
        create(&place, OPERATION, [compute.into(), scale.into(), 0, 0])
    }

    fn cublasLtMatrixLayoutCreate(place: Out<u64>, element: u32, rows: u64, columns: u64, leading: u64) {
        create(&place, LAYOUT, [element.into(), rows, columns, leading])
    }

    fn cublasLtMatmulPreferenceCreate(place: Out<u64>) {
        create(&place, PREFERENCE, [0; 4])
    }

    fn cublasLtMatmulDescSetAttribute(handle: u64, attribute: u32, value: In<u8>, len: usize) {
        set(handle, OPERATION, attribute, &value, len)
    }

    fn cublasLtMatrixLayoutSetAttribute(handle: u64, attribute: u32, value: In<u8>, len: usize) {
        set(handle, LAYOUT, attribute, &value, len)
    }

    fn cublasLtMatmulPreferenceSetAttribute(handle: u64, attribute: u32, value: In<u8>, len: usize) {
        set(handle, PREFERENCE, attribute, &value, len)
    }

    fn cublasLtMatmulDescDestroy | cublasLtMatrixLayoutDestroy | cublasLtMatmulPreferenceDestroy(
        handle: u64,
    ) {
        ensure(handle == 0 || DESCRIPTIONS.lock().remove(&handle).is_some(), Error::INVALID_VALUE)
    }
}
