//! A loop with every grant. Like a framework, it keeps no checkpoint, and runs from the top whenever it is started.

use std::collections::VecDeque;

use serde_json::json;
use turnhost_wire::{
    Answer, Claim, Content, Generate, Hello, HostFrame, List, Message, Meta, RefusalCode, Text, WorkerFrame,
    feature,
};
use turnhost_worker::Loop;

use super::fixtures::{GATED, PROMPT, SECRET};

const ID: u32 = 1;

#[derive(Default)]
pub(super) struct GrantedLoop {
    /// The stored keys that it has yet to ask for again.
    stored_keys: Option<VecDeque<Text>>,
    /// How many replies it has had. Its keys and its system text say so.
    step: u32,
    messages: Vec<Message>,
    /// The messages that it has asked to read.
    reading: Vec<Meta>,
    has_unread: bool,
    /// Whether it has yet to propose this step's call of its own.
    proposes: bool,
    /// Whether the calls that are being settled are outside its conversation.
    ignores_results: bool,
}

impl Loop for GrantedLoop {
    fn hello(&self) -> Hello {
        let features = [feature::DESCRIBE, feature::PROMPTS, feature::TOOLS, feature::CALLS];
        Hello {
            name: "granted".into(),
            version: "1".into(),
            checkpoint_schema: Text::default(),
            features: features.into_iter().map(Text::from).collect(),
        }
    }

    fn handle(&mut self, frame: HostFrame) -> Vec<WorkerFrame> {
        vec![match frame {
            HostFrame::Start(start) => {
                self.has_unread = start.unread > 0;
                self.ignores_results = true;
                self.messages.push(Message::User { text: PROMPT.into(), images: List::default() });
                WorkerFrame::Tools { id: ID, calls: start.open_calls }
            }
            HostFrame::Reply { answer, .. } => self.on_answer(answer),
            HostFrame::Input { .. } => {
                self.has_unread = true;
                return Vec::new();
            }
            _ => finish(Claim::Cancelled),
        }]
    }
}

impl GrantedLoop {
    fn on_answer(&mut self, answer: Answer) -> WorkerFrame {
        match answer {
            Answer::Tools { waiting, .. } if !waiting.is_empty() => finish(Claim::Parked),
            Answer::Tools { .. } if std::mem::take(&mut self.ignores_results) => self.next(),
            Answer::Tools { results: messages, .. } | Answer::Receive { messages } => self.read(messages.0),
            Answer::Describe(description) => {
                self.stored_keys = Some(description.keys.0.into());
                self.next()
            }
            Answer::Generate { message, .. } => {
                self.step += 1;
                self.proposes = self.step.is_multiple_of(2);
                self.read(vec![message])
            }
            Answer::Resolve { messages } => self.on_contents(messages.0),
            Answer::Call { message } => {
                self.ignores_results = true;
                WorkerFrame::Tools { id: ID, calls: message.calls.iter().map(|it| it.call.clone()).collect() }
            }
            Answer::Conclude { .. } => finish(Claim::Completed),
            Answer::Refused(refusal) => match refusal.code {
                RefusalCode::ContextOverflow => self.next(),
                RefusalCode::Parked => finish(Claim::Parked),
                RefusalCode::Failed => finish(Claim::Failed),
                _ => panic!("a good request is refused: {refusal:?}"),
            },
            other => panic!("nothing asked for {other:?}"),
        }
    }

    fn read(&mut self, messages: Vec<Meta>) -> WorkerFrame {
        self.reading = messages;
        WorkerFrame::Resolve { id: ID, messages: self.reading.iter().map(Meta::handle).collect() }
    }

    fn on_contents(&mut self, contents: Vec<Content>) -> WorkerFrame {
        for (meta, Content { text, images, calls, .. }) in self.reading.drain(..).zip(contents) {
            self.messages.push(match meta.result {
                Some(result) => Message::Tool { call: result.call, text, images, failed: false },
                None if meta.role == turnhost_wire::Role::Assistant => Message::Assistant { text, calls },
                None => Message::User { text, images },
            });
        }
        let Some(Message::Assistant { calls, .. }) = self.messages.last().cloned() else {
            return self.next();
        };
        // The model's name for a tool that the host lacks stands for a tool of the loop's.
        let (own, hosts): (Vec<_>, Vec<_>) = calls.0.into_iter().partition(|call| &*call.tool == SECRET);
        self.messages.extend(own.into_iter().map(|call| Message::Tool {
            call: call.call,
            text: call.arguments,
            images: List::default(),
            failed: false,
        }));
        if hosts.is_empty() {
            return self.next();
        }
        WorkerFrame::Tools { id: ID, calls: hosts.into_iter().map(|call| call.call).collect() }
    }

    fn next(&mut self) -> WorkerFrame {
        let Some(stored_keys) = &mut self.stored_keys else { return WorkerFrame::Describe { id: ID } };
        let key = |kind: &str| Text(format!("{kind} {} {}", self.step, self.messages.len()));
        if std::mem::take(&mut self.proposes) {
            let arguments = json!({ "text": self.step }).to_string().into();
            return WorkerFrame::Call { id: ID, key: key("call"), tool: GATED.into(), arguments };
        }
        let is_caught_up = stored_keys.is_empty();
        if stored_keys.pop_front_if(|stored| *stored == key("input")).is_some()
            || is_caught_up && std::mem::take(&mut self.has_unread)
        {
            return WorkerFrame::Receive { id: ID, key: key("input") };
        }
        if let Some(Message::Assistant { .. }) = self.messages.last() {
            assert!(is_caught_up, "a stored key is never asked for again");
            // Only a list fits the output schema, which some runs have.
            let answer = if self.step.is_multiple_of(2) { json!([SECRET, self.step]) } else { json!(SECRET) };
            return WorkerFrame::Conclude { id: ID, text: answer.to_string().into() };
        }
        assert!(
            stored_keys.pop_front().is_none_or(|stored| stored == key("reply")),
            "the loop takes another path"
        );
        WorkerFrame::Generate(Box::new(Generate {
            id: ID,
            key: key("reply"),
            system: Some(self.step.to_string().into()),
            messages: List(self.messages.clone()),
            ..Generate::default()
        }))
    }
}

fn finish(claim: Claim) -> WorkerFrame {
    WorkerFrame::Finish { claim, reason: None }
}
