//! Contexts and their settings.

use std::ffi::{c_int, c_void};

use gpulane::{Context, ContextBuilder, Key};

use crate::arguments::{Extensible, array, check_flags, create, natural, read, setting};
use crate::process::first_use;
use crate::status::{Result, call, destroy, gpulane_status_t};
use crate::stream::primary_context;

/// In place of a GPU's number: there is none.
pub const GPULANE_NO_GPU: c_int = -1;
/// A config's flag: a transfer between GPUs fails rather than fall back to staging.
pub const GPULANE_CONFIG_STRICT: u64 = 1;
/// A config's flag: later memory from cudaMallocAsync goes zero copy between processes.
pub const GPULANE_CONFIG_SHARE_POOL: u64 = 2;

/// One GPU's entry to the library, or the host's.
pub struct gpulane_context_t(pub(crate) Context);

/// Some of a context's settings. The GPULANE_* variables override these, but for the key, and set the rest.
#[repr(C)]
pub struct gpulane_config_t {
    pub struct_size: usize,
    pub flags: u64,
    /// A secret of 16 to 4,096 bytes. Peers on other hosts need the same.
    pub key: *const c_void,
    pub key_size: usize,
    pub connect_timeout: f64,
    pub team_timeout: f64,
}

// SAFETY: see its fields.
unsafe impl Extensible for gpulane_config_t {}

impl gpulane_config_t {
    /// # Safety
    /// Its key has the size that it says.
    unsafe fn builder(&self) -> Result<ContextBuilder> {
        check_flags(self.flags, GPULANE_CONFIG_STRICT | GPULANE_CONFIG_SHARE_POOL)?;
        let mut builder = Context::builder()
            .strict(self.flags & GPULANE_CONFIG_STRICT != 0)
            .share_pool(self.flags & GPULANE_CONFIG_SHARE_POOL != 0);
        builder = setting(self.connect_timeout)?.into_iter().fold(builder, ContextBuilder::connect_timeout);
        builder = setting(self.team_timeout)?.into_iter().fold(builder, ContextBuilder::team_timeout);
        if !self.key.is_null() || self.key_size > 0 {
            // SAFETY: the caller vouches for it.
            let key = unsafe { array(self.key.cast::<u8>(), self.key_size, "key", 1 << 20) }?;
            builder = builder.key(Key::from_bytes(key)?);
        }
        Ok(builder)
    }
}

/// Opens the GPU with this CUDA ordinal, or GPULANE_NO_GPU, which needs no driver. `config` is optional. The first
/// call for a GPU loads gpulane's kernels, which waits for the kernels that are running there.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpulane_context_create(
    cuda_ordinal: c_int,
    config: *const gpulane_config_t,
    context: Option<&mut *mut gpulane_context_t>,
) -> gpulane_status_t {
    let open = || {
        // SAFETY: the caller's promise.
        let builder = unsafe { read(config, "config")?.unwrap_or_else(Extensible::zeros).builder() }?;
        if cuda_ordinal == GPULANE_NO_GPU {
            return Ok(builder.host()?);
        }
        let opened = builder.open(natural(cuda_ordinal, "cuda_ordinal")?)?;
        primary_context(cuda_ordinal as usize).map(|_| opened)
    };
    call(|| create(context, "context", || first_use(open).map(gpulane_context_t)))
}

/// Its workers, teams and memory stay valid.
#[unsafe(no_mangle)]
pub extern "C" fn gpulane_context_destroy(context: Option<Box<gpulane_context_t>>) -> gpulane_status_t {
    destroy(context)
}
