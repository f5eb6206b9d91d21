//! A `gpulane serve` that ends when it is dropped.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

/// A running server.
pub struct Server {
    /// Its listening process.
    pub child: Child,
    /// `host:port`.
    pub at: String,
}

impl Server {
    /// `command` runs `gpulane`. The server takes a free port of `ip`.
    pub fn start(command: &mut Command, ip: impl std::fmt::Display, flags: &[&str]) -> Self {
        let command = command.args(["serve", "--listen", &format!("{ip}:0")]).args(flags);
        let (mut child, mut line) = (command.stdout(Stdio::piped()).spawn().unwrap(), String::new());
        BufReader::new(child.stdout.take().unwrap()).read_line(&mut line).unwrap();
        let at = line.trim().split_once(" at ").expect("the server did not start").1.into();
        Self { child, at }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}
