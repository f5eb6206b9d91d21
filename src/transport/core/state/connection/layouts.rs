//! The layouts that travel in `Pieces` frames, ahead of the frame that they belong to.

use zerocopy::IntoBytes;

use super::link::FrameLink;
use crate::memory::{Layout, Span};
use crate::transport::core::state::remote_pieces::RemotePieces;
use crate::transport::protocol::Violation;
use crate::transport::protocol::frame::{Head, MAX_DATA, Pieces, PiecesOf};

const MALFORMED: Violation = "a layout that is malformed or too long";

/// What has arrived of the next layouts, by [`PiecesOf`].
#[derive(Default)]
pub struct Layouts([Vec<u8>; 2]);

impl Layouts {
    /// Sends the layout of an exported buffer, and returns its size. `Connections::wrote` must follow.
    #[cold]
    pub fn send_buffer(link: &mut FrameLink, span: &Span) -> usize {
        let mut bytes = Vec::new();
        span.layout.iter().for_each(|scatter| scatter.layout.encode(&mut bytes));
        send(link, PiecesOf::Buffer, &bytes)
    }

    /// The same for the bytes of regions.
    pub fn send_regions(link: &mut FrameLink, pieces: &RemotePieces) -> usize {
        send(link, PiecesOf::Regions, &pieces.encode())
    }

    pub fn on_pieces(&mut self, head: Pieces, payload: &[u8]) -> Result<(), Violation> {
        let bytes = &mut self.0[PiecesOf::decode(head.of)? as usize];
        bytes.extend_from_slice(payload);
        if bytes.len() > RemotePieces::LONGEST_ENCODING { Err(MALFORMED) } else { Ok(()) }
    }

    /// The layout of the peer's buffer, and its size on the wire.
    #[cold]
    pub fn take_buffer(&mut self) -> Result<(Layout, usize), Violation> {
        let bytes = std::mem::take(&mut self.0[PiecesOf::Buffer as usize]);
        Ok((Layout::decode(&bytes).ok_or(MALFORMED)?, bytes.len()))
    }

    /// The same for the bytes of our regions, if the frame `has` such a layout.
    #[inline]
    pub fn take_regions(&mut self, has: bool) -> Result<(Option<RemotePieces>, usize), Violation> {
        if !has {
            return Ok((None, 0));
        }
        let bytes = std::mem::take(&mut self.0[PiecesOf::Regions as usize]);
        Ok((Some(RemotePieces::decode(&bytes).ok_or(MALFORMED)?), bytes.len()))
    }
}

fn send(link: &mut FrameLink, of: PiecesOf, bytes: &[u8]) -> usize {
    bytes.chunks(MAX_DATA).for_each(|part| link.send(&[Pieces { of: of as u8 }.wire().as_bytes(), part]));
    bytes.len()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_layout_without_end_is_refused() {
        let (mut layouts, part) = (Layouts::default(), [0; MAX_DATA]);
        let mut more = || layouts.on_pieces(Pieces { of: PiecesOf::Regions as u8 }, &part);
        assert!((0..RemotePieces::LONGEST_ENCODING / MAX_DATA).all(|_| more().is_ok()));
        assert_eq!(more(), Err(MALFORMED));
    }
}
