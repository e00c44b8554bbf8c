//! The library's fuzz targets that belong to no one module.

use turnhost_checkpoints::{PublicKey, SigningKey, verify_receipt};
use turnhost_wire::{Deframer, WorkerFrame};

use crate::{
    assemble, config,
    fuzz::{Parser, check_one_of, fuzz, seeds_of},
    launch, model, network, policy, sandbox, snapshot, tool,
};

/// Whatever is taken for a frame means the same once it is encoded again.
#[test]
fn fuzz_frames() {
    let golden = include_str!("../../wire/golden/worker.jsonl").lines();
    let golden = golden.map(|line| serde_json::from_str::<serde_json::Value>(line).unwrap());
    let seeds =
        golden.flat_map(|frame| ["json", "bincode"].map(|codec| hex::decode(frame[codec].as_str().unwrap())));
    fuzz(seeds.map(Result::unwrap).collect(), |bytes| {
        // A mutation seldom keeps the length right, so the bytes are also tried under a length that is.
        let length = (bytes.len().saturating_sub(turnhost_wire::HEADER_BYTES) as u32).to_be_bytes();
        for bytes in [bytes, &[&length, bytes.get(4..).unwrap_or_default()].concat()] {
            let mut stream = Deframer::default();
            stream.push(bytes);
            while let Ok(Some((frame, codec))) = stream.pop::<WorkerFrame>() {
                let (mut encoded, mut again) = (Vec::new(), Deframer::default());
                codec.encode(&frame, &mut encoded).unwrap();
                again.push(&encoded);
                assert_eq!(again.pop(), Ok(Some((frame, codec))));
            }
        }
    });
}

/// Nothing verifies but what was signed.
#[test]
fn fuzz_receipts() {
    const SIGNED: [&str; 2] = [
        include_str!("../../tests/golden/receipt-1.jsonl"),
        include_str!("../../tests/golden/receipt-without-content-1.jsonl"),
    ];
    static KEY: std::sync::LazyLock<PublicKey> =
        std::sync::LazyLock::new(|| SigningKey::from_seed([7; 32]).public());
    assert!(SIGNED.iter().all(|receipt| verify_receipt(receipt.as_bytes(), &KEY).is_ok()));
    fuzz(SIGNED.map(Vec::from).into(), |bytes| {
        if verify_receipt(bytes, &KEY).is_ok() {
            let (text, is_valid) = crate::text::decode(bytes);
            assert!(is_valid && SIGNED.iter().any(|signed| signed.lines().eq(text.trim_end().lines())));
        }
    });
}

/// What users write, and what the store holds.
#[test]
fn fuzz_files() {
    const PARSERS: &[Parser] = &[
        policy::fuzz::RULES,
        network::fuzz::HOST_PATTERNS,
        config::fuzz::SETTINGS,
        #[cfg(feature = "postgres")]
        config::fuzz::POSTGRES_ADDRESSES,
        sandbox::fuzz::TOOLCHAIN_SETTINGS,
        tool::mcp::fuzz::REFERENCES,
        tool::mcp::fuzz::FILES,
        launch::fuzz::MANIFESTS,
        model::fuzz::SCRIPTS,
        assemble::fuzz::SKILLS,
        snapshot::fuzz::NODES,
        snapshot::fuzz::BLOBS,
    ];
    fuzz(seeds_of(PARSERS), |bytes| check_one_of(PARSERS, bytes));
}

/// What models, agent programs and tools send.
#[test]
fn fuzz_text() {
    const PARSERS: &[Parser] = &[
        model::fuzz::THINK_TAGS,
        model::fuzz::CALLS_IN_TEXT,
        model::fuzz::RELAYED_REQUESTS,
        model::fuzz::RELAYED_RESPONSES,
        tool::fuzz::ARGUMENTS,
        tool::fuzz::TERMINAL_OUTPUT,
        tool::fuzz::PAGES,
        tool::fuzz::GLOBS,
    ];
    fuzz(seeds_of(PARSERS), |bytes| check_one_of(PARSERS, bytes));
}
