//! A request as it was sent, and as a conversation that looks the same for every API.

use std::collections::BTreeMap;

use serde_json::Value;

use super::Api;

pub(super) const BYTES_PER_TOKEN: usize = 4;
const IMAGE_TOKENS: usize = 100;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Item {
    User(String),
    /// As a data URL.
    Image(String),
    Thought {
        text: String,
        signature: String,
    },
    Said(String),
    Call {
        id: String,
        tool: String,
        arguments: String,
    },
    Result {
        id: String,
        text: String,
    },
}

impl Item {
    pub fn text(&self) -> &str {
        match self {
            Self::User(text) | Self::Image(text) | Self::Said(text) => text,
            Self::Thought { text, .. } | Self::Result { text, .. } => text,
            Self::Call { arguments, .. } => arguments,
        }
    }

    pub fn is_models(&self) -> bool {
        matches!(self, Self::Thought { .. } | Self::Said(_) | Self::Call { .. })
    }

    pub(super) fn tokens(&self) -> u64 {
        let tokens = self.text().len().div_ceil(BYTES_PER_TOKEN) + 4;
        (if matches!(self, Self::Image(_)) { IMAGE_TOKENS } else { tokens }) as u64
    }
}

#[derive(Debug)]
pub struct Request {
    pub api: Api,
    pub path: String,
    /// By their names in lower case.
    pub headers: BTreeMap<String, String>,
    pub body: String,
    pub model: String,
    pub system: String,
    pub tools: Vec<String>,
    pub items: Vec<Item>,
    /// The tools in full.
    pub(super) definitions: String,
    /// The body without the conversation.
    pub(super) settings: Value,
}

impl Request {
    pub(super) fn parse(api: Api, path: &str, headers: BTreeMap<String, String>, body: String) -> Self {
        let mut json: Value = serde_json::from_str(&body).unwrap_or_default();
        let parts = ["messages", "input"].map(|key| json.get_mut(key).map(Value::take).unwrap_or_default());
        let name = |tool: &Value| string(&tool.get("function").unwrap_or(tool)["name"]);
        let mut request = Self {
            api,
            path: path.to_owned(),
            headers,
            body,
            model: path
                .split_once("/models/")
                .map_or_else(|| string(&json["model"]), |(_, name)| name.to_owned()),
            system: string(&json["instructions"]) + &string(&json["system"][0]["text"]),
            tools: list(&json["tools"]).iter().map(name).collect(),
            items: Vec::new(),
            definitions: json["tools"].to_string(),
            settings: json,
        };
        parts.iter().flat_map(list).for_each(|part| request.take(part, false));
        request
    }

    /// Takes a message, an item or a block. The three APIs' shapes do not collide.
    fn take(&mut self, part: &Value, is_models: bool) {
        let field = |name: &str| string(&part[name]);
        let item = match (part["role"].as_str(), part["type"].as_str().unwrap_or_default()) {
            (Some("system"), _) => return self.system = field("content"),
            (Some("tool"), _) => return self.take_result(field("tool_call_id"), &part["content"]),
            (Some(role), _) => return self.take_message(part, role == "assistant"),
            (_, "tool_result") => return self.take_result(field("tool_use_id"), &part["content"]),
            (_, "function_call_output") => return self.take_result(field("call_id"), &part["output"]),
            (_, "thinking") => Item::Thought {
                text: field("thinking") + &string(&part["thinking"][0]["text"]),
                signature: field("signature"),
            },
            (_, "reasoning") => Item::Thought {
                text: string(&part["summary"][0]["text"]),
                signature: field("encrypted_content"),
            },
            (_, "tool_use") => {
                Item::Call { id: field("id"), tool: field("name"), arguments: part["input"].to_string() }
            }
            (_, "function_call") => {
                Item::Call { id: field("call_id"), tool: field("name"), arguments: field("arguments") }
            }
            (_, "function") => Item::Call {
                id: field("id"),
                tool: string(&part["function"]["name"]),
                arguments: string(&part["function"]["arguments"]),
            },
            (_, "image_url") => Item::Image(string(&part["image_url"]["url"])),
            (_, "input_image") => Item::Image(field("image_url")),
            (_, "image") => {
                let [kind, data] = ["media_type", "data"].map(|name| string(&part["source"][name]));
                Item::Image(format!("data:{kind};base64,{data}"))
            }
            _ if is_models => Item::Said(string(part.get("text").unwrap_or(part))),
            _ => Item::User(string(part.get("text").unwrap_or(part))),
        };
        self.items.push(item);
    }

    fn take_message(&mut self, message: &Value, is_models: bool) {
        if let Some(text) = message["reasoning_content"].as_str().filter(|text| !text.is_empty()) {
            self.items.push(Item::Thought { text: text.to_owned(), signature: String::new() });
        }
        let (before, content) = (self.items.len(), &message["content"]);
        let parts = content.is_string().then_some(content).into_iter().chain(list(content));
        parts.chain(list(&message["tool_calls"])).for_each(|part| self.take(part, is_models));
        // A message with nothing in it is as bad as a blank block.
        if self.items.len() == before {
            self.take(&Value::Null, is_models);
        }
    }

    fn take_result(&mut self, id: String, content: &Value) {
        let texts = list(content).iter().map(|part| &part["text"]).chain([content]);
        self.items.push(Item::Result { id, text: texts.map(string).collect() });
        list(content).iter().filter(|part| part["text"].is_null()).for_each(|image| self.take(image, false));
    }

    pub fn json(&self) -> Value {
        serde_json::from_str(&self.body).unwrap()
    }

    pub(super) fn is_for_mistral(&self) -> bool {
        self.model.starts_with("magistral-")
    }

    pub(super) fn is_for_azure(&self) -> bool {
        self.path.starts_with("/openai/v1/")
    }

    pub fn is_summary(&self) -> bool {
        self.system.starts_with("You summarise")
    }

    /// The provider's own count.
    pub fn tokens(&self) -> u64 {
        self.fixed_tokens() + self.items.iter().map(Item::tokens).sum::<u64>()
    }

    pub(super) fn fixed_tokens(&self) -> u64 {
        ((self.system.len() + self.definitions.len()) / BYTES_PER_TOKEN) as u64
    }

    /// What came in the user's role, which includes the host's notes and summaries.
    pub fn user_texts(&self) -> Vec<&str> {
        self.texts(|item| matches!(item, Item::User(_)))
    }

    pub fn results(&self) -> Vec<&str> {
        self.texts(|item| matches!(item, Item::Result { .. }))
    }

    pub fn thoughts(&self) -> Vec<&str> {
        self.texts(|item| matches!(item, Item::Thought { .. }))
    }

    pub fn images(&self) -> Vec<&str> {
        self.texts(|item| matches!(item, Item::Image(_)))
    }

    fn texts(&self, is_wanted: impl Fn(&Item) -> bool) -> Vec<&str> {
        self.items.iter().filter(|item| is_wanted(item)).map(Item::text).collect()
    }

    /// Whether this repeats `earlier` byte for byte, apart from cache markers, and at most adds to its end.
    pub fn extends(&self, earlier: &Self) -> bool {
        let plain = |request: &Self| request.body.replace(r#","cache_control":{"type":"ephemeral"}"#, "");
        plain(self).starts_with(plain(earlier).trim_end_matches([']', '}']))
    }
}

fn string(value: &Value) -> String {
    value.as_str().unwrap_or_default().to_owned()
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}
