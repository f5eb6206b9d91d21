//! Makes the library libcuda itself, so that what a program links to it also runs on NVIDIA's. Triton keeps such files.

fn main() {
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libcuda.so.1,-Bsymbolic-functions");
    println!("cargo::rerun-if-changed=build.rs");
}
