//! The table's argument types, as the server reads them and passes them on.

use std::ptr::null;
use std::sync::Arc;

use bytemuck::Pod;
use gpulane_abi::error::{Error, Result, ensure};
use gpulane_remote_protocol::kind::*;
use gpulane_remote_protocol::wire::{LaunchAttribute, Reader, Rows, put, put_bytes};

use crate::modules;
use crate::session::{Call, Raw};

/// The longest array that is an argument.
const LONGEST_ARRAY: usize = 64 << 10;

pub trait Argument<'a>: Sized {
    fn read(call: &mut Call<'a>) -> Result<Self>;

    /// Checks it against the number of bytes that the table says it points to.
    fn fit(&mut self, _call: &Call, _len: usize) -> Result {
        Ok(())
    }
}

/// An argument of a library's function.
pub trait Passed {
    type C;

    fn prepare(&mut self, _call: &Call) -> Result {
        Ok(())
    }

    fn pass(&mut self) -> Self::C;

    /// After the function has succeeded.
    fn finish(&self, _call: &mut Call) -> Result {
        Ok(())
    }
}

/// Implements both traits for a type that is read by one expression and passed by another.
macro_rules! simple {
    ($($({$($generics:tt)*})? $type:ty, |$call:pat_param| $read:expr $(, |$own:ident| -> $c:ty $pass:block)?;)*) => {$(
        simple!(@ [$($($generics)*)?] $type, |$call| $read $(, |$own| -> $c $pass)?);
    )*};
    (@ [$($generics:tt)*] $type:ty, |$call:pat_param| $read:expr) => {
        impl<'a, $($generics)*> Argument<'a> for $type {
            fn read($call: &mut Call<'a>) -> Result<Self> { $read }
        }
    };
    (@ [$($generics:tt)*] $type:ty, |$call:pat_param| $read:expr, |$own:ident| -> $c:ty $pass:block) => {
        simple!(@ [$($generics)*] $type, |$call| $read);
        impl<$($generics)*> Passed for $type {
            type C = $c;
            fn pass(&mut self) -> $c { let $own = self; $pass }
        }
    };
}

macro_rules! plain {
    ($($type:ty),*) => { simple! { $($type, |call| call.input.take(), |own| -> Self { *own };)* } };
}

plain!(u8, u16, u32, i32, u64, i64, usize, [u32; 3], [u8; 32]);

pub type Varying<T> = T;
/// On the client, these choose the context or the server.
pub type On = ();
pub type Via = ();
pub type Bytes<'a> = &'a [u8];
pub type Function = Arc<modules::Function>;
pub type Event = Handle<EVENT>;
pub type PeerEvent = Event;
pub type Module = Handle<MODULE>;
pub type Graph = Handle<GRAPH>;
pub type Executable = Handle<EXECUTABLE>;

pub struct Handle<const KIND: u8> {
    pub id: u64,
    pub raw: Raw,
}

/// 0 is the legacy stream.
#[derive(Clone, Copy)]
pub struct Stream(pub Raw);
pub struct Attributes(pub Vec<LaunchAttribute>);
/// A pointer for which only null is supported.
pub struct Null;
/// The mode of a capture. The client's threads are not the session's, so it is the client that applies their modes.
pub struct Relaxed;

impl<const KIND: u8> Handle<KIND> {
    pub fn find(call: &Call, id: u64) -> Result<Self> {
        Ok(Self { id, raw: call.session.object(id, KIND)?.raw })
    }
}

impl Stream {
    pub fn find(call: &Call, id: u64) -> Result<Self> {
        if id == 0 {
            return Ok(Self(0));
        }
        let object = call.session.object(id, STREAM)?;
        ensure(object.context == call.context()?.id, Error::INVALID_HANDLE).map(|()| Self(object.raw))
    }
}

simple! {
    (), |_| Ok(());
    &'a [u8], |call| call.input.bytes();
    Rows, |call| call.input.take().and_then(|rows: Rows| ensure(rows.is_valid(), Error::INVALID_VALUE).map(|()| rows));
    Attributes, |call| {
        let all: Vec<LaunchAttribute> = Reader(call.input.bytes()?).all()?;
        ensure(all.iter().all(|attribute| attribute.size().is_some()), Error::NOT_SUPPORTED).map(|()| Self(all))
    };
    Stream, |call| call.input.take().and_then(|id| Self::find(call, id)), |own| -> Raw { own.0 };
    {const KIND: u8} Handle<KIND>, |call| call.input.take().and_then(|id| Self::find(call, id)),
        |own| -> Raw { own.raw };
    Function,
        |call| call.session.functions.read().get(&call.input.take::<u64>()?).cloned().ok_or(Error::INVALID_HANDLE),
        |own| -> Raw { own.raw };
    Null, |_| Ok(Self), |_own| -> *const u8 { null() };
    Relaxed, |_| Ok(Self), |_own| -> u32 { 2 };
    {const KIND: u8} New<KIND>, |call| Ok(Self(Handle { id: call.input.take()?, raw: 0 }));
    {T: Pod} Out<T>, |_| Ok(Self(T::zeroed()));
    {const KIND: u8} Gone<KIND>, |call| {
        let handle = Handle::read(call)?;
        call.session.objects.write().remove(&handle.id);
        Ok(Self(handle))
    }, |own| -> Raw { own.0.raw };
}

/// A handle that the call ends. It is forgotten even if the call fails, as it is on the client.
pub struct Gone<const KIND: u8>(pub Handle<KIND>);
/// A handle that the call makes.
pub struct New<const KIND: u8>(Handle<KIND>);
pub struct Out<T>(T);

impl<const KIND: u8> Passed for New<KIND> {
    type C = *mut Raw;

    fn pass(&mut self) -> Self::C {
        &raw mut self.0.raw
    }

    fn finish(&self, call: &mut Call) -> Result {
        call.add(self.0.id, KIND, self.0.raw)
    }
}

impl<T: Pod> Passed for Out<T> {
    type C = *mut T;

    fn pass(&mut self) -> Self::C {
        &raw mut self.0
    }

    fn finish(&self, call: &mut Call) -> Result {
        put(call.reply, self.0);
        Ok(())
    }
}

/// An address in the client's GPU memory.
pub struct Span(u64);

impl Argument<'_> for Span {
    fn read(call: &mut Call) -> Result<Self> {
        call.input.take().map(Self)
    }

    fn fit(&mut self, call: &Call, len: usize) -> Result {
        call.session.memory.owner(Rows::flat(self.0, len)).map(drop)
    }
}

impl Passed for Span {
    type C = u64;

    fn pass(&mut self) -> u64 {
        self.0
    }
}

/// As a tensor map must be.
#[repr(C, align(128))]
#[derive(Clone, Copy, Pod, bytemuck::Zeroable)]
struct Aligned([u8; 128]);

/// An array on the host, which the function reads or, if `OUT`, writes.
pub struct Array<const OUT: bool> {
    blocks: Vec<Aligned>,
    len: usize,
}

pub type InBytes = Array<false>;
pub type OutBytes = Array<true>;

impl<const OUT: bool> Argument<'_> for Array<OUT> {
    fn read(call: &mut Call) -> Result<Self> {
        let bytes = if OUT { &[] } else { call.input.bytes()? };
        Ok(Self { blocks: bytemuck::pod_collect_to_vec(bytes), len: bytes.len() })
    }

    fn fit(&mut self, _: &Call, len: usize) -> Result {
        ensure(len <= LONGEST_ARRAY && (OUT || len == self.len), Error::INVALID_VALUE)?;
        self.blocks.resize(len / size_of::<Aligned>() + 1, Aligned([0; 128]));
        self.len = len;
        Ok(())
    }
}

impl<const OUT: bool> Passed for Array<OUT> {
    type C = *mut u8;

    fn pass(&mut self) -> *mut u8 {
        self.blocks.as_mut_ptr().cast()
    }

    fn finish(&self, call: &mut Call) -> Result {
        if OUT {
            put_bytes(call.reply, &bytemuck::cast_slice(&self.blocks)[..self.len]);
        }
        Ok(())
    }
}
