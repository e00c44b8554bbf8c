//! What a provider's reason for ending a reply means, in any API.

/// Only a reason that is known to be a normal one counts as that.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Ending {
    Answer,
    Calls,
    OutputCap,
    Filter,
    MalformedCall,
    /// The provider's own failure, or a full window.
    Error,
    Unknown,
}

impl Ending {
    pub(super) fn of(reason: &str) -> Self {
        let reason = reason.trim().to_ascii_lowercase();
        let mentions = |words: &[&str]| words.iter().any(|word| reason.contains(word));
        match reason.as_str() {
            "stop" | "stop_sequence" | "stop_word" | "stopped" | "end_turn" | "end" | "eos" | "eos_token"
            | "eot" | "end_of_turn" | "end_of_text" | "stop_token" | "success" | "endoftext" | "complete"
            | "completed" | "done" | "finish" | "finished" | "normal" => Self::Answer,
            "tool_calls" | "tool_call" | "tool_use" | "function_call" => Self::Calls,
            "length"
            | "model_length"
            | "max_length"
            | "max_tokens"
            | "max_output_tokens"
            | "schema_enforcement_failed" => Self::OutputCap,
            _ if mentions(&["malformed", "tool_call", "function_call"]) => Self::MalformedCall,
            _ if mentions(&[
                "filter",
                "refusal",
                "safety",
                "recitation",
                "block",
                "prohibited",
                "spii",
                "sensitive",
                "guardrail",
            ]) =>
            {
                Self::Filter
            }
            _ if mentions(&["error", "abort", "timeout", "insufficient", "overload", "context_window"]) => {
                Self::Error
            }
            _ => Self::Unknown,
        }
    }
}
