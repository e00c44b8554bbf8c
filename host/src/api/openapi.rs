//! Completes the OpenAPI document with what all routes share: the token, path parameters and problems.

use serde_json::{Value, json};
use utoipa::{OpenApi, openapi};

use super::problem::{MEDIA_TYPE, Problem};

#[derive(OpenApi)]
#[openapi(
    info(title = "turnhost", description = "Starts, watches and approves the runs of an agent."),
    components(schemas(Problem))
)]
struct Base;

const GUARDED_PROBLEMS: [(&str, &str); 5] = [
    ("400", "The request is not acceptable"),
    ("401", "The token is missing or wrong"),
    ("403", "The request would loosen the operator's settings, or its `Host` or `Origin` is foreign"),
    ("500", "The store is damaged, or turnhost has a fault"),
    ("503", "The store is unavailable at present"),
];

pub fn document(mut guarded: openapi::OpenApi, open: openapi::OpenApi) -> String {
    // OpenAPI has no notation for the router's wildcard.
    let paths = std::mem::take(&mut guarded.paths.paths).into_iter();
    guarded.paths.paths = paths.map(|(path, item)| (path.replace("{*", "{"), item)).collect();
    let open_paths: Vec<_> = open.paths.paths.keys().cloned().collect();
    let mut document = json!(Base::openapi().merge_from(guarded).merge_from(open));
    document["components"]["securitySchemes"] = json!({ "token": { "type": "http", "scheme": "bearer" } });
    for (path, operations) in document["paths"].as_object_mut().into_iter().flatten() {
        for (_, operation) in operations.as_object_mut().into_iter().flatten() {
            complete(operation, path, !open_paths.contains(path));
        }
    }
    document.to_string()
}

fn complete(operation: &mut Value, path: &str, is_guarded: bool) {
    let mut problems = vec![("403", "The request's `Host` or `Origin` is foreign")];
    if is_guarded {
        operation["security"] = json!([{ "token": [] }]);
        problems = GUARDED_PROBLEMS.into();
    }
    if operation.get("requestBody").is_some() {
        problems.push(("413", "The body, or a part of it, is over its limit"));
    }
    // No body is an empty file.
    if operation.pointer("/requestBody/content/application~1octet-stream").is_some() {
        operation["requestBody"]["required"] = false.into();
    }
    for name in path.split('/').filter_map(|part| part.strip_prefix('{')?.strip_suffix('}')) {
        let description = match name {
            "path" => "A path relative to the workspace. Its slashes may be written as they are".to_owned(),
            _ => format!("The {name}'s id, or a unique prefix"),
        };
        let parameter = json!({
            "name": name, "in": "path", "required": true, "description": description, "schema": { "type": "string" },
        });
        match &mut operation["parameters"] {
            Value::Array(parameters) => parameters.push(parameter),
            none => *none = json!([parameter]),
        }
        problems.push(("404", "The path names nothing that exists"));
    }
    let Some(responses) = operation["responses"].as_object_mut() else { return };
    for (status, description) in problems {
        responses.entry(status).or_insert_with(|| json!({ "description": description }));
    }
    responses.sort_keys();
    let is_problem = |status: &str, response: &Value| status >= "400" && response.get("content").is_none();
    for (status, response) in responses.iter_mut().filter(|(status, response)| is_problem(status, response)) {
        response["content"] = json!({ MEDIA_TYPE: { "schema": { "$ref": "#/components/schemas/Problem" } } });
        if matches!(status.as_str(), "429" | "503") {
            response["headers"] =
                json!({ "Retry-After": { "required": true, "schema": { "type": "integer" } } });
        }
    }
}
