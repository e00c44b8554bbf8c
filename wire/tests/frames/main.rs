//! The wire's golden frames, its generated schema, and how its codecs take hostile bytes.

mod golden;
mod hostile;
mod schema;

use std::path::Path;

use serde::de::DeserializeOwned;
use turnhost_wire::{Codec, Deframer, FrameError, VERSION};

const CODECS: [Codec; 2] = [Codec::Json, Codec::Bincode];

fn framed(codec: Codec, payload: &[u8]) -> Vec<u8> {
    [&(payload.len() as u32).to_be_bytes()[..], &[VERSION, codec as u8], payload].concat()
}

fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<Option<T>, FrameError> {
    let mut deframer = Deframer::default();
    deframer.push(bytes);
    Ok(deframer.pop()?.map(|(frame, _)| frame))
}

/// Fails unless the file at `path` holds `text`. With `UPDATE_GENERATED` set, it makes that so.
fn assert_fresh(path: &str, text: &str) {
    let file = Path::new(env!("CARGO_MANIFEST_DIR")).join(path);
    if std::env::var_os("UPDATE_GENERATED").is_some() {
        std::fs::write(&file, text).unwrap();
    }
    let stale = std::fs::read_to_string(file).ok().as_deref() != Some(text);
    assert!(!stale, "wire/{path} is stale; run this test again with UPDATE_GENERATED=1");
}
