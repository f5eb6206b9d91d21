//! What is known of mapping the peer's regions. The first put or get asks with `Attach`, and waits for `Attached`.

use hashbrown::HashMap;

use crate::backoff::Backoff;
use crate::cuda_ipc::Pin;
use crate::memory::Span;
use crate::topology::PeerSysDevice;
use crate::transport::core::state::peer_memory::PeerMemory;
use crate::transport::core::state::rights::Rights;

/// A region of the peer's that can be mapped.
#[derive(Clone)]
pub struct MappedRegion {
    pub memory: PeerMemory,
    /// `None` for host memory.
    pub device: Option<PeerSysDevice>,
    pub len: usize,
    pub rights: Rights,
}

#[derive(Clone, Default)]
pub enum Attachment {
    #[default]
    NotAsked,
    Awaited,
    Unmappable,
    Mapped(MappedRegion),
}

#[derive(Default)]
pub struct Attachments {
    /// By region. The back-off says when to ask again after a failure to map, which may be temporary. The pin keeps the
    /// region mapped until it is revoked.
    all: HashMap<u64, (Attachment, Backoff, Option<Pin>)>,
    /// Those that are host memory and are mapped, ready for use.
    on_host: HashMap<u64, (Span, Rights)>,
}

impl Attachments {
    /// After [`Attachment::NotAsked`], the caller must send `Attach`.
    #[inline]
    pub fn look_up(&mut self, region: u64) -> Attachment {
        match &mut self.all.entry(region).or_default().0 {
            known @ Attachment::NotAsked => std::mem::replace(known, Attachment::Awaited),
            known => known.clone(),
        }
    }

    /// Notes that a region could not be mapped. Now and then, the next access asks again.
    #[cold]
    pub fn failed(&mut self, region: u64) {
        if let Some((attachment, next_try, _)) = self.all.get_mut(&region)
            && next_try.is_due()
        {
            next_try.failed();
            *attachment = Attachment::NotAsked;
        }
    }

    /// Takes the owner's answer, unless the region has been revoked since we asked.
    pub fn answer(&mut self, region: u64, mapped: Option<MappedRegion>, pin: Option<Pin>) {
        if let Some((known @ Attachment::Awaited, _, pinned)) = self.all.get_mut(&region) {
            (*known, *pinned) = (mapped.map_or(Attachment::Unmappable, Attachment::Mapped), pin);
        }
    }

    #[inline(always)]
    pub fn on_host(&self, region: u64) -> Option<&(Span, Rights)> {
        if self.on_host.is_empty() { None } else { self.on_host.get(&region) }
    }

    /// Keeps the mapping of a host region that is attached.
    pub fn note_on_host(&mut self, region: u64, whole: &Span, rights: Rights) {
        self.on_host.entry(region).or_insert_with(|| (whole.clone(), rights));
    }

    /// The peer wants an export unmapped, which may be one of those.
    pub fn let_go(&mut self) {
        self.on_host.clear();
    }

    pub fn revoke(&mut self, region: u64) {
        self.all.remove(&region);
        self.on_host.remove(&region);
    }
}
