//! The standard streams, used so that no error is lost.

use std::{
    fs::File,
    io::{self, Read, Write},
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};

use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};

const STDIN_CHUNK_BYTES: usize = 64 * 1024;

/// A standard stream's own descriptor. Rust's handles report success when it is not open for writing.
pub fn descriptor(stream: impl std::os::fd::AsFd) -> io::Result<File> {
    stream.as_fd().try_clone_to_owned().map(File::from)
}

/// Writes all of `bytes`, also to a descriptor that its other users have made non-blocking.
pub fn write_all(mut file: &File, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        match file.write(bytes) {
            Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
            Ok(count) => bytes = &bytes[count..],
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                std::thread::sleep(Duration::from_millis(1))
            }
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

/// Stdin, read on a detached thread, since a read from a terminal may never return.
pub fn stdin() -> impl AsyncRead + Send + Unpin + 'static {
    let (mut writer, reader) = tokio::io::duplex(STDIN_CHUNK_BYTES);
    let runtime = tokio::runtime::Handle::current();
    std::thread::spawn(move || {
        let mut chunk = vec![0; STDIN_CHUNK_BYTES];
        loop {
            match io::stdin().read(&mut chunk) {
                Ok(count @ 1..) if runtime.block_on(writer.write_all(&chunk[..count])).is_ok() => {}
                Err(error)
                    if matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted) =>
                {
                    std::thread::sleep(Duration::from_millis(1));
                }
                _ => return,
            }
        }
    });
    reader
}

/// A standard stream that is written at once, so that no error can hide in a buffer.
pub struct UnbufferedWriter(pub io::Result<File>);

impl AsyncWrite for UnbufferedWriter {
    fn poll_write(self: Pin<&mut Self>, _: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let file = self.0.as_ref().map_err(|error| io::Error::other(error.to_string()))?;
        Poll::Ready(write_all(file, bytes).map(|()| bytes.len()))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}
