//! The random bytes that are sent, where they lie, and the check of what arrived.

use anyhow::{Result, bail};
use gpulane::Layout;

use crate::case::Case;
use crate::memory::Bytes;
use crate::side::Role;

/// The data repeats after this many bytes. It is a prime, so that a misplaced block shows.
const PERIOD: usize = 1_000_003;
/// How far apart in the period the data of neighbouring slots starts.
const SLOT_SHIFT: usize = 7919;

/// One buffer's part in a test: whose data it holds, and where in the buffer.
#[derive(Clone, Copy)]
pub struct Slot {
    pub sender: Role,
    pub index: usize,
    pub base: usize,
}

/// Both sides make the same one from the case and a seed.
pub struct Data {
    /// Two periods, so that one period starts at any offset.
    random: Vec<u8>,
    size: usize,
    pitch: usize,
    /// For each role, the place in a buffer of each piece of a transfer.
    places: [Vec<usize>; 2],
}

impl Data {
    pub fn new(case: &Case, seed: u64) -> Self {
        let (mut rng, mut period) = (fastrand::Rng::with_seed(seed), vec![0; PERIOD]);
        rng.fill(&mut period);
        // A zero could not be told from a byte that never arrived.
        period.iter_mut().for_each(|byte| *byte = (*byte).max(1));
        let places = [(); 2].map(|()| {
            let mut places: Vec<usize> = (0..case.pieces).collect();
            rng.shuffle(&mut places);
            places
        });
        Self { random: period.repeat(2), size: case.size, pitch: case.pitch(), places }
    }

    /// The pieces of a buffer that `owner` has at `base`.
    pub fn layout(&self, owner: Role, base: usize) -> Result<Layout> {
        let starts = self.places[owner as usize].iter().map(|place| base + place * self.pitch);
        Ok(Layout::pieces(starts.map(|start| start..start + self.size))?)
    }

    /// The same pieces, as the indices of blocks.
    pub fn block_indices(&self, owner: Role) -> Vec<u32> {
        self.places[owner as usize].iter().map(|&place| place as u32).collect()
    }

    fn extent(&self) -> usize {
        self.pitch * self.places[0].len()
    }

    /// At most a period of a sender's buffer.
    fn source(&self, slot: Slot, offset: usize, len: usize) -> &[u8] {
        &self.random[(offset + (2 * slot.index + slot.sender as usize) * SLOT_SHIFT) % PERIOD..][..len]
    }

    pub fn fill(&self, buffer: &mut dyn Bytes, slot: Slot) -> Result<()> {
        parts(self.extent())
            .try_for_each(|(at, len)| buffer.write(slot.base + at, self.source(slot, at, len)))
    }

    pub fn clear(&self, buffer: &mut dyn Bytes) -> Result<()> {
        let zeros = vec![0; self.extent().min(PERIOD)];
        parts(self.extent()).try_for_each(|(at, len)| buffer.write(at, &zeros[..len]))
    }

    /// Checks that a receiver's buffer has the sender's pieces, each byte plus `added`, and zeros between them.
    pub fn check(&self, buffer: &dyn Bytes, slot: Slot, added: u8) -> Result<()> {
        let mut origins = vec![0; self.places[0].len()];
        for (from, to) in
            self.places[slot.sender as usize].iter().zip(&self.places[slot.sender.other() as usize])
        {
            origins[*to] = from * self.pitch;
        }
        let (mut got, mut expected) = (Vec::new(), Vec::new());
        for (start, len) in parts(self.extent()) {
            got.resize(len, 0);
            buffer.read(slot.base + start, &mut got)?;
            expected.clear();
            while expected.len() < len {
                let (at, left) = (start + expected.len(), len - expected.len());
                let (origin, within) = (origins[at / self.pitch], at % self.pitch);
                if within < self.size {
                    expected.extend_from_slice(self.source(
                        slot,
                        origin + within,
                        left.min(self.size - within),
                    ));
                } else {
                    expected.resize(expected.len() + left.min(self.pitch - within), 0);
                }
            }
            if added != 0 {
                expected.iter_mut().for_each(|byte| *byte = byte.wrapping_add(added));
            }
            if got != expected {
                let at = got.iter().zip(&expected).take_while(|(got, expected)| got == expected).count();
                let (index, byte, got, expected) = (slot.index, start + at, got[at], expected[at]);
                bail!(
                    "wrong data: byte {byte} of buffer {index} is {got:#04x}, but should be {expected:#04x}"
                );
            }
        }
        Ok(())
    }
}

/// Offsets and lengths that cut `len` bytes into periods.
fn parts(len: usize) -> impl Iterator<Item = (usize, usize)> {
    (0..len).step_by(PERIOD).map(move |at| (at, PERIOD.min(len - at)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Memory, Test};

    const SLOT: Slot = Slot { sender: Role::Client, index: 3, base: 0 };

    /// Three pieces that span periods, as they should arrive.
    fn delivered() -> (Data, Vec<u8>) {
        let data = Data::new(&Case { pieces: 3, ..Case::new(Test::TagBw, Memory::Host, 400_000) }, 1);
        let (mut source, mut sink) = (vec![0u8; data.extent()], vec![0u8; data.extent()]);
        data.fill(&mut source, SLOT).unwrap();
        for (from, to) in data.places[0].iter().zip(&data.places[1]) {
            sink[to * data.pitch..][..data.size].copy_from_slice(&source[from * data.pitch..][..data.size]);
        }
        (data, sink)
    }

    #[test]
    fn only_the_right_slot_of_the_right_sender_passes() {
        let (data, sink) = delivered();
        data.check(&sink, SLOT, 0).unwrap();
        assert!(data.check(&sink, Slot { index: 4, ..SLOT }, 0).is_err());
        assert!(data.check(&sink, Slot { sender: Role::Server, ..SLOT }, 0).is_err());
    }

    #[test]
    fn one_wrong_byte_in_a_piece_or_a_gap_is_named() {
        for at in [0, 399_999, 400_000, PERIOD, 2_399_999] {
            let (data, mut sink) = delivered();
            sink[at] ^= 1;
            let error = data.check(&sink, SLOT, 0).unwrap_err().to_string();
            assert!(error.contains(&format!("byte {at} of buffer 3")), "{error}");
        }
    }
}
