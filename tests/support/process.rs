//! A command that is running or has run. Tests wait for events; the deadlines only turn a hang into a failure.

use std::{
    fs,
    io::{BufRead, BufReader, Read},
    process::{Child, Command, Stdio},
    sync::mpsc::{self, Receiver, RecvTimeoutError},
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use super::{json_lines, text};

const HANG: Duration = Duration::from_secs(600);

/// A command that is running. Dropping it kills it.
pub struct Live {
    child: Child,
    lines: Receiver<String>,
    stdout: String,
    stderr: Option<JoinHandle<String>>,
}

impl Live {
    pub fn start(mut command: Command) -> Self {
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let (mut stdout, mut stderr) =
            (BufReader::new(child.stdout.take().unwrap()), child.stderr.take().unwrap());
        let (sender, lines) = mpsc::channel();
        thread::spawn(move || {
            let mut line = Vec::new();
            while stdout.read_until(b'\n', &mut line).is_ok_and(|count| count > 0) {
                let _ = sender.send(String::from_utf8_lossy(&std::mem::take(&mut line)).into_owned());
            }
        });
        let stderr = thread::spawn(move || {
            let mut bytes = Vec::new();
            let _ = stderr.read_to_end(&mut bytes);
            String::from_utf8_lossy(&bytes).into_owned()
        });
        Self { child, lines, stdout: String::new(), stderr: Some(stderr) }
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// The next line of stdout, unless it has ended.
    pub fn line(&mut self) -> Option<String> {
        match self.lines.recv_timeout(HANG) {
            Err(RecvTimeoutError::Timeout) => panic!("the command hangs after:\n{}", self.stdout),
            line => line.ok().inspect(|line| self.stdout.push_str(line)),
        }
    }

    /// Reads up to the next event of this type.
    #[track_caller]
    pub fn until(&mut self, kind: &str) -> Value {
        while let Some(line) = self.line() {
            if let Some(event) = json_lines(&line).pop().filter(|event| event["type"] == kind) {
                return event;
            }
        }
        panic!("no {kind} in:\n{}{}", self.stdout, self.stderr.take().unwrap().join().unwrap());
    }

    /// Waits for the run to start or resume, and gives its id.
    pub fn id(&mut self) -> String {
        if self.stdout.is_empty() {
            self.line();
        }
        text(&json_lines(self.stdout.lines().next().unwrap())[0]["run"]).to_owned()
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// SIGKILL.
    pub fn crash(self) -> Ran {
        self.signal(Signal::KILL);
        self.finish()
    }

    pub fn finish(mut self) -> Ran {
        while self.line().is_some() {}
        let code = self.child.wait().unwrap().code();
        let stderr = self.stderr.take().unwrap().join().unwrap();
        assert!(!stderr.contains("panicked at"), "{stderr}");
        Ran { code, stdout: std::mem::take(&mut self.stdout), stderr }
    }
}

impl Drop for Live {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

/// A command that has ended. Most of its methods read the output of `--json`.
#[derive(Debug)]
pub struct Ran {
    /// There is none if a signal ended it.
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Ran {
    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        assert_eq!(self.code, Some(code), "\n{:.20000}\n{}", self.stdout, self.stderr);
        self
    }

    /// Asserts that the command was refused, with nothing on stdout and each of `words` in its message.
    #[track_caller]
    pub fn refused(self, words: &[&str]) {
        let ran = self.exits(2);
        assert_eq!(ran.stdout, "");
        words.iter().for_each(|word| super::assert_has(&ran.stderr, word));
    }

    pub fn events(&self) -> Vec<Value> {
        json_lines(&self.stdout)
    }

    pub fn all(&self, kind: &str) -> Vec<Value> {
        self.events().into_iter().filter(|event| event["type"] == kind).collect()
    }

    /// One text field of each event of this type.
    pub fn each(&self, kind: &str, field: &str) -> Vec<String> {
        self.all(kind).iter().map(|event| text(&event[field]).to_owned()).collect()
    }

    /// The last line, which must be `run.stopped`.
    #[track_caller]
    pub fn stopped(&self) -> Value {
        let last =
            json_lines(self.stdout.lines().last().unwrap_or_else(|| panic!("{}", self.stderr))).remove(0);
        assert_eq!(last["type"], "run.stopped");
        last
    }

    pub fn id(&self) -> String {
        text(&json_lines(self.stdout.lines().next().unwrap_or_else(|| panic!("{}", self.stderr)))[0]["run"])
            .to_owned()
    }

    pub fn thread(&self) -> String {
        text(&self.stopped()["thread"]).to_owned()
    }

    pub fn statuses(&self) -> Vec<String> {
        self.each("tool.completed", "status")
    }

    pub fn outputs(&self) -> Vec<String> {
        self.each("tool.completed", "output")
    }

    /// The outputs in the order of their calls, which for calls that overlap is not that of their events.
    pub fn outputs_in_order(&self) -> Vec<String> {
        let (replies, results) = (self.all("model.completed"), self.all("tool.completed"));
        let calls = replies.iter().flat_map(|reply| reply["calls"].as_array().unwrap());
        let results = calls.filter_map(|call| results.iter().find(|result| result["call"] == call["call"]));
        results.map(|result| text(&result["output"]).to_owned()).collect()
    }

    pub fn warnings(&self) -> Vec<String> {
        self.each("run.warning", "message")
    }

    /// The ids of the calls that wait for a decision.
    pub fn pending(&self) -> Vec<String> {
        self.stopped()["pending"]
            .as_array()
            .unwrap()
            .iter()
            .map(|call| text(&call["call"]).to_owned())
            .collect()
    }
}

#[track_caller]
pub fn wait_until(what: &str, mut is_so: impl FnMut() -> bool) {
    let started = Instant::now();
    while !is_so() {
        assert!(started.elapsed() < HANG / 2, "it never happened that {what}");
        thread::sleep(Duration::from_millis(5));
    }
}

pub fn is_alive(pid: u32) -> bool {
    let status = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap_or_default();
    status.rsplit_once(") ").is_some_and(|(_, rest)| !rest.starts_with(['Z', 'X']))
}

/// The live processes whose command line holds `marker`.
pub fn processes_with(marker: &str) -> Vec<u32> {
    processes_by("cmdline", marker)
}

/// The live processes for which this file under `/proc` holds `marker`.
pub(super) fn processes_by(file: &str, marker: &str) -> Vec<u32> {
    let pids =
        fs::read_dir("/proc").unwrap().flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let has_marker = |pid: &u32| {
        fs::read(format!("/proc/{pid}/{file}"))
            .is_ok_and(|line| String::from_utf8_lossy(&line).replace('\0', " ").contains(marker))
    };
    pids.filter(has_marker).filter(|pid| is_alive(*pid)).collect()
}
