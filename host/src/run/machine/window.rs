//! Requests that do not fit the window, and windows that turn out smaller than the settings say.

use std::time::Duration;

use turnhost_contracts::{Error, ErrorCode, record::Record};
use turnhost_wire::RefusalCode;

use super::{
    Machine,
    model::{ATTEMPTS_MAX, Attempt, Purpose},
};
use crate::{
    model::filled_by,
    run::ledger::{Context, reply_tokens},
};

const OVERFLOWS_MAX: u32 = 3;

/// For a window that is a server's setting.
const RAISE_SERVED_WINDOW: &str =
    "Raise its context window (Ollama: OLLAMA_CONTEXT_LENGTH or num_ctx; llama.cpp: --ctx-size)";

/// Whether a server has cut a prompt, when its count fills a window exactly.
#[derive(Clone, Copy)]
pub(super) enum PromptCut {
    Possible,
    /// The prompt is further above `window` than an estimate errs.
    Certain {
        window: u64,
    },
}

impl Machine {
    /// Judges a prompt of which the server counted as many tokens as fill `window`.
    pub(super) fn judge_cut(&self, attempt: &Attempt, window: u64) -> Option<PromptCut> {
        let estimated = attempt.tokens;
        // No earlier count corrects the estimate of a loop's own request.
        if let Purpose::Loop { .. } = attempt.purpose {
            return (!Context::is_plausible(estimated, window)).then_some(PromptCut::Certain { window });
        }
        let context = &self.ledger.context;
        // A growing prompt can hit such a count by chance. The last count corrects our estimate, unless it was cut too.
        let was_full = context.counted().and_then(filled_by) == Some(window);
        let expected = if was_full { estimated } else { context.scale(estimated) };
        if expected >= window + window / 2 || !Context::is_plausible(estimated, window) {
            Some(PromptCut::Certain { window })
        } else {
            (expected > window).then_some(PromptCut::Possible)
        }
    }

    /// Some servers drop the start of a long prompt without a word. Their count gives them away.
    pub(super) fn warn_of_cut_prompt(&mut self, estimated: u64, counted: u64) {
        if !self.ledger.run.setup.scripted && !self.warned_of_cut_prompt {
            self.warned_of_cut_prompt = true;
            let message = format!(
                "the server counted {counted} tokens in a prompt of about {estimated}, so it has probably cut it. \
                 {RAISE_SERVED_WINDOW}, and set TURNHOST_CONTEXT_TOKENS to match"
            );
            self.record(Record::Warning { message }, None);
        }
    }

    /// Counts a request that does not fit, and fails the run if compaction cannot or does not help.
    pub(super) fn overflow(&mut self, detail: &str) -> RefusalCode {
        self.overflows += 1;
        let fixed = self.ledger.context.scaled(0).min(self.ledger.context.estimate(0));
        if fixed >= self.ledger.run.request_tokens_max() {
            self.fail_overflow(&format!("the system prompt and the tools alone have about {fixed} tokens"))
        } else if self.overflows > OVERFLOWS_MAX {
            self.fail_overflow(&format!("after {OVERFLOWS_MAX} chances to compact, {detail}"))
        } else {
            RefusalCode::ContextOverflow
        }
    }

    pub(super) fn fail_overflow(&mut self, detail: &str) -> RefusalCode {
        let run = &self.ledger.run;
        let remedy = if run.window < run.setup.context_tokens {
            format!(
                "The provider set that limit. {RAISE_SERVED_WINDOW} or the account's tokens a minute, \
                 or use another model"
            )
        } else {
            "Use a model with a larger window, or set TURNHOST_CONTEXT_TOKENS to this one's real size"
                .to_owned()
        };
        let message = format!(
            "the conversation does not fit the model's window of {} tokens with room for a reply: {detail}. {remedy}",
            run.window
        );
        self.fail(Error::new(ErrorCode::ContextOverflow, message));
        RefusalCode::Failed
    }

    /// The provider found `attempt` too large, and may have said what `window` it has.
    pub(super) fn on_overflow(&mut self, mut attempt: Attempt, window: Option<u64>, message: String) {
        window.into_iter().for_each(|tokens| self.limit_window(&attempt, tokens));
        let detail = format!("the provider says: {message}");
        if !attempt.call.is_summary() {
            self.refuse_step(&detail);
        } else if attempt.number < ATTEMPTS_MAX && self.shorten(&mut attempt) {
            self.retry(attempt, message, Some(Duration::ZERO));
        } else {
            self.fail_overflow(&format!("even the request for a summary is too large; {detail}"));
        }
    }

    /// The server gave its window before `attempt` was sent. The attempt goes ahead if it fits, or can be made to.
    pub(super) fn on_smaller_window(&mut self, mut attempt: Attempt, tokens: u64) {
        self.limit_window(&attempt, tokens);
        match &attempt.purpose {
            Purpose::Step(step) => {
                let size = self.ledger.context.size(self.ledger.catalog.tokens(&self.list_of(step)));
                if size > self.ledger.run.request_tokens_max() {
                    return self.refuse_step(&format!("the request would have about {size} tokens"));
                }
                attempt.call.window = self.ledger.run.window;
            }
            Purpose::Loop { .. } => attempt.call.window = tokens,
            Purpose::Summary(summary) => {
                (attempt.call, attempt.tokens) = self.summary_call(summary, self.transcript_bytes_max());
            }
        }
        attempt.number -= 1;
        self.call_model(attempt);
    }

    fn limit_window(&mut self, attempt: &Attempt, tokens: u64) {
        if attempt.call.other_model().is_none() && (1..self.ledger.run.window).contains(&tokens) {
            let reply_tokens = Some(reply_tokens(tokens, self.config.output_tokens));
            self.record(Record::WindowLimited { tokens, reply_tokens }, None);
        }
    }

    fn refuse_step(&mut self, detail: &str) {
        let code = self.overflow(detail);
        if let Some(id) = self.model_request() {
            self.refuse(id, code);
        }
    }
}
