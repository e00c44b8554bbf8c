//! Executors that break the protocol, from the start or in the middle of a call. Scripts stand in for them.

use super::*;

const TOO_LONG: &str = r"printf '\1\0\0\0\0\377\377\377\377'";
const REQUEST: &str = r"printf '\0\0\0\0\1\0\0\0\1\1'";

#[test]
fn a_run_whose_executor_cannot_start_a_session_parks_and_says_why() {
    let greeting = "echo turnhost-executor 1";
    for (executor, cause) in [
        ("echo turnhost-executor 99".to_owned(), "first line"),
        (format!("{greeting}; {TOO_LONG}; cat > /dev/null"), "a frame is too long"),
        (format!("{greeting}; {REQUEST}; cat > /dev/null"), "request"),
        (format!("{greeting}; exec yes"), "a frame is too long"),
    ] {
        let world = with_own_driver(&format!("[ $1 != attach ] || {{ {executor}; exit; }}"));
        let ran = world.script([calls([shell("true")]), say("Done.")]).run(&["--driver", "own"]).exits(3);
        assert_eq!((ran.all("tool.started").len(), text(&ran.stopped()["reason"])), (0, "sandbox"));
        assert_has(text(&ran.stopped()["error"]["message"]), cause);
    }
}

#[test]
fn an_executor_that_never_answers_does_not_hold_up_a_question_about_a_file() {
    let world = with_own_driver("[ $1 != attach ] || { cat > /dev/null; exit; }")
        .script([calls([write("file", "x")])]);
    let parked = world.run(&["--driver", "own", "--ask", "write"]).exits(3);
    assert_eq!(parked.stopped()["reason"], "approval");
}

#[test]
#[ignore = "needs ip, which is installed with Podman"]
fn an_executor_that_turns_hostile_during_a_call_harms_only_its_own_run() {
    // The real executor serves until the first command has begun. `attack` then has the pipe. The executor gets
    // the pipe opened anew, since it makes its descriptors non-blocking. The pipe stays open after the attack.
    let turncoat = r#"[ $1 != attach ] || [ -e $PLACES/$2/root/began ] || {
        exec 3<&0; "$EXAMPLE" "$@" < /dev/fd/3 > /dev/stdout &
        until [ -e $PLACES/$2/root/began ]; do sleep 0.02; done
        kill -9 $!; touch $PLACES/turned; . $PLACES/attack; exec cat 4>&1 > /dev/null; }"#;
    // With no snapshot before it, the command has the first streams, which the attacks name.
    let world = with_own_driver(turncoat).env("TURNHOST_SNAPSHOTS", "off").script([
        calls([shell("echo once >> log; test ! -d /executor || { touch ~/began; sleep 600; }")]),
        calls([shell("cat log")]),
        say("Done."),
    ]);
    fs::create_dir(world.path("places")).unwrap();
    let server = world.serve(&[]);
    let start_hostile = |attack: &str| {
        fs::write(world.path("places/attack"), attack).unwrap();
        let run = server.start(json!({"driver": "own"}));
        wait_until("the executor turns", || fs::remove_file(world.path("places/turned")).is_ok());
        run
    };
    let journal = |path: &str| world.journal(text(&server.settle(path)["run"]));
    let another_run_works = || assert_eq!(journal(&server.start(json!({}))).statuses(), ["ok", "ok"]);

    for (attack, cause) in [
        (TOO_LONG, "a frame is too long"),
        (REQUEST, "a request is out of turn"),
        (r"printf '\2\0\0\0\2\0\0\0\4\377\377\377\377'", "credit for data that was not sent"),
        // A message of 4 GiB, and the end of the command's output.
        (
            r"printf '\1\0\0\0\1\0\0\0\4\377\377\377\377\3\0\0\0\2\0\0\0\0\3\0\0\0\3\0\0\0\0'",
            "a message is too long",
        ),
    ] {
        let hostile = start_hostile(attack);
        another_run_works();
        let hostile = journal(&hostile);
        assert_eq!(hostile.statuses(), ["unknown", "ok"]);
        assert_has(&hostile.outputs()[0], cause);
        assert_eq!(hostile.outputs()[1], "once\n");
    }

    // It sends valid heartbeats as fast as it can, reads nothing, and ignores the kill.
    let hostile = start_hostile(r"yes eaaaaaaadaaa | tr 'ead\n' '\5\0\4\1'; exit");
    another_run_works();
    assert_eq!(server.get(&hostile).json(200)["status"], "running");
    server.post(&format!("{hostile}/cancel"), json!({}));
    let hostile = journal(&hostile);
    assert_eq!(hostile.stopped()["status"], "cancelled");
    assert_has(&hostile.outputs()[0], "did not confirm a kill");
    server.stop();
    wait_until("no process is left", || world.processes().is_empty());
}
