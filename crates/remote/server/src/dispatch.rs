//! The server's end of the table of calls.

use gpulane_abi::error::{Error, Result, ensure};
use gpulane_remote_protocol::kind::*;
use gpulane_remote_protocol::sizes::*;
use gpulane_remote_protocol::wire::Rows;
use gpulane_remote_protocol::{Id, with_calls};

use crate::arguments::*;
use crate::blas::*;
use crate::contexts::{create_context, destroy_context};
use crate::copies::{capture_info, copy, download, fetch, host_function, keep_with_graph, upload};
use crate::memory::{grant, map, memory_info, reserve, unmap};
use crate::modules::{active_clusters, get_function, get_global, launch, load_module, unload_module};
use crate::peers::{conceal, expose, forget_peer, pull};
use crate::session::Call;

macro_rules! carry_out {
    ($group:ident $name:ident $call:ident ($($argument:ident: $type:ty $(= $size:expr)?),*)) => {{
        $(#[allow(unused_mut)] let mut $argument = <$type as Argument>::read($call)?;)*
        ensure($call.input.0.is_empty(), Error::INVALID_VALUE)?;
        $($($argument.fit($call, $size)?;)?)*
        carry_out!(@$group $name $call $($argument)*)
    }};
    (@session $name:ident $call:ident $($argument:ident)*) => { $name($call $(, $argument)*) };
    (@$library:ident $name:ident $call:ident $($argument:ident)*) => {{
        $call.context()?;
        $($argument.prepare($call)?;)*
        call!($library::$name($($argument.pass()),*))?;
        $($argument.finish($call)?;)*
        Ok(())
    }};
}

macro_rules! dispatch {
    ($($group:ident { $($export:ident $mode:ident $($name:ident $(= $size:literal)?)|+ ($($arguments:tt)*);)* })*) => {
        dispatch!(@ $($($group [$($name)+] ($($arguments)*))*)*);
    };
    (@ $($group:ident [$($name:ident)+] $arguments:tt)*) => {
        /// Decodes a call's arguments, and carries it out if all are sound.
        pub fn dispatch(id: Id, call: &mut Call) -> Result {
            match id {
                // A function for each, so that this one's frame does not hold the arguments of all.
                $($(Id::$name => {
                    fn run(call: &mut Call) -> Result {
                        carry_out!($group $name call $arguments)
                    }
                    run(call)
                })+)*
            }
        }
    };
}

with_calls!(dispatch);
