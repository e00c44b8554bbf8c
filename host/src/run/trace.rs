//! A debug line for each decision that a run records. None has content, or text that came from outside.

use tracing::debug;
use turnhost_checkpoints::Entry;
use turnhost_contracts::record::Record;

pub(super) fn trace(entry: &Entry) {
    let seq = entry.seq;
    match &entry.record {
        Record::ModelRetry { attempt, wait_ms, .. } => {
            debug!(seq, attempt, wait_ms, "the model call is retried")
        }
        Record::ModelDiscarded { .. } => debug!(seq, "the model's reply is discarded"),
        Record::ModelRequested { request } => {
            debug!(seq, keep = request.keep, append = request.append.len(), "the loop made its own request")
        }
        Record::Masked { messages } => debug!(seq, messages = messages.len(), "results are masked"),
        Record::ModelCompleted { spend, .. } | Record::ModelAnswered { spend, .. } => {
            let (input_tokens, output_tokens) = (spend.usage.input_tokens, spend.usage.output_tokens);
            debug!(seq, input_tokens, output_tokens, "the model replied");
        }
        Record::Compacted { replaced, .. } => {
            debug!(seq, messages = replaced.len(), "the context is compacted")
        }
        Record::WindowLimited { tokens, .. } => debug!(seq, tokens, "the window is smaller than was set"),
        Record::Omitted { images, reasoning } => {
            debug!(seq, images = images.len(), reasoning = reasoning.len(), "parts of messages are left out")
        }
        Record::ApprovalRequested { call, tool, kind } => {
            debug!(seq, %call, %tool, %kind, "the call waits for a person")
        }
        Record::ApprovalDecided { call, decision, .. } => debug!(seq, %call, %decision, "a person decided"),
        Record::ToolStarted { call, tool } => debug!(seq, %call, %tool, "the call is allowed"),
        Record::ToolDeferred { call, tool } => debug!(seq, %call, %tool, "the call waits for its result"),
        Record::ToolCompleted { call, status } => debug!(seq, %call, %status, "the call is settled"),
        Record::ProgramRequested { request, api, .. } => {
            debug!(seq, request, %api, "the program's request is sent")
        }
        Record::ProgramAnswered { request, is_cut, .. } => {
            debug!(seq, request, is_cut, "the program has its reply")
        }
        Record::ProgramRefused { request } => debug!(seq, request, "the program's request failed"),
        Record::FilesChanged { step, total, .. } => debug!(seq, step, total, "the step changed files"),
        Record::FilesSkipped => debug!(seq, "snapshots are given up"),
        Record::FilesRestored { lost } => debug!(seq, lost = lost.len(), "the workspace was restored"),
        Record::InputReceived => debug!(seq, "input arrived"),
        Record::WorkerFaulted { .. } => debug!(seq, "the worker faulted"),
        Record::Cancelling { .. } => debug!(seq, "the run is being cancelled"),
        Record::Stopped { stop } => {
            let (reason, error) = (stop.reason.map(|it| it.as_str()), stop.error.map(|it| it.as_str()));
            debug!(seq, status = %stop.status, reason, error, "the run stopped");
        }
        _ => {}
    }
}
