//! Settings, and the variables that override them.

use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use super::lanes::{Lane, Lanes, RING_SIZES};
use super::protocol::frame::MAX_DATA;
use super::secret::Key;
use crate::process::variable;
use crate::{Error, Result};

/// Far more than any use has, and small enough that sums cannot overflow.
const LOTS: usize = 1 << 40;
const YEAR: Duration = Duration::from_secs(365 * 24 * 3600);
const MILLISECOND: Duration = Duration::from_millis(1);

/// A type of setting.
trait Value: Sized {
    type Range;
    fn parse(text: &str) -> Option<Self>;
    fn is_within(&self, range: &Self::Range) -> bool;
    fn expected(range: &Self::Range) -> String;
}

impl Value for usize {
    type Range = RangeInclusive<Self>;

    fn parse(text: &str) -> Option<Self> {
        parse_size::parse_size(text).ok()?.try_into().ok()
    }

    fn is_within(&self, range: &Self::Range) -> bool {
        range.contains(self)
    }

    fn expected(range: &Self::Range) -> String {
        format!(
            "a number from {} to {}, with or without a unit such as KiB or MiB",
            range.start(),
            range.end()
        )
    }
}

impl Value for Duration {
    type Range = RangeInclusive<Self>;

    fn parse(text: &str) -> Option<Self> {
        humantime::parse_duration(text).ok()
    }

    fn is_within(&self, range: &Self::Range) -> bool {
        range.contains(self)
    }

    fn expected(range: &Self::Range) -> String {
        format!("a time such as 500us, 20ms or 30s, from {:?} to {:?}", range.start(), range.end())
    }
}

impl Value for bool {
    type Range = ();

    fn parse(text: &str) -> Option<Self> {
        match text.to_ascii_lowercase().as_str() {
            "1" | "y" | "yes" | "on" | "true" => Some(true),
            "0" | "n" | "no" | "off" | "false" => Some(false),
            _ => None,
        }
    }

    fn is_within(&self, (): &()) -> bool {
        true
    }

    fn expected((): &()) -> String {
        "1 or 0".into()
    }
}

/// A switch whose default depends on the situation.
impl Value for Option<bool> {
    type Range = ();

    fn parse(text: &str) -> Option<Self> {
        <bool as Value>::parse(text).map(Some)
    }

    fn is_within(&self, (): &()) -> bool {
        true
    }

    fn expected((): &()) -> String {
        bool::expected(&())
    }
}

impl Value for Lanes {
    type Range = ();

    fn parse(text: &str) -> Option<Self> {
        text.split(',').map(|name| name.trim().parse().ok()).collect()
    }

    fn is_within(&self, (): &()) -> bool {
        self.0 != 0
    }

    fn expected((): &()) -> String {
        "a comma list of one or more of cuda_copy, cuda_ipc, shm and ucx".into()
    }
}

fn resolve<T: Value + std::fmt::Debug>(name: &'static str, built: T, range: T::Range) -> Result<T> {
    let bad = |value: String| Error::Config { name, value, expected: T::expected(&range) };
    match variable(name).map(|text| text.to_string_lossy().into_owned()) {
        Some(text) => T::parse(text.trim()).filter(|value| value.is_within(&range)).ok_or_else(|| bad(text)),
        None if built.is_within(&range) => Ok(built),
        None => Err(bad(format!("{built:?}"))),
    }
}

macro_rules! settings {
    ($($(#[$doc:meta])* $name:ident: $type:ty = $default:expr, $variable:literal, $range:expr;)*) => {
        #[derive(Debug, Clone)]
        pub(crate) struct Config {
            pub lanes: Lanes,
            pub key: Option<Key>,
            pub socket_dir: Option<PathBuf>,
            pub enable_peer_access: Option<bool>,
            $(pub $name: $type,)*
        }

        impl Default for ContextBuilder {
            fn default() -> Self {
                Self(Config { lanes: Lanes::ALL, key: None, socket_dir: None, enable_peer_access: None, $($name: $default,)* })
            }
        }

        impl ContextBuilder {
            $(
                $(#[$doc])*
                #[doc = concat!("\n\n`", $variable, "` overrides it.")]
                #[must_use]
                pub fn $name(mut self, value: $type) -> Self {
                    self.0.$name = value;
                    self
                }
            )*

            pub(super) fn config(&self) -> Result<Config> {
                Ok(Config {
                    lanes: resolve("GPULANE_LANES", self.0.lanes, ())?,
                    key: self.0.key.clone().map_or_else(Key::from_environment, |key| Ok(Some(key)))?,
                    socket_dir: variable("GPULANE_SOCKET_DIR").map(PathBuf::from).or_else(|| self.0.socket_dir.clone()),
                    enable_peer_access: resolve("GPULANE_ENABLE_PEER_ACCESS", self.0.enable_peer_access, ())?,
                    $($name: resolve($variable, self.0.$name, $range)?,)*
                })
            }
        }
    };
}

/// Opens contexts with other settings than the defaults. `GPULANE_*` variables override what is set here.
///
/// ```
/// let context = gpulane::Context::builder().strict(true).device_staging(16 << 20).host()?;
/// # Ok::<(), gpulane::Error>(())
/// ```
#[derive(Debug, Clone)]
pub struct ContextBuilder(Config);

settings! {
    /// Host messages up to this size travel with their announcement. 8 KiB by default, and at most 16 KiB.
    eager_limit: usize = 8 << 10, "GPULANE_EAGER_LIMIT", 0..=MAX_DATA;
    /// The most memory that the process takes on each GPU for bounce buffers, on first use. 64 MiB by default.
    device_staging: usize = 64 << 20, "GPULANE_DEVICE_STAGING", 0..=LOTS;
    /// The most shared host memory that the process takes for staging, on first use. 32 MiB by default.
    host_staging: usize = 32 << 20, "GPULANE_HOST_STAGING", 0..=LOTS;
    /// On a GPU that two processes share, unmappable messages go through a bounce buffer once this many bytes are under
    /// way, and otherwise through the host. By default, which is 0, the estimated costs decide.
    bounce_threshold: usize = 0, "GPULANE_BOUNCE_THRESHOLD", 0..=LOTS;
    /// The most that [`Context::alloc`](crate::Context::alloc) keeps unused on each GPU for later buffers, and
    /// `alloc_shared` on the host. 256 MiB by default. With 0, each buffer is an allocation of its own.
    arena_limit: usize = 256 << 20, "GPULANE_ARENA_LIMIT", 0..=LOTS;
    /// Makes ordinary `CudaSlice`s zero copy between processes. Opening the context gives its GPU, for the rest of the
    /// process, a current memory pool that peers can map. Slices that were allocated earlier are still staged.
    ///
    /// It is off by default: such a pool never gives memory back, and a peer that is sent one slice can reach the others.
    share_pool: bool = false, "GPULANE_SHARE_POOL", ();
    /// Whether large host messages are copied straight between two processes of one host, where the kernel allows that
    /// (cross-memory attach). On by default. Turn it off under a seccomp filter that kills for `process_vm_readv`.
    cma: bool = true, "GPULANE_CMA", ();
    /// The size of each direction's ring, for endpoints that this side opens. It is rounded up to a power of two, and
    /// an endpoint takes 2.5 times as much. 128 KiB by default, from 64 KiB to 16 MiB.
    ring: usize = 128 << 10, "GPULANE_RING", RING_SIZES;
    /// How many allocations of peers stay mapped, besides those of their live regions. 1,024 by default.
    import_cache: usize = 1024, "GPULANE_IMPORT_CACHE", 1..=LOTS;
    /// How many bytes of unreceived messages one connection holds. Past it, the sender waits. 32 MiB by default.
    receive_window: usize = 32 << 20, "GPULANE_RECEIVE_WINDOW", 64 << 10..=1 << 30;
    /// Makes a transfer between GPUs fail with [`Error::SlowPath`] rather than fall back to staging.
    strict: bool = false, "GPULANE_STRICT", ();
    /// Leaves every copy to the driver and launches no copy kernel. Many small pieces become far slower.
    copy_engines_only: bool = false, "GPULANE_COPY_ENGINES_ONLY", ();
    /// Lowers the latency of GPU copies of up to 16 KiB. A kernel of one block takes them from host memory, in place of a
    /// launch each. It leaves after 0.2 ms without work, and a free or a synchronisation of the device waits for that.
    resident_kernel: bool = false, "GPULANE_RESIDENT_KERNEL", ();
    /// Whether a background thread progresses a worker that nobody has polled for a millisecond. On by default.
    /// When off, transfers move only while a request of the worker is polled, waited for or awaited.
    progress_thread: bool = true, "GPULANE_PROGRESS_THREAD", ();
    /// How long a wait polls without news before it sleeps. 2 ms by default.
    spin: Duration = 2 * MILLISECOND, "GPULANE_SPIN", Duration::ZERO..=YEAR;
    /// How long a stream waits for a [`StreamGroup`](crate::StreamGroup) or a [`Plan`](crate::Plan) before that fails. 60 s
    /// by default.
    stream_timeout: Duration = Duration::from_secs(60), "GPULANE_STREAM_TIMEOUT", MILLISECOND..=YEAR;
    /// How long a rank of a [`Team`](crate::Team) waits for the others: to form it, and in each collective. 10 minutes by
    /// default.
    team_timeout: Duration = Duration::from_secs(600), "GPULANE_TEAM_TIMEOUT", MILLISECOND..=YEAR;
    /// How long connecting may take. 10 s by default.
    connect_timeout: Duration = Duration::from_secs(10), "GPULANE_CONNECT_TIMEOUT", MILLISECOND..=YEAR;
    /// Within this time of another host going silent, requests to it fail with [`Error::PeerLost`]. A process that is
    /// only busy or stopped does not count as silent. 15 s by default, from 3 s to a day.
    keep_alive: Duration = Duration::from_secs(15), "GPULANE_KEEP_ALIVE", Duration::from_secs(3)..=Duration::from_secs(86_400);
}

impl ContextBuilder {
    /// Allows only these lanes. `GPULANE_LANES` overrides it.
    #[must_use]
    pub fn lanes(mut self, lanes: impl IntoIterator<Item = Lane>) -> Self {
        self.0.lanes = lanes.into_iter().collect();
        self
    }

    /// Lets other hosts and other users connect, if they have the same key. Unlike the other settings it wins over its
    /// variables, `GPULANE_KEY` and `GPULANE_KEY_FILE`, so that one process can talk to two jobs.
    #[must_use]
    pub fn key(mut self, key: Key) -> Self {
        self.0.key = Some(key);
        self
    }

    /// Whether gpulane calls `cuCtxEnablePeerAccess` for two GPUs of this process. By default it does only where it
    /// created both CUDA contexts itself. `GPULANE_ENABLE_PEER_ACCESS` overrides it.
    ///
    /// Without peer access, `cuMemAlloc` memory passes through a bounce buffer. With it, a program's own call to
    /// enable it gives `CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED`.
    #[must_use]
    pub fn enable_peer_access(mut self, enable: bool) -> Self {
        self.0.enable_peer_access = Some(enable);
        self
    }

    /// A directory in which containers of one host meet, when they do not share a network namespace.
    /// `GPULANE_SOCKET_DIR` overrides it.
    #[must_use]
    pub fn socket_dir(mut self, directory: impl Into<PathBuf>) -> Self {
        self.0.socket_dir = Some(directory.into());
        self
    }
}

impl Config {
    pub fn ring_size(&self) -> usize {
        self.ring.next_power_of_two()
    }
}

/// The moment after `timeout`, which may be as long as the caller likes.
pub(crate) fn deadline_after(timeout: Duration) -> std::time::Instant {
    std::time::Instant::now() + timeout.min(100 * YEAR)
}
