//! Runs in other programs' formats.

use std::fs;

use serde_json::{Value, json};

use crate::support::*;

fn export(world: &World, run: &str, format: &str) -> Value {
    world.cli(&["export", run, "--format", format]).exits(0).events().remove(0)
}

fn column(list: &Value, pointer: &str) -> Vec<Value> {
    list.as_array().unwrap().iter().map(|item| item.pointer(pointer).cloned().unwrap_or_default()).collect()
}

fn two_calls() -> World {
    let mut first = calls([write("a", "1"), shell("cat a")]);
    first["usage"] = json!({ "input_tokens": 10, "cached_tokens": 4, "output_tokens": 2 });
    let last =
        json!({ "text": "Done.", "reasoning": "Hm.", "usage": { "input_tokens": 20, "output_tokens": 3 } });
    World::new().script([first, last])
}

#[test]
fn a_trajectory_has_each_call_with_its_result_and_only_known_metrics() {
    let world = two_calls();
    let trajectory = export(&world, &world.run(&[]).exits(0).id(), "ATIF");
    let steps = &trajectory["steps"];
    assert_eq!(column(steps, "/source"), ["system", "user", "agent", "agent"]);
    let results = &steps[2]["observation"]["results"];
    assert_eq!(column(results, "/source_call_id"), column(&steps[2]["tool_calls"], "/tool_call_id"));
    assert_eq!(results[1]["content"], "1");
    assert_eq!(steps[3]["metrics"], json!({ "prompt_tokens": 20, "completion_tokens": 3 }));
    assert_eq!(steps[3]["reasoning_content"], "Hm.");
    assert_eq!(trajectory["final_metrics"]["total_prompt_tokens"], 30);
    assert_eq!(trajectory["agent"]["extra"]["scripted"], true);
}

#[test]
fn earlier_turns_are_context_and_later_ones_are_left_out() {
    let world = two_calls();
    let first = world.run(&[]).exits(0);
    let second = export(&world, &world.run(&["--thread", &first.thread()]).exits(0).id(), "atif");
    let copied =
        column(&second["steps"], "/is_copied_context").iter().map(|it| it == true).collect::<Vec<_>>();
    assert_eq!(copied, [false, true, true, true, false, false, false]);
    assert_eq!(second["final_metrics"]["total_prompt_tokens"], 30);
    assert_eq!(column(&export(&world, &first.id(), "atif")["steps"], "/step_id"), [1, 2, 3, 4]);
}

#[test]
fn a_transcript_gives_arguments_under_both_names() {
    let world = two_calls();
    let run = world.run(&[]).exits(0).id();
    let transcript = export(&world, &run, "pinchbench");
    let roles = ["user", "assistant", "toolResult", "toolResult", "assistant"];
    assert_eq!(column(&transcript, "/message/role"), roles);
    let call = &transcript[1]["message"]["content"][1];
    assert_eq!([&call["type"], &call["name"]], ["toolCall", "shell"]);
    assert_eq!([&call["arguments"]["command"], &call["params"]["command"]], ["cat a", "cat a"]);
    world.cli(&["export", &run, "--format", "atfi"]).refused(&["did you mean atif"]);
}

#[test]
#[ignore = "needs TEST_CHECKERS_PYTHON, which tests/run sets"]
fn harbor_accepts_parallel_calls_a_park_a_compaction_and_a_cancel() {
    let validate = |world: &World, run: &str, expected: &str| {
        let trajectory = export(world, run, "atif").to_string();
        assert_has(&trajectory, expected);
        fs::write(world.workspace().join("trajectory.json"), trajectory).unwrap();
        world.validate_trajectory("trajectory.json").exits(0);
    };

    let world = two_calls();
    let run = world.run(&["--ask", "shell"]).exits(3).id();
    validate(&world, &run, r#""status":"parked""#);
    world.cli(&["steer", &run, "Hurry."]).exits(0);
    world.cli(&["approve", &run]).exits(0);
    world.resume(&run, &[]).exits(0);
    validate(&world, &run, "approval.decided");
    // The validator does look inside: it refuses a result that answers no call.
    let spoilt = world.read("trajectory.json").replace(r#""source_call_id":""#, r#""source_call_id":"x"#);
    fs::write(world.workspace().join("trajectory.json"), spoilt).unwrap();
    world.validate_trajectory("trajectory.json").exits(1);

    let mut long = calls([shell("seq {step} 1500")]);
    long["repeat"] = 12.into();
    let world = World::new().env("TURNHOST_CONTEXT_TOKENS", "12000").script([long, say("Done.")]);
    validate(&world, &world.run(&[]).exits(0).id(), r#""compaction":"#);

    let world = World::new().script([calls([shell("sleep 600"), shell("true")])]);
    let mut live = world.start(&[]);
    live.until("tool.started");
    world.cli(&["cancel", &live.id()]).exits(0);
    validate(&world, &live.finish().exits(4).id(), r#""status":"cancelled""#);
}
