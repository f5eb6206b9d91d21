//! What streams need of this process: to write a download, to read an upload late, or to run a function.
//!
//! Each holds addresses that the program gave, and that CUDA's rules have it keep valid until the stream is done.

use std::collections::BTreeMap;
use std::sync::Arc;

use gpulane_abi::error::{Error, Result, ensure};
use gpulane_remote_protocol::wire::Rows;
use parking_lot::Mutex;

use crate::context::Context;
use crate::link::{self, Link};

#[derive(Clone)]
pub enum Task {
    Write(Rows),
    Read(Rows),
    /// Writes the first bytes of this value, and holds no stream up.
    Store(Rows, u64),
    /// It is told how the stream has fared. With `true`, it also runs if that has failed.
    Run(Arc<dyn Fn(u32) + Send + Sync>, bool),
    /// A graph's share of a user object.
    Keep(#[allow(dead_code)] Arc<dyn Send + Sync>),
}

struct Errands {
    last: u32,
    all: BTreeMap<u32, (&'static Context, Task)>,
}

static ERRANDS: Mutex<Errands> = Mutex::new(Errands { last: 0, all: BTreeMap::new() });

/// Lists an errand for `queue` to send, and gives its id.
pub fn add<T>(context: &'static Context, task: Task, queue: impl FnOnce(u32) -> Result<T>) -> Result<u32> {
    let mut errands = ERRANDS.lock();
    let mut id = errands.last.wrapping_add(1);
    // A graph's may outlast four billion others.
    while errands.all.contains_key(&id) {
        id = id.wrapping_add(1);
    }
    errands.last = id;
    errands.all.insert(id, (context, task));
    drop(errands);
    queue(id).map(|_| id).inspect_err(|_| forget(&[id]))
}

pub fn forget(ids: &[u32]) {
    let mut errands = ERRANDS.lock();
    ids.iter().for_each(|id| _ = errands.all.remove(id));
}

/// Ends the errands of contexts whose streams will not come to them.
pub fn fail(chosen: impl Fn(&Context) -> bool, error: Error) {
    ERRANDS.lock().all.retain(|_, (context, task)| {
        if let (true, Task::Run(function, true)) = (chosen(context), task.clone()) {
            let _ = link::spawn("gpulane-host", move || function(error.0));
        }
        !chosen(context)
    });
}

fn overlap(a: &Rows, b: &Rows) -> bool {
    a.address < b.address + b.extent() as u64 && b.address < a.address + a.extent() as u64
}

/// Whether a stream has yet to run code of the program's, which may do anything and take any time.
pub fn has_function() -> bool {
    ERRANDS.lock().all.values().any(|(_, task)| matches!(task, Task::Run(..)))
}

/// Whether a stream has yet to write some of these bytes.
pub fn will_write(rows: &Rows) -> bool {
    let writes =
        |task: &Task| matches!(task, Task::Write(target) | Task::Store(target, _) if overlap(target, rows));
    ERRANDS.lock().all.values().any(|(_, task)| writes(task))
}

impl Task {
    fn copies(&self, rows: &Rows) -> bool {
        matches!(self, Self::Write(used) | Self::Read(used) | Self::Store(used, _) if overlap(used, rows))
    }
}

pub fn will_copy(rows: &Rows) -> bool {
    ERRANDS.lock().all.values().any(|(_, task)| task.copies(rows))
}

/// The contexts whose streams may yet use these bytes.
pub fn users(rows: &Rows) -> Vec<&'static Context> {
    let mut users = Vec::new();
    for (context, task) in ERRANDS.lock().all.values() {
        let uses = task.copies(rows) || matches!(task, Task::Run(..));
        users.extend((uses && !users.contains(context)).then_some(*context));
    }
    users
}

/// Appends the rows' bytes.
///
/// # Safety
/// They are readable memory of this process.
pub unsafe fn gather(rows: Rows, bytes: &mut Vec<u8>) {
    // SAFETY: the caller's promise.
    rows.starts()
        .for_each(|row| bytes.extend_from_slice(unsafe { std::slice::from_raw_parts(row as _, rows.width) }));
}

/// # Safety
/// The rows are writable memory of this process.
pub unsafe fn scatter(rows: Rows, bytes: &[u8]) {
    for (row, bytes) in rows.starts().zip(bytes.chunks(rows.width)) {
        // SAFETY: the caller's promise, and no chunk is wider than a row.
        unsafe { (row as *mut u8).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
    }
}

/// It writes under the lock, so an errand that has been forgotten writes nothing.
pub fn deliver(link: &Link, id: u32, bytes: &[u8]) -> Result {
    match ERRANDS.lock().all.get(&id).filter(|(context, _)| context.device.link.index == link.index) {
        Some((_, Task::Write(rows))) => {
            ensure(bytes.len() == rows.bytes(), Error::INVALID_VALUE)?;
            // SAFETY: see the module.
            unsafe { scatter(*rows, bytes) }
        }
        // SAFETY: see the module.
        Some((_, Task::Store(word, value))) => unsafe { scatter(*word, &value.to_le_bytes()) },
        _ => {}
    }
    Ok(())
}

/// On a thread of its own, as the reading thread must not wait.
pub fn run(link: &'static Link, id: u32, ticket: u32) -> Result {
    let (mut bytes, mut function, mut errands) = (Vec::new(), None, ERRANDS.lock());
    match errands.all.get_mut(&id).filter(|(context, _)| context.device.link.index == link.index) {
        // SAFETY: see the module.
        Some((_, Task::Read(rows))) => unsafe { gather(*rows, &mut bytes) },
        Some((_, Task::Run(theirs, even_on_failure))) => {
            (function, *even_on_failure) = (Some(theirs.clone()), false)
        }
        _ => {}
    }
    drop(errands);
    Ok(link::spawn("gpulane-host", move || {
        function.inspect(|function| function(0));
        // A stream that asks by itself does so once. A host function's errand is released by the session.
        (ticket == 0).then(|| forget(&[id]));
        link.answer(id, ticket, &bytes);
    })?)
}
