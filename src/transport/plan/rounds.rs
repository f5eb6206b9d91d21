//! A thread that calls some functions in rounds, and exists only while there are any.

use std::time::Duration;

use parking_lot::{Mutex, RwLockReadGuard};

use crate::{Error, Result, process};

/// A tenth of the time within which a dead peer is to be reported.
pub const PERIOD: Duration = Duration::from_millis(10);

/// It calls neither the driver nor a worker, so nothing can keep it from releasing a stream.
pub static WATCHDOG: Rounds = Rounds::new("gpulane-deadline", process::watching);

/// What the thread holds during its visits, so that it can be stopped between them.
type Permit = fn() -> RwLockReadGuard<'static, ()>;
type Visit = Box<dyn FnMut() -> bool + Send>;

pub struct Rounds {
    name: &'static str,
    permit: Permit,
    /// Those that the thread has yet to take. `None` while there is no thread.
    new: Mutex<Option<Vec<Visit>>>,
}

impl Rounds {
    pub const fn new(name: &'static str, permit: Permit) -> Self {
        Self { name, permit, new: Mutex::new(None) }
    }

    /// Calls `visit` every [`PERIOD`] until it returns false.
    pub fn add(&'static self, visit: impl FnMut() -> bool + Send + 'static) -> Result<()> {
        let mut new = self.new.lock();
        if new.is_none() {
            let thread = std::thread::Builder::new().name(self.name.into());
            thread.spawn(|| self.run()).map_err(|cause| Error::io("start a plan's thread", cause))?;
        }
        new.get_or_insert_default().push(Box::new(visit));
        Ok(())
    }

    fn run(&self) {
        let mut visits = Vec::new();
        loop {
            std::thread::sleep(PERIOD);
            let mut new = self.new.lock();
            visits.append(new.get_or_insert_default());
            if visits.is_empty() {
                return *new = None;
            }
            drop(new);
            let _permit = (self.permit)();
            visits.retain_mut(|visit| visit());
        }
    }
}
