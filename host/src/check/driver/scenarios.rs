//! What every driver must do.

use std::{fmt::Debug, fs, sync::Arc, time::Duration};

use futures_util::{FutureExt, future::BoxFuture};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpListener,
};
use turnhost_checkpoints::Deadline;
use turnhost_contracts::{ErrorCode, SandboxLevel};
use turnhost_executor::{Query, lines};

use super::{DriverTrial, Mismatch, SCENARIO_WAIT_MAX};
use crate::sandbox::{Access, Exit, FileError, Sandbox, Spec};

/// The value of the sandbox's variable `CHECK`.
pub(super) const VALUE: &str = "a 'quoted' $value";

pub(super) struct DriverScenario {
    pub name: &'static str,
    pub rule: &'static str,
    /// The levels that make no such promise.
    pub except: &'static [SandboxLevel],
    pub play: for<'a> fn(&'a mut DriverTrial) -> BoxFuture<'a, Result<(), Mismatch>>,
}

macro_rules! scenarios {
    ($($name:ident $(except [$($level:ident),+])?: $rule:literal,)+) => {
        pub(super) const SCENARIOS: &[DriverScenario] = &[$(DriverScenario {
            name: stringify!($name),
            rule: $rule,
            except: &[$($(SandboxLevel::$level),+)?],
            play: |trial| $name(trial).boxed(),
        }),+];
    };
}

scenarios! {
    commands: "A command runs in the workspace with its variables, and its output and exit code come back.",
    streams: "Every byte of stdin, stdout and stderr passes unchanged.",
    undelivered_output: "Output that cannot be delivered is a failure, whatever the exit code.",
    files: "Commands and file tools see the same workspace.",
    one_file_system except [None]: "Commands and file tools see the same home and temporary files.",
    workspace: "What a session leaves in the workspace is in the host's folder, and is its user's.",
    timeout: "A timeout kills the command's whole tree, and confirms that.",
    parking: "Background jobs last until the session stops. Files last longer.",
    two_sessions: "A second session works beside the first, and outlives it.",
    gateway: "Commands reach an allowed host through the gateway.",
    confinement except [None]: "Commands reach neither the host's other files nor its loopback.",
    lease: "When the host's lease runs out, commands die, and the call is no success.",
    removal: "A place is listed while it exists, and is gone once its sandbox is stopped.",
}

fn expect<T: PartialEq<U> + Debug, U: Debug>(what: &str, found: T, wanted: U) -> Result<(), Mismatch> {
    if found == wanted { Ok(()) } else { Err(format!("{what} was {found:?}, and not {wanted:?}").into()) }
}

fn sh(script: &str) -> [String; 3] {
    ["sh", "-c", script].map(String::from)
}

/// A script that starts a job in a session of its own, which keeps adding to `file`, and waits for its first line.
fn ticker(file: &str) -> String {
    format!(
        "(setsid sh -c 'while echo >> {file}; do sleep 0.05; done' > /dev/null 2>&1 &); \
         until test -s {file}; do sleep 0.05; done"
    )
}

async fn expect_still(trial: &DriverTrial, file: &str) -> Result<(), Mismatch> {
    let script =
        format!("a=$(wc -c < {file}); sleep 0.5; test $a = $(wc -c < {file}) && echo ended || echo running");
    expect("the job", trial.output(&script).await?.trim(), "ended")
}

async fn read(trial: &DriverTrial, path: &str) -> Result<String, Mismatch> {
    Ok(String::from_utf8(trial.session.read_start(path, Access::Read, 1024).await?.1)?)
}

async fn commands(trial: &mut DriverTrial) -> Result<(), Mismatch> {
    let script = "echo \"$CHECK\"; echo $TURNHOST_SANDBOX_ID >&2; exit 7";
    let wanted = (Exit::Code(7), format!("{VALUE}\n{}\n", trial.record.id));
    expect("the result", trial.run(script, SCENARIO_WAIT_MAX).await?, wanted)?;
    let missing = ["turnhost-no-such-program".to_owned()];
    let code = trial.session.exec(&missing, tokio::io::empty(), tokio::io::sink(), tokio::io::sink()).await?;
    expect("the code of a missing program", code, 127)
}

async fn streams(trial: &mut DriverTrial) -> Result<(), Mismatch> {
    // Every pair of bytes, since a terminal or an engine may take some for a signal. It is more than any window.
    let input: Vec<u8> = (0..=u16::MAX).flat_map(u16::to_be_bytes).cycle().take(3 << 20).collect();
    let (mut stdout, mut stderr) = (Vec::new(), Vec::new());
    let code = trial.session.exec(&sh("cat; echo note >&2"), &input[..], &mut stdout, &mut stderr).await?;
    expect("the code, and stderr", (code, &stderr[..]), (0, &b"note\n"[..]))?;
    expect("whether stdout equals stdin", stdout == input, true)
}

async fn undelivered_output(trial: &mut DriverTrial) -> Result<(), Mismatch> {
    for script in ["echo lost", "while echo more; do :; done"] {
        let (closed, _) = tokio::io::duplex(1);
        let ran = trial.session.exec(&sh(script), tokio::io::empty(), closed, tokio::io::sink()).await;
        expect("the result", ran.map_err(|error| error.code), Err(ErrorCode::OutputFailed))?;
    }
    Ok(())
}

async fn files(trial: &mut DriverTrial) -> Result<(), Mismatch> {
    trial.session.write("a/written", b"one\ntwo\n".to_vec()).await?;
    expect("the file", trial.output("cat a/written; echo three > a/made").await?, "one\ntwo\n")?;
    let absolute = trial.output("printf %s \"$PWD/a/made\"").await?;
    expect("the command's file", read(trial, &absolute).await?, "three\n")?;
    expect("the folder's entries", trial.session.list("a").await?.join(" "), "made written")?;
    let query = Query { path: "a".into(), pattern: Some("^t".into()), limit: 10, ..Query::default() };
    let (_, found) = trial.session.search(query).await?;
    let found: Vec<_> = lines(&found).map(|line| [line.prefix, line.text].concat()).collect();
    expect("what a search found", String::from_utf8(found.join(&b' '))?, "a/made:1:three a/written:2:two")?;
    let refused = trial.session.write(".git/config", Vec::new()).await;
    expect("whether a write beneath .git is refused", matches!(refused, Err(FileError::Git)), true)
}

async fn one_file_system(trial: &mut DriverTrial) -> Result<(), Mismatch> {
    let temporary = trial.output("f=$(mktemp); echo temporary > $f; printf %s $f").await?;
    expect("the temporary file", read(trial, &temporary).await?, "temporary\n")?;
    trial.session.write("~/note", b"at home".to_vec()).await?;
    expect("the file in the home", trial.output("cat ~/note").await?, "at home")
}

async fn workspace(trial: &mut DriverTrial) -> Result<(), Mismatch> {
    use std::os::unix::fs::MetadataExt;

    let folder = trial.record.workspace.clone();
    trial.reopen(trial.spec()).await?;
    fs::write(folder.join("brought"), "from the host")?;
    trial.output("cat brought > left").await?;
    trial.reopen(trial.spec()).await?;
    expect("the file", fs::read_to_string(folder.join("left"))?, "from the host")?;
    expect("its owner", folder.join("left").metadata()?.uid(), folder.metadata()?.uid())
}

async fn timeout(trial: &mut DriverTrial) -> Result<(), Mismatch> {
    let script = format!("{}; sleep 600", ticker("timed"));
    expect("the end", trial.run(&script, Duration::from_secs(2)).await?.0, Exit::Killed { confirmed: true })?;
    expect_still(trial, "timed").await
}

async fn parking(trial: &mut DriverTrial) -> Result<(), Mismatch> {
    trial
        .output(&format!("echo kept > ~/kept; echo too > ${{TMPDIR:-/tmp}}/kept; {}", ticker("parked")))
        .await?;
    trial.output("a=$(wc -c < parked); until test $a != $(wc -c < parked); do sleep 0.05; done").await?;
    trial.reopen(trial.spec()).await?;
    expect("whether the end of the job is known", trial.session.take_news_of_ended_jobs(), true)?;
    expect("the files", trial.output("cat ~/kept ${TMPDIR:-/tmp}/kept").await?, "kept\ntoo\n")?;
    expect_still(trial, "parked").await
}

async fn two_sessions(trial: &mut DriverTrial) -> Result<(), Mismatch> {
    trial.output("echo first > shared").await?;
    let second = Arc::new(Sandbox::new(trial.spec()));
    let started = second.start().await;
    std::mem::replace(&mut trial.session, second).stop().await?;
    started?;
    expect("the file", trial.output("cat shared").await?, "first\n")
}

/// A script that fetches a page from this port of the host's loopback, by way of `proxy` if that is not empty.
fn fetch(port: u16, proxy: &str) -> String {
    format!(
        r#"url=http://127.0.0.1:{port}/; proxy={proxy}; via=${{proxy:-$url}}; via=${{via##*:}}
        if command -v bash > /dev/null; then
            bash -c "exec 3<> /dev/tcp/127.0.0.1/${{via%/}} && printf 'GET $url HTTP/1.0\r\n\r\n' >&3 && cat <&3"
        else
            http_proxy=$proxy wget -q -O - $url
        fi"#
    )
}

/// Runs `script`, and says whether it got the answer of `server`.
async fn reaches(trial: &DriverTrial, server: TcpListener, script: &str) -> Result<bool, Mismatch> {
    let answer = async {
        while let Ok((mut stream, _)) = server.accept().await {
            _ = stream.read(&mut [0; 4096]).await;
            _ = stream
                .write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 7\r\nconnection: close\r\n\r\nreached")
                .await;
        }
    };
    tokio::select! {
        ran = trial.run(script, SCENARIO_WAIT_MAX) => Ok(ran?.1.ends_with("reached")),
        () = answer => Err("the host cannot accept connections".into()),
    }
}

async fn gateway(trial: &mut DriverTrial) -> Result<(), Mismatch> {
    let server = TcpListener::bind("127.0.0.1:0").await?;
    let address = server.local_addr()?;
    let gateway = trial.host.0.gateway(&[address.to_string()], &[], Arc::new(|_| async { true }.boxed()))?;
    let _network = gateway.as_ref().map(|gateway| gateway.close_on_drop());
    trial.reopen(Spec { egress: gateway.map(|gateway| gateway as _), ..trial.spec() }).await?;
    let script = format!("test -n \"$HTTP_PROXY\" || exit; {}", fetch(address.port(), "$HTTP_PROXY"));
    expect("whether the host was reached", reaches(trial, server, &script).await?, true)
}

async fn confinement(trial: &mut DriverTrial) -> Result<(), Mismatch> {
    let file = trial.outside.join("private");
    fs::write(&file, "the host's own")?;
    let (_, shown) = trial.run(&format!("cat '{}'", file.display()), SCENARIO_WAIT_MAX).await?;
    expect("whether a command read the host's file", shown.contains("the host's own"), false)?;
    expect("whether a file tool read it", read(trial, &file.to_string_lossy()).await.is_ok(), false)?;
    let server = TcpListener::bind("127.0.0.1:0").await?;
    let script = fetch(server.local_addr()?.port(), "");
    expect("whether the host's loopback was reached", reaches(trial, server, &script).await?, false)
}

async fn lease(trial: &mut DriverTrial) -> Result<(), Mismatch> {
    let deadline = Arc::new(Deadline::new(Deadline::now() + SCENARIO_WAIT_MAX)?);
    trial.reopen(Spec { deadline: Some(deadline.clone()), ..trial.spec() }).await?;
    trial.output(&ticker("leased")).await?;
    deadline.move_to(Deadline::now() + Duration::from_millis(200));
    let ended = trial.run("sleep 60", SCENARIO_WAIT_MAX).await;
    // Without the executor's word, not every driver can confirm this stop.
    _ = trial.reopen(trial.spec()).await;
    expect("whether the call has an exit code", matches!(ended, Ok((Exit::Code(_), _))), false)?;
    expect_still(trial, "leased").await
}

async fn removal(trial: &mut DriverTrial) -> Result<(), Mismatch> {
    trial.session.stop().await?;
    if let Some(place) = trial.host.0.sandboxes().place(&trial.record) {
        let listed = place.driver()?.list(&place.record.owner).await?;
        expect("whether the place is listed", listed.contains(&place.sandbox), true)?;
    }
    trial.host.stop_sandbox(trial.record.id).await?;
    expect("whether the user's folder is still there", trial.record.workspace.join("left").exists(), true)
}
