//! A worker that is a process, in the jail or in a container, on its stdin and stdout.

use std::{
    collections::VecDeque,
    mem::MaybeUninit,
    pin::Pin,
    task::{Context, Poll, Waker, ready},
};

use bytes::{Buf, Bytes};
use futures_util::future::BoxFuture;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use turnhost_wire::Deframer;

use super::link::Pipe;

const READ_BYTES_MAX: usize = 16 * 1024;

pub(super) struct ProcessPipe<Stdin, Stdout> {
    stdin: Stdin,
    stdout: Stdout,
    /// Awaiting it is [`Pipe::end`], and dropping it ends the worker too.
    end: BoxFuture<'static, (String, String)>,
    queue: VecDeque<Bytes>,
    backlog: usize,
}

impl<Stdin, Stdout> ProcessPipe<Stdin, Stdout> {
    pub(super) fn new(stdin: Stdin, stdout: Stdout, end: BoxFuture<'static, (String, String)>) -> Self {
        Self { stdin, stdout, end, queue: VecDeque::new(), backlog: 0 }
    }
}

impl<Stdin, Stdout> Pipe for ProcessPipe<Stdin, Stdout>
where
    Stdin: AsyncWrite + Send + Unpin + 'static,
    Stdout: AsyncRead + Send + Unpin + 'static,
{
    fn write(&mut self, bytes: Vec<u8>) {
        self.backlog += bytes.len();
        self.queue.push_back(bytes.into());
        self.advance(&mut Context::from_waker(Waker::noop()));
    }

    fn backlog(&self) -> usize {
        self.backlog
    }

    fn advance(&mut self, cx: &mut Context<'_>) {
        while let Some(front) = self.queue.front_mut() {
            let Poll::Ready(written) = Pin::new(&mut self.stdin).poll_write(cx, front) else { return };
            // A worker that has closed its stdin may still have said `finish`, so the verdict is the reader's.
            let taken = written.unwrap_or(front.len());
            self.backlog -= taken;
            front.advance(taken);
            if front.is_empty() {
                self.queue.pop_front();
            }
        }
    }

    fn poll_read(&mut self, cx: &mut Context<'_>, frames: &mut Deframer) -> Poll<bool> {
        self.advance(cx);
        let mut chunk = [MaybeUninit::uninit(); READ_BYTES_MAX];
        let mut chunk = ReadBuf::uninit(&mut chunk);
        let read = ready!(Pin::new(&mut self.stdout).poll_read(cx, &mut chunk));
        frames.push(chunk.filled());
        Poll::Ready(read.is_ok() && !chunk.filled().is_empty())
    }

    fn end(self: Box<Self>) -> BoxFuture<'static, (String, String)> {
        Box::pin(async move {
            // The pipes stay open until the end, or closing them would be what the worker died of.
            let Self { stdin: _stdin, stdout: _stdout, end, .. } = *self;
            end.await
        })
    }
}
