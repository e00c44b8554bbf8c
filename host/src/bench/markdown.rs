//! As much of Markdown as a task file needs: front matter, `##` sections and fenced code.

use std::collections::BTreeMap;

/// A task file, split up.
pub(super) struct Document {
    pub(super) front_matter: String,
    /// By their headings in lower case.
    sections: BTreeMap<String, String>,
}

impl Document {
    pub(super) fn parse(text: &str) -> Result<Self, String> {
        let lines: Vec<_> = text.trim_start().lines().collect();
        let is_rule = |line: &&str| line.trim_end() == "---";
        let end = (lines.first().filter(|line| is_rule(line)))
            .and_then(|_| lines[1..].iter().position(is_rule))
            .ok_or("it has no front matter; begin it with YAML between two lines of ---")?;

        let (mut sections, mut current, mut fences) =
            (Vec::new(), None::<(String, String)>, Fences::default());
        for line in &lines[end + 2..] {
            match (fences.read(line), heading(line)) {
                (Line::Prose, Some(title)) => sections.extend(current.replace((title, String::new()))),
                _ => current.iter_mut().for_each(|(_, body)| body.extend([line, "\n"])),
            }
        }
        // Reversed, so that the first of two sections with one heading wins.
        let sections = sections.into_iter().chain(current).rev().collect();
        Ok(Self { front_matter: lines[1..=end].join("\n") + "\n", sections })
    }

    /// The text under this heading, which is given in lower case. It is empty if there is none.
    pub(super) fn section(&self, heading: &str) -> &str {
        self.sections.get(heading).map_or("", |body| body.trim())
    }

    /// The section's fenced blocks in any of these languages.
    pub(super) fn code(&self, heading: &str, languages: &[&str]) -> Vec<String> {
        let (mut blocks, mut fences, mut is_wanted) = (Vec::new(), Fences::default(), false);
        for line in self.sections.get(heading).into_iter().flat_map(|body| body.lines()) {
            match fences.read(line) {
                Line::Opening { language } => {
                    is_wanted = languages.iter().any(|wanted| wanted.eq_ignore_ascii_case(language));
                    blocks.extend(is_wanted.then(String::new));
                }
                Line::Code(code) if is_wanted => {
                    blocks.last_mut().into_iter().for_each(|block| block.extend([code, "\n"]))
                }
                _ => {}
            }
        }
        blocks
    }
}

/// The text of a file however an editor saved it: with or without a byte order mark, and with any line ending.
pub(super) fn decode(bytes: &[u8]) -> Result<String, String> {
    let wide = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        String::from_utf16(&bytes.as_chunks().0.iter().copied().map(unit).collect::<Vec<_>>()).ok()
    };
    let text = match bytes {
        [0xff, 0xfe, rest @ ..] => wide(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => wide(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => String::from_utf8(rest.to_vec()).ok(),
    };
    Ok(text.ok_or("it is not UTF-8 text; convert it")?.replace("\r\n", "\n").replace('\r', "\n"))
}

fn heading(line: &str) -> Option<String> {
    let title = line.strip_prefix("##").filter(|rest| rest.starts_with([' ', '\t']))?;
    Some(
        title
            .trim_end()
            .trim_end_matches('#')
            .split_whitespace()
            .collect::<Vec<_>>()
            .join(" ")
            .to_lowercase(),
    )
}

enum Line<'a> {
    Prose,
    Opening {
        language: &'a str,
    },
    /// Without the indent of its fence.
    Code(&'a str),
    Closing,
}

/// Tells code from prose, so that a `##` comment in a grader is no heading.
#[derive(Default)]
struct Fences<'a> {
    /// The open fence's marks, and its indent.
    open: Option<(&'a str, usize)>,
}

impl<'a> Fences<'a> {
    fn read(&mut self, line: &'a str) -> Line<'a> {
        let text = line.trim_start_matches(' ');
        let indent = line.len() - text.len();
        let rest = text.trim_start_matches(if text.starts_with('~') { '~' } else { '`' });
        let marks = &text[..text.len() - rest.len()];
        match self.open {
            Some((open, margin))
                if marks.starts_with(open) && rest.trim().is_empty() && indent < margin + 4 =>
            {
                self.open = None;
                Line::Closing
            }
            Some((_, margin)) => Line::Code(&line[margin.min(indent)..]),
            None if marks.len() >= 3 && !rest.contains('`') => {
                self.open = Some((marks, indent));
                Line::Opening { language: rest.split_whitespace().next().unwrap_or_default() }
            }
            None => Line::Prose,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn headings_and_fences_inside_code_are_code() {
        let text = "---\nid: a\n---\n## PROMPT ##\n````md\n## Automated Checks\n```\n````\n\
                    ## Automated  Checks\n```sh\nls\n```\n  ```Python\n  ## one\n  x = '```'\n  ```\n";
        let document = Document::parse(text).unwrap();
        assert_eq!(document.section("prompt"), "````md\n## Automated Checks\n```\n````");
        assert_eq!(document.code("automated checks", &["python"]), ["## one\nx = '```'\n"]);
    }

    #[test]
    fn front_matter_must_open_and_close() {
        for text in ["", "---", "---\nid: a\n", "# Title\n---\nid: a\n---\n"] {
            assert!(Document::parse(text).is_err(), "{text:?}");
        }
        assert_eq!(Document::parse("---\n---").unwrap().section("prompt"), "");
    }
}
