//! The commands and their flags. Users' scripts depend on these names.

use std::{net::SocketAddr, num::NonZeroUsize, path::PathBuf, time::Duration};

use clap::{Args, Parser, Subcommand};
use turnhost::{ExportFormat, Isolation, ParkReason, RunStatus};

use super::bench::BenchCommand;

/// Runs an agent loop as untrusted code.
///
/// Try it without a key: turnhost run --model script/demo "Write a program and make it work"
#[derive(Parser)]
#[command(name = "turnhost", version, args_override_self = true)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    /// Write JSON, one object a line
    #[arg(long, global = true, display_order = 900)]
    pub json: bool,
    /// sandboxed, contained, local-dev, or one from config.toml
    #[arg(long, global = true, display_order = 900)]
    pub profile: Option<String>,
}

#[derive(Subcommand)]
pub enum Command {
    /// Start a turn. Exits with 0 if it completes, 1 if it fails, 2 if it is refused, 3 if it parks, and 4 if it is cancelled
    Run(Box<RunArgs>),
    /// Hold a conversation at the terminal, working in the current folder
    #[command(mut_arg("prompt", |arg| arg.help("The first task")))]
    Chat(Box<RunArgs>),
    /// Go on with a run that is parked, or that a crash interrupted
    Resume(ResumeArgs),
    /// Let pending calls run; `resume` then goes on
    Approve {
        /// The run's id, or a unique prefix
        run: String,
        /// The calls [default: all that are pending]
        #[arg(value_name = "CALL")]
        calls: Vec<String>,
        /// Also allow later calls of the same tools, for the rest of the thread
        #[arg(long)]
        always: bool,
    },
    /// Refuse pending calls; `resume` then goes on
    Deny {
        /// The run's id, or a unique prefix
        run: String,
        /// The calls [default: all that are pending]
        #[arg(value_name = "CALL")]
        calls: Vec<String>,
        /// Tell the model why
        #[arg(long, value_name = "TEXT")]
        reason: Option<String>,
    },
    /// End a run and its tools
    Cancel {
        /// The run's id, or a unique prefix
        run: String,
    },
    /// Add to what the user has said, before the run's next model call
    Steer {
        /// The run's id, or a unique prefix
        run: String,
        /// What to say, or - to read it from stdin
        text: String,
    },
    /// List runs, newest first
    Runs(RunsArgs),
    /// Describe a run
    Show {
        /// The run's id, or a unique prefix
        run: String,
    },
    /// Print a run's events
    Events {
        /// The run's id, or a unique prefix
        run: String,
        /// Only those after this one
        #[arg(long, value_name = "SEQ", default_value_t = 0)]
        after: u64,
        /// Go on printing until the run stops
        #[arg(long)]
        follow: bool,
    },
    /// Print what a run has changed, as a patch that `git apply` takes
    Diff {
        /// The run's id, or a unique prefix
        run: String,
        /// Only what this step changed
        #[arg(long, value_name = "N")]
        step: Option<u32>,
        /// Only list the files, with their lines added and removed
        #[arg(long)]
        stat: bool,
    },
    /// Put back what a finished run changed. Exits with 2, and changes nothing, if one of those files has changed since
    Undo {
        /// The run's id, or a unique prefix
        run: String,
        /// Keep what it changed up to and including this step
        #[arg(long, value_name = "STEP", default_value_t = 0)]
        to: u32,
        /// Replace files that have changed since, too. Undoing the undo brings them back
        #[arg(long)]
        force: bool,
    },
    /// Print a run as a signed receipt, or in another program's format
    Export {
        /// The run's id, or a unique prefix
        run: String,
        /// atif, pinchbench, receipt or receipt-without-content
        #[arg(long)]
        format: ExportFormat,
    },
    /// Check a receipt offline. Exits with 1 if it does not verify
    Verify {
        /// The receipt, or - for stdin
        file: PathBuf,
        /// What `turnhost key` prints on the host that made it
        #[arg(long, value_name = "HEX")]
        public_key: String,
        /// Also check that this folder has the files as the run left them
        #[arg(long, value_name = "DIR")]
        folder: Option<PathBuf>,
        /// Check the folder against the files after this step
        #[arg(long, value_name = "N", requires = "folder")]
        step: Option<u32>,
    },
    /// Run a worker against a run's recorded replies, with no model and no tools. Exits with 1 if a request differs
    Replay {
        /// The run's id, or a unique prefix
        run: String,
        /// Try this worker [default: the run's own]
        #[arg(long)]
        worker: Option<String>,
        /// Try this isolation
        #[arg(long, value_parser = isolation)]
        isolation: Option<Isolation>,
    },
    /// Go on from a step of a run in a new thread, as `run` would. Files are rewound only with --files
    #[command(mut_arg("thread", |arg| arg.hide(true)), mut_arg("history", |arg| arg.hide(true)))]
    #[command(mut_arg("prompt", |arg| arg.help("What to say after that step, if anything")))]
    Fork {
        /// The run's id, or a unique prefix
        run: String,
        /// How many of its steps to keep, with their results
        #[arg(long, value_name = "STEP")]
        at: u32,
        /// Work in a new workspace, with the files as they were after that step
        #[arg(long)]
        files: bool,
        #[command(flatten)]
        turn: Box<RunArgs>,
    },
    /// Keep sandboxes, and run commands in them
    #[command(subcommand)]
    Sandbox(SandboxCommand),
    /// List, install and check agent loops
    #[command(subcommand)]
    Worker(WorkerCommand),
    /// List and check the drivers that make sandboxes
    #[command(subcommand)]
    Driver(DriverCommand),
    /// Compare loops on a suite of tasks
    #[command(subcommand)]
    Bench(BenchCommand),
    /// Serve the HTTP API and the console, and drive the runs that are queued
    Serve(ServeArgs),
    /// Serve an editor or a harness over the Agent Client Protocol, on stdin and stdout
    Acp(Box<AcpArgs>),
    /// Remove idle sandboxes and finished threads, and the snapshots that only they needed
    Gc {
        /// Only those that have not been used for this long
        #[arg(long, value_name = "AGE", default_value = "30days", value_parser = duration)]
        older_than: Duration,
        /// List them, and remove nothing
        #[arg(long)]
        dry_run: bool,
    },
    /// Try the store, the sandbox and each lane
    Doctor(SettingArgs),
    /// List the known models with their windows and prices
    Models {
        /// Only this provider's, such as anthropic
        provider: Option<String>,
    },
    /// Show each setting in force, with its source
    Config(SettingArgs),
    /// Print the public key that this host's receipts are verified with
    Key,
    /// Print a shell's completion script
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
}

impl Command {
    /// The flags that stand for settings.
    pub fn settings(&self) -> Vec<(&'static str, &Option<String>)> {
        let settings = match self {
            Self::Run(run) | Self::Chat(run) | Self::Fork { turn: run, .. } => &run.settings,
            Self::Serve(serve) => &serve.settings,
            Self::Doctor(settings) | Self::Config(settings) => settings,
            Self::Acp(acp) => &acp.settings,
            Self::Bench(BenchCommand::Run(bench)) => return vec![("model", &bench.model)],
            _ => return Vec::new(),
        };
        vec![
            ("model", &settings.model),
            ("worker", &settings.worker),
            ("isolation", &settings.isolation),
            ("driver", &settings.place.driver),
            ("image", &settings.place.image),
        ]
    }
}

#[derive(Args, Clone)]
pub struct SettingArgs {
    /// PROVIDER/MODEL, script/PATH or script/demo
    #[arg(long)]
    model: Option<String>,
    /// pi, rust, lean, or the path of a worker's manifest
    #[arg(long)]
    pub worker: Option<String>,
    /// wasm, process, container or none
    #[arg(long)]
    pub isolation: Option<String>,
    #[command(flatten)]
    pub place: PlaceArgs,
}

// Where a new sandbox is made.
#[derive(Args, Clone)]
pub struct PlaceArgs {
    /// Run tools with this driver: local, podman, docker, kubernetes, wandb, islo, ssh://HOST, or one from config.toml
    #[arg(long, value_name = "NAME")]
    pub driver: Option<String>,
    /// Run tools in a container of this image
    #[arg(long, value_name = "REF")]
    pub image: Option<String>,
}

#[derive(Args, Clone)]
pub struct RunArgs {
    /// The task, or - to read it from stdin
    pub prompt: Option<String>,
    /// Take the next turn of the newest thread in this folder or --workspace, or of --thread, and keep its last
    /// turn's lane, rules, budget, variables, hosts, credentials and labels
    #[arg(long = "continue", conflicts_with = "history")]
    pub continues: bool,
    /// Go on in this thread. Without --continue, the last turn's rules and limits do not apply
    #[arg(long, value_name = "ID")]
    pub thread: Option<String>,
    /// Begin the thread with these messages: a JSON array, or one object a line
    #[arg(long, value_name = "FILE")]
    pub history: Option<PathBuf>,
    /// Attach a text file or an image to the prompt, or - for stdin
    #[arg(long, value_name = "FILE")]
    pub attach: Vec<PathBuf>,
    /// Replace the system prompt
    #[arg(long, value_name = "TEXT")]
    pub system: Option<String>,
    /// End in JSON that fits the JSON Schema in this file, or else fail
    #[arg(long, value_name = "FILE")]
    pub output_schema: Option<PathBuf>,
    #[command(flatten)]
    pub settings: SettingArgs,
    /// Work in this folder
    #[arg(long, value_name = "DIR")]
    pub workspace: Option<PathBuf>,
    /// Work in this sandbox
    #[arg(long, value_name = "ID")]
    pub sandbox: Option<String>,
    #[command(flatten)]
    pub grants: GrantArgs,
    #[command(flatten)]
    pub budget: BudgetArgs,
    /// Label the run, for `runs --label` and for its tools
    #[arg(long, value_name = "K=V", value_parser = label)]
    pub label: Vec<(String, String)>,
    /// Repeating the command with this key gives the same run
    #[arg(long, value_name = "IDEMPOTENCY_KEY")]
    pub key: Option<String>,
}

#[derive(Args)]
pub struct RunsArgs {
    /// Only runs whose prompt has all of these words, in any order and letter case
    #[arg(short, long, visible_alias = "q", value_name = "WORDS")]
    pub query: Option<String>,
    /// Only runs with this status
    #[arg(long, value_parser = status)]
    pub status: Option<RunStatus>,
    /// Only runs that are parked for this reason, such as approval
    #[arg(long, value_parser = reason)]
    pub reason: Option<ParkReason>,
    /// Only the runs of this thread
    #[arg(long, value_name = "ID")]
    pub thread: Option<String>,
    /// Only runs with this label
    #[arg(long, value_name = "K=V", value_parser = label)]
    pub label: Vec<(String, String)>,
    /// At most this many [default: 50, or all with --json]
    #[arg(long, value_name = "N")]
    pub limit: Option<u32>,
}

// What a turn's tools are given, and may do.
#[derive(Args, Clone)]
pub struct GrantArgs {
    /// Set a variable for commands
    #[arg(long, value_name = "K=V")]
    pub env: Vec<String>,
    /// Run this tool without approval
    #[arg(long, value_name = "TOOL")]
    pub allow: Vec<String>,
    /// Have this tool wait for approval
    #[arg(long, value_name = "TOOL")]
    pub ask: Vec<String>,
    /// Keep this tool from the model
    #[arg(long, value_name = "TOOL")]
    pub deny: Vec<String>,
    /// Let tools reach this host, or *.suffix
    #[arg(long, value_name = "HOST[:PORT]")]
    pub allow_host: Vec<String>,
    /// Grant a credential from config.toml
    #[arg(long, value_name = "NAME")]
    pub credential: Vec<String>,
}

#[derive(Args)]
pub struct AcpArgs {
    #[command(flatten)]
    settings: SettingArgs,
    #[command(flatten)]
    pub grants: GrantArgs,
    #[command(flatten)]
    pub budget: BudgetArgs,
}

#[derive(Args)]
pub struct ResumeArgs {
    /// The run's id, or a unique prefix
    pub run: String,
    /// Go on from the transcript with this worker
    #[arg(long)]
    pub worker: Option<String>,
    /// Go on from the transcript in this isolation
    #[arg(long, value_parser = isolation)]
    pub isolation: Option<Isolation>,
    #[command(flatten)]
    pub budget: BudgetArgs,
}

#[derive(Args)]
pub struct ServeArgs {
    /// The address to listen on. With port 0 the system chooses one
    #[arg(long, value_name = "IP:PORT", default_value = "127.0.0.1:7717", value_parser = address)]
    pub listen: SocketAddr,
    /// Drive at most this many runs at once; others wait in the queue
    #[arg(long, value_name = "N", default_value = "64")]
    pub max_runs: NonZeroUsize,
    /// Answer to this name too, as behind a proxy [default: only localhost and IP addresses]
    #[arg(long, value_name = "NAME")]
    pub hostname: Vec<String>,
    /// Also stop when stdin ends, as when the program that started this server dies
    #[arg(long)]
    pub until_stdin_ends: bool,
    #[command(flatten)]
    settings: SettingArgs,
}

/// Each limit is on the whole run, across parks and crashes.
#[derive(Args, Clone, Copy, Default)]
pub struct BudgetArgs {
    /// Park after this many model replies in all [default: 500]
    #[arg(long, value_name = "N")]
    pub max_steps: Option<u32>,
    /// Park after this many tokens in all
    #[arg(long, value_name = "N")]
    pub max_tokens: Option<u64>,
    /// Park after this cost in all
    #[arg(long, value_name = "USD")]
    pub max_cost: Option<f64>,
    /// Park after this running time in all, such as 10m
    #[arg(long, value_name = "TIME", value_parser = duration)]
    pub timeout: Option<Duration>,
}

#[derive(Subcommand)]
pub enum WorkerCommand {
    /// List the lanes, and say which are installed
    List,
    /// Install and compile what a lane needs, ahead of its first run
    Install {
        /// Such as pi:wasm, or the path of a manifest
        lane: String,
    },
    /// Run the conformance suite. Exits with 1 if a scenario fails
    Check {
        /// Such as pi:wasm, or the path of a manifest
        #[arg(value_name = "LANE_OR_MANIFEST")]
        lane: String,
        /// Run only this scenario, such as park_and_resume. May be repeated
        #[arg(long, value_name = "SCENARIO")]
        only: Vec<String>,
    },
}

#[derive(Subcommand)]
pub enum DriverCommand {
    /// List the drivers, and say which are installed
    List,
    /// Run the conformance suite. Exits with 1 if a scenario fails
    Check {
        /// Such as local or podman
        name: String,
        /// The image to try it with, which needs a POSIX shell and wget or bash
        #[arg(long, value_name = "REF")]
        image: Option<String>,
    },
}

#[derive(Subcommand)]
pub enum SandboxCommand {
    /// Make a sandbox, and print its id
    Create {
        /// Work in this folder
        #[arg(long, value_name = "DIR")]
        workspace: Option<PathBuf>,
        /// Set a variable for every use
        #[arg(long, value_name = "K=V")]
        env: Vec<String>,
        #[command(flatten)]
        place: PlaceArgs,
    },
    /// Run a command in a sandbox. Exits with the command's code, or with 125 if turnhost itself fails
    Exec {
        /// The sandbox's id, or a unique prefix
        id: String,
        /// Set a variable for this command
        #[arg(long, value_name = "K=V")]
        env: Vec<String>,
        /// The program and its arguments
        #[arg(last = true, required = true)]
        command: Vec<String>,
    },
    /// Copy a file or a folder into a sandbox or out of it
    Cp {
        /// A path on this machine, or ID:PATH
        source: String,
        /// ID:PATH if the source is on this machine, and otherwise a path on it
        #[arg(value_name = "DEST")]
        destination: String,
    },
    /// List sandboxes, newest first
    List,
    /// End a sandbox's processes and remove it. Only a workspace that turnhost made is deleted
    Stop {
        /// The sandbox's id, or a unique prefix
        id: String,
    },
}

fn duration(text: &str) -> Result<Duration, String> {
    crate::parse::duration(text).ok_or_else(|| "give a time such as 90s, 10m or 7days".into())
}

/// A duration above zero.
pub fn time_limit(text: &str) -> Result<Duration, String> {
    duration(text)
        .ok()
        .filter(|time| !time.is_zero())
        .ok_or_else(|| "give a time above 0, such as 90s".into())
}

fn address(text: &str) -> Result<SocketAddr, &'static str> {
    text.parse().map_err(|_| "give an IP address and a port, such as 127.0.0.1:7717")
}

fn status(text: &str) -> Result<RunStatus, String> {
    RunStatus::from_name(text).ok_or_else(|| list_choices(RunStatus::ALL))
}

fn reason(text: &str) -> Result<ParkReason, String> {
    ParkReason::from_name(text).ok_or_else(|| list_choices(ParkReason::ALL))
}

fn label(text: &str) -> Result<(String, String), &'static str> {
    let (key, value) = text.split_once('=').ok_or("write it as KEY=VALUE")?;
    Ok((key.to_owned(), value.to_owned()))
}

fn isolation(text: &str) -> Result<Isolation, String> {
    Isolation::from_name(text).ok_or_else(|| list_choices(Isolation::ALL))
}

fn list_choices(all: &[impl ToString]) -> String {
    format!("the choices are {}", all.iter().map(ToString::to_string).collect::<Vec<_>>().join(", "))
}
