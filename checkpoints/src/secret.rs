//! A run's secret, from which its references, call ids, digests and salts are derived and so never stored.

use std::fmt;

use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

/// Random bytes from the operating system.
pub fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).expect("the operating system provides randomness");
    bytes
}

/// The secret of one run. It stays in the store and the host, and is in no event or export.
#[derive(Clone)]
pub struct RunSecret {
    bytes: [u8; 32],
    keyed: Hmac<Sha256>,
}

impl RunSecret {
    /// Wraps 32 random bytes.
    pub fn new(bytes: [u8; 32]) -> Self {
        Self { bytes, keyed: Hmac::new_from_slice(&bytes).expect("HMAC takes keys of any length") }
    }

    pub(crate) fn bytes(&self) -> &[u8; 32] {
        &self.bytes
    }

    /// Bytes that nobody can predict without the secret. Each `purpose` gives unrelated ones.
    pub fn derive<const N: usize>(&self, purpose: &str, inputs: &[&[u8]]) -> [u8; N] {
        const { assert!(N <= 32) };
        let mut mac = self.keyed.clone();
        for part in std::iter::once(&purpose.as_bytes()).chain(inputs) {
            mac.update(&(part.len() as u64).to_be_bytes());
            mac.update(part);
        }
        let digest = mac.finalize().into_bytes();
        std::array::from_fn(|index| digest[index])
    }

    /// The salt for the content of record `seq`. Without it, short content could be guessed from its digest.
    pub fn salt(&self, seq: u64) -> [u8; 16] {
        self.derive("salt", &[&seq.to_be_bytes()])
    }
}

impl fmt::Debug for RunSecret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("RunSecret")
    }
}
