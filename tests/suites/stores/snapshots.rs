//! Blobs, the list of snapshots, and sweeps.

use turnhost_checkpoints::{Blob, NewSnapshot, Owner, WorkspaceState};
use turnhost_contracts::record::Snapshot;

use super::*;

fn blob(byte: u8) -> Blob {
    Blob { hash: Hash([byte; 32]), data: vec![byte; 10] }
}

fn hashes(bytes: &[u8]) -> Vec<Hash> {
    bytes.iter().map(|byte| blob(*byte).hash).collect()
}

fn state(byte: u8) -> WorkspaceState {
    WorkspaceState { copy: byte.into(), snapshot: Some(Snapshot { root: [byte; 32], left_out: [0; 32] }) }
}

pub async fn a_sweep_spares_what_a_writer_has_used_since_it_began(location: Location) {
    let (sweeper, writer) = (location.open().await, location.open().await);
    let lease = start(&*writer).await;
    let owner =
        Owner { run: Some(lease.fence()), sandbox: row(&*writer, lease.run).await.sandbox, workspace: None };
    let before = writer.sweeps().await.unwrap();
    writer.add_blobs([1, 2, 3, 4].map(blob).into(), None).await.unwrap();

    let sweep = sweeper.begin_sweep().await.unwrap();
    assert_eq!(sweep.snapshots, []);
    let list = async |sweeps| {
        writer.add_blobs(vec![], Some(NewSnapshot { owner, state: state(1), sweeps, replaces: None })).await
    };
    assert_eq!(list(before).await, Ok(false), "its blobs were added before the sweep began");
    assert_eq!(writer.missing_blobs(hashes(&[1, 9])).await, Ok(hashes(&[9])));
    writer.add_blobs([2, 5].map(blob).into(), None).await.unwrap();
    assert_eq!(list(sweep.number).await, Ok(true));
    assert_eq!(sweeper.remove_blobs(sweep.number, hashes(&[1, 2, 3, 5])).await, Ok(10));
    assert_eq!(writer.blob_hashes(Some(blob(1).hash)).await, Ok(hashes(&[2, 4, 5])));

    let next = writer.begin_sweep().await.unwrap();
    assert_eq!(next.snapshots, [state(1).snapshot.unwrap()]);
    assert_eq!(
        sweeper.remove_blobs(sweep.number, hashes(&[4])).await,
        Ok(0),
        "a later sweep ends an earlier one"
    );
    writer.end_sweep(next.number).await.unwrap();
    assert_eq!(writer.remove_blobs(next.number, hashes(&[4])).await, Ok(0));
    assert_eq!(writer.blobs(hashes(&[3, 4])).await, Ok(vec![blob(4)]));
}

pub async fn a_snapshot_is_listed_under_a_lease_and_kept_for_its_run_or_its_workspace(location: Location) {
    let store = location.open().await;
    let lease = start(&*store).await;
    let run = row(&*store, lease.run).await;
    let owner = Owner { run: Some(lease.fence()), sandbox: run.sandbox, workspace: Some(run.sandbox) };
    let list = async |byte| {
        store
            .add_blobs(vec![], Some(NewSnapshot { owner, state: state(byte), sweeps: 0, replaces: None }))
            .await
    };
    let kept = async || store.begin_sweep().await.unwrap().snapshots.len();
    assert_eq!((list(1).await, list(2).await), (Ok(true), Ok(true)));
    change(&*store, &lease, Transition::new(RunStatus::Completed, 5)).await;
    assert_eq!(list(3).await, Ok(false));
    assert_eq!(kept().await, 2);
    let last = async || store.last_listing(run.sandbox).await.unwrap();
    let number = last().await.unwrap().number;
    let outside = async |byte, replaces| {
        let new =
            NewSnapshot { owner: Owner { run: None, ..owner }, state: state(byte), sweeps: 1, replaces };
        store.add_blobs(vec![], Some(new)).await.unwrap()
    };
    assert!(!outside(1, None).await, "another copy has become the current one");
    assert!(outside(2, None).await);
    assert!(!outside(4, Some(number)).await, "what it was restored from is out of date");
    assert!(outside(4, last().await.map(|last| last.number)).await);

    assert_eq!(store.remove_thread(run.thread, 9).await, Ok(true));
    assert_eq!((kept().await, last().await.unwrap().state), (1, state(4)));
    store.touch_sandbox(run.sandbox, 9, true).await.unwrap();
    store.remove_sandbox(run.sandbox).await.unwrap();
    assert_eq!((kept().await, last().await), (0, None));
}
