//! Starts a run.

use std::{collections::HashSet, sync::Arc};

use serde::{Deserialize, Serialize};
use turnhost_checkpoints::{
    Chain, Created, Entry, Hash, IdKind, Idempotency, NewRun, RunFilter, RunRow, RunSecret, Store, random,
};
use turnhost_contracts::{
    Error, ErrorCode, Message, Passage, Role, Rule, RunId, RunStatus, ThreadId,
    limits::{MESSAGE_BYTES_MAX, PROMPT_BYTES_MAX, check_bytes},
    record::{Content, Preamble, Record, Setup, Source},
};

use super::{
    Host, Resume, Run, Turn, internal, invalid,
    outfit::{Outfit, check_network, check_price, reply_tokens},
    preamble::{SYSTEM_PROMPT, instructions},
    site::busy,
};
use crate::{
    config::nearest,
    launch::Lane,
    policy::{Policy, check_rule},
    run::{Ledger, Scribe, now, recover_before},
    sandbox::Environment,
    tool::builtin,
};

const KEY_BYTES_MAX: usize = 256;

/// What a run needs later and no export may hold.
#[derive(Serialize, Deserialize)]
pub(super) struct Private {
    /// All the user's layers, merged.
    pub(super) env: Environment,
}

/// What a run begins with.
#[derive(Default)]
pub(super) struct Opening {
    pub(super) messages: Vec<(Source, Message)>,
    /// What the thread inherits from the one that it is forked from.
    pub(super) inherited: Option<Arc<Preamble>>,
    pub(super) labels: Vec<(String, String)>,
}

impl Host {
    /// Starts a turn. When this returns, the run is on disk and under way.
    ///
    /// An error means that nothing was started.
    pub async fn start(&self, turn: impl Into<Turn>) -> Result<Run, Error> {
        let turn = turn.into();
        if turn.prompt.trim().is_empty() && turn.images.is_empty() {
            return Err(invalid("the prompt is empty; say what the agent should do"));
        }
        if turn.thread.is_some() && !turn.history.is_empty() {
            return Err(invalid("history can only begin a new thread; give either history or a thread"));
        }
        let messages = turn.history.iter().map(|message| (Source::History, message.clone())).collect();
        self.open_run(turn, Opening { messages, ..Opening::default() }).await
    }

    pub(super) async fn open_run(&self, turn: Turn, mut opening: Opening) -> Result<Run, Error> {
        let settings = &self.0.settings;
        self.check_messages(&turn, &mut opening.messages)?;
        self.check_rules(&turn.rules)?;
        let run_env = self.environment(turn.env.clone())?;
        let budget = turn.limits.over(settings.budget)?;
        let lane = turn
            .worker
            .as_deref()
            .map_or_else(|| settings.lane.clone(), |worker| Lane::resolve(worker, None))?;
        let (hosts, credentials) =
            (union(&settings.hosts, &turn.hosts), union(&settings.grants, &turn.credentials));
        let mut kit = self.kit(&hosts, &credentials)?;

        let idempotency = idempotency(&turn)?;
        if let Some(named) = &idempotency
            && let Some(earlier) = self.store().await?.runs(RunFilter::Key(named.key.clone())).await?.pop()
        {
            return self.repeat(&earlier, named, &turn).await;
        }
        let (id, secret) = (RunId::from_random(random()), RunSecret::new(random()));
        let thread = turn.thread.unwrap_or_else(|| ThreadId::from_random(random()));
        let mut ledger = match turn.thread {
            Some(thread) => thread_so_far(&**self.store().await?, thread, &secret, &settings.profile).await?,
            None => None,
        };
        let earlier = ledger.as_ref().map(|ledger| &ledger.run);
        let kept_model = earlier.map(|run| &run.setup.model).filter(|_| self.0.own_model.is_none());
        let model = self
            .open_model(turn.model.as_ref().or(settings.model.as_ref()).or(kept_model).map(String::as_str))?;
        let info = model.info();
        check_price(&budget, &info)?;
        if !info.images && !turn.images.is_empty() {
            return Err(invalid(format!(
                "{} takes no images; leave them out, or use another model",
                info.name
            )));
        }
        let mut site = self.choose_site(&turn, earlier.map(|run| run.setup.sandbox)).await?;
        let env = Environment::merge(&[&settings.env, &site.env, &run_env])?;

        let (worker, level, store, key) =
            tokio::join!(self.0.launcher.prepare(&lane), self.sandbox_level(None), self.store(), self.key());
        let (store, level, worker, key) = (store?, level?, worker?, key?.clone());
        let setup = Setup {
            thread,
            profile: settings.profile.clone(),
            worker: worker.lane().worker.clone(),
            isolation: worker.lane().isolation,
            visibility: worker.lane().visibility,
            sandbox: site.id,
            sandbox_level: level,
            workspace: site.workspace.clone(),
            model: info.name.clone(),
            scripted: info.scripted,
            context_tokens: info.context_tokens,
            reply_tokens: reply_tokens(&info),
            run_rules: turn.rules.clone(),
            host_rules: settings.rules.clone(),
            asks_outside: settings.base.asks_outside,
            budget,
            env: env.names(),
            hosts,
            credentials,
            labels: opening.labels.into_iter().collect(),
        };
        let policy = Policy::new(&setup);
        check_network(
            level,
            kit.gateway.is_some() && kit.tools.get("shell").is_some() && policy.offers("shell"),
        )?;
        let unclaimed = site.materialise()?;
        self.start_servers(&mut kit, &site).await?;

        let inherited = earlier.map(|run| run.preamble.clone()).or(opening.inherited);
        let (instructions, warning) = match &inherited {
            Some(preamble) => (preamble.instructions.clone(), None),
            None => instructions(&site.workspace, info.context_tokens),
        };
        let system = turn.system.as_deref().or(inherited.as_ref().map(|preamble| preamble.system.as_str()));
        let preamble = Preamble {
            system: self.mask().text(system.unwrap_or(SYSTEM_PROMPT)).into_owned(),
            instructions: self.mask().text(&instructions).into_owned(),
            briefing: kit.gateway.as_ref().map(|gateway| gateway.briefing()).unwrap_or_default(),
            tools: kit.tools.specs().filter(|tool| policy.offers(&tool.name)).cloned().collect(),
        };

        let (at, place) = (now(), earlier.map_or(0, |run| run.place.turn + 1));
        let started =
            (Record::Started { setup: Box::new(setup) }, Some(Content::Preamble(Arc::new(preamble))));
        let messages = (opening.messages.into_iter()).map(|(source, message)| {
            (Record::MessageAdded { source }, Some(Content::Message(Arc::new(message))))
        });
        let records = [started]
            .into_iter()
            .chain(messages)
            .chain(warning.map(|message| (Record::Warning { message }, None)));
        let mut chain = Chain::new(id, secret.clone());
        let mut rows = Vec::new();
        for (record, content) in records {
            let entry = Entry { seq: chain.seq() + 1, at, record, content };
            Ledger::fold(&mut ledger, &entry, &secret);
            rows.push(chain.append(&entry));
        }
        let row = RunRow {
            id,
            thread,
            turn: place,
            sandbox: site.id,
            status: RunStatus::Running,
            head: chain.seq(),
            opened: 1,
            secret,
            private: serde_json::to_string(&Private { env: env.clone() }).map_err(internal)?,
            idempotency: idempotency.clone(),
            created: at,
            updated: at,
        };
        let new = NewRun { row: row.clone(), sandbox: site.new_row(at)?, worker: lane.worker, rows };
        let lease = match (store.create(new).await?, &idempotency) {
            (Created::Yes(lease), _) => lease,
            (Created::Repeated(earlier), Some(named)) => return self.repeat(&earlier, named, &turn).await,
            (Created::Blocked(other), _) if other.thread == thread => return Err(thread_busy(&other)),
            (Created::Blocked(other), _) => return Err(busy(site.id, other.id)),
            _ => return Err(self.not_found(IdKind::Sandbox, &site.id)),
        };
        unclaimed.keep();
        let (feed, ledger) = (Arc::default(), ledger.ok_or_else(|| internal("a new run has no ledger"))?);
        let scribe = Scribe::new(store.clone(), lease, chain, Arc::clone(&feed));
        let (greeted, checkpoint, attended) = (None, None, turn.attended);
        self.drive(Outfit {
            row,
            after: 0,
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

    /// Answers a request whose idempotency key has been used.
    async fn repeat(&self, earlier: &RunRow, named: &Idempotency, turn: &Turn) -> Result<Run, Error> {
        if earlier.idempotency.as_ref() != Some(named) {
            let message = format!(
                "the key {:?} started run {} with another request; use a new key",
                named.key, earlier.id
            );
            return Err(Error::new(ErrorCode::Conflict, message));
        }
        if earlier.status != RunStatus::Running {
            return Ok(Run::new(self, earlier, earlier.head - 1, None));
        }
        match self.resume_with(earlier.id, Resume { attended: turn.attended, ..Resume::default() }).await {
            Err(error) if error.code == ErrorCode::RunHeld => {
                Ok(Run::new(self, earlier, earlier.opened - 1, None))
            }
            resumed => resumed,
        }
    }

    /// Adds the turn's prompt to `messages`, masks them, and checks that they are a conversation.
    fn check_messages(&self, turn: &Turn, messages: &mut Vec<(Source, Message)>) -> Result<(), Error> {
        check_bytes("the prompt", turn.prompt.len(), PROMPT_BYTES_MAX)?;
        check_bytes("the system prompt", turn.system.as_ref().map_or(0, String::len), PROMPT_BYTES_MAX)?;
        if !turn.prompt.trim().is_empty() || !turn.images.is_empty() {
            messages.push((Source::Prompt, Message::User(Passage::new(&turn.prompt, turn.images.clone()))));
        }
        let (mut ids, mut due) = (HashSet::new(), Vec::new());
        for (index, (_, message)) in messages.iter_mut().enumerate() {
            let wrong = |problem: &str| invalid(format!("message {} of the history {problem}", index + 1));
            // Through its stored form, so that what is stored is masked and is sure to be read back.
            let stored =
                serde_json::to_string(&Content::Message(Arc::new(message.clone()))).map_err(internal)?;
            let stored = self.mask().text(&stored);
            check_bytes("a message with its images", stored.len(), MESSAGE_BYTES_MAX)?;
            let Ok(Content::Message(masked)) = serde_json::from_str(&stored) else {
                return Err(wrong("nests too deep"));
            };
            *message = Arc::unwrap_or_clone(masked);
            let answers = if let Message::Tool(result) = &*message { Some(result.call) } else { None };
            if answers != due.pop() {
                return Err(wrong("is out of place: each call must be directly followed by its one result"));
            }
            if index == 0 && message.role() == Role::Assistant {
                return Err(wrong("is the model's; begin with the user's"));
            }
            if message.calls().iter().any(|call| !call.arguments.is_object() || !ids.insert(call.call)) {
                return Err(wrong("has a call whose id is not unique, or whose arguments are not an object"));
            }
            due.extend(message.calls().iter().rev().map(|call| call.call));
        }
        Ok(())
    }

    /// A misspelt name in a rule would silently leave a tool unguarded.
    fn check_rules(&self, rules: &[Rule]) -> Result<(), Error> {
        let known = || self.0.tools.specs().map(|tool| tool.name.as_str()).chain(builtin::NAMES);
        for rule in rules {
            check_rule(rule)?;
            let is_open =
                rule.tool.contains('*') || rule.tool.contains("__") && !self.0.settings.mcp.is_empty();
            if !is_open && !known().any(|name| name == rule.tool) {
                let hint = nearest(&rule.tool, known().collect::<std::collections::BTreeSet<_>>());
                return Err(invalid(format!("there is no tool {:?} to {}; {hint}", rule.tool, rule.action)));
            }
        }
        Ok(())
    }
}

/// The ledger of a thread that is free for another turn.
async fn thread_so_far(
    store: &dyn Store,
    thread: ThreadId,
    secret: &RunSecret,
    profile: &str,
) -> Result<Option<Ledger>, Error> {
    match store.runs(RunFilter::Thread(thread)).await?.first() {
        None => Err(Error::new(
            ErrorCode::NotFound,
            format!("there is no thread {thread} in the profile {profile}"),
        )),
        Some(last) if !last.status.is_finished() => Err(thread_busy(last)),
        Some(last) => recover_before(store, thread, last.turn + 1, secret).await,
    }
}

fn thread_busy(run: &RunRow) -> Error {
    let message = format!(
        "the thread has an unfinished run, {0}. Go on with `turnhost resume {0}`, add to it with \
         `turnhost steer {0} TEXT`, or end it with `turnhost cancel {0}`",
        run.id
    );
    Error::new(ErrorCode::ThreadBusy, message)
}

fn idempotency(turn: &Turn) -> Result<Option<Idempotency>, Error> {
    let Some(key) = turn.key.clone() else { return Ok(None) };
    if key.trim().is_empty() {
        return Err(invalid("the idempotency key is empty; give one, or leave it out"));
    }
    check_bytes("the idempotency key", key.len(), KEY_BYTES_MAX)?;
    let request =
        serde_json::to_string(turn).map_err(|_| invalid("the workspace's path is not UTF-8; rename it"))?;
    Ok(Some(Idempotency { key, fingerprint: hex::encode(Hash::of(&[], &request).0) }))
}

fn union(first: &[String], second: &[String]) -> Vec<String> {
    let mut seen = HashSet::new();
    first.iter().chain(second).filter(|item| seen.insert(*item)).cloned().collect()
}
