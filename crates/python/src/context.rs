//! Contexts and their settings.

use std::sync::OnceLock;

use gpulane::{ContextBuilder, Error, Key, Lane};
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::error::{Raised, Result, invalid};
use crate::stored::Address;
use crate::topology::{Gpu, Path, Topology};
use crate::waiting::{Native, detached, seconds};
use crate::worker::Worker;

/// The process that first opened a context.
static OPENED_IN: OnceLock<u32> = OnceLock::new();

pub fn note_process() {
    OPENED_IN.get_or_init(std::process::id);
}

/// For before a wait for a lock of the binding's own, which after a fork may belong to a thread that does not exist.
pub fn refuse_fork() -> Result<()> {
    if OPENED_IN.get().is_some_and(|&id| id != std::process::id()) {
        Err(Error::Forked.into())
    } else {
        Ok(())
    }
}

pub fn ordinal_of(context: &gpulane::Context) -> Option<usize> {
    context.gpu()?.cuda_ordinal()
}

fn set(builder: ContextBuilder, name: &str, value: &Bound<'_, PyAny>) -> Result<ContextBuilder> {
    macro_rules! settings {
        ($($plain:ident)*; $($time:ident)*) => {
            match name {
                $(stringify!($plain) => builder.$plain(value.extract()?),)*
                $(stringify!($time) => builder.$time(seconds(value.extract()?)?),)*
                "key" => builder.key(Key::from_bytes(value.extract::<&[u8]>().map_err(PyErr::from)?)?),
                "lanes" => {
                    let lanes = value.extract::<Vec<String>>()?.into_iter().map(|lane| lane.parse());
                    builder.lanes(lanes.collect::<gpulane::Result<Vec<Lane>>>()?)
                }
                _ => return Err(invalid(format!("there is no setting named {name:?}"))),
            }
        };
    }
    Ok(settings!(
        arena_limit bounce_threshold cma copy_engines_only device_staging eager_limit enable_peer_access host_staging
        import_cache progress_thread receive_window resident_kernel ring share_pool strict;
        connect_timeout keep_alive spin stream_timeout team_timeout
    ))
}

#[pyclass(frozen, module = "gpulane")]
pub struct Context(pub Native<gpulane::Context>);

#[pymethods]
impl Context {
    #[new]
    #[pyo3(signature = (cuda_ordinal=None, **settings))]
    fn new(
        py: Python<'_>,
        cuda_ordinal: Option<crate::integers::Natural>,
        settings: Option<&Bound<'_, PyDict>>,
    ) -> Result<Self> {
        let mut builder = gpulane::Context::builder();
        for (name, value) in settings.into_iter().flatten() {
            let blame = |error: Raised| error.blame(&format!("a value for {name}"), &value);
            builder = match name.extract::<String>()?.as_str() {
                "socket_dir" => builder
                    .socket_dir(value.extract::<std::path::PathBuf>().map_err(|error| blame(error.into()))?),
                name => set(builder, name, &value).map_err(blame)?,
            };
        }
        note_process();
        let open = || cuda_ordinal.map_or_else(|| builder.host(), |ordinal| builder.open(ordinal.0 as usize));
        Ok(Self(detached(py, open)?.into()))
    }

    #[getter]
    fn gpu(&self) -> Option<Gpu> {
        self.0.gpu().cloned().map(Gpu)
    }

    #[getter]
    fn topology(&self) -> Topology {
        Topology(self.0.topology().clone())
    }

    #[getter]
    fn has_key(&self) -> bool {
        self.0.has_key()
    }

    fn worker(&self, py: Python<'_>) -> Result<Worker> {
        Ok(Worker(detached(py, || self.0.worker())?.into()))
    }

    fn path_to(&self, py: Python<'_>, address: &Address) -> Result<Path> {
        Ok(Path(detached(py, || self.0.path_to(&address.0))?))
    }

    fn __repr__(&self) -> String {
        format!("<gpulane.Context of {}>", self.0.gpu().map_or("the host".into(), ToString::to_string))
    }
}
