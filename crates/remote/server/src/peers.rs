//! Copies between two sessions of one client. The source registers the bytes, and the destination gets them, on
//! whichever lane gpulane finds best. Neither waits for a call to the other, so neither can wait in vain.

use std::time::Duration;

use gpulane::{Address, Endpoint, Layout, RawBuffer, Region, RemoteKey, Rights, Worker};
use gpulane_abi::error::{Error, Result};
use gpulane_remote_protocol::wire::{Rows, put_bytes};
use hashbrown::{HashMap, HashSet};
use parking_lot::Mutex;

use crate::arguments::{Bytes, On, Via};
use crate::contexts::forget_current;
use crate::session::Call;

/// How long a free waits for another session to close its mapping. Memory that it keeps open outlives the free.
const UNMAP_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Peers {
    worker: Option<Worker>,
    /// By the client's number for the session. `None` is one that the client has lost.
    endpoints: Mutex<HashMap<u32, Option<Endpoint>>>,
    regions: Mutex<HashMap<u64, Region<RawBuffer>>>,
    /// The starts of the ranges that another session may have mapped.
    shared: Mutex<HashSet<u64>>,
}

/// Standard error leads to the client.
fn failed(cause: impl Into<gpulane::Error>) -> Error {
    eprintln!("gpulane: a copy between two servers failed: {}", cause.into());
    Error::DEVICE_UNAVAILABLE
}

impl Peers {
    pub fn new(worker: Worker) -> Self {
        Self { worker: Some(worker), ..Self::default() }
    }

    fn worker(&self) -> Result<&Worker> {
        forget_current();
        self.worker.as_ref().ok_or(Error::NOT_SUPPORTED)
    }

    /// Before a range is unmapped.
    pub fn withdraw(&self, start: u64, len: u64) {
        let was_shared = self.shared.lock().remove(&start);
        if let Some(Ok(worker)) = was_shared.then(|| self.worker()) {
            // SAFETY: the range is still mapped, and this request reads none of it.
            let _ = unsafe { RawBuffer::new(start, len as usize) }
                .map(|all| worker.unmap(all).wait_timeout(UNMAP_TIMEOUT));
        }
    }

    fn endpoint(&self, peer: u32, address: &[u8]) -> Result<Endpoint> {
        let known = self.endpoints.lock().get(&peer).cloned();
        let endpoint = match known {
            Some(known) => known,
            None => {
                let worker = self.worker()?;
                let new = Address::from_bytes(address)
                    .and_then(|address| worker.connect(&address))
                    .map_err(failed)?;
                self.endpoints.lock().entry(peer).or_insert(Some(new)).clone()
            }
        };
        endpoint.ok_or(Error::DEVICE_UNAVAILABLE)
    }
}

fn buffer(call: &Call, rows: Rows) -> Result<RawBuffer> {
    let ((start, _), peers) = (call.session.memory.find(rows)?, &call.session.peers);
    peers.worker()?;
    peers.shared.lock().insert(start);
    // SAFETY: it is the client's own GPU memory, which the client neither frees nor uses until its copy has ended.
    unsafe { RawBuffer::new(rows.address, rows.extent()) }.map_err(failed)
}

/// Replies with the key.
pub fn expose(call: &mut Call, (): On, id: u64, from: Rows) -> Result {
    let peers = &call.session.peers;
    let region = peers.worker()?.register(buffer(call, from)?, Rights::READ).map_err(failed)?;
    put_bytes(call.reply, &region.key().to_bytes());
    peers.regions.lock().insert(id, region);
    Ok(())
}

pub fn pull(call: &mut Call, (): On, peer: u32, address: Bytes, key: Bytes, to: Rows, pitch: u64) -> Result {
    let (buffer, key) = (buffer(call, to)?, RemoteKey::from_bytes(key).map_err(failed)?);
    let source = call.session.peers.endpoint(peer, address)?;
    if to.height == 1 {
        return source.get(buffer, &key, 0).wait().map(drop).map_err(failed);
    }
    let rows = |pitch| Layout::strided(0, to.width, to.height, pitch).map_err(failed);
    source.get(rows(to.pitch)?.over(buffer), &key, &rows(pitch as usize)?).wait().map(drop).map_err(failed)
}

pub fn conceal(call: &mut Call, (): Via, id: u64) -> Result {
    let region = call.session.peers.regions.lock().remove(&id);
    forget_current();
    region.map(drop).ok_or(Error::INVALID_VALUE)
}

/// Ends the copies from a session that the client has lost. One that is merely stopped would hold them for ever.
pub fn forget_peer(call: &mut Call, (): Via, peer: u32) -> Result {
    let endpoint = call.session.peers.endpoints.lock().insert(peer, None);
    endpoint.flatten().iter().for_each(Endpoint::abort);
    Ok(())
}
