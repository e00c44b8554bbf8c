//! One trial's container. It runs without a break from the image's entry point to the end of the verifier.

use std::time::Duration;

use turnhost::{Error, Host, NewSandbox, SandboxId, SandboxSession, SessionOptions, Turn};

use super::{
    HarborTask, TEST,
    image::{Image, in_folder},
    reward,
};
use crate::{
    bench::{
        Options, abridge,
        files::{self, Files},
        invalid,
        script::{SHOWN_CHARS_MAX, Script},
        trial::Trial,
    },
    set_if::SetIf,
};

/// For the commands that are turnhost's own.
const HOUSEKEEPING_MAX: Duration = Duration::from_secs(300);
/// A shorter value of `--pass-env` is no key, and would be found in ordinary text.
const MASKED_BYTES_MIN: usize = 8;
const MAKE_LOGS: &str = "mkdir -p /logs/agent /logs/artifacts /logs/verifier && chmod 777 /logs/*";
/// Removes any reward that the agent has written.
const CLEAR_REWARDS: &str =
    "rm -rf /logs/verifier/reward.txt /logs/verifier/reward.json /logs/verifier/test-stdout.txt";

/// Appended to the image's entry point. It passes an idle command as Harbor does, and waits up to 10 s for that to start.
const AFTER_ENTRYPOINT: &str =
    "sh -c ': >/logs/artifacts/.started; sleep infinity' >/logs/artifacts/entrypoint.txt 2>&1 &
tries=0
until rm /logs/artifacts/.started 2>/dev/null || [ $((tries += 1)) -gt 100 ]; do
    kill -0 $! 2>/dev/null || { cat /logs/artifacts/entrypoint.txt; exit 1; }
    sleep 0.1
done";

pub(in crate::bench) struct Container<'a> {
    pub(in crate::bench) host: &'a Host,
    pub(in crate::bench) options: &'a Options,
    pub(in crate::bench) task: &'a HarborTask,
    pub(in crate::bench) image: Image,
}

/// The sessions that keep a container and its services running.
pub(in crate::bench) struct Running {
    sandbox: SandboxId,
    first: SandboxSession,
    root: SandboxSession,
    entrypoint: Option<SandboxSession>,
}

impl Container<'_> {
    pub(in crate::bench) fn sandbox(&self) -> Result<NewSandbox, Error> {
        let Self { task, image, .. } = self;
        let new = NewSandbox::default()
            .image(&image.name)
            .image_folder(task.workdir.as_ref().unwrap_or(&image.workdir))
            .set_if(task.agent.user.clone(), NewSandbox::user)
            .keep_jobs();
        let env = task.env.resolve(&self.options.passed_env)?;
        Ok(env.into_iter().fold(new, |new, (name, value)| new.env(name, value)))
    }

    /// What each of the agent's turns begins with.
    pub(in crate::bench) fn turn(&self) -> Result<Turn, Error> {
        let turn = self.task.agent.hosts.iter().fold(Turn::default(), Turn::allow_host);
        if !self.options.reference {
            return Ok(turn);
        }
        let env = self.task.solution_env.resolve(&self.options.passed_env)?.into_iter();
        Ok(env
            .fold(turn.env("DEBIAN_FRONTEND", "noninteractive"), |turn, (name, value)| turn.env(name, value)))
    }

    /// Starts the container and its services. It has the solution only if that is to be played, and never the tests.
    pub(in crate::bench) async fn start(&self, sandbox: SandboxId) -> Result<Running, Error> {
        let first = self.host.open_sandbox(sandbox, SessionOptions::default()).await?;
        let root = self.host.open_sandbox(sandbox, SessionOptions::default().user("0")).await?;
        // A verifier that cannot start should cost no tokens.
        close(self.open_verifier(sandbox).await?).await;
        housekeeping("making /logs", MAKE_LOGS).check(&root).await?;
        let entrypoint = self.start_services(sandbox).await?;
        if self.options.reference {
            upload(&root, &self.task.solution).await?;
        }
        Ok(Running { sandbox, first, root, entrypoint })
    }

    async fn start_services(&self, sandbox: SandboxId) -> Result<Option<SandboxSession>, Error> {
        let Self { task, image, .. } = self;
        let healthchecks: Vec<_> = image.healthcheck.iter().chain(&task.healthcheck).collect();
        if image.entrypoint.is_empty() && healthchecks.is_empty() {
            return Ok(None);
        }
        let session = self.host.open_sandbox(sandbox, session(&image.user, &task.hosts)).await?;
        if !image.entrypoint.is_empty() {
            let words = shlex::try_join(image.entrypoint.iter().map(String::as_str));
            let words =
                words.map_err(|error| invalid(format!("the image's entry point is wrong: {error}")))?;
            let text = in_folder(&image.workdir, &format!("{words} {AFTER_ENTRYPOINT}"));
            housekeeping("the image's entry point", &text).check(&session).await?;
        }
        for healthcheck in healthchecks {
            healthcheck.wait(&session, self.options.timeout_multiplier).await?;
        }
        Ok(Some(session))
    }

    async fn open_verifier(&self, sandbox: SandboxId) -> Result<SandboxSession, Error> {
        let Self { task, options, image, .. } = self;
        let verifier = session(task.verifier.user.as_ref().unwrap_or(&image.user), &task.verifier.hosts);
        let env = task.verifier_env.resolve(&options.passed_env)?.into_iter();
        self.host
            .open_sandbox(sandbox, env.fold(verifier, |verifier, (name, value)| verifier.env(name, value)))
            .await
    }

    /// Runs the tests beside whatever the agent has left running, and gives `trial` their rewards.
    pub(in crate::bench) async fn verify(&self, running: &Running, trial: &mut Trial) -> Result<(), Error> {
        let Self { task, options, .. } = self;
        housekeeping("clearing /logs", &format!("{CLEAR_REWARDS}; {MAKE_LOGS}")).check(&running.root).await?;
        upload(&running.root, &task.tests).await?;

        let verifier = self.open_verifier(running.sandbox).await?;
        let log = "/logs/verifier/test-stdout.txt";
        let text = format!("(/{TEST}) >{log} 2>&1");
        let limit = task.verifier_timeout.mul_f64(options.timeout_multiplier);
        let ran = Script { name: "the verifier", text: &text, limit }.run(&verifier).await;
        close(verifier).await;
        let tail = housekeeping("reading the verifier's output", &format!("tail -c 60000 {log}"))
            .run(&running.root)
            .await;
        // Results are made to be shared.
        let passed = options.passed_env.values().filter(|value| value.len() >= MASKED_BYTES_MIN);
        let output = tail.map(|(_, text)| passed.fold(text, |text, value| text.replace(value, "[secret]")));
        trial.verifier_output = output.ok().map(|text| abridge(&text, SHOWN_CHARS_MAX).into_owned());
        ran?;

        let printed = housekeeping("reading the reward", reward::PRINT).check(&running.root).await?;
        let (score, rewards) = reward::parse(&printed).map_err(invalid)?;
        trial.automated_score = Some(score);
        trial.criteria = rewards;
        Ok(())
    }
}

impl Running {
    /// The container stops with its first session, so that goes last.
    pub(in crate::bench) async fn stop(self) {
        for session in self.entrypoint.into_iter().chain([self.root, self.first]) {
            close(session).await;
        }
    }
}

/// A clean-up failure never replaces an outcome.
async fn close(session: SandboxSession) {
    if let Err(error) = session.close().await {
        tracing::warn!("cleaning up after a trial failed: {error}");
    }
}

fn session(user: &str, hosts: &[String]) -> SessionOptions {
    hosts.iter().fold(SessionOptions::default().user(user), SessionOptions::allow_host)
}

fn housekeeping<'a>(name: &'a str, text: &'a str) -> Script<'a> {
    Script { name, text, limit: HOUSEKEEPING_MAX }
}

/// Puts `files` at the container's root.
async fn upload(root: &SandboxSession, files: &Files) -> Result<(), Error> {
    let Some((top, _)) = files.first() else { return Ok(()) };
    let staged = tempfile::tempdir()
        .map_err(|error| invalid(format!("cannot make a temporary folder: {error}; check TMPDIR")))?;
    files::write(files, staged.path()).map_err(invalid)?;
    root.copy_in(&staged.path().join(top), "/").await
}
