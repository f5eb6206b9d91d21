//! Teams: making and ending them, and the methods of their collectives.

mod collective;

use std::collections::HashMap;
use std::sync::Arc;

use collective::{Kind, Options, reduce_op};
use gpulane::TeamBuilder;
use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict};

use crate::context::{Context, note_process};
use crate::endpoint::{Endpoint, counters_as_dict};
use crate::error::{Result, invalid};
use crate::integers::with_integers;
use crate::request::Request;
use crate::stored::Address;
use crate::waiting::{Caller, Native, detached, interruptible};
use crate::worker::Worker;

#[pyclass(frozen, module = "gpulane")]
pub struct Team {
    /// `None` once it is closed. Locked only with the GIL, so a fork finds it free.
    team: Native<Mutex<Option<Arc<gpulane::Team>>>>,
    /// The endpoints that are known to be connected. Locked as `team` is.
    peers: Mutex<HashMap<usize, Py<Endpoint>>>,
    #[pyo3(get)]
    rank: usize,
    #[pyo3(get)]
    size: usize,
}

impl Team {
    fn form(
        py: Python<'_>,
        form: impl FnOnce(Caller) -> gpulane::Result<gpulane::Team> + Send + 'static,
    ) -> Result<Self> {
        note_process();
        let team = interruptible(py, form)?;
        let (rank, size) = (team.rank(), team.size());
        Ok(Self { team: Mutex::new(Some(Arc::new(team))).into(), peers: Mutex::default(), rank, size })
    }

    fn open(&self) -> Result<Arc<gpulane::Team>> {
        self.team.lock().clone().ok_or_else(|| invalid("the team is closed"))
    }
}

fn builder(context: Option<&Context>) -> TeamBuilder {
    context.into_iter().fold(gpulane::Team::builder(), |builder, context| builder.context(&context.0))
}

type Object<'a, 'py> = &'a Bound<'py, PyAny>;
type Keywords<'a, 'py> = &'a Bound<'py, PyDict>;

#[pymethods]
impl Team {
    #[staticmethod]
    #[pyo3(signature = (context=None))]
    fn from_env(py: Python<'_>, context: Option<&Context>) -> Result<Self> {
        let builder = builder(context);
        Self::form(py, |_| builder.from_env())
    }

    #[staticmethod]
    #[pyo3(signature = (at, rank, size, context=None))]
    fn meet_at(
        py: Python<'_>,
        at: String,
        rank: usize,
        size: usize,
        context: Option<&Context>,
    ) -> Result<Self> {
        let builder = builder(context);
        Self::form(py, move |_| builder.meet_at(at, rank, size))
    }

    #[staticmethod]
    #[pyo3(signature = (rank, size, all_gather, context=None))]
    fn from_all_gather(
        py: Python<'_>,
        rank: usize,
        size: usize,
        all_gather: Py<PyAny>,
        context: Option<&Context>,
    ) -> Result<Self> {
        let (builder, all_gather) = (builder(context), Arc::new(all_gather));
        Self::form(py, move |caller| {
            builder.from_all_gather(rank, size, |own| {
                let (all_gather, own) = (all_gather.clone(), own.to_vec());
                caller
                    .run(move |py| all_gather.call1(py, (PyBytes::new(py, &own),))?.extract(py))
                    .ok_or("it raised")
            })
        })
    }

    #[pyo3(signature = (color, key=0))]
    fn split(&self, py: Python<'_>, color: u64, key: i64) -> Result<Self> {
        let team = self.open()?;
        Self::form(py, move |_| team.split(color, key))
    }

    fn shrink(&self, py: Python<'_>) -> Result<Self> {
        let team = self.open()?;
        Self::form(py, move |_| team.shrink())
    }

    fn close(&self, py: Python<'_>) {
        let (team, peers) = (self.team.lock().take(), std::mem::take(&mut *self.peers.lock()));
        detached(py, || drop(team));
        drop(peers);
    }

    #[getter]
    fn job_ranks(&self) -> Result<Vec<usize>> {
        Ok(self.open()?.job_ranks().to_vec())
    }

    #[getter]
    fn context(&self) -> Result<Context> {
        Ok(Context(self.open()?.context().clone().into()))
    }

    #[getter]
    fn worker(&self) -> Result<Worker> {
        Ok(Worker(self.open()?.worker().clone().into()))
    }

    fn address(&self, rank: usize) -> Result<Address> {
        Ok(Address(self.open()?.address(rank)?.clone()))
    }

    fn peer(&self, py: Python<'_>, rank: usize) -> Result<Py<Endpoint>> {
        if let Some(peer) = self.peers.lock().get(&rank) {
            return Ok(peer.clone_ref(py));
        }
        let team = self.open()?;
        let peer = Py::new(py, Endpoint::new(interruptible(py, move |_| team.peer(rank).cloned())?))?;
        let _replaced = self.peers.lock().insert(rank, peer.clone_ref(py));
        Ok(peer)
    }

    fn status(&self, py: Python<'_>) -> Result<()> {
        let team = self.open()?;
        Ok(detached(py, move || team.status())?)
    }

    #[getter]
    fn last_choice(&self, py: Python<'_>) -> Result<Option<String>> {
        let team = self.open()?;
        Ok(detached(py, move || team.last_choice().map(|choice| choice.to_string())))
    }

    fn counters<'py>(&self, py: Python<'py>) -> Result<Bound<'py, PyDict>> {
        let team = self.open()?;
        Ok(counters_as_dict(py, detached(py, move || team.counters()))?)
    }

    fn barrier(&self, py: Python<'_>) -> Result<Request> {
        let team = self.open()?;
        Ok(detached(py, move || Request::collective(team.barrier().start())))
    }

    #[pyo3(signature = (array, root, **options))]
    fn broadcast(
        &self,
        array: Object<'_, '_>,
        root: usize,
        options: Option<Keywords<'_, '_>>,
    ) -> Result<Request> {
        Kind::Broadcast(root).start(self.open()?, array, Options::new(options)?)
    }

    #[pyo3(signature = (array, op="sum", *, root, **options))]
    fn reduce(
        &self,
        array: Object<'_, '_>,
        op: &str,
        root: usize,
        options: Option<Keywords<'_, '_>>,
    ) -> Result<Request> {
        Kind::Reduce(reduce_op(op)?, root).start(self.open()?, array, Options::new(options)?)
    }

    #[pyo3(signature = (array, op="sum", **options))]
    fn all_reduce(
        &self,
        array: Object<'_, '_>,
        op: &str,
        options: Option<Keywords<'_, '_>>,
    ) -> Result<Request> {
        Kind::AllReduce(reduce_op(op)?).start(self.open()?, array, Options::new(options)?)
    }

    #[pyo3(signature = (array, **options))]
    fn all_gather(&self, array: Object<'_, '_>, options: Option<Keywords<'_, '_>>) -> Result<Request> {
        Kind::AllGather.start(self.open()?, array, Options::new(options)?)
    }

    #[pyo3(signature = (array, op="sum", **options))]
    fn reduce_scatter(
        &self,
        array: Object<'_, '_>,
        op: &str,
        options: Option<Keywords<'_, '_>>,
    ) -> Result<Request> {
        Kind::ReduceScatter(reduce_op(op)?).start(self.open()?, array, Options::new(options)?)
    }

    #[pyo3(signature = (array, root, **options))]
    fn gather(
        &self,
        array: Object<'_, '_>,
        root: usize,
        options: Option<Keywords<'_, '_>>,
    ) -> Result<Request> {
        Kind::Gather(root).start(self.open()?, array, Options::new(options)?)
    }

    #[pyo3(signature = (array, root, **options))]
    fn scatter(
        &self,
        array: Object<'_, '_>,
        root: usize,
        options: Option<Keywords<'_, '_>>,
    ) -> Result<Request> {
        Kind::Scatter(root).start(self.open()?, array, Options::new(options)?)
    }

    #[pyo3(signature = (array, **options))]
    fn all_to_all(&self, array: Object<'_, '_>, options: Option<Keywords<'_, '_>>) -> Result<Request> {
        Kind::AllToAll(None).start(self.open()?, array, Options::new(options)?)
    }

    #[pyo3(signature = (array, send_counts, recv_counts, **options))]
    fn all_to_all_v(
        &self,
        array: Object<'_, '_>,
        send_counts: Object<'_, '_>,
        recv_counts: Object<'_, '_>,
        options: Option<Keywords<'_, '_>>,
    ) -> Result<Request> {
        let list = |counts| with_integers(counts, |counts: &[usize]| Ok(counts.to_vec()));
        Kind::AllToAll(Some([list(send_counts)?, list(recv_counts)?])).start(
            self.open()?,
            array,
            Options::new(options)?,
        )
    }

    fn __repr__(&self) -> String {
        format!("<gpulane.Team rank {} of {}>", self.rank, self.size)
    }
}
