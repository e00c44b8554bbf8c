//! Keeps a call from overwriting what someone else changed while the run was waiting.
//!
//! When the run begins to wait, it records the state of each file that an open call would change. Before it starts
//! another call it looks again, and refuses the calls whose files differ. None of its own calls runs in between,
//! so their changes are never taken for someone else's.

use turnhost_contracts::{CallId, ToolStatus, record::Record};

use super::{Action, Machine, halt::Halt};

/// Where a look at the files stands.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum FileCheck {
    #[default]
    Idle,
    InFlight,
    /// It came back with the input that is being handled.
    JustDone,
}

impl Machine {
    /// Whether a call may start as far as files go. If that takes a look at them, this asks for one.
    pub(super) fn files_are_checked(&mut self) -> bool {
        if self.file_check == FileCheck::Idle && self.ledger.run.batch.observed_files.is_some() {
            self.observe_files();
        }
        self.file_check != FileCheck::InFlight
    }

    /// Has the files' state recorded, if the run is about to wait for a person, a result, a resume or another host.
    pub(super) fn observe_files_before_waiting(&mut self) {
        if self.file_check == FileCheck::JustDone {
            self.file_check = FileCheck::Idle;
        }
        let batch = &self.ledger.run.batch;
        let will_wait = match self.halt {
            Some(Halt::Park { .. }) => true,
            Some(_) => false,
            None => self.hand_back_by.is_some() || batch.has_question() || batch.has_deferred(),
        };
        if will_wait
            && batch.observed_files.is_none()
            && self.file_check == FileCheck::Idle
            && !self.calls.runs_an_effect()
        {
            self.observe_files();
        }
    }

    pub(super) fn on_files_observed(&mut self, hashes: Vec<(CallId, [u8; 32])>) {
        self.file_check = FileCheck::JustDone;
        // Keyed, so that a receipt without content says nothing of the files.
        let keyed = |hash: [u8; 32]| hex::encode(self.secret.derive::<16>("file", &[&hash]));
        let files: Vec<_> = hashes.into_iter().map(|(call, hash)| (call, keyed(hash))).collect();
        let batch = &self.ledger.run.batch;
        let Some(before) = &batch.observed_files else {
            return self.record(Record::FilesObserved { files }, None);
        };
        let has_changed = |call: CallId| before.iter().any(|file| file.0 == call && !files.contains(file));
        let stale: Vec<_> = batch
            .open_calls()
            .filter(|(_, call)| has_changed(call.call))
            .map(|(index, call)| (index, call.clone()))
            .collect();
        for (index, call) in stale {
            let text = "The call did not run: someone else changed the file while the run was waiting. \
                Read it again, and make your change to what it holds now.";
            self.settle_without_running(index, &call, ToolStatus::NotStarted, text.to_owned());
        }
    }

    /// Asks for the state of each file that an open call would change, if there is any.
    fn observe_files(&mut self) {
        let paths = self.ledger.run.batch.open_calls().filter_map(|(_, call)| {
            let argument = self.config.tools.get(&call.tool)?.definition.file_argument?;
            Some((call.call, call.arguments.get(argument)?.as_str()?.to_owned()))
        });
        let paths: Vec<_> = paths.collect();
        if !paths.is_empty() {
            self.file_check = FileCheck::InFlight;
            self.act(Action::ObserveFiles(paths));
        }
    }
}
