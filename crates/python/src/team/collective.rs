//! Starting a collective on arrays: as a request, or in a stream.

use std::sync::Arc;

use gpulane::cudarc::driver::CudaStream;
use gpulane::{Algorithm, Buffers, Collective, DataType, ReduceOp, Team};
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::array::{Access, Array, Place};
use crate::context::ordinal_of;
use crate::error::{Result, invalid};
use crate::request::Request;
use crate::stream::is_capturing;
use crate::waiting::detached;

pub fn reduce_op(name: &str) -> Result<ReduceOp> {
    Ok(match name {
        "sum" => ReduceOp::Sum,
        "product" => ReduceOp::Product,
        "min" => ReduceOp::Min,
        "max" => ReduceOp::Max,
        "average" => ReduceOp::Average,
        _ => {
            return Err(invalid(format!(
                "the reduction must be sum, product, min, max or average, not {name:?}"
            )));
        }
    })
}

/// The keyword arguments that every collective takes.
#[derive(Default)]
pub struct Options<'py> {
    out: Option<Bound<'py, PyAny>>,
    stream: Option<Bound<'py, PyAny>>,
    stream_ordered: bool,
    algorithm: Option<Algorithm>,
}

impl<'py> Options<'py> {
    pub fn new(keywords: Option<&Bound<'py, PyDict>>) -> Result<Self> {
        let mut this = Self::default();
        for (name, value) in keywords.into_iter().flatten() {
            let given = (!value.is_none()).then_some(value);
            match name.extract::<&str>()? {
                "out" => this.out = given,
                "stream" => this.stream = given,
                "stream_ordered" => {
                    this.stream_ordered = given.map_or(Ok(false), |value| value.is_truthy())?
                }
                "algorithm" => this.algorithm = given.map(|value| value.to_string().parse()).transpose()?,
                name => return Err(invalid(format!("a collective has no option named {name:?}"))),
            }
        }
        Ok(this)
    }
}

pub enum Kind {
    Broadcast(usize),
    Reduce(ReduceOp, usize),
    AllReduce(ReduceOp),
    AllGather,
    ReduceScatter(ReduceOp),
    Gather(usize),
    Scatter(usize),
    /// With the counts to send and to receive, if the parts are unequal.
    AllToAll(Option<[Vec<usize>; 2]>),
}

struct Call<'a> {
    team: &'a Team,
    kind: Kind,
    data_type: DataType,
    algorithm: Option<Algorithm>,
}

impl Call<'_> {
    fn with<B: Buffers>(&self, buffers: B) -> Collective<'_, B> {
        let team = self.team;
        let collective = match self.kind {
            Kind::Broadcast(root) => team.broadcast(buffers, root),
            Kind::Reduce(op, root) => team.reduce(buffers, op, root),
            Kind::AllReduce(op) => team.all_reduce(buffers, op),
            Kind::AllGather => team.all_gather(buffers),
            Kind::ReduceScatter(op) => team.reduce_scatter(buffers, op),
            Kind::Gather(root) => team.gather(buffers, root),
            Kind::Scatter(root) => team.scatter(buffers, root),
            Kind::AllToAll(None) => team.all_to_all(buffers),
            Kind::AllToAll(Some([ref sent, ref received])) => team.all_to_all_v(buffers, sent, received),
        };
        self.algorithm.into_iter().fold(collective.data_type(self.data_type), Collective::algorithm)
    }

    fn start(&self, buffers: impl Buffers + Send + 'static, on: Option<Arc<CudaStream>>) -> Result<Request> {
        match on {
            Some(stream) => Ok(self.with(buffers).start_on(&stream).map(|()| Request::ended())?),
            None => Ok(Request::collective(self.with(buffers).start())),
        }
    }
}

impl Kind {
    /// Whether this rank's result lands in its array, when it works in place.
    fn writes(&self, rank: usize) -> bool {
        match *self {
            Self::Reduce(_, root) | Self::Gather(root) => rank == root,
            Self::Broadcast(root) => rank != root,
            _ => true,
        }
    }

    /// Elements that cannot be reduced move as bytes.
    fn data_type(&mut self, array: &Array, out: Option<&Array>) -> Result<DataType> {
        if out.is_some_and(|out| (out.data_type, out.item_size) != (array.data_type, array.item_size)) {
            return Err(invalid("the array and `out` have different types of element"));
        }
        match (array.data_type, self) {
            (Some(data_type), _) => return Ok(data_type),
            (None, Self::Reduce(..) | Self::AllReduce(_) | Self::ReduceScatter(_)) => {
                return Err(invalid("only integers, float16, bfloat16, float32 and float64 can be reduced"));
            }
            (None, Self::AllToAll(Some(counts))) => {
                counts.iter_mut().flatten().for_each(|count| *count = count.saturating_mul(array.item_size))
            }
            (None, _) => {}
        }
        Ok(DataType::U8)
    }

    pub fn start(
        mut self,
        team: Arc<Team>,
        array: &Bound<'_, PyAny>,
        options: Options<'_>,
    ) -> Result<Request> {
        let (py, Options { out, stream, stream_ordered, algorithm }) = (array.py(), options);
        let access = if out.is_none() && self.writes(team.rank()) { Access::Write } else { Access::Read };
        let mut array = Array::new(array, access, stream.as_ref())?;
        let mut out = out.map(|out| Array::new(&out, Access::Write, stream.as_ref())).transpose()?;
        out.iter().chain([&array]).try_for_each(|side| side.require_contiguous("a collective's array"))?;
        let data_type = self.data_type(&array, out.as_ref())?;
        detached(py, move || {
            let (call, gpu) =
                (Call { team: &team, kind: self, data_type, algorithm }, ordinal_of(team.context()));
            let stream = array.stream.filter(|_| stream_ordered && array.place == Place::Cuda);
            let stream = stream.map(|stream| stream.on(gpu)).transpose()?;
            let is_captured = stream.as_deref().is_some_and(is_capturing);
            // A stream that waited for messages could be blocked by the framework's next free or first launch of a kernel.
            let on = stream.filter(|_| is_captured || call.with(()).is_kernel());
            let is_queued = on.is_some();
            let _until_launched = (is_queued && !is_captured)
                .then(|| (array.lend_to_a_kernel(), out.as_mut().map(Array::lend_to_a_kernel)));
            let buffer =
                |side: &Array| if is_queued { Ok(side.select(side.whole()?)) } else { side.operand(gpu) };
            match &out {
                Some(out) => call.start((buffer(&array)?, buffer(out)?), on),
                None => call.start(buffer(&array)?, on),
            }
        })
    }
}
