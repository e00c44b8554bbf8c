//! `turnhost serve`, and a client that sends exactly the headers that it is given.

use std::{
    io::{BufRead, BufReader, Read, Write},
    net::TcpStream,
    time::Duration,
};

use rustix::process::Signal;
use serde_json::Value;

use super::{Live, Ran, World, json_lines, text};

pub const TOKEN: &str = "the-token-of-the-tests";
const HANG: Duration = Duration::from_secs(300);

/// Dropping it kills the server.
pub struct Server {
    pub process: Live,
    pub client: Client,
}

pub struct Client {
    pub address: String,
    pub token: String,
}

impl World {
    /// Starts `serve` on a free port, with [`TOKEN`] and these further flags.
    pub fn serve(&self, flags: &[&str]) -> Server {
        let mut command = self.command(&[&["serve", "--json", "--listen", "127.0.0.1:0"], flags].concat());
        command.env("TURNHOST_TOKEN", TOKEN);
        Server::await_address(Live::start(command))
    }
}

impl Server {
    pub fn await_address(mut process: Live) -> Self {
        let Some(line) = process.line() else { panic!("{:?}", process.finish()) };
        let address = text(&json_lines(&line)[0]["url"]).trim_start_matches("http://").to_owned();
        Self { process, client: Client { address, token: TOKEN.to_owned() } }
    }

    /// Sends SIGTERM, and expects a clean exit.
    pub fn stop(self) -> Ran {
        self.process.signal(Signal::TERM);
        self.process.finish().exits(0)
    }
}

impl std::ops::Deref for Server {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}

impl Client {
    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }

    /// Sends a request such as `GET /healthz`. `headers` replace the usual ones, and an empty one is left out.
    /// HTTP/1.0 keeps this simple, since a body then ends with its connection.
    pub fn send(&self, request: &str, headers: &[(&str, &str)], body: &[u8]) -> Answered {
        let (bearer, length) = (format!("Bearer {}", self.token), body.len().to_string());
        let usual = [("host", &*self.address), ("authorization", &*bearer), ("content-length", &*length)];
        let usual = usual.iter().filter(|(name, _)| headers.iter().all(|(given, _)| given != name));
        let lines = usual.chain(headers).filter(|(_, value)| !value.is_empty());
        let head: String = lines.map(|(name, value)| format!("{name}: {value}\r\n")).collect();
        let mut stream = TcpStream::connect(&self.address).unwrap();
        stream.set_read_timeout(Some(HANG)).unwrap();
        stream.write_all(&[format!("{request} HTTP/1.0\r\n{head}\r\n").as_bytes(), body].concat()).unwrap();

        let (mut body, mut head) = (BufReader::new(stream), String::new());
        while !head.ends_with("\r\n\r\n") {
            assert_ne!(body.read_line(&mut head).unwrap(), 0, "{request} was answered only with {head:?}");
        }
        Answered { status: head.split(' ').nth(1).unwrap().parse().unwrap(), head, body }
    }

    pub fn get(&self, path: &str) -> Answered {
        self.send(&format!("GET {path}"), &[], b"")
    }

    pub fn post(&self, path: &str, body: Value) -> Answered {
        self.send(&format!("POST {path}"), &[], body.to_string().as_bytes())
    }

    pub fn put(&self, path: &str, body: &[u8]) -> Answered {
        self.send(&format!("PUT {path}"), &[], body)
    }

    /// Starts a run with these further fields, and gives its path.
    #[track_caller]
    pub fn start(&self, fields: Value) -> String {
        let answer = self.try_start(fields);
        let path = answer.header("location").to_owned();
        answer.json(201);
        path
    }

    pub fn try_start(&self, mut fields: Value) -> Answered {
        fields["prompt"] = "Do the task.".into();
        self.post("/v1/runs", fields)
    }

    /// Waits until the run at `path` is parked or over, and describes it.
    #[track_caller]
    pub fn settle(&self, path: &str) -> Value {
        self.get(&format!("{path}/events")).text(200);
        self.get(path).json(200)
    }
}

/// An answer whose body has yet to be read.
pub struct Answered {
    pub status: u16,
    head: String,
    body: BufReader<TcpStream>,
}

impl Answered {
    /// Empty if there is none.
    pub fn header(&self, name: &str) -> &str {
        self.head.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(": ")).unwrap_or_default()
    }

    #[track_caller]
    pub fn bytes(mut self, status: u16) -> Vec<u8> {
        let mut bytes = Vec::new();
        self.body.read_to_end(&mut bytes).unwrap();
        assert_eq!(self.status, status, "{:.2000}", String::from_utf8_lossy(&bytes));
        bytes
    }

    #[track_caller]
    pub fn text(self, status: u16) -> String {
        String::from_utf8(self.bytes(status)).unwrap()
    }

    #[track_caller]
    pub fn json(self, status: u16) -> Value {
        serde_json::from_str(&self.text(status)).unwrap()
    }

    /// Asserts that this is a problem with this status and code, and gives its detail.
    #[track_caller]
    pub fn problem(self, status: u16, code: &str) -> String {
        let media_type = self.header("content-type").to_owned();
        let problem = self.json(status);
        assert_eq!((&*media_type, text(&problem["code"])), ("application/problem+json", code), "{problem}");
        text(&problem["detail"]).to_owned()
    }

    /// The events of a stream as they come. Each frame's `id` must be its event's `seq`.
    pub fn events(&mut self) -> impl Iterator<Item = Value> {
        assert_eq!((self.status, self.header("content-type")), (200, "text/event-stream"));
        let mut id = None;
        self.body.by_ref().lines().map(Result::unwrap).filter_map(move |line| {
            id = line.strip_prefix("id: ").map(|id| id.parse::<u64>().unwrap()).or(id);
            let event: Value = serde_json::from_str(line.strip_prefix("data: ")?).unwrap();
            assert_eq!(id.take(), event["seq"].as_u64());
            Some(event)
        })
    }

    /// Reads up to the next event of this type.
    #[track_caller]
    pub fn until(&mut self, kind: &str) -> Value {
        self.events().find(|event| event["type"] == kind).unwrap_or_else(|| panic!("no {kind} came"))
    }
}
