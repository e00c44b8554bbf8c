//! Git in a sandbox decides as the user's own does, gets no credential, and harms nothing that it cannot see.

use std::fs;

use crate::support::*;

const ALL_LEVELS: [&str; 3] = ["full", "reduced", "none"];

/// A world whose user has a home and system settings of their own, in `$TOP/user` and `$TOP/system`.
fn user_world(level: &str) -> World {
    let world = World::new().without("XDG_CONFIG_HOME");
    let world = match level {
        "none" => world.env("TURNHOST_PROFILE", "contained"),
        _ => world.env("TURNHOST_SANDBOX_LEVEL", level),
    };
    let (top, home, system) = (world.path(""), world.path("user"), world.path("system"));
    fs::create_dir(&home).unwrap();
    let world = world.env("TOP", top).env("HOME", home).env("GIT_CONFIG_SYSTEM", system);
    world.as_user("git config --global user.name User; git config --global user.email user@localhost");
    world
}

fn inside(world: &World, script: &str) -> Ran {
    inside_folder(world, ".", script)
}

fn inside_folder(world: &World, workspace: &str, script: &str) -> Ran {
    world.exec(&world.create_sandbox(&["--workspace", workspace]), &format!("set -e; {script}"))
}

#[test]
fn ignores_attributes_and_line_endings_are_the_users() {
    for (level, settings) in ALL_LEVELS.into_iter().flat_map(|level| {
        [
            // The files that git reads with no setting.
            "mkdir -p ~/.config/git; echo .env > ~/.config/git/ignore; echo '*.txt text' > ~/.config/git/attributes",
            "echo .env > ~/ig; git config --system core.excludesFile '~/ig'; git config --system core.autocrlf input",
            // A chain of includes, whose last depends on the repository's place behind a link.
            r#"mkdir ~/dots; ln -s "$TOP" ~/code; echo .env > ~/dots/ig; echo '*.txt eol=lf' > ~/dots/at
               git config --global include.path dots/one
               git config -f ~/dots/one 'includeIf.gitdir:~/code/work/.path' two
               git config -f ~/dots/one 'includeIf.gitdir:~/other/.path' three
               git config -f ~/dots/two core.excludesFile '~/dots/ig'
               git config -f ~/dots/two core.attributesFile "$HOME/dots/at"
               git config -f ~/dots/three core.excludesFile /dev/null"#,
            // A link into the workspace, as in a repository of dotfiles.
            "mkdir -p ~/.config/git; printf '.env\\nig' > ig; ln -s $PWD/ig ~/.config/git/ignore
             git config --global core.autocrlf input",
            // The branch exists only once the command has made it.
            "echo .env > ~/ig; git config --global includeIf.onbranch:topic.path '~/topic'
             git config -f ~/topic core.excludesFile '~/ig'; git config -f ~/topic core.autocrlf true",
        ]
        .map(|settings| (level, settings))
    }) {
        let world = user_world(level);
        world.as_user(&format!(r"{settings}; git init -q; echo x > .env; printf 'a\r\n' > a.txt"));
        inside(&world, "git switch -qc topic; git add -A; git commit -qm all").exits(0);
        let stored = world.as_user("git ls-files; git cat-file -s HEAD:a.txt");
        assert_eq!(stored, "a.txt\n2\n", "{level}: {settings}");
    }
}

#[test]
fn a_run_follows_changed_settings_and_stops_at_broken_ones() {
    let world = user_world("full").script([calls([shell("git status --short")]), say("Done.")]);
    world.as_user("git init -q; touch a b; echo a > ~/ig; git config --global core.excludesFile ~/ig");
    let sandbox = world.create_sandbox(&["--workspace", "."]);
    assert_eq!(world.run_in(&sandbox, &[]).exits(0).outputs(), ["?? b\n"]);
    world.as_user("echo b > ~/ig");
    assert_eq!(world.run_in(&sandbox, &[]).exits(0).outputs(), ["?? a\n"]);
    world.as_user("echo '[broken' >> ~/.gitconfig");
    assert_has(&world.run_in(&sandbox, &[]).exits(0).outputs()[0], "bad config line");
}

#[test]
fn nothing_that_holds_or_fetches_a_credential_comes_along() {
    for level in LEVELS {
        let world = user_world(level);
        world.as_user(r#"git init -q; echo '* filter=vault' > .git/info/attributes; echo plain > file
               put() { git config --global "$@"; }
               put core.autocrlf input; put include.path '~/more'
               put credential.helper '!echo password=planted'; put core.askPass /planted; put core.sshCommand planted
               put url.https://planted@host.invalid/.insteadOf https://host.invalid/; put alias.up '!planted'
               put branch.main.remote https://me:planted@host.invalid/; put lfs.url https://planted.invalid/
               put filter.vault.clean 'openssl enc -aes-256-cbc -pass pass:planted'
               git config -f ~/more http.extraHeader 'X: planted'; git config --system github.token planted"#,
        );
        let seen =
            inside(&world, "git config --list; env; cat $(dirname $GIT_CONFIG_SYSTEM)/*").exits(0).stdout;
        assert!(seen.contains("core.autocrlf=input") && !seen.contains("planted"), "{seen}");
        assert_has(&inside(&world, "git add file").exits(128).stderr, "seems to hold a credential");
    }
}

#[test]
fn settings_that_a_command_can_change_bring_no_file_in() {
    let world = user_world("full");
    world.as_user(
        "git init -q; echo planted > ~/private; mv ~/.gitconfig dotfile; ln -s $PWD/dotfile ~/.gitconfig
         git config --global core.eol lf; git config --global core.excludesFile ~/private
         git config core.attributesFile ~/private
         mkdir bin; printf '#!/bin/sh\ntouch $HOME/ran' > bin/git; chmod +x bin/git",
    );
    let path = format!("{}/bin:/usr/bin:/bin", world.workspace().display());
    let world = world.env("PATH", path);
    let seen = inside(&world, "cat $(dirname $GIT_CONFIG_SYSTEM)/*").exits(0).stdout;
    assert!(seen.contains("eol") && !seen.contains("planted") && !world.path("user/ran").exists(), "{seen}");
}

#[test]
fn a_filter_runs_or_the_command_fails() {
    for (level, scope) in LEVELS.into_iter().flat_map(|level| [(level, "--global"), (level, "--local")]) {
        let world = user_world(level);
        world.as_user(&format!(
                r#"git init -q; printf 'near filter=near\nfar filter=far\n' > .gitattributes; echo raw | tee near > far
                   printf '#!/bin/sh\ntr a-z A-Z' > ~/upper; chmod +x ~/upper
                   git config {scope} filter.near.clean 'tr "a-z" A-Z'
                   git config {scope} filter.far.clean ~/upper; git config {scope} filter.far.required false"#
            ),
        );
        assert_eq!(
            inside(&world, "git add near; rm near; git checkout -q near; cat near").exits(0).stdout,
            "RAW\n"
        );
        assert_has(&inside(&world, "git add far").exits(128).stderr, "filter 'far' failed");
    }
}

#[test]
#[ignore = "needs git-lfs and git-crypt, from tests/git/setup"]
fn git_lfs_and_git_crypt_store_and_restore_files() {
    let path = std::env::var("TEST_GIT_FILTERS_PATH").unwrap();
    for (level, folder) in LEVELS.into_iter().flat_map(|level| [(level, "."), (level, "../linked")]) {
        let world = user_world(level).env("PATH", &path);
        world.as_user("git init -q; git lfs install; git lfs track '*.bin'; git add -A; git commit -qm first
             git worktree add -q ../linked; git-crypt init; echo 'hush filter=git-crypt' > .git/info/attributes",
        );
        let round_trip = |file: &str| {
            let script = format!(
                "echo content > {file}; git add {file}; git commit -qm more; rm {file}; git checkout -q {file}; cat {file}"
            );
            assert_eq!(inside_folder(&world, folder, &script).exits(0).stdout, "content\n");
            world.as_user(&format!("cd {folder}; git cat-file blob HEAD:{file} | tr -cd '[:print:]'"))
        };
        assert_has(&round_trip("big.bin"), "oid sha256:");
        assert_eq!(world.as_user(&format!("cd {folder}; git cat-file --filters HEAD:big.bin")), "content\n");
        if folder == "." {
            assert_has(&round_trip("hush"), "GITCRYPT");
        }
    }
}

#[test]
fn worktrees_outside_the_sandbox_are_not_pruned() {
    // The repository is the workspace, lies in it, is a submodule of it, or owns it as a worktree.
    let cases = [(".", "."), ("nested", "."), ("sub", "."), (".", "../own")];
    for (level, (repository, workspace)) in
        LEVELS.into_iter().flat_map(|level| cases.map(|case| (level, case)))
    {
        // In memory, where a folder lists its newest file first.
        let elsewhere = tempfile::tempdir_in("/dev/shm").unwrap();
        let world = user_world(level).env("ELSEWHERE", elsewhere.path());
        world.as_user(&format!(
                "for folder in . nested; do git init -q $folder; git -C $folder commit -qm first --allow-empty; done
                 git -c protocol.file.allow=always submodule -q add ./nested sub; git worktree add -q ../own
                 git config --global gc.worktreePruneExpire now; cd {repository}
                 for tree in $TOP/other $ELSEWHERE/far; do
                     git worktree add -q --detach $tree; echo $tree > $tree/staged; git -C $tree add staged
                 done"
            ),
        );
        // At `reduced`, a linked worktree may not repack its repository.
        let script = format!(
            "cd {repository}; git worktree prune -v; git gc -q --prune=now || test {level} = reduced"
        );
        let ran = inside_folder(&world, workspace, &script).exits(0);
        assert!(!ran.stderr.contains("Removing"), "{level} {repository}: {}", ran.stderr);
        world.as_user(
            "for tree in $TOP/other $ELSEWHERE/far; do git -C $tree show :staged; git -C $tree log; done",
        );
    }
}

#[test]
fn a_filter_that_is_out_of_reach_fails_and_one_that_is_turned_off_is_skipped() {
    let world = user_world("full");
    world.as_user(
        r#"git init -q; printf 'far filter=far\noff filter=off\n' > .gitattributes; echo raw | tee far > off
           git config include.path '~/work'; git config -f ~/work filter.far.clean 'tr a-z A-Z'
           git config --global filter.off.clean 'tr a-z A-Z'; git config filter.off.clean ''"#,
    );
    assert_has(&inside(&world, "git add far").exits(128).stderr, "outside the sandbox");
    assert_eq!(inside(&world, "git add off; git show :off").exits(0).stdout, "raw\n");
}

#[test]
fn a_workspace_that_is_part_of_a_repository_is_told_what_to_set_and_then_commits() {
    // The workspace, and then what must be readable and writable.
    let cases = [
        ("packages/app", "work", "work/.git"),
        ("../linked/packages/app", "linked", "work/.git"),
        ("module", "", "work/.git/modules/module"),
    ];
    for (level, (workspace, readable, writable)) in
        LEVELS.into_iter().flat_map(|level| cases.map(|case| (level, case)))
    {
        let world = user_world(level).commands(&["git status"]);
        world.as_user(
            "git init -q ../source; git -C ../source commit -qm first --allow-empty
             git init -q; mkdir -p packages/app; touch top packages/app/own; git add -A
             git -c protocol.file.allow=always submodule -q add ../source module
             git commit -qm first; git worktree add -q ../linked",
        );
        let settings =
            [("readable", readable), ("writable", writable)].into_iter().filter(|(_, path)| !path.is_empty());
        let ran = world.run(&["--workspace", workspace]).exits(0);
        let created = world.cli(&["sandbox", "create", "--workspace", workspace]).exits(0);
        let mut config = "[sandbox]\n".to_owned();
        for (key, path) in settings {
            let remedy = format!("{} to the setting `sandbox.{key}`", world.path(path).display());
            [&ran.warnings()[0], &ran.outputs()[0], &created.stderr]
                .iter()
                .for_each(|told| assert_has(told, &remedy));
            config += &format!("{key} = [{:?}]\n", world.path(path));
        }

        let world = world.config(&config);
        assert!(world.run(&["--workspace", workspace]).exits(0).warnings().is_empty());
        inside_folder(&world, workspace, "touch new; git add -A; git commit -qam second").exits(0);
        let changed = world.as_user(&format!("cd {workspace}; git show --name-status --format="));
        assert!(changed.starts_with('A') && changed.lines().count() == 1, "{level} {workspace}: {changed}");
        inside_folder(&world, workspace, &format!("echo more >> {}", world.path("work/top").display()));
        assert_eq!(world.read("top"), "");
        if level == "full" {
            let script = "! touch $(git rev-parse --git-path hooks)/pre-commit && ! git config core.pager x";
            inside_folder(&world, workspace, script).exits(0);
            inside_folder(&world, workspace, "test -e .git || git init -q").exits(0);
            let hook = world.path(writable).join("hooks/pre-commit");
            inside_folder(&world, workspace, &format!("! touch {}", hook.display())).exits(0);
        }
    }
}
