//! Hands out device addresses, lowest first, so that a freed address comes back as on a real GPU.

use std::collections::BTreeMap;

pub struct Arena {
    /// Start to end.
    free: BTreeMap<u64, u64>,
    taken: BTreeMap<u64, u64>,
}

impl Arena {
    pub fn new(start: u64, len: u64) -> Self {
        Self { free: BTreeMap::from([(start, start + len)]), taken: BTreeMap::new() }
    }

    /// The lowest fitting address that is not below `floor`.
    pub fn take(&mut self, len: u64, alignment: u64, floor: u64) -> Option<u64> {
        let len = len.checked_next_multiple_of(alignment.min(super::GRANULE))?;
        let (hole, hole_end, start) = self.free.iter().find_map(|(&hole, &end)| {
            let start = hole.max(floor).checked_next_multiple_of(alignment)?;
            (start.checked_add(len)? <= end).then_some((hole, end, start))
        })?;
        self.free.remove(&hole);
        self.free
            .extend([(hole, start), (start + len, hole_end)].into_iter().filter(|(start, end)| start < end));
        self.taken.insert(start, start + len);
        Some(start)
    }

    pub fn give_back(&mut self, start: u64) {
        let Some(end) = self.taken.remove(&start) else { return };
        let end = self.free.remove(&end).unwrap_or(end);
        let before = self.free.range(..start).next_back().filter(|(_, hole_end)| **hole_end == start);
        self.free.insert(before.map_or(start, |(hole, _)| *hole), end);
    }
}
