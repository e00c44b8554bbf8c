//! `sandbox` and `gc`.

use std::{io, time::Duration};

use serde_json::json;
use turnhost::{Error, Host, NewSandbox};

use super::{
    args::SandboxCommand,
    input::pairs,
    output::{Console, table},
    report::time,
    stdio::{UnbufferedWriter, descriptor, stdin},
};
use crate::set_if::SetIf;

pub async fn dispatch(host: &Host, command: SandboxCommand, console: &Console) -> Result<u8, Error> {
    match command {
        SandboxCommand::Create { workspace, env, place } => {
            let new = pairs(&env)?
                .into_iter()
                .fold(NewSandbox::default(), |new, (name, value)| new.env(name, value));
            let new = new.set_if(workspace, NewSandbox::workspace).set_if(place.driver, NewSandbox::driver);
            let id = host.create_sandbox_with(new.set_if(place.image, NewSandbox::image)).await?;
            console.report(&host.sandbox(id).await?, || id.to_string())?;
        }
        SandboxCommand::Exec { id, env, command } => {
            let (env, id) = (pairs(&env)?, host.find_sandbox(&id).await?);
            let (stdout, stderr) =
                (UnbufferedWriter(descriptor(io::stdout())), UnbufferedWriter(descriptor(io::stderr())));
            return Ok(host.exec(id, &command, &env, stdin(), stdout, stderr).await? as u8);
        }
        SandboxCommand::Cp { source, destination } => match (in_sandbox(&source), in_sandbox(&destination)) {
            (None, Some((id, path))) => {
                host.copy_into_sandbox(host.find_sandbox(id).await?, source.as_ref(), path).await?
            }
            (Some((id, path)), None) => {
                host.copy_from_sandbox(host.find_sandbox(id).await?, path, destination.as_ref()).await?
            }
            _ => {
                return Err(super::invalid(
                    "write exactly one side as ID:PATH; start a local path that has a colon with ./",
                ));
            }
        },
        SandboxCommand::List if console.json => {
            host.sandboxes().await?.iter().try_for_each(|info| console.object(info))?
        }
        SandboxCommand::List => {
            let mut rows = vec![
                ["SANDBOX", "USED", "HELD BY", "WORKSPACE", "DRIVER", "IMAGE", "VARIABLES"]
                    .map(String::from)
                    .to_vec(),
            ];
            rows.extend(host.sandboxes().await?.into_iter().map(|info| {
                let holder = info.held_by.map_or("-".to_owned(), |run| format!("{:.8}", run.to_string()));
                let workspace = info.workspace.display().to_string();
                vec![
                    info.sandbox.to_string(),
                    time(info.used_ms),
                    holder,
                    workspace,
                    info.driver,
                    info.image.unwrap_or_else(|| "-".to_owned()),
                    info.env.join(", "),
                ]
            }));
            console.line(&table(&rows))?;
        }
        SandboxCommand::Stop { id } => {
            let id = host.find_sandbox(&id).await?;
            host.stop_sandbox(id).await?;
            console.report(&json!({ "sandbox": id, "stopped": true }), || format!("stopped {id}"))?;
        }
    }
    Ok(0)
}

/// The two parts of `ID:PATH`.
fn in_sandbox(argument: &str) -> Option<(&str, &str)> {
    argument.split_once(':').filter(|(id, _)| !id.is_empty() && !id.contains('/'))
}

pub async fn gc(host: &Host, age: Duration, dry_run: bool, console: &Console) -> Result<(), Error> {
    let collected = host.gc(age, dry_run).await?;
    let report = json!({ "dry_run": dry_run, "sandboxes": collected.sandboxes, "threads": collected.threads, "blob_bytes": collected.blob_bytes });
    console.report(&report, || {
        let verb = if dry_run { "would remove" } else { "removed" };
        let sandboxes = collected.sandboxes.iter().map(|id| format!("{verb} sandbox {id}\n"));
        let threads = collected.threads.iter().map(|id| format!("{verb} thread {id}\n"));
        let total =
            format!("{verb} {} sandboxes and {} threads", collected.sandboxes.len(), collected.threads.len());
        let blobs = (collected.blob_bytes > 0)
            .then(|| format!("freed {} KiB of snapshots\n", collected.blob_bytes.div_ceil(1024)));
        sandboxes.chain(threads).chain(blobs).chain([total]).collect()
    })
}
