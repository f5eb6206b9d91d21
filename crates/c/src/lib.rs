//! The functions of `gpulane.h`, over the library's public API.
//!
//! cbindgen writes that header from the public items here, in the order of these modules, and their comments become its.
//! tests/generated has the command. What C may get wrong has a type that holds any bits: an `Option` for a pointer, and a
//! `MaybeUninit` for an enum.

#![allow(non_camel_case_types, reason = "these are the names in C")]
#![allow(
    clippy::missing_safety_doc,
    reason = "the header's first comment has the rules for all its pointers"
)]
#![allow(clippy::too_many_arguments, reason = "C has no builders")]

mod status;

mod context;

mod process;

mod topology;

mod memory;

mod worker;

mod endpoint;

mod request;

mod layout;

mod messages;

mod rma;

mod batch;

mod plan;

mod team;

mod collectives;

mod arguments;
mod options;
mod stream;
