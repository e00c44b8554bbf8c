//! Fuzzes the references to variables in a server's settings.

use super::expand::Expander;
use crate::{fuzz::Parser, secret::Variables};

pub(crate) const REFERENCES: Parser = Parser {
    seeds: &[b"Bearer ${A} ${env:B} ${C:-none} $${A} ${input:key} ${userHome} ${PWD} ${"],
    check: references,
};

/// A script never gets a value that a shell would take for code, and any text can be escaped.
fn references(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes).into_owned();
    let variables: Variables = [("A", "plain"), ("B", "one; ${A}")].into_iter().collect();
    let mut expander = Expander::new(&variables);
    expander.text(&mut text.clone());

    let mut script = text.clone();
    expander.script(&mut script, |_| false);
    assert!(script.matches(';').count() <= text.matches(';').count(), "{script}");

    let mut escaped = text.replace("${", "$${");
    expander.text(&mut escaped);
    assert_eq!(escaped, text);
}
