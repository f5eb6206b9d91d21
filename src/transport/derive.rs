//! Secrets that follow from a key, for the layers above.

use super::Context;
use super::secret::Key;

impl Key {
    /// Bytes that only holders of the key can work out. The label keeps them apart from the handshake's proofs.
    pub(crate) fn derive(&self, salt: &[u8; 32]) -> [u8; 32] {
        self.prove(&[b"derived by gpulane", salt])
    }
}

impl Context {
    pub(crate) fn key(&self) -> Option<&Key> {
        self.info.config.key.as_ref()
    }
}
