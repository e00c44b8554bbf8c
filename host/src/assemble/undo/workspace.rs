//! The files that an undo works on.

use turnhost_checkpoints::RunRow;
use turnhost_contracts::{Error, ErrorCode};

use super::Undone;
use crate::{
    run::{RunState, read_run},
    sandbox::{DriverChoice, Environment, LOCAL, Sandbox},
    services::{SandboxRecord, Services, invalid},
    snapshot::{Changes, Plan, Snapshotter, note},
};

/// The run's sandbox, or another on the user's folder if that has outlasted it.
pub(super) async fn find_sandbox(
    services: &Services,
    run: &RunRow,
    history: &RunState,
) -> Result<SandboxRecord, Error> {
    let sandboxes = services.sandboxes();
    match sandboxes.load(run.sandbox, None).await {
        Err(error) if error.code == ErrorCode::NotFound => {}
        loaded => return loaded,
    }
    // An undo has the setup of the thread's last turn, which may have worked in another folder.
    let mut setup = history.setup.clone();
    while let Some(target) = setup.undoes {
        setup = read_run(&**services.store().await?, &services.row(target.run).await?).await?.setup;
    }
    if setup.workspace_in_image || !setup.workspace.exists() {
        return Err(
            invalid("the run's sandbox is gone; to get its files, fork it with `files`").option("files")
        );
    }
    let local = DriverChoice { driver: Some(LOCAL.to_owned()), image: None };
    sandboxes.plan(Some(&setup.workspace), Environment::default(), &local).await
}

pub(super) struct Workspace {
    session: Sandbox,
    pub(super) snapshotter: Snapshotter,
}

impl Workspace {
    /// `history` is the run whose snapshots say which files hold secrets.
    pub(super) async fn open(
        services: &Services,
        record: &mut SandboxRecord,
        history: &RunState,
    ) -> Result<Self, Error> {
        let sandboxes = services.sandboxes();
        sandboxes.fetch_uncopied_changes(record).await?;
        let mut snapshotter = sandboxes.snapshotter(record).await?;
        if let Some(latest) = history.snapshots.latest() {
            snapshotter.withhold_secrets_of(latest).await?;
        }
        Ok(Self { snapshotter, session: sandboxes.open_workspace(record).await? })
    }

    pub(super) async fn scan(&mut self) -> Result<(), Error> {
        self.snapshotter.scan(&self.session, None).await.map(drop)
    }

    pub(super) fn plan(&self, wanted: Changes, is_forced: bool, undone: &mut Undone) -> Plan {
        let plan = Plan::new(wanted, self.snapshotter.index(), is_forced);
        let remark = "these stay, since snapshots lack what they were or what they are";
        undone.notes.extend(note(remark, &plan.uncaptured));
        undone.files = plan.changes.files().collect();
        plan
    }

    pub(super) async fn apply(&self, services: &Services, plan: &Plan) -> Result<(), Error> {
        let applied = plan.apply(&**services.store().await?, &self.session, self.snapshotter.index()).await;
        applied.map_err(|mut error| {
            error.message += ". The rest is undone; see to the cause, and undo the run again";
            services.masked(error)
        })
    }

    /// A clean-up failure never replaces an outcome.
    pub(super) async fn close(
        self,
        services: &Services,
        done: Result<Undone, Error>,
    ) -> Result<Undone, Error> {
        if let Err(error) = self.session.stop().await {
            tracing::warn!("the sandbox did not stop cleanly: {}", services.masked(error));
        }
        done.map_err(|error| services.masked(error))
    }
}
