//! The host's end of the pipe, against any bytes from the other.

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use turnhost_executor::{
    Client, FileRequest, Frame, GREETING, Invocation, Program, Start, Streams, Workspace,
    shortage::is_shortage,
};

use super::*;

const READ_BYTES: u32 = 4;

pub(in crate::sandbox) fn plain_start() -> Start {
    Start {
        workspace: Workspace::Existing("/".into()),
        as_owner: false,
        listen: false,
        max_processes: None,
        max_memory_mib: None,
        max_file_mib: None,
        keeps_jobs: false,
    }
}

/// The frames of all that an executor sends on a stream: a message unless that is empty, and then `bytes`.
fn answer(stream: u32, message: &str, bytes: &[u8]) -> Vec<u8> {
    let mut frames = Vec::new();
    if !message.is_empty() {
        let bytes = &[&(message.len() as u32).to_be_bytes(), message.as_bytes()].concat();
        Frame::Data { stream, bytes }.encode(&mut frames);
    }
    for frame in [Frame::Data { stream, bytes }, Frame::Finish { stream }, Frame::Close { stream }] {
        frame.encode(&mut frames);
    }
    frames
}

/// What a command on the streams 1 to 3 and a read on 4 come to, while 5 accepts and 6 stops.
async fn play(bytes: &[u8]) -> (Exit, Result<Vec<u8>, FileError>) {
    let (near, mut far) = tokio::io::duplex(1 << 20);
    let (input, output) = tokio::io::split(near);
    let start = async {
        far.write_all(GREETING.as_bytes()).await.unwrap();
        far.read_u8().await.unwrap();
        far.write_all(&answer(0, r#"{"Ok":{}}"#, b"")).await.unwrap();
    };
    let (connected, ()) =
        tokio::join!(Client::connect(input, output, plain_start(), || Duration::MAX), start);
    let (client, kill) = (connected.unwrap().0, CancellationToken::new());
    let invocation = Invocation { program: Program::Script(String::new()), variables: Default::default() };
    let streams = Streams { stdin: None, stdout: &mut tokio::io::sink(), stderr: None };
    let read = FileRequest::Read { path: "a".into(), access: Access::Read, offset: 0, length: READ_BYTES };
    let (ending, read, _, stopped, _) = tokio::join!(
        biased;
        client.execute(invocation, streams, Duration::MAX, &kill),
        client.file(read, Vec::new()),
        async { client.accept()().await },
        client.stop(),
        async { far.write_all(bytes).await.and(far.shutdown().await) },
    );
    assert!(!stopped.is_err_and(|error| is_shortage(&error)));
    (ending.unwrap().exit, read.map(|(_, bytes)| bytes))
}

/// Each request ends, within its bounds, and no answer passes for a shortage of the host's own.
#[test]
fn fuzz_executor() {
    fn played(bytes: &[u8]) -> (Exit, Result<Vec<u8>, FileError>) {
        tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap().block_on(play(bytes))
    }
    let session = |exit: &str, read: &str, content: &[u8]| {
        let ending = format!(r#"{{"Ok":{{"exit":{exit},"leaves_jobs":false}}}}"#);
        let mut bytes = Vec::new();
        Frame::Heartbeat { ms: 1 }.encode(&mut bytes);
        Frame::Credit { stream: 2, bytes: 0 }.encode(&mut bytes);
        bytes.extend([answer(1, &ending, b""), answer(2, "", b"out"), answer(3, "", b"")].concat());
        bytes.extend(
            [answer(4, read, content), answer(5, "null", b""), answer(6, r#"{"Ok":null}"#, b"")].concat(),
        );
        bytes
    };
    let excerpt = r#"{"Ok":{"Read":{"size":4,"modified":[0,0]}}}"#;
    let seeds = vec![
        session(r#"{"Code":7}"#, excerpt, b"text"),
        session(r#"{"Code":256}"#, excerpt, b"too long"),
        session(
            r#"{"NotStarted":{"code":0,"reason":"(os error 24)"}}"#,
            r#"{"Err":{"Failed":"(os error 24)"}}"#,
            b"",
        ),
    ];
    assert!(matches!(played(&seeds[0]), (Exit::Code(7), Ok(bytes)) if bytes == b"text"));
    crate::fuzz::fuzz(crate::fuzz::with_mutations(seeds, 500), |bytes| {
        let (exit, read) = played(bytes);
        match exit {
            Exit::Code(code) => assert!((0..=255).contains(&code)),
            Exit::NotStarted { code, reason } => assert!(code != 0 && !is_shortage(&reason)),
            Exit::Lost { reason } => assert!(!is_shortage(&reason)),
            Exit::Killed { .. } => {}
        }
        assert!(read.map_or_else(|error| !is_shortage(&error), |bytes| bytes.len() <= READ_BYTES as usize));

        let mut rest = bytes;
        while let Ok(Some((frame, length))) = Frame::decode(rest) {
            let mut encoded = Vec::new();
            frame.encode(&mut encoded);
            assert_eq!(encoded, rest[..length]);
            rest = &rest[length..];
        }
    });
}
