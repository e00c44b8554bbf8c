//! The conformance suite for drivers. It uses one sandbox as runs and `exec` would.

mod scenarios;

use std::{path::PathBuf, sync::Arc, time::Duration};

use tokio_util::sync::CancellationToken;
use turnhost_contracts::{Error, SandboxLevel};

use self::scenarios::SCENARIOS;
use super::CheckResult;
use crate::{
    Host, NewSandbox,
    facade::temporary_folder,
    sandbox::{Environment, Exit, Sandbox, Spec},
    services::SandboxRecord,
};

const SCENARIO_WAIT_MAX: Duration = Duration::from_secs(300);

/// Why a scenario failed.
type Mismatch = Box<dyn std::error::Error + Send + Sync>;

/// The sandbox under trial.
struct DriverTrial {
    host: Host,
    record: SandboxRecord,
    level: SandboxLevel,
    /// A folder of the host's beside the workspace.
    outside: PathBuf,
    /// The session that scenarios share.
    session: Arc<Sandbox>,
}

impl DriverTrial {
    fn spec(&self) -> Spec {
        self.host.0.sandboxes().spec(&self.record, self.level, self.record.env.clone(), None)
    }

    /// Stops the shared session, as a park does, and opens the next from `spec`.
    async fn reopen(&mut self, spec: Spec) -> Result<(), Error> {
        std::mem::replace(&mut self.session, Arc::new(Sandbox::new(spec))).stop().await
    }

    async fn run(&self, script: &str, timeout: Duration) -> Result<(Exit, String), Error> {
        const OUTPUT_BYTES_MAX: usize = 4096;
        let mut output = Vec::new();
        let keep = |chunk: &[u8]| output.extend(chunk.iter().take(OUTPUT_BYTES_MAX - output.len()));
        let ending = self.session.shell(script, timeout, &CancellationToken::new(), keep).await?;
        Ok((ending.exit, String::from_utf8_lossy(&output).into_owned()))
    }

    /// The output of a script that must succeed.
    async fn output(&self, script: &str) -> Result<String, Mismatch> {
        match self.run(script, SCENARIO_WAIT_MAX).await? {
            (Exit::Code(0), output) => Ok(output),
            (exit, output) => Err(format!("`{script}` ended with {exit:?}: {output}").into()),
        }
    }
}

impl Host {
    /// Runs the conformance suite on a driver, in a sandbox on a temporary folder. It calls no model.
    ///
    /// If the first scenario fails, the rest would only repeat that, and are left out. An error means that the
    /// driver could not be tried.
    pub async fn check_driver(
        &self,
        driver: &str,
        image: Option<&str>,
        mut on_result: impl FnMut(&CheckResult),
    ) -> Result<Vec<CheckResult>, Error> {
        let folder = temporary_folder()?;
        let workspace = folder.path().join("workspace");
        std::fs::create_dir(&workspace).map_err(crate::services::internal)?;
        let mut new =
            NewSandbox::default().driver(driver).workspace(workspace).env("CHECK", scenarios::VALUE);
        if let Some(image) = image {
            new = new.image(image);
        }
        let sandboxes = self.0.sandboxes();
        let id = self.create_sandbox_with(new).await?;
        let record = sandboxes.load(id, None).await?;
        let level = sandboxes.level(&record, None).await?;
        let env = Environment::merge(&[&record.env])?;
        let mut trial = DriverTrial {
            host: self.clone(),
            session: Arc::new(Sandbox::new(sandboxes.spec(&record, level, env, None))),
            outside: record.workspace.with_file_name(""),
            record,
            level,
        };

        let mut results: Vec<CheckResult> = Vec::new();
        for scenario in SCENARIOS.iter().filter(|scenario| !scenario.except.contains(&level)) {
            let played = tokio::time::timeout(SCENARIO_WAIT_MAX, (scenario.play)(&mut trial)).await;
            let played = played.unwrap_or_else(|_| Err("it did not end".into()));
            let explanation = match &played {
                Ok(()) => scenario.rule.to_owned(),
                Err(mismatch) => format!("{}\nWhat happened: {:.2000}", scenario.rule, mismatch.to_string()),
            };
            let explanation = self.0.mask().text(&explanation).into_owned();
            let result = CheckResult {
                scenario: scenario.name.to_owned(),
                passed: played.is_ok(),
                left_out: false,
                explanation,
            };
            on_result(&result);
            results.push(result);
            if !results[0].passed {
                break;
            }
        }
        // The last scenario has done this, if it was reached and passed.
        _ = trial.session.stop().await;
        _ = self.stop_sandbox(id).await;
        Ok(results)
    }
}
