//! One suite for every store. Each scenario runs on SQLite, and on a real PostgreSQL.

mod call_claims;
mod deliveries;
mod journal;
mod queue;
mod search;
mod snapshots;

use std::{sync::Arc, time::Duration};

use turnhost::{RunId, RunStatus, SandboxId, ThreadId};
use turnhost_checkpoints::{
    Commit, Committed, Created, Hash, Lease, NewRun, PostgresAddress, PostgresStore, Row, RunFilter, RunRow,
    RunSearch, RunSecret, SandboxRow, SigningKey, SqliteStore, Store, Transition, random,
};

use crate::support::postgres::Postgres;

macro_rules! on_every_store {
    ($($module:ident::$scenario:ident,)+) => {
        mod sqlite {
            $(#[tokio::test]
            async fn $scenario() {
                super::$module::$scenario(super::Location::Folder(tempfile::tempdir().unwrap())).await;
            })+
        }

        mod postgres {
            $(#[tokio::test]
            #[ignore = "needs TEST_POSTGRES_BIN, which tests/run sets"]
            async fn $scenario() {
                let profile = format!("p-{}", getrandom::u64().unwrap());
                super::$module::$scenario(super::Location::Schema(super::Postgres::shared(), profile)).await;
            })+
        }
    };
}

on_every_store! {
    call_claims::of_rival_claims_on_a_call_exactly_one_is_stored,
    call_claims::an_expired_claim_leaves_its_call_unknown_unless_it_is_safe_to_replay,
    journal::records_come_back_exactly_and_in_bounded_pages,
    journal::a_checkpoint_replaces_only_the_one_that_it_names,
    journal::of_rival_runs_exactly_one_is_stored,
    journal::runs_are_listed_and_found,
    journal::mail_is_taken_once_and_holds_up_a_stop,
    journal::no_mail_is_accepted_and_then_missed_by_a_stop,
    journal::only_a_finished_old_thread_is_removed,
    journal::a_sandbox_has_one_holder_and_stops_only_when_free,
    search::every_mix_of_conditions_gives_the_runs_that_meet_them_all_page_by_page,
    search::a_word_is_found_in_any_case_and_script_but_not_by_a_part,
    search::a_search_walks_only_indexes_and_costs_the_same_in_a_store_twenty_times_as_large,
    deliveries::a_delivery_is_stored_only_with_its_records_and_outlasts_its_run,
    deliveries::hosts_share_the_deliveries_and_one_is_due_again_until_it_is_removed,
    snapshots::a_sweep_spares_what_a_writer_has_used_since_it_began,
    snapshots::a_snapshot_is_listed_under_a_lease_and_kept_for_its_run_or_its_workspace,
    queue::one_host_drives_and_an_ended_lease_writes_nothing,
    queue::the_runs_of_a_host_that_has_gone_are_due_at_once,
    queue::hosts_share_the_queue_and_no_run_is_taken_twice,
    queue::the_queue_is_bounded_ordered_and_split_by_lane,
    queue::a_parked_run_is_due_when_what_it_waits_for_has_come,
    queue::a_run_that_is_let_go_is_due_only_after_a_pause,
    queue::a_run_that_keeps_killing_its_host_keeps_its_pause,
    queue::a_claim_that_nobody_waits_for_holds_nothing,
}

const LANE: &str = "rust:process";

/// Where a store is.
enum Location {
    Folder(tempfile::TempDir),
    Schema(Arc<Postgres>, String),
}

impl Location {
    /// Opens the store as one more host.
    async fn open(&self) -> Arc<dyn Store> {
        match self {
            Self::Folder(folder) => Arc::new(SqliteStore::open(folder.path()).unwrap()),
            Self::Schema(server, profile) => {
                let address = PostgresAddress::parse(&server.url("postgres"), None).unwrap();
                let (key, lease) = (SigningKey::from_seed([1; 32]).public(), Duration::from_secs(600));
                Arc::new(PostgresStore::open(&address, profile, &key, lease).await.unwrap())
            }
        }
    }

    /// Runs statements behind the store's back. PostgreSQL gives their output.
    fn execute(&self, statements: &str) -> String {
        match self {
            Self::Folder(folder) => {
                rusqlite::Connection::open(folder.path().join("store.db"))
                    .unwrap()
                    .execute_batch(statements)
                    .unwrap();
                String::new()
            }
            Self::Schema(server, profile) => {
                server.sql("postgres", &format!("SET search_path = \"turnhost_{profile}\"; {statements}"))
            }
        }
    }

    fn count(&self, query: &str) -> i64 {
        let Self::Folder(folder) = self else { return self.execute(query).parse().unwrap() };
        let db = rusqlite::Connection::open(folder.path().join("store.db")).unwrap();
        db.query_one(query, [], |row| row.get(0)).unwrap()
    }
}

fn record(seq: u64, content: Option<&str>) -> Row {
    Row {
        seq,
        body: format!("{{ \"seq\":{seq} }}"),
        hash: Hash(random()),
        content: content.map(str::to_owned),
    }
}

fn sandbox() -> SandboxRow {
    let (id, kind, body) = (SandboxId::from_random(random()), "linux".to_owned(), "{}".to_owned());
    SandboxRow { id, kind, body, stopped: false, holder: None, created: 1, used: 1 }
}

/// A run of one record, in a new thread and sandbox.
fn new_run(status: RunStatus, created: u64) -> NewRun {
    let sandbox = sandbox();
    let row = RunRow {
        id: RunId::from_random(random()),
        thread: ThreadId::from_random(random()),
        turn: 0,
        sandbox: sandbox.id,
        status,
        head: 1,
        opened: 1,
        secret: RunSecret::new(random()),
        private: "{}".to_owned(),
        idempotency: None,
        options: None,
        refusal: None,
        created,
        updated: created,
    };
    NewRun {
        row,
        sandbox: Some(sandbox),
        lane: LANE.to_owned(),
        queue_max: None,
        rows: vec![record(1, None)],
        deliveries: Vec::new(),
    }
}

async fn add(store: &dyn Store, new: NewRun) -> Lease {
    let Created::Yes(lease) = store.create(new).await.unwrap() else { panic!("the run was refused") };
    lease
}

async fn start(store: &dyn Store) -> Lease {
    add(store, new_run(RunStatus::Running, 1)).await
}

async fn row(store: &dyn Store, run: RunId) -> RunRow {
    store.runs(RunFilter::Id(run)).await.unwrap().remove(0)
}

async fn change(store: &dyn Store, lease: &Lease, transition: Transition) {
    let commit = Commit { transition: Some(transition), sync: true, ..Commit::default() };
    assert_eq!(store.commit(lease, commit).await, Ok(Committed::Yes));
}

async fn eventually(what: &str, is_so: impl AsyncFn() -> bool) {
    let wait = async {
        while !is_so().await {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(60), wait)
        .await
        .unwrap_or_else(|_| panic!("it never happened that {what}"));
}
