//! A server's GPU beside a local one: launches per second, and a large upload, over UCX's TCP on loopback.
//!
//! UCX's own rate comes from `ucx_perftest`, which must be on `PATH` and belong to the UCX that gpulane loads.

use std::net::TcpListener;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, ensure};
use gpulane::cudarc::driver::{CudaContext, LaunchConfig, PushKernelArg};
use gpulane::devices::{Device, DeviceMap, Launch};
use gpulane_testkit::{is_simulated, program};

const PTX: &str = include_str!("../../../tests/kernels/kernels.ptx");
const LAUNCHES: u32 = 50_000;
const UPLOAD: usize = 256 << 20;
const ROUNDS: usize = 7;

/// Of [`ROUNDS`] runs, after one that is not counted.
fn median_seconds(mut run: impl FnMut() -> Result<()>) -> Result<f64> {
    let mut time = |_| {
        let start = Instant::now();
        run().map(|()| start.elapsed())
    };
    let mut times = (0..=ROUNDS).map(&mut time).collect::<Result<Vec<_>>>()?.split_off(1);
    times.sort();
    Ok(times[ROUNDS / 2].as_secs_f64())
}

/// The baseline: cudarc's thin call of `cuLaunchKernel`, with its event tracking off.
fn driver_launches() -> Result<f64> {
    let context = CudaContext::new(0)?;
    // SAFETY: there is one stream.
    unsafe { context.disable_event_tracking() };
    let (stream, add) = (context.new_stream()?, context.load_module(PTX.into())?.load_function("test_add")?);
    let mut counter = stream.alloc_zeros::<u32>(1)?;
    let shape = LaunchConfig { grid_dim: (1, 1, 1), block_dim: (1, 1, 1), shared_mem_bytes: 0 };
    let seconds = median_seconds(|| {
        for _ in 0..LAUNCHES {
            // SAFETY: the kernel adds to one word.
            unsafe { stream.launch_builder(&add).arg(&mut counter).arg(&1u64).arg(&1u32).launch(shape) }?;
        }
        Ok(stream.synchronize()?)
    })?;
    Ok(f64::from(LAUNCHES) / seconds)
}

fn device_launches(device: &Device) -> Result<f64> {
    let (stream, add) = (device.new_stream()?, device.load_ptx(PTX)?.kernel("test_add")?);
    let (counter, mut count) = (device.alloc::<u32>(1)?, [0]);
    let seconds = median_seconds(|| {
        for _ in 0..LAUNCHES {
            // SAFETY: the kernel adds to one word.
            unsafe {
                stream.launch(&Launch::new(&add, [1; 3], [1; 3]).buffer(&counter).value(&1u64).value(&1u32))
            }?;
        }
        Ok(stream.synchronize()?)
    })?;
    stream.download(&counter, &mut count)?;
    ensure!(count == [LAUNCHES * (ROUNDS as u32 + 1)], "only {count:?} launches ran");
    Ok(f64::from(LAUNCHES) / seconds)
}

/// In GB/s, from pageable memory until the stream is synchronised.
fn upload(device: &Device) -> Result<f64> {
    let data: Vec<u64> = (0..UPLOAD as u64 / 8).collect();
    let (stream, buffer) = (device.new_stream()?, device.alloc(data.len())?);
    let seconds = median_seconds(|| Ok(stream.upload(&data, &buffer).and(stream.synchronize())?))?;
    let mut back = vec![0; data.len()];
    stream.download(&buffer, &mut back)?;
    ensure!(back == data, "the upload changed the data");
    Ok(UPLOAD as f64 / seconds / 1e9)
}

/// In GB/s.
fn ucx_alone() -> Result<f64> {
    let port = TcpListener::bind("127.0.0.1:0")?.local_addr()?.port();
    let perftest = |host: &[&str]| {
        let flags = format!("-p {port} -t tag_bw -s {UPLOAD} -n {ROUNDS} -w 1 -O 1 -f -v");
        let mut command = Command::new("timeout");
        command.args(["15", "ucx_perftest"]).args(host).args(flags.split(' '));
        command
    };
    let mut server = perftest(&[]).stdout(Stdio::null()).spawn()?;
    std::thread::sleep(Duration::from_secs(1));
    let output = perftest(&["127.0.0.1"]).output();
    server.wait()?;
    let output = output?;
    // Its last line has the iterations, three latencies, and then the average and the overall MiB/s.
    let text = String::from_utf8_lossy(&output.stdout);
    let rate = text.lines().filter_map(|line| line.split(',').nth(5)?.trim().parse::<f64>().ok()).next_back();
    Ok(rate.with_context(|| format!("{output:?}"))? * f64::from(1 << 20) / 1e9)
}

fn main() -> Result<()> {
    // `cargo test --benches` runs this without the flag.
    if !std::env::args().any(|word| word == "--bench") {
        return Ok(());
    }
    let key = String::from_utf8(gpulane::Key::generate()?.as_bytes().into())?;
    for (name, value) in
        [("GPULANE_LANES", "ucx"), ("UCX_TLS", "tcp"), ("UCX_NET_DEVICES", "lo"), ("GPULANE_KEY", &key)]
    {
        // SAFETY: this process has one thread so far.
        unsafe { std::env::set_var(name, value) };
    }
    let server = gpulane_testkit::Server::start(&mut Command::new(program("gpulane")), "127.0.0.1", &[]);
    let devices = DeviceMap::new(["0".into(), format!("{}/0", server.at)])?.open()?;
    let simulated = if is_simulated() { " (simulated: these figures say nothing about a GPU)" } else { "" };
    println!("{}{simulated}", devices[1].properties().name);

    let (driver, local) = (driver_launches()?, device_launches(&devices[0])?);
    println!("launches/s, the driver's own   {driver:>9.0}");
    println!("launches/s, local device       {local:>9.0}");
    let remote = device_launches(&devices[1])?;
    println!(
        "launches/s, remote device      {remote:>9.0}  {:.0}% of the faster local rate",
        100.0 * remote / driver.max(local)
    );
    let stream = devices[1].new_stream()?;
    let round_trip = median_seconds(|| Ok((0..1000).try_for_each(|_| stream.synchronize())?))?;
    println!("µs for a remote synchronize    {:>9.1}", round_trip * 1e3);

    let ours = upload(&devices[1])?;
    println!("GB/s, 256 MiB upload           {ours:>9.2}");
    match ucx_alone() {
        Ok(ucx) => println!(
            "GB/s, ucx_perftest tag_bw      {ucx:>9.2}  the upload reaches {:.0}%",
            100.0 * ours / ucx
        ),
        Err(error) => println!("UCX's own rate was not measured, as ucx_perftest gave no result: {error:#}"),
    }
    Ok(())
}
