//! The queue of webhooks' deliveries.

use futures_util::future::join_all;
use turnhost::RunStatus::{Completed, Running};
use turnhost_checkpoints::{Delivery, Mail};

use super::*;

const LONG: Duration = Duration::from_secs(300);

fn delivery(webhook: &str, id: usize) -> Delivery {
    Delivery { webhook: webhook.to_owned(), id: id.to_string(), body: format!("{{\"é\":{id}}}") }
}

pub async fn a_delivery_is_stored_only_with_its_records_and_outlasts_its_run(location: Location) {
    let store = location.open().await;
    let new = NewRun { deliveries: vec![delivery("a", 0)], ..new_run(Running, 1) };
    let rival = RunRow { id: RunId::from_random(random()), ..new.row.clone() };
    let lease = add(&*store, new).await;
    let refused =
        store.create(NewRun { row: rival, deliveries: vec![delivery("a", 1)], ..new_run(Running, 1) });
    assert!(matches!(refused.await.unwrap(), Created::Blocked(_)));

    let stop = |id, unless_mail| Commit {
        deliveries: vec![delivery("a", id), delivery("b", id)],
        transition: Some(Transition::new(Completed, 5)),
        unless_mail,
        ..Commit::default()
    };
    store.post(lease.run, Mail::Input { text: "wait".to_owned() }).await.unwrap();
    assert_eq!(store.commit(&lease, stop(2, true)).await, Ok(Committed::MailWaits));
    store.commit(&lease, stop(3, false)).await.unwrap();
    store.commit(&lease, stop(4, false)).await.unwrap_err();
    assert!(store.remove_thread(row(&*store, lease.run).await.thread, 6).await.unwrap());

    let mut claimed = store.claim_deliveries("a", 9, LONG).await.unwrap();
    claimed.sort_by_key(|claimed| claimed.number);
    assert!(claimed.into_iter().map(|claimed| claimed.delivery).eq([delivery("a", 0), delivery("a", 3)]));
    store.drop_deliveries("a", 1).await.unwrap();
    store.drop_deliveries("b", u64::MAX >> 1).await.unwrap();
    assert_eq!(store.count_deliveries().await.unwrap(), [("a".to_owned(), 2)]);
}

pub async fn hosts_share_the_deliveries_and_one_is_due_again_until_it_is_removed(location: Location) {
    let hosts = [location.open().await, location.open().await, location.open().await];
    let store = &*hosts[0];
    add(store, NewRun { deliveries: (0..30).map(|id| delivery("a", id)).collect(), ..new_run(Running, 1) })
        .await;
    let claims = join_all(hosts.iter().map(|host| host.claim_deliveries("a", 10, LONG))).await;
    let mut numbers: Vec<_> =
        claims.into_iter().flat_map(Result::unwrap).map(|claimed| claimed.number).collect();
    numbers.sort_unstable();
    numbers.dedup();
    assert_eq!(numbers.len(), 30);
    let claim = async |hold| store.claim_deliveries("a", 10, hold).await.unwrap();
    assert!(claim(LONG).await.is_empty());

    store.postpone_delivery(numbers[0], Duration::MAX).await.unwrap();
    store.postpone_delivery(numbers[1], Duration::ZERO).await.unwrap();
    for attempts in [2, 3] {
        let again = claim(Duration::ZERO).await;
        assert!(again.iter().map(|claimed| (claimed.number, claimed.attempts)).eq([(numbers[1], attempts)]));
    }
    // New deliveries do not overtake one that is due again.
    add(store, NewRun { deliveries: vec![delivery("a", 30)], ..new_run(Running, 1) }).await;
    assert_eq!(store.claim_deliveries("a", 1, LONG).await.unwrap()[0].number, numbers[1]);
    assert_eq!(claim(LONG).await.len(), 1);
    store.postpone_delivery(numbers[1], Duration::ZERO).await.unwrap();
    store.remove_delivery(numbers[1]).await.unwrap();
    assert!(claim(LONG).await.is_empty());

    // As if the clock had been set back an hour.
    if let Location::Folder(_) = location {
        location.execute("UPDATE deliveries SET due = due + 3600000");
        assert_eq!(claim(LONG).await.len(), 10);
    }
}
