//! Block tables and batches.

use gpulane::{RegionSlice, TableRegion};
use pyo3::prelude::*;

use crate::array::Access;
use crate::endpoint::Notification;
use crate::error::{Raised, Result, invalid, wrong_type};
use crate::integers::{Natural, is_sequence, with_integers};
use crate::region::{Origin, Region};
use crate::request::Request;
use crate::stored::RemoteKey;
use crate::waiting::detached;

#[pyclass(frozen, module = "gpulane")]
pub struct Blocks(gpulane::Blocks);

#[pymethods]
impl Blocks {
    #[new]
    #[pyo3(signature = (count, nbytes, *, offset=Natural(0), stride=None, repeats=Natural(1), pitch=Natural(0)))]
    fn new(
        count: Natural,
        nbytes: Natural,
        offset: Natural,
        stride: Option<Natural>,
        repeats: Natural,
        pitch: Natural,
    ) -> Self {
        let blocks = gpulane::Blocks::new(count.0 as usize, nbytes.0 as usize).offset(offset.0 as usize);
        Self(
            blocks.stride(stride.unwrap_or(nbytes).0 as usize).repeated(repeats.0 as usize, pitch.0 as usize),
        )
    }
}

/// Where a table's blocks lie.
enum Shape<'a> {
    Layers(gpulane::Blocks),
    Flat(gpulane::Blocks),
    /// Each block's region, offset and length.
    List(&'a [[u64; 3]]),
}

impl Shape<'_> {
    fn table<R: TableRegion + Clone>(&self, regions: Vec<R>) -> Result<gpulane::BlockTable<R>> {
        Ok(match *self {
            Self::Layers(blocks) => gpulane::BlockTable::layers(regions, blocks),
            Self::Flat(blocks) => gpulane::BlockTable::flat(regions, blocks),
            Self::List(rows) => {
                if let Some([region, ..]) = rows.iter().find(|row| row[0] >= regions.len() as u64) {
                    return Err(invalid(format!("there is no region {region} among {}", regions.len())));
                }
                let range = |start: u64, len| start as usize..start.saturating_add(len) as usize;
                gpulane::BlockTable::list(
                    rows.iter().map(|&[nth, start, len]| (regions[nth as usize].clone(), range(start, len))),
                )
            }
        }?)
    }
}

enum End {
    /// It keeps the regions, as dropping one would deregister it.
    Local {
        table: gpulane::BlockTable<RegionSlice>,
        origin: Origin,
        _regions: Vec<Py<Region>>,
    },
    Remote(gpulane::BlockTable<gpulane::RemoteKey>),
}

#[pyclass(frozen, module = "gpulane")]
pub struct BlockTable(End);

impl BlockTable {
    fn new(regions: &Bound<'_, PyAny>, shape: Shape<'_>) -> Result<Self> {
        let wrong = |object| wrong_type("regions of this process, or else keys of a peer", object);
        let all: Vec<_> = regions.try_iter().map_err(|_| wrong(regions))?.collect::<PyResult<_>>()?;
        if !all.first().is_some_and(|first| first.is_instance_of::<Region>()) {
            let keys = all.iter().map(|key| Ok(key.cast::<RemoteKey>().map_err(|_| wrong(key))?.get().0));
            return Ok(Self(End::Remote(shape.table(keys.collect::<Result<_>>()?)?)));
        }
        let regions =
            all.iter().map(|region| Ok(region.cast::<Region>().map_err(|_| wrong(region))?.clone().unbind()));
        let regions: Vec<Py<Region>> = regions.collect::<Result<_>>()?;
        let is_writable = regions.iter().all(|region| region.get().origin.lock().is_writable);
        let origin = Origin { is_writable, ..regions[0].get().origin.lock().clone() };
        let table = shape.table(regions.iter().map(|region| region.get().whole.clone()).collect())?;
        Ok(Self(End::Local { table, origin, _regions: regions }))
    }
}

#[pymethods]
impl BlockTable {
    #[staticmethod]
    fn layers(regions: &Bound<'_, PyAny>, blocks: &Blocks) -> Result<Self> {
        Self::new(regions, Shape::Layers(blocks.0))
    }

    #[staticmethod]
    fn flat(regions: &Bound<'_, PyAny>, blocks: &Blocks) -> Result<Self> {
        Self::new(regions, Shape::Flat(blocks.0))
    }

    #[staticmethod]
    fn list(regions: &Bound<'_, PyAny>, ranges: &Bound<'_, PyAny>) -> Result<Self> {
        let expected = "rows of three integers: a region, an offset and a length";
        if is_sequence(ranges) {
            let rows: Vec<[u64; 3]> =
                ranges.extract().map_err(|error| Raised::from(error).blame(expected, ranges))?;
            return Self::new(regions, Shape::List(&rows));
        }
        with_integers(ranges, |numbers: &[u64]| match numbers.as_chunks() {
            (rows, []) if rows.len() == ranges.len()? => Self::new(regions, Shape::List(rows)),
            _ => Err(wrong_type(expected, ranges)),
        })
    }

    fn __len__(&self) -> usize {
        match &self.0 {
            End::Local { table, .. } => table.len(),
            End::Remote(table) => table.len(),
        }
    }
}

#[pyclass(frozen, module = "gpulane")]
pub struct Batch {
    batch: gpulane::Batch,
    local: Py<BlockTable>,
}

impl Batch {
    /// `access` is to the local blocks, and `gpu` is the worker's.
    pub fn post(
        &self,
        py: Python<'_>,
        (access, gpu): (Access, Option<usize>),
        notify: Notification<'_>,
        stream: Option<&Bound<'_, PyAny>>,
        post: impl FnOnce(&gpulane::Batch) -> gpulane::Request<()> + Send,
    ) -> Result<Request> {
        let End::Local { origin, .. } = &self.local.get().0 else { unreachable!("`new` has checked it") };
        if access == Access::Write && !origin.is_writable {
            return Err(invalid("one of the local regions is read-only, so they cannot be a destination"));
        }
        let stream = origin.framework.stream(py, stream)?;
        detached(py, || {
            let mut batch = self.batch.clone();
            if let Some(stream) = stream
                .map(|stream| stream.for_memory(origin.kind, origin.ordinal.or(gpu)))
                .transpose()?
                .flatten()
            {
                batch = batch.after(&stream);
            }
            if let Some((tag, bytes)) = notify {
                batch = batch.notify(tag.0, &bytes);
            }
            Ok(Request::new(post(&batch)))
        })
    }
}

#[pymethods]
impl Batch {
    #[new]
    fn new(
        local: Py<BlockTable>,
        local_blocks: &Bound<'_, PyAny>,
        remote: &BlockTable,
        remote_blocks: &Bound<'_, PyAny>,
    ) -> Result<Self> {
        let (End::Local { table: ours, .. }, End::Remote(theirs)) = (&local.get().0, &remote.0) else {
            return Err(invalid("a batch's first table must be of regions, and its second of keys"));
        };
        let batch = with_integers(local_blocks, |local_blocks| {
            with_integers(remote_blocks, |remote_blocks| {
                Ok(gpulane::Batch::new(ours, local_blocks, theirs, remote_blocks)?)
            })
        })?;
        Ok(Self { batch, local })
    }

    #[getter]
    fn nbytes(&self) -> usize {
        self.batch.len()
    }
}
