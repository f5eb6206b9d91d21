//! Puts from four threads of the leader. A figure is the time from one put to the next, of any thread.

use std::sync::Barrier;

use anyhow::{Result, anyhow};
use gpulane::{Endpoint, RecvBuffer, RemoteKey, Rights};
use gpulane_perf::Window;

use crate::Figures;
use crate::pair::{Pair, median, scaled, time_each, wait};

const THREADS: usize = 4;
const WINDOW: usize = 64;

/// One thread for each endpoint puts a sliding window of these buffers to its own part of the region.
fn time<B: RecvBuffer>(
    endpoints: &[Endpoint],
    key: &RemoteKey,
    size: usize,
    alloc: impl Fn() -> gpulane::Result<B>,
) -> Result<f64> {
    let window = |_| Ok(Window::new((0..WINDOW).map(|_| alloc()).collect::<gpulane::Result<Vec<_>>>()?));
    let mut windows = endpoints.iter().map(window).collect::<Result<Vec<_>>>()?;
    let puts = scaled(50_000);
    median(5, |_| {
        let start = &Barrier::new(endpoints.len() + 1);
        std::thread::scope(|scope| {
            let spawn = |(nth, (peer, window)): (usize, (&Endpoint, &mut Window<B, _>))| {
                let (peer, mut own) = (peer.clone(), std::mem::replace(window, Window::new([])));
                scope.spawn(move || {
                    start.wait();
                    let put = |buffer, index| Ok(peer.put(buffer, key, (nth * WINDOW + index) * size));
                    own.run(puts as u64, put, wait).map(|()| own)
                })
            };
            let threads: Vec<_> = endpoints.iter().zip(&mut windows).enumerate().map(spawn).collect();
            start.wait();
            time_each(puts * endpoints.len(), || {
                for (thread, window) in threads.into_iter().zip(&mut windows) {
                    *window = thread.join().map_err(|_| anyhow!("a thread panicked"))??;
                }
                Ok(())
            })
        })
    })
}

/// One thread, four on one worker, and four with a worker each.
fn compare<B: RecvBuffer>(
    pair: &Pair,
    names: [&'static str; 3],
    size: usize,
    alloc: impl Fn(usize) -> gpulane::Result<B>,
) -> Result<Figures> {
    let worker = pair.peer.worker();
    let region =
        worker.register(alloc(THREADS * WINDOW * size)?, Rights::WRITE).map_err(gpulane::Error::from)?;
    let (key, address) = (pair.swap_keys(region.key())?, pair.swap_addresses(worker)?);
    let mut figures = Figures::new();
    if pair.leads {
        let connect = || pair.context.worker()?.connect(&address);
        let apart = (0..THREADS).map(|_| connect()).collect::<gpulane::Result<_>>()?;
        for (name, endpoints) in names.into_iter().zip([vec![connect()?], vec![connect()?; THREADS], apart]) {
            figures.push((name, time(&endpoints, &key, size, || alloc(size))?));
        }
    }
    pair.meet().map(|()| figures)
}

/// 4 KiB of GPU memory.
pub fn gpu_puts(pair: &Pair) -> Result<Figures> {
    compare(pair, ["one_thread", "one_worker", "four_workers"], 4 << 10, |len| pair.context.alloc::<u8>(len))
}

/// 64 bytes of shared host memory. Like messages, these are done under the worker's lock.
pub fn host_puts(pair: &Pair) -> Result<Figures> {
    let names = ["host_one_thread", "host_one_worker", "host_four_workers"];
    compare(pair, names, 64, |len| pair.context.alloc_shared::<u8>(len))
}
