//! Takes snapshots of one workspace, and makes it like one.

use std::{mem, path::PathBuf, sync::Arc};

use futures_util::{StreamExt, stream};
use sha2::{Digest, Sha256};
use turnhost_checkpoints::{Fence, Hash, Owner, Store, WorkspaceState};
use turnhost_contracts::{Error, ErrorCode, record::Snapshot};
use turnhost_executor::{
    item::{Item, Reason, Update},
    tree::{CHUNK_BYTES, TreePath},
};

use super::{
    Changes, Index, Limits, Plan,
    blobs::{Content, Writer, chunks_of, hash_of},
    scan::{Exclusions, unreachable},
    trees, work_on,
};
use crate::{
    process::shortage,
    sandbox::{FileError, Sandbox},
    secret::Mask,
};

const READS_AT_ONCE: usize = 16;
/// So little is added without first asking whether the store has it.
const UNASKED_BLOBS_MAX: usize = 16;
const UNASKED_BYTES_MAX: u64 = 64 * 1024;

/// The workspace that snapshots are taken of.
pub(crate) struct Subject {
    pub(crate) owner: Owner,
    /// As in [`WorkspaceState`].
    pub(crate) copy: i64,
    /// As in [`NewSnapshot`](turnhost_checkpoints::NewSnapshot).
    pub(crate) replaces: Option<i64>,
    pub(crate) limits: Limits,
    /// Where its files' hashes are kept between runs, if that file's folder exists.
    pub(crate) cache: PathBuf,
}

impl Subject {
    pub(super) fn is_users_folder(&self) -> bool {
        self.owner.workspace.is_none()
    }
}

/// [`Snapshotter::scan`] brings the index up to date and stores new contents, and [`Snapshotter::save`] then makes a
/// snapshot of it. After an error, or a future that was dropped, the next scan begins afresh.
pub(crate) struct Snapshotter {
    pub(super) subject: Subject,
    exclusions: Exclusions,
    writer: Writer,
    index: Index,
    /// Whether the index holds what the executor last reported, and the writer has all of its blobs.
    is_in_step: bool,
    /// The last snapshot that has been listed since the index was begun.
    saved: Option<Snapshot>,
}

impl Snapshotter {
    pub(crate) fn new(store: Arc<dyn Store>, mask: Mask, subject: Subject) -> Self {
        Self {
            subject,
            exclusions: Exclusions { mask, ..Exclusions::default() },
            writer: Writer::new(store),
            index: Index::default(),
            is_in_step: false,
            saved: None,
        }
    }

    /// Has its snapshots kept for this run from now on.
    pub(crate) fn work_for(&mut self, run: Fence) {
        self.subject.owner.run = Some(run);
    }

    /// Leaves out what held a secret in `snapshot`, since this process may not have been given that secret.
    pub(crate) async fn withhold_secrets_of(&mut self, snapshot: Snapshot) -> Result<(), Error> {
        let left_out = trees::load(self.store(), snapshot.left_out).await?;
        let secrets = left_out.into_iter().filter(|(_, item)| *item == Item::LeftOut(Reason::Secret));
        Arc::make_mut(&mut self.exclusions.secrets).extend(secrets.map(|(path, _)| path));
        Ok(())
    }

    /// What would make the workspace like `snapshot`, as of the last scan.
    pub(crate) async fn changes_to(&self, snapshot: Snapshot) -> Result<Changes, Error> {
        Ok(self.index.changes_to(&Index::load(self.store(), snapshot).await?))
    }

    pub(crate) fn index(&self) -> &Index {
        &self.index
    }

    pub(super) fn store(&self) -> &dyn Store {
        &*self.writer.store
    }

    /// Takes a snapshot, looking at all files or `only` at these. If it has gone on from its last one, it gives what has
    /// changed since.
    pub(crate) async fn take(
        &mut self,
        sandbox: &Sandbox,
        mut only: Option<Vec<String>>,
    ) -> Result<(Snapshot, Option<Changes>), Error> {
        let (mut may_repeat, mut has_warned) = (true, false);
        loop {
            let was_in_step = self.is_in_step;
            let attempt = async {
                let changes = self.scan(sandbox, only.take()).await?;
                Ok::<_, Error>((self.save().await?, changes))
            };
            let error = match attempt.await {
                Ok(taken) => {
                    sandbox.note_snapshot(taken.0);
                    return Ok(taken);
                }
                Err(error) => error,
            };
            match error.code {
                _ if shortage::is_shortage(&error) => {
                    if !mem::replace(&mut has_warned, true) {
                        shortage::warn("a snapshot", &error);
                    }
                    tokio::time::sleep(shortage::PAUSE_MAX).await;
                }
                // The session may have a new executor, which knows of no earlier scan.
                ErrorCode::SandboxUnavailable if was_in_step => {}
                ErrorCode::Conflict if mem::take(&mut may_repeat) => {}
                ErrorCode::LimitExceeded if !self.subject.is_users_folder() => {
                    self.list(None).await?;
                    return Err(error);
                }
                _ => return Err(error),
            }
        }
    }

    pub(crate) async fn scan(
        &mut self,
        sandbox: &Sandbox,
        only: Option<Vec<String>>,
    ) -> Result<Option<Changes>, Error> {
        let Subject { limits, ref cache, .. } = self.subject;
        let goes_on = mem::take(&mut self.is_in_step);
        let answer = if goes_on {
            sandbox.updates(only).await
        } else {
            (self.index, self.saved) = (Index::default(), None);
            self.writer.restart().await?;
            let has_outer_rules = self.subject.is_users_folder();
            let filter =
                sandbox.complete_filter(limits.filter(), has_outer_rules).await.map_err(unreachable)?;
            self.exclusions.git_folder.clone_from(&filter.git_folder);
            sandbox.watch(filter, Some(cache.clone())).await
        };
        let mut updates = limits.read(answer, self.exclusions.clone()).await?;
        self.store_contents(sandbox, &mut updates).await?;
        let changes = self
            .with_index(updates.len(), move |index| {
                if goes_on {
                    return Some(index.update(updates));
                }
                updates.into_iter().for_each(|(path, item)| index.set(&path, item));
                None
            })
            .await?;
        limits.check(self.index.len(), self.index.bytes)?;
        self.is_in_step = true;
        Ok(changes)
    }

    pub(crate) async fn save(&mut self) -> Result<Snapshot, Error> {
        let was_in_step = mem::take(&mut self.is_in_step);
        let (snapshot, mut nodes) = self.with_index(self.index.unsealed, Index::seal).await?;
        if nodes.len() > UNASKED_BLOBS_MAX {
            let missing = self.writer.missing(&Vec::from_iter(nodes.iter().map(|(hash, _)| *hash))).await?;
            nodes.retain(|(hash, _)| missing.contains(hash));
        }
        for (hash, bytes) in nodes {
            self.writer.add(hash, Content::Bytes(bytes)).await?;
        }
        if self.saved != Some(snapshot) {
            self.list(Some(snapshot)).await?;
            self.saved = Some(snapshot);
        }
        self.is_in_step = was_in_step;
        Ok(snapshot)
    }

    /// Saves the snapshot that the workspace will have after `changes`, whose contents a listed snapshot has. The
    /// index stays as it is.
    pub(crate) async fn save_expected(&mut self, changes: &Changes) -> Result<Snapshot, Error> {
        changes.0.iter().for_each(|(path, edit)| self.index.set(path, edit.new.clone()));
        let saved = self.save().await;
        changes.0.iter().for_each(|(path, edit)| self.index.set(path, edit.old.clone()));
        saved
    }

    /// Makes the workspace like `snapshot`, apart from what either leaves out.
    pub(crate) async fn restore(&mut self, sandbox: &Sandbox, snapshot: Snapshot) -> Result<(), Error> {
        let wanted = Index::load(self.store(), snapshot).await?;
        // The second time, its ignore files are those of the snapshot.
        for _ in 0..2 {
            self.scan(sandbox, None).await?;
            let plan = Plan::new(self.index.changes_to(&wanted), &self.index, true);
            plan.apply(self.store(), sandbox, &self.index).await?;
            if plan.uncaptured.is_empty() {
                break;
            }
        }
        self.is_in_step = false;
        self.writer.restart().await
    }

    /// Tells the store where the workspace stands. With no snapshot, no other host will restore it.
    pub(crate) async fn list(&mut self, snapshot: Option<Snapshot>) -> Result<(), Error> {
        if snapshot.is_none() {
            self.writer.restart().await?;
        }
        let Subject { owner, copy, replaces, .. } = self.subject;
        self.writer.list(owner, WorkspaceState { copy, snapshot }, replaces).await
    }

    async fn with_index<T: Send + 'static>(
        &mut self,
        items: usize,
        work: impl FnOnce(&mut Index) -> T + Send + 'static,
    ) -> Result<T, Error> {
        let mut index = mem::take(&mut self.index);
        let result;
        (result, self.index) = work_on(items, move || (work(&mut index), index)).await?;
        Ok(result)
    }

    /// Sees to it that the store has each file. One that it lacks is read, and its update becomes what was read.
    async fn store_contents(&mut self, sandbox: &Sandbox, updates: &mut [Update]) -> Result<(), Error> {
        let mut files = Vec::new();
        for (position, (path, item)) in updates.iter().enumerate() {
            if let Some(Item::File { mode, size, hash }) = *item
                && !matches!(self.index.get(path), Some(Item::File { hash: known, .. }) if *known == hash)
            {
                files.push(NewFile { position, path: path.clone(), mode, size, hash: Hash(hash) });
            }
        }
        if files.len() > UNASKED_BLOBS_MAX
            || files.iter().map(|file| file.size).sum::<u64>() > UNASKED_BYTES_MAX
        {
            files = self.unstored(files).await?;
        }
        let read_start = |file: NewFile| async move {
            let start = sandbox.chunk(&file.path, 0).await;
            (file, start)
        };
        let mut started = stream::iter(files).map(read_start).buffered(READS_AT_ONCE);
        while let Some((file, start)) = started.next().await {
            updates[file.position].1 = Some(self.store_file(sandbox, &file, start).await?);
        }
        Ok(())
    }

    async fn unstored(&mut self, mut files: Vec<NewFile>) -> Result<Vec<NewFile>, Error> {
        let mut missing = self.writer.missing(&Vec::from_iter(files.iter().map(|file| file.hash))).await?;
        for file in &files {
            if file.size > CHUNK_BYTES as u64 && !missing.contains(&file.hash) {
                match chunks_of(self.store(), file.hash).await? {
                    Some(chunks) if self.writer.missing(&chunks).await?.is_empty() => {}
                    _ => _ = missing.insert(file.hash),
                }
            }
        }
        files.retain(|file| missing.contains(&file.hash));
        Ok(files)
    }

    /// Reads no further than the file reached when it was scanned. If it has changed since, the next scan says so.
    async fn store_file(
        &mut self,
        sandbox: &Sandbox,
        file: &NewFile,
        mut read: Result<Vec<u8>, FileError>,
    ) -> Result<Item, Error> {
        let (mut whole, mut size, mut chunks) = (Sha256::new(), 0, Vec::new());
        // A chunk waits for the next, in which a secret that it begins would end.
        let mut held: Vec<u8> = Vec::new();
        loop {
            let mut chunk = match read {
                Ok(chunk) => chunk,
                Err(error) if matches!(error, FileError::Lost(_)) || shortage::is_shortage(&error) => {
                    return Err(unreachable(error));
                }
                Err(_) => return Ok(Item::LeftOut(Reason::Unreadable)),
            };
            let mask = &self.exclusions.mask;
            let overlap: &[u8] = &held[held.len().saturating_sub(mask.longest())..];
            if !mask.is_empty() && mask.count(&[overlap, &chunk].concat()) > 0 {
                return Ok(Item::LeftOut(Reason::Secret));
            }
            chunk.truncate((file.size - size) as usize);
            size += chunk.len() as u64;
            whole.update(&chunk);
            let is_last = size == file.size || chunk.len() < CHUNK_BYTES;
            if !chunk.is_empty() {
                let earlier = mem::replace(&mut held, chunk);
                if !earlier.is_empty() {
                    chunks.push(self.store_chunk(earlier).await?);
                }
            }
            if is_last {
                break;
            }
            read = sandbox.chunk(&file.path, size).await;
        }
        let hash = Hash(whole.finalize().into());
        if chunks.is_empty() {
            self.writer.add(hash, Content::Bytes(held)).await?;
        } else {
            chunks.push(self.store_chunk(held).await?);
            self.writer.add(hash, Content::Chunks(chunks)).await?;
        }
        Ok(Item::File { mode: file.mode, size, hash: hash.0 })
    }

    async fn store_chunk(&mut self, chunk: Vec<u8>) -> Result<Hash, Error> {
        let hash = hash_of(&chunk);
        if !self.writer.missing(&[hash]).await?.is_empty() {
            self.writer.add(hash, Content::Bytes(chunk)).await?;
        }
        Ok(hash)
    }
}

/// A file whose content the index does not have at its path.
struct NewFile {
    /// Among the scan's updates.
    position: usize,
    path: TreePath,
    mode: u16,
    size: u64,
    hash: Hash,
}
