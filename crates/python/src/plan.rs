//! Plans. Each array of one is registered for it, so that its memory lives as long as the plan's starts and graphs.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use gpulane::{RawBuffer, Rights};
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::array::{Access, Array, Buffer};
use crate::context::ordinal_of;
use crate::endpoint::Endpoint;
use crate::error::{Result, invalid};
use crate::integers::Natural;
use crate::stored::RemoteKey;
use crate::stream::Framework;
use crate::waiting::{Native, detached, seconds, wait_until};
use crate::worker::Worker;

struct Draft {
    builder: gpulane::PlanBuilder,
    regions: Vec<gpulane::Region<RawBuffer>>,
    /// That of its first array.
    framework: Option<Framework>,
}

#[pyclass(frozen, module = "gpulane")]
pub struct PlanBuilder {
    worker: Native<gpulane::Worker>,
    /// Locked only with the GIL.
    draft: Native<Mutex<Option<Draft>>>,
}

impl PlanBuilder {
    fn take(&self) -> Result<Draft> {
        self.draft
            .lock()
            .take()
            .ok_or_else(|| invalid("the plan has been built, or another thread is adding to it"))
    }

    fn add<'py>(
        this: Bound<'py, Self>,
        (array, access): (&Bound<'_, PyAny>, Access),
        add: impl FnOnce(gpulane::PlanBuilder, Buffer) -> gpulane::PlanBuilder + Send,
    ) -> Result<Bound<'py, Self>> {
        let (py, worker) = (this.py(), &this.get().worker);
        let (array, framework) = Array::with_framework(array, access, None)?;
        let region = detached(py, || Result::Ok(worker.register(array.whole()?, Rights::NONE)?))?;
        let Draft { builder, mut regions, framework: first } = this.get().take()?;
        let builder = detached(py, || add(builder, array.select(region.as_slice())));
        regions.push(region);
        *this.get().draft.lock() = Some(Draft { builder, regions, framework: first.or(Some(framework)) });
        Ok(this)
    }
}

#[pymethods]
impl PlanBuilder {
    fn send<'py>(
        this: Bound<'py, Self>,
        endpoint: &Endpoint,
        tag: Natural,
        array: &Bound<'_, PyAny>,
    ) -> Result<Bound<'py, Self>> {
        Self::add(this, (array, Access::Read), |plan, buffer| plan.send(&endpoint.0, tag.0, buffer))
    }

    fn recv<'py>(
        this: Bound<'py, Self>,
        endpoint: &Endpoint,
        tag: Natural,
        array: &Bound<'_, PyAny>,
    ) -> Result<Bound<'py, Self>> {
        Self::add(this, (array, Access::Write), |plan, buffer| plan.recv(&endpoint.0, tag.0, buffer))
    }

    #[pyo3(signature = (endpoint, array, key, offset=Natural(0)))]
    fn put<'py>(
        this: Bound<'py, Self>,
        endpoint: &Endpoint,
        array: &Bound<'_, PyAny>,
        key: &RemoteKey,
        offset: Natural,
    ) -> Result<Bound<'py, Self>> {
        Self::add(this, (array, Access::Read), |plan, buffer| {
            plan.put(&endpoint.0, buffer, &key.0, offset.0 as usize)
        })
    }

    #[pyo3(signature = (endpoint, array, key, offset=Natural(0)))]
    fn get<'py>(
        this: Bound<'py, Self>,
        endpoint: &Endpoint,
        array: &Bound<'_, PyAny>,
        key: &RemoteKey,
        offset: Natural,
    ) -> Result<Bound<'py, Self>> {
        Self::add(this, (array, Access::Write), |plan, buffer| {
            plan.get(&endpoint.0, buffer, &key.0, offset.0 as usize)
        })
    }

    #[pyo3(signature = (timeout=None))]
    fn build(&self, py: Python<'_>, timeout: Option<f64>) -> Result<Plan> {
        let (timeout, Draft { builder, regions, framework }) =
            (timeout.map(seconds).transpose()?, self.take()?);
        let plan = detached(py, || timeout.into_iter().fold(builder, gpulane::PlanBuilder::timeout).build())?;
        Ok(Plan {
            plan: plan.into(),
            _regions: Mutex::new(regions).into(),
            framework: framework.unwrap_or(Framework::None),
            gpu: ordinal_of(self.worker.context()),
            is_ready: false.into(),
        })
    }
}

#[pyclass(frozen, module = "gpulane")]
pub struct Plan {
    plan: Native<gpulane::Plan>,
    _regions: Native<Mutex<Vec<gpulane::Region<RawBuffer>>>>,
    framework: Framework,
    gpu: Option<usize>,
    is_ready: AtomicBool,
}

#[pymethods]
impl Plan {
    #[staticmethod]
    fn builder(worker: &Worker) -> PlanBuilder {
        let draft =
            Draft { builder: gpulane::Plan::builder(&worker.0), regions: Vec::new(), framework: None };
        PlanBuilder { worker: worker.0.clone().into(), draft: Mutex::new(Some(draft)).into() }
    }

    #[pyo3(signature = (*, stream=None))]
    fn start(&self, py: Python<'_>, stream: Option<&Bound<'_, PyAny>>) -> Result<()> {
        if !self.is_ready.load(Relaxed) {
            // The library's first start would wait for the peers too, but deaf to Ctrl-C.
            self.wait(py, None)?;
            self.is_ready.store(true, Relaxed);
        }
        let stream = self.framework.stream(py, stream)?;
        detached(py, || match stream {
            Some(stream) => Ok(self.plan.start_on(&*stream.on(self.gpu)?)?),
            None => Ok(self.plan.start()?),
        })
    }

    fn test(&self, py: Python<'_>) -> Result<bool> {
        Ok(detached(py, || self.plan.test())?)
    }

    #[pyo3(signature = (timeout=None))]
    fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> Result<()> {
        wait_until(py, timeout, |slice| Ok(self.plan.test_for(slice)?))
    }

    fn status(&self) -> Result<()> {
        Ok(self.plan.status()?)
    }
}
