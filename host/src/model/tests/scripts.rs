//! The scripted model.

use std::{process::Command, time::Duration};

use super::*;
use crate::model::{FailureKind, scripted};

#[tokio::test]
async fn replies_are_chosen_by_step_in_either_format() {
    let first = r#"{"repeat": 2, "calls": [{"tool": "f", "arguments": {"n": "{step}"}}, {"tool": "g", "arguments": "{cut"}]}"#;
    let last = r#"{"text": "Done at {step}."}"#;
    for script in [format!("\u{feff}{first}\r\n\r\n{last}\r\n"), format!("[{first},\n{last}]")] {
        let (model, mut conversation) = (scripted("script/s", &script).unwrap(), Conversation::new("Go."));
        conversation.step = 1;
        assert_eq!(calls(&conversation.ask(&*model).await.unwrap()), [("f", r#"{"n":"1"}"#), ("g", "{cut")]);
        conversation.step = 2;
        assert_eq!(conversation.ask(&*model).await.unwrap().text, "Done at 2.");
        conversation.step = 3;
        assert!(conversation.ask(&*model).await.unwrap_err().message.contains("has run out"));
        let summary = ModelRequest { summary: true, ..conversation.request() };
        assert!(model.complete(summary, &mut |_| {}).await.unwrap().text.contains("scripted"));
    }
}

#[test]
fn a_bad_script_is_refused_with_its_line() {
    for bad in [r#"{"txet": ""}"#, r#"{"repeat": 0}"#, "{\"text\": oops}", "\"text\""] {
        let error = scripted("script/s", &format!("{{}}\n\n{bad}")).err().unwrap();
        assert!(error.message.contains("line 3"), "{error}");
    }
    assert!(scripted("script/s", " ").err().unwrap().message.contains("no replies"));
}

#[test]
fn a_scripts_name_opens_it_from_any_folder() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "{}").unwrap();
    let up = "../".repeat(std::env::current_dir().unwrap().components().count());
    let info = open(&format!("script/{up}{}", file.path().display()), "", &[]).unwrap().info();
    assert!(info.scripted && info.name.starts_with("script//"), "{info:?}");
    assert_eq!(open(&info.name, "", &[]).unwrap().info().name, info.name);
}

#[tokio::test]
async fn an_error_with_times_passes() {
    let script = r#"{"text": "Done.", "error": {"kind": "transient", "retry_after_ms": 5, "times": 2}}"#;
    let (model, mut conversation) = (scripted("script/s", script).unwrap(), Conversation::new("Go."));
    for _ in 0..2 {
        let kind = conversation.ask(&*model).await.unwrap_err().kind;
        assert_eq!(kind, FailureKind::Transient { retry_after: Some(Duration::from_millis(5)) });
    }
    assert_eq!(conversation.ask(&*model).await.unwrap().text, "Done.");
}

#[tokio::test]
async fn the_demo_claims_success_only_when_its_program_passes() {
    for edits_land in [true, false] {
        let (model, mut conversation) = (open("script/demo", "", &[]).unwrap(), Conversation::new("Go."));
        let (mut program, mut passed) = (String::new(), Vec::new());
        let last = loop {
            let reply = conversation.ask(&*model).await.unwrap();
            let Some(call) = reply.calls.first() else { break reply.text };
            let arguments: BTreeMap<String, String> = serde_json::from_str(&call.arguments).unwrap();
            let mut output = Vec::new();
            match call.tool.as_str() {
                "write" => program = arguments["content"].clone(),
                "edit" if edits_land => program = program.replace(&arguments["old"], &arguments["new"]),
                "shell" => {
                    let ran = Command::new("sh").args(["-c", &program]).output().unwrap();
                    passed.push(ran.status.success());
                    output = ran.stdout;
                }
                _ => {}
            }
            conversation.settle(reply, ToolStatus::Ok, &String::from_utf8(output).unwrap());
        };
        assert_eq!((passed, last.contains("now passes")), (vec![false, edits_land], edits_land));
        assert!(last.contains("scripted"));
    }
}
