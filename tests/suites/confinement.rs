//! Real work in a run's sandbox, the rules around it, and what a result says when something is blocked.

use std::{
    fs::{self, File},
    os::{fd::AsRawFd, unix::process::CommandExt},
    process::Command,
};

use serde_json::{Value, json};

use crate::support::*;

const NOBODY: u32 = 65534;
/// The prompt and definitions take over three bytes a token, so this keeps them under 1,500 tokens.
const PREAMBLE_BYTES_MAX: usize = 4500;

#[test]
fn the_built_in_tools_work_for_an_ordinary_user_at_both_levels() {
    for level in LEVELS {
        let world = World::new().env("TURNHOST_SANDBOX_LEVEL", level).env("PATH", "/usr/bin:/bin");
        let (outside, cache) = (world.path("outside"), world.path("cache"));
        fs::write(&outside, "hidden").unwrap();
        let world = world.env("TURNHOST_CACHE", cache).script([
            calls([
                write("src/a.sh", "echo one"),
                call("edit", json!({ "path": "src/a.sh", "old": "one", "new": "two" })),
                call("read", json!({ "path": "src/a.sh" })),
                call("search", json!({ "pattern": "tw." })),
                shell("chmod +x src/a.sh && src/a.sh && touch ~/a $TMPDIR/a && test $(id -u) != 0"),
                shell(&format!("cat {}", outside.display())),
                call("read", json!({ "path": outside })),
            ]),
            say("Done."),
        ]);
        // Through a descriptor, since the user may not be able to enter the binary's folder.
        let binary = File::open(env!("CARGO_BIN_EXE_turnhost")).unwrap();
        let mut command = world.program(format!("/proc/self/fd/{}", binary.as_raw_fd()));
        command.args(["run", "--json", "--workspace", ".", "Go"]);
        if rustix::process::geteuid().is_root() {
            let owner = format!("{NOBODY}:{NOBODY}");
            assert!(
                world.program("chown").args(["-R", &owner]).arg(world.path("")).status().unwrap().success()
            );
            command.uid(NOBODY).gid(NOBODY);
        }
        let ran = Live::start(command).finish().exits(0);
        assert_eq!(ran.each("run.started", "sandbox_level"), [level]);
        assert_eq!(ran.statuses(), ["ok", "ok", "ok", "ok", "ok", "error", "error"], "{:?}", ran.outputs());
        assert!(
            ran.outputs()[2..5].iter().all(|output| output.contains("two")) && !ran.stdout.contains("hidden")
        );
    }
}

#[test]
fn a_dev_server_serves_later_calls_and_dies_when_the_run_stops() {
    for (last, code) in [(say("Done."), 0), (calls([write("a", "")]), 3)] {
        let world = World::new();
        let site = world.workspace().join("site").display().to_string();
        let world = world.script([
            calls([shell(&format!(
                "mkdir {site}; echo served > {site}/page; python3 -m http.server -b 127.0.0.1 -d {site} 8000 >log 2>&1 &"
            ))]),
            calls([shell("until curl -fs 127.0.0.1:8000/page; do sleep 0.05; done")]),
            last,
        ]);
        assert_eq!(world.run(&["--ask", "write"]).exits(code).outputs()[1], "served\n");
        assert!(processes_with(&site).is_empty());
    }
}

#[test]
fn a_blocked_command_names_the_setting_that_then_unblocks_it() {
    for level in LEVELS {
        // Not in `/tmp`, since the `full` level has its own.
        let folder = tempfile::tempdir_in("/var/tmp").unwrap();
        let file = folder.path().join("file").display().to_string();
        fs::write(&file, "outside").unwrap();
        let commands =
            [format!("cat {file}"), format!("echo x >> {file}"), "head -c 2M /dev/zero > big".into()];
        let world = World::new().env("TURNHOST_SANDBOX_LEVEL", level);
        let mut world = world.script([calls(commands.iter().map(|command| shell(command))), say("Done.")]);
        for (setting, hints) in [
            ("", [Some("sandbox.readable"), Some("sandbox.writable"), None]),
            (
                "readable = [FOLDER]\nmax_file_mib = 1",
                [None, Some("sandbox.writable"), Some("sandbox.max_file_mib")],
            ),
            ("writable = [FOLDER]", [None, None, None]),
        ] {
            world = world.config(&format!(
                "[sandbox]\n{}",
                setting.replace("FOLDER", &json!(folder.path()).to_string())
            ));
            for (result, hint) in world.run(&[]).exits(0).all("tool.completed").iter().zip(hints) {
                assert_eq!(
                    result["status"],
                    if hint.is_some() { "error" } else { "ok" },
                    "{level}: {result}"
                );
                assert_has(text(&result["output"]), hint.unwrap_or_default());
            }
        }
    }
}

#[test]
fn rules_with_patterns_allow_narrowly_and_deny_widely() {
    let rules = r#"rules = [
        { tool = "shell", action = "ask" },
        { tool = "shell", pattern = "git status*", action = "allow" },
        { tool = "shell", pattern = "git push*", action = "deny" },
        { tool = "write", pattern = "keys/*", action = "deny" },
    ]"#;
    let world = World::new().config(rules).script([
        calls([
            shell("git status -s"),
            write("x", "kept"),
            write("a/../keys/k", ""),
            shell("true && A=1 git push"),
        ]),
        calls([shell("git status; rm -r x")]),
        say("Done."),
    ]);
    let parked = world.run(&[]).exits(3);
    assert_eq!(parked.each("tool.started", "tool"), ["shell", "write"]);
    assert_eq!(parked.statuses().iter().filter(|status| *status == "denied").count(), 2);
    assert_eq!(parked.stopped()["pending"][0]["arguments"]["command"], "git status; rm -r x");
    assert_eq!(world.read("x"), "kept");

    world.cli(&["deny", &parked.id()]).exits(0);
    world.resume(&parked.id(), &[]).exits(0);
    assert_ne!(world.journal(&parked.id()).each("approval.decided", "by"), [""]);
    // A flag settles what would be asked, and lifts no denial.
    let allowed = world.run(&["--allow", "shell", "--allow", "write"]).exits(0);
    assert_eq!(allowed.statuses().iter().filter(|status| *status == "denied").count(), 2);
}

#[test]
fn a_misspelt_guard_in_the_settings_is_pointed_out() {
    let near_miss = World::new().config(r#"rules = [{ tool = "shel", action = "deny" }]"#);
    near_miss.run(&[]).refused(&["line 1", "did you mean shell"]);
    let rules = r#"rules = [
        { tool = "terminal", action = "deny" },
        { tool = "sh*", argument = "comand", pattern = "rm *", action = "ask" },
        { tool = "*", argument = "path", pattern = "keys/*", action = "deny" },
        { tool = "http", action = "deny" },
    ]"#;
    let warnings = World::new().config(rules).script([say("Done.")]).run(&[]).exits(0).warnings();
    assert_eq!(warnings.len(), 2, "{warnings:?}");
    assert!(warnings[0].contains(r#""terminal""#) && warnings[1].contains(r#""comand""#), "{warnings:?}");
}

#[test]
fn secrets_that_lie_in_the_workspace_are_masked_in_every_result() {
    let (key, token) = ("sk-ant-planted-0123456789", "planted-token-9876543210");
    let config =
        "[credentials.api]\nfrom_env = 'API_TOKEN'\nurl = 'https://api.invalid/'\nheader = 'X-Key: {}'";
    let world =
        World::new().env("ANTHROPIC_API_KEY", key).env("API_TOKEN", token).config(config).log_wire().script(
            [
                calls([
                    call("read", json!({ "path": "env" })),
                    call("search", json!({ "pattern": "=", "glob": "env" })),
                    shell("cat env"),
                    shell("head -c 12 env; sleep 0.1; tail -c +13 env >&2"),
                    // Wherever a result or a line is cut, a secret lies across the cut.
                    shell("yes \"$(cat env)\" | head -6000"),
                    call("read", json!({ "path": "output://1" })),
                    call("search", json!({ "pattern": "x", "glob": "long" })),
                ]),
                say("Done."),
            ],
        );
    let planted = [("env", format!("A={key}\nB={token}\n")), ("long", format!("{}{key}\n", "x".repeat(485)))];
    planted.iter().for_each(|(name, content)| fs::write(world.workspace().join(name), content).unwrap());
    let ran = world.run(&[]).exits(0);
    for output in ran.outputs() {
        assert!(output.contains("[secret]") && !output.contains("planted"), "{output:.2000}");
    }
    assert_eq!(ran.statuses(), ["ok"; 7]);
    assert_eq!(world.files_with("planted").len(), planted.len());
}

#[test]
fn a_worker_is_not_granted_a_part_of_turnhosts_home() {
    let world = World::new().script([say("Done.")]);
    let (manifest, inside) = (world.path("worker.toml"), world.home().join("profiles"));
    fs::create_dir(&inside).and_then(|()| fs::write(inside.join("file"), "")).unwrap();
    std::os::unix::fs::symlink(&inside, world.path("link")).unwrap();
    for keys in [
        "command = ['cat']\nreadable = ['home/profiles']",
        "command = ['cat']\nreadable = ['link']",
        "command = ['cat', 'home/profiles/file']",
    ] {
        fs::write(&manifest, keys).unwrap();
        world.run(&["--worker", manifest.to_str().unwrap()]).refused(&["no worker may read"]);
    }
}

#[test]
fn the_system_prompt_and_all_six_tools_are_small() {
    let provider = Service::answering(400, "{}");
    let world =
        World::new().env("TURNHOST_MODEL", "compat/any").env("TURNHOST_BASE_URL", provider.url("/v1"));
    world.run(&["--allow-host", "example.invalid"]).exits(1);
    let request: Value = serde_json::from_slice(provider.requests()[0].body()).unwrap();
    assert_eq!(request["tools"].as_array().unwrap().len(), 6);
    assert_eq!(request["messages"][0]["role"], "system");
    let preamble = format!("{}{}", request["messages"][0], request["tools"]);
    assert!(preamble.len() <= PREAMBLE_BYTES_MAX, "{} bytes: {preamble}", preamble.len());
}

#[test]
fn a_thread_that_starts_before_main_is_refused_by_the_sandbox_and_the_jail() {
    // A library that the binary loads, wrapped in one that starts a thread as an allocator or a profiler may.
    let build = r#"
        echo '#include <pthread.h>
              #include <unistd.h>
              static void *idle(void *none) { for (;;) pause(); }
              __attribute__((constructor)) static void start(void) { pthread_t id; pthread_create(&id, 0, idle, 0); }' > a.c
        real=$(cc -print-file-name=libgcc_s.so.1)
        grep -aoE 'GCC_[0-9.]+' $real | sort -u | sed 's/$/ {};/' > versions
        cc -shared -fPIC -pthread a.c -o libgcc_s.so.1 -Wl,--version-script=versions,--auxiliary=$real"#;
    let library = tempfile::tempdir().unwrap();
    assert!(Command::new("sh").args(["-ec", build]).current_dir(&library).status().unwrap().success());
    let world = || World::new().env("LD_LIBRARY_PATH", library.path()).script([say("Done.")]);
    for level in LEVELS {
        let refused = world().env("TURNHOST_SANDBOX_LEVEL", level).run(&["--worker", "rust:none"]).exits(2);
        let said = refused.stdout + &refused.stderr;
        assert!(said.contains("starts a thread before `main`") && !said.contains("namespaces"), "{said}");
    }
    let failed = world().env("TURNHOST_PROFILE", "contained").run(&["--worker", "rust:process"]).exits(1);
    assert_has(&failed.stdout, "starts a thread before `main`");
}

#[test]
fn that_the_full_level_works_is_remembered_until_there_is_reason_to_doubt_it() {
    let world = World::new().env("TURNHOST_LOG", "debug").script([calls([shell("true")]), say("Done.")]);
    let cache = world.path("cache");
    fs::create_dir(&cache).unwrap();
    let world = world.env("TURNHOST_CACHE", &cache);
    let has_probed = |ran: Ran| ran.stderr.contains("probed the sandbox level");
    assert!(has_probed(world.run(&[]).exits(0)) && !has_probed(world.run(&[]).exits(0)));
    assert!(has_probed(world.cli(&["doctor"])));

    // A sandbox that then cannot start runs nothing, and the answer is forgotten.
    let mut command = world.program("unshare");
    let script = r#""$0" run --json Go. >/dev/null 2>&1
        echo 0 > /proc/sys/user/max_net_namespaces
        "$0" run --json Go. 2>/dev/null; "$0" run --json Go. 2>/dev/null"#;
    command.args(["--map-root-user", "sh", "-c", script, env!("CARGO_BIN_EXE_turnhost")]);
    let ran = Live::start(command).finish().exits(0);
    assert_eq!(ran.each("run.started", "sandbox_level"), ["full", "reduced"]);
    assert_eq!(ran.statuses(), ["error", "ok"]);

    // That was in other circumstances.
    assert!(has_probed(world.run(&[]).exits(0)));
    assert!(has_probed(world.env("TURNHOST_SANDBOX_LEVEL", "full").run(&[]).exits(0)));
}
