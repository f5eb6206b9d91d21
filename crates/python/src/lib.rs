//! `gpulane._native`, the native module of the Python package. It uses only the library's public API.
//!
//! python/gpulane/_native.pyi has each call's types and meaning.

mod array;
mod batch;
mod context;
mod deferred;
mod endpoint;
mod error;
mod integers;
mod messages;
mod plan;
mod region;
mod request;
mod stored;
mod stream;
mod team;
mod topology;
mod waiting;
mod worker;

#[pyo3::pymodule(name = "_native")]
mod native {
    #[pymodule_export]
    use crate::{
        array::RawBuffer,
        batch::{Batch, BlockTable, Blocks},
        context::Context,
        deferred::prepare_for_exit,
        endpoint::Endpoint,
        messages::Received,
        plan::{Plan, PlanBuilder},
        region::Region,
        request::{Request, next_woken},
        stored::{Address, Metadata, RemoteKey},
        team::Team,
        topology::{Estimate, Gpu, Pair, Path, Topology},
        worker::{Listener, Worker},
    };

    #[pymodule_init]
    fn init(_module: &pyo3::Bound<'_, pyo3::types::PyModule>) -> pyo3::PyResult<()> {
        crate::deferred::log_warnings();
        Ok(())
    }

    #[pymodule_export]
    #[allow(non_upper_case_globals, reason = "it is Python's name")]
    const __version__: &str = env!("CARGO_PKG_VERSION");
}
