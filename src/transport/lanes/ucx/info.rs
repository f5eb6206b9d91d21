//! What the site's UCX offers.

use std::ffi::CStr;
use std::ptr::null_mut;

use cudarc::driver::DevicePtr;

use super::context::UcpContext;
use crate::Result;
use crate::cuda::keeping_context;
use crate::memory::{DeviceBuffer, Span};
use crate::transport::context_info::ContextInfo;

/// The UCX that a context would use for peers on other hosts. See [`Context::ucx_info`](crate::Context::ucx_info).
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct UcxInfo {
    /// Major, minor and release.
    pub version: (u32, u32, u32),
    /// Each as `transport/device`, such as `rc_mlx5/mlx5_0:1`.
    pub transports: Vec<String>,
    /// Whether one of them is a reliable RDMA transport.
    pub rdma: bool,
    /// Whether an RDMA device can register the memory of the context's GPU, which then needs no host staging. It is
    /// false for a host-only context.
    pub gpu_direct: bool,
}

impl UcxInfo {
    /// Starts UCX with these settings. `sample` allocates GPU memory, or gives `None` for a context without a GPU.
    pub(crate) fn find(
        info: &ContextInfo,
        sample: impl FnOnce() -> Result<Option<DeviceBuffer<u8>>>,
    ) -> Result<Self> {
        let ucp = UcpContext::open(info)?;
        let gpu_direct = ucp.may_take_gpu_memory
            && keeping_context(|| -> Result<_> {
                let Some(sample) = sample()? else { return Ok(false) };
                Ok(ucp.registers(&Span::detect(sample.device_ptr(sample.stream()).0, sample.len())?))
            })?;
        let transports = ucp.resources.iter().map(|resource| resource.name.clone()).collect();
        Ok(Self { version: ucp.api.version(), transports, rdma: ucp.has_rdma(), gpu_direct })
    }
}

/// A transport on a device.
#[derive(Debug, PartialEq)]
pub(super) struct Resource {
    /// As `transport/device`.
    pub name: String,
    /// The number of the memory domain that registers memory for it.
    pub domain: u32,
}

/// What `print` writes to a C stream. UCX tells of its transports in no other way.
pub(super) fn printed(print: impl FnOnce(*mut libc::FILE)) -> String {
    let (mut text, mut len) = (null_mut(), 0);
    // SAFETY: closing the stream leaves a C string in `text`, which is ours to free.
    unsafe {
        let stream = libc::open_memstream(&mut text, &mut len);
        if stream.is_null() {
            return String::new();
        }
        print(stream);
        let copy = (libc::fclose(stream) == 0).then(|| CStr::from_ptr(text).to_string_lossy().into_owned());
        libc::free(text.cast());
        copy.unwrap_or_default()
    }
}

/// From what `ucp_context_print_info` prints.
pub(super) fn resources(info: &str) -> Vec<Resource> {
    let resource = |line: &str| {
        let mut words = line.split_whitespace().skip_while(|word| *word != "md").skip(1);
        Some(Resource {
            domain: words.next()?.parse().ok()?,
            name: words.find(|word| word.contains('/'))?.into(),
        })
    };
    info.lines().filter(|line| line.contains(" resource ")).filter_map(resource).collect()
}

/// The transports of an endpoint, from what `ucp_ep_print_info` prints.
pub(super) fn lanes(info: &str) -> impl Iterator<Item = &str> {
    let lines = info.lines().filter(|line| line.contains(" lane["));
    lines.filter_map(|line| Some(line.split_whitespace().find(|word| word.contains('/'))?.split_once(':')?.1))
}

pub(super) fn is_rdma(name: &str) -> bool {
    matches!(name.split('/').next(), Some("rc_verbs" | "rc_mlx5" | "dc_mlx5"))
}

#[test]
fn only_reliable_rdma_transports_count() {
    let info = "#  md 1  :  mlx5_0\n#      resource 3  :  md 2  dev 1  flags -- rc_mlx5/mlx5_0:1\n";
    assert_eq!(resources(info), [Resource { name: "rc_mlx5/mlx5_0:1".into(), domain: 2 }]);
    let info = "#    lane[0]:  3:rc_mlx5/mlx5_0:1.0 md[2]  -> md[2]/ib/sysdev[255] rma_bw#0 am\n";
    assert_eq!(lanes(info).collect::<Vec<_>>(), ["rc_mlx5/mlx5_0:1.0"]);
    assert!(is_rdma("rc_mlx5/mlx5_0:1") && !is_rdma("tcp/lo") && !is_rdma("ud_verbs/mlx5_0:1"));
}
