//! The memory that a worker has registered for peers' puts, gets and atomics.

use hashbrown::HashMap;

use super::keys::{ConnId, OpId};
use super::rights::Rights;

struct Entry {
    /// The op that keeps the buffer. Every access holds it.
    op: OpId,
    rights: Rights,
    /// The peers that asked to map the region, and whether it was exported to each.
    attached: Vec<(ConnId, bool)>,
    /// Set while the owner copies to or from the region, or waits to. It lists the accesses that arrived meanwhile.
    paused: Option<Vec<OpId>>,
}

/// By the random id that a `RemoteKey` carries.
#[derive(Default)]
pub struct Regions(HashMap<u64, Entry>);

impl Regions {
    pub fn insert(&mut self, region: u64, op: OpId, rights: Rights) {
        self.0.insert(region, Entry { op, rights, attached: Vec::new(), paused: None });
    }

    /// Returns the region's op, and the peers that must be told, with whether each may have it mapped.
    pub fn remove(&mut self, region: u64) -> Option<(OpId, Vec<(ConnId, bool)>)> {
        self.0.remove(&region).map(|entry| (entry.op, entry.attached))
    }

    /// The op that keeps the region's buffer, and what peers may do with it.
    pub fn get(&self, region: u64) -> Option<(OpId, Rights)> {
        self.0.get(&region).map(|entry| (entry.op, entry.rights))
    }

    /// Notes that a peer has asked to map a region. It asks again after it has failed to.
    pub fn attach(&mut self, region: u64, conn: ConnId, is_exported: bool) {
        let Some(Entry { attached, .. }) = self.0.get_mut(&region) else { return };
        match attached.iter_mut().find(|(peer, _)| *peer == conn) {
            Some((_, was_exported)) => *was_exported |= is_exported,
            None => attached.push((conn, is_exported)),
        }
    }

    /// The region's op, if it was exported to this peer.
    pub fn exported(&self, region: u64, conn: ConnId) -> Option<OpId> {
        self.0.get(&region).filter(|entry| entry.attached.contains(&(conn, true))).map(|entry| entry.op)
    }

    /// Forgets a connection, and returns the ops of the regions that its peer may have mapped.
    pub fn detach(&mut self, conn: ConnId) -> Vec<OpId> {
        let mut mapped = Vec::new();
        for entry in self.0.values_mut() {
            let gone = entry.attached.extract_if(.., |&mut (peer, _)| peer == conn);
            mapped.extend(gone.filter(|&(_, is_exported)| is_exported).map(|_| entry.op));
        }
        mapped.sort_unstable();
        mapped
    }

    /// Holds back the accesses that arrive from now on.
    pub fn pause(&mut self, region: u64) {
        self.0.get_mut(&region).into_iter().for_each(|entry| _ = entry.paused.get_or_insert_default());
    }

    /// If the region is paused, lists a new access for [`resume`](Self::resume) and returns true.
    pub fn hold_back(&mut self, region: u64, access: OpId) -> bool {
        let paused = self.0.get_mut(&region).and_then(|entry| entry.paused.as_mut());
        paused.map(|paused| paused.push(access)).is_some()
    }

    /// Returns the accesses that were held back.
    pub fn resume(&mut self, region: u64) -> Vec<OpId> {
        self.0.get_mut(&region).and_then(|entry| entry.paused.take()).unwrap_or_default()
    }

    #[cfg(any(test, fuzzing))]
    pub fn sizes(&self) -> [(&'static str, usize); 1] {
        [("regions", self.0.len())]
    }
}
