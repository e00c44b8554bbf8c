//! The simulated worker: a real Rust loop, or a loop with grants, behind the real codec.

use turnhost_contracts::record::Setup;
use turnhost_wire::{Answer, Codec, Deframer, Handle, HostFrame, List, WorkerFrame};
use turnhost_worker::{BlindLoop, Loop};

use super::{
    World,
    fixtures::{LEAN, SECRET},
    granted_loop::GrantedLoop,
};

/// The id of the requests that the loop itself knows nothing of.
const RESOLVE_ID: u32 = u32::MAX;

pub(super) struct SimWorker {
    agent: Box<dyn Loop>,
    codec: Codec,
    input: Deframer,
    /// Written by the worker, and not yet read by the host.
    pipe: Vec<u8>,
    output: Deframer,
    pub(super) hangs: bool,
    /// If it may read content: the messages that it has heard of, each with its size.
    known: Option<Vec<(Handle, u32)>>,
    /// The size of the message that it has asked to read.
    resolving: Option<u32>,
}

impl SimWorker {
    pub(super) fn start(may_read: bool, setup: &Setup, world: &mut World) -> Self {
        let agent: Box<dyn Loop> = if !setup.grants.is_empty() {
            Box::<GrantedLoop>::default()
        } else if setup.worker == LEAN {
            Box::new(BlindLoop::lean())
        } else {
            Box::<BlindLoop>::default()
        };
        let mut worker = Self {
            agent,
            codec: if world.rng.one_in(2) { Codec::Json } else { Codec::Bincode },
            input: Deframer::default(),
            pipe: Vec::new(),
            output: Deframer::default(),
            hangs: false,
            known: may_read.then(Vec::new),
            resolving: None,
        };
        worker.send(&WorkerFrame::Hello(worker.agent.hello()));
        worker
    }

    pub(super) fn receive(&mut self, frame: &HostFrame) {
        let mut bytes = Vec::new();
        self.codec.encode(frame, &mut bytes).unwrap();
        let has_content = memchr::memmem::find(&bytes, SECRET.as_bytes()).is_some();
        assert!(self.known.is_some() || !has_content, "a blind worker is sent {frame:?}");
        self.input.push(&bytes);
    }

    /// Handles one frame, and gives the next whole one that the host can read. Reads split anywhere.
    pub(super) fn advance(&mut self, world: &mut World) -> Option<WorkerFrame> {
        match self.input.pop().unwrap() {
            Some((HostFrame::Reply { id: RESOLVE_ID, answer }, _)) => {
                let Answer::Resolve { messages } = answer else {
                    panic!("a message cannot be read: {answer:?}")
                };
                let bytes = self.resolving.take().unwrap() as usize;
                assert!(messages.len() == 1 && messages[0].text.len() < bytes, "another message is read");
            }
            Some((frame, _)) => {
                if matches!(frame, HostFrame::Reply { answer: Answer::Mask { .. }, .. }) {
                    world.judge.observations.push("results masked");
                }
                self.read_an_old_message(&frame, world);
                self.agent.handle(frame).iter().for_each(|frame| self.send(frame));
            }
            None => {}
        }
        let all = self.pipe.len();
        let count = if world.rng.one_in(4) { world.rng.below(all as u64 + 1) as usize } else { all };
        self.output.push(self.pipe.drain(..count).as_slice());
        self.output.pop().unwrap().map(|(frame, _)| frame)
    }

    /// Once it has been compacted away, the host must load it from the store.
    fn read_an_old_message(&mut self, frame: &HostFrame, world: &mut World) {
        let Some(known) = &mut self.known else { return };
        let metas = match frame {
            HostFrame::Start(start) => &start.context[..],
            HostFrame::Reply { answer: Answer::Tools { results, .. }, .. } => results,
            _ => &[],
        };
        known.extend(metas.iter().map(|meta| (meta.handle(), meta.bytes)));
        if !known.is_empty() && self.resolving.is_none() && world.rng.one_in(2) {
            let (handle, bytes) = known[world.rng.below(known.len() as u64) as usize];
            self.resolving = Some(bytes);
            self.send(&WorkerFrame::Resolve { id: RESOLVE_ID, messages: List(vec![handle]) });
        }
    }

    fn send(&mut self, frame: &WorkerFrame) {
        self.codec.encode(frame, &mut self.pipe).unwrap();
    }
}
