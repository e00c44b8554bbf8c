//! Vendors' own variables, and the cloud platforms. No run here has a key for a public address.

use super::*;

const KEY: &str = "key-0123456789";
const TOKEN: &str = "token-0123456789";

fn root(provider: &Provider) -> String {
    format!("http://{}", provider.address())
}

/// The path of the latest request, and each header that let it in.
fn entry(provider: &Provider) -> String {
    let request = provider.last();
    let keys = request.headers.iter().filter(|(_, value)| value.contains("-0123456789"));
    keys.fold(request.path.clone(), |entry, (name, value)| format!("{entry}, {name}: {value}"))
}

fn done() -> Provider {
    Provider::answering(|_| Reply::say("Done."))
}

#[test]
fn a_vendors_variables_name_a_gateway_below_our_own_settings() {
    let (gateway, other) = (done(), done());
    let world = World::new().env("ANTHROPIC_BASE_URL", root(&gateway) + "/llm").env("ANTHROPIC_API_KEY", KEY);
    let world = world.env("TURNHOST_MODEL", "anthropic/mock");
    let warned = warnings(&world.run(&[]).exits(0));
    assert!(warned.contains("ANTHROPIC_BASE_URL") && warned.contains(&root(&gateway)), "{warned}");
    assert_eq!(entry(&gateway), format!("/llm/v1/messages, x-api-key: {KEY}"));

    let world = world.env("ANTHROPIC_AUTH_TOKEN", TOKEN).env("ANTHROPIC_BASE_URL", gateway.url() + "/");
    world.cli(&["run", &format!("Is {TOKEN} valid?")]).exits(0);
    assert_eq!(entry(&gateway), format!("/v1/messages, authorization: Bearer {TOKEN}"));
    assert_eq!(gateway.last().user_texts(), ["Is [secret] valid?"]);

    let world = world.env("OPENAI_BASE_URL", gateway.url()).env("OPENAI_API_KEY", KEY);
    world.run(&["--model", "openai/mock"]).exits(0);
    assert_eq!(entry(&gateway), format!("/v1/responses, authorization: Bearer {KEY}"));

    let world = world.config(&format!("[providers.anthropic]\nbase_url = '{}'", other.url()));
    assert_eq!(warnings(&world.run(&[]).exits(0)), "");
    let world = world.env("TURNHOST_BASE_URL", other.url());
    world.run(&["--model", "openai/mock"]).exits(0);
    assert_eq!((entry(&other), other.count(), gateway.count()), ("/v1/responses".to_owned(), 2, 3));
}

#[test]
fn a_run_keeps_to_the_variables_that_it_began_with_and_an_embedder_gets_none() {
    let steps = || Provider::replying([Reply::calls([shell("true")]), Reply::say("Done.")]);
    let (first, gateway) = (steps(), steps());
    let world = World::new().provider(&first, Api::Messages);
    let earlier = world.run(&["--ask", "shell"]).exits(3).id();
    let world = world.without("TURNHOST_BASE_URL").env("ANTHROPIC_BASE_URL", root(&gateway));
    let world = world.env("ANTHROPIC_AUTH_TOKEN", TOKEN);
    world.resume(&earlier, &[]).refused(&["set ANTHROPIC_API_KEY"]);
    let embedded = world.host().build().unwrap().model_info(None).unwrap_err();
    assert_has(&embedded.message, "set ANTHROPIC_API_KEY");
    assert_eq!(gateway.count(), 0);

    let later = world.cli(&["run", "--json", "--ask", "shell", "Go."]).exits(3).id();
    world.cli(&["approve", &later]).exits(0);
    let world = world.without("ANTHROPIC_BASE_URL").without("ANTHROPIC_AUTH_TOKEN");
    world.resume(&later, &[]).refused(&["began with ANTHROPIC_BASE_URL"]);
    let world = world.env("ANTHROPIC_BASE_URL", root(&gateway)).env("ANTHROPIC_AUTH_TOKEN", TOKEN);
    assert_has(&warnings(&world.resume(&later, &[]).exits(0)), &root(&gateway));
    assert_eq!(gateway.count(), 2);
}

#[test]
fn azure_and_xai_are_presets_that_leave_a_table_with_an_address_alone() {
    let provider = done();
    let mut world = World::new().env("AZURE_OPENAI_API_KEY", KEY);
    world.run(&["--model", "azure/mine"]).refused(&["AZURE_OPENAI_ENDPOINT"]);
    for path in ["/", "/openai/v1/", "/openai/deployments/mine/chat/completions?api-version=2024-10-21"] {
        world = world.env("AZURE_OPENAI_ENDPOINT", root(&provider) + path);
        world.run(&["--model", "azure/gpt-5.1", "--max-cost", "1"]).exits(0);
        assert_eq!(entry(&provider), format!("/openai/v1/responses, api-key: {KEY}"));
    }
    world.run(&["--model", "xai/grok-4.6"]).refused(&["XAI_API_KEY"]);

    let table = |name| format!("[providers.{name}]\nbase_url = '{}'\n", provider.url());
    let world = world.config(&(table("azure") + &table("xai"))).env("XAI_API_KEY", KEY);
    for model in ["azure/mine", "xai/grok-4.6"] {
        world.run(&["--model", model]).exits(0);
        assert_eq!(entry(&provider), "/v1/chat/completions");
    }
    let world = world.config("").env("TURNHOST_BASE_URL", provider.url()).env("TURNHOST_API_KEY", TOKEN);
    world.run(&["--model", "xai/grok-4.6", "--max-cost", "1"]).exits(0);
    assert_eq!(entry(&provider), format!("/v1/responses, authorization: Bearer {TOKEN}"));
    assert_eq!(provider.last().json()["input"][0]["role"], "system");
}

#[test]
fn the_manuals_settings_for_bedrock_and_vertex_work() {
    let provider = Provider::answering(|request| match request.results().len() {
        0 => Reply::calls([write("a", "1")]),
        _ => Reply::say("Done."),
    });
    let manual = std::fs::read_to_string(repository().join("docs/models.md")).unwrap();
    let tables = manual.split("```toml\n").find(|block| block.starts_with("[providers.bedrock]")).unwrap();
    let mut tables = tables.split("```").next().unwrap().to_owned();
    for host in ["bedrock-mantle.us-east-1.api.aws", "aiplatform.googleapis.com"] {
        tables = tables.replace(&format!("https://{host}"), &root(&provider));
    }
    assert!(!tables.contains("https:"), "{tables}");
    let world =
        World::new().config(&tables).env("AWS_BEARER_TOKEN_BEDROCK", TOKEN).env("VERTEX_TOKEN", TOKEN);
    let sent = |model: &str, path: &str| {
        world.run(&["--model", model, "--max-cost", "1"]).exits(0);
        assert_eq!(entry(&provider), format!("{path}, authorization: Bearer {TOKEN}"));
        provider.last().json()
    };
    let body = sent("bedrock/anthropic.claude-opus-5-5", "/anthropic/v1/messages");
    assert_eq!([&body["model"], &body["thinking"]["display"]], ["anthropic.claude-opus-5-5", "summarized"]);

    let project = "/v1/projects/PROJECT/locations/global";
    let path = format!("{project}/publishers/anthropic/models/claude-haiku-4-5@20251001:streamRawPredict");
    let body = sent("vertex-claude/claude-haiku-4-5@20251001", &path);
    assert_eq!(json!([body["model"], body["anthropic_version"]]), json!([null, "vertex-2023-10-16"]));
    let body =
        sent("vertex/google/gemini-3.8-flash", &format!("{project}/endpoints/openapi/chat/completions"));
    assert_has(&body.to_string(), "thought_signature");
}

#[test]
fn a_gateway_with_a_token_gets_none_of_the_secrets_in_the_vendors_table() {
    let gateway = done();
    let table = "[providers.anthropic]\napi_key_env = 'OWN_KEY'\n\
        headers = { x-org-token = 'header-0123456789', x-title = 'plain' }";
    let world = World::new().config(table).env("OWN_KEY", KEY).env("ANTHROPIC_AUTH_TOKEN", TOKEN);
    let world = world.env("ANTHROPIC_BASE_URL", root(&gateway));
    assert_has(&warnings(&world.run(&["--model", "anthropic/mock"]).exits(0)), "x-org-token is not sent");
    assert_eq!(entry(&gateway), format!("/v1/messages, authorization: Bearer {TOKEN}"));
    assert!(gateway.last().headers.iter().any(|(_, value)| value == "plain"));
}
