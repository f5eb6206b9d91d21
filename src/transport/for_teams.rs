//! What teams use of the transport, besides its public calls.

use std::sync::Arc;

pub(crate) use super::config::{Config, deadline_after};
pub(crate) use super::listener::resolve;
pub(crate) use super::plan::{PERIOD, WATCHDOG};
pub(crate) use super::protocol::VERSION;
pub(crate) use super::runtime::YIELD_AFTER;
use super::runtime::progress_thread;
pub(crate) use super::runtime::progress_thread::{Service, next_look};
use super::signal::Signal;
use super::{Context, Endpoint, Worker};
use crate::cuda::Device;

/// Has the progress thread look at its services now.
pub(crate) struct Kick(Arc<Signal>);

impl Kick {
    pub fn now(&self) {
        self.0.kick();
    }
}

impl Context {
    pub(crate) fn config(&self) -> &Config {
        &self.info.config
    }
}

impl Worker {
    /// Has the progress thread poll `service` until that ends.
    pub(crate) fn serve(&self, service: Arc<dyn Service>) {
        progress_thread::serve(self.shared(), service);
    }

    pub(crate) fn kick(&self) -> Kick {
        Kick(self.shared().signal.clone())
    }

    /// As [`progress`](Self::progress), but leaves it alone if another thread is at it.
    pub(crate) fn help(&self) -> bool {
        self.shared().help_siblings() | self.shared().help()
    }
}

impl Endpoint {
    /// Makes the test copies that the first transfer of this GPU's memory would. They may wait for every stream.
    pub(crate) fn prepare_for(&self, device: &'static Device) {
        let tests = self.worker().shared().lock().first_test_copies(self.conn(), device);
        // If a test fails here, the transfer makes it again and reports the failure.
        tests.into_iter().for_each(|test| drop(test.run()));
    }

    /// Gives what cuts the peer off from the memory that it was offered. That takes no lock and makes no driver call.
    pub(crate) fn revoker(&self) -> Box<dyn Fn() + Send + Sync> {
        let epoch = self.worker().shared().lock().epoch(self.conn());
        Box::new(move || epoch.iter().for_each(|epoch| _ = epoch.close()))
    }

    /// Says which of the two processes does the copies on a GPU that both use.
    pub(crate) fn appoint_copy_leader(&self, is_ours: bool) {
        self.worker().shared().lock().appoint_copy_leader(self.conn(), is_ours);
    }
}
