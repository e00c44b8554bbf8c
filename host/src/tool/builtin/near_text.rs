//! Shows where an `edit` that missed was probably aimed, so that the next one needs no `read` first.

use std::ops::Range;

use memchr::memmem;
use turnhost_executor::fold_char;

const PLACES_SHOWN_MAX: usize = 10;
const LINES_SHOWN_MAX: usize = 40;
const LINE_SHOWN_BYTES_MAX: usize = 400;
/// How much of two texts is compared to find their first difference.
const COMPARED_BYTES_MAX: usize = 4096;

/// The first line of each of the places at which `old` occurs in `text`.
pub(super) fn occurrences(text: &str, old: &str) -> String {
    let mut shown = String::new();
    let (mut from, mut last_line) = (0, None);
    for _ in 0..PLACES_SHOWN_MAX {
        let Some(start) = text[from..].find(old).map(|at| from + at) else { return shown };
        from = text.ceil_char_boundary(start + 1);
        let start = start + (old.len() - old.trim_start_matches('\n').len()).min(old.len() - 1);
        let line = lines_of(text, start..start).start;
        if last_line.replace(line) != Some(line) {
            shown += &numbered(text, start..start);
        }
    }
    if text[from..].contains(old) { shown + "[and more]\n" } else { shown }
}

/// Describes the part of `text` that is most like `old`, if any is like it.
pub(super) fn nearest(text: &str, old: &str) -> Option<String> {
    let skeleton_of = |text| skeleton(text).map(|(_, byte)| byte).collect::<Vec<_>>();
    let (haystack, needle) = (skeleton_of(text), skeleton_of(old));
    let exact = memmem::find(&haystack, &needle).filter(|_| !needle.is_empty());
    let found = exact.map(|at| at..at + needle.len()).or_else(|| most_alike(&haystack, &needle))?;
    let mut offsets = skeleton(text).map(|(offset, _)| offset).skip(found.start).take(found.len());
    let start = offsets.next()?;
    let place = start..offsets.last().unwrap_or(start);
    let difference =
        first_difference(text, lines_of(text, place.clone()).start, start, old).unwrap_or_default();
    Some(format!("{difference}The nearest text, after each line's number, is:\n{}", numbered(text, place)))
}

/// A byte for each character that is no blank, the same for those that look alike, with its offset in `text`.
fn skeleton(text: &str) -> impl Iterator<Item = (usize, u8)> {
    text.char_indices().flat_map(|(offset, character)| {
        let mut bytes = [b' '; 3];
        let mut slots = bytes.iter_mut();
        fold_char(character, |plain| {
            if let Some(slot) = slots.next() {
                *slot = if plain.is_ascii() { plain as u8 } else { 128 + (plain as u32 % 127) as u8 };
            }
        });
        bytes.into_iter().filter(|byte| *byte != b' ').map(move |byte| (offset, byte))
    })
}

/// The stretch of `haystack` that shares most runs of three bytes with `needle`, if that is at least half of them.
fn most_alike(haystack: &[u8], needle: &[u8]) -> Option<Range<usize>> {
    const RUN: usize = 3;
    let key =
        |run: &[u8]| (usize::from(run[0]) * 1849 + usize::from(run[1]) * 43 + usize::from(run[2])) % 65_536;
    let (runs, width) = (haystack.len().checked_sub(RUN - 1)?, needle.len().checked_sub(RUN)? + 1);
    // The file may have a little more there than `needle` does.
    let window = width + width / 4;
    let mut wanted = vec![0i32; 65_536];
    needle.windows(RUN).for_each(|run| wanted[key(run)] += 1);
    let mut lacking = wanted.clone();
    let (mut shared, mut best, mut best_end) = (0, 0, 0);
    for at in 0..runs {
        if let Some(gone) = at.checked_sub(window) {
            let count = &mut lacking[key(&haystack[gone..])];
            *count += 1;
            shared -= usize::from(*count > 0);
        }
        let count = &mut lacking[key(&haystack[at..])];
        shared += usize::from(*count > 0);
        *count -= 1;
        if shared > best {
            (best, best_end) = (shared, at);
        }
    }
    let first = ((best_end + 1).saturating_sub(window)..=best_end)
        .take(runs)
        .find(|at| wanted[key(&haystack[*at..])] > 0)?;
    (2 * best >= width).then_some(first..best_end + RUN)
}

/// Lays `old` over `text` where it fits longest, starting between `line` and `latest`, and names what differs.
fn first_difference(text: &str, line: usize, latest: usize, old: &str) -> Option<String> {
    let old = old.trim_start_matches('\n');
    let common = |start: usize| {
        let pairs = text.as_bytes()[start..].iter().zip(old.as_bytes()).take(COMPARED_BYTES_MAX);
        old.floor_char_boundary(pairs.take_while(|(a, b)| a == b).count())
    };
    let starts = (line..=latest).rev().take(LINE_SHOWN_BYTES_MAX).filter(|at| text.is_char_boundary(*at));
    let start = starts.max_by_key(|start| common(*start))?;
    let length = common(start);
    let (has, given) = (text[start + length..].chars().next(), old[length..].chars().next()?);
    let number = line_number(text, start + length);
    (has != Some(given))
        .then(|| format!("Line {number} has {} where `old` has {}. ", name(has), name(Some(given))))
}

fn name(character: Option<char>) -> String {
    match character {
        None => "the file's end".to_owned(),
        Some('\n') => "its end".to_owned(),
        Some(' ') => "a space".to_owned(),
        Some('\t') => "a tab".to_owned(),
        Some(plain) if plain.is_ascii_graphic() => format!("`{plain}`"),
        Some(other) => format!("`{other}` (U+{:04X})", other as u32),
    }
}

fn line_number(text: &str, offset: usize) -> usize {
    1 + memchr::memchr_iter(b'\n', &text.as_bytes()[..offset]).count()
}

/// The whole lines that hold the characters from the offset `place.start` to the one at `place.end`.
fn lines_of(text: &str, place: Range<usize>) -> Range<usize> {
    let start = text[..place.start].rfind('\n').map_or(0, |at| at + 1);
    start..text[place.end..].find('\n').map_or(text.len(), |at| place.end + at)
}

/// Those lines, each after its number. Of a long line, the part at `place` is shown.
fn numbered(text: &str, place: Range<usize>) -> String {
    let whole = lines_of(text, place.clone());
    let start =
        whole.start.max(text.floor_char_boundary(place.start.saturating_sub(LINE_SHOWN_BYTES_MAX / 2)));
    let mut lines = text[start..whole.end].split('\n').zip(line_number(text, start)..);
    let mut before = if start > whole.start { "…" } else { "" };
    let mut shown = String::new();
    for (line, number) in lines.by_ref().take(LINES_SHOWN_MAX) {
        let cut = line.floor_char_boundary(LINE_SHOWN_BYTES_MAX);
        let after = if cut < line.len() { "…" } else { "" };
        shown += &format!("{number}:{}{}{after}\n", std::mem::take(&mut before), &line[..cut]);
    }
    if lines.next().is_some() { shown + "[and more]\n" } else { shown }
}
