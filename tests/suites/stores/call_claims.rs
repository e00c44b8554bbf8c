//! Claims on deferred calls.

use futures_util::future::join_all;
use turnhost::{CallId, ToolStatus};
use turnhost_checkpoints::{CallClaim, CallClaimed, Mail, Posted};

use super::*;

const LONG_MS: u32 = 3_600_000;

fn claim(call: u64, name: &str, duration_ms: u32, replay_safe: bool) -> CallClaim {
    CallClaim { call: CallId::from_random(call), name: name.to_owned(), duration_ms, replay_safe }
}

fn result(call: u64) -> Mail {
    Mail::Result { call: CallId::from_random(call), status: ToolStatus::Ok, output: "Done.".to_owned() }
}

async fn parked_for(store: &dyn Store, awaits: u32) -> RunId {
    let lease = start(store).await;
    change(store, &lease, Transition { awaits, ..Transition::new(RunStatus::Parked, 2) }).await;
    lease.run
}

pub async fn of_rival_claims_on_a_call_exactly_one_is_stored(location: Location) {
    let (store, other) = (location.open().await, location.open().await);
    let run = parked_for(&*store, 3).await;
    for (call, replay_safe) in [(1, false), (2, true)] {
        let rivals = [(&store, "a"), (&other, "b"), (&other, "c"), (&store, "d")];
        let attempt = || {
            join_all(rivals.map(|(host, name)| host.claim_call(run, claim(call, name, LONG_MS, replay_safe))))
        };
        let first = attempt().await;
        assert_eq!(first.iter().filter(|claimed| **claimed == Ok(CallClaimed::Yes)).count(), 1, "{first:?}");
        assert_eq!(first.iter().filter(|claimed| **claimed == Ok(CallClaimed::Taken)).count(), 3);
        assert_eq!(attempt().await, first, "only the holder renews");
    }

    assert_eq!(store.post(run, result(1)).await, Ok(Posted::Accepted));
    assert_eq!(other.claim_call(run, claim(1, "e", LONG_MS, false)).await, Ok(CallClaimed::Answered));
    store.post(run, Mail::Cancel { by: "me".to_owned() }).await.unwrap();
    assert_eq!(other.claim_call(run, claim(3, "e", LONG_MS, false)).await, Ok(CallClaimed::Finished));
    let unknown = RunId::from_random(random());
    assert_eq!(other.claim_call(unknown, claim(3, "e", LONG_MS, false)).await, Ok(CallClaimed::Finished));
}

pub async fn an_expired_claim_leaves_its_call_unknown_unless_it_is_safe_to_replay(location: Location) {
    let store = location.open().await;
    let run = parked_for(&*store, 4).await;
    let (abandoned, safe, renewed, answered) = (1, 2, 3, 4);
    for call in [abandoned, safe, renewed, answered] {
        assert_eq!(store.claim_call(run, claim(call, "a", 0, call == safe)).await, Ok(CallClaimed::Yes));
    }
    assert_eq!(store.claim_call(run, claim(abandoned, "b", 0, false)).await, Ok(CallClaimed::Taken));
    assert_eq!(store.claim_call(run, claim(safe, "b", 0, true)).await, Ok(CallClaimed::Yes));
    assert_eq!(store.claim_call(run, claim(renewed, "a", LONG_MS, false)).await, Ok(CallClaimed::Yes));
    assert_eq!(store.post(run, result(answered)).await, Ok(Posted::Accepted));

    join_all([store.expire_call_claims(), store.expire_call_claims()])
        .await
        .into_iter()
        .for_each(Result::unwrap);
    let expired = Mail::expired_claim(CallId::from_random(abandoned));
    let unread: Vec<_> = store.unread(run).await.unwrap().into_iter().map(|(_, mail)| mail).collect();
    assert_eq!(unread, [result(answered), expired.clone()]);
    assert_eq!(store.post(run, result(abandoned)).await, Ok(Posted::Preceded(expired)));
    assert_eq!(store.claim_call(run, claim(abandoned, "a", LONG_MS, false)).await, Ok(CallClaimed::Answered));

    for call in [safe, renewed] {
        assert!(store.due_lanes().await.unwrap().is_empty());
        assert_eq!(store.post(run, result(call)).await, Ok(Posted::Accepted));
    }
    assert_eq!(store.due_lanes().await.unwrap(), [LANE]);
}
