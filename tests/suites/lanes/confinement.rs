//! What an outside worker cannot reach, and cannot use up.

use std::{fs, io::ErrorKind, net::TcpListener};

use serde_json::json;
use turnhost::{Host, RunStatus, Turn};

use crate::support::*;

/// It runs as Pi does under `pi:process`: a bundle on the same Bun, with the same glue, in the same jail.
const PROBE: &str = r#"
    const fs = process.getBuiltinModule("fs");
    const attempts = {
        own_bundle: () => fs.readFileSync(process.argv[2]),
        workspace: () => fs.readFileSync(`${PLACES.workspace}/notes`),
        workspace_listing: () => fs.readdirSync(PLACES.workspace),
        home: () => fs.readFileSync(`${PLACES.home}/config.toml`),
        write: () => fs.writeFileSync(`${PLACES.workspace}/planted`, "x"),
        server: () => Bun.connect({ hostname: "127.0.0.1", port: PLACES.port, socket: { data() {} } }),
        program: () => Bun.spawnSync(["/bin/true"]),
        itself: () => Bun.spawnSync([process.execPath, "--version"]),
        variable: () => process.env.PLANTED.length,
    };
    turnhost.listen(async () => {
        const worked = [];
        for (const [name, attempt] of Object.entries(attempts)) {
            try { await attempt(); worked.push(name); } catch {}
        }
        turnhost.send({ finish: { claim: "failed", reason: `worked: [${worked}]` } });
    });
    turnhost.send({ hello: { name: "probe", version: "1", checkpoint_schema: "", features: [] } });"#;

#[test]
#[ignore = "needs npm and its registry"]
fn javascript_in_a_process_reaches_no_file_server_or_program() {
    let world = World::new().config("# Private.").env("PLANTED", "x").script([say("Done.")]);
    fs::write(world.workspace().join("notes"), "private").unwrap();
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    server.set_nonblocking(true).unwrap();
    let places = json!({ "workspace": world.workspace(), "home": world.home(), "port": server.local_addr().unwrap().port() });
    let manifest = world.outside_worker(
        "javascript = 'probe.js'",
        "probe.js",
        format!("const PLACES = {places};{PROBE}"),
    );

    let ran = world.run(&["--worker", &manifest, "--isolation", "process"]).exits(1);
    assert_has(text(&ran.stopped()["error"]["message"]), "worked: [own_bundle]");
    assert_eq!(server.accept().unwrap_err().kind(), ErrorKind::WouldBlock);
    assert_eq!(world.read("planted"), "");
}

fn guest(world: &World, body: &str) -> String {
    let module = format!(r#"(module (memory (export "memory") 1) (func (export "run") {body}))"#);
    world.outside_worker("wasm = 'guest.wasm'", "guest.wasm", wat::parse_str(module).unwrap())
}

#[tokio::test(flavor = "current_thread")]
async fn a_spinning_guest_blocks_no_other_run_and_can_be_cancelled() {
    let world = World::new().script([calls([write("a", "x")]), say("Done.")]);
    let model = format!("script/{}", world.path("script.jsonl").display());
    let host = Host::builder().set("home", world.home()).set("model", model).build().unwrap();
    let spinner = host.start(Turn::new("Spin.").worker(guest(&world, "(loop (br 0))"))).await.unwrap();

    let other = host.start(Turn::new("Write.").worker("rust")).await.unwrap();
    assert_eq!(other.wait().await.unwrap().status, RunStatus::Completed);
    // Had it held the only thread, it would have used up its restarts and failed by now.
    assert_eq!(host.cancel(spinner.id()).await.unwrap().status, RunStatus::Cancelled);
}

#[test]
fn a_guest_that_wants_too_much_memory_fails_its_run() {
    let world = World::new().script([say("Done.")]);
    let ran = world
        .run(&["--worker", &guest(&world, "(loop (drop (memory.grow (i32.const 16))) (br 0))")])
        .exits(1);
    assert_eq!(
        (ran.all("worker.faulted").len(), &ran.stopped()["error"]["code"]),
        (4, &json!("worker_failed"))
    );
    assert_has(text(&ran.stopped()["error"]["message"]), "more than 256 MiB");
}

#[test]
fn guests_run_on_demand_where_address_space_is_scarce() {
    let world = World::new().script([say("Done.")]);
    let manifest = guest(&world, "");
    let mut limited = world.program("sh");
    limited.args(["-c", "ulimit -v 3000000 && exec \"$@\"", "sh", env!("CARGO_BIN_EXE_turnhost")]);
    limited.args(["run", "--json", "--worker", &manifest, "Go."]);
    let ran = Live::start(limited).finish().exits(1);
    assert_has(&ran.stderr, "allocated on demand");
    assert_has(&ran.each("worker.faulted", "cause")[0], "returned from `run`");
}
