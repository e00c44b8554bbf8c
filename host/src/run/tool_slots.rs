//! Runs the calls that the machine has permitted, each as a task of its own.

use std::{
    collections::{HashMap, HashSet},
    panic::AssertUnwindSafe,
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::FutureExt;
use tokio::{
    sync::{Mutex, mpsc},
    task::{self, JoinSet},
};
use tokio_util::sync::CancellationToken;
use tracing::Instrument;
use turnhost_contracts::{CallId, Error, ErrorCode, Event, limits::RESULT_SHOWN_BYTES_MAX};

use super::{
    EventBus,
    machine::{Input, Permit},
};
use crate::{
    process::shortage,
    sandbox::Sandbox,
    secret::Mask,
    snapshot::{Captured, Recorder, Scope},
    tool::{CallContext, Caller, Capture, ToolOutput, builtin},
};

/// How long an interrupted tool has to end what it started. Stopping the sandbox ends the rest.
const INTERRUPT_GRACE: Duration = Duration::from_secs(10);
/// For a look at files in the sandbox. The run hears of no cancellation or timer meanwhile.
const LOOK_WAIT_MAX: Duration = Duration::from_secs(10);

/// Holds the tool calls that a run has in flight, and the sandbox that they share.
pub(crate) struct ToolSlots {
    caller: Caller,
    open_sandbox: Box<dyn Fn() -> Sandbox + Send + Sync>,
    sandbox: Option<Arc<Sandbox>>,
    /// The attempt to reach the sandbox that is in flight.
    reaching: JoinSet<Result<(), Error>>,
    /// Whether the last such attempt failed.
    is_out_of_reach: bool,
    recorder: Option<Arc<Mutex<Recorder>>>,
    /// The snapshot that is in flight.
    capturing: JoinSet<Result<Captured, Error>>,
    warnings: mpsc::UnboundedReceiver<String>,
    /// A sandbox repeats some warnings each time that it is attached.
    given_warnings: HashSet<String>,
    mask: Mask,
    images: bool,
    events: Arc<EventBus>,
    interrupt: CancellationToken,
    running: JoinSet<ToolOutput>,
    /// The call of each task in `running`.
    calls: HashMap<task::Id, CallId>,
}

impl ToolSlots {
    /// `warnings` come from the sandbox. `images` says whether the run's model takes them.
    pub(crate) fn new(
        caller: Caller,
        open_sandbox: impl Fn() -> Sandbox + Send + Sync + 'static,
        warnings: mpsc::UnboundedReceiver<String>,
        mask: Mask,
        images: bool,
        events: Arc<EventBus>,
    ) -> Self {
        Self {
            caller,
            open_sandbox: Box::new(open_sandbox),
            sandbox: None,
            reaching: JoinSet::new(),
            is_out_of_reach: false,
            recorder: None,
            capturing: JoinSet::new(),
            warnings,
            given_warnings: HashSet::new(),
            mask,
            images,
            events,
            interrupt: CancellationToken::new(),
            running: JoinSet::new(),
            calls: HashMap::new(),
        }
    }

    /// Lets them take snapshots.
    pub(crate) fn with_recorder(self, recorder: Option<Recorder>) -> Self {
        Self { recorder: recorder.map(|recorder| Arc::new(Mutex::new(recorder))), ..self }
    }

    pub(super) fn execute(&mut self, permit: Permit) {
        let (call, registered) = permit.into_parts();
        // A reader's events end with the bus, which a call that lingers must not keep.
        let (run, id, events) = (self.caller.run, call.call, Arc::downgrade(&self.events));
        let context = CallContext {
            id,
            caller: self.caller.clone(),
            sandbox: self.sandbox(),
            cancel: self.interrupt.clone(),
            mask: self.mask.clone(),
            images: self.images,
            live_output: Arc::new(move |text| {
                if let Some(events) = events.upgrade() {
                    events.push(Event::output(run, id, text));
                }
            }),
        };
        let span = tracing::info_span!("tool_call", call = %id, tool = %call.tool);
        let work = async move {
            let overdue = context.cancel.cancelled().then(|()| tokio::time::sleep(INTERRUPT_GRACE));
            let mut output = tokio::select! {
                biased;
                // Caught here, so that whatever the panic carries is dropped in this task and not in the driver's.
                output = AssertUnwindSafe(registered.tool.call(call.arguments, &context)).catch_unwind() => output.unwrap_or_else(|_| crashed()),
                () = overdue => ToolOutput::interrupted(),
            };
            mask_and_cap(&mut output.text, &context.sandbox, &context.mask);
            output
        };
        let task = self.running.spawn(work.instrument(span));
        self.calls.insert(task.id(), id);
    }

    /// Treats the result of a deferred call as that of any other: what is too long to show is kept for `read`.
    pub(super) fn cap(&mut self, output: &mut String) {
        mask_and_cap(output, &self.sandbox(), &self.mask);
    }

    /// [`ToolSlots::next_input`] gives the result.
    pub(super) fn reach_sandbox(&mut self) {
        let sandbox = self.sandbox();
        self.reaching.spawn(async move { sandbox.reach().await }.in_current_span());
    }

    /// [`ToolSlots::next_input`] gives the result.
    pub(super) fn take_snapshot(&mut self, scope: Scope) {
        let Some(recorder) = self.recorder.clone() else { return };
        let sandbox = self.sandbox();
        let capture = async move {
            let began = Instant::now();
            let captured = recorder.lock().await.capture(&sandbox, scope).await;
            tracing::debug!(
                micros = began.elapsed().as_micros(),
                is_ok = captured.is_ok(),
                "took a snapshot"
            );
            captured
        };
        self.capturing.spawn(capture.in_current_span());
    }

    /// The hash of the file at each call's path.
    pub(super) async fn hash_files(
        &mut self,
        paths: Vec<(CallId, String)>,
    ) -> Result<Vec<(CallId, [u8; 32])>, Error> {
        let sandbox = self.sandbox();
        let in_sandbox = async {
            sandbox.reach().await.ok()?;
            Some(hash_each(&sandbox, &paths).await)
        };
        if !self.is_out_of_reach
            && let Ok(Some(hashes)) = tokio::time::timeout(LOOK_WAIT_MAX, in_sandbox).await
        {
            return hashes;
        }
        // The host's folder is where a person would change a file. Any other file then counts as changed.
        hash_each(&sandbox.of_hosts_folder(), &paths).await
    }

    fn sandbox(&mut self) -> Arc<Sandbox> {
        self.sandbox.get_or_insert_with(|| Arc::new((self.open_sandbox)())).clone()
    }

    pub(super) fn interrupt(&mut self) {
        std::mem::take(&mut self.interrupt).cancel();
    }

    /// Waits for a call's result or for news of the sandbox, and for ever if there is none to come. Cancel-safe.
    pub(super) async fn next_input(&mut self) -> Input {
        loop {
            tokio::select! {
                biased;
                Some(warning) = self.warnings.recv() => {
                    if let Some(warning) = self.if_new(warning) {
                        return Input::Warning(warning);
                    }
                }
                Some(reached) = self.reaching.join_next() => {
                    let reached = self.result_of(reached);
                    self.is_out_of_reach = reached.is_err();
                    return Input::SandboxReached(reached);
                }
                Some(captured) = self.capturing.join_next() => return Input::SnapshotTaken(self.result_of(captured)),
                Some(joined) = self.running.join_next_with_id() => {
                    let (task, output) = joined.unwrap_or_else(|crash| (crash.id(), crashed()));
                    let call = self.calls.remove(&task).expect("each task is entered when it is spawned");
                    return Input::Tool(call, output);
                }
                else => return std::future::pending().await,
            }
        }
    }

    /// What a task has given, with its error as masked text.
    fn result_of<T>(&self, joined: Result<Result<T, Error>, task::JoinError>) -> Result<T, String> {
        let result = joined.map_err(|crash| crash.to_string())?;
        result.map_err(|error| self.mask.text(&error.message).into_owned())
    }

    /// A warning of the sandbox's that has not been given yet.
    pub(super) fn take_warning(&mut self) -> Option<String> {
        loop {
            let warning = self.warnings.try_recv().ok()?;
            if let Some(warning) = self.if_new(warning) {
                return Some(warning);
            }
        }
    }

    fn if_new(&mut self, mut warning: String) -> Option<String> {
        self.mask.apply(&mut warning);
        self.given_warnings.insert(warning.clone()).then_some(warning)
    }

    /// Ends every call and every background job, and confirms that they are dead.
    pub(super) async fn stop(&mut self) -> Result<(), Error> {
        self.interrupt();
        while self.running.join_next().await.is_some() {}
        self.calls.clear();
        self.reaching.shutdown().await;
        self.capturing.shutdown().await;
        // Even with no call since a resume, the sandbox may have files to hand back.
        let stopped = self.sandbox().stop().await;
        self.sandbox = None;
        stopped.map_err(|mut error| {
            self.mask.apply(&mut error.message);
            error
        })
    }
}

async fn hash_each(sandbox: &Sandbox, paths: &[(CallId, String)]) -> Result<Vec<(CallId, [u8; 32])>, Error> {
    let mut hashes = Vec::new();
    for (call, path) in paths {
        let hashed = shortage::retry("a look at a file", || builtin::hash_file(sandbox, path)).await;
        hashes.push((*call, hashed.map_err(|error| Error::new(ErrorCode::Internal, error.to_string()))?));
    }
    Ok(hashes)
}

fn crashed() -> ToolOutput {
    ToolOutput::error("The tool crashed. It may have had an effect.")
}

/// Masks and caps the output of any tool, whether or not the tool has seen to that.
fn mask_and_cap(output: &mut String, sandbox: &Sandbox, mask: &Mask) {
    mask.apply(output);
    if output.len() > RESULT_SHOWN_BYTES_MAX {
        let mut capture = Capture::in_sandbox(sandbox, mask);
        capture.push(output.as_bytes());
        *output = capture.finish();
    }
}
