//! The agent: a `gpulane` process that gets a program its sessions, and keeps them for as long as the program lives.

use std::ffi::OsString;
use std::io::{BufRead, BufReader};
use std::net::{TcpStream, ToSocketAddrs};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{env, io};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::{VERSION, proof};

/// The variable in which `gpulane run` leaves a [`Plan`].
pub const PLAN_VARIABLE: &str = "GPULANE_REMOTE_PLAN";
/// The variable that tells an agent its map.
pub const MAP_VARIABLE: &str = "GPULANE_REMOTE_MAP";
const CONNECT_TIMEOUT: Duration = Duration::from_secs(20);

/// What a program's processes know before they connect.
#[derive(Clone, Serialize, Deserialize)]
pub struct Plan {
    /// The `gpulane` command.
    pub program: OsString,
    /// The variables that `gpulane run` changed, as they were before.
    pub environment: Vec<(String, Option<OsString>)>,
    /// For each virtual number, the entry of a map that names just this GPU.
    pub gpus: Vec<(String, Identity)>,
    /// The oldest among the servers.
    pub driver_version: i32,
    /// Whether to print what was sent.
    pub debug: bool,
}

/// What NVML tells of a GPU.
#[derive(Clone, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Identity {
    pub name: String,
    pub uuid: [u8; 16],
    /// PCI domain, bus and device.
    pub bus_id: (u32, u8, u8),
    pub memory: usize,
    pub capability: (i32, i32),
}

impl Identity {
    /// In hex, without dashes.
    pub fn uuid_digits(&self) -> String {
        format!("{:032x}", u128::from_be_bytes(self.uuid))
    }
}

/// A GPU that a server offers.
#[derive(Clone, Serialize, Deserialize)]
pub struct Gpu {
    /// Which it is.
    pub identity: Identity,
    /// By `CUdevice_attribute`.
    pub attributes: Vec<Option<i32>>,
    /// For each GPU that is offered, whether this one can access it.
    pub peers: Vec<bool>,
}

/// What a session says first.
#[derive(Clone, Serialize, Deserialize)]
pub struct Greeting {
    /// Where it takes the program's connections, on the server's address.
    pub port: u16,
    /// Of its worker, for the client's other sessions.
    pub address: Vec<u8>,
    /// `cuDriverGetVersion`.
    pub driver_version: i32,
    /// In the server's order.
    pub gpus: Vec<Gpu>,
}

/// What an agent reports.
#[derive(Serialize, Deserialize)]
pub struct Grant {
    /// Each session's server, as `host:port`, and its greeting.
    pub sessions: Vec<(String, Greeting)>,
    /// Which of them is the agent's own, for this host's GPUs.
    pub local: Option<usize>,
    /// For each virtual number, its session and its position there.
    pub devices: Vec<(usize, usize)>,
    /// Of all the sessions.
    pub key: [u8; 32],
    /// A session that is silent for this long is lost.
    pub keep_alive: Duration,
}

/// One line of JSON that starts with the version.
pub fn seal(message: &impl Serialize) -> String {
    serde_json::to_string(&(VERSION, message)).expect("JSON holds these types")
}

/// Undoes [`seal`].
pub fn unseal<T: DeserializeOwned>(text: &[u8]) -> Result<T, String> {
    let malformed = |cause| format!("its message is malformed: {cause}");
    match serde_json::from_slice(text).map_err(malformed)? {
        (VERSION, message) => serde_json::from_value(message).map_err(malformed),
        (theirs, _) => Err(format!(
            "it speaks version {theirs} of the protocol for unmodified programs, and this gpulane version {VERSION}"
        )),
    }
}

/// If a program has closed them, a new socket takes the place of one, and gets what it prints. A copy never does.
fn off_standard_streams<S: Into<OwnedFd> + From<OwnedFd>>(socket: S) -> io::Result<S> {
    socket.into().try_clone().map(S::from)
}

impl Plan {
    /// The plan of the `gpulane run` that this process descends from.
    pub fn inherited() -> Result<Self, String> {
        let text = env::var(PLAN_VARIABLE).map_err(|_| {
            format!(
                "{PLAN_VARIABLE} is not set: start the program with `gpulane run`, and pass that variable on"
            )
        })?;
        unseal(text.as_bytes()).map_err(|problem| format!("{PLAN_VARIABLE}: {problem}"))
    }

    /// Starts an agent for `map`. It ends, and the sessions with it, when the socket closes.
    pub fn start_agent(&self, map: &str) -> Result<(Grant, UnixStream), String> {
        let start = || {
            let ((ours, theirs), mut command) = (UnixStream::pair()?, Command::new(&self.program));
            let (ours, theirs) = (off_standard_streams(ours)?, off_standard_streams(theirs)?);
            for (name, value) in &self.environment {
                match value {
                    Some(value) => command.env(name, value),
                    None => command.env_remove(name),
                };
            }
            command.args(["run", "--agent"]).env(MAP_VARIABLE, map).env_remove(PLAN_VARIABLE);
            // It detaches at once, so that the program never finds it among its children.
            let _ = command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).spawn()?.wait();
            drop(command);
            let mut line = Vec::new();
            BufReader::new(&ours).read_until(b'\n', &mut line).map(|_| (line, ours))
        };
        let failed = |problem: String| format!("cannot use {}: {problem}", self.program.display());
        let (line, socket) = start().map_err(|cause: io::Error| failed(cause.to_string()))?;
        Ok((unseal::<Result<Grant, String>>(&line).map_err(failed)??, socket))
    }
}

impl Grant {
    /// Opens one of the two connections to a session.
    pub fn connect(&self, session: usize, role: u8) -> io::Result<TcpStream> {
        let (server, greeting) = &self.sessions[session];
        let mut outcome = Err(io::Error::other("its name has no address"));
        for mut address in server.to_socket_addrs()? {
            address.set_port(greeting.port);
            outcome = outcome.or_else(|_| TcpStream::connect_timeout(&address, CONNECT_TIMEOUT));
        }
        let socket = off_standard_streams(outcome?)?;
        socket.set_nodelay(true)?;
        socket.set_read_timeout(Some(self.keep_alive))?;
        proof::offer(&socket, &self.key, role).map(|()| socket)
    }
}
