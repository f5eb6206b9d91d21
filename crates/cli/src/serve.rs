//! `gpulane serve`.

use std::io::Write;
use std::net::ToSocketAddrs;
use std::num::NonZeroUsize;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context as _, Result, ensure};
use gpulane::devices::DeviceMap;
use gpulane::devices::server::{Server, run_session};
use gpulane::{Context, Key};
use tracing_subscriber::fmt::format::{Writer, debug_fn};

use crate::values::{HostPort, binary_size};

const DEFAULT_PORT: u16 = 7070;

const EXAMPLES: &str = "\
Examples:
  (umask 077; openssl rand -hex 32 > gpu.key)
  gpulane serve --key-file gpu.key
  gpulane serve --key-file gpu.key --listen 0.0.0.0:7070 --devices \"2 3\" --quota 20GiB

Whoever has the key can run code on these GPUs as this user. Traffic is not encrypted.";

/// Offers this host's GPUs to programs on other hosts
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Where to listen. The port is 7070 if none is given, and 0 takes a free one
    #[arg(long, value_name = "HOST[:PORT]", default_value = "127.0.0.1:7070")]
    listen: String,
    /// The GPUs to offer, in order: numbers, UUIDs or bus ids, or @ for all [default: $GPULANE_DEVICES, or @]
    #[arg(long, value_name = "SPEC")]
    devices: Option<DeviceMap>,
    /// The key that clients must have [default: $GPULANE_KEY or $GPULANE_KEY_FILE]
    #[arg(long, value_name = "FILE")]
    key_file: Option<PathBuf>,
    /// The most memory that one client's buffers may take, on all GPUs together (1G is 1GiB) [default: no limit]
    #[arg(long, value_name = "SIZE", value_parser = binary_size)]
    quota: Option<u64>,
    /// The most clients at once
    #[arg(long, value_name = "N", default_value = "16")]
    max_clients: NonZeroUsize,
    /// Be the process of one client
    #[arg(long, hide = true, exclusive = true)]
    session: bool,
}

pub fn run(args: Args) -> Result<()> {
    if args.session {
        return run_session()?
            .map_or(Ok(()), |unmodified| match gpulane_remote_server::serve(unmodified)? {});
    }
    let listen =
        HostPort::preferring_a_port(&args.listen).context("--listen")?.complete(None, DEFAULT_PORT)?;
    keep_ucx_on_loopback(&listen)?;
    log_warnings();
    let mut settings = Context::builder().progress_thread(true);
    if let Some(file) = &args.key_file {
        settings = settings.key(Key::from_file(file)?);
    }
    let context = settings.host()?;
    ensure!(
        context.has_key(),
        "a server runs its clients' code, so it needs a key: give --key-file, or set GPULANE_KEY_FILE or GPULANE_KEY"
    );
    let ordinals = args.devices.map_or_else(DeviceMap::from_env, Ok)?.ordinals()?;
    let listener = context.worker()?.listen(&listen)?;
    let plural = if ordinals.len() == 1 { "" } else { "s" };
    writeln!(std::io::stdout(), "serving {} GPU{plural} at {}", ordinals.len(), listener.local_addr())?;
    let (quota, max_clients) = (args.quota.map(|bytes| bytes as usize), args.max_clients.get());
    // A closed standard error must not end the service.
    let log = |line| drop(writeln!(std::io::stderr(), "gpulane serve: {line}"));
    match (Server { ordinals, quota, max_clients, session, log }).run(&listener)? {}
}

/// Prints the library's warnings, such as of a caller with the wrong key, as the server's own lines.
fn log_warnings() {
    let field = |line: &mut Writer<'_>, field: &tracing::field::Field, value: &dyn std::fmt::Debug| {
        match field.name() {
            "message" => write!(line, "gpulane serve: {value:?}"),
            name => write!(line, " ({name}: {value:?})"),
        }
    };
    let bare = tracing_subscriber::fmt().without_time().with_level(false).with_target(false);
    let warnings = bare.with_max_level(tracing::Level::WARN).fmt_fields(debug_fn(field));
    // Reporting that standard error is closed would panic.
    warnings.log_internal_errors(false).with_writer(std::io::stderr).init();
}

/// UCX opens ports of its own, on every interface unless it is told.
fn keep_ucx_on_loopback(listen: &str) -> Result<()> {
    const DEVICES: &str = "UCX_NET_DEVICES";
    let mut addresses =
        listen.to_socket_addrs().with_context(|| format!("--listen {listen} is no host:port"))?;
    if addresses.all(|address| address.ip().is_loopback()) && std::env::var_os(DEVICES).is_none() {
        // SAFETY: this process has one thread so far.
        unsafe { std::env::set_var(DEVICES, "lo") };
    }
    Ok(())
}

pub fn session() -> Command {
    // This path still leads to the running program after an upgrade has replaced its file.
    let mut command = Command::new("/proc/self/exe");
    command
        .arg0("gpulane")
        .args(["serve", "--session"])
        .env_remove("GPULANE_KEY")
        .env_remove("GPULANE_KEY_FILE");
    command
}
