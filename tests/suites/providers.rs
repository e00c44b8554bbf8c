//! The three APIs through the binary, against a provider that refuses what a real one would.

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
