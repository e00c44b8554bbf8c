//! A Rust loop inside the host. It exchanges the same bytes as any other worker.

use std::task::{Context, Poll};

use futures_util::future::BoxFuture;
use turnhost_wire::{Codec, Deframer, FrameError, WorkerFrame};
use turnhost_worker::{BlindLoop, Loop};

use super::link::Pipe;

#[derive(Default)]
pub(super) struct InlinePipe {
    agent: BlindLoop,
    input: Deframer,
    output: Vec<u8>,
    failure: Option<FrameError>,
}

impl InlinePipe {
    pub(super) fn start(agent: BlindLoop) -> Self {
        let mut pipe = Self { agent, ..Self::default() };
        pipe.failure = Codec::Bincode.encode(&WorkerFrame::Hello(pipe.agent.hello()), &mut pipe.output).err();
        pipe
    }

    fn answer(&mut self) -> Result<(), FrameError> {
        while let Some((frame, _)) = self.input.pop()? {
            for answer in self.agent.handle(frame) {
                Codec::Bincode.encode(&answer, &mut self.output)?;
            }
        }
        Ok(())
    }
}

impl Pipe for InlinePipe {
    fn write(&mut self, bytes: Vec<u8>) {
        if self.failure.is_none() {
            self.input.push(&bytes);
            self.failure = self.answer().err();
        }
    }

    fn backlog(&self) -> usize {
        0
    }

    fn advance(&mut self, _: &mut Context<'_>) {}

    fn poll_read(&mut self, _: &mut Context<'_>, frames: &mut Deframer) -> Poll<bool> {
        if self.output.is_empty() {
            // No waker is needed: the loop speaks only after `write`, whose caller polls again.
            return if self.failure.is_some() { Poll::Ready(false) } else { Poll::Pending };
        }
        frames.push(&std::mem::take(&mut self.output));
        Poll::Ready(true)
    }

    fn end(self: Box<Self>) -> BoxFuture<'static, (String, String)> {
        let ending = self.failure.map(|error| format!("failed: {error}")).unwrap_or_default();
        Box::pin(std::future::ready((ending, String::new())))
    }
}
