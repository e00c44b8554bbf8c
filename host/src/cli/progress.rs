//! What a person sees of a run on stderr: streamed text, a line for each call, commands' output, and a spinner.

use std::{collections::HashMap, time::Instant};

use serde_json::Value;
use turnhost::{CallId, Event, EventKind, Isolation, Outcome, Role, RunInfo, ToolCall, ToolStatus, Usage};

use super::{
    files::files_changed,
    output::{Console, excerpt, printable},
};

const SPINNER: [char; 10] = ['⠋', '⠙', '⠹', '⠸', '⠼', '⠴', '⠦', '⠧', '⠇', '⠏'];
const OUTPUT_LINE_BYTES_MAX: usize = 4096;
const ERASE_LINE: &str = "\r\x1b[2K";

pub struct ProgressView<'a> {
    console: &'a Console,
    is_terminal: bool,
    /// Whether it says what the run works with, and where.
    pub shows_setup: bool,
    started: Instant,
    line: CurrentLine,
    /// The text of the reply that is arriving, as far as it has been shown.
    streamed: String,
    has_streamed: bool,
    /// Whether the run has an agent program.
    has_program: bool,
    calls: HashMap<CallId, String>,
    /// The call that began last, while it runs.
    running: Option<CallId>,
    /// The call whose output was shown last, and that output's unfinished line, which the spinner shows.
    output: Option<(CallId, String)>,
    tokens: u64,
}

/// What the terminal's current line holds.
#[derive(PartialEq)]
enum CurrentLine {
    Nothing,
    Spinner,
    Text,
}

impl<'a> ProgressView<'a> {
    pub fn new(console: &'a Console) -> Self {
        let supports_controls = std::env::var_os("TERM").is_none_or(|term| term != "dumb");
        Self {
            console,
            is_terminal: console.stderr_is_terminal() && supports_controls && !console.json,
            shows_setup: true,
            started: Instant::now(),
            line: CurrentLine::Nothing,
            streamed: String::new(),
            has_streamed: false,
            has_program: false,
            calls: HashMap::new(),
            running: None,
            output: None,
            tokens: 0,
        }
    }

    pub fn is_animated(&self) -> bool {
        self.is_terminal
    }

    pub fn has_streamed(&self) -> bool {
        self.has_streamed
    }

    pub fn observe(&mut self, event: &Event) {
        if let EventKind::RunStarted(info) | EventKind::RunResumed(info) = &event.kind {
            self.has_program = info.isolation == Isolation::Sandbox;
        }
        match &event.kind {
            EventKind::RunStarted(info) | EventKind::RunResumed(info) if self.shows_setup => {
                self.print_line(&format!("run {}: {}", event.run, setup_text(info)));
                self.print_line(&format!("workspace {}", info.workspace.display()));
            }
            EventKind::ModelDelta { text, .. } => self.stream(text),
            EventKind::ModelCompleted { text, calls, usage, .. } => {
                // A slow terminal loses deltas, and a model may send none.
                if let Some(rest) = text.strip_prefix(self.streamed.as_str()) {
                    self.stream(rest);
                } else {
                    self.clear();
                    self.stream(text);
                }
                self.clear();
                self.has_streamed = self.is_terminal;
                self.streamed.clear();
                self.tokens += usage
                    .input_tokens
                    .unwrap_or(0)
                    .saturating_add(usage.output_tokens.unwrap_or(0))
                    .min(1 << 40);
                if self.has_program {
                    // The host never learns how these end.
                    calls.iter().for_each(|call| {
                        self.print_line(&format!("· {}", call_line(&call.tool, &call.arguments)))
                    });
                } else {
                    self.note_calls(calls);
                }
            }
            // A loop with grants or an agent program chooses the answer, which need not be the text that came last.
            EventKind::MessageAdded { role: Role::Assistant, source, calls, .. } if source != "history" => {
                self.has_streamed = false;
                self.note_calls(calls);
            }
            EventKind::ApprovalRequested { call, tool, arguments, .. } => {
                self.calls.insert(*call, call_line(tool, arguments));
            }
            EventKind::ToolStarted { call, .. } => self.running = Some(*call),
            EventKind::ToolOutput { call, text, .. } => self.show_output(*call, text),
            EventKind::ToolCompleted { call, tool, status, output, .. } => {
                if let Some((_, rest)) = self.output.take_if(|(shown, _)| shown == call) {
                    self.print_output(&rest);
                }
                self.running.take_if(|running| running == call);
                let call = self.calls.remove(call).unwrap_or_else(|| tool.clone());
                self.print_line(&match status {
                    ToolStatus::Ok => format!("✓ {call}"),
                    _ => format!("✗ {call} ({status}: {})", excerpt(output, 100)),
                });
            }
            kind => {
                if matches!(kind, EventKind::ModelRetry { .. }) {
                    self.streamed.clear();
                }
                if let Some(line) = notice_line(kind) {
                    self.print_line(&line);
                }
            }
        }
    }

    fn note_calls(&mut self, calls: &[ToolCall]) {
        self.calls.extend(calls.iter().map(|call| (call.call, call_line(&call.tool, &call.arguments))));
    }

    pub fn spin(&mut self) {
        if self.line != CurrentLine::Text {
            let elapsed = self.started.elapsed();
            let frame = SPINNER[(elapsed.as_millis() / 100) as usize % SPINNER.len()];
            let doing =
                self.running.and_then(|call| self.calls.get(&call)).map_or("thinking", String::as_str);
            let unfinished =
                self.output.as_ref().map(|(_, rest)| last_state(rest)).filter(|rest| !rest.trim().is_empty());
            let doing = excerpt(&printable(unfinished.unwrap_or(doing)), 40);
            self.console.draw(&format!(
                "{ERASE_LINE}{frame} {} s, {} tokens: {doing}",
                elapsed.as_secs(),
                self.tokens
            ));
            self.line = CurrentLine::Spinner;
        }
    }

    /// Leaves the cursor at the start of an empty line.
    pub fn clear(&mut self) {
        match std::mem::replace(&mut self.line, CurrentLine::Nothing) {
            CurrentLine::Nothing => {}
            CurrentLine::Spinner => self.console.draw(ERASE_LINE),
            CurrentLine::Text => self.console.draw("\n"),
        }
    }

    pub fn finish(&mut self, outcome: &Outcome) {
        let files =
            (outcome.files_changed > 0).then(|| format!("; {}", files_changed(outcome.files_changed)));
        self.print_line(&format!(
            "{} after {} steps; {}{}",
            status_text(outcome),
            outcome.steps,
            usage(&outcome.usage),
            files.unwrap_or_default()
        ));
    }

    fn stream(&mut self, text: &str) {
        if self.is_terminal && !text.is_empty() {
            if self.line == CurrentLine::Spinner {
                self.clear();
            }
            self.console.draw(&printable(text));
            self.streamed.push_str(text);
            self.line = if text.ends_with('\n') { CurrentLine::Nothing } else { CurrentLine::Text };
        }
    }

    fn show_output(&mut self, call: CallId, text: &str) {
        let mut rest = match self.output.take() {
            Some((shown, rest)) if shown == call => rest + text,
            _ => {
                let title = self.calls.get(&call).map_or("shell", String::as_str);
                self.print_line(&format!("┌ {title}"));
                text.to_owned()
            }
        };
        let finished = match rest.rfind('\n') {
            _ if rest.len() > OUTPUT_LINE_BYTES_MAX => rest.len(),
            end => end.map_or(0, |at| at + 1),
        };
        self.print_output(rest.drain(..finished).as_str());
        self.output = Some((call, rest));
    }

    /// The bar keeps a command from posing as the host.
    fn print_output(&mut self, text: &str) {
        let lines: Vec<_> = text.lines().map(|line| format!("│ {}", last_state(line))).collect();
        if !lines.is_empty() {
            self.print_line(&lines.join("\n"));
        }
    }

    fn print_line(&mut self, text: &str) {
        self.clear();
        self.console.note(text);
    }
}

/// What is left of a line that is redrawn, as a progress bar's is.
fn last_state(line: &str) -> &str {
    line.rsplit('\r').find(|state| !state.is_empty()).unwrap_or_default()
}

/// The lane, the sandbox and the model.
pub fn setup_text(info: &RunInfo) -> String {
    let RunInfo { worker, isolation, visibility, sandbox_level, .. } = info;
    let place = match (info.driver.as_str(), &info.image) {
        ("local", _) => String::new(),
        (driver, None) => format!(" ({driver})"),
        (driver, Some(image)) => format!(" ({driver}, {image})"),
    };
    let grants: Vec<_> = info.grants.iter().map(|grant| grant.as_str()).collect();
    let grants = if grants.is_empty() { String::new() } else { format!("; grants {}", grants.join(", ")) };
    let caveats = match info.caveats.is_empty() {
        true => "",
        false => "; an agent program, with no per-call approvals and no recovery in mid-turn",
    };
    format!(
        "{worker}:{isolation} ({visibility}{grants}{caveats}), sandbox {sandbox_level}{place}, model {}",
        model(info)
    )
}

pub fn model(info: &RunInfo) -> String {
    format!("{}{}", info.model, if info.scripted { " (scripted)" } else { "" })
}

pub fn status_text(outcome: &Outcome) -> String {
    outcome.reason.map_or(outcome.status.to_string(), |reason| format!("{} ({reason})", outcome.status))
}

pub fn usage(usage: &Usage) -> String {
    let Some((input, output)) = usage.input_tokens.zip(usage.output_tokens) else {
        return "tokens unknown".to_owned();
    };
    let cached = usage.cached_tokens.filter(|cached| *cached > 0).map(|cached| format!(" ({cached} cached)"));
    let cost = usage.cost_usd.map(|cost| format!(", ${cost:.4}"));
    format!("{input} tokens in{}, {output} out{}", cached.unwrap_or_default(), cost.unwrap_or_default())
}

/// A call on one line.
pub fn call_line(tool: &str, arguments: &Value) -> String {
    let subject = ["command", "url", "pattern", "path"].iter().find_map(|name| arguments.get(name)?.as_str());
    // An agent program's command is a list.
    let words = || {
        Some(
            arguments["command"].as_array()?.iter().map(Value::as_str).collect::<Option<Vec<_>>>()?.join(" "),
        )
    };
    let subject = subject.map(str::to_owned).or_else(words).unwrap_or_else(|| arguments.to_string());
    format!("{} {}", excerpt(tool, 64), excerpt(&subject, 80))
}

/// The line for an event that is worth telling a person of, beside the replies and the calls.
pub fn notice_line(kind: &EventKind) -> Option<String> {
    Some(match kind {
        EventKind::ModelRetry { attempt, reason, wait_ms, .. } => {
            format!("attempt {attempt} failed, retrying in {wait_ms} ms: {}", excerpt(reason, 300))
        }
        EventKind::MessageAdded { source, text, .. } if source == "output_check" => {
            format!("told the model: {}", excerpt(text.lines().nth(1).unwrap_or_default(), 300))
        }
        EventKind::InputReceived { text, .. } => format!("input: {}", excerpt(text, 100)),
        EventKind::ContextCompacted { messages, .. } => {
            format!("summarised {messages} messages to fit the window")
        }
        EventKind::ContextLimited { tokens, .. } => format!("the provider's window is {tokens} tokens"),
        EventKind::NetworkDecided { host, port, reason: Some(reason), .. } => {
            format!("refused {host}:{port}: {reason}")
        }
        EventKind::ProgramRefused { reason, .. } => {
            format!("a request of the program failed: {}", excerpt(reason, 300))
        }
        EventKind::FilesCaptured { notice: Some(notice), .. } => notice.clone(),
        EventKind::FilesRestored { lost, .. } => match lost.len() {
            0 => "restored the workspace from the store".to_owned(),
            calls => format!(
                "restored the workspace from the store, without the changes of its last {calls} calls"
            ),
        },
        EventKind::WorkerFaulted { cause, .. } => cause.clone(),
        EventKind::Warning { message, .. } => {
            format!("warning: {}", super::remedies::with_flag(message, "inherit"))
        }
        EventKind::RunCancelling { by, .. } => format!("cancelling, as {by} asked"),
        _ => return None,
    })
}
