//! A program on `PATH` finds the rest of itself. Small scripts stand in for all programs but mise and Python.

use super::*;

#[test]
fn a_program_works_however_it_finds_itself() {
    let prepare = r#"
        # Unpacked releases, known by a namesake, a version, a licence or a variable.
        for top in sdk/one:one sdk/2.0.1:two sdk/vendor:three sdk/named:four; do
            put ~/${top%:*}/data/name ${top#*:}; put ~/${top%:*}/conf/main '# password = example' 'colour = red'
            program ~/${top%:*}/bin/${top#*:} 'top=$(dirname $(dirname $0)); grep -q red $top/conf/main && cat $top/data/name'
        done
        put ~/sdk/vendor/LICENSE; echo 'test -d $FOUR_HOME/data' >> ~/sdk/named/bin/four
        # A link into a release with no `bin`, and one into node_modules.
        mkdir -p ~/.local/bin; cd ~/.local/bin
        put ~/apps/five-1/data five; program ~/apps/five-1/five 'cat $(dirname $(realpath $0))/data'; ln -s ~/apps/five-1/five
        modules=~/.bun/install/global/node_modules; put $modules/other/name six
        program $modules/six/cli 'cat $(dirname $(dirname $(realpath $0)))/other/name'; ln -s $modules/six/cli six
        # Wrappers, by an absolute path, by the home and by their own place.
        put ~/far/a/lib/name seven; program ~/far/a/bin/real 'cat ${0%/*}/../lib/name'; program seven "exec $HOME/far/a/bin/real"
        put ~/far/b/lib/name eight; program ~/far/b/bin/real 'cat ${0%/*}/../lib/name'; program eight 'exec "$HOME/far/b/bin/real"'
        put ~/plain/assets/name nine; program ~/plain/bin/nine 'cat "$(dirname "$0")/../assets/name"'
        # An interpreter that is a link elsewhere, as pipx and `uv tool` leave it.
        put ~/far/c/lib/name ten; program ~/far/c/bin/python 'cat $(dirname $(realpath $0))/../lib/name'
        tool=~/.local/share/pipx/venvs/tool/bin; put $tool/ten "$(printf '#!%s' $tool/python)"; chmod +x $tool/ten
        ln -s ~/far/c/bin/python $tool; ln -s $tool/ten
        # A version manager that nobody has heard of, libraries on LD_LIBRARY_PATH, and `pip install --user`.
        put ~/.newenv/version 3; program ~/.newenv/versions/3/run 'echo eleven'
        program ~/.newenv/shims/eleven 'exec ~/.newenv/versions/$(cat ~/.newenv/version)/run'
        put ~/far/d/lib/name twelve; program twelve 'cat $LD_LIBRARY_PATH/name'
        put $(python3 -m site --user-site)/thirteen.py 'print("thirteen")'; program thirteen 'python3 -m thirteen'

        put ~/sdk/one/conf/login 'password = planted'; put ~/sdk/one/settings.json '{"apiKey": "planted"}'
        program ~/.settings.sh 'A=planted'; program fourteen '. ~/.settings.sh' 'cat ~/plain/notes'
        program ~/checkout/bin/checkout; put ~/checkout/LICENSE; mkdir ~/checkout/.git
        program ~/code/bin/code; mkdir -p ~/code/app/.git; mv ~/sdk/one/data ~/sdk/one/data-1; ln -s data-1 ~/sdk/one/data
        program ~/Downloads/loose; put ~/Downloads/LICENSE; ln -s ~/Downloads/loose
        cd; for file in sdk/one/.env sdk/one/credentials.toml sdk/one/etc/npmrc sdk/one/keys/a sdk/one/closed sdk/notes \
            plain/notes far/a/notes .newenv/token .bun/notes checkout/src/a code/app/a Downloads/notes; do put $file planted; done
        put sdk/one/private/a planted; put code/tools/deploy/data/a planted; chmod 600 sdk/one/closed; chmod 700 sdk/one/private
        program sdk/one/bin/climber 'cd "$(dirname "$0")/../.."'
        mkdir code/tools/.git; program code/tools/deploy/deploy; ln -s ~/code/tools/deploy/deploy .local/bin"#;
    let path = "~/sdk/one/bin:~/sdk/2.0.1/bin:~/sdk/vendor/bin:~/sdk/named/bin:~/.local/bin:~/plain/bin:\
                ~/.newenv/shims:~/checkout/bin:~/code/bin";
    let programs = "one two three four five six seven eight nine ten eleven twelve thirteen";
    for level in LEVELS {
        let world = user_world(level, path);
        let (named, libraries) = (world.path("sdk/named"), world.path("far/d/lib"));
        let world = world.env("FOUR_HOME", named).env("LD_LIBRARY_PATH", libraries);
        outside(&world, prepare);
        let ran = inside(&world, &programs.replace(' ', "; ")).exits(0);
        assert_eq!(ran.stdout.trim_end().replace('\n', " "), programs, "{level}");
        assert_closed(
            &world,
            "sdk/one/.env sdk/one/credentials.toml sdk/one/etc/npmrc sdk/one/keys/a sdk/one/closed sdk/one/conf/login \
             sdk/one/settings.json sdk/notes plain/notes far/a/notes .newenv/token .bun/notes checkout/src/a \
             code/app/a Downloads/notes .settings.sh sdk/one/private/a code/tools/deploy/data/a",
        );
    }
}

#[test]
#[ignore = "needs TEST_TOOLCHAINS, which tests/run sets"]
fn mises_shims_run_the_version_that_they_run_for_the_user() {
    let prepare = r#"
        mkdir -p ~/.local/bin; ln -s $INSTALLED/mise/bin/mise ~/.local/bin
        for version in 1.1.0 2.1.0 3.1.0 4.1.0; do
            program ~/.local/share/mise/installs/node/$version/bin/node "echo $version \$PRIVATE"
        done
        put ~/.config/mise/config.toml '[tools]' 'node = "1"' '[env]' 'PRIVATE = "planted"'; mise reshim"#;
    let choices = [
        ("true", "1.1.0\n"),
        ("put ~/.tool-versions 'node 2.1.0'; sed -i /node/d ~/.config/mise/config.toml", "2.1.0\n"),
        (
            "put ~/work/mise.toml '[tools]' 'node = \"3\"' '[env]' 'A = \"b\"'; mise trust --quiet ..",
            "3.1.0\n",
        ),
        ("put .tool-versions 'node 4.1.0'", "4.1.0\n"),
    ];
    for level in LEVELS {
        let world = user_world(level, "~/.local/share/mise/shims:~/.local/bin");
        let world = world.env("INSTALLED", installed()).env("MISE_OFFLINE", "1");
        outside(&world, &format!("{prepare}; mkdir app"));
        for (choice, version) in choices {
            assert!(outside(&world, &format!("cd app; {choice}; node")).starts_with(version.trim_end()));
            let sandbox = world.create_sandbox(&["--workspace", "app", "--env", "MISE_OFFLINE=1"]);
            assert_eq!(world.exec(&sandbox, "node").exits(0).stdout, version, "{level}: {choice}");
        }
    }
}

#[test]
fn a_link_in_the_workspace_is_followed_only_into_a_version_managers_installations() {
    let prepare = r#"
        environment() {
            put ~/$2/lib/name $1; program ~/$2/bin/python3 'cat $(dirname $(realpath $0))/../lib/name'
            put $1/pyvenv.cfg; mkdir $1/bin; ln -s python3 $1/bin/python; ln -s ~/$2/bin/python3 $1/bin
        }
        environment .venv miniforge3/envs/app; environment api/.venv .pyenv/versions/3.12.1; environment odd private/python
        put ~/miniforge3/.condarc planted; put ~/miniforge3/envs/other/lib/name planted
        put forged/pyvenv.cfg; mkdir forged/bin; ln -s ~/miniforge3/.condarc forged/bin/python
        ln -s ~/private .venv/bin/private"#;
    for level in LEVELS {
        let world = user_world(level, "~/work/.venv/bin:~/work/odd/bin");
        outside(&world, prepare);
        assert_eq!(inside(&world, "python; api/.venv/bin/python").exits(0).stdout, ".venv\napi/.venv\n");
        assert_closed(
            &world,
            "private/python/bin/python3 miniforge3/.condarc miniforge3/envs/other/lib/name",
        );

        outside(&world, "rm -r forged");
        let remedy = format!("[sandbox]\nreadable = [{:?}]", world.path("private/python"));
        let warned = warnings(&world);
        assert!(warned.contains("work/odd runs") && warned.contains("sandbox.readable"), "{warned}");
        assert!(!warned.contains(".venv"), "{warned}");
        let world = world.config(&remedy);
        assert_eq!(warnings(&world), "");
        assert_eq!(inside(&world, "odd/bin/python").exits(0).stdout, "odd\n");
    }
}

#[test]
fn a_link_above_the_workspace_opens_nothing() {
    let world = user_world("reduced", "/usr/bin");
    outside(
        &world,
        "put ~/.ssh/config planted; chmod 700 ~/.ssh; mkdir .cargo app; ln -s ~/.ssh/config .cargo",
    );
    let sandbox = world.create_sandbox(&["--workspace", "app"]);
    assert_eq!(world.exec(&sandbox, "cat ../.cargo/config; echo ended").stdout, "ended\n");
}

#[test]
fn pip_behind_pyenv_does_not_fail_on_its_read_only_shims() {
    // It does what pyenv does: run the hooks, and then a wrapper that rewrites the shims.
    let prepare = r#"
        mkdir -p ~/.pyenv/versions; program ~/.pyenv/bin/pyenv-rehash 'touch $PYENV_ROOT/shims/lock'
        put ~/.pyenv/shims/pip '#!/bin/bash' 'for hook in $PYENV_HOOK_PATH/exec/*.bash; do . $hook; done' \
            'exec bash -c "echo installed; pyenv-rehash"'; chmod +x ~/.pyenv/shims/pip"#;
    let world = user_world("full", "~/.pyenv/shims:~/.pyenv/bin");
    outside(&world, prepare);
    assert_eq!(inside(&world, "pip").exits(0).stdout, "installed\n");
}
