//! Where settings come from, what wins, and how profiles keep apart.

use std::fs;

use serde_json::json;

use crate::support::{
    provider::{Api, Provider, Reply},
    *,
};

/// A setting's value and source, as `config` shows them.
fn shown(world: &World, name: &str, flags: &[&str]) -> (String, String) {
    let settings = world.cli(&[&["config", "--json"], flags].concat()).exits(0).events();
    let setting = settings.iter().find(|setting| setting["name"] == name).unwrap();
    (text(&setting["value"]).to_owned(), text(&setting["source"]).to_owned())
}

#[test]
fn a_flag_beats_a_variable_which_beats_the_file_which_beats_the_profile() {
    let profile = "[profiles.mine]\nmodel = 'compat/profile'\n";
    let world = World::new().env("TURNHOST_PROFILE", " Mine ").config(profile);
    assert_eq!(shown(&world, "model", &[]).0, "compat/profile");
    let world = world.config(&format!("model = 'compat/file'\n{profile}")).env("TURNHOST_MODEL", "");
    let file = format!("{}, line 1", world.home().join("config.toml").display());
    assert_eq!(shown(&world, "model", &[]), ("compat/file".into(), file));
    let world = world.env("TURNHOST_MODEL", "compat/variable");
    assert_eq!(shown(&world, "model", &[]), ("compat/variable".into(), "TURNHOST_MODEL".into()));
    assert_eq!(shown(&world, "model", &["--model", "compat/flag"]), ("compat/flag".into(), "--model".into()));
}

#[test]
fn the_age_for_collection_comes_from_the_file_or_a_variable() {
    let world = World::new().config("gc_after = '30d'");
    assert_eq!(shown(&world, "gc_after", &[]).0, "30days");
    let world = world.env("TURNHOST_GC_AFTER", "12h");
    assert_eq!(shown(&world, "gc_after", &[]), ("12h".into(), "TURNHOST_GC_AFTER".into()));
}

#[test]
fn the_variables_choose_the_lane() {
    let cases = [
        ("", "", "", "pi:wasm"),
        ("", " RUST ", "", "rust:process"),
        ("", "", "None", "rust:none"),
        ("", "", "process", "pi:process"),
        ("contained", "", "", "pi:wasm"),
        ("local-dev", "", "", "rust:none"),
        ("local-dev", "pi", "", "pi:wasm"),
    ];
    for (profile, worker, isolation, lane) in cases {
        let world = World::new().env("TURNHOST_PROFILE", profile).env("TURNHOST_WORKER", worker);
        let world = world.env("TURNHOST_ISOLATION", isolation);
        assert_eq!(format!("{}:{}", shown(&world, "worker", &[]).0, shown(&world, "isolation", &[]).0), lane);
    }
    let world = World::new().env("TURNHOST_WORKER", "rust:process");
    assert_eq!(shown(&world, "isolation", &["--isolation", "none"]).0, "none");
    let world = World::new().env("TURNHOST_WORKER", "pi").env("TURNHOST_ISOLATION", "none");
    world.cli(&["run", "--model", "script/demo", "Go"]).refused(&["wasm", "process"]);
}

#[test]
fn a_wrong_variable_stops_start_up_and_names_the_nearest_right_one() {
    let cases = [
        ("TURNHOST_WORKR", "rust", "TURNHOST_WORKER"),
        ("TURNHOST_PROFILE", "sandboxd", "did you mean sandboxed"),
        ("TURNHOST_ISOLATION", "proces", "did you mean process"),
        ("TURNHOST_SANDBOX_LEVEL", "ful", "did you mean full"),
        ("TURNHOST_CONTEXT_TOKENS", "lots", "whole number"),
        ("TURNHOST_BASE_URL", "localhost:8080", "http"),
        ("TURNHOST_GC_AFTER", "0", "30d"),
    ];
    for (name, value, hint) in cases {
        World::new().script([say("Done.")]).env(name, value).run(&[]).refused(&[name, hint]);
    }
}

#[test]
fn variables_that_a_cluster_sets_for_services_are_ignored_and_misspelt_ones_are_not() {
    let of_a_service = [
        ("SERVICE_HOST", "10.96.0.7"),
        ("SERVICE_PORT", "9000"),
        ("SERVICE_PORT_GRPC_WEB", "9001"),
        ("PORT", "udp://10.96.0.7:9000"),
        ("PORT_9000_UDP", "udp://10.96.0.7:9000"),
        ("PORT_9000_UDP_PROTO", "udp"),
        ("PORT_9001_TCP_PORT", "9001"),
        ("PORT_9002_SCTP_ADDR", "fd00::7"),
        ("PORT_9100_TCP_PORT_END", "9110"),
        ("NAME", "/web/turnhost"),
        ("ENV_TURNHOST_MODEL", "compat/theirs"),
        ("ENV_no_proxy", "localhost"),
    ];
    let in_a_cluster = || {
        let mut world = World::new().script([say("Done.")]);
        for service in ["TURNHOST", "TURNHOST_STORE", "TURNHOST_MODEL", "TURNHOST_ENV_PORT_2"] {
            for (suffix, value) in of_a_service {
                world = world.env(&format!("{service}_{suffix}"), value);
            }
        }
        world
    };
    assert_eq!(in_a_cluster().run(&[]).exits(0).stopped()["reply"], "Done.");
    let mistakes = [
        ("TURNHOST_MODLE", "a/b"),
        ("TURNHOST_PORT", "8080"),
        ("TURNHOST_WORKER_NAME", "rust"),
        ("TURNHOST_SANDBOX_ENV_CI", "1"),
        ("TURNHOST_STORE_HOST", "db"),
    ];
    for (name, value) in mistakes {
        in_a_cluster().env(name, value).run(&[]).refused(&[&format!("{name} is not a variable")]);
    }
}

#[test]
fn the_file_may_have_a_bom_crlf_and_comments_and_a_wrong_one_is_refused_with_its_line() {
    let good = "\u{feff}# Mine.\r\nmodel = \"script/demo\" # Scripted.\r\n\r\nmax_steps = 7\r\n";
    assert_eq!(shown(&World::new().config(good), "max_steps", &[]).0, "7");
    let cases = [
        ("modle = 'a/b'", "did you mean model"),
        ("timeout = 'soon'", "10m"),
        ("isolation = ", "line 5"),
        ("api_key = 'sk-hidden'", "TURNHOST_API_KEY"),
        ("providers.groq.api_key_env = 'sk-hidden'", "name of a variable"),
        ("providers.groq.api_key_env = 'gsk_hidden4Zq81LmN0pXy27Rt'", "name of a variable"),
        ("mcp.a = { command = 'a', env_from = ['ghp_hidden4Zq81LmN0pXy27Rt'] }", "not be the secret"),
        ("mcp.a = { command = 'a', token = 'hidden' }", "unknown key"),
        ("allow_hosts = 'hidden'", "in brackets"),
        ("max_steps = 8", "is set twice"),
        ("sandbox.allow_hosts = []", "top of the file"),
        ("log = 'verbose'", "the choices are off"),
        ("env.PYTHON_VERSION = 3.10", "in quotes"),
        ("[profiles.sandboxed]", "exists already"),
        ("profiles.a.extends = 'a'", "extends itself"),
        ("rules = [{ tool = 'shell', action = 'denny' }]", "deny"),
    ];
    for (line, hint) in cases {
        let ran = World::new().config(&format!("{good}{line}\r\n")).run(&[]);
        assert!(!ran.stderr.contains("hidden"));
        ran.refused(&["config.toml, line 5", hint]);
    }
}

#[test]
fn the_file_and_a_script_may_be_utf16_and_another_encoding_is_refused() {
    let utf16 =
        |text: &str| format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_be_bytes).collect::<Vec<_>>();
    let world = World::new();
    let (config, script) = (world.home().join("config.toml"), world.home().join("réponses.jsonl"));
    fs::write(&config, utf16("model = 'script/réponses.jsonl'\r\n")).unwrap();
    fs::write(&script, utf16(r#"{"text": "Voilà."}"#)).unwrap();
    assert_eq!(world.run(&[]).exits(0).stopped()["reply"], "Voilà.");
    fs::write(&script, b"{\"text\": \"Voil\xe0.\"}").unwrap();
    world.run(&[]).refused(&["réponses.jsonl", "UTF-8"]);
    fs::write(&config, b"# Voil\xe0").unwrap();
    world.run(&[]).refused(&["config.toml", "UTF-8"]);
}

#[test]
fn no_file_in_a_workspace_is_a_setting() {
    let world = World::new().script([say("Done.")]);
    fs::write(world.workspace().join(".env"), "TURNHOST_PROFILE=contained\n").unwrap();
    fs::write(world.workspace().join("config.toml"), "profile = 'contained'\n").unwrap();
    assert_eq!(world.run(&[]).exits(0).each("run.started", "profile"), ["sandboxed"]);
}

#[test]
fn switching_profiles_and_back_loses_nothing() {
    let settings = "# Kept as it is.\n[profiles.careful]\nextends = 'contained'\nrules = [{ tool = 'shell', action = 'ask' }]\n";
    let world = World::new().config(settings).script([calls([shell("echo x >> log")]), say("Done.")]);
    let parked = world.run(&["--ask", "shell"]).exits(3).id();
    for (profile, code) in [("contained", 0), ("local-dev", 3), ("careful", 3)] {
        let ran = world.cli(&["run", "--json", "--profile", profile, "Go"]).exits(code);
        let started = &ran.all("run.started")[0];
        assert_eq!(
            [&started["sandbox_level"], &started["workspace"]],
            [&json!("none"), &json!(world.workspace())]
        );
        assert_eq!(world.cli(&["runs", "--json", "--profile", profile]).events().len(), 1);
        world.cli(&["show", "--profile", profile, &parked]).refused(&["profile"]);
    }
    world.cli(&["approve", &parked]).exits(0);
    world.resume(&parked, &[]).exits(0);
    assert_eq!(world.read("log"), "x\nx\n");
    assert_eq!(fs::read_to_string(world.home().join("config.toml")).unwrap(), settings);
}

#[test]
fn config_hides_a_drivers_arguments_and_template() {
    let world = World::new().config(
        "[drivers.pods]
         kind = 'kubernetes'
         program = ['kubectl', '--token=planted']
         args = ['--password', 'planted']
         pod.namespace = 'agents'
         pod.template.spec.containers = [{ env = [{ name = 'K', value = 'planted' }] }]",
    );
    let table: serde_json::Value = serde_json::from_str(&shown(&world, "drivers.pods", &[]).0).unwrap();
    assert_eq!(table["program"], json!(["kubectl", "[hidden]"]));
    assert_eq!(table["args"], json!(["[hidden]", "[hidden]"]));
    assert_eq!(table["pod"]["template"], "[hidden]");
    assert_eq!(table["pod"]["namespace"], "agents");
    assert!(!world.cli(&["config"]).exits(0).stdout.contains("planted"));
}

#[test]
fn a_key_is_in_no_frame_sandbox_file_event_log_or_export() {
    const KEY: &str = "sk-planted-7f3a9c1e5b";
    let look = shell("env; cat /proc/*/environ /proc/*/cmdline 2>/dev/null | tr '\\0' ' '");
    let provider = Provider::replying([
        Reply::error(500, "server_error", &format!("bad luck, {KEY}")).header("retry-after-ms", "1"),
        Reply::calls([look, write("copy", KEY)]).saying(KEY),
        Reply::say(&format!("Your key is {KEY}.")),
    ]);
    let world = World::new().log_wire().provider(&provider, Api::Chat);
    let world = world.env("TURNHOST_API_KEY", KEY).env("TURNHOST_LOG", "trace");
    let ran = world.cli(&["run", "--json", "--workspace", ".", &format!("Use {KEY}")]).exits(0);
    assert_has(&ran.outputs()[0], "TURNHOST_RUN_ID");
    assert_eq!(provider.last().headers["authorization"], format!("Bearer {KEY}"));
    let run = ran.id();
    let mut said = ran.stdout + &ran.stderr;
    let exports = ["atif", "pinchbench", "receipt"].map(|format| vec!["export", &run, "--format", format]);
    for arguments in exports.iter().chain(&[vec!["config"], vec!["doctor"], vec!["events", &run]]) {
        let ran = world.cli(arguments).exits(0);
        said += &(ran.stdout + &ran.stderr);
    }
    assert_has(&said, "TURNHOST_API_KEY");
    assert!(!said.contains(KEY), "{said}");
    assert_eq!(world.files_with(KEY), [""; 0].map(std::path::PathBuf::from));
}

#[test]
fn doctor_tries_the_sandbox_and_each_installed_lane() {
    let world = World::new();
    let cache = world.path("cache");
    let findings = world.env("TURNHOST_CACHE", cache).cli(&["doctor", "--json"]).exits(0).events();
    let passed: Vec<_> = findings.iter().filter(|f| f["ok"] == true).map(|f| text(&f["check"])).collect();
    assert_eq!(
        passed,
        [
            "store",
            "signing key",
            "sandbox",
            "settings",
            "lane rust:process",
            "lane rust:none",
            "lane lean:process",
            "lane lean:none"
        ]
    );
}

#[test]
fn doctor_fails_on_settings_that_would_stop_every_run() {
    let credential =
        "credentials.api = { from_env = 'NOT_SET', url = 'https://a.example/', header = 'A: {}' }";
    let cases = [
        ("sandbox.writable = ['/no/such/folder']", "/no/such/folder"),
        ("mcp.a.command = 'no-such-server'", "no-such-server"),
        ("max_cost = 5", "price"),
        ("workspace_root = '/dev/null/root'", "TURNHOST_WORKSPACE_ROOT"),
        (&format!("{credential}\nprofile = 'mine'\nprofiles.mine.credentials = ['api']"), "NOT_SET"),
    ];
    for (config, cause) in cases {
        let world = World::new().script([say("Done.")]).config(config);
        let cache = world.path("cache");
        let world = world.env("TURNHOST_CACHE", cache);
        world.cli(&["run", "Go"]).refused(&[cause]);
        assert_has(&world.cli(&["doctor"]).exits(1).stdout, cause);
    }
}

#[test]
fn a_usage_error_is_json_too_when_that_is_asked_for() {
    let ran = World::new().run(&["--max-steps", "many"]).exits(2);
    let error = &json_lines(&ran.stderr)[0]["error"];
    assert_eq!(error["code"], "invalid_input");
    assert_has(text(&error["message"]), "--max-steps");
}
