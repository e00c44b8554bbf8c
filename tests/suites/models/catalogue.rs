//! The catalogue, the settings that beat it, and what runs cost.

use super::*;

fn listed(world: &World, model: &str) -> Value {
    let provider = model.split('/').next().unwrap();
    let all = world.cli(&["models", provider, "--json"]).exits(0).events();
    assert!(all.iter().all(|row| text(&row["model"]).starts_with(&format!("{provider}/"))));
    all.into_iter().find(|row| row["model"] == model).unwrap_or_else(|| panic!("{model} is not listed"))
}

#[test]
fn models_are_listed_without_a_key_and_a_models_table_beats_the_rest() {
    let world = World::new();
    let prices = json!({ "input": 3.0, "output": 15.0, "cached": 0.3, "cache_write": 3.75 });
    assert_eq!(
        listed(&world, "anthropic/claude-sonnet-4-6"),
        json!({
            "model": "anthropic/claude-sonnet-4-6", "context_tokens": 1_000_000, "compacts_at": 200_000,
            "output_tokens": 128_000, "prices": prices, "images": true,
        })
    );
    assert_eq!(listed(&world, "openai/gpt-4")["compacts_at"], 8192);
    assert_eq!(listed(&world, "groq/openai/gpt-oss-20b")["images"], false);
    let table = world.cli(&["models"]).exits(0);
    assert!(table.stdout.contains("xai/grok-") && table.stderr.contains("LiteLLM"), "{}", table.stderr);
    world.cli(&["models", "opnai"]).refused(&["did you mean \"openai\""]);

    let world = world.config(
        "[providers.openai]\ncontext_tokens = 50000\nimages = false\n\
         [models.'OpenAI/gpt-4.1']\ncontext_tokens = 900000\nprices = { input = 1, output = 2 }\n\
         [models.'ollama/qwen3:8b']\ncontext_tokens = 16384",
    );
    let [own, other] = ["openai/gpt-4.1", "openai/gpt-4o"].map(|model| listed(&world, model));
    let facts = |row: &Value| json!([row["compacts_at"], row["prices"]["input"], row["images"]]);
    assert_eq!([facts(&own), facts(&other)], [json!([900_000, 1.0, false]), json!([50_000, 2.5, false])]);
    assert_eq!(listed(&world, "ollama/qwen3:8b")["context_tokens"], 16384);
}

#[test]
fn a_models_table_that_could_never_apply_is_refused() {
    for (table, words) in [
        ("[models.gpt-5]", &["line 1", "PROVIDER/MODEL"][..]),
        ("[models.'antropic/claude-opus-5']", &["did you mean anthropic"]),
        ("[models.'openai/o3']\ncontext_token = 1", &["line 2", "did you mean context_tokens"]),
        ("[models.'openai/o3']\nprices = { input = -1, output = 1 }", &["openai/o3", "zero or more"]),
    ] {
        World::new().config(table).cli(&["models"]).refused(words);
    }
}

#[test]
fn a_cost_limit_needs_no_settings_and_runs_totals_what_each_model_cost() {
    let provider = Provider::answering(|request| match request.results().len() {
        0 => Reply::calls([write("a", "1")]).usage(10_000, 1000),
        _ => Reply::say("Done.").usage(10_000, 1000),
    });
    let world = World::new().provider(&provider, Api::Messages);
    let run = |model: &str| world.run(&["--model", model, "--max-cost", "0.04"]);
    let cheap = run("anthropic/claude-haiku-4-5").exits(0).stopped();
    let dear = run("anthropic/claude-sonnet-4-6").exits(3).stopped();
    assert_eq!([&cheap["usage"]["cost_usd"], &dear["usage"]["cost_usd"]], [0.03, 0.045]);
    assert_eq!(dear["reason"], "budget");
    run("anthropic/mock").refused(&["price of anthropic/mock", "`prices` in [models."]);
    world.run(&[]).exits(0);

    let listing = world.cli(&["runs"]).exits(0).stdout;
    ["COST", "$0.0300", "$0.0450"].iter().for_each(|part| assert_has(&listing, part));
    assert_eq!(listing.lines().last(), Some("total $0.0750 for 2 runs, and 1 more of unknown cost"));
}

#[test]
fn a_long_request_costs_its_own_tier_and_hidden_reasoning_counts_as_output() {
    let cost = |model: &str, usage: Value| {
        let provider = Provider::replying([chunks([
            json!({ "choices": [{ "delta": { "content": "4" }, "finish_reason": "stop" }], "usage": usage }),
        ])]);
        let world = World::new().provider(&provider, Api::Chat).config(
            "[models.'compat/tiers']\n\
             prices = { input = 1, output = 2, above = { tokens = 1000, input = 10, output = 20 } }",
        );
        let usage = world.run(&["--model", model]).exits(0).stopped()["usage"].take();
        (usage["output_tokens"].as_u64().unwrap(), (usage["cost_usd"].as_f64().unwrap() * 1e6).round())
    };
    let thinking = json!({ "prompt_tokens": 660, "completion_tokens": 6, "total_tokens": 700 });
    assert_eq!(cost("gemini/gemini-2.5-flash", thinking), (40, 660.0 * 0.3 + 40.0 * 2.5));
    let plain = |input: u64| json!({ "prompt_tokens": input, "completion_tokens": 5, "total_tokens": input });
    assert_eq!([1000, 1001].map(|input| cost("compat/tiers", plain(input))), [(5, 1010.0), (5, 10_110.0)]);
}

#[test]
fn what_an_openai_model_would_refuse_is_fitted_unless_the_catalogue_is_off() {
    let provider = Provider::answering(|_| Reply::say("Done."));
    let world = World::new().provider(&provider, Api::Responses).config(
        "[providers.openai]\ntemperature = 0.2\nreasoning_effort = 'none'\n[models.'openai/o3']\ncatalogue = false",
    );
    for (model, sent) in [
        ("gpt-4.1", json!([0.2, null])),
        ("gpt-5-mini", json!([null, "minimal"])),
        ("gpt-5.1", json!([0.2, "none"])),
    ] {
        let ran = world.run(&["--model", &format!("openai/{model}")]).exits(0);
        let body = provider.last().json();
        assert_eq!(json!([body["temperature"], body["reasoning"]["effort"]]), sent, "{model}");
        assert_eq!(warnings(&ran).contains("reasoning_effort"), model != "gpt-5.1");
    }
    world.run(&["--model", "openai/o3"]).exits(1);
    assert_has(&provider.take_refusals().concat(), "temperature is not supported");
}

#[test]
fn a_cost_that_the_provider_reports_beats_the_catalogues() {
    let usage = json!({ "input_tokens": 900, "output_tokens": 10, "cost_in_usd_ticks": 1_250_000_000 });
    let response = json!({ "output": [{ "type": "message", "content": "4" }], "usage": usage });
    let provider = Provider::replying([Reply::raw(200, &response.to_string())]);
    let ran = World::new().provider(&provider, Api::Responses).run(&["--model", "xai/grok-4.6"]).exits(0);
    assert_eq!(ran.stopped()["usage"]["cost_usd"], 0.125);
}

/// The two packages are stand-ins with made-up models.
#[test]
#[ignore = "needs python3"]
fn the_refresh_command_merges_both_sources_into_a_dated_table() {
    let world = World::new();
    let folder = world.workspace();
    let data = folder.join("package/dist/providers/data");
    let save = |path: std::path::PathBuf, value: Value| {
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, value.to_string()).unwrap();
    };
    let empty = "amazon-bedrock azure deepseek google google-vertex groq mistral openai openrouter xai";
    empty.split(' ').for_each(|name| save(data.join(format!("{name}.json")), json!({})));
    let cost = json!({ "input": 1, "output": 5, "cacheRead": 0.1, "cacheWrite": 0 });
    let poem = json!({
        "id": "claude-poem-1", "contextWindow": 5000, "maxTokens": 900, "cost": cost, "input": ["image"], "reasoning": true,
    });
    save(data.join("anthropic.json"), json!({ "anthropic-messages": { "poem": poem } }));
    save(data.join(".manifest.json"), json!({ "generatedAt": "2031-02-03T04:05:06Z" }));
    save(folder.join("package/package.json"), json!({ "version": "7.0.0" }));
    let listed = |provider: &str| {
        json!({
            "litellm_provider": provider, "mode": "chat", "supports_function_calling": true, "max_input_tokens": 8000,
            "max_output_tokens": 700, "input_cost_per_token": 5e-7, "output_cost_per_token": 2e-6,
        })
    };
    save(
        folder.join("litellm/model_prices_and_context_window_backup.json"),
        json!({ "claude-poem-1": listed("anthropic"), "groq/old": listed("groq"), "other": listed("unknown") }),
    );
    let script = "tar czf pi.tgz package && python3 -m zipfile -c litellm-8.0-any.whl litellm && \
        \"$0\" --packages . --output models.tsv";
    let mut refresh = std::process::Command::new("sh");
    refresh.args(["-c", script]).arg(repository().join("host/src/model/catalogue/update.py"));
    let output = refresh.current_dir(&folder).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    let table = std::fs::read_to_string(folder.join("models.tsv")).unwrap();
    assert!(table.starts_with("# 2031-02-03, from @earendil-works/pi-ai 7.0.0 and LiteLLM 8.0"), "{table}");
    assert_eq!(
        Vec::from_iter(table.lines().filter(|line| !line.starts_with('#'))),
        [
            "anthropic/claude-poem-1\t8000\t900\t1/5/0.1/-\t-\tbudget,images\t-",
            "groq/old\t8000\t700\t0.5/2/-/-\t-\t-\t-"
        ]
    );
}
