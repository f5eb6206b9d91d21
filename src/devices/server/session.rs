//! The process that carries out one client's calls.

use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use super::handover::{HAND_OVER, Handover};
use super::{Brief, PATIENCE, read_message, wait_for_end, write_message};
use crate::devices::executor::{Executor, describe_gpus};
use crate::devices::pacer::Pacer;
use crate::devices::protocol::{self, Admission, CLIENT, Welcome, id};
use crate::{Context, Endpoint, Error, Key, Result, Worker};

/// With this many calls held back behind transfers, the session reads no more, and the client waits.
const LONGEST_BACKLOG: usize = 1 << 16;

/// Serves one client, as the server that started this process says on standard input. The caller then exits.
///
/// A client that speaks another protocol is handed to the caller instead.
pub fn run_session() -> Result<Option<Handover>> {
    let failed = |cause| Error::io("talk to the server that started this session", cause);
    let server = UnixStream::from(std::io::stdin().as_fd().try_clone_to_owned().map_err(failed)?);
    let brief: Brief = read_message(&server).map_err(failed)?;
    follow(server.try_clone().map_err(failed)?).map_err(failed)?;
    let (worker, admission): (_, Admission) = match open(&brief) {
        Ok((worker, welcome)) => (Some(worker), Ok(welcome)),
        Err(error) => (None, Err(format!("its session cannot start: {error}"))),
    };
    write_message(&server, &admission).map_err(failed)?;
    let Some(worker) = worker else { return Ok(None) };
    match choose(worker, brief) {
        Err(Error::PeerLost { .. } | Error::Closed) => Ok(None),
        other => other,
    }
}

fn choose(worker: Worker, brief: Brief) -> Result<Option<Handover>> {
    let (client, request) = accept(&worker, id::OPEN_CALLS)?;
    if request == HAND_OVER {
        let Brief { ordinals, quota, shared_key, ip } = brief;
        return Ok(Some(Handover { worker, ordinals, quota, shared_key, ip, client }));
    }
    // The process's end frees it all. A drop would first wait for kernels that may never end.
    let mut executor = std::mem::ManuallyDrop::new(Executor::new(&worker, brief.ordinals, brief.quota));
    serve(&worker, client, &mut executor).map(|()| None)
}

/// Ends this process with the server's, even while its main thread is stuck in the driver.
fn follow(server: UnixStream) -> std::io::Result<()> {
    let follow = move || {
        wait_for_end(&server);
        // SAFETY: it runs no code of this process, and so cannot race with its other threads.
        unsafe { libc::_exit(1) }
    };
    std::thread::Builder::new().name("gpulane-follow".into()).spawn(follow).map(drop)
}

fn open(brief: &Brief) -> Result<(Worker, Welcome)> {
    let settings = Context::builder().key(Key::from_bytes(brief.shared_key)?).progress_thread(true);
    let (worker, all) = (settings.host()?.worker()?, describe_gpus()?);
    let offered =
        |&ordinal: &usize| all.get(ordinal).cloned().ok_or(Error::NoSuchDevice { ordinal, count: all.len() });
    let gpus = brief.ordinals.iter().map(offered).collect::<Result<_>>()?;
    let address = worker.address()?.to_bytes();
    Ok((worker, Welcome { address, gpus }))
}

fn accept(worker: &Worker, id: u64) -> Result<(Endpoint, Vec<u8>)> {
    let message = worker.recv_am(id).wait_timeout(2 * PATIENCE)?;
    let endpoint = message.reply_endpoint()?;
    protocol::payload(message).map(|request| (endpoint, request))
}

fn serve(worker: &Worker, client: Endpoint, executor: &mut Executor) -> Result<()> {
    executor.peers.insert(CLIENT, accept(worker, id::OPEN_DATA)?.0);
    let (mut next, mut pacer) = (client.recv_am(id::CALLS), Pacer::new(worker));
    loop {
        let moved = executor.advance();
        for (serial, answer) in executor.answers.drain(..) {
            // If it fails, so does the next receive.
            drop(protocol::send(&client, serial, protocol::encode(&answer)));
        }
        let has_calls = match executor.is_busy() {
            true => executor.backlog() < LONGEST_BACKLOG && next.test(),
            false => {
                pacer.reset();
                next.test_for(Duration::MAX)
            }
        };
        if has_calls {
            let batch = protocol::payload(std::mem::replace(&mut next, client.recv_am(id::CALLS)).wait()?)?;
            let mut rest = &batch[..];
            while !rest.is_empty() {
                executor.execute(protocol::take(&mut rest)?)?;
            }
        }
        if moved || has_calls { pacer.reset() } else { pacer.pause() }
    }
}
