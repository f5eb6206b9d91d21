//! The cost of one operation among few others and among many. Those within a process are the leader's alone.

use anyhow::{Result, ensure};
use gpulane::{Context, Endpoint, Rights, TagFilter, Worker};

use crate::Figures;
use crate::pair::{Pair, median, scaled, time_each, wait};

const REPEATS: usize = 5;

/// The median of `time` for each of the two sizes.
fn at_sizes(sizes: [(&'static str, usize); 2], time: impl Fn(usize) -> Result<f64>) -> Result<Figures> {
    sizes.into_iter().map(|(name, size)| Ok((name, median(REPEATS, |_| time(scaled(size)))?))).collect()
}

fn alone(
    pair: &Pair,
    sizes: [(&'static str, usize); 2],
    time: impl Fn(usize) -> Result<f64>,
) -> Result<Figures> {
    if pair.leads { at_sizes(sizes, time) } else { Ok(Figures::new()) }
}

/// A new worker, and another's endpoint to it.
fn connected() -> Result<(Worker, Endpoint)> {
    let context = Context::host()?;
    let worker = context.worker()?;
    let peer = context.worker()?.connect(&worker.address()?)?;
    Ok((worker, peer))
}

/// A receive into a loan, while other receives are posted.
pub fn scopes(pair: &Pair) -> Result<Figures> {
    alone(pair, [("scopes_few", 10), ("scopes_many", 100_000)], |others| {
        let (worker, peer) = connected()?;
        let _others: Vec<_> = (1..=others as u64).map(|tag| worker.recv(tag, ())).collect();
        let one = |_| {
            let mut into = [0u8; 8];
            gpulane::scope(|scope| {
                let received = worker.recv(0, scope.lend_mut(&mut into));
                wait(peer.send(0, &[1u8; 8][..])).and(wait(received)).map(drop)
            })
        };
        time_each(2000, || (0..2000).try_for_each(one))
    })
}

/// Receives by endpoint and by mask in turn, behind another peer's messages.
pub fn matching(pair: &Pair) -> Result<Figures> {
    const OURS: u64 = 1 << 32;
    alone(pair, [("matching_few", 1000), ("matching_many", 80_000)], |others| {
        let (worker, other) = connected()?;
        let peer = worker.context().worker()?.connect(&worker.address()?)?;
        let back = worker.connect(&peer.worker().address()?)?;
        (0..others).try_for_each(|_| other.send(7, ()).wait().map(drop))?;
        other.flush().wait()?;
        (0..1000).flat_map(|nth| [7, OURS + nth]).try_for_each(|tag| peer.send(tag, ()).wait())?;
        peer.flush().wait()?;
        let both = |_| {
            wait(back.recv(7, ())).and(wait(worker.recv(TagFilter::masked(OURS, !0 << 32), ()))).map(drop)
        };
        time_each(2000, || (0..1000).try_for_each(both))
    })
}

/// A round trip on one endpoint, while the others are idle.
pub fn endpoints(pair: &Pair) -> Result<Figures> {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?;
    let mut figures = Figures::new();
    for (name, count) in [("endpoints_few", 10), ("endpoints_many", 1000)] {
        let worker = Context::host()?.worker()?;
        let address = pair.swap_addresses(&worker)?;
        let dialled = if pair.leads { scaled(count) } else { 1 };
        let all = (0..dialled).map(|_| worker.connect(&address)).collect::<Result<Vec<_>, _>>()?;
        all.iter().try_for_each(|peer| peer.send(2, ()).wait().and(peer.flush().wait()))?;
        let (send, recv) = (
            || wait(all[0].send(1, &[0u8; 8][..])).map(drop),
            || wait(all[0].recv(1, vec![0u8; 8])).map(drop),
        );
        let trip = |_| if pair.leads { send().and_then(|()| recv()) } else { recv().and_then(|()| send()) };
        figures.push((name, pair.time(20_000, trip)?));
        pair.meet()?;
    }
    Ok(figures)
}

/// A context whose every buffer is an allocation of its own, as another allocator's are.
fn without_arenas() -> Result<Context> {
    Ok(Context::builder().arena_limit(0).open(0)?)
}

/// The first send of an allocation and its drop, among many that the peer has mapped.
pub fn allocations(pair: &Pair) -> Result<Figures> {
    let (context, mut figures) = (without_arenas()?, Figures::new());
    for (count, send, drop_name) in
        [(100, "first_send_few", "drop_few"), (10_000, "first_send_many", "drop_many")]
    {
        let (count, mut kept) = (scaled(count), Vec::new());
        let mut buffers = (0..if pair.leads { count } else { 1 })
            .map(|_| context.alloc::<u8>(4096))
            .collect::<Result<Vec<_>, _>>()?;
        context.cuda()?.default_stream().synchronize()?;
        pair.meet()?;
        let pass = |_| {
            let buffer = buffers.pop().or_else(|| kept.pop());
            time_each(1, || {
                buffer.into_iter().try_for_each(|buffer| pair.pass(buffer).map(|buffer| kept.push(buffer)))
            })
        };
        figures.push((send, median(count, pass)?));
        let free = |_| {
            time_each(1, || {
                drop(kept.pop());
                pair.peer.worker().progress();
                Ok(())
            })
        };
        // A longer series would also time the peer's answers, which come too late for a short one.
        figures.push((drop_name, median(scaled(100), free)?));
        drop(kept);
        context.trim()?;
    }
    Ok(figures)
}

/// Cancelling writes that wait for a peer which reads nothing.
pub fn cancels(pair: &Pair) -> Result<Figures> {
    alone(pair, [("cancels_few", 10_000), ("cancels_many", 100_000)], |count| {
        let stopped = Context::builder().progress_thread(false).host()?.worker()?;
        let peer = Context::host()?.worker()?.connect(&stopped.address()?)?;
        let mut writes: Vec<_> = (0..count).map(|_| peer.write(&[0u8; 256][..])).collect();
        let time = time_each(count, || {
            writes.iter_mut().for_each(|write| write.cancel());
            Ok(())
        });
        peer.abort();
        time
    })
}

/// A put to each of the peer's regions in turn. The larger number is more than the import cache holds.
pub fn regions(pair: &Pair) -> Result<Figures> {
    let (context, mut figures) = (without_arenas()?, Figures::new());
    for (name, count) in [("regions_few", 100), ("regions_many", 1200)] {
        let register = |_| Ok(pair.peer.worker().register(context.alloc::<u8>(256)?, Rights::WRITE)?);
        let regions = (0..scaled(count)).map(register).collect::<gpulane::Result<Vec<_>>>()?;
        let keys = regions.iter().map(|region| pair.swap_keys(region.key())).collect::<Result<Vec<_>>>()?;
        if pair.leads {
            let round = || {
                keys.iter().try_for_each(|key| wait(pair.peer.put(regions[0].as_slice(), key, 0)).map(drop))
            };
            round()?;
            let opened = pair.peer.counters().mappings_opened;
            figures.push((name, median(REPEATS, |_| time_each(keys.len(), round))?));
            ensure!(pair.peer.counters().mappings_opened == opened, "a region was mapped again");
        }
        pair.meet()?;
    }
    Ok(figures)
}
