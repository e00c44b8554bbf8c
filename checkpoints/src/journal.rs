//! The journal: versioned JSON records in a SHA-256 chain, which covers content through salted digests.

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use turnhost_contracts::{
    Error, ErrorCode, RunId,
    record::{Content, Millis, Record},
};

use crate::{
    RunFilter, RunRow, RunSecret, Store, Versioned, damaged,
    store::{PAGE_BYTES_MAX, PAGE_ROWS_MAX},
    too_new,
};

const RECORD_VERSION: u32 = 1;

/// A SHA-256 digest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Hash(#[serde(with = "hex")] pub [u8; 32]);

impl Hash {
    /// The digest of `first` followed by `second`.
    pub fn of(first: &[u8], second: &str) -> Self {
        Self(Sha256::new().chain_update(first).chain_update(second).finalize().into())
    }

    /// What the first record of `run` is chained to.
    pub fn genesis(run: RunId) -> Self {
        Self::of(b"turnhost-journal-1:", &run.to_string())
    }
}

/// A record with its sequence number, its time and its content.
#[derive(Clone, Debug, PartialEq)]
pub struct Entry {
    /// Its sequence number in the run, from 1.
    pub seq: u64,
    /// When it was recorded.
    pub at: Millis,
    /// What happened.
    pub record: Record,
    /// The text that goes with it.
    pub content: Option<Content>,
}

/// An entry as it is stored.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Row {
    /// Its sequence number in the run, from 1.
    pub seq: u64,
    /// The record as JSON.
    pub body: String,
    /// The digest of the previous row's hash and this body.
    pub hash: Hash,
    /// The content as JSON.
    pub content: Option<String>,
}

impl Row {
    /// What it counts towards the size of a page.
    pub(crate) fn bytes(&self) -> usize {
        self.body.len() + self.content.as_ref().map_or(0, String::len)
    }
}

#[derive(Serialize, Deserialize)]
struct Body<R> {
    v: u32,
    seq: u64,
    at: Millis,
    #[serde(flatten)]
    record: R,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    content: Option<Hash>,
}

/// The end of one run's chain.
#[derive(Clone, Debug)]
pub struct Chain {
    run: RunId,
    secret: RunSecret,
    seq: u64,
    hash: Hash,
}

impl Chain {
    /// The chain of a run with no records.
    pub fn new(run: RunId, secret: RunSecret) -> Self {
        Self { run, secret, seq: 0, hash: Hash::genesis(run) }
    }

    /// The sequence number of the last record.
    pub fn seq(&self) -> u64 {
        self.seq
    }

    /// Extends the chain with `entry`, which must be the next one.
    pub fn append(&mut self, entry: &Entry) -> Row {
        debug_assert_eq!(entry.seq, self.seq + 1);
        let content = entry.content.as_ref().map(to_json);
        let digest = content.as_deref().map(|content| self.digest(entry.seq, content));
        let body =
            Body { v: RECORD_VERSION, seq: entry.seq, at: entry.at, record: &entry.record, content: digest };
        let body = to_json(&body);
        self.seq = entry.seq;
        self.hash = Hash::of(&self.hash.0, &body);
        Row { seq: self.seq, body, hash: self.hash, content }
    }

    /// Checks that `row` is the next one and is valid, and extends the chain with it.
    pub fn follow(&mut self, row: &Row) -> Result<Entry, Error> {
        let seq = self.seq + 1;
        let name = || format!("record {seq} of run {}", self.run);
        let fault = |problem: &str| damaged(format!("{} {problem}", name()));
        if row.seq != seq {
            return Err(fault("is missing"));
        }
        if Hash::of(&self.hash.0, &row.body) != row.hash {
            return Err(fault("does not match its hash"));
        }
        let body = match serde_json::from_str::<Body<Record>>(&row.body) {
            Ok(body) if body.v == RECORD_VERSION && body.seq == seq => body,
            parsed => {
                return Err(match serde_json::from_str(&row.body) {
                    Ok(Versioned { v }) if v > RECORD_VERSION => too_new(name(), v, RECORD_VERSION),
                    Ok(_) if parsed.is_err() => not_understood(name()),
                    _ => fault("is not a record"),
                });
            }
        };
        if row.content.as_deref().map(|content| self.digest(seq, content)) != body.content {
            return Err(fault("has content that does not match its digest"));
        }
        let content =
            row.content.as_deref().map(|json| parse_content(json).ok_or_else(|| not_understood(name())));
        let content = content.transpose()?;
        self.seq = seq;
        self.hash = row.hash;
        Ok(Entry { seq, at: body.at, record: body.record, content })
    }

    fn digest(&self, seq: u64, content: &str) -> Hash {
        Hash::of(&self.secret.salt(seq), content)
    }
}

/// Reads a record's content from its stored form.
#[inline(never)] // The parser is large, and each crate would get a copy.
pub fn parse_content(json: &str) -> Option<Content> {
    serde_json::from_str(json).ok()
}

/// The hash is valid but parsing failed, so a newer version wrote the record.
fn not_understood(record: String) -> Error {
    let message = format!(
        "{record} is whole, and was written by a newer turnhost. It was left untouched; upgrade turnhost"
    );
    Error::new(ErrorCode::FormatTooNew, message)
}

pub(crate) fn to_json(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("records have text keys, and paths are checked to be UTF-8")
}

/// Verifies records `after + 1..=until` of `run` a page at a time, passes each to `visit`, and returns the
/// chain as it stands after them.
pub async fn read_journal(
    store: &dyn Store,
    run: &RunRow,
    after: u64,
    until: u64,
    mut visit: impl FnMut(Entry, Row) + Send,
) -> Result<Chain, Error> {
    let mut chain = Chain::new(run.id, run.secret.clone());
    let missing = |seq| damaged(format!("record {seq} of run {} is missing", run.id));
    // Row `after` gives the hash to start from, and a row beyond the index's head shows damage. Reading both with
    // the rest makes a short range one query.
    let last = (until + u64::from(until == run.head)).max(after);
    let mut next = after.max(1);
    let mut may_have_more = true;
    let mut is_longer = false;
    while may_have_more && next <= last {
        let page = store.rows(run.id, next, last).await?;
        may_have_more =
            page.len() >= PAGE_ROWS_MAX || page.iter().map(Row::bytes).sum::<usize>() >= PAGE_BYTES_MAX;
        for row in page {
            if next == after {
                if row.seq != after {
                    return Err(missing(after));
                }
                chain.seq = after;
                chain.hash = row.hash;
            } else if next <= until {
                visit(chain.follow(&row)?, row);
            } else {
                is_longer = true;
            }
            next += 1;
        }
    }
    if next <= until.max(after) {
        return Err(missing(next));
    }
    // Records beyond the index's last are new ones only if the index has moved on too.
    if is_longer && store.runs(RunFilter::Id(run.id)).await?.iter().any(|now| now.head == until) {
        return Err(damaged(format!("the index of run {} ends before its journal", run.id)));
    }
    Ok(chain)
}
