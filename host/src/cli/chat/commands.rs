//! What a line means, and the commands that work on a thread.

use clap::Parser;
use turnhost::{Error, Host, RunId, RunQuery, RunStatus, RunSummary, ThreadId, Usage};

use crate::cli::{
    args::BudgetArgs,
    invalid,
    output::{Console, excerpt},
    progress::usage,
};

pub const HELP: &str = "\
Type a task, or during a turn a line that steers it. Ctrl-C cancels the turn.
The up arrow recalls a line, and \\ before Enter begins another.
  /diff     Show what the last turn with changes did to the files
  /undo     Put those files back; again for the turn before
  /cost     Show the tokens and the cost of the last turn and of the thread
  /resume   Go on with a parked turn, as with /resume --max-steps 800
  /cancel   End a parked turn
  /exit     Leave, as Ctrl-D does";

#[derive(Parser)]
#[command(name = "", no_binary_name = true, disable_help_subcommand = true)]
pub enum Request {
    #[command(skip)]
    Say(String),
    #[command(name = "/diff")]
    Diff {
        /// Only list the files
        #[arg(long)]
        stat: bool,
    },
    #[command(name = "/undo")]
    Undo {
        /// Replace files that have changed since, too
        #[arg(long)]
        force: bool,
    },
    #[command(name = "/cost")]
    Cost,
    #[command(name = "/resume")]
    Resume(BudgetArgs),
    #[command(name = "/cancel")]
    Cancel,
    #[command(name = "/help")]
    Help,
    #[command(name = "/exit", alias = "/quit")]
    Exit,
}

impl Request {
    /// A slash and letters make a command. A line that begins with a path, such as `/etc/hosts`, is text.
    pub fn of(line: String) -> Result<Self, Error> {
        let name = line.split(char::is_whitespace).next().and_then(|word| word.strip_prefix('/'));
        let Some(name) = name.filter(|name| name.chars().all(|c| c.is_ascii_alphabetic())) else {
            return Ok(Self::Say(line));
        };
        if !<Self as clap::Subcommand>::has_subcommand(&format!("/{name}")) {
            return Err(invalid(format!(
                "there is no command /{name}; /help lists them. To send this as text, begin it with a space"
            )));
        }
        Self::try_parse_from(line.split_whitespace())
            .map_err(|usage| invalid(usage.to_string().trim().trim_start_matches("error: ")))
    }
}

/// Newest first.
async fn turns(host: &Host, thread: Option<ThreadId>) -> Result<Vec<RunSummary>, Error> {
    let Some(thread) = thread else { return Ok(Vec::new()) };
    host.runs(RunQuery::default().thread(thread).limit(u32::MAX)).await
}

/// Names and gives the newest turn that may have changed files, and is not `undone` here or by a run.
pub async fn last_change(
    host: &Host,
    thread: Option<ThreadId>,
    mut undone: Vec<RunId>,
    console: &Console,
) -> Result<RunId, Error> {
    let mut passed_over = 0;
    for RunSummary { run, info, outcome, title, .. } in turns(host, thread).await? {
        match info.undoes {
            _ if undone.contains(&run) => {}
            Some(target) if outcome.status == RunStatus::Completed => undone.push(target),
            Some(_) => {}
            None if outcome.files_changed > 0 || !outcome.status.is_finished() => {
                let later = match passed_over {
                    0 => String::new(),
                    1 => " (snapshots show no change in the turn after it)".to_owned(),
                    _ => format!(" (snapshots show no change in the {passed_over} turns after it)"),
                };
                console.note(&format!("turn: {}{later}", excerpt(&title.unwrap_or_default(), 60)));
                return Ok(run);
            }
            None => passed_over += 1,
        }
    }
    Err(invalid("snapshots show no change of this thread's that has not been undone"))
}

pub async fn cost(host: &Host, thread: Option<ThreadId>, console: &Console) -> Result<(), Error> {
    let turns = turns(host, thread).await?;
    // A turn that never reached the model has no usage, which would make the sum unknown.
    let used = || turns.iter().filter(|turn| turn.outcome.steps > 0).map(|turn| turn.outcome.usage);
    let Some((last, total)) = used().next().zip(used().reduce(Usage::plus)) else {
        return console.line("nothing has been spent yet");
    };
    let unpriced = if total.cost_usd.is_none() { "; cost unknown" } else { "" };
    console.line(&format!("last turn: {}\nthread:    {}{unpriced}", usage(&last), usage(&total)))
}
