//! Tells a run, and its model, that its workspace has been restored from the store since it last worked there.

use std::sync::Arc;

use turnhost_contracts::{
    Error, Message, Passage,
    record::{Content, Record, Source},
};

use super::resources::RunResources;
use crate::{
    run::{RESTORE_HEADING, RunState},
    snapshot::{left_out_of, name_paths},
};

const CALLS_NAMED_MAX: usize = 50;

/// The records that say so, if the workspace is another copy than `earlier` had. That is the run so far, or else the
/// last turn. With `has_answer`, the model is asked again only if its work was lost.
pub(super) async fn restore_records(
    resources: &RunResources,
    earlier: &RunState,
    has_answer: bool,
) -> Result<Vec<(Record, Option<Content>)>, Error> {
    let (sandbox, setup) = (&resources.sandbox, &earlier.setup);
    if setup.sandbox != sandbox.id || setup.workspace_copy == sandbox.copy {
        return Ok(Vec::new());
    }
    let calls = earlier.snapshots.uncovered_calls();
    let lost: Vec<_> =
        calls.filter(|call| resources.tools.toolbox.may_change_files(&call.tool, setup)).collect();
    let listing = resources.services.sandboxes().last_listing(sandbox).await?;
    let left_out = match listing.and_then(|listing| listing.state.snapshot) {
        Some(snapshot) => left_out_of(&*resources.store, snapshot).await?,
        None => Vec::new(),
    };
    let has_worked = earlier.meter.steps > 0 || earlier.location.turn > 0;
    if !has_worked && left_out.is_empty() {
        return Ok(Vec::new());
    }

    let folder = sandbox.working_folder().display();
    let mut text = format!("{RESTORE_HEADING} It is now at {folder}.");
    if lost.is_empty() {
        text += " No call's changes were lost.";
    } else {
        let named = lost
            .iter()
            .rev()
            .take(CALLS_NAMED_MAX)
            .rev()
            .map(|lost| format!("{} ({})", lost.call, lost.tool));
        let earlier = if lost.len() > CALLS_NAMED_MAX { ", and earlier ones" } else { "" };
        text += &format!(
            " Whatever these calls changed in it may be lost, even if they succeeded: {}{earlier}. Check, and do that \
             work again.",
            named.collect::<Vec<_>>().join(", ")
        );
    }
    if !left_out.is_empty() {
        text += &format!(
            " These paths were never captured, so they are missing or old: {}.",
            name_paths(&left_out)
        );
    }
    text += " Files outside the workspace, as in $HOME and $TMPDIR, were not restored.";

    let mut records =
        vec![(Record::FilesRestored { lost: lost.iter().map(|lost| lost.call).collect() }, None)];
    if !has_answer || !lost.is_empty() {
        let note = Content::Message(Arc::new(Message::Note(Passage::new(text, Vec::new()))));
        records.push((Record::MessageAdded { source: Source::Host }, Some(note)));
    }
    Ok(records)
}
