//! The server: takes any number of clients at once, each on a thread.

use anyhow::Result;
use gpulane::{Context, Endpoint};

use crate::exchange::{self, Plan, Side};
use crate::{Options, host_and_port, open, workers};

/// How the first line of output begins.
pub const LISTENING: &str = "listening on ";

/// Says whether every pair of every client was verified.
pub fn run(options: &Options) -> Result<bool> {
    let contexts = open(options.server_devices.as_ref())?;
    let host = options.listen.as_deref().unwrap_or(if options.ipv6 { "::1" } else { "127.0.0.1" });
    let listener = Context::host()?.worker()?.listen(host_and_port(host, options.port))?;
    println!("{LISTENING}{}", listener.local_addr());

    std::thread::scope(|scope| {
        let mut clients = Vec::new();
        for _ in 0..options.clients.unwrap_or(usize::MAX) {
            let (control, contexts) = (listener.accept().wait()?, &contexts);
            clients.push(scope.spawn(move || {
                let served = serve(&control, contexts, options);
                served.inspect_err(|error| eprintln!("{}: {error:#}", control.path().peer())).unwrap_or(false)
            }));
        }
        Ok(clients.into_iter().all(|client| client.join().unwrap_or(false)))
    })
}

fn serve(control: &Endpoint, contexts: &[Context], options: &Options) -> Result<bool> {
    // Workers are cheap, and with its own a client shares no lock with another.
    let workers = workers(contexts)?;
    let plan: Plan = exchange::swap(control, &options.plan)?;
    let (mut verified, mut failed) = (0, 0);
    for (theirs, address) in exchange::swap_addresses(control, &workers)?.iter().enumerate() {
        for (ours, worker) in workers.iter().enumerate() {
            let peer = worker.connect(address)?;
            let side = Side { peer: &peer, plan: &plan, memory: options.memory, is_client: false };
            match side.run(control, ours, theirs)? {
                Ok(_) => verified += 1,
                Err(_) => failed += 1,
            }
        }
    }
    println!("{}: {verified} pairs verified, {failed} failed", control.path().peer());
    Ok(failed == 0)
}
