//! Each example goes through a park, a killed host and a follow-up. The mock has each reply once, and no more.

use serde_json::json;

use super::*;

#[test]
#[ignore = "needs TEST_SDK_PYTHON"]
fn the_agents_sdk_hands_off_behind_a_guardrail_and_uses_an_agent_as_a_tool() {
    let verdict = |is_so: bool| Reply::say(&json!({ "is_about_software": is_so }).to_string());
    let provider = Provider::replying([
        verdict(true),
        calling("transfer_to_engineer", json!({})).thinking("A change."),
        calling("review", json!({ "input": "Append to the log." })).saying("First a review."),
        Reply::say("The log may grow."),
        Reply::calls([shell(ASKED)]).thinking("Now the work."),
        Reply::calls([shell(ENDLESS)]),
        Reply::say("Fixed."),
        verdict(true),
        Reply::say("Two lines."),
        verdict(false),
    ]);
    let world = example("openai-agents", &provider, Api::Responses);
    assert_eq!(across_a_park_and_a_kill(&world).stopped()["reply"], "Fixed.");

    let requests = provider.requests();
    assert_eq!(requests.len(), 7);
    let (screener, triage, reviewer, engineer) = (&requests[0], &requests[1], &requests[3], &requests[6]);
    assert_eq!(screener.system, "Decide whether the request is about software.");
    assert_has(&screener.json()["text"]["format"].to_string(), "is_about_software");
    assert!(triage.system.starts_with("Answer questions") && engineer.system.starts_with("Have your plan"));
    assert_eq!((reviewer.user_texts(), reviewer.tools.len()), (vec!["Append to the log."], 0));
    assert_eq!(engineer.results()[1], "The log may grow.");
    assert_eq!(engineer.thoughts(), ["Now the work."], "the first was signed under the other agent's prompt");

    assert_eq!(follow_up(&world, "What is in it?"), "Two lines.");
    assert_eq!(provider.last().user_texts(), ["Do the task.", "What is in it?"]);
    assert_has(&provider.last().body, "Fixed.");
    assert_has(&world.cli(&["run", "A poem."]).exits(1).stderr, "InputGuardrailTripwireTriggered");
    assert_eq!(provider.count(), 10, "the agent is not asked before its guardrail has passed");
}

#[test]
#[ignore = "needs TEST_SDK_PYTHON"]
fn langgraph_keeps_its_todos_and_summarises() {
    let todos = |status: &str| json!({ "todos": [{ "content": "Append to the log", "status": status }] });
    let mut steps = vec![
        calling("write_todos", todos("in_progress")),
        calling("write_todos", todos("pending")),
        calling("write_todos", todos("in_progress")),
        Reply::calls([shell(ASKED)]),
        Reply::calls([shell(ENDLESS)]),
        Reply::say("Fixed."),
        Reply::say("Two lines."),
    ]
    .into_iter();
    let mut summaries = 0;
    let provider = Provider::answering(move |request| {
        summaries += usize::from(request.tools.is_empty());
        if request.tools.is_empty() {
            Reply::say(&format!("Summary {summaries}."))
        } else {
            steps.next().unwrap()
        }
    });
    let world = example("langgraph", &provider, Api::Chat);
    assert_eq!(across_a_park_and_a_kill(&world).stopped()["reply"], "Fixed.");

    let requests = provider.requests();
    let is_summary: Vec<_> = requests.iter().map(|request| request.tools.is_empty()).collect();
    assert_eq!(is_summary, [false, false, false, true, false, false, true, false]);
    assert!(requests[0].system.starts_with("Plan the work") && requests[0].system.contains("write_todos"));
    assert_has(requests[1].results()[0], "Append to the log");
    assert_has(requests[5].user_texts()[0], "Summary 1.");
    assert_has(requests[7].user_texts()[0], "Summary 2.");

    assert_eq!(follow_up(&world, "What is in it?"), "Two lines.");
    assert_has(&provider.last().body, "What is in it?");
    assert_has(&provider.last().body, "Fixed.");
}

#[test]
#[ignore = "needs TEST_SDK_PYTHON"]
fn pydantic_ai_ends_on_its_output_tool_and_retries_a_wrong_one() {
    let report =
        |files: Value| calling("final_result", json!({ "summary": "Fixed.", "files_changed": files }));
    let provider = Provider::replying([
        Reply::calls([call("owner", json!({ "path": "log" })), shell(ASKED)]),
        Reply::calls([shell(ENDLESS)]),
        report(json!("many")),
        report(json!(1)),
        report(json!(0)),
    ]);
    let world = example("pydantic-ai", &provider, Api::Chat);
    let ran = across_a_park_and_a_kill(&world);
    assert_eq!(
        json_lines(text(&ran.stopped()["reply"])),
        [json!({ "summary": "Fixed.", "files_changed": 1 })]
    );

    let last = provider.last();
    assert_eq!(
        (provider.count(), last.results()[0], &last.json()["tool_choice"]),
        (4, "platform", &json!("required"))
    );
    assert_has(last.results()[3], "files_changed");

    assert_has(&follow_up(&world, "And now?"), r#""files_changed": 0"#);
    assert!(provider.last().system.starts_with("Do the task in the workspace"));
    assert_eq!(provider.last().user_texts(), ["Do the task.", "And now?"]);
}

#[test]
#[ignore = "needs TEST_SDK_PYTHON"]
fn mini_swe_agent_acts_on_commands_that_it_parses_from_text() {
    let action =
        |command: &str| Reply::say(&format!("THOUGHT: Go on.\n```mswea_bash_command\n{command}\n```"));
    let submit = |words| action(&format!("echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT; echo {words}"));
    let provider = Provider::replying([
        Reply::say("I forget the format."),
        action(ASKED),
        action(ENDLESS),
        action("echo broken; exit 7"),
        submit("Fixed."),
        submit("Two lines."),
    ]);
    let world = example("mini-swe-agent", &provider, Api::Messages);
    assert_eq!(across_a_park_and_a_kill(&world).stopped()["reply"], "Fixed.");

    let last = provider.last();
    assert_eq!((provider.count(), last.tools.len()), (5, 0));
    assert_has(&last.system, "exactly ONE bash code block");
    let said = last.user_texts().concat();
    for part in [
        "solve this issue: Do the task.",
        "Format error",
        "<returncode>7</returncode>\n<output>\nbroken\n</output>",
    ] {
        assert_has(&said, part);
    }

    assert_eq!(follow_up(&world, "What is in it?"), "Two lines.");
    assert_has(provider.last().user_texts()[0], "You: Fixed.\n</earlier_conversation>\n\nWhat is in it?");
}
