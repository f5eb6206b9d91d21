//! The timed loops. Each is compiled for its buffer type, allocates nothing, and reuses the buffers that come back.

mod batch;
mod both_ways;
mod channel;
mod cold;
mod flood;
mod on_gpu;
mod ping_pong;
mod remote;
mod window;

use anyhow::Result;
pub use window::Window;

use self::batch::Cache;
use self::both_ways::{Mutual, Swap};
use self::channel::{Active, Stream, Tagged};
use self::cold::Cold;
use self::flood::Flood;
use self::on_gpu::{Kernels, Replay};
use self::ping_pong::PingPong;
use self::remote::{Access, Adder, Target};
use crate::case::{Memory, Test};
use crate::clock::Clock;
use crate::memory::{Payload, Pieces, with_buffer_type};
use crate::side::{Role, Side};
use gpulane::DeviceBuffer;
use gpulane::cudarc::driver::CudaSlice;

/// One side's half of a test. Both sides make the same calls in the same order.
pub trait Exercise {
    /// One round. Only the client's clock counts.
    fn run(&mut self, side: &Side, iterations: u64, clock: &mut Clock) -> Result<()>;

    /// Fills what is sent and clears what is received, so that only later rounds can make the check pass.
    fn load(&mut self, side: &Side) -> Result<()>;

    /// Checks what has arrived.
    fn check(self: Box<Self>, side: &Side, tally: Tally) -> Result<()>;
}

/// Counts the iterations since the data was loaded.
#[derive(Debug, Clone, Copy, Default, serde::Serialize, serde::Deserialize)]
pub struct Tally {
    pub total: u64,
    /// Every round starts at the first buffer, so the longest tells how many were used.
    pub longest_round: u64,
}

pub fn prepare(side: &Side) -> Result<Box<dyn Exercise>> {
    match side.case.pieces {
        1 => with_buffer_type!(side.case.memory, B => prepare_with::<B>(side)),
        _ => prepare_with::<Pieces>(side),
    }
}

fn prepare_with<P: Payload>(side: &Side) -> Result<Box<dyn Exercise>> {
    Ok(match side.case.test {
        Test::TagLat => Box::new(PingPong::<Tagged, P>::new(side)?),
        Test::AmLat => Box::new(PingPong::<Active, P>::new(side)?),
        Test::StreamLat => Box::new(PingPong::<Stream, P>::new(side)?),
        Test::TagBw => Box::new(Flood::<Tagged, P>::new(side)?),
        Test::AmBw => Box::new(Flood::<Active, P>::new(side)?),
        Test::StreamBw => Box::new(Flood::<Stream, P>::new(side)?),
        Test::KernelLat if side.case.memory == Memory::CudaAsync => {
            Box::new(Kernels::<CudaSlice<u8>>::new(side)?)
        }
        Test::KernelLat => Box::new(Kernels::<DeviceBuffer<u8>>::new(side)?),
        Test::GraphLat | Test::GraphSwap if side.case.memory == Memory::CudaAsync => {
            Box::new(Replay::<CudaSlice<u8>>::new(side)?)
        }
        Test::GraphLat | Test::GraphSwap => Box::new(Replay::<DeviceBuffer<u8>>::new(side)?),
        Test::TagCold => Box::new(Cold::<P>::new()),
        Test::TagBibw => Box::new(Swap::<P>::new(side)?),
        Test::PutBibw | Test::GetBibw => Box::new(Mutual::<P>::new(side)?),
        Test::PutBatch | Test::GetBatch => Box::new(Cache::new(side)?),
        Test::AllReduce | Test::Broadcast | Test::AllGather | Test::ReduceScatter | Test::AllToAll => {
            anyhow::bail!("a collective is timed by its team, not in rounds")
        }
        _ if side.role == Role::Server => Box::new(Target::new(side)?),
        Test::Put | Test::PutBw | Test::Get | Test::GetBw => Box::new(Access::<P>::new(side)?),
        Test::Atomic => Box::new(Adder::new(side)?),
    })
}

/// Lets the buffer of a failed request go, since an `anyhow::Error` cannot hold it.
#[inline(always)]
pub fn wait<B: Send, T>(request: gpulane::Request<B, T>) -> Result<T> {
    Ok(request.wait().map_err(gpulane::Error::from)?)
}
