//! The hosts behind one opened map.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use hashbrown::HashSet;
use parking_lot::Mutex;

use super::device::{Device, Properties};
use super::executor::describe_gpus;
use super::host::{Host, Lobby, Local};
use super::map::{DeviceMap, identities};
use super::protocol::{GpuFacts, Peer, id};
use super::spec::Spec;
use crate::process::unguessable;
use crate::{ContextBuilder, Error, Key, Result, Worker, process};

pub struct Fleet {
    /// By [`Peer`]: first the client's own process, then the servers.
    pub hosts: Vec<Box<dyn Host>>,
    serial: AtomicU64,
    /// The servers that have connected to each other, both ways.
    pub links: Mutex<HashSet<(Peer, Peer)>>,
    /// Held while both sides of a transfer are queued. All hosts then have transfers in one order, and so none can
    /// wait for another in a circle.
    pub order: Mutex<()>,
}

impl Fleet {
    /// A new handle or message id.
    pub fn serial(&self) -> u64 {
        self.serial.fetch_add(1, Ordering::Relaxed)
    }
}

impl Drop for Fleet {
    fn drop(&mut self) {
        if process::is_fork() {
            std::mem::forget(std::mem::take(&mut self.hosts));
        }
    }
}

pub fn open(map: &DeviceMap, settings: &ContextBuilder) -> Result<Vec<Device>> {
    process::refuse_fork()?;
    // Hosts wait for each other while the user's threads do other things.
    let (settings, mut spec) = (settings.clone().progress_thread(true), map.spec.clone());
    let has_local = spec.entries.iter().any(|entry| entry.server.is_none());
    let mut gpus = vec![if has_local { describe_gpus()? } else { Vec::new() }];
    let (names, lobbies): (Vec<_>, Vec<_>) =
        enter_lobbies(&mut spec, &map.keys, &settings)?.into_iter().unzip();

    let shared_key = unguessable()?;
    let settings = if lobbies.is_empty() { settings } else { settings.key(Key::from_bytes(shared_key)?) };
    let worker = settings.host()?.worker()?;
    let mut hosts = Vec::new();
    for (server, offered) in join_all(lobbies, &worker, shared_key, map.timeout)? {
        hosts.push(server);
        gpus.push(offered);
    }
    let servers = (1..).zip(&hosts).map(|(peer, host)| Ok((peer, host.data()?))).collect::<Result<_>>()?;
    hosts.insert(0, Box::new(Local::new(&worker, gpus[0].len(), servers)?));

    let identities: Vec<_> = gpus.iter().map(|gpus| identities(gpus)).collect();
    let peer_of = |server: &Option<String>| {
        names.iter().position(|name| Some(name) == server.as_ref()).map_or(0, |at| at + 1)
    };
    let chosen = spec.resolve(|entry| &identities[peer_of(&entry.server)])?;
    if chosen.is_empty() {
        return Err(Error::NoSuchDevice { ordinal: 0, count: 0 });
    }
    let (links, order) = Default::default();
    let fleet = Arc::new(Fleet { hosts, serial: id::FIRST_SERIAL.into(), links, order });
    let devices = chosen.into_iter().enumerate().map(|(index, (entry, position))| {
        let peer = peer_of(&entry.server);
        let properties = Properties::new(index, entry.server.clone(), position, gpus[peer][position].clone());
        Device::new(fleet.clone(), peer as Peer, properties)
    });
    Ok(devices.collect())
}

/// Connects to each server once, and gives all entries of one server the same name for it.
pub(super) fn enter_lobbies(
    spec: &mut Spec,
    keys: &[(String, Key)],
    settings: &ContextBuilder,
) -> Result<Vec<(String, Lobby)>> {
    let named = |server: &String| spec.entries.iter().any(|entry| entry.server.as_ref() == Some(server));
    if let Some((server, _)) = keys.iter().find(|(server, _)| !named(server)) {
        return Err(Error::invalid(format!(
            "there is a key for {server}, but the device map has no such server"
        )));
    }
    let mut lobbies: Vec<(String, Lobby)> = Vec::new();
    for name in spec.entries.iter_mut().filter_map(|entry| entry.server.as_mut()) {
        if lobbies.iter().any(|(known, _)| known == name) {
            continue;
        }
        let context = match keys.iter().rfind(|(server, _)| server == name) {
            Some((_, key)) => settings.clone().key(key.clone()).host(),
            None => settings.host(),
        };
        let lobby = Lobby::enter(name, &context?)?;
        match lobbies.iter().find(|(_, known)| known.server() == lobby.server()) {
            Some((first_name, _)) => name.clone_from(first_name),
            None => lobbies.push((name.clone(), lobby)),
        }
    }
    Ok(lobbies)
}

type Joined = (Box<dyn Host>, Vec<GpuFacts>);

/// The sessions start side by side.
fn join_all(
    lobbies: Vec<Lobby>,
    worker: &Worker,
    shared_key: [u8; 32],
    timeout: Duration,
) -> Result<Vec<Joined>> {
    lobbies.iter().try_for_each(|lobby| lobby.ask(shared_key))?;
    let join = |lobby: Lobby| {
        lobby.join(worker, timeout).map(|(server, gpus)| (Box::new(server) as Box<dyn Host>, gpus))
    };
    lobbies.into_iter().map(join).collect()
}
