//! A loopback HTTP server that stands for one of the user's services, and remembers what it was asked.

use std::{
    convert::Infallible,
    io::{Seek, Write},
    net::SocketAddr,
    path::PathBuf,
    process::Command,
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering},
    },
};

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::{Request, Response, body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use tokio::runtime::Runtime;

/// Dropping it closes the server.
pub struct Service {
    pub address: SocketAddr,
    seen: Arc<Seen>,
    _runtime: Runtime,
}

#[derive(Default)]
struct Seen {
    connections: AtomicUsize,
    requests: Mutex<Vec<Request<Bytes>>>,
}

impl Service {
    pub fn start(answer: impl Fn(&Request<Bytes>) -> Response<Bytes> + Send + Sync + 'static) -> Self {
        Self::at("127.0.0.1:0", answer)
    }

    pub fn at(
        address: &str,
        answer: impl Fn(&Request<Bytes>) -> Response<Bytes> + Send + Sync + 'static,
    ) -> Self {
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        let listener = runtime.block_on(tokio::net::TcpListener::bind(address)).unwrap();
        let (address, seen, answer) =
            (listener.local_addr().unwrap(), Arc::<Seen>::default(), Arc::new(answer));
        let record = seen.clone();
        runtime.spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                record.connections.fetch_add(1, Ordering::SeqCst);
                let (record, answer) = (record.clone(), answer.clone());
                let service = service_fn(move |request: Request<Incoming>| {
                    let (record, answer) = (record.clone(), answer.clone());
                    async move {
                        let (head, body) = request.into_parts();
                        let request = Request::from_parts(head, body.collect().await.unwrap().to_bytes());
                        let response = answer(&request).map(Full::new);
                        record.requests.lock().unwrap().push(request);
                        Ok::<_, Infallible>(response)
                    }
                });
                tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), service));
            }
        });
        Self { address, seen, _runtime: runtime }
    }

    /// Answers every request alike.
    pub fn answering(status: u16, body: &'static str) -> Self {
        Self::start(move |_| Response::builder().status(status).body(body.into()).unwrap())
    }

    /// Serves the repositories in `root` through git's own CGI program, to those who send `authorization`.
    pub fn git(root: PathBuf, authorization: String) -> Self {
        Self::start(move |request| {
            let header = |name| request.headers().get(name).map_or("", |value| value.to_str().unwrap());
            if header("authorization") != authorization {
                return Response::builder().status(401).body(Bytes::new()).unwrap();
            }
            let mut body = tempfile::tempfile().unwrap();
            body.write_all(request.body()).and_then(|()| body.rewind()).unwrap();
            let variables = [
                ("GIT_PROJECT_ROOT", root.to_str().unwrap()),
                ("GIT_HTTP_EXPORT_ALL", "1"),
                ("REMOTE_USER", "agent"),
                ("REQUEST_METHOD", request.method().as_str()),
                ("PATH_INFO", request.uri().path()),
                ("QUERY_STRING", request.uri().query().unwrap_or_default()),
                ("CONTENT_TYPE", header("content-type")),
            ];
            let output =
                Command::new("git").arg("http-backend").envs(variables).stdin(body).output().unwrap().stdout;
            let end = memchr::memmem::find(&output, b"\r\n\r\n").unwrap();
            let headers =
                str::from_utf8(&output[..end]).unwrap().lines().filter_map(|line| line.split_once(": "));
            let response =
                headers.fold(Response::builder(), |response, (name, value)| response.header(name, value));
            response.body(Bytes::copy_from_slice(&output[end + 4..])).unwrap()
        })
    }

    pub fn url(&self, path: &str) -> String {
        format!("http://{}{path}", self.address)
    }

    pub fn connections(&self) -> usize {
        self.seen.connections.load(Ordering::SeqCst)
    }

    pub fn requests(&self) -> Vec<Request<Bytes>> {
        self.seen.requests.lock().unwrap().clone()
    }
}
