//! A UCX context, with our defaults under the site's settings.

use std::ffi::CString;
use std::path::Path;
use std::ptr::{null, null_mut};

use zerocopy::FromZeros;

use super::info::{Resource, is_rdma, printed, resources};
use super::sys::*;
use super::{apart, library};
use crate::process::variable;
use crate::transport::context_info::ContextInfo;
use crate::{Result, descriptors};

/// With the receiver fetching, a transfer ends when its endpoint closes. The default over TCP is that the sender
/// writes to an address, which a stopped peer can still do after its endpoint has been closed and the buffer reused.
const RENDEZVOUS: (&str, &str) = ("RNDV_SCHEME", "get_zcopy");
/// From 1.16 on, UCX sends large data over TCP in segments of this size, by default 8 KiB and a system call each.
/// This is the most that a peer with UCX's defaults can receive.
const TCP_SEGMENTS: &str = "64K";

/// UCX's shared-memory transports. It does not use them with error handling on, but would still make their segments,
/// which have names for a moment and so can outlive a killed process.
const SHARED_MEMORY: &str = "mm";
/// What starting UCX opens, beside three descriptors for each transport: its thread's, and some for each RDMA device.
const DESCRIPTORS_TO_START: usize = 8;

pub(super) struct UcpContext {
    pub api: &'static Api,
    pub handle: Handle,
    pub resources: Vec<Resource>,
    /// Whether it has CUDA and RDMA. Only [`registers`](Self::registers) tells whether they work together.
    pub may_take_gpu_memory: bool,
}

// SAFETY: a context is tied to no thread, and only its owner uses it.
unsafe impl Send for UcpContext {}

impl UcpContext {
    pub fn open(info: &ContextInfo) -> Result<Self> {
        descriptors::check(DESCRIPTORS_TO_START, "start UCX")?;
        apart(|| Self::on_nearest_device(info))
    }

    fn on_nearest_device(info: &ContextInfo) -> Result<Self> {
        // Without a key every peer is on this host, and no port should face the network.
        if info.config.key.is_none() {
            return Self::with_devices(Some("lo"));
        }
        let nic = info.gpu.and_then(|gpu| info.machine.topology.nearest_nic(gpu.sys_device()));
        let rdma =
            nic.map(|nic| nic.name()).filter(|name| Path::new("/sys/class/infiniband").join(name).exists());
        match rdma.map(|name| Self::with_devices(Some(&format!("{name}:1")))) {
            Some(Ok(context)) if context.has_rdma() => Ok(context),
            _ => Self::with_devices(None),
        }
    }

    /// Some settings depend on what UCX finds, so it may be started a second time.
    fn with_devices(devices: Option<&str>) -> Result<Self> {
        let (ucx, is_set) = (library::get()?, |name: &str| variable(&format!("UCX_{name}")).is_some());
        let version = ucx.api.version();
        let start = |left_out: &[&str], has_tcp: bool, caches: bool| {
            let mut settings = vec![RENDEZVOUS];
            settings.extend(devices.map(|devices| ("NET_DEVICES", devices)));
            // UCX warns of a setting for a transport that it does not use.
            if has_tcp && version >= (1, 16, 0) && !is_set("TCP_TX_SEG_SIZE") && !is_set("TCP_RX_SEG_SIZE") {
                settings.push((
                    if version >= (1, 17, 0) { "TCP_TX_SEG_SIZE" } else { "TX_SEG_SIZE" },
                    TCP_SEGMENTS,
                ));
            }
            settings.retain(|(name, _)| !is_set(name));
            let transports = transports_without(left_out);
            settings.extend(transports.as_deref().map(|list| ("TLS", list)));
            if caches {
                return Self::with_settings(&ucx.api, &settings);
            }
            // Were the site to insist on a cache, UCX would not start without hooks.
            settings.extend((version >= (1, 13, 0)).then_some(("RCACHE_ENABLE", "n")));
            ucx.hooks
                .withheld(|| Self::with_settings(&ucx.api, &settings).inspect(Self::forgo_memory_type_cache))
        };
        let first = start(&[SHARED_MEMORY], true, false)?;
        // gpulane maps GPU memory itself on one host, and without RDMA gives UCX none. UCX warns of a name that it lacks.
        let unused = ["cuda_ipc", "gdr_copy"].into_iter().chain((!first.has_rdma()).then_some("cuda_copy"));
        let left_out: Vec<_> = unused.filter(|name| first.count(name) > 0).chain([SHARED_MEMORY]).collect();
        let (has_tcp, caches) = (first.count("tcp") > 0, first.has_rdma() && ucx.hooks.are_wanted);
        if left_out == [SHARED_MEMORY] && has_tcp && !caches {
            return Ok(first);
        }
        drop(first);
        start(&left_out, has_tcp, caches)
    }

    fn with_settings(api: &'static Api, settings: &[(&str, &str)]) -> Result<Self> {
        let (mut config, mut handle) = (null_mut(), null_mut());
        let params = Params {
            field_mask: UCP_PARAM_FIELD_FEATURES,
            features: UCP_FEATURE_AM | UCP_FEATURE_WAKEUP,
            ..FromZeros::new_zeroed()
        };
        // SAFETY: each call gets what the one before it made, and strings that outlive it.
        let status = unsafe {
            api.check("read the UCX_* settings", (api.ucp_config_read)(null(), null(), &mut config))?;
            for &(name, value) in settings {
                if let (Ok(name), Ok(value)) = (CString::new(name), CString::new(value)) {
                    (api.ucp_config_modify)(config, name.as_ptr(), value.as_ptr());
                }
            }
            let status = (api.ucp_init_version)(API_VERSION.0, API_VERSION.1, &params, config, &mut handle);
            (api.ucp_config_release)(config);
            status
        };
        api.check("start UCX", status)?;
        // SAFETY: the context and the stream are open.
        let resources = resources(&printed(|stream| unsafe { (api.ucp_context_print_info)(handle, stream) }));
        let mut context = Self { api, handle, resources, may_take_gpu_memory: false };
        context.may_take_gpu_memory = context.has_cuda() && context.has_rdma();
        Ok(context)
    }

    /// UCX makes this cache at its first look-up, and hooks CUDA for it. If that fails, it never tries again.
    fn forgo_memory_type_cache(&self) {
        if self.has_cuda() {
            let mut answer = [0u64; 32];
            let place = answer.as_mut_ptr().cast();
            // SAFETY: the address is only looked up, and the answer has a few words.
            unsafe { (self.api.ucs_memtype_cache_lookup)(place, 1, place) };
        }
    }

    fn has_cuda(&self) -> bool {
        let mut attributes =
            ContextAttr { field_mask: UCP_ATTR_FIELD_MEMORY_TYPES, ..FromZeros::new_zeroed() };
        // SAFETY: the context is open, and the mask names a field that the structure has.
        let status = unsafe { (self.api.ucp_context_query)(self.handle, &mut attributes) };
        status == UCS_OK && attributes.memory_types & 1 << UCS_MEMORY_TYPE_CUDA != 0
    }

    pub fn has_rdma(&self) -> bool {
        self.resources.iter().any(|resource| is_rdma(&resource.name))
    }

    /// The devices that have this transport.
    pub fn count(&self, transport: &str) -> usize {
        self.resources.iter().filter(|resource| resource.name.split('/').next() == Some(transport)).count()
    }
}

/// A value for `UCX_TLS`, unless the site lists the transports that it wants.
fn transports_without(left_out: &[&str]) -> Option<String> {
    let site =
        variable("UCX_TLS").map(|list| list.to_string_lossy().into_owned()).filter(|list| list != "all");
    let theirs = site.as_deref().map_or(Some(""), |list| list.strip_prefix('^'))?;
    let theirs = theirs.split(',').filter(|name| !name.is_empty() && !left_out.contains(name));
    Some(format!("^{}", theirs.chain(left_out.iter().copied()).collect::<Vec<_>>().join(",")))
}

impl Drop for UcpContext {
    fn drop(&mut self) {
        // SAFETY: its worker has been destroyed.
        unsafe { (self.api.ucp_cleanup)(self.handle) }
    }
}
