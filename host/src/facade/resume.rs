//! Resumes a run, in this process or any later one.

use std::sync::Arc;

use turnhost_checkpoints::{Checkpoint, Lease, RunRow, SigningKey, Store};
use turnhost_contracts::{
    Error, ErrorCode, Permission, Rule, RunId,
    limits::WORKER_SILENCE_MAX,
    record::{Record, Setup},
};
use turnhost_wire::WorkerFrame;

use super::{
    Host, Resume, Run,
    outfit::{Outfit, check_network, check_price, reply_tokens},
    record::other_lane,
    start::Private,
};
use crate::{
    launch::{Lane, Link, Prepared},
    policy::Policy,
    run::{Ledger, Scribe, now, recover},
};

impl Host {
    /// Goes on with a run that is parked, or that a crash interrupted. A finished run only repeats its outcome.
    pub async fn resume(&self, run: RunId) -> Result<Run, Error> {
        self.resume_with(run, Resume::default()).await
    }

    /// Resumes a run with a higher budget, or from its transcript in another lane.
    ///
    /// An error means that the run is as it was.
    pub async fn resume_with(&self, run: RunId, options: Resume) -> Result<Run, Error> {
        let row = self.row(run).await?;
        if row.status.is_finished() {
            return Ok(Run::new(self, &row, row.head.saturating_sub(1), None));
        }
        let lease = self.store().await?.claim(run).await?.ok_or_else(|| held(run))?;
        // Its last driver may have written more before it let go.
        self.resume_claimed(self.row(run).await?, lease, options).await
    }

    /// `row` must have been read after the claim.
    pub(super) async fn resume_claimed(
        &self,
        row: RunRow,
        lease: Lease,
        options: Resume,
    ) -> Result<Run, Error> {
        if row.status.is_finished() {
            return Ok(Run::new(self, &row, row.head.saturating_sub(1), None));
        }
        let (store, run) = (self.store().await?, row.id);
        let (mut ledger, chain) = recover(&**store, &row, row.head).await?;
        let Private { env } = Private::of(&row)?;

        let mut setup = ledger.run.setup.clone();
        let fresh = options.worker.is_some() || options.isolation.is_some();
        let lane = other_lane(&(&setup).into(), options.worker.as_deref(), options.isolation)?;
        let model = self.open_model(Some(&setup.model))?;
        let info = model.info();
        setup.budget = options.limits.over(setup.budget)?;
        check_price(&setup.budget, &info)?;
        (setup.context_tokens, setup.reply_tokens) = (info.context_tokens, reply_tokens(&info));
        self.refresh_denials(&mut setup);
        let mut kit = self.kit(&setup.hosts, &setup.credentials)?;
        let site = self.stored_site(row.sandbox, Some(run)).await?;

        let (worker, level, key) = tokio::join!(
            self.0.launcher.prepare(&lane),
            self.sandbox_level(Some(setup.sandbox_level)),
            self.key()
        );
        let worker = worker.map_err(|error| if fresh { error } else { stays(run, &error.message) })?;
        let key = key?.clone();
        setup.sandbox_level = level?;
        Lane { worker: setup.worker, isolation: setup.isolation, visibility: setup.visibility } =
            worker.lane().clone();
        self.start_servers(&mut kit, &site).await?;
        let policy = Policy::new(&setup);
        let offered = || ledger.run.preamble.tools.iter().filter(|tool| policy.offers(&tool.name));
        check_network(
            setup.sandbox_level,
            kit.gateway.is_some() && offered().any(|tool| tool.name == "shell"),
        )?;
        if let Some(tool) = offered().find(|tool| kit.tools.get(&tool.name).is_none()) {
            let message = format!(
                "run {run} has the tool {:?}, and this host does not. Resume it from the program or with the \
                 settings that started it, or deny that tool with a rule",
                tool.name
            );
            return Err(Error::new(ErrorCode::ToolUnavailable, message));
        }

        let (checkpoint, warning) = match open_checkpoint(&**store, run, &key, &ledger).await? {
            Ok(kept) => (kept, None),
            Err(warning) => (None, Some(warning)),
        };
        let checkpoint = checkpoint.map(|kept| {
            let is_its = !fresh && kept.worker == setup.worker && kept.position >= ledger.run.lane_since;
            (kept, is_its)
        });
        let greeted = match &checkpoint {
            Some((kept, true)) => Some(greet(&worker, kept).await?),
            _ => None,
        };

        let feed = Arc::default();
        let mut scribe = Scribe::new(store.clone(), lease, chain, Arc::clone(&feed));
        let resumed = Record::Resumed { setup: Box::new(setup), fresh };
        for record in [resumed].into_iter().chain(warning.map(|message| Record::Warning { message })) {
            scribe.record(ledger.record(now(), record, None));
        }
        scribe.persist(true).await?;
        let (after, attended) = (row.head, options.attended);
        let outfit = Outfit {
            row,
            after,
            ledger,
            scribe,
            feed,
            key,
            worker,
            greeted,
            checkpoint,
            model,
            kit,
            site,
            env,
            attended,
        };
        self.drive(outfit).await
    }

    /// A run keeps the rules that it started with, except that the settings' denials are today's.
    fn refresh_denials(&self, setup: &mut Setup) {
        let denies = |rule: &Rule| rule.action == Permission::Deny;
        setup.host_rules.iter_mut().for_each(|layer| layer.retain(|rule| !denies(rule)));
        setup
            .host_rules
            .push(self.0.settings.rules.iter().flatten().filter(|rule| denies(rule)).cloned().collect());
        setup.host_rules.retain(|layer| !layer.is_empty());
    }
}

/// The run's checkpoint if it has one, or else the warning for one that is refused.
async fn open_checkpoint(
    store: &dyn Store,
    run: RunId,
    key: &SigningKey,
    ledger: &Ledger,
) -> Result<Result<Option<Checkpoint>, String>, Error> {
    let opened = store.checkpoint(run).await?.map(|sealed| match sealed.open(run, &key.public()) {
        Ok(kept) if kept.position > ledger.run.place.seq => Err("is ahead of the journal".to_owned()),
        opened => opened,
    });
    Ok(opened.transpose().map_err(|problem| {
        format!("the run's checkpoint {problem}, so it was refused and kept; the worker goes on from the transcript")
    }))
}

/// Starts the worker and hears its greeting, to learn whether it still understands its checkpoint.
async fn greet(worker: &Prepared, kept: &Checkpoint) -> Result<(Link, Result<WorkerFrame, String>), Error> {
    let mut link = worker.launch(kept.run).map_err(|error| stays(kept.run, &error.message))?;
    let first = tokio::time::timeout(WORKER_SILENCE_MAX, link.recv()).await;
    match first.unwrap_or_else(|_| Err("was silent".to_owned())) {
        Ok(WorkerFrame::Hello(hello)) if *hello.checkpoint_schema != kept.schema => {
            let (worker, now) = (&kept.worker, &*hello.checkpoint_schema);
            let cause =
                format!("{worker} has changed its checkpoint schema from {:?} to {now:.128?}", kept.schema);
            Err(stays(kept.run, &cause))
        }
        first => Ok((link, first)),
    }
}

fn stays(run: RunId, cause: &str) -> Error {
    let message = format!(
        "the run stays parked, because its worker cannot go on: {cause}. \
         To go on from the transcript, name a worker: `turnhost resume {run} --worker rust`"
    );
    Error::new(ErrorCode::WorkerUnavailable, message)
}

pub(super) fn held(run: RunId) -> Error {
    let message = format!(
        "another host is driving run {run}; watch it with `turnhost events {run} --follow`, \
         or end it with `turnhost cancel {run}`"
    );
    Error::new(ErrorCode::RunHeld, message)
}
