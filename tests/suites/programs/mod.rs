//! Agent programs, which run whole in the sandbox and have the host as their model's address.

mod address;
mod budgets;
mod life;
mod real;

use serde_json::Value;

use crate::support::{
    provider::{Api, Provider},
    *,
};

const KEY: &str = "sk-planted-0123456789abcdefghij";

/// A world whose model is `provider`'s, with a key.
fn served_by(provider: &Provider, api: Api) -> World {
    World::new().provider(provider, api).env("TURNHOST_API_KEY", KEY)
}

fn reply(ran: &Ran) -> String {
    text(&ran.stopped()["reply"]).to_owned()
}

fn error(ran: &Ran) -> String {
    text(&ran.stopped()["error"]["message"]).to_owned()
}

/// The input tokens, the output tokens and the steps of a run.
fn used(outcome: &Value) -> [u64; 3] {
    let usage = &outcome["usage"];
    [&usage["input_tokens"], &usage["output_tokens"], &outcome["steps"]].map(|count| count.as_u64().unwrap())
}

/// The bodies of a run's requests, put together from its events as the manual says.
fn bodies(ran: &Ran) -> Vec<String> {
    let mut bodies: Vec<String> = Vec::new();
    for event in ran.all("program.requested") {
        let base = event["base"].as_u64().map_or("", |number| &bodies[number as usize - 1]);
        let stretches = event["stretches"].as_array().unwrap().iter().map(|stretch| {
            let offset = |index: usize| stretch[index].as_u64().unwrap() as usize;
            stretch.as_str().unwrap_or_else(|| &base[offset(0)..offset(1)])
        });
        bodies.push(stretches.collect());
    }
    bodies
}

fn received(provider: &Provider) -> Vec<String> {
    provider.requests().iter().map(|request| request.body.clone()).collect()
}
