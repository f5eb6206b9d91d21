//! All that goes to the client. Finished downloads go before anything else, so that whatever tells the client that
//! a stream has come so far also finds their bytes in place.

use std::fs::File;
use std::io::{self, Write};
use std::net::TcpStream;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use gpulane_remote_protocol::wire::{CHUNK, Notice, put_frame};
use hashbrown::HashMap;
use parking_lot::{Condvar, Mutex};
use rustix::fs::{FallocateFlags, MemfdFlags, OFlags};

use crate::staging::{Block, Staging, Word};

/// Well within the shortest `GPULANE_KEEP_ALIVE`.
const BEAT: Duration = Duration::from_millis(500);
/// The first and the longest pause between looks at unfinished downloads.
const PAUSES: [Duration; 2] = [Duration::from_micros(20), Duration::from_millis(1)];

/// What a copy that a stream has yet to finish needs, with its errand.
#[derive(Clone, Copy, PartialEq)]
pub enum Need {
    Nothing,
    /// Its bytes go to the client.
    Sending(u32),
    /// Its bytes come from the client, when the stream asks.
    Asking(u32),
    Answer(u32),
}

#[derive(Default)]
pub struct Outbox {
    line: Mutex<Line>,
    /// In the order of their calls.
    pending: Mutex<Vec<(Block, Need)>>,
    has_need: Condvar,
    asked: Mutex<HashMap<u32, mpsc::Sender<Vec<u8>>>>,
    tickets: AtomicU32,
}

#[derive(Default)]
struct Line {
    socket: Option<TcpStream>,
    buffer: Vec<u8>,
    /// The files behind standard output and error, and how much of each has been sent.
    printed: Vec<(File, u64)>,
}

impl Line {
    fn add(&mut self, notice: Notice, subject: u32, ticket: u32, body: &[u8]) {
        put_frame(&mut self.buffer, notice as u32, subject, ticket, body);
        if self.buffer.len() >= CHUNK {
            self.send();
        }
    }

    /// If the client has gone, the threads that read from it end the process.
    fn send(&mut self) {
        let _ = self.socket.as_ref().map(|mut socket| socket.write_all(&self.buffer));
        self.buffer.clear();
    }

    fn add_printed(&mut self) {
        let (mut printed, mut bytes) = (std::mem::take(&mut self.printed), [0; 4096]);
        for (descriptor, (file, sent)) in (1..).zip(&mut printed) {
            while let Ok(len @ 1..) = file.read_at(&mut bytes, *sent) {
                self.add(Notice::Print, descriptor, 0, &bytes[..len]);
                *sent += len as u64;
                let _ = rustix::fs::fallocate(
                    &*file,
                    FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE,
                    0,
                    *sent,
                );
            }
        }
        self.printed = printed;
    }
}

impl Outbox {
    /// From now on, what this process prints goes to the client too: a kernel's `printf`, or its failed `assert`.
    pub fn open(&self, socket: TcpStream) -> io::Result<()> {
        unsafe extern "C" {
            static stdout: *mut libc::FILE;
        }
        let mut line = self.line.lock();
        for redirect in [rustix::stdio::dup2_stdout, rustix::stdio::dup2_stderr] {
            // Not a pipe, which would stop the driver when it is full.
            let file = File::from(rustix::fs::memfd_create("gpulane-printed", MemfdFlags::CLOEXEC)?);
            rustix::fs::fcntl_setfl(&file, OFlags::APPEND)?;
            redirect(file.as_fd().try_clone_to_owned()?)?;
            line.printed.push((file, 0));
        }
        // SAFETY: it is C's own stream, and gets no buffer.
        unsafe { libc::setvbuf(stdout, std::ptr::null_mut(), libc::_IONBF, 0) };
        line.socket = Some(socket);
        Ok(())
    }

    /// Sends the finished downloads, and then `last`.
    fn flush_before(&self, last: impl FnOnce(&mut Line)) {
        let mut line = self.line.lock();
        let mut pending = self.pending.lock();
        // Backwards: if a stream is seen at a copy, those before it are seen to be done, and none can overtake them.
        let (mut done, mut asking) = (Vec::new(), Vec::new());
        for (block, need) in pending.iter_mut().rev() {
            if let (Need::Asking(errand), true) = (*need, block.is(Word::Asked)) {
                *need = Need::Answer(errand);
                asking.push(errand);
            }
            done.push(block.is(Word::Done));
        }
        let finished: Vec<_> = pending.extract_if(.., |_| done.pop() == Some(true)).collect();
        drop(pending);
        for (block, need) in finished {
            if let Need::Sending(errand) = need {
                // SAFETY: its stream is done with it.
                line.add(Notice::Data, errand, 0, unsafe { block.bytes() });
                line.add(Notice::Release, errand, 0, &[]);
            }
        }
        asking.into_iter().for_each(|errand| line.add(Notice::Ask, errand, 0, &[]));
        last(&mut line);
        line.send();
    }

    pub fn flush(&self) {
        self.flush_before(|_| ());
    }

    pub fn send(&self, notice: Notice, subject: u32, ticket: u32, body: &[u8]) {
        self.flush_before(|line| {
            line.add_printed();
            line.add(notice, subject, ticket, body);
        });
    }

    /// Keeps a block until its stream is done with it.
    pub fn expect(&self, block: Block, need: Need) {
        self.pending.lock().push((block, need));
        if need != Need::Nothing {
            self.has_need.notify_one();
        }
    }

    /// Forgets the copies of a context that will finish no more of them.
    pub fn abandon(&self, staging: &Arc<Staging>) {
        self.flush_before(|_| self.pending.lock().retain(|(block, _)| !Arc::ptr_eq(&block.staging, staging)));
    }

    /// Waits, in a host function, for the client to run an errand.
    pub fn ask(&self, errand: u32) -> Vec<u8> {
        let (ticket, (sender, answer)) = (self.tickets.fetch_add(2, Ordering::Relaxed) + 1, mpsc::channel());
        self.asked.lock().insert(ticket, sender);
        self.send(Notice::Ask, errand, ticket, &[]);
        answer.recv().unwrap_or_default()
    }

    /// The ticket is 0 if it is a stream that waits, and not a host function.
    pub fn answer(&self, errand: u32, ticket: u32, body: Vec<u8>) {
        if let Some(asker) = self.asked.lock().remove(&ticket) {
            return drop(asker.send(body));
        }
        let mut pending = self.pending.lock();
        if let Some((block, need)) = pending.iter_mut().find(|(_, need)| *need == Need::Answer(errand)) {
            // SAFETY: its stream waits for the word.
            unsafe { block.fill(&body) };
            block.set(Word::Answered, true);
            *need = Need::Nothing;
        }
    }

    /// Looks after the copies that no call waits for, and sends signs of life.
    pub fn keep_sending(&self) -> ! {
        let (mut pause, mut beaten) = (PAUSES[0], Instant::now());
        let is_needy = |(_, need): &&(Block, Need)| matches!(need, Need::Sending(_) | Need::Asking(_));
        let needy = |pending: &[(Block, Need)]| pending.iter().filter(is_needy).count();
        loop {
            let mut pending = self.pending.lock();
            if needy(&pending) == 0 {
                self.has_need.wait_for(&mut pending, BEAT);
                pause = PAUSES[0];
            }
            let count = needy(&pending);
            drop(pending);
            std::thread::sleep(pause);
            if beaten.elapsed() >= BEAT {
                self.send(Notice::Beat, 0, 0, &[]);
                beaten = Instant::now();
            }
            self.flush();
            pause = if needy(&self.pending.lock()) == count { PAUSES[1].min(2 * pause) } else { PAUSES[0] };
        }
    }
}
