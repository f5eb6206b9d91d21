//! How a new connection and its session show each other that they have the key, without sending it.

use std::io::{self, Read, Write};

use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

/// The connection that carries calls and notices.
pub const CALLS: u8 = 0;
/// The connection that carries answers.
pub const ANSWERS: u8 = 1;

type Bytes = [u8; 32];

fn signature(key: &Bytes, signer: &[u8], role: u8, nonces: [&Bytes; 2]) -> Hmac<Sha256> {
    let mut mac = Hmac::new_from_slice(key).expect("it takes a key of any length");
    [b"gpulane remote ", signer, &[role], nonces[0], nonces[1]].into_iter().for_each(|part| mac.update(part));
    mac
}

fn nonce() -> io::Result<Bytes> {
    let mut nonce = [0; 32];
    getrandom::fill(&mut nonce).map(|()| nonce).map_err(|cause| io::Error::other(cause.to_string()))
}

fn receive<const N: usize>(socket: &mut impl Read) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    socket.read_exact(&mut bytes).map(|()| bytes)
}

fn verify(socket: &mut impl Read, expected: Hmac<Sha256>) -> io::Result<()> {
    expected.verify_slice(&receive::<32>(socket)?).map_err(|_| io::Error::other("it has the wrong key"))
}

/// The client's part.
pub fn offer(mut socket: impl Read + Write, key: &Bytes, role: u8) -> io::Result<()> {
    let (theirs, ours) = (receive(&mut socket)?, nonce()?);
    let proof = signature(key, b"client", role, [&theirs, &ours]).finalize().into_bytes();
    socket.write_all(&[&[role][..], &ours, &proof].concat())?;
    verify(&mut socket, signature(key, b"session", role, [&theirs, &ours]))
}

/// The session's part. It gives the connection's role.
pub fn demand(mut socket: impl Read + Write, key: &Bytes) -> io::Result<u8> {
    let ours = nonce()?;
    socket.write_all(&ours)?;
    let ([role], theirs) = (receive(&mut socket)?, receive(&mut socket)?);
    verify(&mut socket, signature(key, b"client", role, [&ours, &theirs]))?;
    socket.write_all(&signature(key, b"session", role, [&ours, &theirs]).finalize().into_bytes())?;
    Ok(role)
}
