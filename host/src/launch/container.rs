//! A worker in a container of its own. The host mounts what the worker is made of, so the image needs nothing.

use std::{
    collections::BTreeMap,
    ffi::OsStr,
    io,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    sync::Arc,
};

use futures_util::FutureExt;
use tokio::{io::DuplexStream, sync::oneshot};
use tokio_util::sync::CancellationToken;
use turnhost_contracts::{Error, RunId, limits::WORKER_MEMORY_BYTES_MAX};
use turnhost_executor::{Ending, Exit, Streams};

use super::{Cause, engines::container_name, link::Pipe, process::ProcessPipe};
use crate::{
    jail::WorkerProgram,
    paths,
    process::{StderrTail, own_program::LOADER, search},
    sandbox::{Engine, Job, JobProgram},
};

/// Where the loader and the libraries of a runtime lie in the container.
const LIBRARY_FOLDER: &str = "/.turnhost-runtime";

const PROCESSES_MAX: u32 = 32;
const BUFFER_BYTES: usize = 64 * 1024;

/// A program as a container runs it.
pub(super) struct Contained {
    pub program: WorkerProgram,
    /// Without one, it is the driver's.
    pub image: Option<String>,
    /// The loader and the libraries that come with it, by their names. Without any, it uses the image's.
    libraries: BTreeMap<String, PathBuf>,
}

impl Contained {
    pub(super) fn new(program: WorkerProgram) -> Self {
        Self { program, image: None, libraries: BTreeMap::new() }
    }

    /// A program of the host's own choice, with the libraries that it loads on this machine. This blocks.
    pub(super) fn with_libraries(program: WorkerProgram, search_path: &OsStr) -> Result<Self, String> {
        let WorkerProgram::Command { argv, .. } = &program else { return Ok(Self::new(program)) };
        let ldd = search::find("ldd", search_path).next();
        let ldd = ldd.ok_or("ldd is needed to find the libraries of the worker's runtime; put it on PATH")?;
        let listed = Command::new(ldd).arg(&argv[0]).env_clear().stdin(Stdio::null()).output();
        let listed = listed.map_err(|error| format!("cannot run ldd: {error}"))?;
        let libraries = parse_libraries(&String::from_utf8_lossy(&listed.stdout));
        if !libraries.contains_key(LOADER) {
            let said = String::from_utf8_lossy(&listed.stderr);
            return Err(format!("ldd finds no loader for {}: {}", argv[0].display(), said.trim()));
        }
        Ok(Self { libraries, ..Self::new(program) })
    }

    /// Starts the worker of `run`. No part of a `protected` path is mounted, unless the program names it.
    pub(super) async fn start(
        &self,
        engine: Arc<Engine>,
        run: RunId,
        protected: &[PathBuf],
        variables: BTreeMap<String, String>,
    ) -> Result<Box<dyn Pipe>, Cause> {
        let job = self.job(run, protected, variables)?;
        let (stdin, its_stdin) = tokio::io::duplex(BUFFER_BYTES);
        let (its_stdout, stdout) = tokio::io::duplex(BUFFER_BYTES);
        let (tell_started, started) = oneshot::channel();
        let kill = CancellationToken::new();
        let kill_on_drop = kill.clone().drop_guard();
        // A task of its own, so that the container is removed even if nobody waits for that.
        let report = tokio::spawn(supervise(engine, job, tell_started, its_stdin, its_stdout, kill));
        started.await??;
        let end = async move {
            drop(kill_on_drop);
            report.await.unwrap_or_else(|_| ("ended in an unknown way".into(), String::new()))
        };
        Ok(Box::new(ProcessPipe::new(stdin, stdout, end.boxed())))
    }

    fn job(&self, run: RunId, protected: &[PathBuf], variables: BTreeMap<String, String>) -> io::Result<Job> {
        let mut files = BTreeMap::new();
        let program = match &self.program {
            WorkerProgram::RustLoop(agent) => JobProgram::Own(agent.file_name()),
            WorkerProgram::Command { argv, readable } => {
                let protected: Vec<_> = protected.iter().map(|path| paths::real(path)).collect();
                for path in readable {
                    // The program may know it by a link's name, or by its real one.
                    let (written, real) = (paths::normalise(path), paths::real(path));
                    for part in paths::carve(real.clone(), &protected)? {
                        let mut linked = written.clone();
                        linked.extend(part.components().skip(real.components().count()));
                        files.extend([(linked, part.clone()), (part.clone(), part)]);
                    }
                }
                let mut words = Vec::new();
                if !self.libraries.is_empty() {
                    words.push(format!("{LIBRARY_FOLDER}/{LOADER}"));
                    words.extend(["--library-path", LIBRARY_FOLDER].map(str::to_owned));
                }
                words.extend(argv.iter().map(|word| word.to_string_lossy().into_owned()));
                JobProgram::Words(words)
            }
        };
        let in_container = |name| Path::new(LIBRARY_FOLDER).join(name);
        files.extend(self.libraries.iter().map(|(name, path)| (in_container(name), paths::real(path))));
        Ok(Job {
            name: container_name(run),
            program,
            variables,
            files,
            max_memory_mib: WORKER_MEMORY_BYTES_MAX as u64 >> 20,
            max_processes: PROCESSES_MAX,
        })
    }
}

/// Runs the job to its end, and removes its container. Returns how it ended, and the tail of its stderr.
async fn supervise(
    engine: Arc<Engine>,
    job: Job,
    tell_started: oneshot::Sender<Result<(), Error>>,
    mut stdin: DuplexStream,
    mut stdout: DuplexStream,
    kill: CancellationToken,
) -> (String, String) {
    let container = match engine.start(job).await {
        Ok(container) => container,
        Err(cause) => {
            _ = tell_started.send(Err(cause));
            return Default::default();
        }
    };
    _ = tell_started.send(Ok(()));
    let (mut its_stderr, stderr) = tokio::io::duplex(BUFFER_BYTES);
    let (running, kill) = (&container, &kill);
    // It owns the streams, so that their other ends close when the worker has ended.
    let run = async move {
        let streams = Streams { stdin: Some(&mut stdin), stdout: &mut stdout, stderr: Some(&mut its_stderr) };
        running.run(streams, kill).await
    };
    let (ending, stderr) = tokio::join!(run, <StderrTail>::read(stderr));
    container.remove().await;
    (describe(ending, engine.image()), stderr)
}

/// Words that complete "the worker ...". They are empty if it lived until the host ended it.
fn describe(ending: Result<Ending, Error>, image: &str) -> String {
    // Only the host's leaving makes the output fail.
    let Ok(Ending { exit, limit, .. }) = ending else { return String::new() };
    match exit {
        _ if limit.is_some() => format!(
            "was killed for using more than {} MiB or {PROCESSES_MAX} processes",
            WORKER_MEMORY_BYTES_MAX >> 20
        ),
        Exit::Code(code) => format!("exited with code {code}"),
        Exit::NotStarted { reason, .. } => format!(
            "could not be started in the image {image} ({reason}); name an `image` that has its program in its manifest"
        ),
        Exit::Killed { .. } => String::new(),
        Exit::Lost { reason } => format!("lost its container ({reason})"),
    }
}

/// Reads `NAME => PATH (ADDRESS)` for each library, and `PATH (ADDRESS)` for the loader.
fn parse_libraries(ldd_output: &str) -> BTreeMap<String, PathBuf> {
    let entries = ldd_output.lines().filter_map(|line| Some(line.trim().rsplit_once(" (")?.0));
    let named = entries.map(|entry| entry.split_once(" => ").unwrap_or((LOADER, entry)));
    named.filter(|(_, path)| path.starts_with('/')).map(|(name, path)| (name.into(), path.into())).collect()
}
