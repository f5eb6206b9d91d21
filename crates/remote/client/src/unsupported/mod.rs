//! Every other function that NVIDIA's headers declare. Each gives its library's code for "not supported", and says its
//! name once. They read no argument, so they declare none.

macro_rules! unsupported {
    ($status:path; $($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> u32 {
            $status(Err(crate::report::unsupported(stringify!($name))))
        }
    )*};
}

mod blas;
mod driver;
mod nvml;
mod runtime;
