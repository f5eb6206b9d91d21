//! What the public handles and the progress thread call, with the worker locked. The core itself calls none of it.

mod connect;
mod lease;
mod plans;
mod post;
mod wait;
