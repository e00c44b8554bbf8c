//! Finding runs by their terms, and what that costs.

use rusqlite::{StatementStatus, params_from_iter, types::Value};
use serde_json::json;
use turnhost::{
    ParkReason::{Approval, Budget},
    RunStatus::{Completed, Parked, Queued, Running},
};
use turnhost_checkpoints::{Dialect, Term};

use super::*;

/// A run whose first records are as the host writes them.
fn prompted(prompt: &str, labels: serde_json::Value) -> NewRun {
    let started = Row { body: json!({ "setup": { "labels": labels } }).to_string(), ..record(1, None) };
    let content = json!({ "message": turnhost::Message::user(prompt) }).to_string();
    let prompt = Row { body: json!({ "source": "prompt" }).to_string(), ..record(2, Some(&content)) };
    NewRun { rows: vec![started, prompt], ..new_run(Running, 1) }
}

fn with_words(text: &str) -> RunSearch {
    RunSearch { terms: Term::words(text).collect(), limit: 50, ..RunSearch::default() }
}

async fn found(store: &dyn Store, search: RunSearch) -> Vec<RunId> {
    store.runs(RunFilter::Page(search)).await.unwrap().iter().map(|run| run.id).collect()
}

pub async fn every_mix_of_conditions_gives_the_runs_that_meet_them_all_page_by_page(location: Location) {
    let store = location.open().await;
    let mut runs = Vec::new();
    for index in 0..42 {
        let prompt =
            format!("Task {} {}", ["two", "odd"][index % 2], if index % 3 == 0 { "three" } else { "" });
        let lease = add(&*store, prompted(&prompt, json!({ "team": (index % 7 == 0).to_string() }))).await;
        let (status, reason) =
            [(Parked, Some(Approval)), (Parked, Some(Budget)), (Completed, None)][index % 5 % 3];
        change(&*store, &lease, Transition { reason, ..Transition::new(status, 7) }).await;
        runs.insert(0, (index, lease.run, status, reason));
    }
    // It keeps its reason in the store, and is no longer parked.
    assert!(store.enqueue(runs[1].1, None).await.unwrap());
    assert_eq!(runs[1].3.take(), Some(Approval));
    runs[1].2 = Queued;

    for (words, divisor) in [("", 1), ("task", 1), ("TWO", 2), ("three, two", 6)] {
        for (label, divisor) in [(None, divisor), (Some(Term::label("team", "true")), divisor * 7)] {
            for (status, reason) in
                [(None, None), (Some(Parked), None), (None, Some(Approval)), (Some(Completed), Some(Budget))]
            {
                let mut search = RunSearch { status, reason, limit: 4, ..with_words(words) };
                search.terms.extend(label);
                let meets = runs.iter().filter(|run| {
                    run.0 % divisor == 0
                        && status.is_none_or(|it| it == run.2)
                        && (reason.is_none() || reason == run.3)
                });
                let expected: Vec<_> = meets.map(|run| run.1).collect();
                for page in expected.chunks(4).chain([&[][..]]) {
                    assert_eq!(found(&*store, search.clone()).await, page, "{search:?}");
                    search.before = page.last().copied();
                }
            }
        }
    }
    let thread = row(&*store, runs[2].1).await.thread;
    let in_thread = RunSearch { terms: [Term::thread(&thread.to_string())].into(), ..with_words("") };
    assert_eq!(found(&*store, in_thread.clone()).await, [runs[2].1]);
    assert_eq!(found(&*store, RunSearch { limit: 0, ..in_thread }).await, []);

    let finished = row(&*store, runs.iter().find(|run| run.2 == Completed).unwrap().1).await;
    let terms = || location.count("SELECT count(DISTINCT run) FROM terms");
    assert_eq!(terms(), 42);
    assert!(store.remove_thread(finished.thread, 8).await.unwrap());
    assert_eq!((terms(), found(&*store, with_words("task")).await.len()), (41, 41));
}

pub async fn a_word_is_found_in_any_case_and_script_but_not_by_a_part(location: Location) {
    let store = location.open().await;
    let many: String = (0..2000).map(|index| format!("w{index} w0 ")).collect();
    let run = add(&*store, prompted(&format!("Fix src/ÉCOLE_x.rs\0 (#42) 请退款给客户 {many}"), json!({})))
        .await
        .run;
    for words in ["école", "SRC/école_X.RS", "42 fix", "退款", "w1000"] {
        assert_eq!(found(&*store, with_words(words)).await, [run], "{words}");
    }
    for words in ["ecole", "fi", "fix 4", "退货", "w1999"] {
        assert_eq!(found(&*store, with_words(words)).await, [], "{words}");
    }
    // Terms are stored.
    assert_eq!(Term::words("Fix").collect::<Vec<_>>(), [Term(7_050_766_416_634_552_077)]);
}

pub async fn a_search_walks_only_indexes_and_costs_the_same_in_a_store_twenty_times_as_large(
    location: Location,
) {
    let _store = location.open().await;
    let [all, half, oldest, none] = [1, 2, 3, 4].map(Term);
    let search = |status, reason, terms: &[Term]| RunSearch {
        status,
        reason,
        terms: terms.iter().copied().collect(),
        ..with_words("")
    };
    // The rare things are the oldest, which is the worst case for a scan from the newest.
    let searches = [
        search(None, None, &[all]),
        search(None, None, &[all, half]),
        search(None, None, &[all, oldest]),
        search(None, None, &[none]),
        search(Some(Parked), None, &[oldest]),
        search(Some(Completed), None, &[all, half]),
        search(None, Some(Approval), &[]),
        search(None, Some(Budget), &[]),
        search(None, Some(Budget), &[all]),
    ];
    let costs = [(1, 1000), (1001, 20_000)].map(|(first, last)| {
        let secret = if matches!(location, Location::Folder(_)) { "x'00'" } else { "''" };
        location.execute(&format!(
            "WITH RECURSIVE new (n) AS (SELECT {first} UNION ALL SELECT n + 1 FROM new WHERE n < {last})
             INSERT INTO runs (id, thread, turn, sandbox, status, reason, head, opened, epoch, lane, secret, created,
                               updated, private)
             SELECT n, n, 0, n, CASE WHEN n <= 10 THEN 'completed' ELSE 'parked' END,
                    CASE WHEN n > 20 THEN 'approval' WHEN n > 10 THEN 'budget' END, 1, 1, 0, '', {secret}, 1, 1, ''
             FROM new ORDER BY n;
             INSERT INTO terms SELECT 1, number FROM runs WHERE number >= {first};
             INSERT INTO terms SELECT 2, number FROM runs WHERE number >= {first} AND number % 2 = 0;
             INSERT INTO terms SELECT 3, number FROM runs WHERE number BETWEEN {first} AND 30"
        ));
        searches.each_ref().map(|search| cost(&location, search))
    });
    for (index, search) in searches.iter().enumerate() {
        let [(small, _), (large, plan)] = [&costs[0][index], &costs[1][index]];
        assert!(*large <= small * 2 + 10, "{small}, then {large} for {search:?}:\n{plan}");
        for scan in ["SCAN runs", "SCAN terms", "Seq Scan", "Bitmap"] {
            assert!(!plan.contains(scan), "{search:?}:\n{plan}");
        }
    }
}

/// The work that the database does for `search`, in steps of its machine or in pages, and its plan.
fn cost(location: &Location, search: &RunSearch) -> (u64, String) {
    let terms = search.terms.iter().map(|term| term.0);
    match location {
        Location::Folder(folder) => {
            let db = rusqlite::Connection::open(folder.path().join("store.db")).unwrap();
            let query = format!("SELECT id FROM runs WHERE {}", search.condition(Dialect::Sqlite));
            let values: Vec<_> =
                [Value::Null, search.limit.into()].into_iter().chain(terms.map(Value::from)).collect();
            let mut explain = db.prepare(&format!("EXPLAIN QUERY PLAN {query}")).unwrap();
            let plan = explain.query_map(params_from_iter(&values), |row| row.get::<_, String>(3)).unwrap();
            let mut statement = db.prepare(&query).unwrap();
            statement.query_map(params_from_iter(&values), |_| Ok(())).unwrap().for_each(Result::unwrap);
            (
                statement.get_status(StatementStatus::VmStep) as u64,
                plan.map(|line| line.unwrap() + "\n").collect(),
            )
        }
        Location::Schema(..) => {
            let terms: String = terms.map(|term| format!(", {term}")).collect();
            let explain = format!(
                "EXPLAIN (ANALYZE, BUFFERS, FORMAT JSON) EXECUTE page(NULL, {}{terms});",
                search.limit
            );
            // A connection uses the first kind of plan at first, and may go over to the second.
            let plans = location.execute(&format!(
                "ANALYZE runs, terms; PREPARE page AS SELECT id FROM runs WHERE {};
                 SET plan_cache_mode = force_custom_plan; {explain} SET plan_cache_mode = force_generic_plan; {explain}",
                search.condition(Dialect::Postgres)
            ));
            let each = serde_json::Deserializer::from_str(&plans).into_iter::<serde_json::Value>();
            let pages = each.map(|plan| {
                let plan = &plan.unwrap()[0]["Plan"];
                plan["Shared Hit Blocks"].as_u64().unwrap() + plan["Shared Read Blocks"].as_u64().unwrap()
            });
            (pages.max().unwrap(), plans)
        }
    }
}
