//! Tools whose schemas providers refuse.

use turnhost::{CallContext, Effect, Outcome, Tool, ToolDefinition, ToolOutput, async_trait};

use super::*;

/// Has this schema, and returns its arguments.
struct Lookup(Value);

#[async_trait]
impl Tool for Lookup {
    type Arguments = Value;

    fn definition(&self) -> ToolDefinition {
        ToolDefinition::new("lookup", "Finds a user.", self.0.clone()).effect(Effect::Read)
    }

    async fn call(&self, arguments: Value, _: &CallContext) -> ToolOutput {
        ToolOutput::ok(arguments.to_string())
    }
}

/// The outcome of a run whose only tool has `schema`.
pub async fn run_with_tool(world: World, schema: &Value) -> Outcome {
    // A builder reads no file.
    let config = std::fs::read_to_string(world.home().join("config.toml")).unwrap_or_default();
    let host =
        world.host().config(config).without_built_in_tools().tool(Lookup(schema.clone())).build().unwrap();
    host.start("Find Ada.").await.unwrap().wait().await.unwrap()
}

#[tokio::test]
async fn a_schema_is_fitted_to_each_api_and_calls_are_held_to_the_original() {
    let by_id = json!({ "properties": { "id": { "type": "integer" }, "tags": { "type": "array" } }, "required": ["id"] });
    let by_name = json!({
        "properties": { "name": { "type": "string" }, "also": { "$ref": "#/anyOf/0/properties/tags" } },
        "required": ["name"],
    });
    for api in Api::ALL {
        let calls =
            [json!({ "name": "Ada", "also": [1] }), json!({ "tags": [] })].map(|it| call("lookup", it));
        let provider = Provider::replying([Reply::calls(calls), Reply::say("Done.")]);
        let world = World::new().provider(&provider, api);
        assert_eq!(run_with_tool(world, &json!({ "anyOf": [by_id, by_name] })).await.reply.unwrap(), "Done.");
        let (request, tools) = (provider.last(), provider.last().json()["tools"].to_string());
        ["\"id\":{", "\"tags\":{", "\"name\":{", "\"also\":{", "Give id, or name."]
            .iter()
            .for_each(|it| assert_has(&tools, it));
        assert_eq!(request.results()[0], r#"{"name":"Ada","also":[1]}"#);
        assert_ne!(request.results()[1], r#"{"tags":[]}"#);
    }
}

#[tokio::test]
async fn claude_is_told_of_an_argument_whose_name_it_would_refuse() {
    let properties = json!({ "$filter": { "type": "string" }, "top": { "type": "integer" } });
    let schema = json!({ "type": "object", "properties": properties, "additionalProperties": false });
    let lookup = call("lookup", json!({ "$filter": "a" }));
    let provider = Provider::replying([Reply::calls([lookup]), Reply::say("Done.")]);
    let world =
        World::new().provider(&provider, Api::Messages).env("TURNHOST_MODEL", "anthropic/claude-opus-5");
    assert_eq!(run_with_tool(world, &schema).await.reply.unwrap(), "Done.");
    let description = r#"It also has these properties: {"$filter":{"type":"string"}}."#;
    assert_eq!(
        provider.last().json()["tools"][0]["input_schema"],
        json!({ "type": "object", "properties": { "top": { "type": "integer" } }, "description": description })
    );
    assert_eq!(provider.last().results(), [r#"{"$filter":"a"}"#]);
}

#[tokio::test]
async fn a_schema_that_is_refused_all_the_same_is_sent_in_a_basic_form_once() {
    let kind = json!({ "const": "user" });
    let schema = json!({ "properties": { "kind": { "$ref": "#/$defs/kind" } }, "$defs": { "kind": kind } });
    let complaint =
        "Unknown name \"$ref\" at 'tools[0].function_declarations[0].parameters': Cannot find field.";
    let refusal = move || Reply::error(400, "INVALID_ARGUMENT", complaint);
    let provider = Provider::answering(move |request| match request.results().len() {
        _ if request.body.contains("$ref") || request.body.contains("\"const\"") => refusal(),
        0 => Reply::calls([call("lookup", json!({ "kind": "user" }))]),
        _ => Reply::say("Done."),
    });
    assert_eq!(
        run_with_tool(World::new().provider(&provider, Api::Chat), &schema).await.reply.unwrap(),
        "Done."
    );
    let sent = provider.last().json()["tools"][0]["function"]["parameters"]["properties"].take();
    assert_eq!((sent, provider.count()), (json!({ "kind": { "type": "string", "enum": ["user"] } }), 3));

    let stubborn = Provider::answering(move |_| refusal());
    let [code, message] = failure(World::new().provider(&stubborn, Api::Chat).run(&[]));
    assert_eq!((&*code, stubborn.count()), ("provider_refused", 2));
    assert_has(&message, "Cannot find field");
}
