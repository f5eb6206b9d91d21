//! The table's argument types for cuBLAS and cuBLASLt.

use std::hash::Hasher;

use gpulane_abi::error::{Error, Result, ensure};
use gpulane_abi::pointers::In;
use gpulane_remote_protocol::kind::BLAS;
use gpulane_remote_protocol::sizes::element;
use gpulane_remote_protocol::wire::{
    BlasSettings, LT_POINTER_MODE, Reader, put, put_bytes, scalars_on_device,
};

use super::descriptors::{self, Description, LAYOUT, OPERATION, PREFERENCE};
use crate::arguments::{Argument, Handle, Stream, Varying, inputs};
use crate::outgoing::{Mode, Outgoing};
use crate::{memory, report, runtime};

/// `CUBLASLT_MATMUL_DESC_SCALE_TYPE`.
const SCALE_TYPE: u32 = 1;
/// The attributes of an operation that are addresses of GPU memory.
const POINTERS: [u32; 10] = [8, 11, 17, 18, 19, 20, 21, 23, 24, 36];

pub type Dim = Varying<i32>;
pub type Stride = Varying<i64>;

/// Of GPU memory.
#[repr(transparent)]
pub struct Address(u64);

#[repr(transparent)]
pub struct Blas(Handle<BLAS>);

/// A handle of either library.
#[repr(transparent)]
pub struct Lt(u64);

/// `cublasLtMatmulAlgo_t`, or null.
#[repr(transparent)]
pub struct Algorithm(In<[u64; 8]>);

/// It may be null.
#[repr(transparent)]
pub struct Descriptor<const KIND: u8>(u64);
pub type Operation = Descriptor<OPERATION>;
pub type Layout = Descriptor<LAYOUT>;
pub type Preference = Descriptor<PREFERENCE>;

/// An address with only what a heuristic may depend on: whether it is null, and its alignment.
fn anonymous(value: &[u8]) -> Result<[u8; 8]> {
    let address: u64 = Reader(value).take()?;
    Ok(if address == 0 { 0u64 } else { 1 << 32 | 1 << address.trailing_zeros().min(8) }.to_le_bytes())
}

fn describe(kind: u8, description: &Description, call: &mut Outgoing) -> Result {
    let (mut bytes, number) =
        (Vec::new(), |attribute| description.attributes.get(&attribute).map(|value| Reader(value).take()));
    put(&mut bytes, description.made_with);
    // The type of its elements or its computation, and of its dimensions only the alignment.
    call.shape.write_u64(description.made_with[0]);
    description.made_with[1..].iter().for_each(|number| call.shape.write_u32(number.trailing_zeros().min(4)));
    for (&attribute, value) in &description.attributes {
        let plain =
            (kind == OPERATION && POINTERS.contains(&attribute)).then(|| anonymous(value)).transpose()?;
        let plain = plain.as_ref().map_or(&value[..], |plain| plain);
        put(&mut bytes, attribute);
        put_bytes(&mut bytes, if call.mode == Mode::cached { plain } else { value });
        call.shape.write_u32(attribute);
        call.shape.write(if kind == OPERATION { plain } else { &[] });
    }
    if kind == OPERATION {
        call.element = element(number(SCALE_TYPE).unwrap_or(Ok(description.made_with[1] as u32))?);
        call.scalars_on_device = scalars_on_device(number(LT_POINTER_MODE).unwrap_or(Ok(0))?);
    }
    (&bytes[..]).send(call, 0)
}

inputs! {
    Address, |own, call| match memory::is_pinned(own.0) {
        true => Err(report::unsupported("passing pinned host memory to cuBLAS")),
        false => call.put(own.0),
    };
    Blas, |Blas(handle), call| {
        let settings = super::handles::with(handle.0, |settings| *settings)?;
        handle.send(call, 0)?;
        let stream = Stream(settings.stream).resolve_in(|| call.context())?;
        call.scalars_on_device = scalars_on_device(settings.modes[0]);
        call.shape.write(bytemuck::bytes_of(&settings.modes));
        call.route(stream.context).and_then(|()| call.put(BlasSettings { stream: stream.id(), ..settings }))
    };
    Lt, |own, _| ensure(own.0 != 0, Error::INVALID_HANDLE).and_then(|()| runtime::enter()).map(drop);
    Algorithm, |own, call| {
        let bytes: Vec<u8> = bytemuck::pod_collect_to_vec(own.0.get().ok().as_slice());
        call.shape.write(&bytes);
        call.put_bytes(&bytes)
    };
    {const KIND: u8} Descriptor<KIND>, |own, call| match own.0 {
        0 => (&[0u8; 0][..]).send(call, 0),
        handle => descriptors::with(handle, KIND, |description| describe(KIND, description, call))?,
    };
}

/// A number that cuBLAS reads or, if `OUT`, writes. The handle's mode says whether it is in GPU memory.
#[repr(transparent)]
pub struct Number<const OUT: bool>(*mut u8);
pub type Scalar = Number<false>;
pub type Answer = Number<true>;

impl<const OUT: bool> Argument for Number<OUT> {
    fn send(&self, call: &mut Outgoing, len: usize) -> Result {
        let mut value = [0u8; 16];
        call.scalars_on_device.reverse();
        if call.scalars_on_device[1] {
            return call.put(self.0 as u128);
        }
        // A null `beta` goes with the mode in which it counts as zero, but otherwise cuBLAS would refuse it.
        let is_zero = self.0.is_null() && call.scalars_on_device[0];
        ensure(
            is_zero || !(self.0.is_null() || memory::window::MAY_HOLD.contains(&(self.0 as u64))),
            Error::INVALID_VALUE,
        )?;
        if OUT {
            call.mode = Mode::syncs;
        } else if !is_zero {
            // SAFETY: the table gives its size, of at most 16 bytes.
            unsafe { self.0.copy_to_nonoverlapping(value.as_mut_ptr(), len.max(call.element)) };
        }
        call.put(value)
    }

    fn finish(&self, call: &Outgoing, reply: &mut Reader, len: usize) -> Result {
        if OUT && call.mode == Mode::syncs {
            let value: [u8; 16] = reply.take()?;
            // SAFETY: as above.
            unsafe { self.0.copy_from_nonoverlapping(value.as_ptr(), len.max(call.element)) };
        }
        Ok(())
    }
}
