//! Starts commands on systems other than Linux. It confines nothing, and knows a command by its process group.

use std::{
    net::{Ipv4Addr, TcpListener},
    os::{fd::OwnedFd, unix::process::ExitStatusExt},
    process::Stdio,
    sync::Arc,
};

use async_trait::async_trait;

use tokio::sync::OnceCell;
use tokio_util::sync::CancellationToken;
use turnhost_contracts::{Error, SandboxLevel};
use turnhost_executor::{Ending, Exit};

use super::{
    Spec,
    baseline::CommandVariables,
    errors::{level_unavailable, stopped, unavailable},
    short_tmp::TmpLink,
    spawner::{Descriptors, Spawner},
    spec::blocking,
};
use crate::process::ProcessGroup;

pub(super) fn spawner(spec: Arc<Spec>) -> Box<dyn Spawner> {
    Box::new(Unconfined {
        spec,
        variables: OnceCell::new(),
        tmp_link: Default::default(),
        stopped: CancellationToken::new(),
    })
}

#[cfg(not(target_os = "linux"))]
pub(super) fn files(spec: Arc<Spec>) -> Arc<turnhost_executor::Files> {
    turnhost_executor::Files::new(spec.workspace.clone(), super::reach::Allowed(spec))
}

/// No process outlives its call here, and calls in another host are out of reach.
#[cfg(not(target_os = "linux"))]
pub(super) async fn stop_all(_private: &std::path::Path) -> Result<(), Error> {
    Ok(())
}

#[cfg(not(target_os = "linux"))]
pub(super) fn is_in_use(_private: &std::path::Path) -> bool {
    false
}

struct Unconfined {
    spec: Arc<Spec>,
    variables: OnceCell<CommandVariables>,
    /// Held until the session stops.
    tmp_link: tokio::sync::Mutex<Option<TmpLink>>,
    stopped: CancellationToken,
}

#[async_trait]
impl Spawner for Unconfined {
    async fn start(&self) -> Result<(), Error> {
        let level = self.spec.level;
        if level != SandboxLevel::None {
            return Err(level_unavailable(level, "only Linux can confine commands"));
        }
        let prepare = || async {
            blocking(&self.spec, Spec::make_private_folders).await?;
            *self.tmp_link.lock().await = TmpLink::new(&self.spec);
            let baseline = blocking(&self.spec, Spec::baseline).await?;
            let listener = self.spec.egress.as_ref().map(|_| TcpListener::bind((Ipv4Addr::LOCALHOST, 0)));
            std::io::Result::Ok(self.spec.variables(baseline, listener.transpose()?))
        };
        self.variables.get_or_try_init(prepare).await.map(drop).map_err(|e| level_unavailable(level, e))
    }

    async fn execute(
        &self,
        argv: &[String],
        more_variables: &CommandVariables,
        streams: &Descriptors,
        kill: &CancellationToken,
    ) -> Result<Ending, Error> {
        let variables = self.variables.get().filter(|_| !self.stopped.is_cancelled()).ok_or_else(stopped)?;
        let spawn = || {
            let stdin = streams.stdin.as_ref().map(OwnedFd::try_clone).transpose()?;
            tokio::process::Command::new(&argv[0])
                .args(&argv[1..])
                .env_clear()
                .envs(variables)
                .envs(more_variables)
                .current_dir(&self.spec.workspace)
                .process_group(0)
                .stdin(stdin.map_or_else(Stdio::null, Stdio::from))
                .stdout(streams.stdout.try_clone()?)
                .stderr(streams.stderr().try_clone()?)
                .spawn()
        };
        let mut child = match spawn() {
            Ok(child) => child,
            Err(error) => return Ok(Exit::not_started(&error).into()),
        };
        let group = ProcessGroup::led_by(&child);
        let exited = self.stopped.run_until_cancelled(kill.run_until_cancelled(child.wait())).await.flatten();
        drop(group);
        let status = child.wait().await.map_err(|error| unavailable("cannot wait for the command", error))?;
        let exit = match exited {
            Some(_) => Exit::from_status(status.code(), status.signal()),
            None => Exit::Killed { confirmed: false },
        };
        Ok(exit.into())
    }

    async fn stop(&self) -> Result<(), Error> {
        self.stopped.cancel();
        *self.tmp_link.lock().await = None;
        Ok(())
    }
}
