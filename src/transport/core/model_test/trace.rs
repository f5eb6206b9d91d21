//! A record of the frames and results of one seed, for comparing two versions of the core.
//!
//! `GPULANE_TEST_TRACE=DIR` writes `DIR/SEED`. A seed on host memory gives the same text in every run.

use std::fmt::Display;
use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::Path;

use crate::transport::lanes::mock::Wire;
use crate::transport::protocol::frame::{Chunk, Frame};

pub(super) struct Trace(Option<BufWriter<File>>);

impl Trace {
    pub fn new(seed: u64) -> Self {
        let path = std::env::var_os("GPULANE_TEST_TRACE").map(|dir| Path::new(&dir).join(seed.to_string()));
        Self(path.map(|path| BufWriter::new(File::create(path).unwrap())))
    }

    pub fn note(&mut self, event: impl Display) {
        self.0.iter_mut().for_each(|file| writeln!(file, "{event}").unwrap());
    }

    /// Notes the frames that were sent on a wire since the last call.
    pub fn frames(&mut self, number: usize, wire: &Wire) {
        if self.0.is_none() {
            return;
        }
        for side in [0, 1] {
            for bytes in wire.take_record(side) {
                // Where staging memory lies, and when another thread unmaps it, differs from run to run.
                let frame = match Frame::decode(&bytes).unwrap().0 {
                    Frame::Export(_) | Frame::Release(_) | Frame::Released(_) => continue,
                    Frame::Chunk(&chunk) => format!("{:?}", Chunk { export: 0, offset: 0, ..chunk }),
                    frame => format!("{frame:?}"),
                };
                self.note(format_args!("wire {number} to side {side}: {frame}"));
            }
        }
    }
}
