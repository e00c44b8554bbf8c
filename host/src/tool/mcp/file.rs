//! An `.mcp.json`, in which other clients keep their servers.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use serde_json::{Map, Value};
use sha2::{Digest, Sha256};
use turnhost_contracts::{Error, ErrorCode};

use super::{McpSettings, expand::OPENING};
use crate::{paths, server_name, text};

const FILE_BYTES_MAX: u64 = 1024 * 1024;
/// How other clients' settings name the project's folder.
const PROJECT_REFERENCES: [&str; 3] =
    ["${workspaceFolder}", "${CLAUDE_PROJECT_DIR}", "${CLAUDE_PROJECT_DIR:-.}"];

/// The file that the setting `mcp_file` names, as it was when the host started.
pub(crate) struct McpFile {
    path: PathBuf,
    digest: String,
    is_pinned: bool,
    /// It stops only runs, so that they can still be listed and cancelled.
    refusal: Option<Error>,
    pub(crate) servers: BTreeMap<String, McpSettings>,
    pub(crate) warnings: Vec<String>,
}

impl McpFile {
    /// `pin` is the SHA-256 that the file must have, in lower-case hex.
    pub(crate) fn load(path: PathBuf, pin: Option<&str>) -> Self {
        let mut file = Self {
            path,
            digest: String::new(),
            is_pinned: pin.is_some(),
            refusal: None,
            servers: BTreeMap::new(),
            warnings: Vec::new(),
        };
        if let Err(problem) = file.read(pin) {
            file.servers.clear();
            file.refusal = Some(file.error(&problem));
        }
        file
    }

    /// Fails if the file's servers could not be loaded.
    pub(crate) fn check(&self) -> Result<(), Error> {
        self.refusal.clone().map_or(Ok(()), Err)
    }

    /// Refuses to let a sandbox write in the real path `folder`, if it could then choose what the host runs.
    pub(crate) fn check_writable(&self, folder: &Path) -> Result<(), Error> {
        if self.is_pinned || paths::is_fixed(&self.path, &[folder.to_owned()]) {
            return Ok(());
        }
        self.check()?;
        Err(self.error(&format!(
            "a sandbox can change it through {}, and its servers run unsandboxed; read it, and then pin it with \
             mcp_file_sha256 = \"{}\"",
            folder.display(),
            self.digest
        )))
    }

    fn error(&self, problem: &str) -> Error {
        Error::new(ErrorCode::InvalidSettings, format!("mcp_file {}: {problem}", self.path.display()))
    }

    fn read(&mut self, pin: Option<&str>) -> Result<(), String> {
        let unreadable = |error| format!("cannot read it: {error}");
        let found = fs::metadata(&self.path).map_err(unreadable)?;
        if !found.is_file() || found.len() > FILE_BYTES_MAX {
            return Err("it must be a regular file of up to 1 MiB".to_owned());
        }
        let bytes = paths::read_start(&self.path, FILE_BYTES_MAX).map_err(unreadable)?;
        if bytes.is_empty() {
            return Err("it is empty, or this user may not read it".to_owned());
        }
        self.digest = hex::encode(Sha256::digest(&bytes));
        if pin.is_some_and(|pin| pin != self.digest) {
            return Err(format!(
                "it has changed since it was pinned, and its servers run unsandboxed; restore it, or read it and \
                 then set mcp_file_sha256 = \"{}\"",
                self.digest
            ));
        }
        let (text, true) = text::decode(&bytes) else {
            return Err("its encoding is unknown; save it as UTF-8".to_owned());
        };
        let json: Value = serde_json::from_str(&text)
            .map_err(|error| format!("it is not JSON, which has no comments or trailing commas: {error}"))?;
        let entries = json.get("mcpServers").or(json.get("servers")).and_then(Value::as_object);
        for (given, entry) in entries.ok_or("it has no object \"mcpServers\"")? {
            self.add(given, entry).map_err(|problem| format!("in the server {given:.64?}, {problem}"))?;
        }
        Ok(())
    }

    fn add(&mut self, given: &str, entry: &Value) -> Result<(), String> {
        let fields = entry.as_object().ok_or("expected an object")?;
        if entry["disabled"] == true || entry["enabled"] == false {
            return Ok(());
        }
        let name = server_name::sanitise(given);
        let mut table = Map::new();
        for (key, value) in fields.iter().filter(|(_, value)| !is_empty(value)) {
            let (key, value) = match (key.as_str(), value.as_str(), value.as_f64()) {
                ("disabled" | "enabled" | "description", ..) => continue,
                ("type" | "transport", Some("sse"), _) => ("transport", value.clone()),
                ("type" | "transport", Some("stdio" | "http" | "streamable-http" | "streamableHttp"), _) => {
                    continue;
                }
                ("type" | "transport", ..) => return Err(format!("{key} must be stdio, http or sse")),
                ("timeout", _, Some(milliseconds @ 1000.0..)) => ("timeout", (milliseconds / 1000.0).into()),
                ("url" | "serverUrl" | "httpUrl", ..) => ("url", value.clone()),
                (key @ ("command" | "cwd" | "args" | "env" | "headers"), ..) => {
                    (key, self.convert(key, value))
                }
                _ => {
                    let path = self.path.display();
                    self.warnings
                        .push(format!("mcp_file {path}: {key:.64?} of the server {name} is ignored"));
                    continue;
                }
            };
            table.insert(key.to_owned(), value);
        }
        let server = McpSettings::from_file(&name, table, &self.path)?;
        match self.servers.insert(name.clone(), server) {
            Some(_) => Err(format!("the name would be {name}, as another's is; rename one")),
            None => Ok(()),
        }
    }

    /// Makes every value a text, and paths absolute: unlike other clients, the host starts no server in the project.
    fn convert(&self, key: &str, value: &Value) -> Value {
        let text = match value {
            Value::Array(items) => return items.iter().map(|item| self.convert(key, item)).collect(),
            Value::Object(fields) => {
                return fields.iter().map(|(name, value)| (name.clone(), self.convert(key, value))).collect();
            }
            Value::Null => return Value::Null,
            Value::String(text) => text.clone(),
            other => other.to_string(),
        };
        let project = self.project();
        let text =
            PROJECT_REFERENCES.iter().fold(text, |text, name| text.replace(name, &project.to_string_lossy()));
        let (flag, path) = match text.find('=').filter(|_| key == "args" && text.starts_with('-')) {
            Some(at) => text.split_at(at + 1),
            None => ("", text.as_str()),
        };
        let is_path = match key {
            "headers" => false,
            "command" | "cwd" => {
                (key == "cwd" || path.contains('/')) && !path.starts_with(OPENING) && !path.starts_with('{')
            }
            _ => matches!(path.split('/').next(), Some("." | "..")),
        };
        if !is_path {
            return text.into();
        }
        // It may be a shell's script, in which more words follow.
        let (path, rest) = path.split_at(path.find(char::is_whitespace).unwrap_or(path.len()));
        format!("{flag}{}{rest}", project.join(path).components().collect::<PathBuf>().display()).into()
    }

    fn project(&self) -> &Path {
        let is_editors = |folder: &&Path| folder.ends_with(".vscode") || folder.ends_with(".cursor");
        self.path.ancestors().skip(1).find(|folder| !is_editors(folder)).unwrap_or(&self.path)
    }
}

fn is_empty(value: &Value) -> bool {
    value.is_null()
        || value.as_array().is_some_and(Vec::is_empty)
        || value.as_object().is_some_and(Map::is_empty)
}
