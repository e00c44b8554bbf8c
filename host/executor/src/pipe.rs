//! Many streams of bytes over one. Neither end trusts the other.
//!
//! A stream's sender may be only a window ahead of its reader. So memory is bounded, and a stream that nobody reads
//! delays no other. A heartbeat goes ahead of all data, so that a slow link is not taken for a dead one.

use std::{
    collections::{HashMap, VecDeque},
    io, mem,
    pin::Pin,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    task::{Context, Poll, Waker},
};

use tokio::{
    io::{AsyncBufReadExt, AsyncRead, AsyncWrite, AsyncWriteExt, BufReader, ReadBuf},
    sync::Notify,
};
use tokio_util::sync::CancellationToken;

use crate::frame::{DATA_BYTES_MAX, Frame, REQUEST_BYTES_MAX};

const WINDOW_BYTES: usize = 512 * 1024;
/// More than the windows of all streams that a host opens. Only an end that has stopped reading lets it fill.
const UNSENT_BYTES_MAX: usize = 96 * 1024 * 1024;
/// After so many, other tasks get a turn. The runtime counts only reads, and one read can bring thousands.
const FRAMES_PER_TURN: usize = 1024;

/// What arrives that is not for an open stream.
pub(crate) enum Arrival<'a> {
    Request(&'a [u8], Vec<Stream>),
    Heartbeat { ms: u32 },
}

/// One end of the pipe.
#[derive(Default)]
pub(crate) struct Pipe {
    state: Mutex<State>,
    has_unsent: Notify,
    pub(crate) broken: CancellationToken,
}

#[derive(Default)]
struct State {
    streams: HashMap<u32, StreamState>,
    next_stream: u32,
    /// Whole frames, in batches of about one frame of data.
    unsent: VecDeque<Vec<u8>>,
    unsent_bytes: usize,
    /// The newest heartbeat that is still to be sent.
    heartbeat_ms: Option<u32>,
    /// Why the pipe broke.
    failure: Option<String>,
}

impl State {
    /// What to write next.
    fn take_batch(&mut self) -> Option<Vec<u8>> {
        if let Some(ms) = self.heartbeat_ms.take() {
            let mut batch = Vec::new();
            Frame::Heartbeat { ms }.encode(&mut batch);
            return Some(batch);
        }
        let batch = self.unsent.pop_front()?;
        self.unsent_bytes -= batch.len();
        Some(batch)
    }
}

#[derive(Default)]
struct StreamState {
    received: VecDeque<u8>,
    /// Bytes that were read, and for which the sender has had no credit yet.
    uncredited: usize,
    /// Bytes that were sent, and for which no credit has come yet.
    in_flight: usize,
    /// What the other end has done.
    is_finished: bool,
    is_closed: bool,
    reader: Option<Waker>,
    writer: Option<Waker>,
}

impl StreamState {
    fn wake(&mut self) {
        for waker in [self.reader.take(), self.writer.take()].into_iter().flatten() {
            waker.wake();
        }
    }
}

impl Pipe {
    /// Carries frames until the pipe breaks. `arrive` breaks it by returning an error.
    pub(crate) async fn carry(
        self: &Arc<Self>,
        input: impl AsyncRead + Unpin,
        output: impl AsyncWrite + Unpin,
        arrive: impl FnMut(Arrival) -> Result<(), &'static str>,
    ) {
        // In no fixed order, or a flood of input would use up each of the task's turns before anything is written.
        let ended = tokio::select! {
            () = self.broken.cancelled() => return,
            ended = self.read_frames(input, arrive) => ended,
            ended = self.write_frames(output) => ended,
        };
        self.fail(ended.map_or_else(|error| error.to_string(), |()| "the pipe closed".to_owned()));
    }

    async fn read_frames(
        self: &Arc<Self>,
        input: impl AsyncRead + Unpin,
        mut arrive: impl FnMut(Arrival) -> Result<(), &'static str>,
    ) -> io::Result<()> {
        let mut input = BufReader::with_capacity(DATA_BYTES_MAX, input);
        let mut pending = Vec::new();
        let mut frames = 0;
        loop {
            let count = match input.fill_buf().await? {
                [] => return Ok(()),
                bytes => {
                    pending.extend_from_slice(bytes);
                    bytes.len()
                }
            };
            input.consume(count);
            let mut done = 0;
            while let Some((frame, length)) = Frame::decode(&pending[done..]).map_err(io::Error::other)? {
                if let Some(arrival) = self.receive(frame).map_err(io::Error::other)? {
                    arrive(arrival).map_err(io::Error::other)?;
                }
                done += length;
                frames += 1;
            }
            pending.drain(..done);
            if frames >= FRAMES_PER_TURN {
                frames = 0;
                tokio::task::yield_now().await;
            }
        }
    }

    async fn write_frames(&self, mut output: impl AsyncWrite + Unpin) -> io::Result<()> {
        loop {
            let Some(batch) = self.state().take_batch() else {
                output.flush().await?;
                self.has_unsent.notified().await;
                continue;
            };
            output.write_all(&batch).await?;
        }
    }

    fn receive<'a>(self: &Arc<Self>, frame: Frame<'a>) -> Result<Option<Arrival<'a>>, &'static str> {
        let mut state = self.state();
        let number = match frame {
            Frame::Heartbeat { ms } => return Ok(Some(Arrival::Heartbeat { ms })),
            Frame::Open { stream, .. } if stream != state.next_stream => {
                return Err("a request is out of turn");
            }
            Frame::Open { count, request, .. } => {
                return Ok(Some(Arrival::Request(request, self.add_streams(&mut state, count))));
            }
            Frame::Data { stream, .. }
            | Frame::Credit { stream, .. }
            | Frame::Finish { stream }
            | Frame::Close { stream } => stream,
        };
        // This end may have closed the stream meanwhile.
        let Some(stream) = state.streams.get_mut(&number) else { return Ok(None) };
        match frame {
            Frame::Data { bytes, .. } => {
                if stream.is_finished || stream.is_closed {
                    return Err("a stream has data after its end");
                }
                if stream.received.len() + stream.uncredited + bytes.len() > WINDOW_BYTES {
                    return Err("a stream has more data than it had room for");
                }
                stream.received.extend(bytes);
            }
            Frame::Credit { bytes, .. } => {
                let rest = stream.in_flight.checked_sub(bytes as usize);
                stream.in_flight = rest.ok_or("a stream has credit for data that was not sent")?;
            }
            Frame::Finish { .. } => stream.is_finished = true,
            _ => stream.is_closed = true,
        }
        stream.wake();
        Ok(None)
    }

    /// Opens `count` streams for a request. If the pipe is broken, so are they.
    pub(crate) fn open(self: &Arc<Self>, request: &[u8], count: u8) -> io::Result<Vec<Stream>> {
        if request.len() >= REQUEST_BYTES_MAX {
            return Err(rustix::io::Errno::TOOBIG.into());
        }
        let mut state = self.state();
        let frame = Frame::Open { stream: state.next_stream, count, request };
        self.enqueue(&mut state, &frame);
        Ok(self.add_streams(&mut state, count))
    }

    fn add_streams(self: &Arc<Self>, state: &mut State, count: u8) -> Vec<Stream> {
        let add = |_| {
            let number = state.next_stream;
            state.next_stream = number.wrapping_add(1);
            state.streams.insert(number, StreamState::default());
            Stream { pipe: self.clone(), number, is_shut_down: false }
        };
        (0..count).map(add).collect()
    }

    pub(crate) fn send_heartbeat(&self, ms: u32) {
        self.state().heartbeat_ms = Some(ms);
        self.has_unsent.notify_one();
    }

    fn enqueue(&self, state: &mut State, frame: &Frame) {
        if state.unsent_bytes > UNSENT_BYTES_MAX {
            self.fail_with(state, "the other end does not read".to_owned());
        }
        if state.failure.is_some() {
            return;
        }
        let mut batch = state.unsent.pop_back_if(|last| last.len() < DATA_BYTES_MAX).unwrap_or_default();
        state.unsent_bytes -= batch.len();
        frame.encode(&mut batch);
        state.unsent_bytes += batch.len();
        state.unsent.push_back(batch);
        self.has_unsent.notify_one();
    }

    /// Breaks the pipe. The first reason stands.
    pub(crate) fn fail(&self, reason: String) {
        self.fail_with(&mut self.state(), reason);
    }

    fn fail_with(&self, state: &mut State, reason: String) {
        state.failure.get_or_insert(reason);
        state.unsent.clear();
        state.unsent_bytes = 0;
        state.streams.values_mut().for_each(StreamState::wake);
        self.broken.cancel();
    }

    pub(crate) fn failure(&self) -> Option<String> {
        self.state().failure.clone()
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// One stream. Reading ends cleanly only if the other end has shut its writing down, and never because the pipe broke.
pub struct Stream {
    pipe: Arc<Pipe>,
    number: u32,
    is_shut_down: bool,
}

impl Stream {
    /// Waits until the other end has dropped the stream, or the pipe has broken.
    pub(crate) async fn closed(&mut self) {
        std::future::poll_fn(|task| {
            let state = &mut *self.pipe.state();
            let stream = state.streams.entry(self.number).or_default();
            if stream.is_closed || state.failure.is_some() {
                return Poll::Ready(());
            }
            stream.writer = Some(task.waker().clone());
            Poll::Pending
        })
        .await
    }
}

fn cut_off(failure: Option<&str>) -> io::Error {
    io::Error::new(io::ErrorKind::BrokenPipe, failure.unwrap_or("the other end closed the stream"))
}

impl AsyncRead for Stream {
    fn poll_read(self: Pin<&mut Self>, task: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        let state = &mut *self.pipe.state();
        let stream = state.streams.entry(self.number).or_default();
        if stream.received.is_empty() {
            if stream.is_finished {
                return Poll::Ready(Ok(()));
            } else if stream.is_closed || state.failure.is_some() {
                return Poll::Ready(Err(cut_off(state.failure.as_deref())));
            }
            stream.reader = Some(task.waker().clone());
            return Poll::Pending;
        }
        let available = stream.received.as_slices().0;
        let count = available.len().min(buffer.remaining());
        buffer.put_slice(&available[..count]);
        stream.received.drain(..count);
        stream.uncredited += count;
        if stream.uncredited >= WINDOW_BYTES / 4 {
            let bytes = mem::take(&mut stream.uncredited) as u32;
            self.pipe.enqueue(state, &Frame::Credit { stream: self.number, bytes });
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Stream {
    fn poll_write(self: Pin<&mut Self>, task: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        // The other end would break the whole pipe for it.
        if self.is_shut_down {
            return Poll::Ready(Err(cut_off(Some("the stream has been shut down"))));
        }
        let state = &mut *self.pipe.state();
        let stream = state.streams.entry(self.number).or_default();
        if stream.is_closed || state.failure.is_some() {
            return Poll::Ready(Err(cut_off(state.failure.as_deref())));
        }
        if stream.in_flight == WINDOW_BYTES {
            stream.writer = Some(task.waker().clone());
            return Poll::Pending;
        }
        let count = bytes.len().min(DATA_BYTES_MAX).min(WINDOW_BYTES - stream.in_flight);
        stream.in_flight += count;
        self.pipe.enqueue(state, &Frame::Data { stream: self.number, bytes: &bytes[..count] });
        Poll::Ready(Ok(count))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        self.is_shut_down = true;
        self.pipe.enqueue(&mut self.pipe.state(), &Frame::Finish { stream: self.number });
        Poll::Ready(Ok(()))
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        let mut state = self.pipe.state();
        state.streams.remove(&self.number);
        self.pipe.enqueue(&mut state, &Frame::Close { stream: self.number });
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::AsyncReadExt;

    use super::*;

    /// Carries `pipe` over a link that holds little, and gives the link's other end.
    fn carried(pipe: &Arc<Pipe>) -> tokio::io::DuplexStream {
        let (near, far) = tokio::io::duplex(1024);
        let (input, output) = tokio::io::split(near);
        let pipe = pipe.clone();
        tokio::spawn(async move { pipe.carry(input, output, |_| Ok(())).await });
        far
    }

    #[tokio::test]
    async fn a_heartbeat_overtakes_the_data_that_waits_for_a_slow_link() {
        let pipe = Arc::new(Pipe::default());
        let mut far = carried(&pipe);
        let mut stream = pipe.open(b"{}", 1).unwrap().remove(0);
        stream.write_all(&vec![0; WINDOW_BYTES]).await.unwrap();
        let mut bytes = vec![0; 2 * DATA_BYTES_MAX];
        far.read_exact(&mut bytes[..1]).await.unwrap();
        pipe.send_heartbeat(7);
        far.read_exact(&mut bytes[1..]).await.unwrap();

        let mut rest = &bytes[..];
        let mut frames = std::iter::from_fn(|| {
            let (frame, length) = Frame::decode(rest).unwrap()?;
            rest = &rest[length..];
            Some(frame)
        });
        assert!(frames.any(|frame| frame == Frame::Heartbeat { ms: 7 }));
    }

    #[tokio::test]
    async fn each_breach_of_the_protocol_breaks_the_pipe() {
        let data = || Frame::Data { stream: 0, bytes: &[0; DATA_BYTES_MAX] };
        let cases = [
            (
                Vec::from_iter((0..=WINDOW_BYTES / DATA_BYTES_MAX).map(|_| data())),
                "more data than it had room for",
            ),
            (vec![Frame::Finish { stream: 0 }, data()], "after its end"),
            (vec![Frame::Close { stream: 0 }, data()], "after its end"),
            (vec![Frame::Credit { stream: 0, bytes: 1 }], "was not sent"),
            (vec![Frame::Open { stream: 0, count: 1, request: b"" }], "out of turn"),
        ];
        for (frames, cause) in cases {
            let pipe = Arc::new(Pipe::default());
            let _unread = pipe.open(b"{}", 1).unwrap();
            let mut bytes = Vec::new();
            frames.iter().for_each(|frame| frame.encode(&mut bytes));
            pipe.carry(&bytes[..], tokio::io::sink(), |_| Ok(())).await;
            assert!(pipe.failure().unwrap().contains(cause), "{cause}: {:?}", pipe.failure());
        }
    }

    #[tokio::test]
    async fn a_flood_of_small_frames_leaves_other_tasks_their_turns() {
        let mut bytes = Vec::new();
        (0..100_000).for_each(|_| Frame::Heartbeat { ms: 1 }.encode(&mut bytes));
        let other = tokio::spawn(async {});
        Arc::new(Pipe::default()).carry(&bytes[..], tokio::io::sink(), |_| Ok(())).await;
        assert!(other.is_finished());
    }

    #[tokio::test]
    async fn a_write_after_a_shutdown_fails_alone() {
        let pipe = Arc::new(Pipe::default());
        let mut stream = pipe.open(b"{}", 1).unwrap().remove(0);
        stream.shutdown().await.unwrap();
        assert!(stream.write_all(b"late").await.is_err());
        assert_eq!(pipe.failure(), None);
    }
}
