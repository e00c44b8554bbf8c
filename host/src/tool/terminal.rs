//! Takes out of a command's output what only a terminal has a use for.

use std::borrow::Cow;

const ESCAPE: u8 = 0x1b;
const BELL: u8 = 0x07;
/// Anything longer is not an escape sequence, nor a state of a progress bar.
const HELD_BYTES_MAX: usize = 4096;
/// The first few carriage returns in a line may be plain text.
const REDRAWS_KEPT: usize = 3;

/// Removes escape sequences from a stream. What begins like one and does not end like one stays.
#[derive(Default)]
pub(super) struct EscapeFilter {
    held: Vec<u8>,
}

impl EscapeFilter {
    pub(super) fn push<'a>(&mut self, chunk: &'a [u8]) -> Cow<'a, [u8]> {
        if self.held.is_empty() && memchr::memchr(ESCAPE, chunk).is_none() {
            return chunk.into();
        }
        let mut plain = Vec::with_capacity(chunk.len());
        for &byte in chunk {
            let goes_on = match (&self.held[..], byte) {
                ([], ESCAPE) => true,
                ([], _) => {
                    plain.push(byte);
                    continue;
                }
                // A title or a link, a control sequence such as a colour, and a choice of character set.
                ([_, b']', .., ESCAPE], b'\\') | ([_, b']', ..], BELL) => false,
                ([_, b']', ..], ESCAPE | 0x20..) => true,
                ([_, b'[', ..], 0x20..0x40) | ([_], b'[' | b']' | b'(' | b')') => true,
                ([_, b'[', ..], 0x40..0x7f) | ([_, b'(' | b')'], 0x30..0x7f) => false,
                ([_], b'7' | b'8' | b'=' | b'>' | b'M' | b'c') => false,
                _ => {
                    plain.append(&mut self.held);
                    if byte == ESCAPE { &mut self.held } else { &mut plain }.push(byte);
                    continue;
                }
            };
            if goes_on {
                self.held.push(byte);
            } else {
                self.held.clear();
            }
            if self.held.len() > HELD_BYTES_MAX {
                plain.append(&mut self.held);
            }
        }
        plain.into()
    }

    pub(super) fn finish(self) -> Vec<u8> {
        self.held
    }
}

/// Keeps only the first few states and the last of a line that is redrawn, as a progress bar's is.
#[derive(Default)]
pub(super) struct RedrawFilter {
    /// The carriage returns in the current line.
    returns: usize,
    /// Its latest state, once it has had more than are kept.
    held: Vec<u8>,
    dropped: usize,
}

impl RedrawFilter {
    pub(super) fn push<'a>(&mut self, chunk: &'a [u8]) -> Cow<'a, [u8]> {
        if self.returns == 0 && memchr::memchr(b'\r', chunk).is_none() {
            return chunk.into();
        }
        let mut kept = Vec::with_capacity(chunk.len());
        for &byte in chunk {
            if byte == b'\n' || self.held.len() > HELD_BYTES_MAX {
                kept.extend(std::mem::take(self).finish());
            }
            if self.returns < REDRAWS_KEPT {
                self.returns += usize::from(byte == b'\r');
                kept.push(byte);
                continue;
            }
            if byte != b'\r' && self.held.last() == Some(&b'\r') {
                self.dropped += 1;
                self.held.clear();
            }
            self.held.push(byte);
        }
        kept.into()
    }

    pub(super) fn finish(self) -> Vec<u8> {
        match self.dropped {
            0 => self.held,
            count => [format!("[{count} more states that CR overwrote]\r").into_bytes(), self.held].concat(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn assert_filtered(given: &[u8], wanted: &[u8]) {
        for size in [1, 2, 3, 7, usize::MAX] {
            let (mut escapes, mut redraws) = (EscapeFilter::default(), RedrawFilter::default());
            let mut kept: Vec<_> = given
                .chunks(size)
                .flat_map(|chunk| redraws.push(&escapes.push(chunk)).into_owned())
                .collect();
            kept.extend(&*redraws.push(&escapes.finish()));
            kept.extend(redraws.finish());
            assert_eq!(
                kept.escape_ascii().to_string(),
                wanted.escape_ascii().to_string(),
                "in chunks of {size}"
            );
        }
    }

    #[test]
    fn escape_sequences_and_overwritten_states_go() {
        assert_filtered(b"\x1b[1;38;5;196mred\x1b(B\x1b[m \x1b[?25l\x1b[2Kok\n", b"red ok\n");
        assert_filtered(b"\x1b]0;title\x07\x1b]8;;http://a\x1b\\link\x1b]8;;\x1b\\", b"link");
        assert_filtered(
            b"1\r2\r3\r4\r5\r6\r\nnext\r\n",
            b"1\r2\r3\r[2 more states that CR overwrote]\r6\r\nnext\r\n",
        );
    }

    #[test]
    fn all_else_stays() {
        let endless = [&b"\x1b]"[..], &[b'x'; 9000]].concat();
        let long_lines = [&[b'x'; 5000][..], b"\r"].concat().repeat(9);
        for text in [&b"a\r\nb\r\nc\r\nd\r\ne\r\n"[..], b"\xff\x1b\x1b]no end\nb\x1b[", &endless, &long_lines]
        {
            assert_filtered(text, text);
        }
    }
}
