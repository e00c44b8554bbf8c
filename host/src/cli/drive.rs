//! `run`, `resume`, `fork` and each turn of `chat`: starts a run, and shows its progress until it stops.

use std::{future::Future, path::Path, time::Duration};

use futures_util::FutureExt;
use tokio_util::sync::CancellationToken;
use turnhost::{
    Error, ErrorCode, Event, EventKind, Events, Host, Outcome, Resume, Run, RunId, RunQuery, RunStatus,
    ThreadId, Turn,
};

use super::{
    CANCELLED, FAILED, PARKED,
    approval::ApprovalPrompt,
    args::{BudgetArgs, GrantArgs, ResumeArgs, RunArgs},
    chat::Chat,
    input, keyboard,
    output::Console,
    progress::ProgressView,
    remedies::event_with_flags,
    report::{answer, next_steps, profile_flag},
    signals::stop_at_signal_until,
    stdin_warning::StdinWarning,
};
use crate::set_if::SetIf;

const SPINNER_FRAME: Duration = Duration::from_millis(100);
/// How long a start may go on after a signal. If the run is stored by then, it is cancelled properly.
const START_GRACE: Duration = Duration::from_millis(500);

/// Applies the budget flags, and attendance, to a [`Turn`] or a [`Resume`].
macro_rules! with_budget {
    ($kind:ty, $request:expr, $budget:expr, $console:expr) => {{
        let request = $request
            .set_if($budget.max_steps, <$kind>::max_steps)
            .set_if($budget.max_tokens, <$kind>::max_tokens)
            .set_if($budget.max_cost, <$kind>::max_cost)
            .set_if($budget.timeout, <$kind>::timeout);
        if ApprovalPrompt::can_ask($console) { request.attended() } else { request }
    }};
}

pub async fn run(host: &Host, args: RunArgs, console: &Console) -> Result<u8, Error> {
    let _warning = watch_unused_stdin(&args, console)?;
    let names_a_place =
        args.workspace.is_some() || args.sandbox.is_some() || args.thread.is_some() || args.continues;
    let turn = turn(host, args, console).await?;
    let start = async {
        let run = host.start(turn).await?;
        if !names_a_place && !console.json {
            suggest_repository(host, run.id(), console).await;
        }
        Ok(run)
    };
    drive(host, start, None, console).await
}

/// Someone who stands in a repository seldom means the new, empty workspace that a profile may give them.
async fn suggest_repository(host: &Host, run: RunId, console: &Console) {
    let Ok(here) = std::env::current_dir() else { return };
    let Some(repository) = here.ancestors().find(|folder| folder.join(".git").exists()) else { return };
    if host.show(run).await.is_ok_and(|run| run.info.workspace != here) {
        let folder = if repository == here { ".".into() } else { repository.to_string_lossy() };
        console.note(&format!(
            "note: this run works in a new, empty folder. To work in the repository that you are in, add --workspace {}",
            shlex::try_quote(&folder).unwrap_or_default()
        ));
    }
}

pub async fn fork(
    host: &Host,
    run: &str,
    step: u32,
    with_files: bool,
    mut args: RunArgs,
    console: &Console,
) -> Result<u8, Error> {
    args.prompt.get_or_insert_default();
    let _warning = watch_unused_stdin(&args, console)?;
    let run = host.find_run(run).await?;
    let turn = turn(host, args, console).await?;
    let start = async {
        let fork = host.fork(run, step, if with_files { turn.with_files() } else { turn }).await?;
        let files = match with_files {
            true => "A new workspace has the files as they were then",
            false => "Files are not rewound without --files: the workspace is as it is now",
        };
        console.note(&format!("forked {run} at step {step}. {files}"));
        Ok(fork)
    };
    drive(host, start, None, console).await
}

fn watch_unused_stdin<'a>(args: &RunArgs, console: &'a Console) -> Result<Option<StdinWarning<'a>>, Error> {
    if input::uses_stdin(args.prompt.as_deref(), &args.attach)? {
        return Ok(None);
    }
    Ok(Some(StdinWarning::new(console, "to give it to the model, add --attach -")))
}

pub fn with_flags(
    turn: Turn,
    grants: &GrantArgs,
    budget: BudgetArgs,
    console: &Console,
) -> Result<Turn, Error> {
    let mut turn = with_budget!(Turn, turn, budget, console);
    turn = input::pairs(&grants.env)?.into_iter().fold(turn, |turn, (name, value)| turn.env(name, value));
    turn = grants.allow.iter().fold(turn, Turn::allow);
    turn = grants.ask.iter().fold(turn, Turn::ask);
    turn = grants.deny.iter().fold(turn, Turn::deny);
    turn = grants.allow_host.iter().fold(turn, Turn::allow_host);
    Ok(grants.credential.iter().fold(turn, Turn::credential))
}

async fn turn(host: &Host, mut args: RunArgs, console: &Console) -> Result<Turn, Error> {
    args.prompt.iter().for_each(|prompt| super::command_line::blank_out(prompt));
    turn_with_prompt(host, input::text(args.prompt.take())?, args, console).await
}

pub async fn turn_with_prompt(
    host: &Host,
    prompt: String,
    args: RunArgs,
    console: &Console,
) -> Result<Turn, Error> {
    let mut turn = input::turn(prompt, &args.attach, console)?;
    if args.continues {
        turn = continued(host, turn, &args).await?;
    } else if let Some(prefix) = &args.thread {
        turn = turn.thread(host.find_thread(prefix).await?);
    }
    turn = with_flags(turn, &args.grants, args.budget, console)?
        .set_if(args.system, Turn::system)
        .set_if(args.workspace, Turn::workspace)
        .set_if(args.settings.place.driver, Turn::driver)
        .set_if(args.settings.place.image, Turn::sandbox_image)
        .set_if(args.key, Turn::key);
    turn = args.label.into_iter().fold(turn, |turn, (key, value)| turn.label(key, value));
    if let Some(path) = &args.output_schema {
        turn = turn.output_schema(input::schema(path)?);
    }
    if let Some(path) = &args.history {
        turn = turn.history(input::history(path)?);
    }
    if let Some(prefix) = &args.sandbox {
        turn = turn.sandbox(host.find_sandbox(prefix).await?);
    }
    Ok(turn)
}

/// The thread that `--continue` means.
pub async fn continued_thread(host: &Host, args: &RunArgs) -> Result<ThreadId, Error> {
    match (&args.thread, &args.sandbox) {
        (Some(prefix), _) => host.find_thread(prefix).await,
        (None, Some(prefix)) => {
            host.latest_thread(&host.sandbox(host.find_sandbox(prefix).await?).await?.workspace).await
        }
        (None, None) => host.latest_thread(args.workspace.as_deref().unwrap_or(Path::new("."))).await,
    }
}

/// Makes `turn` the next of that thread.
async fn continued(host: &Host, turn: Turn, args: &RunArgs) -> Result<Turn, Error> {
    let thread = continued_thread(host, args).await?;
    // These flags are settings, which an inherited lane would beat.
    let lane = match (&args.settings.worker, &args.settings.isolation) {
        (Some(worker), _) => {
            let selected = host.lanes().into_iter().find(|lane| lane.selected);
            Some(selected.map_or_else(|| worker.clone(), |lane| lane.lane))
        }
        (None, Some(isolation)) => {
            let last = host.runs(RunQuery::default().thread(thread).limit(1)).await?.pop();
            last.map(|last| format!("{}:{isolation}", last.info.worker))
        }
        (None, None) => None,
    };
    Ok(turn.thread(thread).inherit().set_if(lane, Turn::worker))
}

pub async fn resume(host: &Host, args: ResumeArgs, console: &Console) -> Result<u8, Error> {
    let options = resume_options(args.budget, console)
        .set_if(args.worker, Resume::worker)
        .set_if(args.isolation, Resume::isolation);
    let run = host.find_run(&args.run).await?;
    drive(host, host.resume_with(run, options), None, console).await
}

pub fn resume_options(budget: BudgetArgs, console: &Console) -> Resume {
    with_budget!(Resume, Resume::default(), budget, console)
}

/// Shows the run until it stops, and returns its exit code. A `chat` gets what is typed meanwhile.
pub async fn drive(
    host: &Host,
    start: impl Future<Output = Result<Run, Error>>,
    mut chat: Option<&mut Chat<'_>>,
    console: &Console,
) -> Result<u8, Error> {
    let done = CancellationToken::new();
    let _at_return = done.clone().drop_guard();
    let signalled = stop_at_signal_until(done.clone())?;
    let grace_is_over = async {
        signalled.cancelled().await;
        tokio::time::sleep(START_GRACE).await;
    };
    let run = tokio::select! {
        biased;
        run = start => run?,
        () = grace_is_over => return Ok(CANCELLED),
    };
    let (id, thread) = (run.id(), run.thread());
    let mut progress = ProgressView::new(console);
    progress.shows_setup = chat.as_mut().is_none_or(|chat| chat.begin(&run));
    let mut events = if progress.is_animated() { run.events_with_output() } else { run.events() };
    // Spawned, so that it works even while this thread is blocked on a write.
    let (canceller, cancel) = (host.clone(), signalled.clone());
    tokio::spawn(done.run_until_cancelled_owned(async move {
        cancel.cancelled().await;
        let _ = canceller.cancel(id).await;
    }));

    let mut approvals = ApprovalPrompt::open(host, &run, console).await;
    // A failed write to stdout is reported at the end. The run continues to its real outcome.
    let mut delivered = Ok(());
    let mut stopped = false;
    let mut is_paced = false;
    // Nothing is shown across a question. Other events wait for its answer, and commands' output is dropped.
    let mut unshown = Vec::new();
    while !stopped {
        if approvals.has_question() && !signalled.is_cancelled() {
            progress.clear();
            approvals.show_question().await;
            if let Some(chat) = &mut chat
                && chat.is_about_to_type().await
            {
                chat.read_steering(&signalled).await;
                continue;
            }
            approvals.ask();
        }
        let takes_steering = chat.as_ref().is_some_and(|chat| chat.is_listening())
            && !approvals.is_asking()
            && !signalled.is_cancelled();
        tokio::select! {
            biased;
            // No event is looked at until the line is complete, so no question can come between its keys.
            () = keyboard::key_waits(), if takes_steering => {
                progress.clear();
                if let Some(chat) = &mut chat {
                    chat.read_steering(&signalled).await;
                }
            }
            event = next_event(&mut events, is_paced) => {
                let event = match event {
                    Some(Ok(event)) => event,
                    // Nobody would see a question now, so the run must not wait for an answer.
                    Some(Err(error)) => {
                        delivered = delivered.and(Err(error));
                        run.leave();
                        break;
                    }
                    None => break,
                };
                stopped = matches!(event.kind, EventKind::RunStopped { .. });
                is_paced |= !console.json && matches!(event.kind, EventKind::ToolCompleted { .. });
                approvals.observe(&event);
                if console.json {
                    delivered = delivered.and_then(|()| console.object(&event_with_flags(event)));
                } else if !(approvals.is_asking() && matches!(event.kind, EventKind::ToolOutput { .. })) {
                    unshown.push(event);
                }
            }
            line = keyboard::line(), if approvals.is_asking() => approvals.answer(line).await,
            () = tokio::time::sleep(SPINNER_FRAME), if progress.is_animated() && !approvals.is_asking() => progress.spin(),
        }
        if stopped || !approvals.is_asking() {
            unshown.drain(..).for_each(|event| progress.observe(&event));
        }
    }
    progress.clear();

    let profile = profile_flag(host);
    let outcome = match run.wait().await {
        Ok(outcome) => outcome,
        Err(mut error) => {
            error.message +=
                &format!(". The run is interrupted and not lost: go on with `turnhost resume {id}{profile}`");
            let mut outcome = Outcome::new(RunStatus::Failed);
            outcome.error = Some(error);
            outcome
        }
    };
    if console.json && !stopped {
        // This stop is not in the journal, so it has no `seq`.
        let mut last = serde_json::json!({ "type": "run.stopped", "run": id, "thread": thread });
        if let Ok(serde_json::Value::Object(fields)) = serde_json::to_value(&outcome) {
            for (name, value) in fields {
                last[name] = value;
            }
        }
        delivered = delivered.and(console.object(&last));
    } else if !console.json {
        if let Some(reply) = answer(&outcome) {
            delivered = delivered.and(print_reply(&reply, &progress, console));
        }
        progress.finish(&outcome);
        match chat {
            Some(chat) => chat.advise(&outcome),
            None => next_steps(host, id, &outcome).await.iter().for_each(|line| console.note(line)),
        }
    }
    let undelivered = |error: Error| {
        format!("{error}. The run is {}; `turnhost show {id}{profile}` has its outcome", outcome.status)
    };
    delivered.map_err(|error| Error::new(ErrorCode::OutputFailed, undelivered(error)))?;
    Ok(match outcome.status {
        RunStatus::Completed => 0,
        RunStatus::Parked => PARKED,
        RunStatus::Cancelled => CANCELLED,
        _ => FAILED,
    })
}

/// With `is_paced`, this thread wakes once for all the events of a few milliseconds, and not for each of them.
async fn next_event(events: &mut Events, is_paced: bool) -> Option<Result<Event, Error>> {
    const PACE: Duration = Duration::from_millis(5);
    if is_paced {
        match events.next().now_or_never() {
            Some(event) => return event,
            None => tokio::time::sleep(PACE).await,
        }
    }
    events.next().await
}

/// A program gets the reply unchanged. A terminal gets it as text, unless it has just been streamed there.
fn print_reply(reply: &str, progress: &ProgressView<'_>, console: &Console) -> Result<(), Error> {
    match console.stdout_is_terminal() {
        true if progress.has_streamed() => Ok(()),
        true => console.line(reply),
        false => {
            console.write(format!("{reply}{}", if reply.ends_with('\n') { "" } else { "\n" }).as_bytes())
        }
    }
}
