//! Gathers what a run needs from this host, and sets the run going.

use std::{collections::BTreeMap, sync::Arc};

use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;
use tracing::Instrument;
use turnhost_checkpoints::{Checkpoint, RunRow, SigningKey, Store};
use turnhost_contracts::{Error, SandboxLevel, record::Setup};

use super::{
    program::{RunProgram, check_manifest_is_fixed},
    tools::RunTools,
    validate::check_price,
};
use crate::{
    inspect::Run,
    launch::{Lane, PreparedLane},
    model::Model,
    run::{
        DriverIo, GreetedWorker, JournalWriter, Ledger, Machine, MachineConfig, ModelSlot, RunDriver,
        ToolSlots, reply_tokens,
    },
    sandbox::{Environment, Sandbox},
    services::{LiveRun, SandboxRecord, Services},
    snapshot::{Recorder, Snapshotter},
    tool::Caller,
};

/// Everything that a run needs from its host, apart from its journal.
pub(super) struct RunResources {
    pub(super) services: Arc<Services>,
    pub(super) store: Arc<dyn Store>,
    pub(super) key: SigningKey,
    pub(super) worker: PreparedLane,
    pub(super) model: Arc<dyn Model>,
    /// Those that the worker's manifest lists, by its names for them.
    other_models: BTreeMap<String, Arc<dyn Model>>,
    pub(super) tools: RunTools,
    /// Set if an agent program takes the worker's place.
    pub(super) program: Option<RunProgram>,
    pub(super) sandbox: SandboxRecord,
    /// The variables for its commands: all of the user's layers, merged.
    pub(super) env: Environment,
}

/// How a run is driven.
#[derive(Default)]
pub(super) struct DriveOptions {
    /// Whether someone is there to answer, so that it waits for approvals and does not park.
    pub(super) attended: bool,
    /// Cancelled when the run is to be handed back to the queue.
    pub(super) drain: CancellationToken,
    /// For a resume: the checkpoint that the worker goes on from, and the worker, which has accepted it.
    pub(super) restored: Option<(Checkpoint, GreetedWorker)>,
}

impl RunResources {
    /// Gets what `setup` calls for, and writes into it what this host provides: the model's window, the
    /// worker's visibility and grants, and the sandbox level. A run that has had a level keeps at least `earlier_level`.
    pub(super) async fn gather(
        services: &Arc<Services>,
        setup: &mut Setup,
        model: Arc<dyn Model>,
        sandbox: SandboxRecord,
        env: Environment,
        earlier_level: Option<SandboxLevel>,
    ) -> Result<Self, Error> {
        let info = model.info();
        check_price(&setup.budget, &info)?;
        setup.context_tokens = info.context_tokens;
        setup.reply_tokens = reply_tokens(info.context_tokens, info.output_tokens);
        let tools = RunTools::new(services, &setup.hosts, &setup.credentials)?;

        let lane =
            Lane { worker: setup.worker.clone(), isolation: setup.isolation, visibility: setup.visibility };
        let (store, level, worker, key) = tokio::join!(
            services.store(),
            services.sandboxes().level(&sandbox, earlier_level),
            services.prepare_worker(&lane),
            services.key()
        );
        let (store, level, worker, key) = (store?.clone(), level?, worker?, key?.clone());
        setup.sandbox_level = level;
        setup.workspace = sandbox.working_folder().to_owned();
        setup.workspace_copy = sandbox.copy;
        setup.snapshots = sandbox.has_snapshots(&services.settings);
        setup.visibility = worker.lane().visibility;
        setup.grants.clone_from(&worker.granted().grants);
        setup.other_models.clone_from(&worker.granted().models);
        let other_models = BTreeMap::new();
        let (program, tools) = match worker.agent() {
            Some(agent) => {
                check_manifest_is_fixed(services, &lane.worker, &sandbox.workspace)?;
                let env = Environment::merge(&[worker.env(), &env])?;
                let (program, tools) = RunProgram::new(services, setup, agent, env, &model)?;
                (Some(program), tools)
            }
            None => (None, tools),
        };
        Ok(Self {
            services: services.clone(),
            store,
            key,
            worker,
            model,
            other_models,
            tools,
            program,
            sandbox,
            env,
        })
    }

    /// Starts the MCP servers of the settings, which an agent program has no use for.
    pub(super) async fn start_servers(&mut self) -> Result<(), Error> {
        if self.program.is_some() {
            return Ok(());
        }
        self.tools.start_servers(&self.services, &self.sandbox.workspace).await
    }

    /// Opens the models that the loop may call beside the run's, and gives the vendors' variables that they use. A
    /// run that is resumed uses only those that it `began_with`.
    pub(super) fn open_other_models(
        &mut self,
        setup: &Setup,
        began_with: Option<&[String]>,
    ) -> Result<Vec<String>, Error> {
        for name in &setup.other_models {
            let opened = match began_with {
                Some(variables) => self.services.resumed_model(name, variables),
                None => self.services.model(Some(name)),
            };
            let model = opened.map_err(|error| {
                Error::new(error.code, format!("the worker's `models` has {name:?}: {}", error.message))
            })?;
            check_price(&setup.budget, &model.info())?;
            self.other_models.insert(name.clone(), model);
        }
        Ok(self.other_models.values().flat_map(|model| model.info().vendor_variables).collect())
    }

    /// Gives the run a task of its own. Its handle shows the events that follow the record `after`.
    pub(super) fn drive(
        self,
        row: &RunRow,
        after: u64,
        ledger: Ledger,
        journal: JournalWriter,
        options: DriveOptions,
    ) -> Run {
        let DriveOptions { attended, drain, restored } = options;
        let Self { services, store, worker, model, other_models, tools, program, sandbox, env, .. } = self;
        let RunTools { toolbox, gateway, accesses, servers } = tools;
        let (checkpoint, greeted) = restored.unzip();
        let (info, mask) = (model.info(), services.mask());

        let mut spec =
            services.sandboxes().spec(&sandbox, ledger.run.setup.sandbox_level, env, gateway.clone());
        spec.metadata.push(("TURNHOST_RUN_ID", row.id.to_string()));
        spec.metadata.push(("TURNHOST_THREAD_ID", row.thread.to_string()));
        let labels = Arc::new(ledger.run.setup.labels.clone());
        if !labels.is_empty() {
            spec.metadata.push(("TURNHOST_LABELS", serde_json::json!(labels).to_string()));
        }
        spec.deadline = journal.lease().deadline.clone();
        let (sender, warnings) = mpsc::unbounded_channel();
        spec.warnings = Some(sender);
        let (command, program) = program.map(|program| program.join(&mut spec)).unzip();
        let preamble = ledger.run.preamble.clone();
        let snapshots = ledger.run.setup.snapshots;
        let recorder = snapshots.then(|| {
            let subject = services.sandboxes().subject(&sandbox, Some(journal.lease().fence()));
            let earlier = &ledger.run.snapshots;
            Recorder::new(
                Snapshotter::new(store.clone(), mask.clone(), subject),
                earlier.latest(),
                earlier.spans(..),
            )
        });
        let io = DriverIo {
            worker,
            greeted,
            model: ModelSlot::new(
                model,
                other_models.clone(),
                &services.backoffs,
                (row.id, row.thread),
                preamble,
                mask.clone(),
                journal.events().clone(),
            ),
            tools: ToolSlots::new(
                Caller { run: row.id, thread: row.thread, labels },
                move || Sandbox::new(spec.clone()),
                warnings,
                mask.clone(),
                info.images,
                journal.events().clone(),
            )
            .with_recorder(recorder),
            program,
            accesses,
            signals: Arc::default(),
            drain,
            threads: services.threads.clone(),
        };
        let live = LiveRun { events: Arc::downgrade(journal.events()), signals: Arc::downgrade(&io.signals) };
        services.live_runs.register(row.id, live, &store);

        // At this level, so that a warning names its run too.
        let span = tracing::warn_span!(parent: None, "run", run = %row.id, thread = %row.thread);
        let Setup { worker, isolation, sandbox_level, .. } = &ledger.run.setup;
        tracing::debug!(parent: &span, after, %worker, %isolation, %sandbox_level, model = %info.name, "driving the run");
        let config = MachineConfig {
            tools: toolbox,
            program: command.unwrap_or_default(),
            prices: info.prices,
            output_tokens: info.output_tokens,
            other_models: other_models.into_iter().map(|(name, model)| (name, model.info())).collect(),
            checkpoint,
            attended,
            snapshots,
        };
        let driver = RunDriver::new(Machine::new(row.id, row.secret.clone(), ledger, config), journal, io);
        let drive = async move {
            let network = gateway.map(|gateway| gateway.close_on_drop());
            let outcome = driver.drive().await;
            drop(network);
            if let Some(servers) = servers {
                servers.stop().await;
            }
            outcome
        };
        Run::driven(&services, row, after, tokio::spawn(drive.instrument(span)))
    }
}
