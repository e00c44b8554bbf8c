//! `fork --files`.

use super::*;

#[test]
fn a_fork_with_files_has_them_as_they_were_in_a_new_workspace_and_says_what_it_lacks() {
    let world = World::new().script(steps(&[
        "echo 1 > a; mkdir -m 700 d; ln -s ../a d/l",
        "echo 2 > a; rm -r d",
        "touch c",
    ]));
    world.as_user("echo 0 > a; echo '*.log' > .gitignore; touch x.log; head -c 2500000 /dev/urandom > large");
    let mut old = tree(&world.workspace());
    let run = world.run(&[]).exits(0).id();
    let new = tree(&world.workspace());

    let world = world.script([say("Forked.")]);
    let fork = |step: &str| world.cli(&["fork", "--json", &run, "--at", step, "--files"]).exits(0);
    let first = fork("0");
    assert_has(&first.warnings().concat(), r#"lacks what snapshots leave out: "x.log""#);
    assert_has(&first.each("message.added", "text").concat(), r#"not brought along: "x.log""#);
    old.remove(Path::new("x.log"));
    assert!(tree(&workspace_of(&first)) == old);
    let second = tree(&workspace_of(&fork("1")));
    assert_eq!(
        (&second[Path::new("d")], &second[Path::new("d/l")]),
        (&Node::Folder(0o700), &Node::Link(b"../a".into()))
    );
    assert!(matches!(&second[Path::new("a")], Node::File(_, content) if content == b"1\n"));
    assert!(tree(&world.workspace()) == new);

    world
        .cli(&["fork", &run, "--at", "1", "--files", "--workspace", "."])
        .refused(&["--files", "--workspace"]);
    world.cli(&["gc", "--older-than", "0s"]).exits(0);
    assert!(!workspace_of(&first).exists() && tree(&world.workspace()) == new);
}

#[test]
fn a_turn_that_changed_nothing_has_the_files_of_the_turn_before() {
    let world = World::new().script([say("Hello.")]).env("TURNHOST_PROFILE", "contained");
    let fork = |world: &World, run: &str| world.cli(&["fork", "--json", run, "--at", "0", "--files"]);
    let first = world.run(&[]).exits(0);
    fork(&world, &first.id()).refused(&["no snapshot", "without --files"]);

    let world = world.script(steps(&["echo made > a"]));
    world.run(&["--thread", &first.thread()]).exits(0);
    let world = world.script([say("Hello.")]);
    let third = world.run(&["--thread", &first.thread()]).exits(0).id();
    world.as_user("rm a");
    assert_eq!(fs::read_to_string(workspace_of(&fork(&world, &third).exits(0)).join("a")).unwrap(), "made\n");
    assert!(tree(&workspace_of(&fork(&world, &first.id()).exits(0))).is_empty());
}
