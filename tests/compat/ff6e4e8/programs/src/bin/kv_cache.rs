//! Moves one request's pages of a paged KV cache from a prefill worker to a decode worker, with one put.
//!
//! Both are in this process, on the first and the last GPU. Between processes or hosts, the decode side would send its
//! key and its free pages in a message.

use gpulane::{Context, Layout, Rights};

const LAYERS: usize = 8;
const PAGES: usize = 64;
/// Keys and values of 16 tokens, for 8 heads of 128 half-precision numbers.
const PAGE_BYTES: usize = 2 * 16 * 8 * 128 * 2;
const PAGES_READY: u64 = 1;

/// These pages of every layer. A layout is prepared once, and can be posted many times.
fn layout(pages: &[usize]) -> gpulane::Result<Layout> {
    Layout::pieces(pages.iter().map(|page| page * PAGE_BYTES..(page + 1) * PAGE_BYTES))?
        .repeated(LAYERS, PAGES * PAGE_BYTES)
}

fn main() -> anyhow::Result<()> {
    let contexts = Context::open_all()?;
    let (prefill, decode) = (&contexts[0], &contexts[contexts.len() - 1]);

    // The decode side registers its whole cache once.
    let decoder = decode.worker()?;
    let region = decoder.register(decode.alloc::<u8>(LAYERS * PAGES * PAGE_BYTES)?, Rights::WRITE)?;

    // In place of a model's prefill, each page is filled with a number of its own.
    let content = |layer: usize, page: usize| ((layer * PAGES + page) % 251 + 1) as u8;
    let pages: Vec<_> = (0..LAYERS * PAGES).map(|n| [content(n / PAGES, n % PAGES); PAGE_BYTES]).collect();
    let mut cache = prefill.alloc::<u8>(LAYERS * PAGES * PAGE_BYTES)?;
    prefill.cuda()?.default_stream().memcpy_htod(pages.as_flattened(), &mut cache)?;

    // The two sides hold the request in different pages. The put follows the work queued on the cache.
    let (from, to) = ([3, 17, 4, 60, 41], [9, 8, 33, 0, 63]);
    let (source, destination) = (layout(&from)?, layout(&to)?);
    let peer = prefill.worker()?.connect(&decoder.address()?)?;
    let put =
        peer.put_notify(source.over(cache), &region.key(), &destination, PAGES_READY, &42u64.to_le_bytes());

    // The notification arrives after the pages.
    let (request, _) = decoder.recv(PAGES_READY, vec![0u64]).wait()?;
    put.wait()?;

    let arrived = decode.cuda()?.default_stream().clone_dtoh(&region.view())?;
    for (n, bytes) in arrived.chunks(PAGE_BYTES).enumerate() {
        let expected =
            to.iter().position(|&page| page == n % PAGES).map_or(0, |i| content(n / PAGES, from[i]));
        anyhow::ensure!(
            bytes == [expected; PAGE_BYTES],
            "page {} of layer {} is wrong",
            n % PAGES,
            n / PAGES
        );
    }
    let (pieces, bytes, lane) = (LAYERS * to.len(), source.len(), peer.path().lane());
    println!("request {}: {pieces} pages, {bytes} bytes, moved by {lane} and verified", request[0]);
    Ok(())
}
