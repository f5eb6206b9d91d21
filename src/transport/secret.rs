//! The shared key that lets other hosts and other users connect.

use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::Arc;

use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;
use zeroize::Zeroizing;

use crate::process::{unguessable, variable};
use crate::{Error, Result};

/// Whoever overhears a challenge can try guesses at leisure.
const MIN_BYTES: usize = 16;
const MAX_BYTES: usize = 4096;

pub(super) type Proof = [u8; 32];

/// A secret that all the processes of a job share. It is proved by challenge, and is never sent or printed.
///
/// ```
/// let context = gpulane::Context::builder().key(gpulane::Key::generate()?).host()?;
/// assert!(context.has_key());
/// # Ok::<(), gpulane::Error>(())
/// ```
#[derive(Clone)]
pub struct Key(Arc<Zeroizing<Vec<u8>>>);

opaque_debug!(Key);

impl Key {
    /// A key of 16 to 4,096 bytes.
    pub fn from_bytes(bytes: impl AsRef<[u8]>) -> Result<Self> {
        Self::checked("the key", bytes.as_ref())
    }

    /// The key in a file, without the white space around it.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self> {
        let (path, mut bytes) = (path.as_ref(), Zeroizing::new(Vec::with_capacity(4 * MAX_BYTES)));
        let mut read = || {
            let file = std::fs::File::open(path)?;
            if file.metadata()?.permissions().mode() & 0o004 != 0 {
                tracing::warn!("every user can read the key in {}", path.display());
            }
            file.take(2 * MAX_BYTES as u64).read_to_end(&mut bytes)
        };
        read().map_err(|cause| Error::io(format!("read the key in {}", path.display()), cause))?;
        Self::checked(&format!("the key in {}", path.display()), bytes.trim_ascii())
    }

    /// A new random key. It is 64 hexadecimal digits, so that a variable or a file can hold it.
    pub fn generate() -> Result<Self> {
        let random = Zeroizing::new(unguessable::<64>()?);
        let digits = random.iter().map(|byte| b"0123456789abcdef"[usize::from(byte % 16)]);
        Ok(Self(Arc::new(Zeroizing::new(digits.collect()))))
    }

    /// The secret itself, to hand to the job's other processes by a way that you trust.
    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    fn checked(what: &str, bytes: &[u8]) -> Result<Self> {
        match bytes.len() {
            MIN_BYTES..=MAX_BYTES => Ok(Self(Arc::new(Zeroizing::new(bytes.into())))),
            _ => Err(Error::invalid(format!(
                "{what} must have {MIN_BYTES} to {MAX_BYTES} bytes; `openssl rand -hex 32` makes a good one"
            ))),
        }
    }

    pub(super) fn from_environment() -> Result<Option<Self>> {
        match (variable("GPULANE_KEY"), variable("GPULANE_KEY_FILE")) {
            (Some(_), Some(_)) => Err(Error::invalid("set GPULANE_KEY or GPULANE_KEY_FILE, not both")),
            (Some(text), None) => {
                Self::checked("GPULANE_KEY", Zeroizing::new(text.into_encoded_bytes()).trim_ascii()).map(Some)
            }
            (None, file) => file.map(Self::from_file).transpose(),
        }
    }

    fn mac(&self, parts: &[&[u8]]) -> Hmac<Sha256> {
        let mac = Hmac::new_from_slice(&self.0).expect("HMAC takes a key of any length");
        parts.iter().fold(mac, |mac: Hmac<Sha256>, part| mac.chain_update(part))
    }

    pub(super) fn prove(&self, parts: &[&[u8]]) -> Proof {
        self.mac(parts).finalize().into_bytes().into()
    }

    /// It takes the same time wherever the proof differs.
    pub(super) fn accepts(&self, parts: &[&[u8]], proof: &Proof) -> bool {
        self.mac(parts).verify_slice(proof).is_ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_proof_is_hmac_sha256() {
        // The first case of RFC 4231.
        let key = Key::from_bytes([0x0b; 20]).unwrap();
        let proof = key.prove(&[b"Hi ", b"There"]);
        assert_eq!(proof[..8], [0xb0, 0x34, 0x4c, 0x61, 0xd8, 0xdb, 0x38, 0x53]);
        assert!(key.accepts(&[b"Hi There"], &proof) && !key.accepts(&[b"Hi there"], &proof));
    }

    #[test]
    fn a_key_is_never_printed() {
        let key = Key::from_bytes("correct horse battery staple").unwrap();
        let printed = format!(
            "{key:?} {:?} {:?}",
            crate::Context::builder().key(key.clone()),
            Key::from_bytes("horse")
        );
        assert!(!printed.contains("horse") && !printed.contains("104, 111"), "{printed}");
    }

    #[test]
    fn a_file_holds_a_generated_key_with_or_without_a_newline() {
        let (key, file) = (Key::generate().unwrap(), tempfile::NamedTempFile::new().unwrap());
        assert_ne!(key.as_bytes(), Key::generate().unwrap().as_bytes());
        assert!(Key::from_file(&file).unwrap_err().to_string().contains("16 to 4096 bytes"));
        std::fs::write(&file, [key.as_bytes(), b"\n"].concat()).unwrap();
        assert_eq!(Key::from_file(&file).unwrap().as_bytes(), key.as_bytes());
    }
}
