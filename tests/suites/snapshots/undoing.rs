//! What `undo` puts back, what it leaves, and how it is recorded.

use provider::{Api, Provider, Reply};

use super::*;

#[test]
fn ignored_files_later_edits_and_git_are_never_touched() {
    let world = World::new().script(steps(&[
        "echo run >> tracked; mkdir -p new/__pycache__; touch new/a.py new/__pycache__/a.pyc; echo run >> x.log",
        "git add -A; git -c user.name=a -c user.email=a@b commit -qm agent",
        // The user's private file is no longer ignored, and so looks new.
        "echo __pycache__ > .gitignore",
    ]));
    world.as_user("git init -q .; printf '*.log\\n__pycache__\\n' > .gitignore; echo 1 > tracked; echo 1 > other; echo private > x.log");
    let ran = world.run(&[]).exits(0);
    assert_eq!(ran.statuses(), ["ok"; 3], "{:?}", ran.outputs());
    world.as_user("echo later >> other; echo mine > new/mine");
    let git = tree(&world.workspace().join(".git"));

    let undone = world.undo(&ran.id(), &[]);
    assert_eq!(listed(&undone["files"]), ["modified .gitignore", "deleted new/a.py", "modified tracked"]);
    assert_eq!(undone["left_out"], json!([".git", "new/__pycache__", "x.log"]));
    assert_eq!(
        ["tracked", "other", "x.log", "new/mine"].map(|name| world.read(name)),
        ["1\n", "1\nlater\n", "private\nrun\n", "mine\n"]
    );
    assert!(world.workspace().join("new/__pycache__/a.pyc").exists());
    assert_eq!(tree(&world.workspace().join(".git")), git);
}

#[test]
fn a_file_that_has_changed_since_refuses_all_of_it_unless_forced_and_that_can_be_undone() {
    let world = World::new().script(steps(&["echo run > a; echo run > b; rm -r d; rm f; mkdir f"]));
    world.as_user("echo 1 > a; echo 1 > b; mkdir d; echo 1 > d/x; echo 1 > f");
    let (old, run) = (tree(&world.workspace()), world.run(&[]).exits(0).id());
    world.as_user("echo mine > b; echo mine > d; echo mine > f/inside");
    let mine = tree(&world.workspace());
    world.cli(&["undo", &run]).refused(&[r#""b", "d", "f/inside""#, "--force"]);
    assert_eq!((tree(&world.workspace()), world.cli(&["runs", "--json"]).events().len()), (mine.clone(), 1));

    let forced = world.undo(&run, &["--force"]);
    assert_eq!(tree(&world.workspace()), old);
    assert_eq!(world.undo(&run, &[])["run"], Value::Null);
    world.undo(text(&forced["run"]), &[]);
    assert_eq!(tree(&world.workspace()), mine);
}

#[test]
fn what_the_user_changed_during_a_park_is_not_the_runs() {
    let world = World::new().script([
        calls([write("early", "run\n"), write("both", "run\n"), shell("echo run >> both; touch late")]),
        say("Done."),
    ]);
    let parked = world.run(&["--ask", "shell"]).exits(3);
    assert_eq!(parked.stopped()["files_changed"], 2);
    world.as_user("echo mine > mine; echo mine >> both");
    world.cli(&["approve", &parked.id()]).exits(0);
    let resumed = world.resume(&parked.id(), &[]).exits(0);
    assert_eq!(
        (changes(&resumed), &resumed.stopped()["files_changed"]),
        (vec!["1: modified both, added late".into()], &json!(3))
    );
    assert_has(&world.undo(&parked.id(), &[])["notes"].to_string(), "someone else");
    assert_eq!(world.as_user("ls; cat both"), "both\nmine\nrun\nmine\n");
}

#[tokio::test(flavor = "multi_thread")]
async fn nor_is_what_they_changed_while_an_attended_run_waited_for_them() {
    use turnhost::{EventKind, Turn, Undo};

    let world =
        World::new().script([calls([write("early", "")]), calls([shell("touch late")]), say("Done.")]);
    let host = world.host().build().unwrap();
    let run = host.start(Turn::new("Go").workspace(world.workspace()).ask("shell").attended()).await.unwrap();
    let (id, mut events) = (run.id(), run.events());
    let (mut question, mut is_captured) = (None, false);
    while question.is_none() || !is_captured {
        match events.next().await.unwrap().unwrap().kind {
            EventKind::ApprovalRequested { call, .. } => question = Some(call),
            EventKind::FilesChanged { .. } => is_captured = true,
            _ => {}
        }
    }
    world.as_user("touch mine");
    host.approve(id, question.unwrap()).await.unwrap();
    assert_eq!(run.wait().await.unwrap().files_changed, 2);
    assert_eq!(host.undo(id, Undo::default()).await.unwrap().files.len(), 2);
    assert_eq!(world.as_user("ls"), "mine\n");
}

#[test]
fn an_undo_is_recorded_and_the_next_turn_is_told_and_keeps_its_rules() {
    let replies =
        [Reply::calls([write("made.txt", "x")]), Reply::say("Done."), Reply::calls([shell("true")])];
    let model = Provider::replying(replies);
    let world = World::new().provider(&model, Api::Messages);
    let ran = world.run(&["--ask", "shell"]).exits(0);
    let undone = world.cli(&["undo", &ran.id()]).exits(0);
    assert_eq!(undone.stdout, "deleted   made.txt\n");
    let own = world.cli(&["runs", "--json"]).events().remove(0);
    let id = text(&own["run"]);
    assert_has(&undone.stderr, &format!("turnhost undo {id}"));
    assert_eq!(
        [&own["undoes"], &own["status"], &own["files_changed"]],
        [&json!(ran.id()), &json!("completed"), &json!(1)]
    );
    assert_eq!(changes(&world.journal(id)), ["1: deleted made.txt"]);
    for format in ["receipt", "atif", "pinchbench"] {
        world.cli(&["export", id, "--format", format]).exits(0);
    }
    world.cli(&["replay", id]).refused(&["an undo"]);

    let next = world.cli(&["run", "--json", "--continue", "And now?"]).exits(3);
    assert_has(
        &model.last().user_texts().concat(),
        r#"The user has undone changes to files that were made earlier in this conversation. Removed: "made.txt""#,
    );
    world.cli(&["undo", &ran.id()]).refused(&["unfinished run", &next.id()]);
    world.cli(&["replay", &next.id()]).exits(0);
}

#[test]
fn an_undo_that_is_interrupted_is_finished_by_repeating_it_or_by_any_host() {
    for finisher in ["undo", "resume", "serve", "serve, after cancel_if_interrupted"] {
        let world = World::new().script(steps(&["rm -r a b; mkdir b; touch b/x made"]));
        world.as_user("mkdir a; seq 20 | xargs -I{} sh -c 'echo {} > a/{}'; echo b > b");
        let old = tree(&world.workspace());
        let run = if finisher.ends_with("cancel_if_interrupted") {
            tokio::runtime::Runtime::new().unwrap().block_on(async {
                let host = world.host().build().unwrap();
                let turn = turnhost::Turn::new("Go").workspace(world.workspace()).cancel_if_interrupted();
                let run = host.start(turn).await.unwrap();
                let id = run.id().to_string();
                assert_eq!(run.wait().await.unwrap().status, turnhost::RunStatus::Completed);
                id
            })
        } else {
            world.run(&[]).exits(0).id()
        };
        world.as_user("cp -a . ../as-left");
        // A stand-in for a kill: its stop cannot be written, and then some of its files are as it found them.
        let store = rusqlite::Connection::open(world.store()).unwrap();
        let trigger =
            "CREATE TRIGGER cut BEFORE UPDATE OF status ON runs BEGIN SELECT raise(ABORT, 'cut'); END";
        store.execute_batch(trigger).unwrap();
        world.cli(&["undo", &run]).refused(&["cut"]);
        store.execute_batch("DROP TRIGGER cut").unwrap();
        world.as_user("rm a/1* b; cp -a ../as-left/made .");

        let own = world.cli(&["runs", "--json"]).events().remove(0);
        assert_eq!(own["interrupted"], true);
        let id = text(&own["run"]);
        match finisher {
            "undo" => assert_eq!(world.undo(&run, &[])["run"], id),
            "resume" => _ = world.resume(id, &[]).exits(0),
            _ => {
                let _server = world.serve(&[]);
                wait_until("the undo is finished", || world.show(id)["status"] == "completed");
            }
        }
        assert_eq!(tree(&world.workspace()), old, "{finisher}");
        assert_eq!(world.show(id)["status"], "completed");
    }
}

#[test]
fn an_undo_that_is_killed_among_its_files_is_finished() {
    let world = World::new().script(steps(&["rm -r many"]));
    world.as_user("mkdir many; cd many; seq 1500 | split -l 1 -a 4");
    let (old, run) = (tree(&world.workspace()), world.run(&[]).exits(0).id());
    let live = Live::start(world.command(&["undo", &run]));
    world.wait_for_file("many/xaaaa");
    live.crash();
    assert_eq!(world.cli(&["runs", "--json"]).events()[0]["interrupted"], true);
    world.undo(&run, &[]);
    assert!(tree(&world.workspace()) == old);
}

#[test]
fn a_users_folder_is_undone_after_its_sandbox_is_gone() {
    let world = World::new().script(steps(&["touch a"]));
    let ran = world.run(&[]).exits(0);
    world.cli(&["sandbox", "stop", &ran.each("run.started", "sandbox")[0]]).exits(0);
    world.undo(&ran.id(), &[]);
    assert_eq!(world.as_user("ls"), "");
}

#[test]
fn a_git_folder_with_another_name_is_neither_captured_nor_touched() {
    let world = World::new().script(steps(&["touch a .bare/from-the-run"]));
    world.as_user("git init -q --separate-git-dir=.bare .; echo 'gitdir: .bare' > .git");
    let ran = world.run(&[]).exits(0);
    assert_eq!(changes(&ran), ["1: added a"]);
    assert_eq!(world.undo(&ran.id(), &[])["left_out"], json!([".bare", ".git"]));
    assert!(world.workspace().join(".bare/from-the-run").exists());
}

#[test]
fn what_a_run_did_before_it_crashed_and_was_cancelled_is_put_back_with_force() {
    let world = World::new().script(steps(&["rm precious; touch began; sleep 600"]));
    world.as_user("echo precious > precious");
    let (old, mut live) = (tree(&world.workspace()), world.start(&[]));
    let run = live.id();
    world.wait_for_file("began");
    live.crash();
    world.cli(&["cancel", &run]).exits(0);
    world.cli(&["undo", &run]).refused(&[r#""began", "precious""#, "--force"]);
    world.undo(&run, &["--force"]);
    assert_eq!(tree(&world.workspace()), old);
    assert_eq!(world.undo(&run, &["--force"])["run"], Value::Null);
}

#[test]
fn what_a_run_first_ignores_and_then_deletes_comes_back() {
    let world = World::new().script(steps(&["echo data/ > .gitignore", "rm -r data"]));
    world.as_user("mkdir data; echo 1 > data/x");
    let (old, run) = (tree(&world.workspace()), world.run(&[]).exits(0).id());
    assert_has(&world.cli(&["diff", &run]).exits(0).stderr, r#"their changes are missing: "data/x""#);
    world.undo(&run, &[]);
    assert_eq!(tree(&world.workspace()), old);
}

#[test]
fn an_ignored_file_that_the_run_renamed_is_named_and_comes_back_with_the_undo_of_the_undo() {
    let world = World::new().script(steps(&["mv .env config"]));
    world.as_user("echo .env > .gitignore; echo only > .env");
    let undone = world.undo(&world.run(&[]).exits(0).id(), &[]);
    assert_has(text(&undone["notes"][0]), r#"undo the undo: ".env""#);
    assert_has(&world.diff(text(&undone["run"]), &["--step", "1"]), "-only");
    world.undo(text(&undone["run"]), &[]);
    assert_eq!(world.read("config"), "only\n");
}

#[test]
fn after_a_write_that_changed_nothing_and_a_crash_the_users_edits_are_not_the_runs() {
    let gate = provider::Gate::default();
    let replies = [Reply::calls([write("same", "1")]), Reply::say("Lost.").after(&gate), Reply::say("Done.")];
    let model = Provider::replying(replies);
    let world = World::new().provider(&model, Api::Chat);
    world.as_user("printf 1 > same");
    let mut live = world.start(&[]);
    let run = live.id();
    wait_until("the write has its snapshot", || world.journal(&run).all("files.captured").len() == 2);
    live.crash();
    gate.open();
    world.as_user("touch mine");
    world.resume(&run, &[]).exits(0);
    assert_eq!(world.diff(&run, &[]), "");
}
