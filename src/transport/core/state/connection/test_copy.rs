//! A copy to another GPU and back, which proves that peer copies arrive. See `cuda_ipc::check`.

use crate::cuda::Device;
use crate::cuda::pointer::Class;
use crate::cuda_ipc::{check, method};
use crate::memory::Span;
use crate::topology::{Gpu, GpuUuid};
use crate::{Error, Result};

enum Destination {
    /// Another GPU of this process, with whether peer access to it may be enabled.
    Local(&'static Device, Option<bool>),
    /// Another process's scratch memory, mapped here.
    Imported(Span),
    /// Another connection has made the same test, with this result.
    Known(bool),
}

pub struct TestCopy {
    from: &'static Device,
    gpu: GpuUuid,
    method: u8,
    to: Destination,
}

impl TestCopy {
    pub fn within_process(
        from: &'static Device,
        gpu: &Gpu,
        method: u8,
        enable_peer_access: Option<bool>,
    ) -> Result<Self> {
        let ordinal = gpu.cuda_ordinal().ok_or_else(|| Error::invalid("CUDA does not show the other GPU"))?;
        Ok(Self {
            from,
            gpu: gpu.uuid(),
            method,
            to: Destination::Local(Device::get(ordinal)?, enable_peer_access),
        })
    }

    /// `import` maps the peer's scratch memory. It is not called if the result is known.
    pub fn between_processes(
        from: &'static Device,
        gpu: &Gpu,
        method: u8,
        import: impl FnOnce() -> Result<Span>,
    ) -> Result<Self> {
        let to = match check::verdict(from, gpu.uuid(), method, false) {
            Some(arrived) => Destination::Known(arrived),
            None => Destination::Imported(import()?),
        };
        Ok(Self { from, gpu: gpu.uuid(), method, to })
    }

    /// Waits for the copy, and says whether it arrived. `None` if such memory is not copied directly for now.
    pub fn run(self) -> Result<Option<bool>> {
        let Self { from, gpu, method, to } = self;
        let (scratch, is_local) = match to {
            Destination::Known(arrived) => return Ok(Some(arrived)),
            Destination::Imported(scratch) => (scratch, false),
            Destination::Local(other, enable_peer_access) => {
                let scratch = check::scratch(other, method)?;
                if method == method::LEGACY {
                    from.enable_peer(other, enable_peer_access)?;
                    if scratch.class == Class::Legacy && !scratch.is_mapped_on(from) {
                        return Ok(None);
                    }
                }
                (scratch, true)
            }
        };
        check::copies_arrive(from, gpu, method, is_local, &scratch).map(Some)
    }
}
