//! Keeps the threads that move transfers out of the driver calls that wait for the program's copies.
//!
//! Making an event or a stream, `cuMemAlloc`, `cuMemHostAlloc` and `cuMemHostRegister` wait until no thread is inside a copy of
//! pageable memory (seen with driver 580). Such a copy waits for its stream, which may be waiting for a transfer. So a transfer
//! either makes the call on another thread and can do without the result, or takes from the [reserve](super::reserve).
//! A call that is blocked in this way holds up no launch.

use std::sync::mpsc::{RecvTimeoutError, sync_channel};
use std::thread::{Builder, JoinHandle};
use std::time::Duration;

use parking_lot::Mutex;

use super::device::Device;
use super::per_device::PerDevice;
use super::reclaim;
use crate::process;

/// Far more than any of the calls takes when it is not blocked.
const PATIENCE: Duration = Duration::from_millis(200);

/// The threads whose calls have been given up.
static OVERDUE: PerDevice<Mutex<Vec<JoinHandle<()>>>> = PerDevice::new();

impl Device {
    /// Whether a call that was [given up](Self::unless_blocked) has yet to return.
    pub fn is_blocked(&self) -> bool {
        let mut overdue = OVERDUE.of(self).lock();
        overdue.retain(|thread| !thread.is_finished());
        !overdue.is_empty()
    }

    /// The result of `call`, or `None` if it takes long while a user's stream waits.
    ///
    /// It then goes on, and its result is dropped. So it should store what it makes, or each step of a loop may wait anew.
    pub fn unless_blocked<T: Send + 'static>(&self, call: impl FnOnce() -> T + Send + 'static) -> Option<T> {
        if self.is_blocked() {
            return None;
        }
        let (sender, result) = sync_channel(1);
        let work = move || {
            let _running = process::running();
            drop(sender.send(call()));
        };
        let thread = Builder::new().name("gpulane-alloc".into()).spawn(work).ok()?;
        loop {
            match result.recv_timeout(PATIENCE) {
                Err(RecvTimeoutError::Timeout) if reclaim::holds_a_stream() || process::is_exiting() => break,
                Err(RecvTimeoutError::Timeout) => {}
                ended => return ended.ok(),
            }
        }
        OVERDUE.of(self).lock().push(thread);
        None
    }
}
