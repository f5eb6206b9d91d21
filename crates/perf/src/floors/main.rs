//! What the driver alone can do between two processes on GPU 0, as JSON for scripts/compare-peers.
//!
//! Nothing here goes through gpulane's transport. Each figure is a median.

mod board;
mod gpu;

use std::collections::BTreeMap;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use rustix::process::{Signal, set_parent_process_death_signal};

use self::board::{Board, Turn};
use self::gpu::{Completion, Gpu};

const LARGE: usize = 256 << 20;
const WINDOW: usize = 4;
const PIECES: usize = 4096;
const PIECE: usize = 4 << 10;
const PITCH: usize = 128 << 10;
/// Of one kernel's ping-pong. Its launch is then a thousandth of its time.
const ROUNDS: u32 = 10_000;
const TIME: Duration = Duration::from_millis(80);
/// The argument of the second process.
const FOLLOW: &str = "--follow";

fn main() -> Result<()> {
    match &std::env::args().skip(1).collect::<Vec<_>>()[..] {
        [] => lead(),
        [word] if word == FOLLOW => follow(),
        words => {
            eprintln!("gpulane-floors takes no arguments, and was given {words:?}");
            std::process::exit(2)
        }
    }
}

/// Microseconds. The first call is a warm-up.
fn median(mut work: impl FnMut() -> Result<()>) -> Result<f64> {
    work()?;
    let (start, mut times) = (Instant::now(), Vec::new());
    while times.is_empty() || start.elapsed() < TIME {
        let before = Instant::now();
        work()?;
        times.push(before.elapsed());
    }
    times.sort_unstable();
    Ok(times[times.len() / 2].as_secs_f64() * 1e6)
}

fn lead() -> Result<()> {
    let (board, memfd) = Board::create()?;
    // First, so that a machine with no GPU gets one message.
    gpulane::Context::open(0)?;
    let mut follower = Command::new(std::env::current_exe()?).arg(FOLLOW).stdin(memfd).spawn()?;
    let gpu = Gpu::open(WINDOW * LARGE)?;
    board.ask(Turn::Export)?;
    let opening = Instant::now();
    let (ours, theirs) = (gpu.memory, gpu.import(board.handle())?);
    let mut figures = BTreeMap::from([("open_us".to_owned(), opening.elapsed().as_secs_f64() * 1e6)]);

    for size in [8, 64 << 10, 1 << 20] {
        let round_trip = median(|| {
            gpu.copy_and_wait(theirs, ours, size)?;
            gpu.copy_and_wait(ours, theirs, size)?;
            board.ask(Turn::Answer)
        })?;
        figures.insert(format!("ping_pong_{size}_us"), round_trip / 2.0);
    }
    let round_trip =
        median(|| gpu.word(ours + 8, ours, Completion::Kernel).and_then(|()| board.ask(Turn::Compute)))?;
    figures.insert("turns_us".into(), round_trip / 2.0);

    let mut best = f64::MAX;
    for completion in Completion::ALL {
        best = best.min(median(|| gpu.word(ours, theirs, completion))?);
    }
    figures.insert("get_us".into(), best);

    let (mut words, mut done) = (gpu.context.alloc::<u32>(128)?, (0..).step_by(ROUNDS as usize));
    let kernel = median(|| gpu.ping_pong(&mut words, done.next().unwrap_or(0), ROUNDS))?;
    figures.insert("put_signal_us".into(), kernel / f64::from(2 * ROUNDS));

    let offsets = (0..WINDOW).map(|index| (index * LARGE) as u64);
    let window = median(|| {
        offsets.clone().try_for_each(|offset| gpu.copy(theirs + offset, ours + offset, LARGE))?;
        gpu.wait()
    })?;
    figures.insert("copy_gbps".into(), (WINDOW * LARGE) as f64 / window / 1e3);

    let [to, from] = [theirs, ours].map(|base| {
        let mut places: Vec<_> = (0..PIECES).map(|place| base + (place * PITCH) as u64).collect();
        fastrand::shuffle(&mut places);
        places
    });
    let mut list = gpu.context.alloc_pinned::<[u64; 2]>(PIECES)?;
    list.iter_mut().zip(to.into_iter().zip(from)).for_each(|(entry, pair)| *entry = pair.into());
    figures.insert("pieces_us".into(), median(|| gpu.pieces(&list, PIECE))?);

    let mut pinned = gpu.context.alloc_pinned::<u8>(LARGE)?;
    figures.insert("pinned_gbps".into(), LARGE as f64 / median(|| gpu.download(&mut pinned))? / 1e3);

    gpu.close(theirs)?;
    board.ask(Turn::Leave)?;
    ensure!(follower.wait()?.success(), "the second process failed");
    println!("{}", serde_json::to_string_pretty(&figures)?);
    Ok(())
}

fn follow() -> Result<()> {
    set_parent_process_death_signal(Some(Signal::KILL))?;
    let (board, gpu) = (Board::open(std::io::stdin())?, Gpu::open(WINDOW * LARGE)?);
    loop {
        let turn = board.next()?;
        match turn {
            Turn::Export => board.set_handle(gpu.export()?),
            Turn::Compute => gpu.word(gpu.memory + 8, gpu.memory, Completion::Kernel)?,
            Turn::Answer | Turn::Leave => {}
        }
        board.answer();
        if turn == Turn::Leave {
            return Ok(());
        }
    }
}
