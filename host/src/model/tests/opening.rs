//! Names, settings and keys.

use super::*;
use crate::{
    http_client::test_server::{TestServer, answer},
    model::reasoning::Thinking,
};

#[test]
fn a_refusal_says_what_to_set() {
    for (name, config, remedy) in [
        ("gpt-5", "", "PROVIDER/MODEL"),
        ("openai/ ", "", "PROVIDER/MODEL"),
        ("antropic/m", "", "did you mean \"anthropic\""),
        ("anthropic/m", "", "set ANTHROPIC_API_KEY"),
        ("compat/m", "", "set TURNHOST_BASE_URL"),
        ("script/absent.jsonl", "", "absent.jsonl"),
        ("mine/m", "mine.base_url = 'localhost:80'", "http://"),
        ("ollama/m", "ollama.headers = { 'a b' = 'c' }", "header's name"),
        ("ollama/m", "ollama.prices = { input = -1, output = nan }", "zero or more"),
        ("ollama/m", "ollama.max_output_tokens = 128000", "raise context_tokens"),
    ] {
        let error = open(name, config, &[]).err().unwrap();
        assert!(error.message.contains(remedy) && !error.message.contains("sk-pasted"), "{error}");
    }
}

#[tokio::test]
async fn a_key_goes_only_to_the_address_that_it_is_for() {
    let server = TestServer::start(|_| answer(500, &[], "")).await;
    let url = server.url("/v1");
    let (usual, own) = (("ANTHROPIC_API_KEY", "usual"), ("OWN", "own"));
    let (moved, key) = (("TURNHOST_BASE_URL", &*url), ("TURNHOST_API_KEY", "override"));
    let table = format!("[anthropic]\nbase_url = '{url}'\n");
    let with_key = format!("{table}api_key_env = 'OWN'\nheaders = {{ x-token = 't' }}");
    for (config, variables, sent, token) in [
        ("", &[usual, moved][..], None, false),
        ("", &[usual, moved, key], Some("override"), false),
        (&table, &[usual], None, false),
        (&with_key, &[usual, own], Some("own"), true),
        (&with_key, &[usual, own, moved], None, false),
    ] {
        let model = open("Anthropic/m", config, variables).unwrap();
        Conversation::new("Go.").ask(&*model).await.unwrap_err();
        let request = server.requests().pop().unwrap();
        assert_eq!(
            request.headers().get("x-api-key").map(|key| key.to_str().unwrap()),
            sent,
            "{variables:?}"
        );
        assert_eq!(request.headers().contains_key("x-token"), token);
    }
}

#[test]
fn every_secret_is_known_and_none_prints() {
    let config = "[mine]\nbase_url = 'https://me:s1@example.com'\napi_key_env = 'OWN'\n\
        headers = { Authorization = 'Bearer s2', X-Title = 'plain' }";
    with_settings(config, &[("OWN", "s3"), ("GROQ_API_KEY", "s4"), ("TURNHOST_API_KEY", "s5")], |settings| {
        let secrets = crate::model::secrets(settings);
        let mut values: Vec<_> = secrets.iter().map(|(_, secret)| secret.expose()).collect();
        values.sort_unstable();
        assert_eq!(values, ["Bearer s2", "s1", "s2", "s3", "s4", "s5"]);
        let printed = format!("{:?} {}", settings.providers, json!(settings.providers));
        assert!(!values.iter().any(|value| printed.contains(value)), "{printed}");
    });
}

#[test]
fn a_vendors_variable_may_hold_a_whole_requests_address() {
    for (provider, variable, given, path) in [
        ("anthropic", "ANTHROPIC_BASE_URL", "/v1/messages", "/v1/messages"),
        ("anthropic", "ANTHROPIC_BASE_URL", "/llm/v1/messages/", "/llm/v1/messages"),
        ("anthropic", "ANTHROPIC_BASE_URL", "/messages", "/messages/v1/messages"),
        ("openai", "OPENAI_BASE_URL", "/v1/chat/completions", "/v1/responses"),
        ("azure", "AZURE_OPENAI_ENDPOINT", "/openai/v1/chat/completions", "/openai/v1/responses"),
    ] {
        let address = format!("http://localhost{given}");
        let variables = [(variable, &*address), ("TURNHOST_API_KEY", KEY)];
        let endpoint = with_settings("", &variables, |settings| Endpoint::resolve(provider, "m", settings));
        assert_eq!(endpoint.unwrap().url.path(), path);
    }
}

#[test]
fn a_row_that_does_not_say_how_its_model_reasons_is_filled_in() {
    for (provider, model, effort, thinking) in [
        ("bedrock", "us.anthropic.claude-opus-4-1-20250805-v1:0", "high", Thinking::Budget(16_384)),
        ("openrouter", "anthropic/claude-opus-4.1", "low", Thinking::Budget(2048)),
        ("openrouter", "anthropic/claude-haiku-4.5", "low", Thinking::Budget(2048)),
        ("openrouter", "anthropic/claude-opus-5.5", "none", Thinking::Adaptive),
        ("openrouter", "~anthropic/claude-opus-latest", "high", Thinking::Adaptive),
        ("vertex", "claude-3-5-sonnet", "high", Thinking::Unset),
    ] {
        let table = format!("api = 'messages'\nreasoning_effort = '{effort}'");
        assert_eq!(endpoint(provider, model, &table).reasoning.thinking, thinking, "{model}");
    }
    let over_chat = endpoint("openrouter", "anthropic/claude-haiku-4.5", "reasoning_effort = '8000'");
    assert_eq!(over_chat.reasoning.effort.as_deref(), Some("medium"));

    let temperature = |provider, model| endpoint(provider, model, "temperature = 0.5").reasoning.temperature;
    for model in ["o1", "o3-mini", "o4-mini", "gpt-5-codex", "gpt-5.1-codex-max"] {
        assert_eq!(temperature("openai", model), None, "{model}");
    }
    assert_eq!(temperature("azure", "codex-mini"), None);
    for model in ["gpt-4-turbo", "gpt-5-chat-latest", "gpt-5.1"] {
        assert_eq!(temperature("openai", model), Some(0.5), "{model}");
    }
}
