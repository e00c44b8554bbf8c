//! The three APIs through the binary, against a provider that refuses what a real one would.

use std::{
    fs,
    io::{BufRead, BufReader, Write},
    net::TcpStream,
};

use serde_json::json;

use crate::support::{provider::*, *};

#[test]
fn reasoning_and_prefixes_survive_a_park_a_restart_and_a_follow_up() {
    for api in Api::ALL {
        let provider = Provider::replying([
            Reply::calls([write("a", "1"), shell("cat a")]).thinking("First “this”.").saying(" "),
            Reply::calls([shell("true")]).thinking("Then that.").saying("Checking."),
            Reply::say("Done.").thinking("Enough."),
            Reply::say("Again."),
        ]);
        let prices = "prices = { input = 2.0, output = 8.0, cached = 0.5 }";
        let world = World::new().provider(&provider, api);
        let world = world.config(&format!("[providers.{}]\n{prices}", api.preset()));
        let parked = world.run(&["--ask", "shell"]).exits(3);
        world.cli(&["approve", &parked.id(), "--always"]).exits(0);
        let done = world.resume(&parked.id(), &[]).exits(0);
        assert_eq!(done.stopped()["reply"], "Done.");
        assert_eq!(world.run(&["--thread", &done.thread()]).exits(0).stopped()["reply"], "Again.");

        let requests = provider.requests();
        assert_eq!(requests.len(), 4);
        assert!(requests.windows(2).all(|pair| pair[1].extends(&pair[0])), "{requests:#?}");
        assert_eq!(requests[3].thoughts(), ["First “this”.", "Then that.", "Enough."]);

        let [first, second, third] = [0, 1, 2].map(|index| requests[index].tokens());
        let usage = &done.stopped()["usage"];
        assert_eq!(usage["input_tokens"], first + second + third);
        assert_eq!(usage["cached_tokens"], first + second);
        let output = usage["output_tokens"].as_f64().unwrap();
        let cost = (third as f64 * 2.0 + (first + second) as f64 * 0.5 + output * 8.0) / 1e6;
        assert!((usage["cost_usd"].as_f64().unwrap() - cost).abs() < 1e-9, "{usage}");

        let last = requests[3].json();
        match api {
            Api::Messages => {
                let marked =
                    last["messages"].as_array().unwrap().iter().map(|m| m.to_string().contains("ephemeral"));
                assert_eq!(marked.collect::<Vec<_>>(), [false, false, false, false, true, false, true]);
                assert_eq!(last["system"][0]["cache_control"], json!({ "type": "ephemeral" }));
            }
            Api::Responses => {
                assert_eq!(
                    (&last["prompt_cache_key"], &last["store"]),
                    (&json!(done.thread()), &json!(false))
                );
            }
            Api::Chat => assert_eq!(last["stream_options"], json!({ "include_usage": true })),
        }
    }
}

#[test]
fn a_thread_changes_provider_and_reasoning_goes_only_to_its_own() {
    let turn = |n| [Reply::calls([shell("true")]).thinking(&format!("Thought {n}.")), Reply::say("Done.")];
    let provider = Provider::replying((0..4).flat_map(turn));
    let world = World::new().provider(&provider, Api::Messages);
    let thread = world.run(&[]).exits(0).thread();
    for (api, n) in [Api::Responses, Api::Chat, Api::Messages].into_iter().zip(1..) {
        world.run(&["--thread", &thread, "--model", &api.model()]).exits(0);
        let last = provider.last();
        assert_eq!((last.api, last.results().len()), (api, n + 1));
        assert_eq!(last.thoughts(), [format!("Thought {n}.")]);
    }
}

#[test]
fn a_change_of_tools_strips_the_reasoning_that_was_bound_to_them() {
    for api in Api::ALL {
        let provider = Provider::replying([
            Reply::say("One.").thinking("Old."),
            Reply::calls([write("a", "1")]).thinking("New."),
            Reply::say("Two."),
        ]);
        let world = World::new().provider(&provider, api);
        let thread = world.run(&[]).exits(0).thread();
        world.run(&["--thread", &thread, "--deny", "shell"]).exits(0);
        let kept: &[_] = if api == Api::Chat { &["Old.", "New."] } else { &["New."] };
        assert_eq!(provider.last().thoughts(), kept);
        assert!(provider.last().extends(&provider.requests()[1]));
    }
}

#[test]
fn a_named_provider_sends_its_settings_over_one_connection() {
    for (api, name, cap) in [
        (Api::Chat, "chat", "max_tokens"),
        (Api::Messages, "messages", "max_tokens"),
        (Api::Responses, "responses", "max_output_tokens"),
    ] {
        let provider =
            Provider::replying([Reply::calls([write("a", "1")]), Reply::say("Hello.").thinking("Hm.")]);
        let world = World::new().env("WORK_KEY", "sk-of-the-work-account").config(&format!(
            "[providers.work]\napi = '{name}'\nbase_url = '{}'\napi_key_env = 'WORK_KEY'\n\
             headers = {{ x-team = 'blue' }}\nmax_output_tokens = 900\ntemperature = 0.5\nreasoning_effort = 'high'",
            provider.url()
        ));
        let ran = world.run(&["--model", "work/big"]).exits(0);
        assert_eq!(ran.each("model.delta", "text"), ["Hel", "lo."]);
        assert_eq!(ran.each("model.reasoning", "text").concat(), "Hm.");

        let (request, body) = (provider.last(), provider.last().json());
        assert_eq!((request.api, &*request.model, &*request.headers["x-team"]), (api, "big", "blue"));
        let key = if api == Api::Messages { "x-api-key" } else { "authorization" };
        assert_has(&request.headers[key], "sk-of-the-work-account");
        assert_eq!((&body[cap], &body["temperature"]), (&json!(900), &json!(0.5)));
        assert_has(&request.body, r#"effort":"high""#);
        assert_eq!(provider.connections(), 1);
    }
}

#[test]
fn openais_reasoning_models_get_the_newer_name_of_the_cap() {
    let provider = Provider::replying([Reply::say("Done.")]);
    let world =
        World::new().provider(&provider, Api::Chat).config("[providers.compat]\nmax_output_tokens = 900");
    world.run(&["--model", "compat/o3"]).exits(0);
    let body = provider.last().json();
    assert_eq!((&body["max_completion_tokens"], &body["max_tokens"]), (&json!(900), &json!(null)));
}

#[test]
fn cut_and_misnamed_calls_never_run_and_never_spoil_a_later_request() {
    for api in Api::ALL {
        let cut = || call("write", json!(r#"{"path": "cut", "content": "ab"#));
        let provider = Provider::replying([
            Reply::calls([cut()]),
            Reply::calls([cut()]).truncated().thinking("Long."),
            Reply::calls([write("whole", "x")]).truncated(),
            Reply::calls([call("files.list all", json!({})), call(&"x".repeat(200), json!(""))]),
            Reply::say("Done."),
        ]);
        let world = World::new().provider(&provider, api);
        assert_eq!(world.run(&[]).exits(0).statuses(), ["invalid"; 5]);
        provider.last().results()[..3].iter().for_each(|result| assert_has(result, "cut off"));
        assert_eq!(fs::read_dir(world.workspace()).unwrap().count(), 0);
    }
}

#[test]
fn a_refusal_is_the_reply_and_an_empty_reply_is_not() {
    let chunk = json!({ "choices": [{ "delta": { "refusal": "I cannot." }, "finish_reason": "stop" }] });
    let provider = Provider::replying([Reply::raw(200, &format!("data: {chunk}\n\n"))]);
    assert_eq!(World::new().provider(&provider, Api::Chat).run(&[]).exits(0).stopped()["reply"], "I cannot.");

    for api in Api::ALL {
        let empty = || Reply::say(" ").thinking("Hm.").usage(700, 5);
        let provider = Provider::replying([empty(), empty(), empty(), empty(), Reply::say("At last.")]);
        let world = World::new().provider(&provider, api);
        let failed = world.run(&[]).exits(1).stopped();
        assert_eq!((&failed["error"]["code"], &failed["reply"]), (&json!("empty_reply"), &json!(null)));
        assert_eq!(failed["usage"]["input_tokens"], 2100);
        assert_eq!(world.run(&["--thread", text(&failed["thread"])]).exits(0).stopped()["reply"], "At last.");
    }
}

#[test]
fn after_a_cancel_or_a_crash_between_calls_each_has_one_result() {
    for (api, crashes) in Api::ALL.into_iter().flat_map(|api| [(api, false), (api, true)]) {
        let batch = [write("first", "1"), shell("echo x > begun; sleep 600"), write("third", "3")];
        let provider = Provider::replying([Reply::calls(batch).thinking("Three."), Reply::say("Fine.")]);
        let world = World::new().provider(&provider, api);
        let mut live = world.start(&[]);
        let id = live.id();
        wait_until("the command began", || !world.read("begun").is_empty());
        if crashes {
            live.crash();
            world.cli(&["cancel", &id]).exits(0);
        } else {
            world.cli(&["cancel", &id]).exits(0);
            live.finish().exits(4);
        }
        let journal = world.journal(&id);
        assert_eq!(
            journal.statuses(),
            ["ok", if crashes { "unknown" } else { "interrupted" }, "not_started"]
        );

        world.cli(&["run", "--thread", &journal.thread(), "Something else"]).exits(0);
        let last = provider.last();
        assert_eq!(last.results(), journal.outputs());
        assert_eq!(last.items.last(), Some(&Item::User("Something else".into())));
        assert_eq!(world.read("third"), "");
    }
}

#[test]
fn attached_and_read_images_reach_each_api() {
    let png = b"\x89PNG\r\n\x1a\n1";
    let url = "data:image/png;base64,iVBORw0KGgox";
    for api in Api::ALL {
        let read = || call("read", json!({ "path": "a.png" }));
        let provider = Provider::replying([Reply::calls([read(), read()]), Reply::say("A dot.")]);
        let world = World::new().provider(&provider, api);
        fs::write(world.workspace().join("a.png"), png).unwrap();
        fs::write(world.workspace().join("notes.png"), "text").unwrap();
        world.run(&["--attach", "a.png"]).exits(0);
        assert_eq!(provider.requests()[0].images(), [url]);
        assert_eq!(provider.last().images(), [url; 3]);

        world.run(&["--attach", "notes.png"]).refused(&["notes.png", "PNG, JPEG"]);
        world.run(&["--attach", "missing.png"]).refused(&["missing.png"]);
        let world = world.config(&format!("[providers.{}]\nimages = false", api.preset()));
        world.run(&["--attach", "a.png"]).refused(&["takes no images"]);
    }
}

#[test]
fn a_thread_starts_from_history_and_nothing_blank_in_it_is_sent() {
    let asking = json!({ "role": "assistant", "text": " ", "calls": [
        { "call": "call_from_elsewhere", "tool": "old.tool", "arguments": { "n": 1 } }
    ] });
    let result = json!({ "role": "tool", "call": "call_from_elsewhere", "tool": "old.tool", "status": "ok", "output": "" });
    let user = |text: &str| json!({ "role": "user", "text": text });
    let reply = |text: &str| json!({ "role": "assistant", "content": text });
    let save = |world: &World, messages: serde_json::Value| {
        fs::write(world.workspace().join("history.json"), messages.to_string()).unwrap();
        world.run(&["--history", "history.json"])
    };
    for api in Api::ALL {
        let provider = Provider::replying([Reply::say("Done.")]);
        let world = World::new().provider(&provider, api);
        let history = json!([user("I am Ada."), reply(""), user(" "), asking, result, reply("Hello.")]);
        assert!(save(&world, history).exits(0).all("tool.started").is_empty());
        let last = provider.last();
        assert_eq!(
            last.items.iter().map(Item::text).collect::<Vec<_>>(),
            ["I am Ada.", "(empty message)", r#"{"n":1}"#, "(no output)", "Hello.", "Do the task."]
        );
    }
    let world = World::new().script([say("Done.")]);
    save(&world, json!([user("Hi"), asking])).refused(&["directly followed"]);
    save(&world, json!([user("Hi"), result])).refused(&["message 2"]);
    save(&world, json!([user("Hi"), asking, result, asking, result])).refused(&["message 4", "unique"]);
    save(&world, json!([reply("Hi")])).refused(&["message 1"]);
    save(&world, json!([{ "role": "narrator" }])).refused(&["history.json", "narrator"]);
}

/// Otherwise the tests above could pass against a provider that takes anything.
#[test]
fn the_mock_refuses_what_a_real_provider_would() {
    let provider =
        Provider::replying([Reply::calls([shell("true")]).thinking("Because."), Reply::say("Done.")]);
    World::new().provider(&provider, Api::Messages).run(&["--model", "anthropic/claude-fable-5"]).exits(0);
    let mut wide = std::io::Cursor::new(Vec::new());
    image::GrayImage::new(8001, 1).write_to(&mut wide, image::ImageFormat::Png).unwrap();
    let wide = turnhost::Image::from_bytes(wide.get_ref()).unwrap().base64;
    let good = provider.last().json();
    let (thinking, proposed) = (&good["messages"][1]["content"][0], &good["messages"][1]["content"][1]);
    let result = &good["messages"][2]["content"][0];
    for (place, value, problem) in [
        ("/messages/1/content/0/thinking", json!("Otherwise."), "has changed"),
        ("/system/0/text", json!("Another prompt."), "has changed"),
        ("/messages/1/content", json!([proposed]), "lost its reasoning"),
        ("/messages/1/content", json!([thinking, proposed, proposed]), "one id"),
        ("/messages/1/content/1/name", json!("a.b"), "bad tool name"),
        ("/messages/1/content/1/id", json!("call|1"), "bad id"),
        ("/messages/1/content/1/input", json!("{"), "JSON object"),
        ("/messages/2/content", json!([result, result]), "repeated"),
        ("/messages/2/content", json!("Go on."), "directly followed"),
        ("/messages/0/content/0/text", json!(" "), "blank"),
        ("/tools/0/input_schema", json!({ "type": "object", "anyOf": [] }), "top level"),
        ("/tools/0/input_schema/properties", json!({ "a": { "type": "array" } }), "missing items"),
        ("/tools/0/input_schema/properties", json!({ "ids[]": {} }), "property keys"),
        ("/thinking/type", json!("disabled"), "thinking.type"),
        ("/thinking/type", json!("enabled"), "thinking.type"),
        (
            "/messages/0/content",
            json!(["Look.", { "type": "image", "source": { "data": wide } }]),
            "dimensions",
        ),
    ] {
        let mut body = good.clone();
        *body.pointer_mut(place).unwrap() = value;
        let body = body.to_string();
        let mut socket = TcpStream::connect(provider.address()).unwrap();
        let head = "POST /v1/messages HTTP/1.1\r\nanthropic-version: 2023-06-01";
        write!(socket, "{head}\r\ncontent-length: {}\r\n\r\n{body}", body.len()).unwrap();
        assert_has(&BufReader::new(socket).lines().next().unwrap().unwrap(), "400");
        assert_has(&provider.take_refusals().concat(), problem);
    }
}

#[test]
fn an_image_that_the_provider_refuses_spoils_no_thread() {
    let provider = Provider::answering(|request| match (request.images().len(), request.results().len()) {
        (0, 0) => Reply::calls([call("read", json!({ "path": "a.png" }))]),
        (0, _) => Reply::say("Done."),
        _ => Reply::error(400, "invalid_request_error", "Could not process image"),
    });
    let world = World::new().provider(&provider, Api::Messages);
    fs::write(world.workspace().join("a.png"), b"\x89PNG\r\n\x1a\ncut off").unwrap();
    let ran = world.run(&[]).exits(0);
    assert_has(&ran.warnings()[0], "image");
    assert_has(provider.last().results()[0], "left out");
    world.cli(&["run", "--thread", &ran.thread(), "More"]).exits(0);
    assert_eq!(world.run(&["--attach", "a.png"]).exits(1).stopped()["error"]["code"], "provider_refused");
}
