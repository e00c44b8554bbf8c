//! The Python and TypeScript clients, against the real server with a scripted model.

use std::{
    fs,
    path::Path,
    process::Command,
    sync::{Arc, Mutex},
};

use hyper::Response;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use crate::support::*;

const BINARY: &str = env!("CARGO_BIN_EXE_turnhost");
const PYTHON_PROGRAM: &str = "sdk/python/examples/refund.py";
const TYPESCRIPT_PROGRAM: &str = "sdk/typescript/examples/refund.ts";
const ORDERS: &str = "order,cents,late\n41,900,no\n42,500,yes\n";

fn read(path: &str) -> String {
    fs::read_to_string(repository().join(path)).unwrap()
}

pub fn sdk_python(world: &World) -> Command {
    let mut python = world.program(std::env::var("TEST_SDK_PYTHON").expect("tests/run sets TEST_SDK_PYTHON"));
    python.env("PYTHONPATH", repository().join("sdk/python/src"));
    python
}

/// Bundles TypeScript that stands in for the file at `path`, and gives the name of the bundle.
fn bundle(world: &World, path: &str, source: &str) -> String {
    let tools = std::env::var("TEST_TYPESCRIPT_BIN").expect("tests/run sets TEST_TYPESCRIPT_BIN");
    fs::write(world.path("source.ts"), source).unwrap();
    let mut esbuild = world.program(Path::new(&tools).join("esbuild"));
    esbuild.args(["--bundle", "--loader=ts", "--platform=node", "--format=esm", "--target=node20"]);
    esbuild.current_dir(repository().join(path).parent().unwrap());
    esbuild.stdin(fs::File::open(world.path("source.ts")).unwrap());
    fs::write(world.path("bundle.mjs"), Live::start(esbuild).finish().exits(0).stdout).unwrap();
    world.path("bundle.mjs").display().to_string()
}

#[test]
#[ignore = "needs TEST_SDK_PYTHON, which tests/run sets"]
fn both_clients_have_the_types_and_routes_of_the_openapi_document() {
    let world = World::new();
    let mut check = sdk_python(&world);
    check.current_dir(repository()).args(["sdk/generate.py", BINARY, "--check"]);
    Live::start(check).finish().exits(0);
}

#[test]
#[ignore = "needs TEST_SDK_PYTHON, which tests/run sets"]
fn the_python_clients_pass_their_tests() {
    let world = World::new().env("TURNHOST_BINARY", BINARY);
    let mut python = sdk_python(&world);
    python.arg(repository().join("sdk/python/tests/test_client.py"));
    Live::start(python).finish().exits(0);
}

#[test]
#[ignore = "needs TEST_TYPESCRIPT_BIN, which tests/run sets"]
fn the_typescript_client_passes_its_tests() {
    let world = World::new().env("TURNHOST_BINARY", BINARY);
    let tests = "sdk/typescript/test/client.test.ts";
    let mut node = world.program("node");
    node.arg(bundle(&world, tests, &read(tests)))
        .env("TEST_PACKAGE", repository().join("sdk/typescript/dist/index.js"));
    Live::start(node).finish().exits(0);
}

#[test]
fn the_manual_shows_both_programs_whole() {
    for program in [PYTHON_PROGRAM, TYPESCRIPT_PROGRAM].map(read) {
        assert!(program.lines().count() < 40);
        assert_has(&read("docs/clients.md"), &program);
    }
}

/// Where a program is killed: at its request of this number, before the server gets that or after it has answered.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Point {
    Before(usize),
    After(usize),
}

/// What the proxy between a program and the server knows of the program's current life.
#[derive(Default)]
struct Life {
    pid: Option<Pid>,
    dies_at: Option<Point>,
    /// Each request that reached the proxy, such as `GET /v1/runs`, with its body.
    requests: Vec<(String, Vec<u8>)>,
}

/// A server, and a proxy before it that kills programs.
struct Rig {
    world: World,
    server: Server,
    proxy: Service,
    life: Arc<Mutex<Life>>,
    tickets: u32,
}

impl Rig {
    fn new() -> Self {
        let world = World::new().script(json_lines(&read("sdk/refund.jsonl")));
        fs::write(world.workspace().join("orders.csv"), ORDERS).unwrap();
        let server = world.serve(&[]);
        let life = Arc::<Mutex<Life>>::default();
        let (shared, client) =
            (life.clone(), Client { address: server.address.clone(), token: TOKEN.into() });
        let proxy = Service::start(move |request| {
            let mut life = shared.lock().unwrap();
            let (number, line) = (life.requests.len(), format!("{} {}", request.method(), request.uri()));
            life.requests.push((line.clone(), request.body().to_vec()));
            let mut response = Response::default();
            if life.dies_at != Some(Point::Before(number)) {
                let key = request.headers().get("idempotency-key").map_or("", |key| key.to_str().unwrap());
                let answer = client.send(&line, &[("idempotency-key", key)], request.body());
                let head = Response::builder()
                    .status(answer.status)
                    .header("content-type", answer.header("content-type"));
                let status = answer.status;
                response = head.body(answer.text(status).into()).unwrap();
            }
            if let Some(Point::Before(at) | Point::After(at)) = life.dies_at
                && at == number
            {
                kill_process(life.pid.unwrap(), Signal::KILL).unwrap();
            }
            response
        });
        Self { world, server, proxy, life, tickets: 0 }
    }

    /// Runs a program for the current ticket, and gives what it printed and the requests that it made.
    fn live(&self, mut program: Command, dies_at: Option<Point>) -> (Ran, Vec<(String, Vec<u8>)>) {
        program
            .arg(self.tickets.to_string())
            .env("TURNHOST_URL", self.proxy.url(""))
            .env("TURNHOST_TOKEN", TOKEN);
        let mut life = self.life.lock().unwrap();
        let live = Live::start(program);
        *life = Life { pid: Pid::from_raw(live.pid() as i32), dies_at, requests: Vec::new() };
        drop(life);
        let ran = live.finish();
        assert_eq!(ran.code, dies_at.is_none().then_some(0), "{dies_at:?}: {ran:?}");
        (ran, std::mem::take(&mut self.life.lock().unwrap().requests))
    }

    /// Kills a program at `point` and starts it again. Gives how often it paid, and the status of the call.
    fn kill_and_restart(&mut self, program: &impl Fn(&World) -> Command, point: Point) -> (usize, String) {
        self.tickets += 1;
        let (killed, requests) = self.live(program(&self.world), Some(point));
        // The dead program's claim would expire in 30 s. This brings that forward, if the call still has the claim.
        for (line, body) in requests.iter().filter(|(line, _)| line.ends_with("/claim")) {
            let claim = serde_json::from_slice::<Value>(body).unwrap()["claim"].take();
            self.server.post(line.trim_start_matches("POST "), json!({ "claim": claim, "timeout": "1ms" }));
        }
        let (restarted, _) = self.live(program(&self.world), None);
        assert!(restarted.stdout.ends_with("receipt: order 42, 500 cents\n"), "{point:?}: {restarted:?}");

        let runs = self.server.get("/v1/runs").json(200)["runs"].take();
        assert_eq!(runs.as_array().unwrap().len(), 1 + self.tickets as usize, "a ticket has two runs");
        let journal = self.world.journal(text(&runs[0]["run"]));
        assert_eq!(journal.outputs()[0], ORDERS);
        assert_eq!(journal.each("approval.decided", "decision"), ["approve"]);
        ((killed.stdout + &restarted.stdout).matches("paying 500").count(), journal.statuses().remove(1))
    }
}

/// Between two requests a program changes nothing that outlasts it, except by running its function. So the points
/// after each request, and the one before the result, are all that differ.
fn pays_at_most_once(
    path: &str,
    mark_as_safe: (&str, &str),
    prepare: impl Fn(&World, &str) -> String,
    interpreter: impl Fn(&World) -> Command,
) {
    let mut rig = Rig::new();
    let file = prepare(&rig.world, &read(path));
    let program = |world: &World| {
        let mut command = interpreter(world);
        command.arg(&file);
        command
    };
    let (_, requests) = rig.live(program(&rig.world), None);
    let claim = requests.iter().position(|(line, _)| line.ends_with("/claim")).unwrap();
    let (claimed, paid) = (Point::After(claim), Point::Before(claim + 1));
    assert_has(&requests[claim + 1].0, "/results/");
    // A client repeats its requests, and a repeat must not answer the question that a crash of the server raises.
    let (_, decision) = requests.iter().find(|(line, _)| line.contains("/approvals/")).unwrap();
    assert_eq!(serde_json::from_slice::<Value>(decision).unwrap()["kind"], "approval");
    for point in (0..requests.len()).map(Point::After).chain([paid]) {
        let expected = match point {
            _ if point == claimed => (0, "unknown".to_owned()),
            _ if point == paid => (1, "unknown".to_owned()),
            _ => (1, "ok".to_owned()),
        };
        assert_eq!(rig.kill_and_restart(&program, point), expected, "{point:?}");
    }

    assert_has(&read(path), mark_as_safe.0);
    prepare(&rig.world, &read(path).replace(mark_as_safe.0, mark_as_safe.1));
    assert_eq!(rig.kill_and_restart(&program, claimed), (1, "ok".to_owned()));
    assert_eq!(rig.kill_and_restart(&program, paid), (2, "ok".to_owned()));
    println!("{path}: killed at {} points", rig.tickets);
}

#[test]
#[ignore = "needs TEST_SDK_PYTHON, which tests/run sets"]
fn the_python_program_runs_its_function_at_most_once_wherever_it_is_killed() {
    let save = |world: &World, source: &str| {
        fs::write(world.path("program.py"), source).unwrap();
        world.path("program.py").display().to_string()
    };
    let mark_as_safe = ("def refund", "from turnhost import tool\n@tool(replay_safe=True)\ndef refund");
    pays_at_most_once(PYTHON_PROGRAM, mark_as_safe, save, sdk_python);
}

#[test]
#[ignore = "needs TEST_TYPESCRIPT_BIN, which tests/run sets"]
fn the_typescript_program_runs_its_function_at_most_once_wherever_it_is_killed() {
    let save = |world: &World, source: &str| bundle(world, TYPESCRIPT_PROGRAM, source);
    pays_at_most_once(TYPESCRIPT_PROGRAM, ("  input:", "  replay_safe: true, input:"), save, |world| {
        world.program("node")
    });
}
