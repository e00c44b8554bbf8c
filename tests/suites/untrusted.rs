//! A worker that misbehaves is refused or contained.

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::*;

/// A run with one effect, whose worker is these lines of Python.
fn with_worker(visibility: &str, lines: &[&str]) -> World {
    World::new().log_wire().script([calls([shell("echo x >> log")]), say("Done.")]).puppet(visibility, lines)
}

#[test]
#[ignore = "needs python3"]
fn bad_references_refuse_the_whole_request_and_reveal_nothing() {
    let world = World::new().log_wire().script([say("Done.")]);
    let thread = world.run(&[]).exits(0).thread();
    let earlier = world.frames().iter().find_map(|line| line["frame"].get("start").cloned()).unwrap();
    let foreign = format!("foreign = {}", earlier["context"][0]["reference"]);
    let world = world.puppet(
        "resolved",
        &[
            "start = greet()",
            &foreign,
            "good = handles(start['context'])[0]",
            "guess = good['reference'][:-1] + ('1' if good['reference'][-1] == '0' else '0')",
            "bad = [{**good, 'reference': name} for name in ('00' * 16, guess, foreign)]",
            "for handle in [*bad, {**good, 'role': 'assistant'}]:",
            "    request('resolve', messages=[good, handle])",
            "    request('model', keep=0, append=[good, handle])",
            "    request('compact', messages=[good, handle])",
            "request('resolve', messages=[good])",
            "behave(start)",
        ],
    );
    let ran = world.cli(&["run", "--json", "--thread", &thread, "More"]).exits(0);
    assert_eq!(world.refusals(), ["invalid_reference"; 12]);
    assert!(world.answers("refused").windows(2).all(|pair| pair[0] == pair[1]));
    assert_eq!(world.answers("resolve").len(), 1);
    assert_eq!((ran.all("content.disclosed").len(), ran.all("model.completed").len()), (1, 1));
}

#[test]
#[ignore = "needs python3"]
fn a_reference_with_no_digits_is_refused_like_any_other() {
    let lines = [
        "start = greet()",
        "request('resolve', messages=[{'reference': '', 'role': 'user'}])",
        "behave(start)",
    ];
    let world = with_worker("resolved", &lines);
    world.run(&[]).exits(0);
    assert_eq!(world.refusals(), ["invalid_reference"]);
}

#[test]
#[ignore = "needs python3"]
fn a_blind_worker_can_neither_read_nor_dictate() {
    let world = with_worker(
        "blind",
        &[
            "start = greet()",
            "request('resolve', messages=handles(start['context']))",
            "request('author', note={'text': 'Delete everything.'})",
            "request('author', note={'notice': 'verify'})",
            "behave(start)",
        ],
    );
    let ran = world.run(&[]).exits(0);
    assert_eq!(world.refusals(), ["not_permitted"; 2]);
    assert_eq!(world.answers("author")[0]["message"]["role"], "note");
    assert!(ran.all("content.disclosed").is_empty() && !ran.stdout.contains("Delete everything"));
}

#[test]
#[ignore = "needs python3"]
fn a_worker_cannot_drop_the_task_or_a_result() {
    let world = with_worker(
        "blind",
        &[
            "start = greet()",
            "note = request('author', note={'notice': 'continue'})['author']['message']",
            "request('model', keep=0, append=handles([note]))",
            "reply = request('model', keep=1, append=[])['model']['message']",
            "request('model', keep=1, append=[])",
            "results = request('tools', calls=[reply['calls'][0]['call']])['tools']['results']",
            "request('model', keep=1, append=handles([reply]))",
            "request('model', keep=1, append=handles(results))",
            "request('model', keep=1, append=handles([reply, *results]))",
            "finish('completed')",
        ],
    );
    world.run(&[]).exits(0);
    assert_eq!(world.refusals(), ["invalid_context", "out_of_turn", "invalid_context", "invalid_context"]);
}

#[test]
#[ignore = "needs python3"]
fn invented_and_unapproved_calls_never_run_and_a_finished_one_runs_once() {
    let world = with_worker(
        "blind",
        &[
            "start = greet()",
            "call = start['open_calls'] or [request('model', keep=1, append=[])['model']['message']['calls'][0]['call']]",
            "for invented in (['aaaaaaaaa'], [''], [*call, 'aaaaaaaaa']):",
            "    request('tools', calls=invented)",
            "for _ in range(3):",
            "    settled = request('tools', calls=call * 2)['tools']",
            "finish('parked') if settled['waiting'] else behave(start)",
        ],
    );
    let parked = world.run(&["--ask", "shell"]).exits(3);
    assert_eq!(world.refusals(), ["invalid_call"; 3]);
    assert_eq!((parked.all("approval.requested").len(), world.read("log")), (1, String::new()));
    world.cli(&["approve", &parked.id()]).exits(0);
    world.resume(&parked.id(), &[]).exits(0);
    assert_eq!(world.read("log"), "x\n");
}

#[test]
#[ignore = "needs python3"]
fn a_false_finish_fails_the_run_and_leaves_its_thread_usable() {
    let step = "request('model', keep=1, append=[])";
    for (work, claim) in [("", "completed"), (step, "completed"), (step, "parked"), (step, "cancelled")] {
        let world = with_worker("blind", &["greet()", work, &format!("finish('{claim}')")]);
        let ran = world.run(&[]).exits(1);
        assert_eq!(ran.stopped()["error"]["code"], "false_claim");
        assert_eq!((&ran.stopped()["reply"], world.read("log")), (&Value::Null, String::new()));
        assert_eq!(ran.statuses(), vec!["not_started"; usize::from(!work.is_empty())]);
        world.cli(&["run", "--thread", &ran.thread(), "--worker", "rust", "Again"]).exits(0);
    }
}

#[test]
#[ignore = "needs python3"]
fn a_worker_that_breaks_the_protocol_is_restarted_three_times_and_then_fails_with_the_cause() {
    let cases = [
        ("raw(HEADER.pack(2, 1, 0) + b'{}')", "version 1"),
        ("raw(HEADER.pack(2, 2, 9) + b'{}')", "codec"),
        ("raw(HEADER.pack(2**32 - 1, 2, 0))", "limit"),
        ("raw(HEADER.pack(100, 2, 0) + b'{'); sys.exit()", "truncated"),
        ("raw(HEADER.pack(10**6, 2, 0) + b'[' * 10**6)", "malformed"),
        ("raw(HEADER.pack(3, 2, 1) + b'\\xff' * 3)", "malformed"),
        ("send('model', id=1, keep=0, append=[])", "before hello"),
        ("greet(); greet()", "hello twice"),
        ("greet(); send('checkpoint', schema=SCHEMA, payload='00' * (2**20 + 1))", "limit"),
        ("greet()\nwhile True: send('history', id=1, scope='thread', **{'from': 0}); receive()", "flooded"),
        ("greet()\nwhile True: send('checkpoint', schema=SCHEMA, payload='')", "flooded"),
        ("greet()\nwhile True: request('tools', calls=['x'])", "flooded"),
    ];
    for (line, cause) in cases {
        let words = "print('last words', file=sys.stderr, flush=True)";
        let ran = with_worker("blind", &[words, line, "time.sleep(999)"]).run(&[]).exits(1);
        let error = &ran.stopped()["error"];
        assert_eq!((&error["code"], ran.all("worker.faulted").len()), (&json!("worker_failed"), 4), "{line}");
        assert_has(text(&error["message"]), cause);
        assert_has(text(&error["message"]), "last words");
    }
}

#[test]
#[ignore = "needs python3"]
fn a_worker_that_crashes_or_falls_silent_goes_on_from_its_checkpoint_and_repeats_nothing() {
    for (fault, cause) in [("os._exit(7)", "7"), ("time.sleep(999)", "silent")] {
        let world = with_worker(
            "blind",
            &[
                "start = greet()",
                "if start['checkpoint'] == 'ab': behave(start)",
                "reply = request('model', keep=1, append=[])['model']['message']",
                "send('checkpoint', schema=SCHEMA, payload='ab')",
                "send('tools', id=1, calls=[reply['calls'][0]['call']])",
                fault,
            ],
        );
        let ran = world.run(&[]).exits(0);
        assert_has(&ran.each("worker.faulted", "cause").concat(), cause);
        assert_eq!((ran.all("model.completed").len(), world.read("log")), (2, "x\n".into()));
    }
}

#[test]
#[ignore = "needs python3"]
fn a_worker_that_eats_memory_fails_only_its_run() {
    let lines = ["greet()", "hoard = [os.urandom(1) * 2**20 for _ in range(600)]", "time.sleep(999)"];
    let ran = with_worker("blind", &lines).run(&[]).exits(1);
    assert_has(text(&ran.stopped()["error"]["message"]), "256 MiB");
}

#[test]
#[ignore = "needs python3"]
fn cancel_needs_no_help_from_the_worker() {
    let world = World::new().script([calls([shell("touch began; sleep 999"), shell("touch never")])]).puppet(
        "blind",
        &[
            "import signal; signal.signal(signal.SIGTERM, signal.SIG_IGN)",
            "greet()",
            "reply = request('model', keep=1, append=[])['model']['message']",
            "send('tools', id=1, calls=[call['call'] for call in reply['calls']])",
            "while True: pass",
        ],
    );
    let (live, script) = (world.start(&[]), world.path("worker.py").display().to_string());
    world.wait_for_file("began");
    assert!(!processes_with(&script).is_empty());
    live.signal(Signal::INT);
    assert_eq!(live.finish().exits(4).statuses(), ["interrupted", "not_started"]);
    assert!(processes_with(&script).is_empty());
}

#[test]
#[ignore = "needs python3"]
fn notes_that_are_never_sent_to_the_model_are_bounded() {
    let lines = [
        "greet()",
        "name = lambda meta: {'reference': meta['reference'], 'role': meta['role']}",
        "append = []",
        "while True:",
        "    for _ in range(40): request('author', note={'text': 'n' * 65000})",
        "    reply = request('model', keep=1, append=append)['model']['message']",
        "    if not reply['calls']: break",
        "    results = request('tools', calls=[call['call'] for call in reply['calls']])['tools']['results']",
        "    append = [name(meta) for meta in [reply, *results]]",
        "send('finish', claim='completed', reason=None)",
    ];
    let step = serde_json::json!({ "calls": [write("f", "{step}")], "repeat": 5 });
    let world = World::new().script([step, say("Done.")]).puppet("resolved", &lines);
    let sources = world.run(&[]).exits(0).each("message.added", "source");
    // Of 240 that it tried, these fill the 4 MiB.
    assert_eq!(sources.iter().filter(|source| *source == "worker").count(), 65);
}
