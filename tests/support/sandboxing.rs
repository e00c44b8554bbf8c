//! The `sandbox` commands of a world, and a search of all its files.

use std::{fs, path::PathBuf, process::Command};

use serde_json::Value;

use super::{Live, Ran, World, calls, say, shell};

impl World {
    /// Runs `sandbox create` with these flags, and gives the id.
    pub fn create_sandbox(&self, flags: &[&str]) -> String {
        self.cli(&[&["sandbox", "create"], flags].concat()).exits(0).stdout.trim_end().to_owned()
    }

    pub fn sandboxes(&self) -> Vec<Value> {
        self.cli(&["sandbox", "list", "--json"]).exits(0).events()
    }

    pub fn exec_command(&self, sandbox: &str, flags: &[&str], script: &str) -> Command {
        self.command(&[&["sandbox", "exec", sandbox], flags, &["--", "sh", "-c", script]].concat())
    }

    pub fn exec(&self, sandbox: &str, script: &str) -> Ran {
        Live::start(self.exec_command(sandbox, &[], script)).finish()
    }

    pub fn run_in(&self, sandbox: &str, flags: &[&str]) -> Ran {
        self.cli(&[&["run", "--json", "--sandbox", sandbox, "Do the task."], flags].concat())
    }

    /// Has a scripted model run these commands in the workspace, one after the other.
    pub fn commands(self, commands: &[&str]) -> Self {
        self.script([calls(commands.iter().map(|command| shell(command))), say("Done.")])
    }

    /// Runs a script outside any sandbox, in the workspace, and gives its output.
    #[track_caller]
    pub fn as_user(&self, script: &str) -> String {
        let mut shell = self.program("sh");
        shell.args(["-ec", script]);
        Live::start(shell).finish().exits(0).stdout
    }

    /// The world's files that hold `needle`: in the home, the store, the sandboxes, the workspace or the logs.
    pub fn files_with(&self, needle: &str) -> Vec<PathBuf> {
        let files =
            ignore::WalkBuilder::new(self.path("")).standard_filters(false).build().map(Result::unwrap);
        let plain = files.filter(|file| file.file_type().is_some_and(|kind| kind.is_file()));
        let holds =
            |path: &PathBuf| memchr::memmem::find(&fs::read(path).unwrap(), needle.as_bytes()).is_some();
        plain.map(ignore::DirEntry::into_path).filter(holds).collect()
    }
}

/// A shell command that runs this Python program from a file, as `multiprocessing` needs.
pub fn python(program: &str) -> String {
    format!("cat > $TMPDIR/program.py <<'END'\n{program}\nEND\npython3 $TMPDIR/program.py")
}

/// Starts a job that serves HTTP on loopback, and logs much to the stderr that it inherits. It writes its port to `port`.
pub const LOGGING_SERVER: &str = r#"python3 -c '
import http.server as h, sys
class Handler(h.SimpleHTTPRequestHandler):
    def log_message(self, *_): print("log" * 100_000, file=sys.stderr)
server = h.HTTPServer(("127.0.0.1", 0), Handler)
print(server.server_port, file=open("port", "w"), flush=True)
server.serve_forever()' &"#;

#[track_caller]
pub fn assert_serves(port: &str) {
    let mut curl = Command::new("curl");
    curl.args(["--silent", "--max-time", "60", "--noproxy", "*"])
        .arg(format!("http://127.0.0.1:{}/port", port.trim()));
    assert_eq!(Live::start(curl).finish().stdout, port);
}
