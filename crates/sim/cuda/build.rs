//! Links the library the way NVIDIA's is linked.

fn main() {
    // `cuGetProcAddress` must return this library's functions even when a preloaded one has the same names.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-Bsymbolic");
    // Stream threads outlive a `dlclose`.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,libcuda.so.1");
    println!("cargo::rerun-if-changed=build.rs");
}
