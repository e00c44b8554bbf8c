//! Contents in the store. A blob is named by the SHA-256 of its content, and its first byte says how it holds that.

use std::{collections::HashSet, io::Read, mem, sync::Arc};

use flate2::{Compress, Compression, FlushCompress, Status, read::ZlibDecoder};
use sha2::{Digest, Sha256};
use turnhost_checkpoints::{Blob, Hash, NewSnapshot, Owner, Store, WorkspaceState};
use turnhost_contracts::{Error, ErrorCode};
use turnhost_executor::tree::CHUNK_BYTES;

use super::{damaged, work_on};

const PLAIN: u8 = 0;
const ZLIB: u8 = 1;
const CHUNKS: u8 = 2;

/// Less is not worth compressing.
const COMPRESSED_BYTES_MIN: usize = 600;
/// What one request to the store carries, so that other runs' commits do not wait long behind it.
const BATCH_BYTES: usize = 2 * CHUNK_BYTES;
const BATCH_HASHES: usize = 2048;
/// How often a snapshot tries to be listed while sweeps keep beginning.
const LISTING_TRIES: usize = 8;

pub(super) enum Content {
    /// At most [`CHUNK_BYTES`].
    Bytes(Vec<u8>),
    /// For more: the blobs that hold [`CHUNK_BYTES`] each, and the rest. So what is appended to a file is all that it costs.
    Chunks(Vec<Hash>),
}

pub(super) fn hash_of(bytes: &[u8]) -> Hash {
    Hash(Sha256::digest(bytes).into())
}

impl Content {
    fn bytes(&self) -> usize {
        match self {
            Self::Bytes(bytes) => bytes.len(),
            Self::Chunks(hashes) => size_of_val(&hashes[..]),
        }
    }

    fn pack(&self, compressor: &mut Option<Compress>) -> Vec<u8> {
        let bytes = match self {
            Self::Chunks(hashes) => {
                return [CHUNKS].into_iter().chain(hashes.iter().flat_map(|hash| hash.0)).collect();
            }
            Self::Bytes(bytes) => bytes,
        };
        if bytes.len() >= COMPRESSED_BYTES_MIN {
            let compressor = compressor.get_or_insert_with(|| Compress::new(Compression::fast(), true));
            let mut data = Vec::with_capacity(bytes.len());
            data.push(ZLIB);
            let has_fitted = compressor.compress_vec(bytes, &mut data, FlushCompress::Finish);
            compressor.reset();
            if matches!(has_fitted, Ok(Status::StreamEnd)) {
                return data;
            }
        }
        [&[PLAIN][..], bytes].concat()
    }

    pub(super) fn unpack(Blob { hash, data }: Blob) -> Result<Self, Error> {
        let mut bytes = Vec::new();
        match data.split_first() {
            Some((&PLAIN, rest)) => bytes.extend(rest),
            Some((&ZLIB, rest)) => {
                _ = ZlibDecoder::new(rest).take(CHUNK_BYTES as u64).read_to_end(&mut bytes)
            }
            Some((&CHUNKS, rest)) => {
                return Ok(Self::Chunks(rest.as_chunks().0.iter().copied().map(Hash).collect()));
            }
            _ => return Err(damaged("is of no known kind", &hash.0)),
        }
        if hash_of(&bytes) != hash {
            return Err(damaged("does not match its hash", &hash.0));
        }
        Ok(Self::Bytes(bytes))
    }
}

async fn load(store: &dyn Store, hash: Hash) -> Result<Content, Error> {
    Content::unpack(store.blobs(vec![hash]).await?.pop().ok_or_else(|| damaged("is missing", &hash.0))?)
}

/// The blobs beside its own that the content with this hash needs, if it is stored.
pub(super) async fn chunks_of(store: &dyn Store, hash: Hash) -> Result<Option<Vec<Hash>>, Error> {
    Ok(match store.blobs(vec![hash]).await?.pop().map(Content::unpack) {
        Some(Ok(Content::Chunks(chunks))) => Some(chunks),
        _ => None,
    })
}

/// The chunk at `offset` of the content with this hash.
pub(super) async fn read_chunk(store: &dyn Store, hash: Hash, offset: u64) -> Result<Vec<u8>, Error> {
    let chunk = match load(store, hash).await? {
        Content::Bytes(bytes) if offset == 0 => return Ok(bytes),
        Content::Bytes(_) => None,
        Content::Chunks(chunks) => chunks.get(offset as usize / CHUNK_BYTES).copied(),
    };
    match load(store, chunk.ok_or_else(|| damaged("is too short", &hash.0))?).await? {
        Content::Bytes(bytes) => Ok(bytes),
        Content::Chunks(_) => Err(damaged("has a chunk that is none", &hash.0)),
    }
}

/// All of a file's content.
pub(super) async fn read(store: &dyn Store, hash: Hash, size: u64) -> Result<Vec<u8>, Error> {
    let mut content = Vec::new();
    for offset in (0..size).step_by(CHUNK_BYTES) {
        content.append(&mut read_chunk(store, hash, offset).await?);
    }
    if content.len() as u64 != size || size > CHUNK_BYTES as u64 && hash_of(&content) != hash {
        return Err(damaged("does not match its hash", &hash.0));
    }
    Ok(content)
}

/// Adds the blobs of one snapshot after another, in the way that keeps them safe from sweeps.
pub(super) struct Writer {
    pub(super) store: Arc<dyn Store>,
    sweeps: i64,
    /// Every blob that has been added or found for the next snapshot.
    needed: Vec<Hash>,
    unsent: Vec<(Hash, Content)>,
    unsent_bytes: usize,
}

impl Writer {
    pub(super) fn new(store: Arc<dyn Store>) -> Self {
        Self { store, sweeps: 0, needed: Vec::new(), unsent: Vec::new(), unsent_bytes: 0 }
    }

    /// Forgets what has not been listed.
    pub(super) async fn restart(&mut self) -> Result<(), Error> {
        *self = Self { sweeps: self.store.sweeps().await?, ..Self::new(self.store.clone()) };
        Ok(())
    }

    /// Those of `hashes` that must be added.
    pub(super) async fn missing(&mut self, hashes: &[Hash]) -> Result<HashSet<Hash>, Error> {
        let mut missing = HashSet::new();
        for batch in hashes.chunks(BATCH_HASHES) {
            missing.extend(self.store.missing_blobs(batch.to_vec()).await?);
        }
        self.needed.extend(hashes.iter().filter(|hash| !missing.contains(hash)));
        Ok(missing)
    }

    pub(super) async fn add(&mut self, hash: Hash, content: Content) -> Result<(), Error> {
        self.needed.push(hash);
        self.unsent_bytes += content.bytes();
        self.unsent.push((hash, content));
        if self.unsent_bytes >= BATCH_BYTES || self.unsent.len() >= BATCH_HASHES {
            let blobs = self.pack().await?;
            self.store.add_blobs(blobs, None).await?;
        }
        Ok(())
    }

    /// Lists the snapshot that these blobs were for. After a `conflict` it must be taken afresh.
    pub(super) async fn list(
        &mut self,
        owner: Owner,
        state: WorkspaceState,
        replaces: Option<i64>,
    ) -> Result<(), Error> {
        let mut blobs = self.pack().await?;
        for _ in 0..LISTING_TRIES {
            let snapshot = NewSnapshot { owner, state, sweeps: self.sweeps, replaces };
            if self.store.add_blobs(mem::take(&mut blobs), Some(snapshot)).await? {
                self.needed = Vec::new();
                return Ok(());
            }
            self.sweeps = self.store.sweeps().await?;
            if self.sweeps == snapshot.sweeps {
                return Err(match owner.run {
                    Some(_) => Error::new(ErrorCode::LeaseLost, "this host no longer drives the run"),
                    None => Error::new(
                        ErrorCode::SandboxBusy,
                        "another host has worked in the workspace meanwhile, and its files count; try again",
                    ),
                });
            }
            let needed = mem::take(&mut self.needed);
            if !self.missing(&needed).await?.is_empty() {
                break;
            }
        }
        Err(Error::new(ErrorCode::Conflict, "`gc` removed blobs while they were being stored"))
    }

    async fn pack(&mut self) -> Result<Vec<Blob>, Error> {
        let mut unsent = mem::take(&mut self.unsent);
        work_on(mem::take(&mut self.unsent_bytes) / 1024, move || {
            unsent.sort_unstable_by_key(|(hash, _)| *hash);
            unsent.dedup_by_key(|(hash, _)| *hash);
            let mut compressor = None;
            unsent
                .iter()
                .map(|(hash, content)| Blob { hash: *hash, data: content.pack(&mut compressor) })
                .collect()
        })
        .await
    }
}
