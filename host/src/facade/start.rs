//! Starts a run: checks the request, gathers what it needs, stores its first records, and drives it.

use std::{collections::HashSet, sync::Arc};

use serde::{Deserialize, Serialize};
use turnhost_checkpoints::{
    Chain, Created, Entry, IdKind, NewRun, Row, RunFilter, RunRow, RunSecret, guard, random,
};
use turnhost_contracts::{
    Error, ErrorCode, Message, RunId, RunStatus, SandboxLevel, ThreadId,
    record::{Budget, Content, Millis, Preamble, Record, Setup, Source},
};

use super::{
    Host, Run, Turn, internal, invalid,
    outfit::{Kit, Outfit, check_network, check_price, reply_tokens},
    preamble::{SYSTEM_PROMPT, instructions},
    site::{Site, busy},
};
use crate::{
    launch::Lane,
    model::{Model, ModelInfo},
    policy::Policy,
    run::{Ledger, Scribe, now, recover_before},
    sandbox::Environment,
};

/// What a run needs later and no export may hold.
#[derive(Serialize, Deserialize)]
pub(super) struct Private {
    /// All the user's layers, merged.
    pub(super) env: Environment,
}

/// Who sees to it that a new run is driven.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Admission {
    /// This host, at once. It also resumes an interrupted run whose request is repeated.
    #[default]
    Direct,
    /// This host's scheduler, which has room for it now.
    Scheduled,
    /// Whichever scheduler first has room.
    Queued { queue_max: u32 },
}

impl Private {
    pub(super) fn of(row: &RunRow) -> Result<Self, Error> {
        turnhost_checkpoints::unguard(&row.private).ok_or_else(|| {
            let message =
                format!("the environment of run {} is damaged; restore a backup, or cancel the run", row.id);
            Error::new(ErrorCode::StoreDamaged, message)
        })
    }
}

/// What a run begins with. All but the messages and the admission come from the run that it is forked from.
#[derive(Default)]
pub(super) struct Opening {
    pub(super) messages: Vec<(Source, Message)>,
    pub(super) inherited: Option<Arc<Preamble>>,
    pub(super) site: Option<Site>,
    pub(super) labels: Vec<(String, String)>,
    pub(super) admission: Admission,
}

/// A request that has passed every check which needs no effect.
struct Plan {
    turn: Turn,
    opening: Opening,
    thread: ThreadId,
    secret: RunSecret,
    /// The thread so far.
    ledger: Option<Ledger>,
    lane: Lane,
    model: Arc<dyn Model>,
    budget: Budget,
    hosts: Vec<String>,
    credentials: Vec<String>,
    kit: Kit,
    site: Site,
    env: Environment,
}

impl Host {
    /// Starts a turn. When this returns, the run is on disk and under way.
    ///
    /// An error means that nothing was started.
    pub async fn start(&self, turn: impl Into<Turn>) -> Result<Run, Error> {
        self.admit(turn.into(), Admission::Direct).await
    }

    pub(super) async fn admit(&self, mut turn: Turn, admission: Admission) -> Result<Run, Error> {
        if !turn.has_prompt() {
            return Err(invalid("the prompt is empty; say what the agent should do"));
        }
        if turn.thread.is_some() && !turn.history.is_empty() {
            return Err(invalid("history can only begin a new thread; give either history or a thread"));
        }
        let messages = turn.history.drain(..).map(|message| (Source::History, message)).collect();
        self.open_run(turn, Opening { messages, admission, ..Opening::default() }).await
    }

    pub(super) async fn open_run(&self, turn: Turn, mut opening: Opening) -> Result<Run, Error> {
        self.check_messages(&turn, &mut opening.messages)?;
        let (idempotency, attended) = (self.idempotency(&turn, &opening)?, turn.attended);
        let admission = opening.admission;
        let queue_max = if let Admission::Queued { queue_max } = admission { Some(queue_max) } else { None };
        if let Some(named) = &idempotency
            && let Some(earlier) = self.store().await?.runs(RunFilter::Key(named.key.clone())).await?.pop()
        {
            return self.repeat(&earlier, named, admission, attended).await;
        }
        let mut plan = self.plan(turn, opening).await?;

        let (worker, level, store, key) = tokio::join!(
            self.0.launcher.prepare(&plan.lane),
            self.sandbox_level(None),
            self.store(),
            self.key()
        );
        let (store, level, worker, key) = (store?, level?, worker?, key?.clone());
        let unclaimed = plan.site.materialise()?;
        let setup = self.setup(&plan, worker.lane(), level);
        let (policy, kit) = (Policy::new(&setup), &mut plan.kit);
        check_network(
            level,
            kit.gateway.is_some() && kit.tools.get("shell").is_some() && policy.offers("shell"),
        )?;
        self.start_servers(kit, &plan.site).await?;

        let (id, at) = (RunId::from_random(random()), now());
        let (chain, rows) = self.first_records(&mut plan, id, at, setup, &policy);
        let Plan { thread, secret, ledger, lane, model, kit, site, env, .. } = plan;
        let ledger = ledger.ok_or_else(|| internal("a new run has no ledger"))?;
        let row = RunRow {
            id,
            thread,
            turn: ledger.run.place.turn,
            sandbox: site.id,
            status: if queue_max.is_some() { RunStatus::Queued } else { RunStatus::Running },
            head: chain.seq(),
            opened: 1,
            secret,
            private: guard(&Private { env: env.clone() }),
            idempotency,
            options: None,
            refusal: None,
            created: at,
            updated: at,
        };
        let new =
            NewRun { row: row.clone(), sandbox: site.new_row(at), lane: lane.to_string(), queue_max, rows };
        let lease = match (store.create(new).await?, &row.idempotency) {
            (Created::Yes(lease), _) => Some(lease),
            (Created::Queued, _) => None,
            (Created::QueueFull, _) => return Err(queue_full(queue_max.unwrap_or_default())),
            (Created::Repeated(earlier), Some(named)) => {
                return self.repeat(&earlier, named, admission, attended).await;
            }
            (Created::Blocked(other), _) if other.thread == thread => return Err(thread_busy(&other)),
            (Created::Blocked(other), _) => return Err(busy(site.id, other.id)),
            _ => return Err(self.not_found(IdKind::Sandbox, &site.id)),
        };
        unclaimed.keep();
        let Some(lease) = lease else { return Ok(Run::new(self, &row, 0, None)) };
        let (feed, after, greeted, checkpoint) = (Arc::default(), 0, None, None);
        let scribe = Scribe::new(store.clone(), lease, chain, Arc::clone(&feed));
        self.drive(Outfit {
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
        })
        .await
    }

    async fn plan(&self, turn: Turn, mut opening: Opening) -> Result<Plan, Error> {
        let settings = &self.0.settings;
        turn.rules.iter().try_for_each(|rule| self.check_rule(rule))?;
        let run_env = self.environment(turn.env.clone())?;
        let budget = turn.limits.over(settings.budget)?;
        let lane = turn
            .worker
            .as_deref()
            .map_or_else(|| settings.lane.clone(), |worker| Lane::resolve(worker, None))?;
        let (hosts, credentials) =
            (union(&settings.hosts, &turn.hosts), union(&settings.grants, &turn.credentials));
        let kit = self.kit(&hosts, &credentials)?;

        let secret = RunSecret::new(random());
        let (thread, ledger) = match turn.thread {
            Some(thread) => (thread, self.thread_so_far(thread, &secret).await?),
            None => (ThreadId::from_random(random()), None),
        };
        let earlier = ledger.as_ref().map(|ledger| &ledger.run.setup);
        let kept_model = earlier.map(|setup| &setup.model).filter(|_| self.0.own_model.is_none());
        let model = self
            .open_model(turn.model.as_ref().or(settings.model.as_ref()).or(kept_model).map(String::as_str))?;
        check_model(&model.info(), &budget, &turn)?;
        let site = match opening.site.take() {
            Some(site) => site,
            None => self.choose_site(&turn, earlier.map(|setup| setup.sandbox)).await?,
        };
        let env = Environment::merge(&[&settings.env, &site.env, &run_env])?;
        Ok(Plan {
            turn,
            opening,
            thread,
            secret,
            ledger,
            lane,
            model,
            budget,
            hosts,
            credentials,
            kit,
            site,
            env,
        })
    }

    /// The ledger of a thread that is free for another turn.
    async fn thread_so_far(&self, thread: ThreadId, secret: &RunSecret) -> Result<Option<Ledger>, Error> {
        let store = self.store().await?;
        match store.runs(RunFilter::Thread(thread)).await?.first() {
            None => Err(self.not_found(IdKind::Thread, &thread)),
            Some(last) if !last.status.is_finished() => Err(thread_busy(last)),
            Some(last) => recover_before(&**store, thread, last.turn + 1, secret).await,
        }
    }

    fn setup(&self, plan: &Plan, lane: &Lane, sandbox_level: SandboxLevel) -> Setup {
        let (settings, info) = (&self.0.settings, plan.model.info());
        Setup {
            thread: plan.thread,
            profile: settings.profile.clone(),
            worker: lane.worker.clone(),
            isolation: lane.isolation,
            visibility: lane.visibility,
            sandbox: plan.site.id,
            sandbox_level,
            workspace: plan.site.workspace.clone(),
            scripted: info.scripted,
            context_tokens: info.context_tokens,
            reply_tokens: reply_tokens(&info),
            model: info.name,
            run_rules: plan.turn.rules.clone(),
            host_rules: settings.rules.clone(),
            asks_outside: settings.base.asks_outside,
            budget: plan.budget,
            env: plan.env.names(),
            hosts: plan.hosts.clone(),
            credentials: plan.credentials.clone(),
            labels: plan.opening.labels.iter().cloned().collect(),
        }
    }

    /// Writes the run's first records into the plan's ledger and a new chain.
    fn first_records(
        &self,
        plan: &mut Plan,
        id: RunId,
        at: Millis,
        setup: Setup,
        policy: &Policy,
    ) -> (Chain, Vec<Row>) {
        // A thread keeps the system prompt and the instructions that it began with.
        let inherited =
            plan.ledger.as_ref().map(|ledger| &ledger.run.preamble).or(plan.opening.inherited.as_ref());
        let (instructions, warning) = match inherited {
            Some(preamble) => (preamble.instructions.clone(), None),
            None => instructions(&setup.workspace, setup.context_tokens),
        };
        let system = plan.turn.system.as_deref().or(inherited.map(|preamble| preamble.system.as_str()));
        let preamble = Preamble {
            system: self.mask().text(system.unwrap_or(SYSTEM_PROMPT)).into_owned(),
            instructions: self.mask().text(&instructions).into_owned(),
            briefing: plan.kit.gateway.as_ref().map(|gateway| gateway.briefing()).unwrap_or_default(),
            tools: plan.kit.tools.specs().filter(|tool| policy.offers(&tool.name)).cloned().collect(),
        };

        let started =
            (Record::Started { setup: Box::new(setup) }, Some(Content::Preamble(Arc::new(preamble))));
        let messages = (plan.opening.messages.drain(..)).map(|(source, message)| {
            (Record::MessageAdded { source }, Some(Content::Message(Arc::new(message))))
        });
        let warnings = (warning.into_iter().chain(policy.idle_guards(&plan.kit.tools)))
            .map(|message| (Record::Warning { message }, None));
        let mut chain = Chain::new(id, plan.secret.clone());
        let rows =
            [started].into_iter().chain(messages).chain(warnings).zip(1..).map(|((record, content), seq)| {
                let entry = Entry { seq, at, record, content };
                Ledger::fold(&mut plan.ledger, &entry, &plan.secret);
                chain.append(&entry)
            });
        let rows = rows.collect();
        (chain, rows)
    }
}

fn check_model(model: &ModelInfo, budget: &Budget, turn: &Turn) -> Result<(), Error> {
    if !model.images && !turn.images.is_empty() {
        return Err(invalid(format!("{} takes no images; leave them out, or use another model", model.name)));
    }
    check_price(budget, model)
}

fn thread_busy(run: &RunRow) -> Error {
    let message = format!(
        "the thread has an unfinished run, {0}. Go on with `turnhost resume {0}`, add to it with \
         `turnhost steer {0} TEXT`, or end it with `turnhost cancel {0}`",
        run.id
    );
    Error::new(ErrorCode::ThreadBusy, message)
}

fn queue_full(queue_max: u32) -> Error {
    let message = format!(
        "the queue is at its limit of {queue_max} runs; try again later, raise --max-runs, or add a host"
    );
    Error::new(ErrorCode::QueueFull, message)
}

fn union(first: &[String], second: &[String]) -> Vec<String> {
    let mut seen = HashSet::new();
    first.iter().chain(second).filter(|item| seen.insert(*item)).cloned().collect()
}
