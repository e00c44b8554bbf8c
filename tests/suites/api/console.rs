//! The console in Chromium. Each test sets the scene for one scenario of `tests/browser/console.cjs`.

use serde_json::json;

use super::{file, hold};
use crate::support::{provider::*, *};

const MARKUP: &str = "<b>hi</b><img src=x onerror=\"injected=1\"><script>injected=1</script>";

fn browse(world: &World, server: &Server, scenario: &str) -> Live {
    let mut node = world.program("node");
    node.env(
        "NODE_PATH",
        std::env::var("TEST_BROWSER_MODULES").expect("tests/run sets TEST_BROWSER_MODULES"),
    );
    node.arg(repository().join("tests/browser/console.cjs")).args([scenario, &server.url(), TOKEN, MARKUP]);
    Live::start(node)
}

fn completed_file(server: &Server, name: &str) -> String {
    file(&server.get("/v1/runs?status=completed").json(200)["runs"][0], name)
}

#[test]
#[ignore = "needs TEST_CHROMIUM and TEST_BROWSER_MODULES, which tests/run sets"]
fn the_console_starts_streams_approves_and_cancels_and_markup_stays_text() {
    let gate = Gate::default();
    let provider = Provider::replying([
        Reply::calls([write("page.html", &format!("{MARKUP}\n"))]).saying(MARKUP).usage(1000, 100),
        Reply::calls([shell("cat page.html"), shell("rm page.html #\u{202e} sl")]).usage(1000, 100),
        Reply::say(&format!("Done: {MARKUP}")).usage(1000, 100),
        Reply::say(&format!("So far {MARKUP}")).after(&gate).then_stall(),
    ]);
    let world = World::new().provider(&provider, Api::Chat);
    let world = world.config("[providers.compat]\nprices = { input = 2.0, output = 8.0 }");
    let server = world.serve(&[]);
    let mut browser = browse(&world, &server, "basics");
    browser.line();
    gate.open();
    browser.finish().exits(0);
    assert_has(&provider.requests()[2].body, "keep it");
    assert_eq!(completed_file(&server, "page.html").trim(), MARKUP);
}

#[test]
#[ignore = "needs TEST_CHROMIUM and TEST_BROWSER_MODULES, which tests/run sets"]
fn two_approvers_see_what_the_other_decided_and_no_card_slides_under_a_click() {
    let world =
        World::new().script([calls([shell("echo one >> log"), shell("echo two >> log")]), say("Done.")]);
    let server = world.serve(&[]);
    browse(&world, &server, "twoApprovers").finish().exits(0);
    assert_eq!(completed_file(&server, "log"), "two\n");
}

#[test]
#[ignore = "needs TEST_CHROMIUM and TEST_BROWSER_MODULES, which tests/run sets"]
fn in_a_thread_no_unread_card_is_approved_and_no_call_that_ran_is_said_not_to_have() {
    let world = World::new().script([calls([write("a", "written\n")]), say("Done.")]);
    browse(&world, &world.serve(&[]), "twoInAThread").finish().exits(0);
}

#[test]
#[ignore = "needs TEST_CHROMIUM and TEST_BROWSER_MODULES, which tests/run sets"]
fn a_thread_is_steered_resumed_up_to_the_ceiling_and_followed_up_as_one_conversation() {
    let provider = Provider::replying([
        Reply::calls([
            write("page.html", &format!("{MARKUP}\n")),
            shell(r"printf '\0\1' > '<b>é.bin'; chmod 600 kept"),
        ]),
        Reply::say("Written."),
        Reply::say("It has one."),
    ]);
    let world = World::new().provider(&provider, Api::Chat).config("max_steps = 1\nmax_steps_ceiling = 3");
    let server = world.serve(&[]);
    browse(&world, &server, "conversation").finish().exits(0);
    ["Keep it short", "Written.", "And a title?"]
        .iter()
        .for_each(|said| assert_has(&provider.last().body, said));
}

#[test]
#[ignore = "needs TEST_CHROMIUM and TEST_BROWSER_MODULES, which tests/run sets"]
fn the_oldest_of_many_like_runs_is_found_and_its_long_call_is_unfolded_and_decided() {
    let world = World::new().script([calls([write("long", &"line\n".repeat(3000))]), say("Done.")]);
    let server = world.serve(&["--max-runs", "4"]);
    browse(&world, &server, "crowd").finish().exits(0);
}

#[test]
#[ignore = "needs TEST_CHROMIUM and TEST_BROWSER_MODULES, which tests/run sets"]
fn a_killed_server_leaves_a_notice_in_view_and_its_commands_unknown() {
    let world = World::new().script([calls([hold()]), say("Done.")]);
    let server = world.serve(&["--listen", &format!("127.0.0.1:{}", postgres::free_port())]);
    let mut browser = browse(&world, &server, "crash");
    browser.line();
    server.process.crash();
    browser.line();
    let _server = world.serve(&["--listen", &server.client.address]);
    browser.finish().exits(0);
}

#[test]
#[ignore = "needs TEST_CHROMIUM and TEST_BROWSER_MODULES, which tests/run sets"]
fn a_loops_grants_and_what_an_agent_program_lacks_are_shown() {
    let world = World::new().script([say("Done.")]).manifest("agent = ['cat']");
    world.cli(&["run", "By a program"]).exits(0);
    let worker = repository().join("worker/python/worker.py");
    let world = world.manifest(
        "command = ['python3', '-I', '-S', './worker.py']\nvisibility = 'resolved'\ngrants = ['prompts', 'tools']");
    std::fs::copy(worker, world.path("program/worker.py")).unwrap();
    world.cli(&["run", "By a loop"]).exits(0);
    browse(&world, &world.serve(&[]), "lanes").finish().exits(0);
}

#[test]
#[ignore = "needs TEST_CHROMIUM and TEST_BROWSER_MODULES, which tests/run sets"]
fn a_call_that_waits_for_its_caller_is_shown_and_so_is_the_structured_output() {
    let refund = call("refund", json!({ "order": 42 }));
    let world = World::new().script([calls([refund]), say(&json!({ "note": MARKUP }).to_string())]);
    browse(&world, &world.serve(&[]), "service").finish().exits(0);
}
