//! `chat`: a thread's turns, one after another, at a terminal. Each is a `run --continue` with the same flags.

mod commands;
mod editor;

use std::{collections::VecDeque, path::Path, time::Duration};

use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;
use turnhost::{
    Error, ErrorCode, EventKind, Host, Outcome, Run, RunId, RunQuery, RunSummary, ThreadId, Undo,
};

use self::{
    commands::Request,
    editor::{Line, LineEditor},
};
use super::{
    CANCELLED,
    approval::ApprovalPrompt,
    args::{BudgetArgs, RunArgs},
    command_line::blank_out,
    drive::{continued_thread, drive, resume_options, turn_with_prompt},
    files, input, invalid, keyboard,
    output::{Console, excerpt},
    remedies::worded,
    signals::cannot_catch,
};

/// A key that comes this soon after a question was pressed by someone who had not seen it.
const REACTION_TIME: Duration = Duration::from_millis(700);
const HISTORY_RUNS_MAX: u32 = 100;
const HISTORY_LINE_BYTES_MAX: usize = 4096;
const PARKED_HINT: &str = "/resume goes on with this turn, and /cancel ends it";

pub async fn chat(host: &Host, args: RunArgs, console: &Console) -> Result<u8, Error> {
    if !ApprovalPrompt::can_ask(console) || !console.stdout_is_terminal() {
        return Err(invalid(
            "chat needs a terminal and writes no JSON; in a script, use `turnhost run --continue`",
        ));
    }
    if input::uses_stdin(args.prompt.as_deref().or(Some("")), &args.attach)? {
        return Err(invalid(
            "chat reads the keyboard, so - cannot stand for stdin; type the task, or attach a file",
        ));
    }
    let terminated = end_at_sigterm()?;
    let mut chat = Chat::open(host, args, LineEditor::new(terminated.clone())?, console).await?;
    while !chat.is_leaving && !terminated.is_cancelled() {
        match chat.next_line().await {
            Line::Text(text) => chat.handle(text).await.unwrap_or_else(|error| console.print_error(&error)),
            Line::Interrupted => console.note("Ctrl-D or /exit leaves"),
            Line::End => chat.is_leaving = true,
        }
    }
    if let Some(thread) = chat.thread {
        console
            .note(&format!("go on with: turnhost chat --continue --thread {thread}{}", console.profile_flag));
    }
    Ok(if terminated.is_cancelled() { CANCELLED } else { 0 })
}

/// SIGINT only ever cancels a turn, which [`drive`] sees to.
fn end_at_sigterm() -> Result<CancellationToken, Error> {
    _ = signal(SignalKind::interrupt()).map_err(cannot_catch)?;
    let mut terminate = signal(SignalKind::terminate()).map_err(cannot_catch)?;
    let terminated = CancellationToken::new();
    let on_signal = terminated.clone();
    tokio::spawn(async move {
        terminate.recv().await;
        on_signal.cancel();
    });
    Ok(terminated)
}

pub struct Chat<'a> {
    host: &'a Host,
    console: &'a Console,
    /// The flags of the next turn.
    args: RunArgs,
    editor: LineEditor,
    /// Lines that are handled before any more is read.
    queued: VecDeque<String>,
    thread: Option<ThreadId>,
    /// The run that was started or resumed here last.
    run: Option<RunId>,
    /// The turns in which `/undo` found nothing left to put back. No run records that.
    undone: Vec<RunId>,
    is_leaving: bool,
}

impl<'a> Chat<'a> {
    async fn open(
        host: &'a Host,
        mut args: RunArgs,
        mut editor: LineEditor,
        console: &'a Console,
    ) -> Result<Self, Error> {
        let mut thread = None;
        if args.continues || args.thread.is_some() {
            thread = Some(continued_thread(host, &args).await?);
            args.continues = true;
            args.thread = thread.map(|thread| thread.to_string());
        } else if args.sandbox.is_none() {
            args.workspace.get_or_insert_with(|| ".".into());
        }
        for prompt in earlier_prompts(host, args.workspace.as_deref().unwrap_or(Path::new("."))).await? {
            editor.remember(&prompt);
        }
        let first = args.prompt.take().inspect(|prompt| {
            blank_out(prompt);
            editor.remember(prompt);
        });
        let queued = first.into_iter().collect();
        let chat = Self {
            host,
            console,
            args,
            editor,
            queued,
            thread,
            run: None,
            undone: Vec::new(),
            is_leaving: false,
        };
        console.note("/help lists the commands, and Ctrl-D leaves");
        if let Some(last) = chat.last_turn().await? {
            let task = excerpt(last.title.as_deref().unwrap_or_default(), 60);
            console.note(&format!("the thread's last turn is {}: {task}", last.outcome.status));
            chat.advise(&last.outcome);
        }
        Ok(chat)
    }

    async fn next_line(&mut self) -> Line {
        self.console.draw("\n");
        match self.queued.pop_front() {
            Some(text) => {
                self.console.note(&format!("> {text}"));
                Line::Text(text)
            }
            None => self.editor.read("> ").await,
        }
    }

    /// Acts on a line between turns.
    async fn handle(&mut self, line: String) -> Result<(), Error> {
        let request = Request::of(line)?;
        let unfinished = self.last_turn().await?.filter(|last| !last.outcome.status.is_finished());
        match (request, unfinished.map(|last| last.run)) {
            (Request::Say(text), _) if text.trim().is_empty() => Ok(()),
            (Request::Say(text), None) => self.start(text).await,
            (Request::Say(text), Some(run)) => {
                self.host.steer(run, text).await?;
                self.resume(run, BudgetArgs::default()).await
            }
            (Request::Resume(budget), Some(run)) => self.resume(run, budget).await,
            (Request::Cancel, Some(run)) => {
                self.console.note(self.host.cancel(run).await?.status.as_str());
                Ok(())
            }
            (Request::Resume(_) | Request::Cancel, None) => Err(invalid("no turn is parked; type a task")),
            (Request::Undo { force }, None) => {
                let run = self.last_change().await?;
                let options = if force { Undo::default().force() } else { Undo::default() };
                if files::undo(self.host, run, options, self.console).await?.is_none() {
                    self.undone.push(run);
                }
                Ok(())
            }
            (Request::Undo { .. }, Some(_)) => Err(invalid("the last turn is parked; /cancel it first")),
            (request, _) => self.handle_at_any_time(request).await,
        }
    }

    async fn start(&mut self, prompt: String) -> Result<(), Error> {
        let (host, console, earlier) = (self.host, self.console, self.run);
        let turn = turn_with_prompt(host, prompt, self.args.clone(), console).await?;
        let driven = drive(host, host.start(turn), Some(self), console).await;
        if self.run != earlier {
            // From now on the thread has its place, and what it began with.
            let args = &mut self.args;
            args.continues = true;
            args.thread = self.thread.map(|thread| thread.to_string());
            args.attach.clear();
            (args.workspace, args.sandbox, args.history, args.key) = (None, None, None, None);
        }
        driven.map(drop)
    }

    async fn resume(&mut self, run: RunId, budget: BudgetArgs) -> Result<(), Error> {
        let (host, console) = (self.host, self.console);
        drive(host, host.resume_with(run, resume_options(budget, console)), Some(self), console)
            .await
            .map(drop)
    }

    async fn handle_at_any_time(&mut self, request: Request) -> Result<(), Error> {
        match request {
            Request::Diff { stat } => {
                files::diff(self.host, self.last_change().await?, None, stat, self.console).await
            }
            Request::Cost => commands::cost(self.host, self.thread, self.console).await,
            Request::Help => self.console.line(commands::HELP),
            Request::Exit => {
                self.is_leaving = true;
                Ok(())
            }
            _ => Err(invalid("a turn is running; wait for it, or cancel it with Ctrl-C")),
        }
    }

    async fn last_change(&self) -> Result<RunId, Error> {
        commands::last_change(self.host, self.thread, self.undone.clone(), self.console).await
    }

    async fn last_turn(&self) -> Result<Option<RunSummary>, Error> {
        let Some(thread) = self.thread else { return Ok(None) };
        Ok(self.host.runs(RunQuery::default().thread(thread).limit(1)).await?.pop())
    }
}

/// What [`drive`] calls during a turn.
impl Chat<'_> {
    /// Notes that `run` is live, and returns whether it is this chat's first.
    pub fn begin(&mut self, run: &Run) -> bool {
        self.thread = Some(run.thread());
        self.run.replace(run.id()).is_none()
    }

    pub fn is_listening(&self) -> bool {
        !self.is_leaving
    }

    /// Whether a key comes before anyone could have read the question that has just been shown.
    pub async fn is_about_to_type(&self) -> bool {
        self.is_listening() && tokio::time::timeout(REACTION_TIME, keyboard::key_waits()).await.is_ok()
    }

    /// Reads a line and acts on it, which may be to `cancel`. The run goes on meanwhile.
    pub async fn read_steering(&mut self, cancel: &CancellationToken) {
        let request = match self.editor.read("steer> ").await {
            Line::Text(text) => Request::of(text),
            Line::Interrupted => Ok(Request::Cancel),
            Line::End => Ok(Request::Exit),
        };
        let handled = match request {
            Ok(Request::Say(text)) => self.steer(text).await,
            Ok(Request::Cancel) => return cancel.cancel(),
            Ok(request) => self.handle_at_any_time(request).await,
            Err(error) => Err(error),
        };
        handled.unwrap_or_else(|error| self.console.print_error(&error));
        if self.is_leaving && !cancel.is_cancelled() {
            self.console.note("leaving once this turn stops; Ctrl-C cancels it");
        }
    }

    /// A line that comes too late for its turn begins the next.
    async fn steer(&mut self, text: String) -> Result<(), Error> {
        let Some(run) = self.run.filter(|_| !text.trim().is_empty()) else { return Ok(()) };
        match self.host.steer(run, &text).await {
            Err(error) if error.code == ErrorCode::RunFinished => self.queued.push_back(text),
            steered => steered?,
        }
        Ok(())
    }

    /// Says why a turn stopped short, and how to go on.
    pub fn advise(&self, outcome: &Outcome) {
        if let Some(error) = &outcome.error {
            self.console.note(&format!("{}: {}", error.code, worded(error, &self.console.profile_flag)));
        }
        if !outcome.status.is_finished() {
            self.console.note(PARKED_HINT);
        }
    }
}

/// The history is the prompts of recent runs in `folder`, the oldest first. So it needs no file, holds no secret that
/// the host masks, and goes when its threads do.
async fn earlier_prompts(host: &Host, folder: &Path) -> Result<Vec<String>, Error> {
    let folder = folder.canonicalize().unwrap_or_default();
    let mut prompts = Vec::new();
    let runs = host.runs(RunQuery::default().limit(HISTORY_RUNS_MAX)).await?;
    for run in runs
        .iter()
        .rev()
        .filter(|run| run.info.workspace == folder && run.title.is_some() && run.info.undoes.is_none())
    {
        if let Some(Ok(event)) = host.events(run.run, 1).next().await
            && let EventKind::MessageAdded { text, .. } = event.kind
            && text.len() <= HISTORY_LINE_BYTES_MAX
        {
            prompts.push(text);
        }
    }
    Ok(prompts)
}
