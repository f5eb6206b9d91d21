//! A machine's map, and estimates from it.

use std::path::PathBuf;

use gpulane::topology::{self, Format, ImportOptions, SysDevice};
use pyo3::prelude::*;

use crate::error::{Result, invalid};
use crate::waiting::detached;

#[pyclass(frozen, module = "gpulane")]
pub struct Topology(pub topology::Topology);

impl Topology {
    /// A GPU of another map, such as a file's, is found by its UUID.
    fn find(&self, gpu: &Gpu) -> Result<SysDevice> {
        let found = self.0.find_gpu(gpu.0.uuid()).map(topology::Gpu::sys_device);
        found.ok_or_else(|| invalid(format!("{} is not in this topology", gpu.0)))
    }

    fn end(&self, gpu: Option<&Gpu>) -> Result<Option<SysDevice>> {
        gpu.map(|gpu| self.find(gpu)).transpose()
    }
}

#[pymethods]
impl Topology {
    #[staticmethod]
    fn discover(py: Python<'_>) -> Result<Self> {
        Ok(Self(detached(py, topology::Topology::discover)?))
    }

    #[staticmethod]
    fn from_file(py: Python<'_>, path: PathBuf) -> Result<Self> {
        Ok(Self(detached(py, || topology::Topology::from_file(path, &ImportOptions::new()))?))
    }

    #[getter]
    fn gpus(&self) -> Vec<Gpu> {
        self.0.gpus().iter().cloned().map(Gpu).collect()
    }

    fn pair(&self, source: &Gpu, destination: &Gpu) -> Result<Option<Pair>> {
        Ok(self.0.pair(self.find(source)?, self.find(destination)?).map(Pair))
    }

    fn host_estimate(&self, gpu: &Gpu) -> Result<Option<Estimate>> {
        Ok(self.0.host_estimate(self.find(gpu)?).map(Estimate))
    }

    #[pyo3(signature = (gpu=None))]
    fn network_estimate(&self, gpu: Option<&Gpu>) -> Result<Estimate> {
        Ok(Estimate(self.0.network_estimate(self.end(gpu)?)))
    }

    fn nearest_cpus(&self, gpu: &Gpu) -> Result<Vec<usize>> {
        Ok(self.0.nearest_cpus(self.find(gpu)?).into_iter().flat_map(|cpus| cpus.iter()).collect())
    }

    fn nearest_nic(&self, gpu: &Gpu) -> Result<Option<&str>> {
        Ok(self.0.nearest_nic(self.find(gpu)?).map(topology::Nic::name))
    }

    fn best_connected(&self, py: Python<'_>, count: usize) -> Result<Vec<Gpu>> {
        let all = Vec::from_iter(self.0.gpus().iter().map(topology::Gpu::sys_device));
        let best = detached(py, || self.0.best_connected(count, &all));
        let best = best.ok_or_else(|| invalid(format!("cannot choose {count} of {} GPUs", all.len())))?;
        Ok(best.into_iter().filter_map(|device| self.0.gpu(device)).cloned().map(Gpu).collect())
    }

    fn explain(&self, source: Option<&Gpu>, destination: Option<&Gpu>) -> Result<Option<String>> {
        Ok(self.0.explain(self.end(source)?, self.end(destination)?))
    }

    #[pyo3(signature = (format="table"))]
    fn render(&self, format: &str) -> Result<String> {
        let format = match format {
            "table" => Format::Table,
            "json" => Format::Json,
            "dot" => Format::Dot,
            "svg" => Format::Svg,
            _ => return Err(invalid(format!("the format must be table, json, dot or svg, not {format:?}"))),
        };
        let mut text = Vec::new();
        self.0.write(format, &mut text).map_err(PyErr::from)?;
        Ok(String::from_utf8_lossy(&text).into_owned())
    }

    fn __str__(&self) -> Result<String> {
        self.render("table")
    }
}

#[pyclass(frozen, module = "gpulane")]
pub struct Gpu(pub topology::Gpu);

#[pymethods]
impl Gpu {
    #[getter]
    fn name(&self) -> &str {
        self.0.name()
    }

    #[getter]
    fn bus_id(&self) -> String {
        self.0.bus_id().to_string()
    }

    #[getter]
    fn uuid(&self) -> String {
        self.0.uuid().to_string()
    }

    #[getter]
    fn cuda_ordinal(&self) -> Option<usize> {
        self.0.cuda_ordinal()
    }

    fn __eq__(&self, other: &Self) -> bool {
        self.0.uuid() == other.0.uuid()
    }

    fn __hash__(&self) -> u64 {
        bytemuck::pod_read_unaligned(&self.0.uuid().as_bytes()[8..])
    }

    fn __repr__(&self) -> String {
        format!("<gpulane.Gpu {}>", self.0)
    }
}

#[pyclass(frozen, module = "gpulane")]
pub struct Estimate(topology::Estimate);

#[pymethods]
impl Estimate {
    #[getter]
    fn bandwidth(&self) -> f64 {
        self.0.bandwidth().gbps() * 1e9
    }

    #[getter]
    fn latency(&self) -> f64 {
        self.0.latency().as_secs_f64()
    }

    fn time(&self, nbytes: usize) -> f64 {
        self.0.time(nbytes).as_secs_f64()
    }

    fn __repr__(&self) -> String {
        format!("<gpulane.Estimate {}, {:.1?}>", self.0.bandwidth(), self.0.latency())
    }
}

#[pyclass(frozen, module = "gpulane")]
pub struct Pair(topology::Pair);

#[pymethods]
impl Pair {
    #[getter]
    fn link(&self) -> String {
        self.0.link().to_string()
    }

    #[getter]
    fn reachable(&self) -> bool {
        self.0.reachable()
    }

    #[getter]
    fn reason(&self) -> Option<String> {
        self.0.reason()
    }

    #[getter]
    fn direct(&self) -> Estimate {
        Estimate(self.0.direct())
    }

    #[getter]
    fn staged(&self) -> Estimate {
        Estimate(self.0.staged())
    }
}

#[pyclass(frozen, module = "gpulane")]
pub struct Path(pub gpulane::Path);

#[pymethods]
impl Path {
    #[getter]
    fn lane(&self) -> String {
        self.0.lane().to_string()
    }

    #[getter]
    fn link(&self) -> Option<String> {
        self.0.link().map(|link| link.to_string())
    }

    #[getter]
    fn reachable(&self) -> bool {
        self.0.reachable()
    }

    #[getter]
    fn reason(&self) -> Option<String> {
        self.0.reason()
    }

    #[getter]
    fn peer_gpu(&self) -> Option<Gpu> {
        self.0.peer_gpu().cloned().map(Gpu)
    }

    #[getter]
    fn estimate(&self) -> Estimate {
        Estimate(self.0.estimate())
    }
}
