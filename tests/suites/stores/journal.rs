//! Runs, their records, their mail and their sandboxes.

use futures_util::future::join_all;
use turnhost::RunStatus::{Completed, Parked, Running};
use turnhost_checkpoints::{IdKind, Idempotency, Mail, Posted, SealedCheckpoint};

use super::*;

fn input(text: &str) -> Mail {
    Mail::Input { text: text.to_owned() }
}

fn finish() -> Commit {
    Commit { transition: Some(Transition::new(Completed, 5)), unless_mail: true, ..Commit::default() }
}

pub async fn records_come_back_exactly_and_in_bounded_pages(location: Location) {
    let (store, reader) = (location.open().await, location.open().await);
    let lease = start(&*store).await;
    let large = "é".repeat(300_000);
    let content = |seq| match seq {
        2 => Some(r#"{"b":1, "a":"'; -- \u0000 𝄞"}"#),
        3..9 => Some(large.as_str()),
        _ => None,
    };
    let rows: Vec<_> = (2..=3000).map(|seq| record(seq, content(seq))).collect();
    store.commit(&lease, Commit { rows: rows.clone(), ..Commit::default() }).await.unwrap();
    assert_eq!(row(&*reader, lease.run).await.head, 3000);

    let (mut read, mut sizes) = (Vec::new(), Vec::new());
    while let page @ [_, ..] = &reader.rows(lease.run, read.len() as u64 + 2, u64::MAX).await.unwrap()[..] {
        sizes.push(page.len());
        read.extend_from_slice(page);
    }
    assert!(read == rows);
    assert_eq!(sizes, [3, 2, 2, 1024, 1024, 944]);
    assert_eq!(reader.rows(lease.run, 10, 11).await.unwrap(), rows[8..10]);
    assert_eq!(reader.rows(RunId::from_random(random()), 1, 9).await.unwrap(), []);
    reader.check().await.unwrap();
    store.ping().await.unwrap();
}

pub async fn a_checkpoint_replaces_only_the_one_that_it_names(location: Location) {
    let store = location.open().await;
    let lease = start(&*store).await;
    assert_eq!(store.checkpoint(lease.run).await.unwrap(), None);
    // Position, payload and what it supersedes; then the latest, which only a deletion can make an earlier one.
    for (position, byte, supersedes, latest) in [
        (5, 1, None, (5, 1)),
        (5, 2, None, (5, 1)),
        (5, 3, Some(5), (5, 3)),
        (4, 4, None, (5, 3)),
        (3, 5, Some(5), (4, 4)),
    ] {
        let checkpoint = Some(SealedCheckpoint { position, bytes: vec![0, byte] });
        store.commit(&lease, Commit { checkpoint, supersedes, ..Commit::default() }).await.unwrap();
        let kept = store.checkpoint(lease.run).await.unwrap().unwrap();
        assert_eq!((kept.position, kept.bytes[1]), latest);
    }
}

pub async fn of_rival_runs_exactly_one_is_stored(location: Location) {
    let hosts = join_all((0..4).map(|_| location.open())).await;
    let (thread, shared) = (ThreadId::from_random(random()), sandbox());
    hosts[0].add_sandbox(shared.clone()).await.unwrap();
    let named = Idempotency { key: "a\0'key".to_owned(), fingerprint: "f".to_owned() };
    let mut winners = Vec::new();
    for contest in ["key", "thread", "sandbox"] {
        let rivals = hosts.iter().map(|host| {
            let mut new = new_run(Running, 1);
            match contest {
                "key" => new.row.idempotency = Some(named.clone()),
                "thread" => new.row.thread = thread,
                _ => (new.row.sandbox, new.sandbox) = (shared.id, None),
            }
            host.create(new)
        });
        let (mut won, mut lost_to) = (Vec::new(), Vec::new());
        for created in join_all(rivals).await {
            match (created.unwrap(), contest) {
                (Created::Yes(lease), _) => won.push(lease.run),
                (Created::Repeated(first), "key") | (Created::Blocked(first), "thread" | "sandbox") => {
                    lost_to.push(first.id)
                }
                _ => panic!("the wrong refusal for a taken {contest}"),
            }
        }
        assert_eq!(lost_to, won.repeat(3), "{contest}");
        winners.extend(won);
    }
    let keyed = hosts[1].runs(RunFilter::Key(named.key.clone())).await.unwrap().remove(0);
    assert_eq!((keyed.id, keyed.idempotency), (winners[0], Some(named)));
    assert_eq!(hosts[1].sandboxes(None).await.unwrap().len(), 3, "a refused run leaves no sandbox");
}

pub async fn runs_are_listed_and_found(location: Location) {
    let store = location.open().await;
    let mut ids = Vec::new();
    for status in [Parked, Completed, Parked, Parked, Completed] {
        let lease = start(&*store).await;
        change(&*store, &lease, Transition::new(status, 7)).await;
        ids.push(lease.run);
    }
    for (status, before, limit, expected) in [
        (None, None, 2, vec![4, 3]),
        (None, Some(ids[3]), 9, vec![2, 1, 0]),
        (Some(Parked), Some(ids[3]), 9, vec![2, 0]),
        (Some(Running), None, 9, vec![]),
        (None, Some(RunId::from_random(random())), 9, vec![]),
    ] {
        let page = store
            .runs(RunFilter::Page(RunSearch { status, before, limit, ..RunSearch::default() }))
            .await
            .unwrap();
        assert!(page.iter().map(|run| run.id).eq(expected.iter().map(|index| ids[*index])), "{expected:?}");
    }
    let run = row(&*store, ids[0]).await;
    assert_eq!((run.status, run.created, run.updated), (Parked, 1, 7));
    for (kind, id) in [
        (IdKind::Run, run.id.to_string()),
        (IdKind::Thread, run.thread.to_string()),
        (IdKind::Sandbox, run.sandbox.to_string()),
    ] {
        assert_eq!(store.find(kind, &id[..8]).await.unwrap(), [&*id]);
        assert_eq!(store.find(kind, "").await.unwrap().len(), 3);
        for odd in ["%", "_", "'", "\0", "é"] {
            assert_eq!(store.find(kind, odd).await.unwrap(), [""; 0]);
        }
    }
}

pub async fn mail_is_taken_once_and_holds_up_a_stop(location: Location) {
    let (store, other) = (location.open().await, location.open().await);
    let (lease, _quiet) = (start(&*store).await, start(&*store).await);
    let cancel = |by: &str| Mail::Cancel { by: by.to_owned() };
    let sent = [input("a\0"), cancel("first"), input("a\0")];
    for mail in &sent {
        assert_eq!(other.post(lease.run, mail.clone()).await, Ok(Posted::Accepted));
    }
    assert_eq!(store.held_with_mail().await.unwrap(), [lease.run]);
    assert_eq!(other.held_with_mail().await.unwrap(), []);
    let (ids, unread): (Vec<_>, Vec<_>) = store.unread(lease.run).await.unwrap().into_iter().unzip();
    assert_eq!(unread, sent);

    let early = Commit { rows: vec![record(2, None)], read: ids[..2].to_vec(), ..finish() };
    assert_eq!(store.commit(&lease, early).await, Ok(Committed::MailWaits));
    assert_eq!((row(&*store, lease.run).await.head, store.unread(lease.run).await.unwrap().len()), (1, 3));
    store.commit(&lease, Commit { read: ids, ..Commit::default() }).await.unwrap();
    assert_eq!(
        (store.unread(lease.run).await.unwrap(), store.held_with_mail().await.unwrap()),
        (vec![], vec![])
    );
    assert_eq!(store.commit(&lease, finish()).await, Ok(Committed::Yes));
    assert_eq!(other.post(lease.run, cancel("second")).await, Ok(Posted::Preceded(cancel("first"))));
    assert_eq!(other.post(lease.run, input("late")).await, Ok(Posted::Finished));
}

pub async fn no_mail_is_accepted_and_then_missed_by_a_stop(location: Location) {
    let (store, other) = (location.open().await, location.open().await);
    for round in 0..60 {
        let lease = start(&*store).await;
        let stop = async {
            tokio::time::sleep(Duration::from_millis(round % 6)).await;
            store.commit(&lease, finish()).await.unwrap()
        };
        let outcome = tokio::join!(stop, async { other.post(lease.run, input("wait")).await.unwrap() });
        assert!(
            matches!(outcome, (Committed::Yes, Posted::Finished) | (Committed::MailWaits, Posted::Accepted)),
            "{outcome:?}"
        );
    }
}

pub async fn only_a_finished_old_thread_is_removed(location: Location) {
    let store = location.open().await;
    let (first, bystander) = (start(&*store).await, start(&*store).await);
    let checkpoint = Some(SealedCheckpoint { position: 1, bytes: vec![1] });
    store.commit(&first, Commit { checkpoint, ..finish() }).await.unwrap();
    let (thread, mut next) = (row(&*store, first.run).await.thread, new_run(Running, 6));
    (next.row.thread, next.row.turn) = (thread, 1);
    let second = add(&*store, next).await;
    let turns = store.runs(RunFilter::Thread(thread)).await.unwrap();
    assert!(turns.iter().map(|run| run.id).eq([second.run, first.run]));

    assert_eq!(store.remove_thread(thread, 100).await, Ok(false));
    change(&*store, &second, Transition::new(Completed, 9)).await;
    assert_eq!(store.remove_thread(thread, 9).await, Ok(false));
    assert_eq!(store.remove_thread(thread, 10).await, Ok(true));
    assert_eq!(store.remove_thread(thread, 10).await, Ok(false));
    assert_eq!(
        (store.rows(first.run, 1, 9).await, store.checkpoint(first.run).await),
        (Ok(vec![]), Ok(None))
    );
    assert_eq!(store.rows(bystander.run, 1, 9).await.unwrap().len(), 1);
}

pub async fn a_sandbox_has_one_holder_and_stops_only_when_free(location: Location) {
    let (store, made) = (location.open().await, sandbox());
    store.add_sandbox(made.clone()).await.unwrap();
    let in_it = || {
        let mut new = new_run(Running, 2);
        (new.row.sandbox, new.sandbox) = (made.id, None);
        new
    };
    let now = async || store.sandboxes(Some(made.id)).await.unwrap().pop();
    let lease = add(&*store, in_it()).await;
    store.touch_sandbox(made.id, 3, true).await.unwrap();
    store.remove_sandbox(made.id).await.unwrap();
    assert_eq!(now().await, Some(SandboxRow { holder: Some(lease.run), used: 2, ..made.clone() }));

    store.commit(&lease, finish()).await.unwrap();
    assert_eq!(store.touch_sandbox(made.id, 6, true).await, Ok(Some(SandboxRow { used: 5, ..made.clone() })));
    assert_eq!(now().await, Some(SandboxRow { stopped: true, used: 6, ..made.clone() }));
    assert!(matches!(store.create(in_it()).await, Ok(Created::NoSandbox)));
    store.remove_sandbox(made.id).await.unwrap();
    assert_eq!((now().await, store.touch_sandbox(made.id, 7, false).await), (None, Ok(None)));
}
