//! Resumes a run, in this process or any later one.

use std::sync::Arc;

use tokio_util::sync::CancellationToken;
use turnhost_checkpoints::{Checkpoint, Lease, RunRow};
use turnhost_contracts::{
    Error, ErrorCode, Permission, Remedy, Rule, RunId, RunStatus,
    limits::WORKER_START_MAX,
    record::{Content, Preamble, Record, Setup},
};
use turnhost_wire::WorkerFrame;

use super::{
    definitions,
    failover::restore_records,
    preamble::with_servers,
    program,
    request::{PrivateData, Resume},
    resources::{DriveOptions, RunResources},
    tools::is_of_server,
    undo,
};
use crate::{
    inspect::Run,
    launch::PreparedLane,
    policy::Policy,
    run::{GreetedWorker, JournalWriter, Ledger, late_start, now},
    services::{Services, to_completion},
};

/// Claims a run, and drives it until it stops or `drain` is cancelled. An error means that the run is as it was.
pub(crate) async fn resume(
    services: &Arc<Services>,
    run: RunId,
    options: Resume,
    drain: CancellationToken,
) -> Result<Run, Error> {
    let row = services.row(run).await?;
    if row.status.is_finished() {
        return Ok(Run::stopped(services, &row));
    }
    let lease = services.store().await?.claim(run).await?.ok_or_else(|| run_held(run))?;
    // Its last driver may have written more before it let go.
    resume_claimed(services, services.row(run).await?, lease, options, drain).await
}

/// `row` must have been read after the claim.
pub(crate) async fn resume_claimed(
    services: &Arc<Services>,
    row: RunRow,
    lease: Lease,
    options: Resume,
    drain: CancellationToken,
) -> Result<Run, Error> {
    if row.status.is_finished() {
        return Ok(Run::stopped(services, &row));
    }
    let (mut ledger, chain) = services.threads.recover(&**services.store().await?, &row).await?;
    if ledger.run.setup.undoes.is_some() {
        let finished = undo::finish(services, &row, lease).await;
        let row = services.row(row.id).await?;
        return match finished {
            Err(error) if !row.status.is_finished() => Err(error),
            _ => Ok(Run::stopped(services, &row)),
        };
    }
    let mut setup = ledger.run.setup.clone();
    // A worker that is named goes on from the transcript, and not from a checkpoint.
    let fresh = options.names_a_lane();
    let lane = options.lane(&(&setup).into())?;
    setup.worker = lane.worker;
    setup.isolation = lane.isolation;
    setup.visibility = lane.visibility;
    program::check_same_kind(&ledger.run.setup, &setup)?;
    setup.budget = options.limits.over(setup.budget)?;
    refresh_denials(&mut setup, &services.settings.rules);

    let PrivateData { env, mut pending_servers, vendor_variables, .. } = PrivateData::from_row(&row)?;
    if row.opened != 1 {
        pending_servers.clear();
    }
    let model = services.resumed_model(&setup.model, &vendor_variables)?;
    let sandbox = services.sandboxes().load(row.sandbox, Some(row.id)).await?;
    let level = Some(setup.sandbox_level);
    let mut resources = match RunResources::gather(services, &mut setup, model, sandbox, env, level).await {
        Err(error) if error.code == ErrorCode::WorkerUnavailable && !fresh && !setup.runs_a_program() => {
            return Err(worker_cannot_go_on(&error.message));
        }
        gathered => gathered?,
    };
    // A run gains no grant from a manifest that has changed, unless the worker is named again.
    if !fresh {
        setup.grants.retain(|grant| ledger.run.setup.grants.contains(grant));
        setup.other_models.retain(|model| ledger.run.setup.other_models.contains(model));
    }
    definitions::add_tools(&mut resources.tools.toolbox, &definitions::tools_of(&ledger.run.preamble))?;
    if ledger.run.batch.has_deferred() {
        // A scheduler does this too, but there may be no scheduler.
        resources.store.expire_call_claims().await?;
    }
    resources.open_other_models(&setup, Some(&vendor_variables))?;
    resources.start_servers().await?;
    check_tools_exist(row.id, &ledger.run.preamble, &pending_servers, &setup, &resources)?;
    let (mut preamble, mut warnings) = (None, Vec::new());
    if !pending_servers.is_empty() {
        let complete = with_servers(&ledger.run.preamble, &resources, &setup);
        preamble = (complete != *ledger.run.preamble).then(|| Content::Preamble(Arc::new(complete)));
        warnings = Policy::new(&setup).unmatched_rule_warnings(&resources.tools.toolbox);
    }

    // A run that was queued at its start has only just recorded its model's warnings.
    if row.opened != 1 || row.status != RunStatus::Queued {
        warnings.extend(resources.model.info().warnings);
    }

    let (checkpoint, warning) = load_checkpoint(row.id, &ledger, &resources).await?;
    let saved_position = checkpoint.as_ref().map(|checkpoint| checkpoint.position);
    let mut restored = None;
    if let Some(checkpoint) = checkpoint
        && !fresh
        && checkpoint.worker == setup.worker
        && checkpoint.position >= ledger.run.lane_since
    {
        let greeted = greet(&resources.worker, &checkpoint).await?;
        restored = Some((checkpoint, greeted));
    }

    let restore = restore_records(&resources, &ledger.run, ledger.run.batch.answer().is_some()).await?;
    let outbox = services.outbox(&resources.store, row.id, &setup);
    let mut journal = JournalWriter::new(resources.store.clone(), lease, chain, outbox)
        .with_key(resources.key.clone(), saved_position);
    journal.record(ledger.record(now(), Record::Resumed { setup: Box::new(setup), fresh }, preamble));
    for message in warnings.into_iter().chain(warning) {
        journal.record(ledger.record(now(), Record::Warning { message }, None));
    }
    for (record, content) in restore {
        journal.record(ledger.record(now(), record, content));
    }
    to_completion(async move {
        journal.persist(true).await?;
        Ok(resources.drive(
            &row,
            row.head,
            ledger,
            journal,
            DriveOptions { attended: options.attended, drain, restored },
        ))
    })
    .await
}

/// A run keeps the rules that it started with, except that the settings' denials are today's.
fn refresh_denials(setup: &mut Setup, todays_rules: &[Vec<Rule>]) {
    let denies = |rule: &Rule| rule.action == Permission::Deny;
    for layer in &mut setup.host_rules {
        layer.retain(|rule| !denies(rule));
    }
    setup.host_rules.push(todays_rules.iter().flatten().filter(|rule| denies(rule)).cloned().collect());
    setup.host_rules.retain(|layer| !layer.is_empty());
}

/// Refuses a run that has a tool, or waits for an MCP server, which this host does not have.
fn check_tools_exist(
    run: RunId,
    preamble: &Preamble,
    pending_servers: &[String],
    setup: &Setup,
    resources: &RunResources,
) -> Result<(), Error> {
    let policy = Policy::new(setup);
    let lacks_tool = |name: &&String| {
        policy.offers(name)
            && resources.tools.toolbox.get(name).is_none()
            && !is_of_server(name, pending_servers)
    };
    let tool =
        preamble.tools.iter().map(|tool| &tool.name).find(lacks_tool).map(|name| format!("tool {name:?}"));
    let server = pending_servers.iter().find(|name| !resources.services.settings.mcp.contains_key(*name));
    let Some(missing) = tool.or(server.map(|name| format!("MCP server {name:?}"))) else { return Ok(()) };
    let message = format!(
        "run {run} has the {missing}, and this host does not. Resume it from the program or with the \
         settings that started it, or deny that tool with a rule"
    );
    Err(Error::new(ErrorCode::ToolUnavailable, message))
}

/// The run's checkpoint if it has a valid one, or else the warning for one that is refused.
async fn load_checkpoint(
    run: RunId,
    ledger: &Ledger,
    resources: &RunResources,
) -> Result<(Option<Checkpoint>, Option<String>), Error> {
    let Some(sealed) = resources.store.checkpoint(run).await? else { return Ok((None, None)) };
    let problem = match sealed.open(run, &resources.key.public()) {
        Ok(checkpoint) if checkpoint.position <= ledger.run.location.seq => {
            return Ok((Some(checkpoint), None));
        }
        Ok(_) => "is ahead of the journal".to_owned(),
        Err(problem) => problem,
    };
    let warning = format!(
        "the run's checkpoint {problem}, so it was refused and kept; the worker goes on from the transcript"
    );
    Ok((None, Some(warning)))
}

/// Starts the worker and reads its greeting, to learn whether it still understands its checkpoint.
async fn greet(worker: &PreparedLane, checkpoint: &Checkpoint) -> Result<GreetedWorker, Error> {
    let mut link = worker.launch(checkpoint.run).map_err(|error| worker_cannot_go_on(&error.message))?;
    link.started().await;
    let first = tokio::time::timeout(WORKER_START_MAX, link.recv()).await;
    match first.unwrap_or_else(|_| Err(late_start())) {
        Ok(WorkerFrame::Hello(hello)) if *hello.checkpoint_schema != checkpoint.schema => {
            Err(worker_cannot_go_on(&format!(
                "{} has changed its checkpoint schema from {:?} to {:.128?}",
                checkpoint.worker, checkpoint.schema, &*hello.checkpoint_schema
            )))
        }
        first => Ok((link, first)),
    }
}

fn worker_cannot_go_on(cause: &str) -> Error {
    let message = format!(
        "the run stays parked, because its worker cannot go on: {cause}. \
         To go on from the transcript, resume it and name a worker, as with `worker` rust"
    );
    Error::new(ErrorCode::WorkerUnavailable, message).option("worker")
}

pub(crate) fn run_held(run: RunId) -> Error {
    let message = format!("another host is driving run {run}; follow its events, or cancel it");
    Error::new(ErrorCode::RunHeld, message).remedy(Remedy::Follow { run }).remedy(Remedy::Cancel { run })
}
