//! The index by which runs are found, which is the same on every store.
//!
//! A run has terms: its thread, its idempotency key, each label, and each word of its prompt. The table `terms` pairs
//! them with the run's number, so "the newest run at or below this number that has the term" is one step in a tree.
//! A search is made of such steps alone, and its cost does not follow the number of runs.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::RangeInclusive,
};

use serde::Deserialize;
use turnhost_contracts::{
    ParkReason, RunId, RunStatus,
    record::{Content, Source},
};

use crate::{Hash, NewRun};

/// The different words of a prompt that its run is found by. Each costs a write when the run is stored.
const PROMPT_WORDS_MAX: usize = 1024;

/// Thai and Lao; Myanmar; Khmer; kana; and Han, in three ranges.
const SCRIPTS_WITHOUT_SPACES: [RangeInclusive<char>; 7] = [
    '\u{0e00}'..='\u{0eff}',
    '\u{1000}'..='\u{109f}',
    '\u{1780}'..='\u{17ff}',
    '\u{3040}'..='\u{30ff}',
    '\u{3400}'..='\u{9fff}',
    '\u{f900}'..='\u{faff}',
    '\u{20000}'..='\u{3ffff}',
];

/// Something that a run is found by, as 64 bits of a digest. Terms are stored, so their digests never change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Term(pub i64);

impl Term {
    /// The run is in the thread with this id.
    pub fn thread(id: &str) -> Self {
        Self::of("thread:", id)
    }

    /// The run was started with this idempotency key.
    pub fn key(key: &str) -> Self {
        Self::of("key:", key)
    }

    /// The run has this label.
    pub fn label(key: &str, value: &str) -> Self {
        Self::of("label:", &format!("{key}={value}"))
    }

    /// The run's prompt has each word of `text`, in any letter case.
    pub fn words(text: &str) -> impl Iterator<Item = Self> {
        words(text).map(|word| Self::of("word:", &word.to_lowercase()))
    }

    fn of(kind: &str, text: &str) -> Self {
        let [a, b, c, d, e, f, g, h, ..] = Hash::of(kind.as_bytes(), text).0;
        Self(i64::from_be_bytes([a, b, c, d, e, f, g, h]))
    }
}

/// A word is a run of letters and digits, or one character of a script that puts no spaces between words.
fn words(text: &str) -> impl Iterator<Item = &str> {
    let stands_alone = |letter: char| {
        !letter.is_ascii() && SCRIPTS_WITHOUT_SPACES.iter().any(|range| range.contains(&letter))
    };
    let mut rest = text;
    std::iter::from_fn(move || {
        rest = rest.trim_start_matches(|letter: char| !letter.is_alphanumeric());
        let first = rest.chars().next()?;
        let end = rest.find(|letter: char| !letter.is_alphanumeric() || stands_alone(letter));
        let (word, after) = rest.split_at(end.unwrap_or(rest.len()).max(first.len_utf8()));
        rest = after;
        Some(word)
    })
}

/// What the index holds for one run. It is gathered from stored rows, so that new runs and an upgrade share the code.
#[derive(Default)]
pub(crate) struct IndexEntry {
    names: BTreeSet<Term>,
    words: BTreeSet<Term>,
    /// Why the run parked, according to the latest `run.stopped` that was read.
    pub(crate) reason: Option<String>,
}

/// The parts of a record that the index needs.
#[derive(Deserialize)]
struct Indexed {
    setup: Option<IndexedSetup>,
    source: Option<Source>,
    stop: Option<IndexedStop>,
}

#[derive(Deserialize)]
struct IndexedSetup {
    #[serde(default)]
    labels: BTreeMap<String, String>,
}

#[derive(Deserialize)]
struct IndexedStop {
    reason: Option<String>,
}

impl IndexEntry {
    /// An SQL condition that holds for the journal's rows whose content [`Self::read`] needs.
    pub(crate) const IS_PROMPT: &str = r#"body LIKE '%"source":"prompt"%'"#;

    pub(crate) fn new(thread: &str, key: Option<&str>) -> Self {
        Self {
            names: key.map(Term::key).into_iter().chain([Term::thread(thread)]).collect(),
            ..Self::default()
        }
    }

    pub(crate) fn of(new: &NewRun) -> Self {
        let key = new.row.idempotency.as_ref().map(|named| named.key.as_str());
        let mut entry = Self::new(&new.row.thread.to_string(), key);
        new.rows.iter().for_each(|row| entry.read(&row.body, row.content.as_deref()));
        entry
    }

    /// Takes a row of the run's journal. A damaged one adds nothing, and so keeps no store from its upgrade.
    pub(crate) fn read(&mut self, body: &str, content: Option<&str>) {
        let Ok(Indexed { setup, source, stop }) = serde_json::from_str(body) else { return };
        let labels = setup.iter().flat_map(|setup| &setup.labels);
        self.names.extend(labels.map(|(key, value)| Term::label(key, value)));
        if let Some(stop) = stop {
            self.reason = stop.reason;
        }
        if source == Some(Source::Prompt)
            && let Some(Content::Message(prompt)) = content.and_then(crate::parse_content)
        {
            for word in Term::words(prompt.text()) {
                if self.words.len() == PROMPT_WORDS_MAX {
                    break;
                }
                self.words.insert(word);
            }
        }
    }

    pub(crate) fn terms(&self) -> Vec<i64> {
        self.names.union(&self.words).map(|term| term.0).collect()
    }
}

/// Selects a page of the runs that meet every condition.
#[derive(Clone, Debug, Default)]
pub struct RunSearch {
    /// Only those with this status.
    pub status: Option<RunStatus>,
    /// Only those that are parked for this reason.
    pub reason: Option<ParkReason>,
    /// Only those that have all of these.
    pub terms: BTreeSet<Term>,
    /// Only those that started before this one.
    pub before: Option<RunId>,
    /// At most this many.
    pub limit: u32,
}

/// The SQL of one store.
#[derive(Clone, Copy, Debug)]
pub enum Dialect {
    /// SQLite's.
    Sqlite,
    /// PostgreSQL's.
    Postgres,
}

impl RunSearch {
    /// What follows `FROM runs WHERE`. Its parameters are the id `before` or null, the limit, and then each term.
    ///
    /// With terms it is a leapfrog join. Each condition gives its newest run at or below the number that is tried. If
    /// all give that number, the run matches, and otherwise the lowest is tried next. So the rarest condition sets the
    /// pace, with no need for a planner to know which that is.
    pub fn condition(&self, dialect: Dialect) -> String {
        let (mark, least, among, end) = match dialect {
            Dialect::Sqlite => ('?', "min", "IN (", ")"),
            Dialect::Postgres => ('$', "least", "= ANY (ARRAY(", "))"),
        };
        // A statement for each status and reason, since one plan cannot suit both a rare value and a common one.
        let state = match (self.status, self.reason) {
            (None, None) => "true".to_owned(),
            (Some(status), None) => format!("status = '{status}'"),
            (None | Some(RunStatus::Parked), Some(reason)) => {
                format!("status = 'parked' AND reason = '{reason}'")
            }
            (Some(_), Some(_)) => "false".to_owned(),
        };
        let before = format!(
            "CASE WHEN CAST({mark}1 AS text) IS NULL THEN {} ELSE (SELECT number FROM runs WHERE id = {mark}1) END",
            i64::MAX
        );
        if self.terms.is_empty() {
            return format!("{state} AND number < {before} ORDER BY number DESC LIMIT {mark}2");
        }
        let next = "CASE WHEN reached = tried THEN tried - 1 ELSE reached END";
        let newest = |column: &str, table: &str, condition: &str| {
            format!(
                "coalesce((SELECT {column} FROM {table} WHERE {condition} AND {column} <= {next}
                           ORDER BY {column} DESC LIMIT 1), 0)"
            )
        };
        let with_term = |index| newest("run", "terms", &format!("term = {mark}{}", index + 3));
        let steps: Vec<_> =
            (0..self.terms.len()).map(with_term).chain([newest("number", "runs", &state)]).collect();
        format!(
            "number {among}
                 WITH RECURSIVE walk (tried, reached, found) AS (
                     SELECT CAST(0 AS bigint), {before} - 1, CAST(0 AS bigint)
                     UNION ALL
                     SELECT {next}, {least}({steps}), found + CAST(reached = tried AS integer)
                     FROM walk WHERE reached > 0 AND found + CAST(reached = tried AS integer) < {mark}2
                 )
                 SELECT tried FROM walk WHERE reached = tried
             {end} ORDER BY number DESC",
            steps = steps.join(", "),
        )
    }
}
