//! Relays the requests of a program that the machine has let through, each as a task of its own.

use std::{collections::HashMap, panic::AssertUnwindSafe};

use futures_util::FutureExt;
use tokio::{sync::mpsc, task::JoinSet};
use tokio_util::sync::CancellationToken;
use tracing::Instrument;
use turnhost_contracts::ThreadId;

use super::address::{self, Arrival, Pending};
use crate::{
    model::{Caller, ModelError, ModelReply, Relay, Relayed},
    network::ModelAddress,
    run::machine::{Input, ProgramAction, ProgramInput, ProgramRequest},
    secret::Mask,
};

/// Holds the model requests that a run's program has open.
pub(crate) struct ProgramSlot {
    relay: Relay,
    mask: Mask,
    thread: ThreadId,
    arrivals: mpsc::Receiver<Arrival>,
    last_id: u64,
    pending: HashMap<u64, Pending>,
    in_flight: JoinSet<(u64, Relayed)>,
    /// Fires when the program ends. One that runs again gets another.
    ended: CancellationToken,
}

impl ProgramSlot {
    /// The slot, and the address that feeds it.
    pub(crate) fn new(relay: Relay, mask: Mask, thread: ThreadId) -> (Self, ModelAddress) {
        let (address, arrivals) = address::open(relay.clone(), mask.clone());
        let slot = Self {
            relay,
            mask,
            thread,
            arrivals,
            last_id: 0,
            pending: HashMap::new(),
            in_flight: JoinSet::new(),
            ended: CancellationToken::new(),
        };
        (slot, address)
    }

    pub(in crate::run) fn perform(&mut self, action: ProgramAction) {
        match action {
            ProgramAction::Relay { id, step } => self.relay(id, step),
            ProgramAction::Close => {
                self.pending.clear();
                std::mem::take(&mut self.ended).cancel();
            }
        }
    }

    fn relay(&mut self, id: u64, step: u32) {
        let Pending { request, respond, permit } =
            self.pending.remove(&id).expect("the machine lets a request through once, before it closes");
        let caller =
            Caller { respond, ended: self.ended.clone(), mask: self.mask.clone(), thread: self.thread, step };
        let relay = self.relay.clone();
        let work = async move {
            let relayed = AssertUnwindSafe(relay.send(request, caller)).catch_unwind().await;
            drop(permit);
            let crashed = |_| Relayed::CutShort {
                reply: ModelReply::default(),
                output_bytes: 0,
                cause: ModelError::fatal("the relay panicked"),
            };
            (id, relayed.unwrap_or_else(crashed))
        };
        self.in_flight.spawn(work.instrument(tracing::info_span!("model_call", step = step + 1)));
    }

    /// Waits for a request or for the end of one, and for ever in a run with no `slot`. Cancel-safe.
    pub(in crate::run) async fn next_input(slot: &mut Option<Self>) -> Input {
        let Some(slot) = slot else { return std::future::pending().await };
        Input::Program(tokio::select! {
            biased;
            Some(Ok((id, relayed))) = slot.in_flight.join_next() => ProgramInput::Relayed { id, relayed: Box::new(relayed) },
            Some(arrival) = slot.arrivals.recv() => match arrival {
                Ok(pending) => ProgramInput::Request(slot.hold(pending)),
                Err(reason) => ProgramInput::Refused(reason),
            },
            else => return std::future::pending().await,
        })
    }

    fn hold(&mut self, mut pending: Pending) -> ProgramRequest {
        self.last_id += 1;
        let request = ProgramRequest {
            id: self.last_id,
            api: pending.request.route.path(),
            body: pending.request.body.clone(),
            left_out: std::mem::take(&mut pending.request.left_out),
        };
        self.pending.insert(request.id, pending);
        request
    }
}
