//! Sessions whose calls are of another protocol. They are admitted, keyed and ended as any other.

use std::net::IpAddr;
use std::time::Duration;

use super::PATIENCE;
use crate::devices::DeviceMap;
use crate::devices::fleet::enter_lobbies;
use crate::devices::host::Lobby;
use crate::devices::map::identities;
use crate::devices::protocol::{self, id};
use crate::process::unguessable;
use crate::{Context, Endpoint, Key, Result, Worker};

/// The first message of such a client.
pub(super) const HAND_OVER: &[u8] = b"hand over";

/// A session, for its process to carry on.
pub struct Handover {
    /// It reaches the client's other sessions.
    pub worker: Worker,
    /// CUDA's numbers for the GPUs that are offered.
    pub ordinals: Vec<usize>,
    /// The most bytes that the client may hold.
    pub quota: Option<usize>,
    /// Known to the client and its sessions.
    pub shared_key: [u8; 32],
    /// Where the server listens.
    pub ip: IpAddr,
    pub(super) client: Endpoint,
}

impl Handover {
    /// Tells the client how to go on. A client that has left needs no answer, and its session is about to be killed.
    pub fn greet(&self, greeting: Vec<u8>) {
        drop(protocol::send(&self.client, id::HELLO, greeting));
    }
}

/// One session, as its client sees it. It ends when this is dropped.
pub struct Handed {
    /// `host:port`.
    pub server: String,
    /// From [`Handover::greet`].
    pub greeting: Vec<u8>,
    _connections: (Lobby, Endpoint),
}

/// A session on each server of a map.
pub struct Sessions {
    /// In the order of their first entries.
    pub sessions: Vec<Handed>,
    /// For each virtual number, its session and its position among the GPUs offered there.
    pub devices: Vec<(usize, usize)>,
    /// As in [`Handover`].
    pub shared_key: [u8; 32],
    /// The setting of that name.
    pub keep_alive: Duration,
}

impl Sessions {
    /// Every entry of `map` must name a server.
    pub fn open(map: &DeviceMap) -> Result<Self> {
        let (settings, mut spec) = (Context::builder().progress_thread(true), map.spec.clone());
        let (lobbies, shared_key) = (enter_lobbies(&mut spec, &map.keys, &settings)?, unguessable()?);
        let worker = settings.key(Key::from_bytes(shared_key)?).host()?.worker()?;
        lobbies.iter().try_for_each(|(_, lobby)| lobby.ask(shared_key))?;
        let (mut sessions, mut gpus) = (Vec::new(), Vec::new());
        for (server, lobby) in lobbies {
            let welcome = lobby.welcome()?;
            let endpoint = lobby.open(&worker, &welcome, id::OPEN_CALLS, HAND_OVER)?;
            let greeting = protocol::payload(endpoint.recv_am(id::HELLO).wait_timeout(PATIENCE)?)?;
            gpus.push(identities(&welcome.gpus));
            sessions.push(Handed { server, greeting, _connections: (lobby, endpoint) });
        }
        let session_of = |server: &Option<String>| {
            sessions.iter().position(|session| Some(&session.server) == server.as_ref())
        };
        let chosen = spec.resolve(|entry| session_of(&entry.server).map_or(&[], |session| &gpus[session]))?;
        let devices =
            chosen.iter().filter_map(|(entry, at)| Some((session_of(&entry.server)?, *at))).collect();
        Ok(Self { sessions, devices, shared_key, keep_alive: worker.context().keep_alive() })
    }
}
