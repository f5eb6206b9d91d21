//! Graphs: the work that a capture has recorded, and the user objects that it keeps.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use parking_lot::Mutex;

use crate::abi::Handle;
use crate::entry::ON_STREAM_THREAD;
use crate::error::Result;

/// Work that can run any number of times. An error becomes the context's sticky error.
pub type Node = Arc<dyn Fn() -> Result + Send + Sync>;

/// Calls its destructor when the last graph, launch or handle lets go of it.
pub struct UserObject {
    pub destroy: unsafe extern "C" fn(usize),
    pub data: usize,
}

impl Drop for UserObject {
    /// As in the real driver, it runs on a thread that may not call CUDA.
    fn drop(&mut self) {
        let (destroy, data) = (self.destroy, self.data);
        std::thread::spawn(move || {
            ON_STREAM_THREAD.set(true);
            // SAFETY: the program gave this function and its argument to be called once.
            unsafe { destroy(data) }
        });
    }
}

/// The nodes are in the order of their capture, which respects every dependency among them.
#[derive(Clone, Default)]
pub struct Contents {
    pub nodes: Vec<Node>,
    pub objects: Vec<Arc<UserObject>>,
}

pub struct Graph {
    pub handle: Handle,
    pub contents: Mutex<Contents>,
    has_lost_work: AtomicBool,
}

impl Graph {
    pub fn new() -> Arc<Self> {
        let (contents, has_lost_work) = Default::default();
        Arc::new(Self { handle: crate::handles::fresh(), contents, has_lost_work })
    }

    /// `None` stands for work that the simulator cannot replay.
    pub fn record(&self, node: Option<Node>) {
        self.has_lost_work.fetch_or(node.is_none(), SeqCst);
        self.contents.lock().nodes.extend(node);
    }

    pub fn is_whole(&self) -> bool {
        !self.has_lost_work.load(SeqCst)
    }
}
