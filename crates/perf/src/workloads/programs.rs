//! A new buffer for each message, a model's weights, pages of a KV cache, and one host buffer that is sent many times.

use std::sync::Arc;

use anyhow::{Result, ensure};
use gpulane::cudarc::driver::CudaSlice;
use gpulane::{Layout, Rights};
use gpulane_perf::Window;

use crate::Figures;
use crate::pair::{Pair, scaled, time_each, wait};

/// Both sides allocate 1 MiB for each message and drop it afterwards, or else keep one buffer.
pub fn new_buffers(pair: &Pair) -> Result<Figures> {
    const ROUNDS: usize = 2000;
    let alloc = || pair.context.alloc::<u8>(1 << 20);
    let mut kept = Some(alloc()?);
    let reused = pair.time(ROUNDS, |_| {
        kept = kept.take().map(|buffer| pair.pass(buffer)).transpose()?;
        Ok(())
    })?;
    let mut new = 0.0;
    let mean = time_each(scaled(ROUNDS), || {
        new = pair.time(ROUNDS, |_| pair.pass(alloc()?).map(drop))?;
        Ok(())
    })?;
    Ok(vec![("reused", reused), ("new", new), ("new_mean", mean)])
}

/// 300 ordinary slices of 16 KiB, 2 MiB and 8 MiB, all posted and then all waited for.
pub fn weights(pair: &Pair) -> Result<Figures> {
    let stream = pair.context.cuda()?.default_stream();
    let contents = |nth: usize| vec![nth as u8 | 1; scaled([16 << 10, 2 << 20, 8 << 20][nth % 3])];
    let make = |nth| {
        if pair.leads { stream.clone_htod(&contents(nth)) } else { stream.alloc_zeros(contents(nth).len()) }
    };
    let mut tensors = (0..300).map(make).collect::<Result<Vec<CudaSlice<u8>>, _>>()?;
    let time = pair.time(40, |_| {
        let all = std::mem::take(&mut tensors).into_iter();
        tensors = if pair.leads {
            let sends: Vec<_> = all.map(|tensor| pair.peer.send(1, tensor)).collect();
            sends.into_iter().map(wait).collect::<Result<_>>()?
        } else {
            let receives: Vec<_> = all.map(|tensor| pair.peer.recv(1, tensor)).collect();
            receives.into_iter().map(|receive| Ok(wait(receive)?.0)).collect::<Result<_>>()?
        };
        Ok(())
    })?;
    for (nth, tensor) in tensors.iter().enumerate() {
        ensure!(stream.clone_dtoh(tensor)? == contents(nth), "wrong data in tensor {nth}");
    }
    Ok(vec![("weights", time)])
}

/// 128 of 2,048 pages in each of 64 layers, and other pages each time. The time includes making the lists.
pub fn pages(pair: &Pair) -> Result<Figures> {
    let (count, mut figures) = (scaled(2048), Figures::new());
    for (page, get, message) in [(4 << 10, "get_4k", "message_4k"), (32 << 10, "get_32k", "message_32k")] {
        let some = |first: usize| {
            let starts = (0..count / 16).map(|nth| (first + 37 * nth) % count * page);
            Layout::pieces(starts.map(|at| at..at + page))?.repeated(64, count * page)
        };
        let cache = pair.context.alloc::<u8>(64 * count * page)?;
        let cache = pair.peer.worker().register(cache, Rights::READ).map_err(gpulane::Error::from)?;
        let key = pair.swap_keys(cache.key())?;
        let step = |round| pair.pass(some(round + usize::from(pair.leads))?.over(cache.as_slice())).map(drop);
        figures.push((message, pair.time(100, step)?));
        let step = |round| match pair.leads {
            true => {
                wait(pair.peer.get(some(round)?.over(cache.as_slice()), &key, &some(7 * round)?)).map(drop)
            }
            false => Ok(()),
        };
        figures.push((get, pair.time(100, step)?));
        pair.meet()?;
    }
    Ok(figures)
}

/// Messages of 64 KiB in host memory with a window of 32, all from one buffer as in `ucx_perftest`.
pub fn one_source(pair: &Pair) -> Result<Figures> {
    const WINDOW: usize = 32;
    let (source, count) = (Arc::new(vec![7u8; 64 << 10]), scaled(2048));
    let mut sources = Window::new(vec![source.clone(); WINDOW.min(count)]);
    let mut sinks = Window::new(vec![vec![0u8; source.len()]; WINDOW.min(count)]);
    let time = pair.time(60, |_| match pair.leads {
        true => sources.run(count as u64, |source, _| Ok(pair.peer.send(1, source)), wait),
        false => {
            sinks.run(count as u64, |sink, _| Ok(pair.peer.recv(1, sink)), |receive| Ok(wait(receive)?.0))
        }
    })?;
    ensure!(pair.leads || sinks.idle.iter().all(|sink| *sink == *source), "wrong data");
    Ok(vec![("one_source", time / count as f64)])
}
