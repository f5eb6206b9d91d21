//! The entries of the fuzz targets that the public API does not reach.

use std::io::Write;
use std::net::{Shutdown, TcpListener};
use std::os::unix::net::UnixStream;
use std::sync::LazyLock;
use std::time::Duration;

use super::bootstrap::handshake::{Caller, admit};
use super::config::deadline_after;
pub use super::core::feed_frames;
pub use super::lanes::fuzzing::{feed_packets, feed_ring};
use super::lanes::ucx::{Call, ControlSocket};
use super::protocol::WorkerId;
use crate::{Context, Key};

/// Has one side of a handshake hear `script`. Its first byte chooses the side, and whether that has a key.
///
/// An address that is heard is decoded, and never called.
pub fn feed_greeting(script: &[u8]) {
    static MOCK: LazyLock<TcpListener> = LazyLock::new(|| TcpListener::bind("127.0.0.1:0").unwrap());
    static CONTEXT: LazyLock<Context> = LazyLock::new(|| Context::host().unwrap());
    let Some((&setting, script)) = script.split_first() else { return };
    let (mut config, deadline) = (CONTEXT.info.config.clone(), deadline_after(Duration::from_secs(60)));
    config.key = (setting & 1 != 0).then(|| Key::from_bytes(&[7; 16]).unwrap());
    if setting & 2 == 0 {
        let caller = Caller { peer: "the mock".into(), worker: None, config, deadline };
        return std::thread::scope(|threads| {
            let mock = threads.spawn(|| {
                let mut socket = MOCK.accept().unwrap().0;
                let _ = socket.write_all(script).and_then(|()| socket.shutdown(Shutdown::Write));
                socket
            });
            drop(caller.enter_any(&[MOCK.local_addr().unwrap()]));
            // A scope does not wait for a thread's own clean-up, which the sanitizer would take for a leak.
            drop(mock.join().unwrap());
        });
    }
    let (ours, mut theirs) = UnixStream::pair().unwrap();
    theirs.write_all(script).and_then(|()| theirs.shutdown(Shutdown::Write)).unwrap();
    let mut control = ControlSocket::new(super::close_on_fork::CloseOnFork::adopt(ours));
    if admit(&mut control, config.key.as_ref(), 1, &CONTEXT.info.address(WorkerId(1)), deadline).is_ok() {
        while let Ok((_, body)) = control.read_record(deadline) {
            Call::decode(&body);
        }
    }
}
