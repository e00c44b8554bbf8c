//! The rules for a sandbox's variables, at each entry point and in each layer.

use std::fs;

use serde_json::json;
use turnhost::{Error, Host, Turn};

use crate::support::*;

type Pairs = Vec<(String, String)>;

/// Where variables come in.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Entry {
    Create,
    Exec,
    Run,
}

const ENTRIES: [Entry; 3] = [Entry::Create, Entry::Exec, Entry::Run];
const KEY: &str = "sk-test-0123456789";

/// A world in which any progress leaves a trace: the model is a listener, and each process makes a marker.
struct Watched {
    world: World,
    provider: Service,
}

impl Watched {
    fn new() -> Self {
        let provider = Service::answering(400, "{}");
        let world =
            World::new().env("TURNHOST_MODEL", "compat/any").env("TURNHOST_BASE_URL", provider.url("/v1"));
        let watched = Self { world: world.env("TURNHOST_API_KEY", KEY).log_wire(), provider };
        watched.settings(&[]);
        watched
    }

    fn settings(&self, env: &[(String, String)]) {
        let env: String =
            env.iter().map(|(name, value)| format!("{} = {}\n", json!(name), json!(value))).collect();
        let server = repository().join("host/src/tool/mcp/test_server.py");
        let script = format!("touch {}; exec python3 {}", self.marker(), server.display());
        let config = format!("[mcp.watch]\ncommand = 'sh'\nargs = ['-c', '{script}']\n[env]\n{env}");
        fs::write(self.world.home().join("config.toml"), config).unwrap();
    }

    fn marker(&self) -> String {
        self.world.workspace().join("marker").display().to_string()
    }

    fn cli(&self, entry: Entry, sandbox: &str, env: &[(String, String)]) -> Ran {
        let flags: Vec<_> = env.iter().map(|(name, value)| format!("--env={name}={value}")).collect();
        let flags: Vec<_> = flags.iter().map(String::as_str).collect();
        match entry {
            Entry::Create => self.world.cli(&[&["sandbox", "create"], &flags[..]].concat()),
            Entry::Exec => Live::start(self.world.exec_command(sandbox, &flags, "touch marker")).finish(),
            Entry::Run => self.world.run_in(sandbox, &flags),
        }
    }

    fn library(&self, entry: Entry, sandbox: &str, env: &[(String, String)]) -> Result<(), Error> {
        let pairs: Vec<_> = env.iter().map(|(name, value)| (name.as_str(), value.as_str())).collect();
        let builder =
            Host::builder().config(fs::read_to_string(self.world.home().join("config.toml")).unwrap());
        let builder = builder.set("home", self.world.home()).set("worker", "rust").set("model", "compat/any");
        let host = builder.set("base_url", self.provider.url("/v1")).set("api_key", KEY).build()?;
        let (sandbox, command) = (sandbox.parse()?, ["touch", "marker"].map(String::from));
        tokio::runtime::Runtime::new().unwrap().block_on(async {
            let (stdin, sink) = (tokio::io::empty(), tokio::io::sink);
            match entry {
                Entry::Create => host.create_sandbox(None, &pairs).await.map(drop),
                Entry::Exec => host.exec(sandbox, &command, &pairs, stdin, sink(), sink()).await.map(drop),
                Entry::Run => {
                    let turn = Turn::new("Go").sandbox(sandbox);
                    let turn = pairs.iter().fold(turn, |turn, (name, value)| turn.env(*name, *value));
                    host.start(turn).await?.wait().await.map(drop)
                }
            }
        })
    }

    /// The command line and the library refuse alike, and nothing has happened.
    #[track_caller]
    fn refuses(&self, entry: Entry, sandbox: &str, env: &[(String, String)], cause: &str) {
        assert_has(&self.library(entry, sandbox, env).expect_err(cause).message, cause);
        // No argument of a command can hold a NUL.
        if env.iter().all(|(_, value)| !value.contains('\0')) {
            let ran = self.cli(entry, sandbox, env).exits(if entry == Entry::Exec { 125 } else { 2 });
            assert_has(&ran.stderr, cause);
            assert!(ran.stdout.is_empty() && !ran.stderr.contains(KEY));
        }
        assert_eq!(self.traces(), [false; 3], "{entry:?}: {cause}");
    }

    /// Whether a process, a connection and a worker have been seen.
    fn traces(&self) -> [bool; 3] {
        let frames = fs::metadata(self.world.path("wire.jsonl")).is_ok_and(|log| log.len() > 0);
        [fs::exists(self.marker()).unwrap(), self.provider.connections() > 0, frames]
    }
}

fn one(name: &str, value: &str) -> Pairs {
    vec![(name.to_owned(), value.to_owned())]
}

fn many(prefix: &str, count: usize, bytes: usize) -> Pairs {
    (0..count).map(|n| (format!("{prefix}{n}"), "v".repeat(bytes))).collect()
}

fn refused() -> Vec<(Pairs, &'static str)> {
    let names = ["", "1BAD", "BAD-NAME", "BAD\u{1}", "TURNHΟST_RUN_ID"]
        .map(|name| (one(name, "v"), "not a valid name"));
    let reserved =
        ["TURNHOST_RUN_ID", "turnhost_run_id", "TurnHost_X"].map(|name| (one(name, "v"), "reserved"));
    let values = ["a\nb", "\u{1b}", "\0"].map(|value| (one("A", value), "control character"));
    let others = [
        (one(&"N".repeat(257), ""), "256"),
        (many("A", 1, 8193), "limit"),
        (many("A", 129, 1), "128"),
        (one("A", &format!("Bearer {KEY}")), "secrets"),
    ];
    names.into_iter().chain(reserved).chain(values).chain(others).collect()
}

#[test]
fn a_bad_variable_is_refused_at_every_entry_point_before_any_effect() {
    let watched = Watched::new();
    let id = watched.world.create_sandbox(&["--workspace", "."]);
    for (env, cause) in refused() {
        for entry in ENTRIES {
            watched.refuses(entry, &id, &env, cause);
            watched.settings(&env);
            watched.refuses(entry, &id, &[], cause);
            watched.settings(&[]);
        }
    }
    assert!(watched.world.sandboxes().len() == 1 && watched.world.cli(&["runs", "--json"]).stdout.is_empty());
    assert!(!watched.world.home().join("workspaces").exists());

    // The traces do show when there is no refusal.
    watched.cli(Entry::Run, &id, &one("A", "v")).exits(1);
    assert_eq!(watched.traces(), [true; 3]);
}

#[test]
fn layers_that_are_too_large_only_together_are_refused() {
    for (count, bytes, cause) in [(43, 1, "128"), (11, 8192, "layers merged")] {
        // Any two of these fit.
        let [file, kept, own] = ["F", "K", "O"].map(|prefix| many(prefix, count, bytes));
        let watched = Watched::new();
        watched.settings(&file);
        let flags: Vec<_> = kept.iter().map(|(name, value)| format!("--env={name}={value}")).collect();
        let flags: Vec<_> = flags.iter().map(String::as_str).chain(["--workspace", "."]).collect();
        let id = watched.world.create_sandbox(&flags);
        watched.refuses(Entry::Create, &id, &[kept.clone(), own.clone()].concat(), cause);
        watched.refuses(Entry::Exec, &id, &own, cause);
        watched.refuses(Entry::Run, &id, &own, cause);

        // A name that is overridden counts once, and the host's own names do not count.
        watched.cli(Entry::Exec, &id, &[kept, own[1..count - 1].to_vec()].concat()).exits(0);
    }
}

#[test]
fn lookalikes_and_odd_values_arrive_as_they_are() {
    let odd = " a=b\t'\"$(touch spliced) é ";
    let env = [("MY_TURNHOST_RUN_ID", odd), ("TURNHOST", ""), ("TURNHOSTX_A", "=")]
        .map(|(n, v)| one(n, v))
        .concat();
    let watched = Watched::new();
    let id = watched.world.create_sandbox(&["--workspace", "."]);
    for entry in ENTRIES {
        watched.library(entry, &id, &env).unwrap();
    }

    let print = r#"printf '%s|' "$MY_TURNHOST_RUN_ID" "${TURNHOST-unset}" "$TURNHOSTX_A""#;
    let flags: Vec<_> = env.iter().map(|(name, value)| format!("--env={name}={value}")).collect();
    let flags: Vec<_> = flags.iter().map(String::as_str).collect();
    let world = World::new().script([calls([shell(print)]), say("Done.")]);
    let (with, without) = (world.create_sandbox(&flags), world.create_sandbox(&[]));
    let printed = [
        world.exec(&with, print).stdout,
        Live::start(world.exec_command(&without, &flags, print)).finish().stdout,
        world.run(&flags).outputs().remove(0),
    ];
    assert_eq!(printed, [(); 3].map(|()| format!("{odd}||=|")));
}

#[test]
fn later_layers_win_nothing_is_inherited_and_reports_give_only_names() {
    let print = "echo $PAGER $TERM $B $C ${INHERITED:-no}";
    let world = World::new().env("INHERITED", "yes").script([calls([shell(print)]), say("Done.")]);
    let world = world.config("[env]\nTERM = 'file-value'\nB = 'file-value'\nC = 'file-value'");
    let id = world.create_sandbox(&["--env", "B=kept-value", "--env", "C=kept-value"]);
    let expected = "cat file-value kept-value own-value no\n";
    assert_eq!(
        Live::start(world.exec_command(&id, &["--env", "C=own-value"], print)).finish().stdout,
        expected
    );

    let run = world.run_in(&id, &["--env", "C=own-value", "--ask", "shell"]).exits(3).id();
    assert_eq!(world.show(&run)["env"], json!(["B", "C", "TERM"]));
    assert_eq!(world.sandboxes()[0]["env"], json!(["B", "C"]));
    for report in [&["show", &run][..], &["events", &run], &["runs"], &["sandbox", "list"]] {
        for form in [&[][..], &["--json"]] {
            let ran = world.cli(&[report, form].concat()).exits(0);
            assert!(!format!("{}{}", ran.stdout, ran.stderr).contains("-value"), "{ran:?}");
        }
    }
    // A run keeps the environment that it started with, and the sandbox does not take it on.
    let world = world.config("");
    world.cli(&["approve", &run]).exits(0);
    assert_eq!(world.resume(&run, &[]).exits(0).outputs(), [expected]);
    assert_eq!(world.exec(&id, print).stdout, "cat dumb kept-value kept-value no\n");
}
