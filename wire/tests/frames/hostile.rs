//! Whatever the bytes, neither codec panics or allocates beyond a small multiple of them.

use std::{
    alloc::{GlobalAlloc, Layout, System},
    cell::Cell,
};

use proptest::{
    collection::vec,
    prelude::*,
    sample::{Index, select},
    test_runner::RngSeed,
};
use serde::de::DeserializeOwned;
use turnhost_contracts::limits::{FRAME_BYTES_MAX, LIST_ITEMS_MAX};
use turnhost_wire::{Codec, FrameError, HEADER_BYTES, HostFrame, List, Text, VERSION, WorkerFrame};

use crate::{CODECS, decode, framed, golden};

/// An error's text and a list's first few items, which do not depend on the frame's size.
const OVERHEAD_BYTES: usize = 2048;
/// The worst case is a list of empty strings: one byte on the wire, 24 in memory, in a list that doubles.
const SMALL_FRAME_MULTIPLE: usize = 50;
/// Lists are capped, so a long one costs far less for its size.
const LONG_LIST_MULTIPLE: usize = 4;

thread_local! {
    /// This thread's bytes in use, and their peak.
    static HEAP: Cell<(isize, isize)> = const { Cell::new((0, 0)) };
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn count(change: isize) {
    let (used, peak) = HEAP.get();
    HEAP.set((used + change, peak.max(used + change)));
}

#[expect(unsafe_code)]
// SAFETY: Each call is passed on to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(layout.size() as isize);
        // SAFETY: The caller's promises hold for this call too.
        unsafe { System.alloc(layout) }
    }

    unsafe fn realloc(&self, pointer: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        count(size as isize - layout.size() as isize);
        // SAFETY: The caller's promises hold for this call too.
        unsafe { System.realloc(pointer, layout, size) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        count(-(layout.size() as isize));
        // SAFETY: The caller's promises hold for this call too.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[track_caller]
fn decode_within<T: DeserializeOwned>(multiple: usize, bytes: &[u8]) -> Result<Option<T>, FrameError> {
    HEAP.set((0, 0));
    let decoded = decode(bytes);
    let peak = HEAP.get().1 as usize;
    assert!(peak <= multiple * bytes.len() + OVERHEAD_BYTES, "{} bytes took {peak}", bytes.len());
    decoded
}

/// Decodes `bytes` as each side would. What is accepted must survive another round.
fn survives(codec: Codec, bytes: &[u8]) {
    if let Ok(Some(frame)) = decode_within::<WorkerFrame>(SMALL_FRAME_MULTIPLE, bytes) {
        assert_eq!(decode(&golden::encode(codec, &frame)), Ok(Some(frame)));
    }
    if let Ok(Some(frame)) = decode_within::<HostFrame>(SMALL_FRAME_MULTIPLE, bytes) {
        assert_eq!(decode(&golden::encode(codec, &frame)), Ok(Some(frame)));
    }
}

fn golden_payloads() -> Vec<(Codec, Vec<u8>)> {
    let (workers, hosts) =
        (golden::read::<WorkerFrame>(golden::WORKER), golden::read::<HostFrame>(golden::HOST));
    let mut frames = Vec::new();
    for codec in CODECS {
        frames.extend(workers.iter().map(|golden| (codec, golden::encode(codec, &golden.frame))));
        frames.extend(hosts.iter().map(|golden| (codec, golden::encode(codec, &golden.frame))));
    }
    frames.into_iter().map(|(codec, frame)| (codec, frame[HEADER_BYTES..].to_vec())).collect()
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 10_000,
        rng_seed: RngSeed::Fixed(2),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn mutated_frames_are_harmless(
        (codec, mut payload) in select(golden_payloads()),
        edits in vec((any::<Index>(), 0..4usize, vec(any::<u8>(), 0..4)), 1..4),
    ) {
        for (at, removed, inserted) in edits {
            let at = at.index(payload.len() + 1);
            payload.splice(at..payload.len().min(at + removed), inserted);
        }
        survives(codec, &framed(codec, &payload));
    }

    #[test]
    fn random_bytes_are_harmless(codec in select(&CODECS[..]), bytes in vec(prop_oneof![0..9u8, any::<u8>()], 0..64)) {
        survives(codec, &bytes);
        survives(codec, &framed(codec, &bytes));
    }
}

#[test]
fn a_huge_length_in_any_position_is_not_believed() {
    let lengths: [&[u8]; 4] =
        [&[251, 255, 255], &[252, 0, 0, 0, 64], &[253, 255, 255, 255, 255, 255, 255, 255, 127], &[254; 17]];
    for (codec, payload) in golden_payloads().into_iter().filter(|(codec, _)| *codec == Codec::Bincode) {
        for (at, length) in (0..payload.len()).flat_map(|at| lengths.map(|length| (at, length))) {
            survives(codec, &framed(codec, &[&payload[..at], length, &payload[at + 1..]].concat()));
        }
    }
}

#[test]
fn a_header_is_judged_before_its_payload_arrives() {
    let judge = |length: usize, version, codec| {
        decode_within::<WorkerFrame>(1, &[&(length as u32).to_be_bytes()[..], &[version, codec]].concat())
    };
    assert_eq!(judge(FRAME_BYTES_MAX, VERSION, 0), Ok(None));
    assert_eq!(judge(FRAME_BYTES_MAX + 1, VERSION, 0), Err(FrameError::TooLarge(FRAME_BYTES_MAX + 1)));
    assert_eq!(judge(10, 1, 0), Err(FrameError::Version(1)));
    assert_eq!(judge(10, VERSION, 2), Err(FrameError::Codec(2)));
}

#[test]
fn a_cut_or_padded_payload_is_malformed() {
    for (codec, payload) in golden_payloads() {
        let cuts = (0..payload.len()).map(|end| payload[..end].to_vec());
        for damaged in cuts.chain([[&payload[..], &[0]].concat()]) {
            // Only a frame of this side is sure to be malformed here.
            if decode::<WorkerFrame>(&framed(codec, &payload)).is_ok() {
                assert!(matches!(
                    decode::<WorkerFrame>(&framed(codec, &damaged)),
                    Err(FrameError::Malformed(_))
                ));
            }
        }
    }
}

#[test]
fn deep_nesting_is_refused() {
    for start in ["", r#"{"tools":"#, r#"{"tools":{"id":1,"calls":"#, r#"{"tools":{"other":"#] {
        for level in ["[", r#"{"tools":"#] {
            let bytes = framed(Codec::Json, (start.to_owned() + &level.repeat(1_000_000)).as_bytes());
            assert!(matches!(decode_within::<WorkerFrame>(2, &bytes), Err(FrameError::Malformed(_))));
        }
    }
}

#[test]
fn a_list_is_capped() {
    for codec in CODECS {
        let tools = |count| {
            golden::encode(codec, &WorkerFrame::Tools { id: 1, calls: List(vec![Text::default(); count]) })
        };
        assert!(decode_within::<WorkerFrame>(SMALL_FRAME_MULTIPLE, &tools(LIST_ITEMS_MAX)).is_ok());
        assert!(decode_within::<WorkerFrame>(SMALL_FRAME_MULTIPLE, &tools(LIST_ITEMS_MAX + 1)).is_err());
        assert!(decode_within::<WorkerFrame>(LONG_LIST_MULTIPLE, &tools(1_000_000)).is_err());
    }
}

#[test]
fn a_complaint_about_a_large_string_is_bounded() {
    // serde quotes a misplaced string whole before the complaint is cut, and this character quotes as six.
    const QUOTED_MULTIPLE: usize = 20;
    let text = "\x7f".repeat(1 << 20);
    for shape in
        [r#""@""#, r#"{"@":1}"#, r#"{"tools":"@"}"#, r#"{"tools":{"@":1}}"#, r#"{"tools":{"id":"@"}}"#]
    {
        let bytes = framed(Codec::Json, shape.replace('@', &text).as_bytes());
        let error = decode_within::<WorkerFrame>(QUOTED_MULTIPLE, &bytes).unwrap_err();
        assert!(error.to_string().len() < 1000, "{shape}");
    }
}
