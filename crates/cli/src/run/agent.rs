//! `gpulane run --agent`: gets sessions for a program whose libcuda is gpulane's, and keeps them until it ends.

use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, anyhow};
use gpulane::devices::DeviceMap;
use gpulane::devices::server::{Server, Sessions};
use gpulane::{Context, Key};
use gpulane_placement::spec::Spec;
use gpulane_remote_protocol::agent::{Grant, Greeting, MAP_VARIABLE, seal, unseal};

/// A full server is asked again for this long: it may still be ending the session that `gpulane run` tried it with.
const PATIENCE_WHEN_FULL: Duration = Duration::from_secs(3);

pub fn run() -> Result<()> {
    // SAFETY: this process has one thread so far, and no descriptor of its own beyond the first three.
    unsafe {
        // A pipe of the program's that stayed open here would keep its reader waiting.
        libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0);
        // In a session of its own, the terminal's signals spare it, and the program can still save its work after one.
        if libc::daemon(1, 1) != 0 {
            return Err(io::Error::last_os_error().into());
        }
    }
    let mut program = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let (grant, _sessions) = match open(&std::env::var(MAP_VARIABLE)?) {
        Ok((grant, sessions)) => (Ok(grant), Some(sessions)),
        Err(error) => (Err(format!("{error:#}")), None),
    };
    let _ = writeln!(program, "{}", seal(&grant)).and_then(|()| io::copy(&mut &program, &mut io::sink()));
    // The servers see its connections close. Dropping them in order would wait for one that is stopped.
    // SAFETY: it runs no code of this process, and so cannot race with its other threads.
    unsafe { libc::_exit(0) }
}

/// Offers this host's GPUs on loopback, under a key that only this process knows.
fn serve_locally() -> Result<(String, Key)> {
    let (key, ordinals) = (Key::generate()?, DeviceMap::all().ordinals()?);
    let listener =
        Context::builder().key(key.clone()).progress_thread(true).host()?.worker()?.listen("127.0.0.1:0")?;
    let server =
        Server { ordinals, quota: None, max_clients: usize::MAX, session: crate::serve::session, log: drop };
    let address = listener.local_addr().to_string();
    std::thread::Builder::new().name("gpulane-serve".into()).spawn(move || server.run(&listener))?;
    Ok((address, key))
}

fn open(map: &str) -> Result<(Grant, Sessions)> {
    let entries = map.parse::<Spec>()?.entries;
    let local = entries.iter().find(|entry| entry.server.is_none()).map(|entry| {
        let text = &entry.text;
        serve_locally().with_context(|| {
            format!("the entry {text:?} names a GPU of this host, as it is not HOST:PORT/{text}")
        })
    });
    let local = local.transpose()?;
    let map = DeviceMap::new(entries.iter().map(|entry| match (&entry.server, &local) {
        (None, Some((address, _))) => format!("{address}/{}", entry.text),
        _ => entry.text.clone(),
    }))?;
    let (map, start) =
        (local.iter().fold(map, |map, (address, key)| map.with_key(address, key.clone())), Instant::now());
    let sessions = loop {
        match Sessions::open(&map) {
            Err(error)
                if error.to_string().contains("--max-clients") && start.elapsed() < PATIENCE_WHEN_FULL =>
            {
                std::thread::sleep(PATIENCE_WHEN_FULL / 10);
            }
            outcome => break outcome?,
        }
    };
    let mut greetings = Vec::new();
    for session in &sessions.sessions {
        let greeting = unseal::<Result<Greeting, String>>(&session.greeting).and_then(|greeting| greeting);
        greetings.push((
            session.server.clone(),
            greeting.map_err(|problem| anyhow!("cannot use {}: {problem}", session.server))?,
        ));
    }
    let local =
        greetings.iter().position(|(server, _)| local.as_ref().is_some_and(|(address, _)| address == server));
    let (devices, key, keep_alive) = (sessions.devices.clone(), sessions.shared_key, sessions.keep_alive);
    anyhow::ensure!(!devices.is_empty(), "the device map names no GPU");
    Ok((Grant { sessions: greetings, local, devices, key, keep_alive }, sessions))
}
