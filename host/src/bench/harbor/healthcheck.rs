//! Waits until a container's services are ready.

use std::{
    path::Path,
    time::{Duration, Instant},
};

use serde::{Deserialize, Serialize};
use serde_json::Value;
use turnhost::{Error, SandboxSession};

use crate::bench::{script::Script, task::TIMEOUT_MAX};

#[derive(Clone, Deserialize, Serialize)]
#[serde(default)]
pub(super) struct Healthcheck {
    command: String,
    interval_sec: f64,
    timeout_sec: f64,
    /// Failures count only after this.
    start_period_sec: f64,
    start_interval_sec: f64,
    retries: u32,
}

impl Default for Healthcheck {
    fn default() -> Self {
        Self {
            command: String::new(),
            interval_sec: 5.0,
            timeout_sec: 30.0,
            start_period_sec: 0.0,
            start_interval_sec: 5.0,
            retries: 3,
        }
    }
}

impl Healthcheck {
    pub(super) fn in_folder(self, folder: &Path) -> Self {
        Self { command: super::image::in_folder(folder, &self.command), ..self }
    }

    /// A Dockerfile's `HEALTHCHECK`, as an engine describes it.
    pub(super) fn of_image(described: &Value) -> Option<Self> {
        let test: Vec<String> = serde_json::from_value(described["Test"].clone()).ok()?;
        let command = match test.split_first()? {
            (kind, words) if kind == "CMD" => shlex::try_join(words.iter().map(String::as_str)).ok()?,
            (kind, words) if kind == "CMD-SHELL" => words.join(" "),
            _ => return None,
        };
        let number = |key| described[key].as_f64().filter(|number| *number > 0.0);
        let seconds = |key, default| number(key).map_or(default, |nanoseconds| nanoseconds / 1e9);
        let interval_sec = seconds("Interval", 30.0);
        let healthcheck = Self {
            command,
            interval_sec,
            timeout_sec: seconds("Timeout", 30.0),
            // An engine makes its first check after one interval.
            start_period_sec: seconds("StartPeriod", 0.0).max(interval_sec),
            start_interval_sec: interval_sec.min(1.0),
            retries: number("Retries").map_or(3, |retries| retries as u32),
        };
        healthcheck.check().ok()
    }

    pub(super) fn check(self) -> Result<Self, String> {
        let times = [self.interval_sec, self.timeout_sec, self.start_period_sec, self.start_interval_sec];
        if self.command.is_empty() || !times.iter().all(|it| (0.0..=TIMEOUT_MAX.as_secs_f64()).contains(it)) {
            return Err("environment.healthcheck needs a `command`, and times from 0 to a week".into());
        }
        Ok(self)
    }

    pub(super) async fn wait(&self, session: &SandboxSession, timeout_multiplier: f64) -> Result<(), Error> {
        let limit = Duration::from_secs_f64(self.timeout_sec * timeout_multiplier);
        let script = Script { name: "the health check", text: &self.command, limit };
        let (started, mut failures) = (Instant::now(), 0);
        while let Err(error) = script.check(session).await {
            let is_starting = started.elapsed().as_secs_f64() < self.start_period_sec;
            failures += u32::from(!is_starting);
            if !is_starting && failures >= self.retries {
                return Err(error);
            }
            let pause = if is_starting { self.start_interval_sec } else { self.interval_sec };
            tokio::time::sleep(Duration::from_secs_f64(pause)).await;
        }
        Ok(())
    }
}
