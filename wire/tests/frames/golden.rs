//! Released frames never change. To add one, append a line with its `name` and `frame`, and update.

use std::fmt::Debug;

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::Value;
use turnhost_wire::{Codec, Deframer, HostFrame, WorkerFrame};

use crate::{CODECS, assert_fresh, decode};

pub const WORKER: &str = include_str!("../../golden/worker.jsonl");
pub const HOST: &str = include_str!("../../golden/host.jsonl");

/// A frame, and its bytes in each codec, with the header, in hexadecimal.
#[derive(Serialize, Deserialize)]
pub struct Golden<T = Value> {
    name: String,
    pub frame: T,
    json: Option<String>,
    bincode: Option<String>,
}

pub fn read<T: DeserializeOwned>(file: &str) -> Vec<Golden<T>> {
    file.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

pub fn encode(codec: Codec, frame: &impl Serialize) -> Vec<u8> {
    let mut bytes = Vec::new();
    codec.encode(frame, &mut bytes).unwrap();
    bytes
}

fn holds<T: Serialize + DeserializeOwned + PartialEq + Debug>(path: &str, file: &str) {
    let mut lines = String::new();
    for mut golden in read::<T>(file) {
        for (codec, kept) in [(Codec::Json, &mut golden.json), (Codec::Bincode, &mut golden.bincode)] {
            let bytes = encode(codec, &golden.frame);
            // An update fills in only what is missing, so it cannot bless a changed encoding.
            let kept = kept.get_or_insert_with(|| hex::encode(&bytes));
            assert_eq!(&hex::encode(&bytes), kept, "{} has changed in {codec:?}", golden.name);
            assert_eq!(decode::<T>(&bytes).unwrap().as_ref(), Some(&golden.frame));
        }
        lines += &(serde_json::to_string(&golden).unwrap() + "\n");
    }
    assert_fresh(path, &lines);
}

#[test]
fn worker_frames_keep_their_bytes() {
    holds::<WorkerFrame>("golden/worker.jsonl", WORKER);
}

#[test]
fn host_frames_keep_their_bytes() {
    holds::<HostFrame>("golden/host.jsonl", HOST);
}

#[test]
fn a_stream_gives_the_same_frames_wherever_it_splits() {
    let goldens = read::<WorkerFrame>(WORKER);
    let sent: Vec<_> =
        goldens.iter().flat_map(|golden| CODECS.map(|codec| (golden.frame.clone(), codec))).collect();
    let stream: Vec<u8> = sent.iter().flat_map(|(frame, codec)| encode(*codec, frame)).collect();
    for size in 1..200 {
        let (mut deframer, mut received) = (Deframer::default(), Vec::new());
        for chunk in stream.chunks(size) {
            deframer.push(chunk);
            received.extend(std::iter::from_fn(|| deframer.pop::<WorkerFrame>().unwrap()));
        }
        assert_eq!(received, sent, "in chunks of {size}");
        assert!(!deframer.is_mid_frame());
    }
}
