//! Errors whose status misleads, and schemas that providers refuse.

use turnhost::{CallContext, Effect, Tool, ToolDefinition, ToolOutput, async_trait};

use super::*;

#[test]
fn an_error_that_will_not_pass_is_not_retried_and_names_its_remedy() {
    let xai = json!({ "code": "invalid-argument", "error": "Incorrect API key provided: xa***yz." });
    for (reply, code, remedy) in [
        (Reply::raw(400, &xai.to_string()), "provider_auth", "TURNHOST_API_KEY"),
        (
            Reply::error(500, "server_error", "tools param requires --jinja flag"),
            "provider_refused",
            "server with --jinja",
        ),
        (
            Reply::error(404, "", "No endpoints found that support tool use."),
            "provider_refused",
            "can call tools",
        ),
        (Reply::error(403, "", "Your team doesn't have any credits yet."), "provider_quota", "credits"),
    ] {
        let provider = Provider::replying([reply]);
        let [found, message] = failure(World::new().provider(&provider, Api::Chat).run(&[]));
        assert_eq!((&*found, provider.count()), (code, 1), "{message}");
        assert_has(&message, remedy);
    }
}

#[test]
fn a_request_over_the_limit_for_a_minute_is_compacted_to_it() {
    let mut steps = 0;
    let provider = Provider::answering(move |request| {
        let tokens = request.tokens();
        steps += usize::from(!request.is_summary());
        match steps {
            _ if tokens > 9000 => {
                let message = format!(
                    "Request too large for m on tokens per min (TPM): Limit 9000, Requested {tokens}."
                );
                Reply::error(429, "rate_limit_exceeded", &message)
            }
            ..5 if !request.is_summary() => Reply::calls([shell(&format!("seq {steps}0000 {steps}2000"))]),
            _ => Reply::say("Done."),
        }
    });
    let ran = World::new().provider(&provider, Api::Responses).run(&[]).exits(0);
    assert_eq!(ran.all("context.limited")[0]["tokens"], 9000);
    assert!(ran.all("model.retry").is_empty() && !ran.all("context.compacted").is_empty());
}

struct Lookup;

#[async_trait]
impl Tool for Lookup {
    type Arguments = Value;

    fn definition(&self) -> ToolDefinition {
        let by_id = json!({ "properties": { "id": { "type": "integer" }, "tags": { "type": "array" } }, "required": ["id"] });
        let by_name = json!({
            "properties": { "name": { "type": "string" }, "also": { "$ref": "#/anyOf/0/properties/tags" } },
            "required": ["name"],
        });
        ToolDefinition::new("lookup", "Finds a user.", json!({ "anyOf": [by_id, by_name] }))
            .effect(Effect::Read)
    }

    async fn call(&self, arguments: Value, _: &CallContext) -> ToolOutput {
        ToolOutput::ok(arguments.to_string())
    }
}

#[tokio::test]
async fn a_schema_is_fitted_to_each_api_and_calls_are_held_to_the_original() {
    for api in Api::ALL {
        let calls =
            [json!({ "name": "Ada", "also": [1] }), json!({ "tags": [] })].map(|it| call("lookup", it));
        let provider = Provider::replying([Reply::calls(calls), Reply::say("Done.")]);
        let world = World::new().provider(&provider, api);
        let host = world.host().without_built_in_tools().tool(Lookup).build().unwrap();
        let outcome = host.start("Find Ada.").await.unwrap().wait().await.unwrap();
        assert_eq!(outcome.reply.as_deref(), Some("Done."), "{outcome:?}");
        let (request, tools) = (provider.last(), provider.last().json()["tools"].to_string());
        ["\"id\":{", "\"tags\":{", "\"name\":{", "\"also\":{", "Give id, or name."]
            .iter()
            .for_each(|it| assert_has(&tools, it));
        assert_eq!(request.results()[0], r#"{"name":"Ada","also":[1]}"#);
        assert_ne!(request.results()[1], r#"{"tags":[]}"#);
    }
}
