//! bincode, kept behind this one module. It encodes frames and a Rust loop's private state.

use bincode::config::{self, Configuration};
use serde::{Deserialize, Serialize};

use crate::FrameError;

const CONFIG: Configuration = config::standard();

/// Appends the encoding of `value` to `out`.
pub fn encode(value: &impl Serialize, out: &mut Vec<u8>) -> Result<(), FrameError> {
    bincode::serde::encode_into_std_write(value, out, CONFIG).map(drop).map_err(FrameError::malformed)
}

/// Decodes a value that fills `bytes` exactly.
pub fn decode<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Result<T, FrameError> {
    match bincode::serde::borrow_decode_from_slice(bytes, CONFIG) {
        Ok((value, used)) if used == bytes.len() => Ok(value),
        Ok(_) => Err(FrameError::malformed("bytes follow the value")),
        Err(error) => Err(FrameError::malformed(error)),
    }
}
