//! `serve`.

use std::{io, time::Duration};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde_json::json;
use tokio_util::sync::CancellationToken;
use turnhost::{Error, Host, HostBuilder};

use super::{args::ServeArgs, cannot_start, output::Console, signals::stop_at_signal};
use crate::api::{Server, Token, TokenSource};

/// `settings` only says where the home is. The host that serves must know the token, to keep it out of runs.
pub fn serve(
    settings: &Host,
    builder: HostBuilder,
    args: &ServeArgs,
    console: &Console,
) -> Result<(), Error> {
    let (token, source) = Token::find(settings)?;
    let host = builder.set("token", token.expose()).build()?;
    raise_descriptor_limit();
    let runtime = tokio::runtime::Runtime::new().map_err(cannot_start)?;
    let served = runtime.block_on(async {
        // Caught before any run is claimed, so that a signal hands every run back.
        let signalled = stop_at_signal()?;
        if args.until_stdin_ends {
            cancel_at_end_of_stdin(signalled.clone());
        }
        let server = tokio::select! {
            biased;
            server = Server::start(host, &token, args.listen, &args.hostname, args.max_runs.get()) => server?,
            () = signalled.cancelled() => return Ok(()),
        };
        let url = server.url();
        match source {
            TokenSource::Variable => {}
            TokenSource::File(path) => console.note(&format!("the token is in {}", path.display())),
            TokenSource::Created(path) => console.note(&format!(
                "made the token {0} and kept it in {1}\nopen the console at {url}/#token={0}",
                token.expose(),
                path.display()
            )),
        }
        // Runs are live by now, so they are handed back even if the address cannot be printed.
        let announced = console.report(&json!({ "url": url }), || format!("listening on {url}"));
        let stop = async {
            if announced.is_ok() {
                signalled.cancelled().await;
                if !args.until_stdin_ends {
                    console
                        .note("handing back each run at its next safe point; signal again to stop at once");
                }
            }
        };
        server.serve_until(stop).await;
        announced
    });
    runtime.shutdown_timeout(Duration::from_secs(1));
    served
}

/// The read cannot be cancelled, so it gets a thread that nothing waits for.
fn cancel_at_end_of_stdin(stop: CancellationToken) {
    std::thread::spawn(move || {
        _ = io::copy(&mut io::stdin(), &mut io::sink());
        stop.cancel();
    });
}

/// Each live run and each event stream holds a few descriptors, and the usual soft limit is 1,024.
fn raise_descriptor_limit() {
    // Commands inherit the limit, and some close every descriptor up to it.
    const WANTED: u64 = 65_536;
    let limit = getrlimit(Resource::Nofile);
    let raised = limit.maximum.map_or(WANTED, |maximum| maximum.min(WANTED));
    let current = limit.current.map(|current| current.max(raised));
    if let Err(error) = setrlimit(Resource::Nofile, Rlimit { current, ..limit }) {
        tracing::warn!("cannot raise the limit on open files: {error}");
    }
}
