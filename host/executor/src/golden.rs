//! A host may be given an executor of another release, so all that the two once sent each other must keep its meaning.

use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;

use crate::{
    Ending, FileError, FileReply, FileRequest, Frame, GREETING, Ready, item,
    protocol::Request,
    tree::{Tree, TreeRequest},
};

const FROM_HOST: &[u8] = include_bytes!("../../../tests/golden/executor-1-from-host.bin");
const FROM_EXECUTOR: &[u8] = include_bytes!("../../../tests/golden/executor-1-from-executor.bin");

/// Each frame must be encoded as it was.
fn frames(mut bytes: &[u8]) -> Vec<Frame<'_>> {
    let mut frames = Vec::new();
    while !bytes.is_empty() {
        let (frame, length) = Frame::decode(bytes).unwrap().unwrap();
        let mut encoded = Vec::new();
        frame.encode(&mut encoded);
        assert_eq!(encoded, &bytes[..length]);
        frames.push(frame);
        bytes = &bytes[length..];
    }
    frames
}

/// Whether `new` is `old` with at most some more fields.
fn extends(new: &Value, old: &Value) -> bool {
    match old {
        Value::Object(fields) => {
            fields.iter().all(|(name, old)| new.get(name).is_some_and(|new| extends(new, old)))
        }
        _ => new == old,
    }
}

/// Reads a message, which must be written as it was.
fn message<T: DeserializeOwned + Serialize>(json: &[u8]) -> T {
    let message: T = serde_json::from_slice(json).unwrap();
    let (new, old) =
        (serde_json::to_value(&message).unwrap(), serde_json::from_slice::<Value>(json).unwrap());
    assert!(extends(&new, &old), "{old} has become {new}");
    message
}

fn listing_keeps_its_bytes(step: &TreeRequest, bytes: &[u8]) {
    let mut encoded = Vec::new();
    match step {
        TreeRequest::Scan { .. } => encoded = Tree::decode_scan(bytes).unwrap().encode().unwrap(),
        TreeRequest::Watch { .. } | TreeRequest::Updates { .. } => {
            for (path, found) in item::decode(bytes, usize::MAX).unwrap() {
                item::encode(&path, found.as_ref(), &mut encoded);
            }
        }
        _ => return,
    }
    assert_eq!(encoded, bytes);
}

#[test]
fn a_session_of_the_first_protocol_keeps_its_meaning_and_its_bytes() {
    let answers = frames(FROM_EXECUTOR.strip_prefix(GREETING.as_bytes()).unwrap());
    let mut requests = 0;
    for frame in frames(FROM_HOST) {
        let Frame::Open { stream: opened, count, request } = frame else { continue };
        let mut answer = Vec::new();
        for frame in &answers {
            match *frame {
                Frame::Data { stream, bytes } if stream == opened => answer.extend_from_slice(bytes),
                _ => {}
            }
        }
        let (length, rest) = answer.split_first_chunk::<4>().unwrap();
        let (json, content) = rest.split_at(u32::from_be_bytes(*length) as usize);
        let request: Request = message(request);
        assert_eq!(request.streams(), count);
        match request {
            Request::Start(_) => assert!(message::<Result<Ready, String>>(json).is_ok()),
            Request::Execute { .. } => assert!(message::<Result<Ending, String>>(json).is_ok()),
            Request::File(FileRequest::Tree { step, .. }) => {
                assert!(message::<Result<FileReply, FileError>>(json).is_ok());
                listing_keeps_its_bytes(&step, content);
            }
            Request::File(_) => _ = message::<Result<FileReply, FileError>>(json),
            Request::Accept => message::<()>(json),
            Request::Stop => assert!(message::<Result<(), String>>(json).is_ok()),
        }
        requests += 1;
    }
    assert_eq!(requests, 25);
}
