//! What all ranks must agree on in a collective, and where the parts of its buffers lie.

use std::ops::Range;

use super::algorithm::Algorithm;
use super::data_type::{DataType, ReduceOp, coded};
use crate::Error;
use crate::cuda::collective_abi::{Header, Math};

coded! {
    pub enum Kind {
        Barrier = "barrier",
        Broadcast = "broadcast",
        Reduce = "reduce",
        AllReduce = "all_reduce",
        AllGather = "all_gather",
        ReduceScatter = "reduce_scatter",
        Gather = "gather",
        Scatter = "scatter",
        AllToAll = "all_to_all",
    }
}

#[derive(Clone, Copy)]
pub struct Call {
    pub kind: Kind,
    pub op: Option<ReduceOp>,
    /// Only a reduction needs it.
    pub data_type: Option<DataType>,
    pub root: Option<usize>,
    /// The one that the user has asked for.
    pub algorithm: Option<Algorithm>,
    pub on_gpu: bool,
    pub is_captured: bool,
}

impl Call {
    pub fn new(kind: Kind) -> Self {
        Self {
            kind,
            op: None,
            data_type: None,
            root: None,
            algorithm: None,
            on_gpu: false,
            is_captured: false,
        }
    }

    pub fn reduction(&self) -> Option<(DataType, ReduceOp)> {
        self.data_type.zip(self.op)
    }

    /// How many times as long as its input a partial result is.
    pub fn widening(&self) -> usize {
        if self.reduction().is_some_and(|(data_type, _)| data_type.is_half()) { 2 } else { 1 }
    }

    pub fn math(&self) -> Math {
        let (data_type, op) = self.reduction().unzip();
        Math { data_type: DataType::code(data_type).into(), op: ReduceOp::code(op).into() }
    }

    /// For a rank that has `sends` bytes for another, and `expects` bytes of it.
    pub fn header(&self, [sends, expects]: [usize; 2]) -> Header {
        let [low, high] = self.root.map_or(u16::MAX, |root| root as u16).to_le_bytes();
        let (kind, op, algorithm) =
            (Kind::code(Some(self.kind)), ReduceOp::code(self.op), Algorithm::code(self.algorithm));
        let (on_gpu, is_captured) = (self.on_gpu.into(), self.is_captured.into());
        let what = [kind, op, algorithm, on_gpu, low, high, is_captured, DataType::code(self.data_type)];
        Header { what: u64::from_le_bytes(what), sends: sends as u64, expects: expects as u64 }
    }
}

/// Fails unless two ranks, each given with its header for the other, have made the same call. A buffer of bytes goes with any type.
pub fn compare(mut ends: [(usize, Header); 2]) -> Result<(), Error> {
    let [a, b] = ends.map(|(_, header)| header);
    let difference = (a.what ^ b.what) << if a.what >> 56 != 0 && b.what >> 56 != 0 { 0 } else { 8 };
    if difference == 0 && (a.sends, a.expects) == (b.expects, b.sends) {
        return Ok(());
    }
    ends.sort_by_key(|&(rank, _)| rank);
    let calls = [0, 1].map(|end| describe(ends[end].1, ends[1 - end].0));
    Err(Error::Mismatch { ranks: ends.map(|(rank, _)| rank), calls: Box::new(calls) })
}

/// `all_reduce(1024 x f32, sum, on the GPU)`.
fn describe(Header { what, sends, expects }: Header, other: usize) -> String {
    let [kind, op, algorithm, on_gpu, low, high, is_captured, data_type] = what.to_le_bytes();
    let Some(kind) = Kind::from_code(kind) else { return "something unknown".into() };
    let amount = |bytes: u64| match DataType::from_code(data_type) {
        Some(data_type) => format!("{} x {data_type}", bytes / data_type.size() as u64),
        None => format!("{bytes} bytes"),
    };
    let details = [
        match kind {
            Kind::Barrier => None,
            Kind::AllToAll if sends == 0 && expects == 0 => {
                DataType::from_code(data_type).map(|each| each.to_string())
            }
            Kind::AllToAll => Some(format!("{} to rank {other}, {} from it", amount(sends), amount(expects))),
            Kind::Broadcast | Kind::Reduce | Kind::AllReduce => Some(amount(sends)),
            _ => Some(format!("{} a rank", amount(sends))),
        },
        ReduceOp::from_code(op).map(|op| op.to_string()),
        Some(u16::from_le_bytes([low, high]))
            .filter(|&root| root != u16::MAX)
            .map(|root| format!("root {root}")),
        Algorithm::from_code(algorithm).map(|algorithm| algorithm.to_string()),
        Some(if on_gpu != 0 { "on the GPU" } else { "on the host" }.into()),
        (is_captured != 0).then(|| "in a graph".into()),
    ];
    format!("{kind}({})", Vec::from_iter(details.into_iter().flatten()).join(", "))
}

/// The sizes of a call, in bytes.
#[derive(Clone)]
pub struct Shape {
    pub kind: Kind,
    /// The buffer of a broadcast, a reduce or an all-reduce. For the others, one rank's part. 0 for an all-to-all.
    pub len: usize,
    /// For an all-to-all, each rank's bytes in the input and in the output.
    pub blocks: Vec<[Range<usize>; 2]>,
}

impl Shape {
    /// Where one of this many parts lies in the input and in the output.
    pub fn part(&self, part: usize, parts: usize) -> [Range<usize>; 2] {
        let (whole, nth) = (0..self.len, part * self.len..(part + 1) * self.len);
        match self.kind {
            Kind::Barrier | Kind::Broadcast | Kind::Reduce => [whole.clone(), whole],
            Kind::AllReduce => {
                // Kernels move 16 aligned bytes at a time.
                let each = self.len.div_ceil(parts).next_multiple_of(16);
                [(); 2].map(|()| self.len.min(part * each)..self.len.min((part + 1) * each))
            }
            Kind::AllGather | Kind::Gather => [whole, nth],
            Kind::ReduceScatter | Kind::Scatter => [nth, whole],
            Kind::AllToAll => self.blocks[part].clone(),
        }
    }

    /// What this rank has for another, and expects of it.
    pub fn between(&self, other: usize) -> [usize; 2] {
        self.blocks.get(other).map_or([self.len; 2], |ranges| ranges.clone().map(|range| range.len()))
    }

    /// What an estimate goes by. An all-to-all has a single algorithm, so its ranks need not agree on this.
    pub fn typical_len(&self) -> usize {
        self.blocks
            .iter()
            .map(|[sent, _]| sent.len())
            .sum::<usize>()
            .checked_div(self.blocks.len())
            .unwrap_or(self.len)
    }
}

#[test]
fn the_header_of_version_2_is_unchanged() {
    let (op, data_type, algorithm) = (Some(ReduceOp::Max), Some(DataType::Bf16), Some(Algorithm::Ring));
    let call = Call {
        kind: Kind::Reduce,
        op,
        data_type,
        root: Some(258),
        algorithm,
        on_gpu: true,
        is_captured: false,
    };
    let header = call.header([6, 6]);
    assert_eq!(header.what.to_le_bytes(), [3, 4, 3, 1, 2, 1, 0, 10]);
    assert_eq!(describe(header, 0), "reduce(3 x bf16, maximum, root 258, ring, on the GPU)");
}
