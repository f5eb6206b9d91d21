//! The table's argument types, as the client takes them from the program and sends them.
//!
//! Those of exported functions are transparent over C's, and their callers vouch for them as NVIDIA's headers demand.

use std::hash::Hasher;

use bytemuck::Pod;
use gpulane_abi::error::{Error, Result, ensure};
use gpulane_abi::pointers::Out;
use gpulane_remote_protocol::kind::*;
use gpulane_remote_protocol::wire::{LaunchAttribute, Reader, Rows};

use crate::context::Context;
use crate::link::Link;
use crate::outgoing::Outgoing;
use crate::{handles, modules, report};

pub use crate::streams::Stream;

pub trait Argument {
    /// `len` is the number of bytes that the table says it points to.
    fn send(&self, call: &mut Outgoing, len: usize) -> Result;

    /// After the call has succeeded or been queued.
    fn finish(&self, _call: &Outgoing, _reply: &mut Reader, _len: usize) -> Result {
        Ok(())
    }
}

/// Implements the trait for types that need no `finish`.
macro_rules! inputs {
    ($($({$($generics:tt)*})? $type:ty, |$own:pat_param, $call:pat_param| $send:expr;)*) => {$(
        impl<$($($generics)*)?> $crate::arguments::Argument for $type {
            fn send(&self, $call: &mut $crate::outgoing::Outgoing, _: usize) -> gpulane_abi::error::Result {
                let $own = self;
                $send
            }
        }
    )*};
}
pub(crate) use inputs;

macro_rules! plain {
    ($($type:ty),*) => { inputs! { $($type, |own, call| {
        call.shape.write(bytemuck::bytes_of(own));
        call.put(*own)
    };)* } };
}

plain!(u8, u16, u32, i32, u64, usize, [u32; 3], [u8; 32]);

/// A value that does not decide whether a `checked` call succeeds.
#[repr(transparent)]
pub struct Varying<T>(pub T);
/// An address that the caller has found in the memory of the stream's GPU.
pub type Span = Varying<u64>;
/// Chooses the call's context.
pub struct On(pub &'static Context);
/// Chooses the server of a call that has no context.
pub struct Via(pub &'static Link);
pub type Bytes<'a> = &'a [u8];
pub type Attributes<'a> = &'a [LaunchAttribute];
pub struct Relaxed;

#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Handle<const KIND: u8>(pub u64);
pub type Event = Handle<EVENT>;
pub type Module = Handle<MODULE>;
pub type Graph = Handle<GRAPH>;
pub type Executable = Handle<EXECUTABLE>;
/// An event of any context on the call's server.
pub struct PeerEvent(pub Event);

/// A `CUfunction`, or a `CUkernel`, which stands for its function in the current context.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Function(pub u64);

/// A pointer for which only null is supported.
#[repr(transparent)]
pub struct Null(usize);

impl<const KIND: u8> Handle<KIND> {
    pub fn context(self) -> Result<&'static Context> {
        handles::owner(self.0, KIND)
    }
}

inputs! {
    {T: Pod} Varying<T>, |own, call| call.put(own.0);
    Rows, |own, call| call.put(*own);
    On, |own, call| call.route(own.0);
    Via, |own, call| call.send_to(own.0);
    Bytes<'_>, |own, call| call.put_bytes(own);
    Attributes<'_>, |own, call| {
        let bytes: &[u8] = bytemuck::cast_slice(own);
        call.shape.write(bytes);
        bytes.send(call, 0)
    };
    Relaxed, |_, _| Ok(());
    {const KIND: u8} Handle<KIND>, |own, call| call.route(own.context()?).and_then(|()| call.put(own.0));
    PeerEvent, |own, call| call.put(own.0.0);
    Stream, |own, call| {
        let stream = own.resolve()?;
        call.route(stream.context).and_then(|()| call.put(stream.id()))
    };
    Function, |own, call| {
        let function = modules::function(*own, || call.context())?;
        call.shape.write(bytemuck::bytes_of(&[function.handle, function.settings_digest()]));
        call.route(function.module.context).and_then(|()| call.put(function.handle))
    };
    Null, |own, _| if own.0 == 0 { Ok(()) } else { Err(report::unsupported("listing a graph's nodes")) };
}

impl<T: Pod> Argument for Out<T> {
    fn send(&self, _: &mut Outgoing, _: usize) -> Result {
        ensure(!self.is_null(), Error::INVALID_VALUE)
    }

    fn finish(&self, _: &Outgoing, reply: &mut Reader, _: usize) -> Result {
        self.set(reply.take()?)
    }
}

/// A place for a handle that the call makes.
#[repr(transparent)]
pub struct New<const KIND: u8>(pub Out<u64>);

impl<const KIND: u8> Argument for New<KIND> {
    fn send(&self, call: &mut Outgoing, len: usize) -> Result {
        call.new = handles::fresh();
        self.0.send(call, len).and_then(|()| call.put(call.new))
    }

    fn finish(&self, call: &Outgoing, _: &mut Reader, _: usize) -> Result {
        handles::add(call.new, KIND, call.context()?);
        self.0.set(call.new)
    }
}

/// A handle that the call ends, even if it fails.
#[repr(transparent)]
pub struct Gone<const KIND: u8>(pub u64);

inputs! {
    {const KIND: u8} Gone<KIND>, |own, call| Handle::<KIND>(own.0).send(call, 0).map(|()| handles::remove(own.0));
}

/// An array that the call reads.
#[repr(transparent)]
pub struct InBytes(*const u8);

/// An array that the call writes.
#[repr(transparent)]
pub struct OutBytes(pub *mut u8);

/// An array longer than any that a call takes comes of a wrong count.
const LONGEST_ARRAY: usize = 64 << 10;

impl Argument for InBytes {
    fn send(&self, call: &mut Outgoing, len: usize) -> Result {
        ensure(len <= LONGEST_ARRAY && (len == 0 || !self.0.is_null()), Error::INVALID_VALUE)?;
        // SAFETY: the table gives its length.
        if len == 0 { &[] } else { unsafe { std::slice::from_raw_parts(self.0, len) } }.send(call, 0)
    }
}

impl Argument for OutBytes {
    fn send(&self, _: &mut Outgoing, _: usize) -> Result {
        ensure(!self.0.is_null(), Error::INVALID_VALUE)
    }

    fn finish(&self, _: &Outgoing, reply: &mut Reader, len: usize) -> Result {
        let bytes = reply.bytes()?;
        ensure(bytes.len() == len, Error::UNKNOWN)?;
        // SAFETY: the table gives its length.
        unsafe { self.0.copy_from_nonoverlapping(bytes.as_ptr(), len) };
        Ok(())
    }
}
