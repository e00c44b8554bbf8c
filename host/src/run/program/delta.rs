//! Writes each request as a change to an earlier one, since a program sends its whole conversation every time.
//!
//! Bodies are cut into chunks where their own bytes say, as rsync and restic do. So it makes no difference whether a
//! program appends messages, moves cache markers, drops old results, or keeps everything in one string.

use std::{
    collections::{HashMap, HashSet, VecDeque},
    ops::Range,
};

use sha2::{Digest, Sha256};
use turnhost_contracts::record::{RequestDelta, Stretch};

const CHUNK_BYTES_MIN: usize = 64;
const CHUNK_BYTES_MAX: usize = 4096;
/// A chunk ends at one byte in 2 to the power of this.
const BOUNDARY_BITS: u32 = 7;
/// The conversations that a program can interleave, and the chunks that are remembered of them all.
const REMEMBERED_REQUESTS_MAX: usize = 32;
const REMEMBERED_CHUNKS_MAX: usize = 1 << 19;

#[derive(Default)]
pub(crate) struct DeltaEncoder {
    /// Oldest first.
    remembered: VecDeque<Remembered>,
}

struct Remembered {
    number: u32,
    chunks: Vec<Chunk>,
}

struct Chunk {
    hash: [u8; 16],
    bytes: Range<usize>,
}

impl DeltaEncoder {
    /// The request of this `number`, as a change to the remembered one that has the most in common with it.
    pub(crate) fn encode(&mut self, number: u32, body: &str) -> RequestDelta {
        let chunks = chunks(body);
        let hashes: HashSet<_> = chunks.iter().map(|chunk| chunk.hash).collect();
        let shared =
            |earlier: &Remembered| earlier.chunks.iter().filter(|it| hashes.contains(&it.hash)).count();
        let best = self.remembered.iter().map(shared).zip(0..).max().filter(|(shared, _)| *shared > 0);
        let base = best.map(|(_, index)| &self.remembered[index]);
        let delta = RequestDelta {
            base: base.map(|base| base.number),
            stretches: stretches(body, &chunks, base.map_or(&[], |base| &base.chunks)),
        };
        // A conversation's newest request stands for its older ones.
        if let Some((shared, index)) = best
            && shared >= self.remembered[index].chunks.len() * 9 / 10
        {
            self.remembered.remove(index);
        }
        self.remember(Remembered { number, chunks });
        delta
    }

    fn remember(&mut self, request: Remembered) {
        let held = |all: &VecDeque<Remembered>| all.iter().map(|earlier| earlier.chunks.len()).sum::<usize>();
        while self.remembered.len() >= REMEMBERED_REQUESTS_MAX
            || held(&self.remembered) > REMEMBERED_CHUNKS_MAX
        {
            self.remembered.pop_front();
        }
        self.remembered.push_back(request);
    }
}

fn stretches(body: &str, chunks: &[Chunk], base: &[Chunk]) -> Vec<Stretch> {
    let positions: HashMap<_, _> =
        base.iter().enumerate().rev().map(|(at, chunk)| (chunk.hash, at)).collect();
    let mut stretches = Vec::new();
    // The position in `base` that would extend the last copy.
    let mut next = 0;
    for chunk in chunks {
        let extends = base.get(next).is_some_and(|following| following.hash == chunk.hash);
        let found = if extends { Some(next) } else { positions.get(&chunk.hash).copied() };
        let text = &body[chunk.bytes.clone()];
        match (found, stretches.last_mut()) {
            (Some(_), Some(Stretch::Copy([_, end]))) if extends => *end += text.len(),
            (Some(at), _) => stretches.push(Stretch::Copy([base[at].bytes.start, base[at].bytes.end])),
            (None, Some(Stretch::Text(earlier))) => earlier.push_str(text),
            (None, _) => stretches.push(Stretch::Text(text.to_owned())),
        }
        next = found.map_or(next, |at| at + 1);
    }
    stretches
}

/// A gear hash finds the boundaries: it depends only on the last 64 bytes.
fn chunks(body: &str) -> Vec<Chunk> {
    let mut chunks = Vec::new();
    let (mut start, mut gear) = (0, 0_u64);
    for (byte, end) in body.bytes().zip(1..) {
        gear = (gear << 1).wrapping_add((u64::from(byte) + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
        let length = end - start;
        let is_boundary = length >= CHUNK_BYTES_MIN && gear.leading_zeros() >= BOUNDARY_BITS;
        if (is_boundary || length >= CHUNK_BYTES_MAX || end == body.len()) && body.is_char_boundary(end) {
            let digest = Sha256::digest(&body[start..end]);
            chunks.push(Chunk { hash: std::array::from_fn(|index| digest[index]), bytes: start..end });
            start = end;
        }
    }
    chunks
}
