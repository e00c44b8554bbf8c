//! Makes text that looks alike equal, to find what a model nearly wrote.

use unicode_normalization::char::{decompose_compatible, is_combining_mark};

/// `text` in lower case, without accents or invisible characters, and with one kind each of blank, quote and dash.
pub fn fold(text: &str) -> String {
    let mut folded = String::with_capacity(text.len());
    text.chars().for_each(|character| fold_char(character, |plain| folded.push(plain)));
    folded
}

/// Gives `emit` what [`fold`] makes of one character.
pub fn fold_char(character: char, mut emit: impl FnMut(char)) {
    decompose_compatible(character, |part| match part {
        '"' | '`' | '\u{2018}'..='\u{201f}' | '\u{2032}' | '\u{2bc}' | '«' | '»' => emit('\''),
        '\u{2010}'..='\u{2015}' | '\u{2212}' => emit('-'),
        '\u{ad}'
        | '\u{200b}'..='\u{200f}'
        | '\u{202a}'..='\u{202e}'
        | '\u{2060}'..='\u{2069}'
        | '\u{feff}' => {}
        _ if part.is_whitespace() => emit(' '),
        _ if part.is_ascii() => emit(part.to_ascii_lowercase()),
        _ if is_combining_mark(part) => {}
        _ => part.to_lowercase().for_each(&mut emit),
    });
}
