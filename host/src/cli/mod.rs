//! The command line.

mod acp;
mod approval;
mod args;
mod bench;
mod chat;
mod command_line;
mod conformance;
mod control;
mod drive;
mod driver;
mod files;
mod input;
mod keyboard;
mod logging;
mod models;
mod output;
mod progress;
mod record;
mod remedies;
mod report;
mod sandbox;
mod serve;
mod signals;
mod stdin_warning;
mod stdio;
mod worker;

use std::process::ExitCode;

use clap::{CommandFactory, Parser};
use turnhost::{Error, ErrorCode, Host, HostBuilder, Undo};

use self::{
    args::{Cli, Command, SandboxCommand},
    output::{Console, printable},
};
use crate::set_if::SetIf;

const FAILED: u8 = 1;
const REFUSED: u8 = 2;
const PARKED: u8 = 3;
const CANCELLED: u8 = 4;
/// `sandbox exec` passes its command's code on, so its own failures need one that commands avoid.
const EXEC_FAILED: u8 = 125;

pub fn main() -> ExitCode {
    let cli = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(usage) => return ExitCode::from(explain_usage(&usage)),
    };
    let mut console = Console::new(cli.json);
    console.profile_flag = cli.profile.as_ref().map(|name| format!(" --profile {name}")).unwrap_or_default();
    let is_exec = matches!(cli.command, Command::Sandbox(SandboxCommand::Exec { .. }));
    ExitCode::from(execute(cli, &console).unwrap_or_else(|error| {
        console.print_error(&error);
        match error.code {
            _ if is_exec => EXEC_FAILED,
            ErrorCode::OutputFailed | ErrorCode::ReceiptInvalid | ErrorCode::Internal => FAILED,
            _ => REFUSED,
        }
    }))
}

/// Prints help or a usage error, and returns the exit code.
fn explain_usage(usage: &clap::Error) -> u8 {
    let console = Console::new(false);
    let text = usage.render().to_string();
    if !usage.use_stderr() {
        return console
            .write(text.as_bytes())
            .inspect_err(|error| console.print_error(error))
            .map_or(FAILED, |()| 0);
    }
    if std::env::args_os().take_while(|word| word != "--").any(|word| word == "--json") {
        Console::new(true).print_error(&invalid(text.trim().trim_start_matches("error: ")));
    } else {
        console.note(text.trim_end());
    }
    let lenient = Cli::command().ignore_errors(true).try_get_matches().ok();
    let inner = lenient.as_ref().and_then(|matches| matches.subcommand_matches("sandbox")?.subcommand_name());
    if inner == Some("exec") { EXEC_FAILED } else { REFUSED }
}

fn execute(cli: Cli, console: &Console) -> Result<u8, Error> {
    if let Command::Completions { shell } = cli.command {
        let mut script = Vec::new();
        clap_complete::generate(shell, &mut Cli::command(), "turnhost", &mut script);
        return console.write(&script).map(|()| 0);
    }
    // Verifying a receipt needs no home folder and no settings.
    if let Command::Verify { file, public_key, folder, step } = &cli.command {
        return record::verify(file, public_key, folder.as_deref(), *step, console);
    }
    let host = configure(&cli).build()?;
    logging::start(&host);
    if let Command::Serve(args) = &cli.command {
        return serve::serve(&host, configure(&cli), args, console).map(|()| 0);
    }
    // This thread writes to the terminal and may block there. Runs continue on the runtime's worker thread.
    // A benchmark gets more workers, since its runs' wait for a single one would be measured as host time.
    let threads = match cli.command {
        Command::Bench(_) => std::thread::available_parallelism().map_or(1, usize::from),
        _ => 1,
    };
    let runtime = runtime(threads)?;
    let code = match &cli.command {
        Command::Acp(args) => runtime.block_on(acp::serve(&host, configure(&cli), args, console)),
        _ => runtime.block_on(dispatch(&host, cli.command, console)),
    };
    runtime.block_on(host.flush_webhooks());
    runtime.shutdown_timeout(std::time::Duration::from_secs(1));
    code
}

fn runtime(threads: usize) -> Result<tokio::runtime::Runtime, Error> {
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(threads).enable_all().build();
    runtime.map_err(cannot_start)
}

fn cannot_start(error: std::io::Error) -> Error {
    Error::new(ErrorCode::Internal, format!("cannot start: {error}"))
}

fn configure(cli: &Cli) -> HostBuilder {
    let notices = Console::new(false);
    let mut host = Host::from_env().on_progress(move |text| notices.note(text));
    // A server's users have no flags to give.
    if !matches!(cli.command, Command::Serve(..)) {
        host = host.word_hints(|hint| remedies::with_flag(hint, "allow_host"));
    }
    let flags = cli.command.settings().into_iter().chain([("profile", &cli.profile)]);
    flags.fold(host, |host, (key, value)| host.set_if(value.as_ref(), |host, value| host.set(key, value)))
}

async fn dispatch(host: &Host, command: Command, console: &Console) -> Result<u8, Error> {
    match command {
        Command::Run(run) => return drive::run(host, *run, console).await,
        Command::Chat(args) => return chat::chat(host, *args, console).await,
        Command::Resume(resume) => return drive::resume(host, resume, console).await,
        Command::Fork { run, at, files, turn } => {
            return drive::fork(host, &run, at, files, *turn, console).await;
        }
        Command::Replay { run, worker, isolation } => {
            return record::replay(host, &run, worker.as_deref(), isolation, console).await;
        }
        Command::Approve { run, calls, always } => {
            control::approve(host, &run, &calls, always, console).await
        }
        Command::Deny { run, calls, reason } => control::deny(host, &run, &calls, reason, console).await,
        Command::Cancel { run } => control::cancel(host, &run, console).await,
        Command::Steer { run, text } => control::steer(host, &run, text, console).await,
        Command::Runs(args) => report::runs(host, args, console).await,
        Command::Show { run } => report::show(host, &run, console).await,
        Command::Events { run, after, follow } => report::events(host, &run, after, follow, console).await,
        Command::Diff { run, step, stat } => {
            files::diff(host, host.find_run(&run).await?, step, stat, console).await
        }
        Command::Undo { run, to, force } => {
            let options = Undo::default().to(to);
            files::undo(
                host,
                host.find_run(&run).await?,
                if force { options.force() } else { options },
                console,
            )
            .await
            .map(drop)
        }
        Command::Export { run, format } => record::export(host, &run, format, console).await,
        Command::Sandbox(command) => return sandbox::dispatch(host, command, console).await,
        Command::Worker(command) => return worker::dispatch(host, command, console).await,
        Command::Driver(command) => return driver::dispatch(host, command, console).await,
        Command::Bench(command) => return bench::dispatch(host, command, console).await,
        Command::Gc { older_than, dry_run } => sandbox::gc(host, older_than, dry_run, console).await,
        Command::Doctor(_) => return report::doctor(host, console).await,
        Command::Models { provider } => models::list(host, provider.as_deref(), console),
        Command::Config(_) => report::config(host, console),
        Command::Key => {
            let key = host.public_key().await?;
            console.report(&serde_json::json!({ "public_key": key }), || key.clone())
        }
        Command::Completions { .. } | Command::Verify { .. } | Command::Serve(_) | Command::Acp(_) => Ok(()),
    }
    .map(|()| 0)
}

fn invalid(message: impl AsRef<str>) -> Error {
    Error::new(ErrorCode::InvalidInput, printable(message.as_ref()))
}
