//! What a run's record is good for afterwards: receipts, replays and forks.

use turnhost_checkpoints::{ReceiptWriter, SandboxRow, Verified, read_journal};
use turnhost_contracts::{
    Error, Isolation, RunId, RunInfo,
    record::{Record, Source},
};

use super::{
    Host, Run, Turn, invalid,
    site::Site,
    start::{Opening, Private},
};
use crate::{
    config::isolate,
    launch::Lane,
    run::{Replayed, recall_all, recover, replay},
};

/// Checks a receipt offline against a `public_key` in hexadecimal, which the reader must have from a source
/// that they trust. The error names the first record that differs.
pub fn verify_receipt(receipt: &[u8], public_key: &str) -> Result<Verified, Error> {
    turnhost_checkpoints::verify_receipt(receipt, &public_key.parse()?)
}

impl Host {
    /// The run's journal so far, verified and then signed.
    pub(crate) async fn receipt(&self, run: RunId, with_content: bool) -> Result<String, Error> {
        let row = self.row(run).await?;
        let mut receipt = ReceiptWriter::new(run, row.status, with_content.then(|| row.secret.clone()));
        read_journal(&**self.store().await?, &row, 0, row.head, |_, row| receipt.push(&row)).await?;
        Ok(receipt.finish(self.key().await?))
    }

    /// Runs a worker against the run's recorded replies and results, and finds the first model request that
    /// differs. It calls no model, runs no tool and stores nothing. By default the lane is the run's own.
    pub async fn replay(
        &self,
        run: RunId,
        worker: Option<&str>,
        isolation: Option<Isolation>,
    ) -> Result<Replayed, Error> {
        let info = self.show(run).await?.info;
        let worker = self.0.launcher.prepare(&other_lane(&info, worker, isolation)?).await?;
        replay(&**self.store().await?, &self.row(run).await?, &worker).await
    }

    /// Starts a new thread from what the model had seen once `step` of `run` had its results. Step 0 is the
    /// prompt alone. The thread has its own copy of that history.
    ///
    /// `turn` may have an empty prompt, and may name another model or worker. The run's rules and variables carry over.
    /// **Files are not rewound**: unless `turn` names another, the fork works in the run's workspace as it is now.
    pub async fn fork(&self, run: RunId, step: u32, mut turn: Turn) -> Result<Run, Error> {
        if turn.thread.is_some() || !turn.history.is_empty() {
            return Err(invalid(
                "a fork is a new thread with the run's history; give it no thread and no history",
            ));
        }
        let (store, row) = (self.store().await?, self.row(run).await?);
        let (mut steps, mut until) = (0, 0);
        read_journal(&**store, &row, 0, row.head, |entry, _| {
            steps += u32::from(matches!(entry.record, Record::ModelCompleted { .. }));
            let adds_to_the_step = matches!(
                entry.record,
                Record::MessageAdded { source: Source::Prompt | Source::History }
                    | Record::ModelCompleted { .. }
                    | Record::ToolCompleted { .. }
            );
            if steps == step && adds_to_the_step {
                until = entry.seq;
            }
        })
        .await?;
        if step > steps {
            return Err(invalid(format!("run {run} has {steps} steps; fork at one from 0 to {steps}")));
        }
        let (mut ledger, _) = recover(&**store, &row, until).await?;
        if !ledger.run.batch.is_settled() {
            return Err(invalid(format!(
                "step {step} has calls with no result yet; fork at step {}",
                step - 1
            )));
        }
        if ledger.run.batch.answer().is_some() && !turn.has_prompt() {
            return Err(invalid(format!(
                "step {step} is the model's answer; give a prompt, or fork at step {}",
                step - 1
            )));
        }

        let context = ledger.context.messages().to_vec();
        let messages = recall_all(&**store, &mut ledger, &context).await?;
        let is_task = |ordinal| ledger.run.task.iter().any(|(said, _)| *said == ordinal);
        let messages = context.into_iter().zip(messages).map(|(ordinal, message)| {
            (if is_task(ordinal) { Source::Prompt } else { Source::History }, (*message).clone())
        });
        let setup = &ledger.run.setup;
        // A rule for a tool that this host does not have guards nothing.
        turn.rules.splice(..0, setup.run_rules.iter().filter(|rule| self.check_rule(rule).is_ok()).cloned());
        if turn.model.is_none() && self.0.settings.model.is_none() {
            turn.model = Some(setup.model.clone());
        }
        if turn.worker.is_none() && !self.0.settings.names_a_lane() {
            turn.worker = Some(format!("{}:{}", setup.worker, setup.isolation));
        }
        turn.env.splice(..0, Private::of(&row)?.env.pairs());
        let site = match (&turn.workspace, turn.sandbox) {
            (None, None) => Some(self.shared_site(store.sandboxes(Some(row.sandbox)).await?.pop())?),
            _ => None,
        };
        let labels =
            vec![("forked_from".to_owned(), run.to_string()), ("forked_at".to_owned(), step.to_string())];
        let opening = Opening {
            messages: messages.collect(),
            inherited: Some(ledger.run.preamble.clone()),
            labels,
            site,
            ..Opening::default()
        };
        self.open_run(turn, opening).await
    }

    /// A new sandbox on the workspace of another, which is deleted only with the last of them.
    fn shared_site(&self, parent: Option<SandboxRow>) -> Result<Site, Error> {
        let gone =
            || invalid("the run's sandbox is gone; give the fork another with --workspace or --sandbox");
        let parent = Site::of(&parent.ok_or_else(gone)?)?;
        let mut site = self.new_site(Some(&parent.workspace), parent.env)?;
        site.owned = parent.owned;
        Ok(site)
    }
}

/// The lane that a caller's choices make of a run's `own`.
pub(super) fn other_lane(
    own: &RunInfo,
    worker: Option<&str>,
    isolation: Option<Isolation>,
) -> Result<Lane, Error> {
    match (worker, isolation) {
        (Some(worker), isolation) => Lane::resolve(worker, isolation),
        (None, Some(isolation)) => isolate(&own.worker, isolation),
        (None, None) => {
            Ok(Lane { worker: own.worker.clone(), isolation: own.isolation, visibility: own.visibility })
        }
    }
}
