//! Copies of every direction.

use std::sync::atomic::Ordering::Relaxed;

use gpulane_abi::error::{Error, Result, ensure};
use gpulane_remote_protocol::wire::{CHUNK, HELD_CHUNK, Reader, Rows};

use crate::arguments::{On, Via};
use crate::context::Context;
use crate::errands::{self, Task};
use crate::memory::{self, Claim, Place};
use crate::streams::Queue;
use crate::{calls, handles};

/// One side of a copy, and what the caller says that it is.
pub type Side = (Rows, Claim);

/// Cuts a copy into parts of one call each: several rows, or a piece of one.
fn parts(to: Rows, from: Rows, is_held: bool) -> impl Iterator<Item = [Rows; 2]> {
    let chunk = if is_held { HELD_CHUNK } else { CHUNK };
    let rows_at_once = (chunk / to.width).max(1);
    (0..to.height).step_by(rows_at_once).flat_map(move |row| {
        (0..to.width).step_by(chunk).map(move |column| {
            let (width, height) = (chunk.min(to.width - column), rows_at_once.min(to.height - row));
            [to, from].map(|side| Rows {
                address: side.address + (row * side.pitch + column) as u64,
                width,
                height,
                ..side
            })
        })
    })
}

/// The stream, if it is on one of these GPUs. Otherwise that is waited for, and the first one's
/// legacy stream takes its place.
pub fn stream_for(stream: Queue, owners: &[&'static Context]) -> Result<Queue> {
    if owners.iter().any(|owner| owner.device.ordinal == stream.context.device.ordinal) {
        owners.iter().for_each(|owner| owner.admit(stream.context));
        return Ok(stream);
    }
    stream.refuse_capture("work on the memory of another GPU than the stream's")?;
    stream.synchronize().map(|()| Queue::legacy(owners[0]))
}

/// Whether the stream may be waiting for the program, in a host function or for a word.
fn may_be_held(stream: Queue) -> bool {
    stream.context.device.link.has_gates.load(Relaxed) || errands::has_function()
}

/// With `in_order`, the source must be read when the stream comes to the copy. That is the same as now, unless a stream
/// may change it, or the program may while it holds one.
fn upload(stream: Queue, to: Rows, from: Rows, in_order: bool) -> Result {
    let is_held = may_be_held(stream);
    let is_late = stream.is_capturing()? || (in_order && (is_held || errands::will_write(&from)));
    let mut packed = Vec::new();
    parts(to, from, is_held).try_for_each(|[to, from]| {
        if is_late {
            return errands::add(stream.context, Task::Read(from), |id| calls::fetch(stream.stream, to, id))
                .map(drop);
        }
        // SAFETY: the caller of the copy vouches for its source.
        let bytes = unsafe {
            if from.extent() == from.bytes() {
                std::slice::from_raw_parts(from.address as *const u8, from.bytes())
            } else {
                packed.clear();
                errands::gather(from, &mut packed);
                &packed
            }
        };
        calls::upload(stream.stream, to, bytes).map(drop)
    })
}

fn download(stream: Queue, to: Rows, from: Rows, waits: bool) -> Result {
    let (mut ids, is_held) = (Vec::new(), may_be_held(stream));
    let queued = parts(to, from, is_held).try_for_each(|[to, from]| {
        errands::add(stream.context, Task::Write(to), |id| calls::download(stream.stream, from, id))
            .map(|id| ids.push(id))
    });
    let outcome = queued.and_then(|()| if waits { stream.synchronize() } else { Ok(()) });
    // The program may now free the destination.
    outcome.inspect_err(|_| errands::forget(&ids))
}

/// It returns when the bytes have arrived. They go from one session to the other.
fn cross(to: Rows, target: &'static Context, from: Rows, source: &'static Context) -> Result {
    let (id, link) = (handles::fresh(), source.device.link);
    let reply = calls::expose(On(source), id, from)?;
    let pulled =
        calls::pull(On(target), link.index, &link.address, Reader(&reply).bytes()?, to, from.pitch as u64);
    pulled.and(calls::conceal(Via(link), id)).map(drop)
}

/// With `is_blocking`, as CUDA's copies without `Async`.
pub fn copy((to, target): Side, (from, source): Side, stream: Queue, is_blocking: bool) -> Result {
    stream.context.check()?;
    if to.bytes() == 0 {
        return Ok(());
    }
    ensure(to.is_valid() && from.is_valid(), Error::INVALID_VALUE)?;
    let finish = |used: Queue, waits| if waits || used != stream { used.synchronize() } else { Ok(()) };
    match (memory::locate(to, target)?, memory::locate(from, source)?) {
        (Place::Device(target), Place::Device(source)) => {
            // CUDA orders such a copy with the default streams of both GPUs.
            let joins = is_blocking && target.device.ordinal != source.device.ordinal;
            if joins {
                [target, source].into_iter().try_for_each(|context| Queue::legacy(context).synchronize())?;
            }
            if target.device.shares_server_with(source.device) {
                let used = stream_for(stream, &[source, target])?;
                return calls::copy(used.stream, to, from).and_then(|_| finish(used, joins));
            }
            stream.refuse_capture("a copy between two servers")?;
            stream.synchronize().and_then(|()| cross(to, target, from, source))
        }
        (Place::Device(target), source) => {
            let used = stream_for(stream, &[target])?;
            upload(used, to, from, source == Place::Pinned || is_blocking)
                .and_then(|()| finish(used, is_blocking))
        }
        (target, Place::Device(source)) => {
            let used = stream_for(stream, &[source])?;
            let must_wait = target == Place::Pageable && !used.is_capturing()?;
            download(used, to, from, is_blocking || must_wait || used != stream)
        }
        _ => {
            stream.refuse_capture("a copy from the host to the host")?;
            stream.synchronize()?;
            // SAFETY: the caller of the copy vouches for both sides.
            let copy_row =
                |(row, source): (u64, u64)| unsafe { (row as *mut u8).copy_from(source as _, to.width) };
            to.starts().zip(from.starts()).for_each(copy_row);
            Ok(())
        }
    }
}
