//! Fuzzes the front matter of skills.

use super::skills::describe;
use crate::fuzz::Parser;

pub(crate) const SKILLS: Parser = Parser {
    seeds: &[
        b"---\nname: pdf\ndescription: >\n  Fills in\n  forms.\n---\n# PDF\n",
        b"---\r\ndescription: Use when: a table changes\r\n\tor grows\r\n---\r\n",
        b"---\ndescription: [1, \"a\\nb\"]\ndisable-model-invocation: false\n---",
    ],
    check: skills,
};

/// A skill cannot add a line of its own to the list that the model is shown.
fn skills(bytes: &[u8]) {
    if let Ok(Some((name, description))) = describe("skills/own/SKILL.md", bytes) {
        assert!([name, description].iter().all(|text| !text.is_empty() && !text.contains(['\n', '\r'])));
    }
}
