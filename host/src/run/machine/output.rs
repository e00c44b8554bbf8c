//! Holds a run's answer to its output schema.
//!
//! The check comes when the worker has finished, so it needs nothing of the loop and covers any answer, whoever wrote
//! it. A correction is an unread message. As with late steering, the worker is then launched again to deliver it.

use serde_json::Value;
use turnhost_contracts::{Error, ErrorCode, limits::ARGUMENTS_DEPTH_MAX, record::Source};
use turnhost_protocols::json_schema::Validator;
use turnhost_wire::Claim;

use super::{HOST_NOTE_HEADING, Machine, halt::Halt, worker::Worker};
use crate::tool::schema;

const CORRECTIONS_MAX: u32 = 3;
const FENCE: &str = "```";

/// Tells the model how to answer in a run that has this output schema.
pub(crate) fn output_instructions(schema: &Value) -> String {
    format!(
        "A program reads your final answer. It must be one JSON value, with no other text, that fits this \
         JSON Schema:\n{schema}"
    )
}

impl Machine {
    /// If the run is about to complete with an answer that does not fit, tells the model so or fails the run.
    pub(super) fn check_output(&mut self) {
        let run = &self.ledger.run;
        let Some(schema) = &run.preamble.output_schema else { return };
        let is_completing = matches!(self.worker, Worker::Absent { claim: Some(Claim::Completed) })
            && self.ledger.unread.is_empty()
            && !self.halt.as_ref().is_some_and(Halt::is_final);
        if !is_completing {
            return;
        }
        let Err(problem) = check(run.batch.answer().unwrap_or_default(), schema) else { return };
        if run.corrections >= CORRECTIONS_MAX {
            let message = format!(
                "after {CORRECTIONS_MAX} corrections, the answer still does not fit the output schema: {problem}; \
                 simplify the schema or the task, or use another model"
            );
            return self.fail(Error::new(ErrorCode::InvalidOutput, message));
        }
        let note = format!(
            "{HOST_NOTE_HEADING}Your answer was not accepted: {problem}. Give it again. {}",
            output_instructions(schema)
        );
        self.record_note(Source::OutputCheck, note);
    }

    /// The answer as JSON, if the run has an output schema.
    pub(super) fn output_of(&self, answer: &str) -> Option<Value> {
        self.ledger.run.preamble.output_schema.as_ref().and_then(|_| parse(answer).ok())
    }
}

fn check(answer: &str, schema: &Value) -> Result<(), String> {
    // A caller's types parse dates and the like, and by then the model can correct nothing.
    let validator =
        Validator::with_formats(schema).map_err(|error| format!("the schema is not valid: {error}"))?;
    schema::check(&validator, schema, &parse(answer)?, "the answer")
}

/// The JSON that is all of `answer`, or all of its only code block.
fn parse(answer: &str) -> Result<Value, String> {
    let value = serde_json::from_str(answer)
        .or_else(|error| only_code_block(answer).map_or(Err(error), serde_json::from_str))
        .map_err(|error| format!("it is not valid JSON ({error})"))?;
    if schema::depth(&value) > ARGUMENTS_DEPTH_MAX {
        return Err(format!("it nests more than {ARGUMENTS_DEPTH_MAX} deep"));
    }
    Ok(value)
}

/// A fence counts only at the start of a line, where JSON cannot have one.
fn only_code_block(text: &str) -> Option<&str> {
    let line_starts = std::iter::once(0).chain(text.match_indices('\n').map(|(at, _)| at + 1));
    let fences: Vec<_> =
        line_starts.filter(|at| text[*at..].trim_start_matches(' ').starts_with(FENCE)).take(3).collect();
    let [opening, closing] = fences[..] else { return None };
    text[opening..closing].split_once('\n').map(|(_language, code)| code)
}
