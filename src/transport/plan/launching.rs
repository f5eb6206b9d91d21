//! A plan of windows whose starts are another of gpulane's kernels, as a team's are.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use super::Plan;
use crate::cuda::plan_abi::RawHandle;
use crate::cuda::{PooledEvent, Stream};
use crate::memory::RegionHold;
use crate::{Error, Result};

impl Plan {
    /// Has `launch` queue a start, on `stream` or else on the plan's own. Unless that is captured, it gives the start's end.
    pub(crate) fn launch(
        &self,
        stream: Option<Stream>,
        launch: impl FnOnce(Stream, &RawHandle) -> Result<()>,
    ) -> Result<Option<Arc<PooledEvent>>> {
        let live = self.live()?;
        let mut owned = live.for_use()?;
        let stream = stream.map_or_else(|| owned.own_stream(), Ok)?;
        owned.uses.start(stream, false, || launch(stream, &live.launches.handle))?;
        Ok(owned.uses.last_start())
    }

    /// Ends its kernels' waits, now and later, as if every window's peer were lost.
    pub(crate) fn give_up_waiting(&self, error: &Error) {
        if let Ok(live) = self.live() {
            (0..live.launches.handle.count as usize)
                .for_each(|window| live.board.set_gone(window, error.clone()));
        }
    }

    /// Fails it, and keeps every kernel that has yet to begin from doing anything.
    pub(crate) fn stop_now(&self, error: Error) {
        let Ok(live) = self.live() else { return };
        live.board.fail(error);
        let code = live.board.words().failed.load(SeqCst);
        // SAFETY: the state begins with `failed`, and lasts until the plan is dropped.
        if let Err(error) = unsafe { live.device.write_now(live.launches.handle.state, &code.to_ne_bytes()) }
        {
            tracing::debug!(%error, "cannot stop a plan on its GPU");
        }
    }

    /// Ends the plan, and drops `memory` once none of its kernels can touch that.
    pub(crate) fn end_to_release(&self, memory: RegionHold) {
        if let Some(borrowed) = self.live().ok().and_then(|live| live.borrowed.upgrade()) {
            borrowed.keep(memory, true);
        }
    }
}
