//! Instantiating and launching graphs, and user objects.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::abi::{Handle, Out};
use crate::driver::Driver;
use crate::error::{Error, Result, ensure};
use crate::graph::{Contents, UserObject};
use crate::stream::{Capture, Marker};

/// `CU_USER_OBJECT_NO_DESTRUCTOR_SYNC` and `CU_GRAPH_USER_OBJECT_MOVE`.
const NO_DESTRUCTOR_SYNC: u32 = 1;
const MOVE: u32 = 1;

/// An instantiated graph. Its launches follow each other, whatever their streams.
pub struct Executable {
    contents: Contents,
    last_launch: Mutex<Option<Marker>>,
}

/// A user object, with the references that the program owns.
pub type Owned = Arc<Mutex<(Arc<UserObject>, u32)>>;

fn launch(driver: &Driver, executable: Handle, stream: Handle) -> Result {
    let (executable, stream) = (driver.executables.get(executable)?, driver.stream_for_work(stream)?);
    ensure(stream.capture() == Capture::None, Error::STREAM_CAPTURE_UNSUPPORTED)?;
    let mut last = executable.last_launch.lock();
    last.take().map_or(Ok(()), |marker| stream.follow(marker))?;
    executable.contents.nodes.iter().cloned().try_for_each(|node| stream.submit(move || node()).map(drop))?;
    let objects = executable.contents.objects.clone();
    *last = Some(stream.submit_once(move || {
        drop(objects);
        Ok(())
    })?);
    Ok(())
}

fn release(driver: &Driver, object: Handle, count: u32) -> Result {
    let owned = driver.user_objects.get(object)?;
    let left = &mut owned.lock().1;
    *left = left.checked_sub(count).ok_or(Error::INVALID_VALUE)?;
    if *left == 0 { driver.user_objects.remove(object).map(drop) } else { Ok(()) }
}

api! {
    fn cuGraphDestroy(graph: Handle) |driver| {
        // An event that was recorded in the capture still knows the graph.
        driver.graphs.remove(graph).map(|graph| *graph.contents.lock() = Contents::default())
    }

    fn cuGraphInstantiateWithFlags(out: Out<Handle>, graph: Handle, _flags: u64) |driver| {
        let graph = driver.graphs.get(graph)?;
        ensure(graph.is_whole(), Error::NOT_SUPPORTED)?;
        // Driver 580 does so at times.
        driver.current().into_iter().filter(|context| context.queues.is_any_held()).for_each(|context| context.stop_and_drain());
        let executable = Executable { contents: graph.contents.lock().clone(), last_launch: Mutex::default() };
        out.set_with(|| Ok(driver.executables.add(Arc::new(executable))))
    }

    fn cuGraphExecDestroy(executable: Handle) |driver| {
        driver.executables.remove(executable).map(drop)
    }

    fn cuGraphLaunch | cuGraphLaunch_ptsz(executable: Handle, stream: Handle) |driver| {
        launch(driver, executable, stream)
    }

    fn cuGraphUpload | cuGraphUpload_ptsz(executable: Handle, stream: Handle) |driver| {
        driver.executables.get(executable).and(driver.stream(stream)).map(drop)
    }

    fn cuUserObjectCreate(
        out: Out<Handle>, data: usize, destroy: Option<unsafe extern "C" fn(usize)>, count: u32, flags: u32,
    ) |driver| {
        let destroy = destroy.filter(|_| count > 0 && flags == NO_DESTRUCTOR_SYNC).ok_or(Error::INVALID_VALUE)?;
        let owned = || Arc::new(Mutex::new((Arc::new(UserObject { destroy, data }), count)));
        out.set_with(|| Ok(driver.user_objects.add(owned())))
    }

    fn cuUserObjectRelease(object: Handle, count: u32) |driver| {
        release(driver, object, count)
    }

    fn cuGraphRetainUserObject(graph: Handle, object: Handle, count: u32, flags: u32) |driver| {
        ensure(count > 0 && flags <= MOVE, Error::INVALID_VALUE)?;
        let (graph, kept) = (driver.graphs.get(graph)?, driver.user_objects.get(object)?.lock().0.clone());
        graph.contents.lock().objects.push(kept);
        if flags == MOVE { release(driver, object, count) } else { Ok(()) }
    }
}
