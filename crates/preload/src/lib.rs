//! An `LD_PRELOAD` library that renumbers a program's GPUs, caps its memory and makes its allocations
//! managed. It has no constructor: until a program calls CUDA, it only forwards `dlsym`.
//!
//! `hooks` lists the driver functions that it stands in for. A program reaches them by linking, through
//! `dlsym` or through `cuGetProcAddress` (`lookup`).
//!
//! Each line imports only from those below it:
//!
//! | modules | hold |
//! |---|---|
//! | `dlsym` | the replacement of `dlsym` |
//! | `hooks` | the replacements of the driver's functions |
//! | `lookup`, `devices`, `memory` | what those do |
//! | `driver` | the driver's types, and the calls that this library makes for itself |
//! | `loader`, `log`, `settings` | the way to the real functions, messages, and the environment |

mod devices;
mod dlsym;
mod driver;
mod hooks;
mod loader;
mod log;
mod lookup;
mod memory;
mod settings;
