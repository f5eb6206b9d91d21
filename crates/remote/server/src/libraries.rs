//! NVIDIA's libraries, which are loaded at their first use.

use std::sync::{LazyLock, Once};

use gpulane_abi::error::{Error, Result};
use gpulane_remote_protocol::wire::BLAS_STATUS;

pub struct Library {
    names: &'static [&'static str],
    loaded: LazyLock<Option<libloading::Library>>,
    complaint: Once,
    /// What is added to a status of its functions.
    offset: u32,
}

macro_rules! libraries {
    ($($name:ident = $files:expr, $offset:expr;)*) => {$(
        #[allow(non_upper_case_globals)]
        pub static $name: Library = Library {
            names: &$files,
            // SAFETY: their initialisers ask nothing of the caller.
            loaded: LazyLock::new(|| $files.iter().find_map(|name| unsafe { libloading::Library::new(*name) }.ok())),
            complaint: Once::new(),
            offset: $offset,
        };
    )*};
}

libraries! {
    driver = ["libcuda.so.1"], 0;
    blas = ["libcublas.so.13", "libcublas.so.12"], BLAS_STATUS;
    lt = ["libcublasLt.so.13", "libcublasLt.so.12"], BLAS_STATUS;
}

impl Library {
    /// Standard error leads to the client, which thus learns what is missing.
    pub fn find(&self, symbol: &str) -> Result<usize> {
        if cfg!(fuzzing) {
            extern "C" fn give<const STATUS: u32>() -> u32 {
                STATUS
            }
            // Success would mean an endless list of parameters, or a callback that never comes.
            let fails = matches!(symbol, "cuFuncGetParamInfo" | "cuLaunchHostFunc" | "cuUserObjectCreate");
            return Ok(if fails { give::<1> as extern "C" fn() -> u32 } else { give::<0> } as usize);
        }
        let Some(library) = &*self.loaded else {
            let names = self.names.join(" nor ");
            self.complaint.call_once(|| {
                eprintln!("gpulane: the server has neither {names}; put one on its LD_LIBRARY_PATH");
            });
            return Err(Error::NOT_SUPPORTED);
        };
        // SAFETY: only the address is taken.
        let found = unsafe { library.get::<usize>(symbol.as_bytes()) }.map(|address| *address);
        found
            .map_err(|_| Error::NOT_SUPPORTED)
            .inspect_err(|_| eprintln!("gpulane: the server has no {symbol}"))
    }

    pub fn check(&self, status: u32) -> Result {
        if status == 0 { Ok(()) } else { Err(Error(status.saturating_add(self.offset))) }
    }
}

/// Calls a library's function, by default the driver's. Its parameters are taken to have the types of the arguments.
macro_rules! call {
    ($name:ident($($argument:expr),*)) => { call!(driver::$name($($argument),*)) };
    ($library:ident::$name:ident($($argument:expr),*)) => {{
        static ADDRESS: std::sync::OnceLock<gpulane_abi::error::Result<usize>> = std::sync::OnceLock::new();
        let library = &$crate::libraries::$library;
        match *ADDRESS.get_or_init(|| library.find(stringify!($name))) {
            // SAFETY: each use passes the types of NVIDIA's header, handles from this process's tables, and pointers
            // to as much memory as the header demands.
            Ok(address) => library.check(unsafe {
                std::mem::transmute::<usize, unsafe extern "C" fn($(call!(@any $argument)),*) -> u32>(address)($($argument),*)
            }),
            Err(error) => Err(error),
        }
    }};
    (@any $argument:expr) => { _ };
}

/// The result of a function that takes a place for it first.
macro_rules! get {
    ($($path:ident)::+($($argument:expr),*) as $type:ty) => {{
        let mut result = <$type>::default();
        call!($($path)::+(&raw mut result $(, $argument)*)).map(|()| result)
    }};
}
