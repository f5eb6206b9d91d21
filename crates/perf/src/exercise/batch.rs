//! Batches between the layers of two caches, each layer a region. The pieces of a case are the blocks of a layer.

use anyhow::Result;
use gpulane::{Batch, BlockTable, Blocks, Region, RemoteKey, Rights};

use super::{Exercise, Tally, wait};
use crate::case::Test;
use crate::clock::Clock;
use crate::data::Slot;
use crate::memory::{Bytes, boxed_zeros};
use crate::side::{Role, Side, hear, say};

type Layer = Region<Box<dyn Bytes>>;

/// One side's cache.
pub struct Cache {
    layers: Vec<Layer>,
    /// The client's table of the server's layers. The server takes no part in a batch.
    remote: Option<BlockTable<RemoteKey>>,
}

fn source(side: &Side) -> Role {
    if side.case.test == Test::GetBatch { Role::Server } else { Role::Client }
}

fn slot(side: &Side, layer: usize) -> Slot {
    Slot { sender: source(side), index: layer, base: 0 }
}

fn blocks(side: &Side) -> Blocks {
    Blocks::new(side.case.pieces, side.case.size).stride(side.case.pitch())
}

/// New layers, which hold zeros, or their data if `is_loaded` and this side is the source.
fn layers(side: &Side, is_loaded: bool) -> Result<Vec<Layer>> {
    let layer = |index| {
        let mut buffer = boxed_zeros(&side.allocator, side.case.memory, side.case.extent())?;
        if is_loaded && side.role == source(side) {
            side.data.fill(&mut *buffer, slot(side, index))?;
        }
        Ok(side.peer.worker().register(buffer, Rights::READ_WRITE).map_err(gpulane::Error::from)?)
    };
    (0..side.case.layers()).map(layer).collect()
}

impl Cache {
    pub fn new(side: &Side) -> Result<Self> {
        // The server's keys must stay valid, so only the client loads after the warm-up.
        let layers = layers(side, side.role == Role::Server)?;
        if side.role == Role::Server {
            say(&side.peer, &Vec::from_iter(layers.iter().map(|layer| layer.key().to_bytes())))?;
            return Ok(Self { layers, remote: None });
        }
        let keys = hear::<Vec<Vec<u8>>>(&side.peer)?;
        let keys = keys.iter().map(|key| RemoteKey::from_bytes(key)).collect::<Result<Vec<_>, _>>()?;
        Ok(Self { layers, remote: Some(BlockTable::layers(keys, blocks(side))?) })
    }
}

impl Exercise for Cache {
    fn run(&mut self, side: &Side, iterations: u64, clock: &mut Clock) -> Result<()> {
        let Some(remote) = &self.remote else { return side.signal() };
        let local = BlockTable::layers(self.layers.iter().map(Region::as_slice), blocks(side))?;
        let [ours, theirs] = [Role::Client, Role::Server].map(|role| side.data.block_indices(role));
        side.wait()?;
        clock.start();
        for _ in 0..iterations {
            // A real program has new indices each time, so making the batch is timed too.
            let batch = Batch::new(&local, &ours, remote, &theirs)?;
            wait(match source(side) {
                Role::Client => side.peer.put_batch(&batch),
                Role::Server => side.peer.get_batch(&batch),
            })?;
            clock.lap();
        }
        clock.stop();
        Ok(())
    }

    fn load(&mut self, side: &Side) -> Result<()> {
        if side.role == Role::Client {
            self.layers = layers(side, true)?;
        }
        Ok(())
    }

    fn check(self: Box<Self>, side: &Side, _: Tally) -> Result<()> {
        if side.role != source(side) {
            for (index, layer) in self.layers.into_iter().enumerate() {
                side.data.check(&*wait(layer.deregister())?, slot(side, index), 0)?;
            }
        }
        Ok(())
    }
}
