//! Makes an agent program ready, and refuses what a run with one could not honour.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use turnhost_contracts::{
    Error, Message, Permission,
    limits::check_bytes,
    record::{PROGRAM_CAVEATS, Preamble, Setup, Source},
};

use super::{request::Turn, tools::RunTools};
use crate::{
    launch::AgentProgram,
    model::Model,
    paths,
    policy::Policy,
    run::ProgramSlot,
    sandbox::{Environment, Spec},
    services::{Services, invalid},
    tool::{
        Toolbox,
        program::{self, ARGUMENT_BYTES_MAX, PROMPT},
    },
};

/// In a word of the command, this stands for the provider's name for the run's model.
const MODEL: &str = "{model}";

/// What a run needs for its program.
pub(super) struct RunProgram {
    command: Vec<String>,
    readable: Vec<PathBuf>,
    /// The manifest's variables, beneath the run's own.
    env: Environment,
    slot: ProgramSlot,
}

impl RunProgram {
    /// Also gives the run's tools, which are the program alone, and writes its variables and caveats into `setup`.
    pub(super) fn new(
        services: &Services,
        setup: &mut Setup,
        agent: &AgentProgram,
        env: Environment,
        model: &Arc<dyn Model>,
    ) -> Result<(Self, RunTools), Error> {
        check_shell_is_free(services, setup)?;
        let relay = model.clone().relay().ok_or_else(|| {
            invalid(format!("an agent program cannot call {}; give it a provider's model", setup.model))
                .option("model")
        })?;
        let (slot, address) = ProgramSlot::new(relay, services.mask().clone(), setup.thread);
        let mut toolbox = Toolbox::default();
        toolbox.add(program::tool())?;
        let tools = RunTools::for_program(services, setup, toolbox, address)?;

        if agent.command.iter().any(|word| services.mask().count(word.as_bytes()) > 0) {
            let message = "the manifest's `agent` holds one of the host's own secrets, which never enter a sandbox; \
                           remove it, since the host adds the model's key";
            return Err(invalid(message));
        }
        let name = setup.model.split_once('/').map_or(&*setup.model, |(_, name)| name);
        let command = agent.command.iter().map(|word| word.replace(MODEL, name)).collect();
        setup.env = env.names();
        setup.caveats = PROGRAM_CAVEATS.map(str::to_owned).into();
        Ok((Self { command, readable: agent.readable.clone(), env, slot }, tools))
    }

    /// Adds what the program needs to the `spec` of its sandbox, and gives its command and its slot.
    pub(super) fn join(self, spec: &mut Spec) -> (Vec<String>, ProgramSlot) {
        spec.allowances.readable.extend(self.readable);
        spec.env = self.env;
        (self.command, self.slot)
    }

    /// Refuses a turn with something that the program cannot be given. `messages` are those that the run begins with.
    pub(super) fn check_turn(&self, turn: &Turn, messages: &[(Source, Message)]) -> Result<(), Error> {
        if turn.system.is_some() {
            return Err(invalid("an agent program has a system prompt of its own; leave `system` out")
                .option("system"));
        }
        if !turn.tools.is_empty() {
            return Err(
                invalid("an agent program uses only its own tools; leave `tools` out").option("tools")
            );
        }
        if turn.output_schema.is_some() {
            let message = "an agent program cannot be asked to correct its answer; leave `output_schema` out";
            return Err(invalid(message).option("output_schema"));
        }
        let task =
            || messages.iter().filter(|(source, _)| *source == Source::Prompt).map(|(_, message)| message);
        if task().any(|message| !message.images().is_empty()) {
            return Err(invalid("an agent program is given only text; put the images in its workspace"));
        }
        let prompt = task().map(Message::text).collect::<Vec<_>>().join("\n\n");
        for word in self.command.iter().filter(|word| word.contains(PROMPT)) {
            let remedy = format!("a manifest with no {PROMPT} gives it to the program on stdin");
            if prompt.contains('\0') {
                return Err(invalid(format!(
                    "the prompt has a NUL character, which no argument can hold; {remedy}"
                )));
            }
            let bytes = word.len() + word.matches(PROMPT).count() * prompt.len();
            check_bytes("the prompt, as a program's argument,", bytes, ARGUMENT_BYTES_MAX).map_err(
                |mut error| {
                    error.message += &format!(", or note that {remedy}");
                    error
                },
            )?;
        }
        Ok(())
    }
}

/// A program writes its own requests, so the host has nothing to put before them.
pub(super) fn preamble(tools: &RunTools) -> Preamble {
    Preamble { tools: tools.toolbox.specs().cloned().collect(), ..Preamble::default() }
}

/// Says which of the run's rules and servers are about tools that a program does not use.
pub(super) fn warnings(services: &Services, setup: &Setup) -> Vec<String> {
    let rules = setup.run_rules.iter().chain(setup.host_rules.iter().flatten());
    let idle = rules.filter(|rule| rule.action != Permission::Allow && rule.tool != "shell");
    let idle = idle.map(|rule| {
        format!(
            "the rule to {} {:?} has no effect, since an agent program uses its own tools",
            rule.action, rule.tool
        )
    });
    let servers = (!services.settings.mcp.is_empty()).then(|| {
        "the host's MCP servers are not started, since an agent program uses its own tools".to_owned()
    });
    idle.chain(servers).collect()
}

/// The host sees none of a program's commands, so it could not apply a rule about them.
fn check_shell_is_free(services: &Services, setup: &Setup) -> Result<(), Error> {
    let cause = match Policy::new(setup).restriction_of("shell").map(|rule| rule.action) {
        _ if services.is_disabled("shell") => "this host has no `shell`",
        Some(Permission::Deny) => "a rule denies `shell`",
        Some(_) => "a rule asks about `shell`, as one always does in a sandbox that is not confined",
        None => return Ok(()),
    };
    let message = format!(
        "{cause}, and the agent program {} runs commands with no per-call approvals; allow `shell`, or use a worker \
         that is not a program",
        setup.worker
    );
    Err(invalid(message))
}

/// The manifest is read again at each resume and follow-up, and says what the sandbox may read.
pub(super) fn check_manifest_is_fixed(
    services: &Services,
    manifest: &str,
    workspace: &Path,
) -> Result<(), Error> {
    let writable = services.settings.allowances.writable.iter().map(PathBuf::as_path).chain([workspace]);
    if paths::is_fixed(Path::new(manifest), &Vec::from_iter(writable.map(paths::real))) {
        return Ok(());
    }
    Err(invalid(format!(
        "the agent program could rewrite its own manifest, {manifest}, and so choose what it may read; keep the \
         manifest outside the workspace and `sandbox.writable`"
    )))
}

/// A program's work is not in the transcript, so neither it nor a loop can go on from where the other stopped.
pub(super) fn check_same_kind(earlier: &Setup, next: &Setup) -> Result<(), Error> {
    if earlier.runs_a_program() == next.runs_a_program() {
        return Ok(());
    }
    let message = "a run cannot change between an agent program and a loop; cancel it, and start another turn with \
                   that `worker`";
    Err(invalid(message).option("worker"))
}
