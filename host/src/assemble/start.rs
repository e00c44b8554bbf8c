//! Starts a run: works out its setup from the request and the settings, and stores its first records.

use std::{collections::HashSet, sync::Arc};

use turnhost_checkpoints::{
    Chain, Created, Entry, IdKind, NewRun, Row, RunFilter, RunRow, RunSecret, guard, random,
};
use turnhost_contracts::{
    Error, ErrorCode, Message, Permission, Remedy, Rule, RunId, RunStatus, SandboxId, SandboxLevel, ThreadId,
    record::{Content, Preamble, Record, Setup, Source},
};

use super::{
    definitions,
    failover::restore_records,
    follow_up, idempotency, labels,
    preamble::preamble,
    program,
    request::{Admission, Grants, Inherit, PrivateData, ThreadSeed, Turn},
    resources::{DriveOptions, RunResources},
    validate::{check_messages, check_rule},
};
use crate::{
    inspect::Run,
    launch::Lane,
    model::ModelInfo,
    policy::Policy,
    run::{JournalWriter, Ledger, now},
    sandbox::{Access, Environment},
    services::{NewWorkspaceGuard, SandboxRecord, Services, internal, invalid, sandbox_busy, to_completion},
    webhook::Outbox,
};

/// Stores a new run and, unless it is to be queued, drives it. An error means that nothing was stored, unless
/// it is `store_unavailable`: then only the answer may have been lost.
pub(crate) async fn start(
    services: &Arc<Services>,
    mut turn: Turn,
    admission: Admission,
) -> Result<Run, Error> {
    let messages = turn.history.drain(..).map(|message| (Source::History, message)).collect();
    start_with_seed(services, ThreadSeed { messages, ..ThreadSeed::default() }, turn, admission).await
}

/// The same, for a new thread that begins with `seed`, or for the next turn of one.
pub(super) async fn start_with_seed(
    services: &Arc<Services>,
    mut seed: ThreadSeed,
    mut turn: Turn,
    admission: Admission,
) -> Result<Run, Error> {
    let settings = &services.settings;
    check_messages(services.mask(), &turn, &mut seed.messages)?;
    let tools = definitions::check(services, &mut turn)?;
    let idempotency = idempotency::of_request(settings, &turn, &seed)?;
    if let Some(request) = &idempotency
        && let Some(earlier) = services.store().await?.runs(RunFilter::Key(request.key.clone())).await?.pop()
    {
        return idempotency::repeat(services, &earlier, request, &admission, turn.attended).await;
    }
    turn.rules.iter().try_for_each(|rule| check_rule(services, &tools, rule))?;
    let mut history = None;
    if let Some(thread) = turn.thread {
        let (last, ledger) = recover_finished_thread(services, thread).await?;
        if turn.inherit != Inherit::Nothing {
            follow_up::inherit(settings, &mut turn, &ledger.run.setup, PrivateData::from_row(&last)?);
        }
        history = Some(ledger);
    }
    labels::check(&turn.labels, services.mask())?;
    let grants = Grants {
        env: services.sandboxes().check_env(turn.env.clone())?,
        hosts: union(&turn.hosts, &[]),
        credentials: union(&turn.credentials, &[]),
    };
    let last = history.as_ref().map(|ledger| &ledger.run);
    let keeps_model = settings.model.is_none() && services.own_model.is_none();
    let thread_model = last.filter(|_| keeps_model).map(|run| run.setup.model.as_str());
    let model = services.model(turn.model.as_deref().or(thread_model))?;
    let sandbox = match seed.sandbox {
        Some(sandbox) => sandbox,
        None => choose_sandbox(services, &turn, last.map(|run| run.setup.sandbox)).await?,
    };
    let env = Environment::merge(&[&settings.env, &sandbox.env, &grants.env])?;
    let last_setup = last.map(|run| &run.setup).or(seed.parent.as_ref());
    let lane = follow_up::choose_lane(settings, &turn, last_setup)?;
    let mut setup = new_setup(services, &turn, lane, model.info(), &sandbox, &env)?;
    setup.labels.extend(seed.labels);

    let mut resources = RunResources::gather(services, &mut setup, model, sandbox, env, None).await?;
    resources.program.iter().try_for_each(|program| program.check_turn(&turn, &seed.messages))?;
    definitions::add_tools(&mut resources.tools.toolbox, &turn.tools)?;
    let others_variables = resources.open_other_models(&setup, None)?;
    let new_workspace = resources.sandbox.create_workspace()?;
    setup.workspace = resources.sandbox.working_folder().to_owned();
    if let Some(snapshot) = seed.files {
        services.sandboxes().fill(&mut resources.sandbox, snapshot, Access::Write, None).await?;
    }
    // Only a run that is driven starts anything.
    let queue_max = if let Admission::Queued { queue_max } = admission { Some(queue_max) } else { None };
    let mut pending_servers = Vec::new();
    match queue_max {
        Some(_) if setup.runs_a_program() => {}
        Some(_) => pending_servers.extend(settings.mcp.keys().cloned()),
        None => resources.start_servers().await?,
    }

    let inherited = last.map(|run| &run.preamble).or(seed.preamble.as_ref());
    // A program's preamble is empty, so a loop that follows one begins with its own.
    let inherited = inherited.filter(|_| !last_setup.is_some_and(Setup::runs_a_program));
    let (preamble, left_out) = preamble(&mut resources, &turn, &setup, &pending_servers, inherited).await?;
    let ModelInfo { mut warnings, vendor_variables, .. } = resources.model.info();
    warnings.extend(left_out);
    warnings.extend(seed.warnings);
    warnings.extend(settings.mcp_file.iter().flat_map(|file| file.warnings.clone()));
    warnings.extend(check_sandbox(&mut resources, &mut setup, last.map(|run| run.setup.sandbox)).await?);
    warnings.extend(last_setup.into_iter().flat_map(|last| follow_up::warnings(last, &setup)));
    if setup.runs_a_program() {
        warnings.extend(program::warnings(services, &setup));
    } else if pending_servers.is_empty() {
        warnings.extend(Policy::new(&setup).unmatched_rule_warnings(&resources.tools.toolbox));
    }
    let lane = resources.worker.lane().to_string();

    let restore = match last {
        Some(last) => restore_records(&resources, last, false).await?,
        None => Vec::new(),
    };

    let at = now();
    let mut row = RunRow {
        id: RunId::from_random(random()),
        thread: setup.thread,
        turn: last.map_or(0, |run| run.location.turn + 1),
        sandbox: setup.sandbox,
        status: if queue_max.is_some() { RunStatus::Queued } else { RunStatus::Running },
        head: 0,
        opened: 1,
        secret: RunSecret::new(random()),
        private: guard(&PrivateData {
            env: resources.env.clone(),
            grants: Some(grants),
            pending_servers,
            vendor_variables: union(&vendor_variables, &others_variables),
            cancel_if_interrupted: turn.cancel_if_interrupted,
        }),
        idempotency,
        options: None,
        refusal: None,
        created: at,
        updated: at,
    };
    let mut chain = Chain::new(row.id, row.secret.clone());
    let outbox = services.outbox(&resources.store, row.id, &setup);
    let records = first_records(setup, preamble, seed.messages, warnings).chain(restore);
    let entries = (1..).zip(records).map(|(seq, (record, content))| Entry { seq, at, record, content });
    let entries: Vec<_> = entries.collect();
    let (ledger, rows) = fold_and_chain(&entries, history, &mut chain)?;
    let deliveries =
        outbox.iter().flat_map(|outbox| entries.iter().flat_map(|entry| outbox.deliveries(entry))).collect();
    row.head = chain.seq();

    let new = NewRun { row, sandbox: resources.sandbox.new_row(at), lane, queue_max, rows, deliveries };
    let unstored = UnstoredRun { resources, new, new_workspace, chain, ledger, outbox };
    // From here on the store may have the run, which then needs its workspace and its driver.
    to_completion(unstored.store_and_drive(admission, turn.attended)).await
}

/// A run that is ready to go, and that the store does not know yet.
struct UnstoredRun {
    resources: RunResources,
    /// Its rows for the store.
    new: NewRun,
    new_workspace: NewWorkspaceGuard,
    /// The hash chain and the ledger, each with its first records.
    chain: Chain,
    ledger: Ledger,
    outbox: Option<Outbox>,
}

impl UnstoredRun {
    async fn store_and_drive(self, admission: Admission, attended: bool) -> Result<Run, Error> {
        let Self { resources, new, new_workspace, chain, ledger, outbox } = self;
        let (row, queue_max) = (new.row.clone(), new.queue_max);
        let services = &resources.services.clone();
        let created = resources.store.create(new).await;
        // After an error the run may be stored all the same, if only the store's answer was lost.
        if matches!(created, Ok(Created::Yes(_) | Created::Queued) | Err(_)) {
            new_workspace.keep();
        }
        if matches!(created, Ok(Created::Yes(_) | Created::Queued)) {
            services.sandboxes().label_folder(&resources.sandbox).await;
        }
        match (created?, &row.idempotency) {
            (Created::Yes(lease), _) => {
                let journal = JournalWriter::new(resources.store.clone(), lease, chain, outbox);
                let journal = journal.with_key(resources.key.clone(), None);
                let mut options = DriveOptions { attended, ..DriveOptions::default() };
                if let Admission::Scheduled { drain } = admission {
                    options.drain = drain;
                }
                Ok(resources.drive(&row, 0, ledger, journal, options))
            }
            (Created::Queued, _) => {
                services.threads.insert(ledger);
                tracing::debug!(run = %row.id, "queued the run");
                Ok(Run::watched(services, &row, 0))
            }
            (Created::Repeated(earlier), Some(request)) => {
                idempotency::repeat(services, &earlier, request, &admission, attended).await
            }
            (Created::QueueFull, _) => Err(queue_full(queue_max.unwrap_or_default())),
            (refused, _) => Err(refusal_of(services, &row, refused)),
        }
    }
}

/// The error for a new run whose thread or sandbox the store found taken or gone.
pub(super) fn refusal_of(services: &Services, row: &RunRow, refused: Created) -> Error {
    match refused {
        Created::Blocked(other) if other.thread == row.thread => thread_busy(other.id),
        Created::Blocked(other) => sandbox_busy(row.sandbox, other.id),
        _ => services.not_found(IdKind::Sandbox, &row.sandbox),
    }
}

/// Notes in `setup` which limits the sandbox does not enforce, and gives the warnings about it.
async fn check_sandbox(
    resources: &mut RunResources,
    setup: &mut Setup,
    earlier: Option<SandboxId>,
) -> Result<Vec<String>, Error> {
    let sandboxes = resources.services.sandboxes();
    let mut warnings = Vec::from_iter(resources.sandbox.unconfined_warning());
    let (soft_limits, of_limits) = sandboxes.find_soft_limits(&mut resources.sandbox).await?;
    setup.soft_limits = soft_limits;
    warnings.extend(of_limits);
    // A thread is told once.
    if earlier != Some(setup.sandbox) {
        warnings.extend(sandboxes.warnings(&resources.sandbox, setup.sandbox_level).await);
    }
    Ok(warnings)
}

/// The last run and the ledger of a thread that is free for another turn.
async fn recover_finished_thread(services: &Services, thread: ThreadId) -> Result<(RunRow, Ledger), Error> {
    let store = services.store().await?;
    match store.runs(RunFilter::Thread(thread)).await?.first() {
        None => Err(services.not_found(IdKind::Thread, &thread)),
        Some(last) if !last.status.is_finished() => Err(thread_busy(last.id)),
        Some(last) => Ok((last.clone(), services.threads.recover(&**store, last).await?.0)),
    }
}

/// The sandbox for `turn`, in a thread that has been using `earlier`.
async fn choose_sandbox(
    services: &Services,
    turn: &Turn,
    earlier: Option<SandboxId>,
) -> Result<SandboxRecord, Error> {
    let sandboxes = services.sandboxes();
    match (turn.sandbox, turn.workspace.as_deref(), earlier) {
        (Some(id), ..) => sandboxes.load_as_chosen(id, &turn.choice).await,
        (None, None, Some(id)) => {
            sandboxes.load_as_chosen(id, &turn.choice).await.map_err(|error| match error.code {
                ErrorCode::NotFound => {
                    let message = format!(
                        "the thread's sandbox {id} is gone; give it another with `workspace` or `sandbox`"
                    );
                    Error::new(ErrorCode::SandboxUnavailable, message).option("workspace").option("sandbox")
                }
                _ => error,
            })
        }
        (None, workspace, None) => sandboxes.plan(workspace, Environment::default(), &turn.choice).await,
        (None, Some(workspace), Some(id)) => {
            let kept = sandboxes.load(id, None).await.ok();
            let choice = kept.as_ref().map_or(turn.choice.clone(), |kept| turn.choice.over(&kept.choice()));
            match kept {
                Some(kept) if kept.works_in(workspace) && kept.suits(&turn.choice) => Ok(kept),
                _ => sandboxes.plan(Some(workspace), Environment::default(), &choice).await,
            }
        }
    }
}

/// What the request and the settings call for. [`RunResources::gather`] adds the window, the grants and the level.
fn new_setup(
    services: &Services,
    turn: &Turn,
    Lane { worker, isolation, visibility }: Lane,
    model: ModelInfo,
    sandbox: &SandboxRecord,
    env: &Environment,
) -> Result<Setup, Error> {
    let settings = &services.settings;
    if !model.images && !turn.images.is_empty() {
        return Err(invalid(format!("{} takes no images; leave them out, or use another model", model.name)));
    }
    let mut host_rules = settings.rules.clone();
    if sandbox.unconfined_warning().is_some() {
        host_rules.push(vec![Rule::new(Permission::Ask, "shell")]);
    }
    Ok(Setup {
        thread: turn.thread.unwrap_or_else(|| ThreadId::from_random(random())),
        profile: settings.profile.clone(),
        worker,
        isolation,
        visibility,
        grants: Vec::new(),
        other_models: Vec::new(),
        sandbox: sandbox.id,
        sandbox_level: SandboxLevel::None,
        driver: sandbox.place.as_ref().map(|place| place.driver.clone()),
        image: sandbox.place.as_ref().and_then(|place| place.image.clone()),
        soft_limits: Vec::new(),
        caveats: Vec::new(),
        workspace: sandbox.workspace.clone(),
        workspace_in_image: sandbox.workdir().is_some(),
        workspace_copy: 0,
        snapshots: false,
        undoes: None,
        model: model.name,
        scripted: model.scripted,
        context_tokens: 0,
        reply_tokens: 0,
        run_rules: turn.rules.clone(),
        host_rules,
        asks_outside: settings.base.asks_outside,
        budget: turn.limits.over(settings.budget)?,
        env: env.names(),
        hosts: union(&settings.hosts, &turn.hosts),
        credentials: union(&settings.grants, &turn.credentials),
        labels: turn.labels.clone(),
    })
}

fn first_records(
    setup: Setup,
    preamble: Preamble,
    messages: Vec<(Source, Message)>,
    warnings: Vec<String>,
) -> impl Iterator<Item = (Record, Option<Content>)> {
    let started = (Record::Started { setup: Box::new(setup) }, Some(Content::Preamble(Arc::new(preamble))));
    let messages = (messages.into_iter()).map(|(source, message)| {
        (Record::MessageAdded { source }, Some(Content::Message(Arc::new(message))))
    });
    [started]
        .into_iter()
        .chain(messages)
        .chain(warnings.into_iter().map(|message| (Record::Warning { message }, None)))
}

/// Adds a run's first records to its thread's `ledger`, if it has one, and to its new `chain`.
pub(super) fn fold_and_chain(
    entries: &[Entry],
    mut ledger: Option<Ledger>,
    chain: &mut Chain,
) -> Result<(Ledger, Vec<Row>), Error> {
    let mut rows = Vec::new();
    for entry in entries {
        Ledger::fold(&mut ledger, entry);
        rows.push(chain.append(entry));
    }
    Ok((ledger.ok_or_else(|| internal("a new run has no ledger"))?, rows))
}

pub(super) fn thread_busy(run: RunId) -> Error {
    let message = format!("the thread has an unfinished run, {run}; resume it, steer it or cancel it");
    Error::new(ErrorCode::ThreadBusy, message)
        .remedy(Remedy::Resume { run })
        .remedy(Remedy::Steer { run })
        .remedy(Remedy::Cancel { run })
}

fn queue_full(queue_max: u32) -> Error {
    let message = format!(
        "the queue is at its limit of {queue_max} runs; try again later, or have the operator raise the limit on \
         live runs or add a host"
    );
    Error::new(ErrorCode::QueueFull, message)
}

fn union(first: &[String], second: &[String]) -> Vec<String> {
    let mut seen = HashSet::new();
    first.iter().chain(second).filter(|item| seen.insert(*item)).cloned().collect()
}
