//! The client's end of the table of calls: a function for each, which gives the body of its reply.

use gpulane_abi::error::Result;
use gpulane_abi::pointers::Out;
use gpulane_remote_protocol::kind::*;
use gpulane_remote_protocol::sizes::*;
use gpulane_remote_protocol::wire::{Reader, Rows};
use gpulane_remote_protocol::{Id, with_calls};

use crate::arguments::*;
use crate::blas::arguments::*;
use crate::outgoing::{Mode, Outgoing};

macro_rules! stub {
    ($mode:ident $name:ident [$($element:literal)?] ($($argument:ident: $type:ty $(= $size:expr)?),*)) => {
        pub fn $name($($argument: $type),*) -> Result<Vec<u8>> {
            let mut call = Outgoing::new(Id::$name, Mode::$mode, 0 $(+ $element)?);
            $($argument.send(&mut call, 0 $(+ $size)?)?;)*
            let reply = call.perform()?;
            #[allow(unused)]
            let mut outputs = Reader(&reply);
            $($argument.finish(&call, &mut outputs, 0 $(+ $size)?)?;)*
            Ok(reply)
        }
    };
}

macro_rules! export {
    (own $($rest:tt)*) => {};
    (export driver $name:ident $arguments:tt) => { symbol!(crate::driver::status, $name, $name, [] $arguments); };
    ($suffix:ident driver $name:ident $arguments:tt) => {
        symbol!(crate::driver::status, $name, $name, [$suffix] $arguments);
    };
    (export $library:ident $name:ident $arguments:tt) => { symbol!(crate::blas::status, $name, $name, [] $arguments); };
}

macro_rules! stubs {
    ($($group:ident { $($export:ident $mode:ident $($name:ident $(= $size:literal)?)|+ ($($arguments:tt)*);)* })*) => {
        $($(stubs!(@ $group $export $mode [$($name [$($size)?])+] ($($arguments)*));)*)*
    };
    (@ $group:ident $export:ident $mode:ident [$($name:ident $size:tt)+] $arguments:tt) => {
        $(stub!($mode $name $size $arguments); export!($export $group $name $arguments);)+
    };
}

with_calls!(stubs);
