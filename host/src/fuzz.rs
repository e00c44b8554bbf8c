//! Fuzz targets are tests. Plainly built, one tries its seeds. `tests/fuzz/run` builds it on libFuzzer.
//! Both the library and the binary compile this file.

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

/// One of the parsers that share a target. The first byte of an input chooses among them.
pub(crate) struct Parser {
    pub(crate) seeds: &'static [&'static [u8]],
    pub(crate) check: fn(&[u8]),
}

pub(crate) fn seeds_of(parsers: &[Parser]) -> Vec<Vec<u8>> {
    let mut seeds = Vec::new();
    for (index, parser) in parsers.iter().enumerate() {
        seeds.extend(parser.seeds.iter().map(|seed| [&[index as u8][..], *seed].concat()));
    }
    with_mutations(seeds, 20)
}

pub(crate) fn check_one_of(parsers: &[Parser], bytes: &[u8]) {
    if let Some((index, bytes)) = bytes.split_first() {
        (parsers[usize::from(*index) % parsers.len()].check)(bytes);
    }
}
