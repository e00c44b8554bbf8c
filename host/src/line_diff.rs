//! Compares two texts line by line.

use std::time::{Duration, Instant};

use similar::{
    DiffTag,
    algorithms::{Capture, Compact, Replace, myers},
};

const CONTEXT_LINES: usize = 3;
/// After this long the search settles for a correct answer that is not the shortest.
const SEARCH_TIME_MAX: Duration = Duration::from_secs(2);

/// One hunk of a unified diff.
pub(crate) struct Hunk<'a> {
    /// In the old text and in the new: the number of its first line, and how many it has. An empty range has the
    /// number of the line before it.
    pub(crate) ranges: [(usize, usize); 2],
    /// Each with its sign, and with its line feed if it has one.
    lines: Vec<(char, &'a str)>,
}

impl Hunk<'_> {
    /// How many of its lines have this sign.
    pub(crate) fn count(&self, sign: char) -> usize {
        self.lines.iter().filter(|(own, _)| *own == sign).count()
    }

    pub(crate) fn write_lines(&self, text: &mut String) {
        for (sign, line) in &self.lines {
            text.push(*sign);
            text.push_str(line);
            if !line.ends_with('\n') {
                text.push_str("\n\\ No newline at end of file\n");
            }
        }
    }
}

/// As in git, only a line feed ends a line.
pub(crate) fn hunks<'a>(before: &'a str, after: &'a str) -> Vec<Hunk<'a>> {
    let [before, after] = [before, after].map(|text| Vec::from_iter(text.split_inclusive('\n')));
    let deadline = Some(Instant::now() + SEARCH_TIME_MAX);
    // The library's shorter entry points would compile all of its algorithms.
    let mut found = Compact::new(Replace::new(Capture::new()), &before, &after);
    let Ok(()) = myers::diff_deadline(&mut found, &before, 0..before.len(), &after, 0..after.len(), deadline);
    // Where the next hunk's context would start in each text, if it followed the last at once.
    let (mut old_end, mut new_end) = (0, 0);
    let mut hunks = Vec::new();
    for operations in similar::group_diff_ops(found.into_inner().into_inner().into_ops(), CONTEXT_LINES) {
        let mut hunk = Hunk { ranges: Default::default(), lines: Vec::new() };
        for (tag, old, new) in operations.iter().map(similar::DiffOp::as_tag_tuple) {
            if tag == DiffTag::Equal {
                hunk.lines.extend(before[old].iter().map(|line| (' ', *line)));
            } else {
                hunk.lines.extend(before[old].iter().map(|line| ('-', *line)));
                hunk.lines.extend(after[new].iter().map(|line| ('+', *line)));
            }
        }
        let starts_with_context = operations.first().filter(|first| first.tag() == DiffTag::Equal);
        let skipped = starts_with_context.map_or(0, |first| first.old_range().start - old_end);
        let range = |end: &mut usize, sign| {
            let (start, length) = (*end + skipped, hunk.count(' ') + hunk.count(sign));
            *end = start + length;
            (start + usize::from(length > 0), length)
        };
        hunk.ranges = [range(&mut old_end, '-'), range(&mut new_end, '+')];
        hunks.push(hunk);
    }
    hunks
}
