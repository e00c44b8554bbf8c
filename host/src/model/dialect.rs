//! The parts of a request that some servers refuse, and that it can do without.
//!
//! No list of servers would be complete, so a refusal decides. Nothing is recorded: a run that resumes gets the same
//! refusal, and so sends the same bytes as before.

use super::report::ProviderError;

const CLAUDE_OPTIONS: &[&str] = &["eager_input_streaming", ".display"];
/// How OpenAI and Anthropic, Gemini, Vertex, Ollama and llama.cpp name a tool's schema.
const SCHEMA_WORDS: &[&str] =
    &["schema", "function_declarations", "functiondeclaration", ".parameters", "grammar"];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Dialect {
    /// Whether to ask for a summary of the thinking, and for arguments as they are written.
    pub(super) has_claude_options: bool,
    /// Whether a property's name may have only the characters that Claude allows.
    pub(super) has_strict_names: bool,
    /// Whether schemas have only the keywords that every server knows.
    pub(super) has_basic_schemas: bool,
}

impl Dialect {
    /// Gives up what `refusal` is about, if there is such a thing, and returns the warning for that.
    pub(super) fn simplify(&mut self, refusal: &ProviderError, has_tools: bool) -> Option<&'static str> {
        let text = refusal.text();
        let mentions = |words: &[&str]| words.iter().any(|word| text.contains(word));
        if !refusal.has_http_status(&[400, 422, 500]) || refusal.is_malformed_call() {
            None
        } else if self.has_claude_options && mentions(CLAUDE_OPTIONS) {
            self.has_claude_options = false;
            Some("the server refused thinking.display or eager_input_streaming, so neither is sent")
        } else if has_tools && !self.has_basic_schemas && mentions(SCHEMA_WORDS) {
            self.has_basic_schemas = true;
            Some("the provider refused a tool's schema, so the tools are described in a simpler form")
        } else {
            None
        }
    }
}
