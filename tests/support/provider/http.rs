//! One connection: as much of HTTP/1.1 as a provider's client uses.

use std::{
    collections::BTreeMap,
    io::{self, BufRead, BufReader, ErrorKind, Read, Write},
    net::TcpStream,
    sync::{Arc, Mutex},
    time::Duration,
};

use super::{Api, Reply, Request, State, lock, reply::Ending, stream};

const PING_INTERVAL: Duration = Duration::from_millis(10);

/// Answers requests until either side closes the connection.
pub(super) fn serve(mut socket: &TcpStream, state: &Mutex<State>) -> io::Result<()> {
    socket.set_nodelay(true)?;
    let mut reader = BufReader::new(socket);
    loop {
        let request = match read(&mut reader)? {
            Ok(request) => Arc::new(request),
            Err(path) => {
                let document = (lock(state).documents)(&path).map(|document| document.to_string());
                let (status, body) = document.map_or((404, String::new()), |body| (200, body));
                let response =
                    format!("HTTP/1.1 {status} Mock\r\ncontent-length: {}\r\n\r\n{body}", body.len());
                socket.write_all(response.as_bytes())?;
                continue;
            }
        };
        let (reply, receipt) = {
            let mut state = lock(state);
            let reply = state.rules.refuse(&request).unwrap_or_else(|| (state.answer)(&request));
            let receipt = state.rules.remember(&request, &reply);
            state.requests.push(request.clone());
            (reply, receipt)
        };
        if let Some(gate) = &reply.gate {
            wait(socket, state, || Ok(gate.is_open()))?;
        }
        let (status, kind, body) = match &reply.raw {
            Some((status, body)) => (*status, "application/json", body.clone()),
            None if request.settings["stream"] != true => {
                (200, "application/json", stream::document(&request, &reply, &receipt))
            }
            None => (200, "text/event-stream", stream::encode(&request, &reply, &receipt)),
        };
        socket.write_all((head(status, kind, &reply) + &chunk(&body)).as_bytes())?;
        match reply.ending {
            Ending::Broken => return Ok(()),
            Ending::Stall => {
                lock(state).stalls += 1;
                wait(socket, state, move || {
                    socket.write_all(chunk(": ping\n\n").as_bytes()).map(|()| false)
                })?;
            }
            _ => socket.write_all(b"0\r\n\r\n")?,
        }
    }
}

/// The next request, or its path if that is no API's.
fn read(reader: &mut BufReader<&TcpStream>) -> io::Result<Result<Request, String>> {
    let lines = reader.by_ref().lines().take_while(|line| !line.as_ref().is_ok_and(String::is_empty));
    let lines = lines.collect::<io::Result<Vec<_>>>()?;
    let path = lines.first().and_then(|line| line.split(' ').nth(1)).ok_or(ErrorKind::UnexpectedEof)?;
    let headers = lines.iter().filter_map(|line| line.split_once(": "));
    let headers: BTreeMap<_, _> =
        headers.map(|(name, value)| (name.to_lowercase(), value.to_owned())).collect();
    let mut body = vec![0; headers.get("content-length").map_or(0, |length| length.parse().unwrap())];
    reader.read_exact(&mut body)?;
    let api = match path.rsplit(['/', ':']).next() {
        Some("completions") => Api::Chat,
        Some("messages" | "streamRawPredict") => Api::Messages,
        Some("responses") => Api::Responses,
        _ => return Ok(Err(path.to_owned())),
    };
    Ok(Ok(Request::parse(api, path, headers, String::from_utf8(body).unwrap())))
}

fn head(status: u16, kind: &str, reply: &Reply) -> String {
    let headers: String = reply.headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")).collect();
    format!("HTTP/1.1 {status} Mock\r\ncontent-type: {kind}\r\ntransfer-encoding: chunked\r\n{headers}\r\n")
}

/// An empty chunk would end the body.
fn chunk(text: &str) -> String {
    if text.is_empty() { String::new() } else { format!("{:x}\r\n{text}\r\n", text.len()) }
}

/// Waits until `is_over`, and fails if the client hangs up first.
fn wait(
    socket: &TcpStream,
    state: &Mutex<State>,
    mut is_over: impl FnMut() -> io::Result<bool>,
) -> io::Result<()> {
    socket.set_read_timeout(Some(PING_INTERVAL))?;
    let is_silent = |error: io::Error| matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted);
    loop {
        match is_over() {
            Ok(true) => return socket.set_read_timeout(None),
            Ok(false) if socket.peek(&mut [0]).is_err_and(is_silent) => {}
            _ => {
                lock(state).hang_ups += 1;
                return Err(ErrorKind::ConnectionAborted.into());
            }
        }
    }
}
