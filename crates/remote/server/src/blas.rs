//! The argument types of cuBLAS and cuBLASLt. Their handles' settings and their descriptors come with each call.

use std::ptr::null;

use gpulane_abi::error::{Error, Result, ensure};
use gpulane_remote_protocol::kind::BLAS;
use gpulane_remote_protocol::wire::{
    BlasSettings, LT_LAST_ATTRIBUTE, LT_POINTER_MODE, Reader, put, scalars_on_device,
};

use crate::arguments::{Argument, Handle, On, Passed, Stream};
use crate::session::{Call, Raw};

pub type Dim = i32;
pub type Stride = i64;
/// Of GPU memory. Only kernels follow it, as they may any address.
pub type Address = u64;

pub fn create_blas(call: &mut Call, (): On, id: u64) -> Result {
    call.context()?;
    call.add(id, BLAS, get!(blas::cublasCreate_v2() as Raw)?)?;
    let settings = BlasSettings { workspace: BlasSettings::DEFAULT_WORKSPACE, ..BlasSettings::default() };
    call.session.blas.lock().insert(id, settings);
    Ok(())
}

pub struct Blas(Handle<BLAS>, BlasSettings);

impl Argument<'_> for Blas {
    fn read(call: &mut Call) -> Result<Self> {
        let (handle, settings): (_, BlasSettings) = (Handle::read(call)?, call.input.take()?);
        call.scalars_on_device = scalars_on_device(settings.modes[0]);
        ensure(settings.modes[0] <= 1, Error::INVALID_VALUE).map(|()| Self(handle, settings))
    }
}

impl Passed for Blas {
    type C = Raw;

    fn prepare(&mut self, call: &Call) -> Result {
        let (Self(Handle { id, raw }, new), mut all) = (&*self, call.session.blas.lock());
        let (stream, old) = (Stream::find(call, new.stream)?, all.get_mut(id).ok_or(Error::INVALID_HANDLE)?);
        // If a setting fails, the next call makes them all again.
        let before = std::mem::replace(
            old,
            BlasSettings { stream: u64::MAX, workspace: [0; 2], modes: [u32::MAX; 4] },
        );
        if (before.stream, before.workspace) != (new.stream, new.workspace) {
            // This also brings the default workspace back.
            call!(blas::cublasSetStream_v2(*raw, stream.0))?;
            if new.workspace != BlasSettings::DEFAULT_WORKSPACE {
                call!(blas::cublasSetWorkspace_v2(*raw, new.workspace[0], new.workspace[1]))?;
            }
        }
        if before.modes != new.modes {
            call!(blas::cublasSetPointerMode_v2(*raw, new.modes[0]))?;
            call!(blas::cublasSetMathMode(*raw, new.modes[1]))?;
            call!(blas::cublasSetAtomicsMode(*raw, new.modes[2]))?;
            call!(blas::cublasSetSmCountTarget(*raw, new.modes[3]))?;
        }
        *old = *new;
        Ok(())
    }

    fn pass(&mut self) -> Raw {
        self.0.raw
    }
}

/// A number that cuBLAS reads or, if `OUT`, writes: the number itself, or its address on the GPU.
pub struct Number<const OUT: bool> {
    bytes: u128,
    is_on_device: bool,
}

pub type Scalar = Number<false>;
pub type Answer = Number<true>;

impl<const OUT: bool> Argument<'_> for Number<OUT> {
    fn read(call: &mut Call) -> Result<Self> {
        call.scalars_on_device.reverse();
        Ok(Self { bytes: call.input.take()?, is_on_device: call.scalars_on_device[1] })
    }
}

impl<const OUT: bool> Passed for Number<OUT> {
    type C = u64;

    fn pass(&mut self) -> u64 {
        if self.is_on_device { self.bytes as u64 } else { &raw mut self.bytes as u64 }
    }

    fn finish(&self, call: &mut Call) -> Result {
        if OUT && !self.is_on_device {
            put(call.reply, self.bytes);
        }
        Ok(())
    }
}

/// The context's one cuBLASLt handle.
pub struct Lt(Raw);

impl Argument<'_> for Lt {
    fn read(_: &mut Call) -> Result<Self> {
        Ok(Self(0))
    }
}

impl Passed for Lt {
    type C = Raw;

    fn prepare(&mut self, call: &Call) -> Result {
        let mut handle = call.context()?.lt.lock();
        self.0 = handle.map_or_else(|| get!(lt::cublasLtCreate() as Raw), Ok)?;
        *handle = Some(self.0);
        Ok(())
    }

    fn pass(&mut self) -> Raw {
        self.0
    }
}

/// `cublasLtMatmulAlgo_t`, or null.
pub struct Algorithm(Option<[u64; 8]>);

impl Argument<'_> for Algorithm {
    fn read(call: &mut Call) -> Result<Self> {
        Ok(Self(Reader(call.input.bytes()?).all()?.pop()))
    }
}

impl Passed for Algorithm {
    type C = *const [u64; 8];

    fn pass(&mut self) -> Self::C {
        self.0.as_ref().map_or(null(), std::ptr::from_ref)
    }
}

const OPERATION: u8 = 0;
const LAYOUT: u8 = 1;

/// A descriptor that lasts for one call.
pub struct Descriptor<'a, const KIND: u8> {
    /// The arguments of the function that makes it, unless it is null.
    made_with: Option<[u64; 4]>,
    attributes: Vec<(u32, &'a [u8])>,
    raw: Raw,
}

pub type Operation<'a> = Descriptor<'a, OPERATION>;
pub type Layout<'a> = Descriptor<'a, LAYOUT>;
pub type Preference<'a> = Descriptor<'a, 2>;

impl<'a, const KIND: u8> Argument<'a> for Descriptor<'a, KIND> {
    fn read(call: &mut Call<'a>) -> Result<Self> {
        let (mut input, mut attributes) = (Reader(call.input.bytes()?), Vec::new());
        let made_with = (!input.0.is_empty()).then(|| input.take()).transpose()?;
        while !input.0.is_empty() {
            let (attribute, value) = (input.take()?, input.bytes()?);
            ensure(attribute <= LT_LAST_ATTRIBUTE, Error::NOT_SUPPORTED)?;
            if (KIND, attribute) == (OPERATION, LT_POINTER_MODE) {
                call.scalars_on_device = scalars_on_device(Reader(value).take()?);
            }
            attributes.push((attribute, value));
        }
        Ok(Self { made_with, attributes, raw: 0 })
    }
}

impl<const KIND: u8> Passed for Descriptor<'_, KIND> {
    type C = Raw;

    fn prepare(&mut self, _: &Call) -> Result {
        let Some([a, b, c, d]) = self.made_with else { return Ok(()) };
        self.raw = match KIND {
            OPERATION => get!(lt::cublasLtMatmulDescCreate(a as u32, b as u32) as Raw),
            LAYOUT => get!(lt::cublasLtMatrixLayoutCreate(a as u32, b, c, d) as Raw),
            _ => get!(lt::cublasLtMatmulPreferenceCreate() as Raw),
        }?;
        self.attributes.iter().try_for_each(|&(attribute, value)| {
            let (raw, bytes, len) = (self.raw, value.as_ptr(), value.len());
            match KIND {
                OPERATION => call!(lt::cublasLtMatmulDescSetAttribute(raw, attribute, bytes, len)),
                LAYOUT => call!(lt::cublasLtMatrixLayoutSetAttribute(raw, attribute, bytes, len)),
                _ => call!(lt::cublasLtMatmulPreferenceSetAttribute(raw, attribute, bytes, len)),
            }
        })
    }

    fn pass(&mut self) -> Raw {
        self.raw
    }
}

impl<const KIND: u8> Drop for Descriptor<'_, KIND> {
    fn drop(&mut self) {
        let _ = match KIND {
            _ if self.raw == 0 => Ok(()),
            OPERATION => call!(lt::cublasLtMatmulDescDestroy(self.raw)),
            LAYOUT => call!(lt::cublasLtMatrixLayoutDestroy(self.raw)),
            _ => call!(lt::cublasLtMatmulPreferenceDestroy(self.raw)),
        };
    }
}
