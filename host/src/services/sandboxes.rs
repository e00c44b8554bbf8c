//! Finds, checks and opens a host's sandboxes.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::Arc,
};

use tokio::sync::mpsc;
use turnhost_checkpoints::{Hash, IdKind, SandboxRow};
use turnhost_contracts::{
    Error, ErrorCode, Remedy, RunId, RunStatus, SandboxId, SandboxLevel, record::Setup,
};

use super::{SandboxInfo, SandboxRecord, Services, invalid, sandbox_record::check_utf8};
use crate::{
    network::Gateway,
    run::now,
    sandbox::{self, Access, DriverChoice, Egress, Environment, Location, Place, PlaceRecord, Sandbox, Spec},
    snapshot::StoreReader,
};

/// The sandboxes of one host's profile.
#[derive(Clone, Copy)]
pub(crate) struct Sandboxes<'a>(pub(super) &'a Services);

impl Sandboxes<'_> {
    /// A new sandbox for this folder, or for the one that the profile chooses. Nothing is made yet.
    pub(crate) async fn plan(
        self,
        workspace: Option<&Path>,
        env: Environment,
        choice: &DriverChoice,
    ) -> Result<SandboxRecord, Error> {
        let settings = &self.0.settings;
        let given = workspace.or((!settings.base.confined).then_some(Path::new(".")));
        let folder = given.map(|folder| self.check_workspace(folder)).transpose()?;
        self.check_settings()?;
        let place = self.plan_place(&choice.over(&settings.driver_choice), folder.is_some()).await?;
        Ok(SandboxRecord::new(folder, settings, env, place))
    }

    /// A new sandbox whose workspace turnhost makes in any profile: a folder, or else one that its image may have.
    pub(crate) async fn plan_own(
        self,
        needs_folder: bool,
        env: Environment,
        choice: &DriverChoice,
    ) -> Result<SandboxRecord, Error> {
        self.check_settings()?;
        let place = self.plan_place(&choice.over(&self.0.settings.driver_choice), needs_folder).await?;
        Ok(SandboxRecord::new(None, &self.0.settings, env, place))
    }

    /// The claim on a new place, once its driver and its image are known to be there. `local` needs none.
    async fn plan_place(self, choice: &DriverChoice, has_folder: bool) -> Result<Option<PlaceRecord>, Error> {
        let drivers = &self.0.settings.drivers;
        let Some(chosen) = drivers.choose(choice)? else { return Ok(None) };
        let claimed = drivers.claim(chosen, self.owner().await?, self.0.settings.sandbox_level).await;
        let record = claimed.map_err(|error| self.0.masked(error))?;
        Ok(Some(PlaceRecord { workdir: record.workdir.filter(|_| !has_folder), ..record }))
    }

    /// The identity of this store, which its places carry. Stores that share a key differ in where they are.
    pub(crate) async fn owner(self) -> Result<String, Error> {
        let settings = &self.0.settings;
        let store = match &settings.shared_store {
            Some(shared) => shared.address.to_string(),
            None => crate::paths::real(&settings.home).display().to_string(),
        };
        let identity = format!("{} {} {store}", self.0.key().await?.public(), settings.profile);
        Ok(hex::encode(&Hash::of(&[], &identity).0[..8]))
    }

    /// The level of a sandbox, for a run that has had the level `earlier`.
    pub(crate) async fn level(
        self,
        record: &SandboxRecord,
        earlier: Option<SandboxLevel>,
    ) -> Result<SandboxLevel, Error> {
        match &record.place {
            Some(place) => Ok(place.level()),
            None => self.0.sandbox_level(earlier).await,
        }
    }

    /// The level of a sandbox that the settings alone choose.
    pub(crate) async fn default_level(self) -> Result<SandboxLevel, Error> {
        match self.plan_place(&self.0.settings.driver_choice, true).await? {
            Some(place) => Ok(place.level()),
            None => self.0.probe_sandbox_level().await,
        }
    }

    /// Makes a sandbox that has been planned.
    pub(crate) async fn create(self, mut record: SandboxRecord) -> Result<SandboxId, Error> {
        Environment::merge(&[&self.0.settings.env, &record.env])?;
        let warnings = self.warnings(&record, self.level(&record, None).await?).await;
        for warning in warnings.into_iter().chain(record.unconfined_warning()) {
            tracing::warn!("{warning}");
        }
        // First, so that a store that cannot be opened leaves no workspace behind.
        self.0.store().await?;
        // Kept whatever happens next, since the store may take the record even if its answer never comes.
        record.create_workspace()?.keep();
        self.store_claim(&mut record).await?;
        Ok(record.id)
    }

    pub(crate) async fn row(self, id: SandboxId) -> Result<Option<SandboxRow>, Error> {
        Ok(self.0.store().await?.sandboxes(Some(id)).await?.pop())
    }

    /// A stored sandbox that is free to use, or that `run` holds. Its workspace is restored if need be.
    pub(crate) async fn load(self, id: SandboxId, run: Option<RunId>) -> Result<SandboxRecord, Error> {
        self.prepare(self.check_free(id, self.row(id).await?, run)?, Access::Write).await
    }

    async fn prepare(self, mut record: SandboxRecord, access: Access) -> Result<SandboxRecord, Error> {
        self.make_current(&mut record, access).await?;
        self.check_folder(&record).map(|()| record)
    }

    /// A stored sandbox whose files a user wants now. They can always be read, and written unless a run that is not
    /// parked holds it. It counts as a use.
    pub(crate) async fn load_for_files(self, id: SandboxId, access: Access) -> Result<SandboxRecord, Error> {
        let store = self.0.store().await?;
        // A full disk must not keep anyone from rescuing files.
        let row = match store.touch_sandbox(id, now(), false).await {
            Err(_) if access == Access::Read => self.row(id).await?,
            row => row?,
        };
        let holder = row.as_ref().and_then(|row| row.holder);
        if let Some(run) = holder.filter(|_| access == Access::Write)
            && matches!(self.0.row(run).await?.status, RunStatus::Queued | RunStatus::Running)
        {
            let message =
                format!("run {run} is at work in sandbox {id}; write to it once that has parked or finished");
            return Err(Error::new(ErrorCode::SandboxBusy, message).remedy(Remedy::Follow { run }));
        }
        self.prepare(self.check_free(id, row, holder)?, access).await
    }

    /// A session for the workspace's files, which starts the sandbox's place only if they are there. The caller stops it.
    pub(crate) fn open_files(self, record: &SandboxRecord, access: Access) -> Sandbox {
        let level = record.place.as_ref().map_or(SandboxLevel::None, PlaceRecord::level);
        let spec = self.bare_spec(record, level);
        match self.is_on_host(record) {
            true => Sandbox::of_workspace(spec),
            false => Sandbox::new(Spec { is_read_only: access == Access::Read, ..spec }),
        }
    }

    /// Whether the host's folder has all of the workspace as it is now.
    pub(super) fn is_on_host(self, record: &SandboxRecord) -> bool {
        record.workdir().is_none() && !sandbox::has_uncopied_changes(&self.private_folder(record.id))
    }

    /// A stored sandbox that is free to use, unless `choice` asks for another driver or image.
    pub(crate) async fn load_as_chosen(
        self,
        id: SandboxId,
        choice: &DriverChoice,
    ) -> Result<SandboxRecord, Error> {
        let record = self.load(id, None).await?;
        if record.suits(choice) {
            return Ok(record);
        }
        let message = format!(
            "sandbox {id} keeps the driver and the image that it was made with; leave `driver` and `image` out, \
             or give a `workspace` for a new one"
        );
        Err(invalid(message).option("driver").option("image").option("workspace"))
    }

    /// A session for reading the workspace before a run is stored. The caller stops it.
    pub(crate) async fn open_workspace(self, record: &mut SandboxRecord) -> Result<Sandbox, Error> {
        if record.workdir().is_none() {
            return Ok(Sandbox::of_folder(&record.workspace));
        }
        self.store_claim(record).await?;
        Ok(Sandbox::new(self.bare_spec(record, self.level(record, None).await?)))
    }

    /// Before a run is stored: the limits that its container's engine does not enforce, and the warnings on the way.
    /// Only the container can tell, so it is started for that if any limit is set.
    pub(crate) async fn find_soft_limits(
        self,
        record: &mut SandboxRecord,
    ) -> Result<(Vec<String>, Vec<String>), Error> {
        let Some(place) = &record.place else { return Ok(Default::default()) };
        let (sender, mut warnings) = mpsc::unbounded_channel();
        let spec = self.bare_spec(record, place.level());
        let session = Sandbox::new(Spec { warnings: Some(sender), ..spec });
        if !session.has_engine_limits() {
            return Ok(Default::default());
        }
        self.store_claim(record).await?;
        let (found, stopped) = (session.check_limits().await, session.stop().await);
        let limits =
            found.and_then(|limits| stopped.map(|()| limits)).map_err(|error| self.0.masked(error))?;
        let warnings = std::iter::from_fn(|| warnings.try_recv().ok());
        Ok((limits, warnings.map(|warning| self.0.mask().text(&warning).into_owned()).collect()))
    }

    /// Stores the record of a new sandbox. That must come before anything makes its place.
    pub(super) async fn store_claim(self, record: &mut SandboxRecord) -> Result<(), Error> {
        if let Some(row) = record.new_row(now()) {
            self.0.store().await?.add_sandbox(row).await?;
            record.is_new = false;
            self.label_folder(record).await;
        }
        Ok(())
    }

    /// A session for reading the repository that has the user's workspace in one of its folders, and that folder's
    /// path in it.
    pub(crate) fn open_repository(self, record: &SandboxRecord) -> Option<(Sandbox, PathBuf)> {
        let root = sandbox::repository_root(&record.workspace).filter(|_| !record.owned)?;
        Some((Sandbox::of_folder(root), record.workspace.strip_prefix(root).ok()?.to_owned()))
    }

    /// A session for reading `path` as the run with this setup would, if its sandbox still exists. The caller stops it.
    pub(crate) async fn open_for_preview(self, setup: &Setup, path: &str) -> Result<Option<Sandbox>, Error> {
        let Some(row) = self.row(setup.sandbox).await?.filter(|row| !row.stopped) else { return Ok(None) };
        let mut record = self.record(&row)?;
        self.make_current(&mut record, Access::Read).await?;
        // What lies in the host's folder can be read without starting its place.
        let folder = Sandbox::of_folder(&record.workspace);
        if self.is_on_host(&record) && folder.locate(path, Access::Read).await.is_ok() {
            return Ok(Some(folder));
        }
        // Attaching would send this host's folder over a copy that another host may have made.
        let is_copied = record.place.as_ref().is_some_and(|place| place.is_copied);
        if is_copied && self.0.settings.shared_store.is_some() && self.is_on_host(&record) {
            return Ok(None);
        }
        let spec = self.bare_spec(&record, setup.sandbox_level);
        Ok(Some(Sandbox::new(Spec { is_read_only: true, ..spec })))
    }

    pub(crate) fn place(self, record: &SandboxRecord) -> Option<Place> {
        let drivers = self.0.settings.drivers.clone();
        let rescue_folder = self.0.settings.namespace().join("rescued").join(record.id.to_string());
        let snapshots = self.0.store.get().map(|store| Arc::new(StoreReader(store.clone())) as _);
        Some(Place {
            sandbox: record.id,
            record: record.place.clone()?,
            drivers,
            rescue_folder,
            snapshots,
            other_user: None,
        })
    }

    pub(crate) fn check_free(
        self,
        id: SandboxId,
        row: Option<SandboxRow>,
        run: Option<RunId>,
    ) -> Result<SandboxRecord, Error> {
        let row = row.filter(|row| !row.stopped).ok_or_else(|| self.0.not_found(IdKind::Sandbox, &id))?;
        if let Some(holder) = row.holder.filter(|holder| Some(*holder) != run) {
            return Err(sandbox_busy(id, holder));
        }
        self.record(&row)
    }

    /// Checks that this host can work in the sandbox's folder.
    pub(super) fn check_folder(self, record: &SandboxRecord) -> Result<(), Error> {
        let (id, folder) = (record.id, record.workspace.display());
        if !record.workspace.exists() {
            let message = format!(
                "{folder}, the workspace of sandbox {id}, is gone; restore the folder, or use another sandbox"
            );
            return Err(Error::new(ErrorCode::SandboxUnavailable, message));
        }
        // The folder may have been replaced by a link, or the home folder moved into it.
        if self.check_workspace(&record.workspace)? != record.workspace {
            let message = format!("the workspace {folder} has become a link; restore the folder");
            return Err(Error::new(ErrorCode::SandboxUnavailable, message));
        }
        self.check_settings()?;
        self.place(record).map(|place| place.driver()).transpose().map(drop)
    }

    /// Brings back what a crash has left in a copy of the workspace. After an error only its place has that.
    pub(crate) async fn fetch_uncopied_changes(self, record: &SandboxRecord) -> Result<(), Error> {
        if !sandbox::has_uncopied_changes(&self.private_folder(record.id)) {
            return Ok(());
        }
        // Stopping a session brings them back.
        let session = Sandbox::new(self.bare_spec(record, self.level(record, None).await?));
        session.stop().await.map_err(|error| self.0.masked(error))
    }

    /// All of them, newest first. `None` stands for one whose record cannot be read.
    pub(crate) async fn list(self) -> Result<Vec<Option<SandboxInfo>>, Error> {
        let rows = self.0.store().await?.sandboxes(None).await?.into_iter();
        let warn = |error: &Error| tracing::warn!("a sandbox is left out: {error}");
        Ok(rows.map(|row| self.info(row).inspect_err(warn).ok()).collect())
    }

    /// Checks one layer of a sandbox's environment.
    pub(crate) fn check_env(self, pairs: Vec<(String, String)>) -> Result<Environment, Error> {
        if let Some((name, _)) = pairs.iter().find(|(name, value)| self.0.holds_secret(name, value)) {
            let message = format!(
                "the variable {name:.64} holds one of the host's own secrets, which never enter a sandbox; \
                 declare a credential in config.toml, and grant it with `credential`"
            );
            return Err(invalid(message).option("credential"));
        }
        Environment::new(pairs)
    }

    /// What one use of a sandbox is made from. `env` is all of the user's layers, merged.
    pub(crate) fn spec(
        self,
        record: &SandboxRecord,
        level: SandboxLevel,
        env: Environment,
        gateway: Option<Arc<Gateway>>,
    ) -> Spec {
        let settings = &self.0.settings;
        Spec {
            location: self.place(record).map_or(Location::Host, Location::Place),
            level,
            refuses_commands: level == SandboxLevel::None && settings.base.confined && record.place.is_none(),
            workspace: record.workspace.clone(),
            private: self.private_folder(record.id),
            protected: settings.protected(),
            host: settings.variables.clone(),
            shared_machine: (settings.shares_machine && record.place.is_none()).then(|| self.inherited()),
            keeps_jobs: self.keeps_jobs(record),
            cache: Some(settings.cache.clone()),
            env,
            metadata: vec![("TURNHOST_SANDBOX_ID", record.id.to_string())],
            allowances: settings.allowances.clone(),
            egress: gateway.map(|gateway| gateway as Arc<dyn Egress>),
            preexisting: !record.owned,
            is_read_only: false,
            deadline: None,
            word_hint: self.0.word_hint,
            warnings: None,
        }
    }

    /// A spec with no variables of the user's and no network, for the host's own work in a sandbox.
    pub(crate) fn bare_spec(self, record: &SandboxRecord, level: SandboxLevel) -> Spec {
        self.spec(record, level, Environment::default(), None)
    }

    /// Whether a session's background jobs outlive it.
    pub(crate) fn keeps_jobs(self, record: &SandboxRecord) -> bool {
        record.place.as_ref().map_or(self.0.settings.shares_machine, |place| place.keeps_jobs)
    }

    /// The host's variables, without its settings and its secrets.
    fn inherited(self) -> BTreeMap<String, String> {
        let is_passed = |(name, value): &(&str, &str)| {
            !name.starts_with("TURNHOST_")
                && !["PWD", "OLDPWD"].contains(name)
                && self.0.mask().count(value.as_bytes()) == 0
        };
        let passed = self.0.settings.variables.pairs().filter(is_passed);
        passed.map(|(name, value)| (name.into(), value.into())).collect()
    }

    /// What will not work in this sandbox, each with what to set.
    pub(crate) async fn warnings(self, record: &SandboxRecord, level: SandboxLevel) -> Vec<String> {
        sandbox::warnings(self.bare_spec(record, level)).await
    }

    pub(super) fn private_folder(self, id: SandboxId) -> PathBuf {
        self.0.settings.namespace().join("sandboxes").join(id.to_string())
    }

    fn check_workspace(self, folder: &Path) -> Result<PathBuf, Error> {
        let settings = &self.0.settings;
        let folder = sandbox::check_workspace(folder, &settings.protected(), &settings.workspace_root)?;
        check_utf8(&folder)?;
        let mut mcp_files = settings.mcp_file.iter().chain(&settings.other_mcp_files);
        mcp_files.try_for_each(|file| file.check_writable(&folder))?;
        Ok(folder)
    }

    /// Checks what the settings give to every sandbox.
    fn check_settings(self) -> Result<(), Error> {
        self.check_env(self.0.settings.env.pairs().collect())?;
        if let Some(file) = &self.0.settings.mcp_file {
            let made = [&self.0.settings.workspace_root, &self.0.settings.namespace()]
                .map(|path| crate::paths::real(path));
            made.iter().try_for_each(|folder| file.check_writable(folder))?;
        }
        for folder in &self.0.settings.allowances.writable {
            let wrong = |error| Error::new(ErrorCode::InvalidSettings, format!("sandbox.writable: {error}"));
            self.check_workspace(folder).map_err(wrong)?;
        }
        Ok(())
    }
}

pub(crate) fn sandbox_busy(sandbox: SandboxId, holder: RunId) -> Error {
    let message =
        format!("sandbox {sandbox} is held by the unfinished run {holder}; let that finish, or cancel it");
    Error::new(ErrorCode::SandboxBusy, message).remedy(Remedy::Cancel { run: holder })
}
