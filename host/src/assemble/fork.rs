//! Starts a new thread from a step of an earlier run.

use std::sync::Arc;

use turnhost_checkpoints::{RunFilter, RunRow, Store, read_journal};
use turnhost_contracts::{
    Error, Message, Passage, Role, RunId,
    record::{Content, Record, Snapshot, Source},
};

use super::{
    definitions, labels,
    request::{Admission, PrivateData, ThreadSeed, Turn},
    start::start_with_seed,
    validate::check_rule,
};
use crate::{
    inspect::{INCOMPLETE, Run, read_history},
    run::{HOST_NOTE_HEADING, load_contents, read_run, recover},
    sandbox::{DriverChoice, LOCAL},
    services::{SandboxRecord, Services, invalid},
    snapshot::{left_out_of, name_paths},
};

pub(crate) async fn fork(
    services: &Arc<Services>,
    run: RunId,
    step: u32,
    mut turn: Turn,
) -> Result<Run, Error> {
    let store = &**services.store().await?;
    let row = services.row(run).await?;
    let (mut ledger, _) = recover(store, &row, end_of_step(store, &row, step).await?).await?;
    if !ledger.run.batch.is_settled() {
        return Err(invalid(format!("step {step} has calls with no result yet; fork at step {}", step - 1)));
    }
    if ledger.run.batch.answer().is_some() && !turn.has_prompt() {
        let message =
            format!("step {step} is the model's answer; give a prompt, or fork at step {}", step - 1);
        return Err(invalid(message));
    }
    let context = ledger.context.messages().to_vec();
    let contents = load_contents(store, &mut ledger, &context).await?;
    let messages = context.into_iter().zip(contents).map(|(ordinal, message)| {
        let is_task = ledger.run.task.iter().any(|(task, _)| *task == ordinal);
        (if is_task { Source::Prompt } else { Source::History }, (*message).clone())
    });

    let (setup, preamble) = (&ledger.run.setup, &ledger.run.preamble);
    if turn.tools.is_empty() {
        turn.tools = definitions::tools_of(preamble);
    }
    turn.output_schema = turn.output_schema.or_else(|| preamble.output_schema.clone());
    let tools = definitions::check(services, &mut turn)?;
    // A rule for a tool that this host does not have guards nothing.
    turn.rules.splice(
        ..0,
        setup.run_rules.iter().filter(|rule| check_rule(services, &tools, rule).is_ok()).cloned(),
    );
    turn.env.splice(..0, PrivateData::from_row(&row)?.env.pairs());
    labels::inherit(&mut turn, setup);
    if turn.model.is_none() && services.settings.model.is_none() {
        turn.model = Some(setup.model.clone());
    }
    if turn.worker.is_none() && !services.settings.names_a_lane() {
        turn.worker = Some(format!("{}:{}", setup.worker, setup.isolation));
    }
    let names_a_sandbox = turn.workspace.is_some() || turn.sandbox.is_some();
    let mut seed = ThreadSeed {
        messages: messages.collect(),
        parent: Some(setup.clone()),
        preamble: Some(preamble.clone()),
        labels: labels::of_fork(run, step),
        ..ThreadSeed::default()
    };
    if turn.with_files {
        add_files(services, &row, step, &turn, &mut seed).await?;
    } else if !names_a_sandbox {
        seed.sandbox = Some(share_workspace(services, &row, &turn).await?);
    }
    start_with_seed(services, seed, turn, Admission::Direct).await
}

/// The sequence number of the last record that adds a message to `step` of `run`.
async fn end_of_step(store: &dyn Store, run: &RunRow, step: u32) -> Result<u64, Error> {
    let (mut steps, mut end, mut has_program) = (0, 0, false);
    read_journal(store, run, 0, run.head, |entry, _| {
        match entry.record {
            Record::Started { setup } => return has_program = setup.runs_a_program(),
            Record::ToolCompleted { .. } if has_program => return,
            Record::ModelCompleted { .. } | Record::ModelAnswered { .. } => steps += 1,
            Record::MessageAdded { source: Source::Prompt | Source::History | Source::Model } => {}
            Record::ToolCompleted { .. } if steps > 0 => {}
            Record::MessageAdded { source: Source::Worker }
                if steps > 0
                    && matches!(&entry.content, Some(Content::Message(it)) if it.role() == Role::Assistant) =>
                {}
            _ => return,
        }
        if steps == step {
            end = entry.seq;
        }
    })
    .await?;
    if has_program && step > 0 {
        return Err(invalid(format!(
            "run {} had an agent program, whose conversation only that program can go on with; fork at step 0",
            run.id
        )));
    }
    if step > steps {
        return Err(invalid(format!("run {} has {steps} steps; fork at one from 0 to {steps}", run.id)));
    }
    Ok(end)
}

/// A new sandbox on the workspace of `parent`, which is deleted only with the last sandbox that uses it.
async fn share_workspace(services: &Services, parent: &RunRow, turn: &Turn) -> Result<SandboxRecord, Error> {
    let Some(row) = services.sandboxes().row(parent.sandbox).await? else {
        let message = "the run's sandbox is gone; give the fork another with `workspace` or `sandbox`";
        return Err(invalid(message).option("workspace").option("sandbox"));
    };
    let parent = services.sandboxes().load_to_share(&row).await?;
    if !parent.works_in(&parent.workspace) {
        // Its files are only in its container.
        return services.sandboxes().load_as_chosen(parent.id, &turn.choice).await;
    }
    let choice = turn.choice.over(&parent.choice());
    let mut sandbox = services.sandboxes().plan(Some(&parent.workspace), parent.env, &choice).await?;
    sandbox.owned = parent.owned;
    sandbox.copy = parent.copy;
    sandbox.began_with_snapshots = parent.began_with_snapshots;
    Ok(sandbox)
}

/// Gives the fork a sandbox like that of `parent`, to be filled with the files as they were after `step`.
async fn add_files(
    services: &Services,
    parent: &RunRow,
    step: u32,
    turn: &Turn,
    seed: &mut ThreadSeed,
) -> Result<(), Error> {
    let (store, sandboxes) = (&**services.store().await?, services.sandboxes());
    let history = read_history(services, parent, None).await?;
    let snapshot = match history.snapshots.at(step) {
        Some(snapshot) => snapshot,
        None => nearest_snapshot(store, parent).await?,
    };
    let record = sandboxes.row(parent.sandbox).await?.map(|row| sandboxes.record(&row)).transpose()?;
    let (driver, image) = (history.setup.driver.unwrap_or_else(|| LOCAL.to_owned()), history.setup.image);
    let choice = turn.choice.over(&DriverChoice { driver: Some(driver), image });
    let needs_folder =
        record.as_ref().is_none_or(|record| record.workdir().is_none() || record.choice() != choice);
    let env = record.map(|record| record.env).unwrap_or_default();
    seed.sandbox = Some(sandboxes.plan_own(needs_folder, env, &choice).await?);
    seed.files = Some(snapshot);

    let mut note = format!(
        "{HOST_NOTE_HEADING}The conversation goes on in a new workspace, which has the files as they were at this point. \
         Absolute paths from before may lead to the old one."
    );
    if let left_out @ [_, ..] = &left_out_of(store, snapshot).await?[..] {
        let paths = name_paths(left_out);
        note += &format!(" These paths were never captured, and were not brought along: {paths}.");
        seed.warnings.push(format!("the fork's workspace lacks what snapshots leave out: {paths}"));
    }
    seed.warnings.extend(history.snapshots.has_gap.then(|| INCOMPLETE.to_owned()));
    seed.messages.push((Source::History, Message::Note(Passage::new(note, Vec::new()))));
    Ok(())
}

/// For a run that changed no files: how an earlier turn left its sandbox, or else how a later one found it.
async fn nearest_snapshot(store: &dyn Store, run: &RunRow) -> Result<Snapshot, Error> {
    let mut turns = store.runs(RunFilter::Thread(run.thread)).await?;
    turns.retain(|other| other.sandbox == run.sandbox);
    turns.sort_by_key(|other| (other.turn > run.turn, other.turn.abs_diff(run.turn)));
    for other in turns {
        let snapshots = read_run(store, &other).await?.snapshots;
        if let Some(snapshot) = if other.turn > run.turn { snapshots.at(0) } else { snapshots.latest() } {
            return Ok(snapshot);
        }
    }
    let message =
        "the run's thread has changed no files, and so has no snapshot of them; fork without `files`";
    Err(invalid(message).option("files"))
}
