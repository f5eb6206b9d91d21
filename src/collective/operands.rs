//! Checking a call's buffers, and finding its sizes from them.

use std::ops::Range;
use std::sync::Arc;

use super::buffers::Side;
use super::call::{Call, Kind, Shape};
use super::data_type::DataType;
use crate::cuda::PooledEvent;
use crate::memory::{Items, Span};
use crate::{Error, Result};

/// An all-to-all's elements for each rank, and from each.
pub type Counts = [Vec<usize>; 2];

/// A call that is in order, as far as one rank can tell. A side that this rank does not use is empty.
pub struct Operands {
    pub call: Call,
    pub shape: Shape,
    pub input: Span,
    pub output: Span,
}

impl Operands {
    pub fn new(
        mut call: Call,
        (rank, size): (usize, usize),
        (input, output): (Option<&Side>, &Side),
        counts: Option<&Counts>,
    ) -> Result<Self> {
        let (kind, is_root) = (call.kind, call.root == Some(rank));
        let invalid = |reason: String| Error::invalid(format!("{kind}: {reason}"));
        if let Some(root) = call.root.filter(|&root| root >= size) {
            return Err(invalid(format!("there is no rank {root} to be the root: the team has {size}")));
        }
        let reads = is_root || !matches!(kind, Kind::Broadcast | Kind::Scatter);
        let writes = is_root || !matches!(kind, Kind::Reduce | Kind::Gather);
        let sides = [reads.then_some(input.unwrap_or(output)), writes.then_some(output)];
        let element = settle(&mut call, sides.into_iter().flatten()).map_err(invalid)?;
        let mut spans = sides.map(|side| side.map_or(Span::EMPTY, |side| side.memory.span.clone()));
        let parts = match kind {
            Kind::AllGather | Kind::Gather => [1, size],
            Kind::ReduceScatter | Kind::Scatter => [size, 1],
            Kind::AllToAll if counts.is_none() => [size; 2],
            _ => [1; 2],
        };
        let (narrow, most) = (usize::from(parts[1] < parts[0]), parts[0].max(parts[1]));
        let known = if reads && writes { 1 - narrow } else { usize::from(writes) };
        if !spans[known].len.is_multiple_of(parts[known] * element) {
            let len = spans[known].len;
            return Err(invalid(match len % element {
                0 => format!("{} elements cannot be divided among {size} ranks", len / element),
                _ => format!("{len} bytes are no whole number of elements of {element} bytes"),
            }));
        }
        let len = spans[known].len / parts[known];
        // In place, a rank's own part lies at its position in the whole.
        let own = if parts[narrow] < most { rank * len } else { 0 } as u64;
        if input.is_none() && reads && writes {
            (spans[narrow].ptr, spans[narrow].len) = (spans[narrow].ptr + own, len * parts[narrow]);
        }
        let [input, output] = &spans;
        if counts.is_none() && reads && writes && spans[narrow].len != len * parts[narrow] {
            let (has, needs, names) = (spans[narrow].len, len * parts[narrow], ["input", "output"]);
            return Err(invalid(format!(
                "with {size} ranks and an {} of {} bytes, the {} must have {needs} bytes, not {has}",
                names[known], spans[known].len, names[narrow]
            )));
        }
        let is_in_place = input.len > 0 && output.len > 0 && input.overlaps(output);
        if is_in_place && spans[narrow].ptr != spans[1 - narrow].ptr + own {
            return Err(invalid("the input and the output overlap, but not as they would in place".into()));
        }
        let shape = match (kind, counts) {
            (Kind::AllToAll, Some(counts)) => {
                let blocks =
                    blocks(counts, element, (rank, size), [input.len, output.len]).map_err(invalid)?;
                if is_in_place && counts[0] != counts[1] {
                    return Err(invalid("in place, the two lists of counts must be equal".into()));
                }
                Shape { kind, len: 0, blocks }
            }
            (Kind::AllToAll, None) => Shape {
                kind,
                len: 0,
                blocks: (0..size).map(|nth| [(); 2].map(|()| nth * len..(nth + 1) * len)).collect(),
            },
            _ => Shape { kind, len, blocks: Vec::new() },
        };
        let [input, output] = spans;
        Ok(Self { call, shape, input, output })
    }

    /// The work on streams that must end before the memory is touched.
    pub fn events(&self) -> impl Iterator<Item = &Arc<PooledEvent>> {
        self.input.event.iter().chain(&self.output.event)
    }
}

/// Sets the call's type and place from the sides that it uses, and gives the bytes of an element.
fn settle<'a>(call: &mut Call, sides: impl Iterator<Item = &'a Side> + Clone) -> Result<usize, String> {
    let mut filled = sides.clone().map(|side| &side.memory).filter(|memory| memory.span.len > 0).peekable();
    let guess = call.on_gpu || sides.clone().any(|side| side.items.on_gpu);
    call.on_gpu = filled.peek().map_or(guess, |memory| !memory.span.is_host());
    for memory in filled {
        if memory.span.layout.is_some() {
            return Err("its buffers must be contiguous".into());
        } else if memory.span.is_host() == call.on_gpu {
            return Err("one buffer is on the host and the other on a GPU".into());
        } else if memory.span.is_host() && memory.lender.as_ref().is_some_and(|lender| lender.is_shared()) {
            return Err("it cannot use a slice of a region in host memory".into());
        }
    }
    if let Some(data_type) = call.data_type {
        return Ok(data_type.size());
    }
    let mut typed = sides.map(|side| side.items).filter(|items| items.type_id.is_some());
    let items = typed.next();
    if let Some((input, output)) =
        items.zip(typed.next()).filter(|(input, output)| input.type_id != output.type_id)
    {
        let name = |items: Items| {
            items.type_id.and_then(DataType::of).map_or("another".into(), |known| known.to_string())
        };
        return Err(format!(
            "the input and the output have different types: {} and {}",
            name(input),
            name(output)
        ));
    }
    call.data_type = items.and_then(|items| DataType::of(items.type_id?));
    if call.op.is_some() && call.data_type.is_none() {
        return Err("the buffer does not say what numbers it holds; name their type with `data_type`".into());
    }
    Ok(items.map_or(1, |items| items.size.max(1)))
}

fn blocks(
    counts: &Counts,
    element: usize,
    (rank, size): (usize, usize),
    lens: [usize; 2],
) -> Result<Vec<[Range<usize>; 2]>, String> {
    for ((counts, len), name) in counts.iter().zip(lens).zip(["input", "output"]) {
        let total = counts.iter().fold(0usize, |total, &count| total.saturating_add(count));
        if counts.len() != size {
            return Err(format!("the {name} has {} counts, but the team has {size} ranks", counts.len()));
        } else if total > len / element {
            return Err(format!(
                "the {name}'s counts add up to {total}, but it has {} elements",
                len / element
            ));
        }
    }
    let (sent, received) = (counts[0][rank], counts[1][rank]);
    if sent != received {
        return Err(format!("rank {rank} has {sent} elements for itself, but expects {received}"));
    }
    let mut ends = [0; 2];
    let mut next = |side: usize, rank: usize| {
        let start = ends[side];
        ends[side] += counts[side][rank] * element;
        start..ends[side]
    };
    Ok((0..size).map(|rank| [next(0, rank), next(1, rank)]).collect())
}
