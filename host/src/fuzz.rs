//! Fuzz targets are tests. Plainly built, one tries its seeds. `tests/fuzz/run` builds it on libFuzzer.

use turnhost_checkpoints::{PublicKey, SigningKey, verify_receipt};
use turnhost_wire::{Deframer, WorkerFrame};

use crate::{assemble, config, model, network, policy, sandbox, snapshot, tool};

#[cfg(not(fuzzing))]
pub(crate) fn fuzz(seeds: Vec<Vec<u8>>, target: fn(&[u8])) {
    assert!(!seeds.is_empty());
    seeds.iter().for_each(|seed| [&seed[..], &seed[..seed.len() / 2]].into_iter().for_each(target));
}

/// SplitMix64.
pub(crate) struct Rng(pub u64);

impl Rng {
    pub(crate) fn below(&mut self, bound: u64) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        (mixed ^ mixed >> 31) % bound
    }

    pub(crate) fn one_in(&mut self, times: u64) -> bool {
        self.below(times) == 0
    }
}

/// The seeds, and `count` variants of each with a few bytes changed, dropped or repeated. They are always the same.
pub(crate) fn with_mutations(seeds: Vec<Vec<u8>>, count: usize) -> Vec<Vec<u8>> {
    let mut rng = Rng(1);
    let mut mutate = |seed: &Vec<u8>| {
        let mut bytes = seed.clone();
        for _ in 0..=rng.below(3) {
            let [at, from] = [(); 2].map(|()| rng.below(bytes.len() as u64) as usize);
            match rng.below(4) {
                0 => bytes[at] = rng.below(256) as u8,
                1 => bytes[at] = bytes[from],
                2 => bytes.insert(at, bytes[from]),
                _ => drop(bytes.drain(at.min(from)..at.max(from))),
            }
        }
        bytes
    };
    let variants: Vec<_> = seeds.iter().flat_map(|seed| vec![seed; count]).map(&mut mutate).collect();
    [seeds, variants].concat()
}

#[cfg(fuzzing)]
#[expect(unsafe_code)]
pub(crate) fn fuzz(seeds: Vec<Vec<u8>>, target: fn(&[u8])) {
    use std::ffi::{CString, c_char, c_int};

    type Callback = extern "C" fn(*const u8, usize) -> c_int;
    unsafe extern "C" {
        fn LLVMFuzzerRunDriver(count: *mut c_int, arguments: *mut *mut *const c_char, run: Callback)
        -> c_int;
    }
    static TARGET: std::sync::OnceLock<fn(&[u8])> = std::sync::OnceLock::new();
    extern "C" fn run(bytes: *const u8, length: usize) -> c_int {
        // SAFETY: libFuzzer lends this many bytes for the call.
        TARGET.wait()(unsafe { std::slice::from_raw_parts(bytes, length) });
        0
    }

    TARGET.get_or_init(|| target);
    let (corpus, flags) = (std::env::var("FUZZ_CORPUS").unwrap(), std::env::var("FUZZ_FLAGS").unwrap());
    for (index, seed) in seeds.iter().enumerate() {
        std::fs::write(format!("{corpus}/seed-{index}"), seed).unwrap();
    }
    let words = ["fuzz", &corpus].into_iter().chain(flags.lines());
    let words: Vec<_> = words.map(|word| CString::new(word).unwrap()).collect();
    let mut pointers: Vec<_> = words.iter().map(|word| word.as_ptr()).collect();
    // SAFETY: the count and the strings match, and outlive the call.
    unsafe { LLVMFuzzerRunDriver(&mut (pointers.len() as c_int), &mut pointers.as_mut_ptr(), run) };
}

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

/// One of the parsers that share a target. The first byte of an input chooses among them.
pub(crate) struct Parser {
    pub(crate) seeds: &'static [&'static [u8]],
    pub(crate) check: fn(&[u8]),
}

fn seeds_of(parsers: &[Parser]) -> Vec<Vec<u8>> {
    let mut seeds = Vec::new();
    for (index, parser) in parsers.iter().enumerate() {
        seeds.extend(parser.seeds.iter().map(|seed| [&[index as u8][..], *seed].concat()));
    }
    with_mutations(seeds, 20)
}

fn check_one_of(parsers: &[Parser], bytes: &[u8]) {
    if let Some((index, bytes)) = bytes.split_first() {
        (parsers[usize::from(*index) % parsers.len()].check)(bytes);
    }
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
    ];
    fuzz(seeds_of(PARSERS), |bytes| check_one_of(PARSERS, bytes));
}
