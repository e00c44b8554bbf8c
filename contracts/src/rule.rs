//! Rules about which calls may run.

use serde::{Deserialize, Serialize};

named_enum! {
    /// What a rule says about the calls that it matches.
    #[non_exhaustive]
    Permission {
        /// They run.
        Allow = "allow",
        /// They wait for a person.
        Ask = "ask",
        /// They never run.
        Deny = "deny",
    }
}

/// A tool, an optional pattern on one of its arguments, and what to do with matching calls.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Rule {
    /// The tool's name. `*` stands for any characters.
    pub tool: String,
    /// The argument that `pattern` applies to. Built-in tools default to `command`, `path` or `url`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub argument: Option<String>,
    /// What the whole argument must look like. `*` stands for any characters.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pattern: Option<String>,
    /// What happens to a matching call.
    pub action: Permission,
}

impl Rule {
    /// A rule for every call of `tool`.
    pub fn new(action: Permission, tool: impl Into<String>) -> Self {
        Self { tool: tool.into(), argument: None, pattern: None, action }
    }

    /// Narrows the rule to calls whose `argument` matches `pattern`.
    pub fn when(self, argument: impl Into<String>, pattern: impl Into<String>) -> Self {
        Self { argument: Some(argument.into()), pattern: Some(pattern.into()), ..self }
    }
}
