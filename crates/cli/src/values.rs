//! How every subcommand reads a size, a time and a `host:port`.

use std::net::Ipv6Addr;
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, Error, Result, bail, ensure};
use gpulane_placement::{Letter, parse_size};

/// A size for a flag at which `1M` has always been 2^20.
pub fn binary_size(text: &str) -> Result<u64> {
    size(text, Letter::Binary)
}

/// A size for a flag at which `1M` has always been 10^6.
pub fn decimal_size(text: &str) -> Result<u64> {
    size(text, Letter::Decimal)
}

/// Tells standard error what it made of a spelling that another flag reads differently.
fn size(text: &str, letter: Letter) -> Result<u64> {
    let (text, bytes) = (text.trim(), parse_size(text, letter).map_err(Error::msg)?);
    if parse_size(text, Letter::Binary) != parse_size(text, Letter::Decimal) {
        let (same, other) = if letter == Letter::Binary { ("iB", "B") } else { ("B", "iB") };
        eprintln!(
            "gpulane: {text} is read as {text}{same} here, {bytes} bytes; write {text}{same} or {text}{other}, \
             which mean the same everywhere"
        );
    }
    Ok(bytes)
}

/// `500ms`, `1m 30s`, or a plain number of seconds.
pub fn time(text: &str) -> Result<Duration> {
    let time = match text.trim().parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).map_err(Error::from),
        Err(_) => humantime::parse_duration(text).map_err(Error::from),
    };
    time.map_err(|cause| Error::msg(format!("{text:?} is not a time such as 30, 1.5s or 500ms: {cause}")))
}

/// `host` or `host:port`. An IPv6 address needs brackets to take a port.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct HostPort {
    host: String,
    port: Option<u16>,
}

impl FromStr for HostPort {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (host, port) = match text.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
            Some((host, "")) => (host, None),
            Some((host, rest)) => (host, Some(rest.strip_prefix(':').unwrap_or("]"))),
            None if is_ipv6(text) => (text, None),
            None => text.split_once(':').map_or((text, None), |(host, port)| (host, Some(port))),
        };
        let is_host = is_ipv6(host) || !(host.is_empty() || host.contains([':', '[', ']']));
        match port.map(str::parse).transpose() {
            Ok(port) if is_host => Ok(Self { host: host.into(), port }),
            _ => bail!(
                "{text:?} is no host:port such as node1, node1:7070 or [::1]:7070, with a port up to 65535"
            ),
        }
    }
}

/// With or without a zone, as in `fe80::1%eth0`.
fn is_ipv6(text: &str) -> bool {
    let (address, zone) = text.split_once('%').unwrap_or((text, ""));
    address.parse::<Ipv6Addr>().is_ok() && !zone.contains(':')
}

impl HostPort {
    /// For `serve --listen`, where `::1:7070` has always been port 7070 of `::1`, though it is an address too.
    pub fn preferring_a_port(text: &str) -> Result<Self> {
        let Some((host, port)) = text.rsplit_once(':').filter(|(host, _)| is_ipv6(host)) else {
            return text.parse();
        };
        let port =
            port.parse().with_context(|| format!("{text:?} is no host:port; put the address in brackets"))?;
        eprintln!("gpulane: {text} is read as [{host}]:{port} here; the brackets mean the same everywhere");
        Ok(Self { host: host.into(), port: Some(port) })
    }

    /// `host:port`, with its own port, or else that of a `--port` flag, or else `default`.
    pub fn complete(&self, flag: Option<u16>, default: u16) -> Result<String> {
        let Self { host, port } = self;
        if let Some((own, flag)) = port.zip(flag) {
            ensure!(own == flag, "{host} is given two ports: {own}, and {flag} by --port");
        }
        let port = port.or(flag).unwrap_or(default);
        Ok(if is_ipv6(host) { format!("[{host}]:{port}") } else { format!("{host}:{port}") })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_has_a_unit_or_is_seconds() {
        for (text, milliseconds) in
            [("0", 0), ("0.25", 250), ("1s", 1000), ("1.5s", 1500), ("1m 2ms", 60_002)]
        {
            assert_eq!(time(text).unwrap(), Duration::from_millis(milliseconds), "{text}");
        }
        for text in ["", "-1", "inf", "nan", "1e30", "soon", "3 furlongs"] {
            assert!(time(text).unwrap_err().to_string().contains("is not a time"), "{text}");
        }
    }

    #[test]
    fn a_host_takes_its_own_port_or_the_default() {
        for (text, whole) in [
            ("node1", "node1:9"),
            ("node1:0", "node1:0"),
            ("127.0.0.1:34351", "127.0.0.1:34351"),
            ("::1", "[::1]:9"),
            ("::1:80", "[::1:80]:9"),
            ("[::1]", "[::1]:9"),
            ("[::1]:80", "[::1]:80"),
            ("fe80::1%2", "[fe80::1%2]:9"),
        ] {
            assert_eq!(text.parse::<HostPort>().unwrap().complete(None, 9).unwrap(), whole);
        }
        for text in ["", ":80", "node1:", "node1:65536", "node1:80:80", "[::1", "[::1]80", "[]:80"] {
            assert!(text.parse::<HostPort>().unwrap_err().to_string().contains("is no host:port"), "{text}");
        }
    }

    #[test]
    fn a_port_flag_must_agree_with_the_host() {
        let complete = |text: &str, flag| text.parse::<HostPort>()?.complete(Some(flag), 9);
        assert_eq!([complete("a", 7).unwrap(), complete("a:7", 7).unwrap()], ["a:7"; 2]);
        assert!(complete("a:7", 8).unwrap_err().to_string().contains("two ports"));
    }

    #[test]
    fn a_listening_address_may_have_a_port_without_brackets() {
        for (text, whole) in
            [("::1:7070", "[::1]:7070"), (":::0", "[::]:0"), ("::1", "[::1]:9"), ("a", "a:9")]
        {
            assert_eq!(HostPort::preferring_a_port(text).unwrap().complete(None, 9).unwrap(), whole);
        }
    }
}
