//! A program's twins, and counters and faults for tests. A real driver has none of these functions.

use std::sync::atomic::Ordering::SeqCst;

use super::host::{PINNED_LIMIT, pinned_bytes};
use crate::abi::{Out, Text};
use crate::entry::Probe;
use crate::error::{Error, Result, ensure};
use crate::kernels::program::{ProgramTwin, Run};
use crate::memory::{LOSE_POOL_WRITES, Region};
use crate::stream::DELAY_NS;

/// The probes of a function in all its versions: `cuMemAlloc` also means `cuMemAlloc_v2`.
fn probes(name: &Text) -> Result<Vec<&'static Probe>> {
    let name = name.get()?;
    let versions =
        ["", "_v2", "_v3", "_v4"].iter().filter_map(|suffix| super::find(&format!("{name}{suffix}")));
    let probes: Vec<_> = versions.map(|entry| &entry.probe).collect();
    ensure(!probes.is_empty(), Error::NOT_FOUND).map(|()| probes)
}

api! {
    fn gpulaneSimAddTwin(name: Text, run: Run, twin: usize) {
        name.get().map(|name| ProgramTwin(run, twin).add(name))
    }

    fn gpulaneSimCallCount(name: Text, count: Out<u64>) {
        count.set(probes(&name)?.iter().map(|probe| probe.calls()).sum())
    }

    fn gpulaneSimFailCalls(name: Text, skip: u64, count: u64, code: u32) {
        ensure(code != 0, Error::INVALID_VALUE)?;
        probes(&name)?.iter().for_each(|probe| probe.fail(skip, count, code));
        Ok(())
    }

    fn gpulaneSimRaiseStickyError(device: i32, code: u32) |driver| {
        let gpu = driver.device(device)?.gpu;
        let contexts =
            driver.contexts.all().into_iter().filter(|context| context.gpu == gpu && context.is_active());
        ensure(contexts.inspect(|context| context.fault(Error(code))).count() > 0, Error::INVALID_CONTEXT)
    }

    fn gpulaneSimLosePeerWrites(from: i32, to: i32, lose: i32) |driver| {
        driver.ledger.set_loses_writes(driver.device(from)?.gpu, driver.device(to)?.gpu, lose != 0);
        Ok(())
    }

    fn gpulaneSimLosePoolWrites() {
        LOSE_POOL_WRITES.store(true, SeqCst);
        Ok(())
    }

    fn gpulaneSimOpenImports(count: Out<u64>) |driver| {
        count.set(driver.space.select(Region::is_import).len() as u64)
    }

    fn gpulaneSimPinnedBytes(bytes: Out<u64>) |driver| {
        bytes.set(pinned_bytes(driver))
    }

    fn gpulaneSimLimitPinnedBytes(bytes: u64) {
        PINNED_LIMIT.store(bytes, SeqCst);
        Ok(())
    }

    fn gpulaneSimDelayStreams(nanoseconds: u64) {
        DELAY_NS.store(nanoseconds, SeqCst);
        Ok(())
    }
}
