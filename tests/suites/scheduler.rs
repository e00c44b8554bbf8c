//! The scheduler, through the library, with the command line beside it on the same store.

use std::time::Duration;

use serde_json::{Value, json};
use tokio::sync::mpsc;
use turnhost::{ErrorCode, EventKind, Host, Outcome, Resume, Run, RunStatus, Scheduler, Turn};

use crate::support::*;

/// Notes that it began, and then waits for the file `go`.
fn gated() -> Value {
    shell("echo $TURNHOST_RUN_ID >> log; until [ -e go ]; do sleep 0.02; done")
}

struct Scene {
    world: World,
    host: Host,
    scheduler: Scheduler,
    driven: mpsc::UnboundedReceiver<Run>,
}

impl Scene {
    async fn new(world: World, max_runs: usize) -> Self {
        let (host, (seen, driven)) = (world.host().build().unwrap(), mpsc::unbounded_channel());
        let scheduler = host.scheduler(max_runs).await.unwrap();
        scheduler.observe(move |run| drop(seen.send(run)));
        Self { world, host, scheduler, driven }
    }

    fn turn(&self) -> Turn {
        Turn::new("Do the task.").workspace(self.world.workspace())
    }

    async fn submit(&self) -> Run {
        self.scheduler.submit(self.turn()).await.unwrap()
    }

    async fn status(&self, run: &Run) -> RunStatus {
        self.host.show(run.id()).await.unwrap().outcome.status
    }

    /// Waits for the next run that the scheduler drives to stop.
    async fn next_stop(&mut self) -> (String, Outcome) {
        let run = tokio::time::timeout(Duration::from_secs(120), self.driven.recv()).await.unwrap().unwrap();
        (run.id().to_string(), run.wait().await.unwrap())
    }

    fn open_gate(&self) {
        std::fs::write(self.world.workspace().join("go"), "").unwrap();
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn runs_beyond_the_limit_wait_in_order_in_a_bounded_queue() {
    let scene = Scene::new(World::new().script([calls([gated()]), say("Done.")]), 1).await;
    let first = scene.submit().await;
    let keyed = scene.scheduler.submit(scene.turn().key("k")).await.unwrap();
    let mut queued = Vec::new();
    for _ in 1..64 {
        queued.push(scene.submit().await);
    }
    assert_eq!(
        [scene.status(&first).await, scene.status(&keyed).await],
        [RunStatus::Running, RunStatus::Queued]
    );
    assert_eq!(scene.scheduler.submit(scene.turn()).await.err().unwrap().code, ErrorCode::QueueFull);
    assert_eq!(scene.scheduler.submit(scene.turn().key("k")).await.unwrap().id(), keyed.id());
    assert_eq!(scene.scheduler.submit(" ").await.err().unwrap().code, ErrorCode::InvalidInput);
    assert_eq!(scene.scheduler.live(), 1);

    for run in queued.drain(2..) {
        assert_eq!(scene.host.cancel(run.id()).await.unwrap().status, RunStatus::Cancelled);
    }
    scene.open_gate();
    let mut order = String::new();
    for run in [first, keyed].into_iter().chain(queued) {
        order += &format!("{}\n", run.id());
        assert_eq!(run.wait().await.unwrap().reply.unwrap(), "Done.");
    }
    assert_eq!(scene.world.read("log"), order);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_run_goes_on_when_its_last_pending_call_is_decided_elsewhere() {
    let world = World::new().script([calls([write("a", "1"), write("b", "2")]), say("Done.")]);
    let mut scene = Scene::new(world, 2).await;
    let parked = scene.world.run(&["--ask", "write"]).exits(3);
    scene.world.cli(&["approve", &parked.id(), &parked.pending()[0]]).exits(0);
    scene.world.cli(&["deny", &parked.id(), &parked.pending()[1]]).exits(0);
    assert_eq!(scene.next_stop().await.1.status, RunStatus::Completed);
    let journal = scene.world.journal(&parked.id());
    assert_eq!(
        (journal.all("run.resumed").len(), journal.statuses()),
        (1, vec!["denied".into(), "ok".into()])
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_run_is_taken_over_when_its_host_dies() {
    let mut scene = Scene::new(World::new().script([calls([gated()]), say("Done.")]), 1).await;
    let mut live = scene.world.start(&[]);
    let run = live.id();
    wait_until("the command runs", || !scene.world.read("log").is_empty());
    assert_eq!(scene.scheduler.live(), 0);
    live.crash();
    let (resumed, outcome) = scene.next_stop().await;
    assert_eq!((&resumed, outcome.status), (&run, RunStatus::Completed));
    assert_eq!(scene.world.journal(&run).statuses(), ["unknown"]);
    assert_eq!(scene.world.read("log").lines().count(), 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn draining_lets_tools_finish_and_hands_the_run_to_the_next_host() {
    let world = World::new().script([calls([gated()]), calls([write("after", "x")]), say("Done.")]);
    let mut scene = Scene::new(world, 2).await;
    let run = scene.submit().await;
    wait_until("the command runs", || !scene.world.read("log").is_empty());
    let mut drained = Box::pin(scene.scheduler.drain());
    assert!(futures_util::FutureExt::now_or_never(&mut drained).is_none());
    let late = scene.submit().await;
    scene.open_gate();
    drained.await;
    assert_eq!([scene.status(&run).await, scene.status(&late).await], [RunStatus::Queued; 2]);
    assert_eq!((scene.scheduler.live(), scene.world.read("after")), (0, String::new()));

    let observed = scene.driven.recv().await.unwrap();
    let next = Scene::new(scene.world, 2).await;
    for run in [run, late] {
        let id = run.id().to_string();
        assert_eq!(run.wait().await.unwrap().status, RunStatus::Completed);
        assert_eq!(next.world.journal(&id).statuses(), ["ok", "ok"]);
    }
    assert_eq!(next.world.read("log").lines().count(), 2);
    let last = futures_util::StreamExt::collect::<Vec<_>>(observed.events()).await.pop().unwrap().unwrap();
    assert!(
        matches!(last.kind, EventKind::FilesChanged { step: 1, .. }),
        "the first host saw the next one's {last:?}"
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_queued_resume_keeps_its_options() {
    let world = World::new().script([calls([write("a", "1")]), calls([gated()]), say("Done.")]);
    let run = world.run(&["--max-steps", "1"]).exits(3).id().parse().unwrap();
    let scene = Scene::new(world, 1).await;
    let _busy = scene.submit().await;
    let refused = scene.scheduler.resume(run, Resume::default().worker("rsut")).await;
    assert_has(&refused.unwrap_err().message, "did you mean rust");
    scene.scheduler.resume(run, Resume::default().max_steps(9)).await.unwrap();
    scene.scheduler.resume(run, Resume::default()).await.unwrap();
    assert_eq!(scene.world.show(&run.to_string())["status"], "queued");

    let (mut events, mut stops) = (scene.host.follow(run, 0), Vec::new());
    scene.open_gate();
    while let Some(event) = events.next().await {
        if let EventKind::RunStopped { outcome, .. } = event.unwrap().kind {
            stops.push(outcome.status);
        }
    }
    assert_eq!(stops, [RunStatus::Parked, RunStatus::Completed]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_refused_run_says_why_holds_nobody_up_and_goes_on_once_it_can() {
    let world = World::new().script([calls([write("a", "1")]), say("Done.")]);
    let (folder, away) = (world.path("folder"), world.path("away"));
    std::fs::create_dir(&folder).unwrap();
    let start = ["run", "--json", "--ask", "write", "--workspace", folder.to_str().unwrap(), "Go."];
    let refused = world.cli(&start).exits(3).id();
    std::fs::rename(&folder, &away).unwrap();
    world.cli(&["approve", &refused]).exits(0);

    let mut scene = Scene::new(world, 1).await;
    wait_until("the refusal shows", || scene.world.show(&refused)["error"]["code"] == "sandbox_unavailable");
    let other = scene.submit().await.id().to_string();
    assert_eq!(scene.next_stop().await.0, other);
    std::fs::rename(&away, &folder).unwrap();
    assert_eq!(scene.next_stop().await.0, refused);
    let shown = scene.world.show(&refused);
    assert_eq!((&shown["status"], &shown["error"]), (&json!("completed"), &Value::Null));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_host_leaves_the_runs_whose_worker_it_lacks() {
    let world = World::new().script([calls([write("a", "1")]), say("Done.")]);
    let runs = ["pi", "rust"].map(|worker| world.run(&["--ask", "write", "--worker", worker]).exits(3).id());
    runs.iter().for_each(|run| drop(world.cli(&["approve", run]).exits(0)));
    let empty = world.path("empty-cache");
    let mut scene = Scene::new(world.env("TURNHOST_CACHE", empty), 1).await;
    wait_until("the younger run completes", || scene.world.show(&runs[1])["status"] == "completed");
    wait_until("the older says why it waits", || {
        scene.world.show(&runs[0])["error"]["code"] == "worker_unavailable"
    });
    assert_eq!(scene.world.show(&runs[0])["status"], "parked");
    assert_has(&scene.world.cli(&["show", &runs[0]]).stdout, "turnhost worker install pi:wasm");

    scene = Scene::new(scene.world.env("TURNHOST_CACHE", cache()), 1).await;
    wait_until("the older run completes", || scene.world.show(&runs[0])["status"] == "completed");
}

#[test]
fn no_call_starts_once_the_server_is_told_to_stop() {
    let commands = (1..12).map(|number| shell(&format!("echo {number} >> later")));
    let world = World::new().script([calls([gated()].into_iter().chain(commands)), say("Done.")]);
    let sandbox = world.create_sandbox(&["--workspace", "."]);
    let server = world.serve(&[]);
    let path = server.start(json!({ "sandbox": sandbox }));
    wait_until("the command runs", || !world.read("log").is_empty());
    server.process.signal(rustix::process::Signal::TERM);
    wait_until("the server drains", || server.get("/healthz").status == 503);
    std::fs::write(world.workspace().join("go"), "").unwrap();
    server.process.finish().exits(0);
    assert_eq!(world.read("later"), "");

    assert_eq!(world.serve(&[]).settle(&path)["status"], "completed");
    assert_eq!((world.read("log").lines().count(), world.read("later").lines().count()), (1, 11));
}

#[test]
fn a_server_removes_what_is_unused_once_a_setting_says_when() {
    let world = World::new().script([calls([write("a", "1")]), say("Done.")]);
    let parked = world.run(&["--ask", "write"]).exits(3).id();
    let finished = world.cli(&["run", "--json", "Go."]).exits(0);
    let workspace = std::path::PathBuf::from(finished.each("run.started", "workspace").remove(0));
    assert!(workspace.join("a").exists());

    let world = world.env("TURNHOST_GC_AFTER", "2s");
    let _server = world.serve(&[]);
    wait_until("the idle sandbox is removed", || world.sandboxes().len() == 1);
    wait_until("the finished run is removed", || world.cli(&["show", &finished.id()]).code == Some(2));
    assert!(!workspace.exists() && world.show(&parked)["status"] == "parked");
}
