//! A simulated NVML: the C interface of libnvidia-ml on the machine that `gpulane sim` describes.
//!
//! As the real one does, it lists every GPU by bus id whatever `CUDA_VISIBLE_DEVICES` says, and shows
//! MIG slices only below their GPU. It knows nothing of allocations: all memory reads as free.
#![allow(non_snake_case)]

mod abi;
mod devices;
mod inventory;
mod links;
mod system;
