//! What to measure.

use std::fmt;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::ValueEnum;
use gpulane::Layout;
use serde::{Deserialize, Serialize};

/// An operation, and the pattern in which it is repeated.
#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[value(rename_all = "snake_case")]
#[serde(rename_all = "snake_case")]
pub enum Test {
    /// Ping-pong of tagged messages
    TagLat,
    /// A window of tagged messages
    TagBw,
    /// A tagged message between buffers that no peer has mapped yet
    TagCold,
    /// One put at a time
    Put,
    /// A window of puts
    PutBw,
    /// One get at a time
    Get,
    /// A window of gets
    GetBw,
    /// Ping-pong of active messages
    AmLat,
    /// A window of active messages
    AmBw,
    /// Ping-pong over the byte stream
    StreamLat,
    /// A window of writes to the byte stream
    StreamBw,
    /// Fetch-and-add on a word of 8 bytes
    Atomic,
    /// A window of tagged messages each way at once
    TagBibw,
    /// A window of puts each way at once
    PutBibw,
    /// A window of gets each way at once
    GetBibw,
    /// One batch at a time, which writes --pieces blocks in each of 4 regions
    PutBatch,
    /// One batch at a time, which reads --pieces blocks in each of 4 regions
    GetBatch,
    /// Ping-pong of a plan's messages, replayed from a CUDA graph
    GraphLat,
    /// A plan's message each way at once, as in a halo swap, replayed from a CUDA graph
    GraphSwap,
    /// Ping-pong of puts with signals, made by kernels
    KernelLat,
    /// A team's sum of f32
    AllReduce,
    /// A team's broadcast from rank 0
    Broadcast,
    /// A team's all-gather
    AllGather,
    /// A team's sum of f32, of which each rank gets a part
    ReduceScatter,
    /// A part from each rank of a team to each
    AllToAll,
}

impl Test {
    /// Whether a team does it, and not a client and a server.
    pub fn is_collective(self) -> bool {
        matches!(
            self,
            Self::AllReduce | Self::Broadcast | Self::AllGather | Self::ReduceScatter | Self::AllToAll
        )
    }

    /// Whether an iteration is a message and its reply.
    pub fn is_ping_pong(self) -> bool {
        matches!(self, Self::TagLat | Self::AmLat | Self::StreamLat | Self::GraphLat | Self::KernelLat)
    }

    /// Whether the GPU starts its transfers.
    pub fn is_on_gpu(self) -> bool {
        matches!(self, Self::GraphLat | Self::GraphSwap | Self::KernelLat)
    }

    /// Whether an iteration is a batch over several regions.
    pub fn is_batch(self) -> bool {
        matches!(self, Self::PutBatch | Self::GetBatch)
    }

    /// Whether it keeps many requests in flight by default.
    pub fn is_bandwidth(self) -> bool {
        matches!(self, Self::TagBw | Self::PutBw | Self::GetBw | Self::AmBw | Self::StreamBw)
            || self.is_both_ways()
    }

    /// Whether an iteration is one transfer in each direction, at the same time.
    pub fn is_both_ways(self) -> bool {
        matches!(self, Self::TagBibw | Self::PutBibw | Self::GetBibw)
    }
}

/// Where both sides keep their buffers.
#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Memory {
    /// Pageable host memory, such as a Vec
    Host,
    /// Pinned host memory
    HostPinned,
    /// From cuMemAlloc
    Cuda,
    /// From the default pool, as an ordinary CudaSlice or cudaMallocAsync's memory is, which peers cannot map unless GPULANE_SHARE_POOL=1
    CudaAsync,
    /// From gpulane's stream-ordered pool, which peers can map
    CudaPool,
    /// From cuMemCreate
    CudaVmm,
    /// From cuMemAllocManaged
    CudaManaged,
    /// Host memory that peers can map
    HostShared,
}

impl Memory {
    /// Whether it is host memory.
    pub fn is_host(self) -> bool {
        matches!(self, Self::Host | Self::HostPinned | Self::HostShared)
    }

    /// Whether allocating it takes a GPU.
    pub fn needs_gpu(self) -> bool {
        !matches!(self, Self::Host | Self::HostShared)
    }
}

macro_rules! display_as_on_the_command_line {
    ($($type:ty),*) => {$(
        impl fmt::Display for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(self.to_possible_value().ok_or(fmt::Error)?.get_name())
            }
        }
    )*};
}

display_as_on_the_command_line!(Test, Memory);

/// All that the two sides must agree on. Pairs hold the client's value, then the server's.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Case {
    /// The operation.
    pub test: Test,
    /// The buffers' kind.
    pub memory: Memory,
    /// The bytes in a piece.
    pub size: usize,
    /// The pieces in a transfer. If there are several, each side has them in a random order of its own.
    pub pieces: usize,
    /// The distance between the starts of neighbouring pieces, if it is not twice their size.
    pub pitch: Option<usize>,
    /// The requests in flight, if not the test's default.
    pub window: Option<usize>,
    /// Whether each side of a ping-pong runs a kernel on its buffer before it sends it.
    pub compute: bool,
    /// The name of the only lane to allow.
    pub lane: Option<String>,
    /// The setting of that name.
    pub copy_engines_only: bool,
    /// CUDA ordinals.
    pub gpus: [usize; 2],
    /// The CPUs to pin the two measuring threads to.
    pub cpus: [Option<usize>; 2],
    /// How long a plan or a team waits for the other side, if not the library's default.
    #[serde(default)]
    pub timeout: Option<Duration>,
}

impl Case {
    const DEFAULT_WINDOW: usize = 256;
    /// The default window shrinks to keep each side's buffers within this.
    pub(crate) const DEFAULT_FOOTPRINT: usize = 1 << 30;
    const MAX_WINDOW: usize = 1 << 20;
    const MAX_FOOTPRINT: usize = 1 << 40;

    /// Contiguous buffers on GPU 0, with default settings.
    pub fn new(test: Test, memory: Memory, size: usize) -> Self {
        Self {
            test,
            memory,
            size,
            pieces: 1,
            pitch: None,
            window: None,
            compute: false,
            lane: None,
            copy_engines_only: false,
            gpus: [0; 2],
            cpus: [None; 2],
            timeout: None,
        }
    }

    /// The bytes that one operation moves.
    pub fn bytes(&self) -> usize {
        self.size.saturating_mul(self.pieces).saturating_mul(self.layers())
    }

    /// The regions that one operation spans.
    pub(crate) fn layers(&self) -> usize {
        if self.test.is_batch() { 4 } else { 1 }
    }

    /// The requests in flight.
    pub fn window(&self) -> usize {
        let fitting = (Self::DEFAULT_FOOTPRINT / self.extent().max(1)).clamp(1, Self::DEFAULT_WINDOW);
        self.window.unwrap_or(if self.test.is_bandwidth() { fitting } else { 1 })
    }

    pub(crate) fn pitch(&self) -> usize {
        if self.pieces == 1 { self.size } else { self.pitch.unwrap_or(self.size.saturating_mul(2)) }
    }

    /// The size of one buffer.
    pub(crate) fn extent(&self) -> usize {
        self.pitch().saturating_mul(self.pieces)
    }

    /// Fails if the fields contradict each other.
    pub fn check(&self) -> Result<()> {
        let (test, window) = (self.test, self.window());
        ensure!(self.size > 0, "the size must be at least 1 byte");
        ensure!(
            (1..=Layout::MAX_PIECES).contains(&self.pieces),
            "--pieces must be from 1 to {}",
            Layout::MAX_PIECES
        );
        ensure!(self.pitch() >= self.size, "pieces of {} bytes would overlap at this --pitch", self.size);
        ensure!(
            (1..=Self::MAX_WINDOW).contains(&window),
            "the window must be from 1 to {}",
            Self::MAX_WINDOW
        );
        ensure!(
            self.extent().saturating_mul(window * self.layers()) <= Self::MAX_FOOTPRINT,
            "the buffers would take more than 1 TiB; lower the size, the pieces or the window"
        );
        ensure!(
            window == 1
                || !(test.is_ping_pong() || test.is_on_gpu() || test.is_batch() || test == Test::TagCold),
            "{test} does one transfer at a time, so it takes no window"
        );
        ensure!(
            test != Test::Atomic || (self.size, self.pieces) == (8, 1),
            "atomic works on one word of 8 bytes"
        );
        ensure!(!(test.is_on_gpu() && self.memory.is_host()), "{test} needs GPU memory, such as -m cuda");
        ensure!(
            !test.is_collective() || (self.size.is_multiple_of(4) && (self.pieces, window) == (1, 1)),
            "{test} moves f32, so its size must be a multiple of 4, and it takes no pieces and no window"
        );
        ensure!(test != Test::KernelLat || self.pieces == 1, "kernel_lat moves one piece");
        let takes_turns = (test.is_ping_pong() || test == Test::GraphSwap) && test != Test::KernelLat;
        ensure!(
            !self.compute || (takes_turns && !self.memory.is_host() && self.pieces == 1),
            "--compute needs tag_lat, am_lat, stream_lat, graph_lat or graph_swap, on GPU memory in one piece"
        );
        Ok(())
    }
}
