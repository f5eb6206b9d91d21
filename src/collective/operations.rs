//! The collectives that a team offers.

use super::buffers::Buffers;
use super::builder::Collective;
use super::call::{Call, Kind};
use super::data_type::ReduceOp;
use super::team::Team;

/// Each takes one buffer, to work in place, or a pair of input and output: see [`Buffers`]. A *part* is one rank's share of a
/// buffer that holds as many equal parts as there are ranks, in their order.
impl Team {
    fn collective<B>(
        &self,
        kind: Kind,
        buffers: B,
        op: Option<ReduceOp>,
        root: Option<usize>,
    ) -> Collective<'_, B> {
        Collective { team: self, call: Call { op, root, ..Call::new(kind) }, buffers, counts: None }
    }

    /// Ends once every rank has started it. If one rank starts it on a stream, all must.
    pub fn barrier(&self) -> Collective<'_, ()> {
        self.collective(Kind::Barrier, (), None, None)
    }

    /// Copies the root's input to every rank's output.
    pub fn broadcast<B: Buffers>(&self, buffers: B, root: usize) -> Collective<'_, B> {
        self.collective(Kind::Broadcast, buffers, None, Some(root))
    }

    /// Combines the ranks' inputs, element by element, into the root's output. The others' outputs are left alone.
    pub fn reduce<B: Buffers>(&self, buffers: B, op: ReduceOp, root: usize) -> Collective<'_, B> {
        self.collective(Kind::Reduce, buffers, Some(op), Some(root))
    }

    /// Combines the ranks' inputs, element by element, into every rank's output.
    pub fn all_reduce<B: Buffers>(&self, buffers: B, op: ReduceOp) -> Collective<'_, B> {
        self.collective(Kind::AllReduce, buffers, Some(op), None)
    }

    /// Copies each rank's input to its part of every rank's output. In place, the input is the rank's own part.
    pub fn all_gather<B: Buffers>(&self, buffers: B) -> Collective<'_, B> {
        self.collective(Kind::AllGather, buffers, None, None)
    }

    /// Combines the ranks' inputs, and gives each rank its part of the result. In place, that replaces the rank's own part.
    pub fn reduce_scatter<B: Buffers>(&self, buffers: B, op: ReduceOp) -> Collective<'_, B> {
        self.collective(Kind::ReduceScatter, buffers, Some(op), None)
    }

    /// Copies each rank's input to its part of the root's output. In place, the root's buffer has all parts and any other's one.
    pub fn gather<B: Buffers>(&self, buffers: B, root: usize) -> Collective<'_, B> {
        self.collective(Kind::Gather, buffers, None, Some(root))
    }

    /// Copies each part of the root's input to its rank's output. In place, the root's buffer has all parts and any other's one.
    pub fn scatter<B: Buffers>(&self, buffers: B, root: usize) -> Collective<'_, B> {
        self.collective(Kind::Scatter, buffers, None, Some(root))
    }

    /// Copies part `j` of rank `i`'s input to part `i` of rank `j`'s output.
    pub fn all_to_all<B: Buffers>(&self, buffers: B) -> Collective<'_, B> {
        self.collective(Kind::AllToAll, buffers, None, None)
    }

    /// The same with unequal parts, which lie back to back from the start of each buffer. This rank has `send_counts[j]`
    /// elements for rank `j`, and expects `recv_counts[j]` of it. In place, the two lists must be equal.
    pub fn all_to_all_v<B: Buffers>(
        &self,
        buffers: B,
        send_counts: &[usize],
        recv_counts: &[usize],
    ) -> Collective<'_, B> {
        Collective { counts: Some([send_counts.to_vec(), recv_counts.to_vec()]), ..self.all_to_all(buffers) }
    }
}
