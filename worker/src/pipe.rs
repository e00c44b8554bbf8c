//! Connects a loop to the host.

use std::io::{self, Read, Write};

use turnhost_wire::{Codec, Deframer, Hello, HostFrame, WorkerFrame};

/// An agent loop: frames in, frames out, and no I/O of its own.
pub trait Loop {
    /// How the loop introduces itself.
    fn hello(&self) -> Hello;

    /// Takes the host's next frame, and returns the frames to send. The loop is over once it sends `finish`.
    fn handle(&mut self, frame: HostFrame) -> Vec<WorkerFrame>;
}

/// Runs `agent` until it finishes or the host closes the pipe.
pub fn run(
    mut agent: impl Loop,
    codec: Codec,
    mut input: impl Read,
    mut output: impl Write,
) -> io::Result<()> {
    let mut outgoing = vec![WorkerFrame::Hello(agent.hello())];
    let mut deframer = Deframer::default();
    let mut chunk = [0; 16 * 1024];
    loop {
        // One write for all frames wakes the host once.
        let mut bytes = Vec::new();
        for frame in &outgoing {
            codec.encode(frame, &mut bytes).map_err(io::Error::other)?;
        }
        output.write_all(&bytes)?;
        output.flush()?;
        if matches!(outgoing.last(), Some(WorkerFrame::Finish { .. })) {
            return Ok(());
        }
        outgoing = loop {
            if let Some((frame, _)) = deframer.pop().map_err(io::Error::other)? {
                break agent.handle(frame);
            }
            match input.read(&mut chunk) {
                Ok(0) => return Ok(()),
                Ok(count) => deframer.push(&chunk[..count]),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        };
    }
}
