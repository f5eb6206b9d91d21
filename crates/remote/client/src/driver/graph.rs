//! Capture, graphs and user objects. A graph is captured and kept on the server.

use std::collections::BTreeMap;
use std::sync::Arc;

use gpulane_abi::error::{Error, Result, ensure};
use gpulane_abi::pointers::Out;
use gpulane_remote_protocol::kind::EXECUTABLE;
use parking_lot::Mutex;

use super::stream::HostFunction;
use crate::arguments::{Executable, Graph, New, OutBytes};
use crate::errands::{self, Task};
use crate::streams::Stream;
use crate::{calls, capture, handles, link, report};

struct UserObject(unsafe extern "C" fn(usize), usize);

impl Drop for UserObject {
    fn drop(&mut self) {
        let Self(destroy, data) = *self;
        // SAFETY: the program gave it to be called so, on a thread of the driver's.
        let _ = link::spawn("gpulane-host", move || unsafe { destroy(data) });
    }
}

/// Each with the references that the program owns.
static USER_OBJECTS: Mutex<BTreeMap<u64, (Arc<UserObject>, u32)>> = Mutex::new(BTreeMap::new());

fn change_references(handle: u64, change: i64) -> Result<Arc<UserObject>> {
    let mut objects = USER_OBJECTS.lock();
    let (object, count) = objects.get_mut(&handle).ok_or(Error::INVALID_VALUE)?;
    *count = (i64::from(*count) + change).try_into().map_err(|_| Error::INVALID_VALUE)?;
    let (object, is_last) = (object.clone(), *count == 0);
    is_last.then(|| objects.remove(&handle));
    Ok(object)
}

driver! {
    fn cuStreamBeginCapture_v2[ptsz](stream: Stream, mode: u32) {
        capture::begin(stream.resolve()?, mode)
    }

    fn cuStreamEndCapture[ptsz](stream: Stream, graph: Out<u64>) {
        capture::end(stream.resolve()?, graph)
    }

    fn cuThreadExchangeStreamCaptureMode(mode: Out<u32>) {
        // SAFETY: this argument also brings the new mode in.
        mode.set(capture::exchange_mode(unsafe { mode.get() }?)?)
    }

    fn cuStreamIsCapturing[ptsz](stream: Stream, status: Out<u32>) {
        status.set(stream.resolve()?.capture()?[0] as u32)
    }

    fn cuStreamGetCaptureInfo[ptsz](stream: Stream, status: Out<u32>, id: Out<u64>) {
        let [state, capture] = stream.resolve()?.capture()?;
        id.set_optional(capture);
        status.set(state as u32)
    }

    fn cuStreamGetCaptureInfo_v2[ptsz](
        stream: Stream,
        status: Out<u32>,
        id: Out<u64>,
        graph: Out<u64>,
        nodes: Out<u64>,
        count: Out<usize>,
    ) {
        if !(graph.is_null() && nodes.is_null() && count.is_null()) && stream.resolve()?.is_capturing()? {
            return Err(report::unsupported("looking into a graph during its capture"));
        }
        [graph, nodes].iter().for_each(|place| place.set_optional(0));
        count.set_optional(0);
        cuStreamGetCaptureInfo(stream, status, id)
    }

    fn cuStreamGetCaptureInfo_v3[ptsz](
        stream: Stream,
        status: Out<u32>,
        id: Out<u64>,
        graph: Out<u64>,
        nodes: Out<u64>,
        _edges: usize,
        count: Out<usize>,
    ) {
        cuStreamGetCaptureInfo_v2(stream, status, id, graph, nodes, count)
    }

    fn cuGraphInstantiateWithFlags(executable: New<EXECUTABLE>, graph: Graph, flags: u64) {
        capture::forbid()
            .and_then(|()| calls::cuGraphInstantiateWithFlags(executable, graph, flags))
            .map(drop)
    }

    fn cuGraphExecUpdate_v2(executable: Executable, graph: Graph, outcome: Out<[u64; 3]>) {
        // `CUgraphExecUpdateResultInfo`. The nodes in it are the server's, so a failure is told only as a failure.
        let updated = calls::cuGraphExecUpdate_v2(executable, graph, OutBytes([0; 24].as_mut_ptr()));
        outcome.set_optional([updated.is_err().into(), 0, 0]);
        updated.map(drop)
    }

    fn cuUserObjectCreate(place: Out<u64>, data: usize, destroy: HostFunction, count: u32, flags: u32) {
        let destroy = destroy.filter(|_| count > 0 && flags == 1).ok_or(Error::INVALID_VALUE)?;
        let handle = handles::fresh();
        place
            .set(handle)
            .map(|()| _ = USER_OBJECTS.lock().insert(handle, (Arc::new(UserObject(destroy, data)), count)))
    }

    fn cuUserObjectRetain(handle: u64, count: u32) {
        change_references(handle, count.into()).map(drop)
    }

    fn cuUserObjectRelease(handle: u64, count: u32) {
        change_references(handle, -i64::from(count)).map(drop)
    }

    fn cuGraphRetainUserObject(graph: Graph, handle: u64, count: u32, moves: u32) {
        let context = graph.context()?;
        ensure(count > 0 && moves <= 1, Error::INVALID_VALUE)?;
        let task = Task::Keep(change_references(handle, -i64::from(count * moves))?);
        errands::add(context, task, |id| calls::keep_with_graph(graph, id)).map(drop)
    }
}
