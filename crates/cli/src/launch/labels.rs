//! Passing the ranks' output on in whole lines, each with its rank before it.

use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::process::Child;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::thread::{Builder, JoinHandle};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

/// A longer line is passed on as several.
const LONGEST_LINE: usize = 1 << 20;
const LOOK_AGAIN: Timespec = Timespec { tv_sec: 0, tv_nsec: 100_000_000 };

#[derive(Default)]
pub struct Labels {
    threads: Vec<JoinHandle<io::Result<()>>>,
    have_ranks_ended: Arc<AtomicBool>,
}

impl Labels {
    /// Follows whichever of the child's outputs are pipes.
    pub fn follow(&mut self, rank: usize, child: &mut Child) -> io::Result<()> {
        let [first, second] = [(); 2].map(|()| self.have_ranks_ended.clone());
        let out = child
            .stdout
            .take()
            .map(|from| Builder::new().spawn(move || pass_on(rank, from, io::stdout(), &first)));
        let err = child
            .stderr
            .take()
            .map(|from| Builder::new().spawn(move || pass_on(rank, from, io::stderr(), &second)));
        out.into_iter().chain(err).try_for_each(|thread| thread.map(|thread| self.threads.push(thread)))
    }

    /// Passes on what the ranks have left in the pipes. It does not wait for descendants that still hold those.
    pub fn finish(self) -> anyhow::Result<()> {
        self.have_ranks_ended.store(true, SeqCst);
        // If our reader has left, the rank has been told by a SIGPIPE.
        let results = Vec::from_iter(self.threads.into_iter().filter_map(|thread| thread.join().ok()));
        results.into_iter().try_for_each(crate::output::written)
    }
}

fn pass_on(
    rank: usize,
    mut from: impl Read + AsFd,
    mut to: impl Write,
    have_ranks_ended: &AtomicBool,
) -> io::Result<()> {
    /// Both outputs may be one file.
    static WRITING: Mutex<()> = Mutex::new(());
    let (label, mut pending, mut is_last) = (format!("[{rank}] "), Vec::new(), false);
    while !is_last {
        is_last = have_ranks_ended.load(SeqCst);
        let is_ready = is_last
            || poll(&mut [PollFd::new(&from, PollFlags::IN)], Some(&LOOK_AGAIN)).is_ok_and(|ready| ready > 0);
        let waiting = rustix::io::ioctl_fionread(&from)?;
        is_last |= is_ready && waiting == 0;
        from.by_ref().take(waiting).read_to_end(&mut pending)?;
        // A progress bar ends its lines with a carriage return.
        let ends_line = |at: usize| {
            pending[at] == b'\n'
                || (pending[at] == b'\r' && pending.get(at + 1).is_some_and(|&next| next != b'\n'))
        };
        let (mut text, mut start) = (Vec::new(), 0);
        for end in (0..pending.len()).filter(|&at| ends_line(at)) {
            text.extend([label.as_bytes(), &pending[start..=end]].concat());
            start = end + 1;
        }
        pending.drain(..start);
        if pending.len() > LONGEST_LINE || (is_last && !pending.is_empty()) {
            text.extend([label.as_bytes(), &std::mem::take(&mut pending), b"\n"].concat());
        }
        if !text.is_empty() {
            let _turn = WRITING.lock();
            to.write_all(&text).and_then(|()| to.flush())?;
        }
    }
    Ok(())
}
