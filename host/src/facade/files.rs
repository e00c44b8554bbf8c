//! What runs have done to files: showing it, undoing it, and checking a folder against a receipt.

use std::path::Path;

use serde::Serialize;
use turnhost_contracts::{
    Error, ErrorCode, FileChange, RunId,
    record::{Content, Record},
};

use super::Host;
use crate::{
    assemble::{self, Undo, Undone},
    inspect::{self, PatchQuery},
    services::{invalid, to_completion},
    snapshot::{Patch, snapshot_of_folder},
};

impl Host {
    /// The files that a run has changed so far, in order. With snapshots off there are none.
    pub async fn changed_files(&self, run: RunId) -> Result<Vec<FileChange>, Error> {
        inspect::changed_files(&self.0, run).await
    }

    /// Those changes as a patch. What someone else changed while the run was parked is not the run's.
    pub async fn patch(&self, run: RunId, query: PatchQuery) -> Result<Patch, Error> {
        inspect::patch(&self.0, run, query).await
    }

    /// Puts back what a finished run changed, and tells the thread's next turn of that.
    ///
    /// A `conflict` means that a file has changed since, and that nothing was touched. Repeating an undo that was
    /// interrupted finishes it. If the future is dropped, the undo goes on.
    pub async fn undo(&self, run: RunId, options: Undo) -> Result<Undone, Error> {
        to_completion(assemble::undo(self.0.clone(), run, options)).await
    }
}

/// The snapshot in a receipt that a folder matches.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct FolderMatch {
    /// Its root, in hexadecimal.
    pub root: String,
    /// The folder's paths that were not compared, since snapshots leave them out.
    pub left_out: Vec<String>,
    /// Whether those are just the paths that the run's snapshot left out. The folder's own ignore files decide them.
    pub same_left_out: bool,
}

/// Checks a receipt as [`verify_receipt`](crate::verify_receipt) does, and then that `folder` is the workspace as the
/// run left it, or as it was after `step`. It needs a Tokio runtime, and no store.
pub async fn verify_folder(
    receipt: &[u8],
    public_key: &str,
    folder: &Path,
    step: Option<u32>,
) -> Result<FolderMatch, Error> {
    let (mut snapshots, mut steps, mut ends_in_gap) = (Vec::new(), 0, false);
    let read = |record, content| match record {
        Record::FilesCaptured { step, snapshot } | Record::FilesChanged { step, snapshot, .. } => {
            let left_out =
                if let Some(Content::Files(report)) = content { report.left_out } else { Vec::new() };
            snapshots.push((step, snapshot, left_out));
            ends_in_gap = false;
        }
        Record::ModelCompleted { .. } | Record::ModelAnswered { .. } | Record::ProgramAnswered { .. } => {
            steps += 1
        }
        Record::FilesSkipped => ends_in_gap = true,
        Record::Stopped { stop } => ends_in_gap |= stop.uncaptured,
        _ => {}
    };
    let verified = turnhost_checkpoints::read_receipt(receipt, &public_key.parse()?, read)?;
    if let Some(&(last, ..)) = snapshots.last() {
        let steps = last.max(steps);
        if step.is_some_and(|step| step > steps) {
            return Err(invalid(format!("the run has {steps} steps; give one from 0 to {steps}")));
        }
        if ends_in_gap && step.is_none_or(|step| step > last) {
            let message =
                format!("the run's last calls were followed by no snapshot; give a `step` up to {last}");
            return Err(invalid(message).option("step"));
        }
    }
    let wanted =
        snapshots.iter().rfind(|(own, ..)| step.is_none_or(|step| *own <= step)).or(snapshots.first());
    let Some((_, signed, left_out)) = wanted else {
        return Err(invalid(
            "the receipt has no snapshot: the run made no call that changes files, or snapshots were off",
        ));
    };
    let real = folder.canonicalize().ok().filter(|folder| folder.is_dir());
    let real = real.ok_or_else(|| invalid(format!("{} is not a folder; name one", folder.display())))?;
    let mut problem = "its files, their modes or its folders differ".to_owned();
    // The ignore files outside the folder may be the reader's own, or those that the run had.
    for has_outer_rules in [false, true] {
        let (found, unchecked) =
            snapshot_of_folder(&real, verified.content.then_some(left_out), has_outer_rules).await?;
        if found.root == signed.root {
            let same_left_out = found.left_out == signed.left_out;
            return Ok(FolderMatch { root: hex::encode(signed.root), left_out: unchecked, same_left_out });
        }
        match snapshots.iter().position(|(_, other, _)| other.root == found.root) {
            Some(0) => problem = "it is as it was before the run changed anything".to_owned(),
            Some(index) => problem = format!("it is as it was in step {}", snapshots[index].0),
            None => {}
        }
    }
    let message = format!(
        "{} does not match the receipt's root {}: {problem}",
        folder.display(),
        hex::encode(signed.root)
    );
    Err(Error::new(ErrorCode::ReceiptInvalid, message))
}
