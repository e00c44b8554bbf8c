//! A workspace's history: `diff`, `undo`, forks with files, failover, receipts, limits and `gc`. The models are scripts.

mod capture;
mod cluster;
mod failover;
mod forks;
mod property;
mod storage;
mod undoing;

use std::{
    collections::BTreeMap,
    fs,
    os::unix::{ffi::OsStringExt, fs::PermissionsExt},
    path::{Path, PathBuf},
};

use serde_json::{Value, json};

use crate::support::*;

#[derive(Clone, Debug, PartialEq)]
enum Node {
    Folder(u32),
    File(u32, Vec<u8>),
    Link(Vec<u8>),
}

/// All that is in a folder, read with none of turnhost's code.
fn tree(root: &Path) -> BTreeMap<PathBuf, Node> {
    let (mut nodes, mut folders) = (BTreeMap::new(), vec![root.to_owned()]);
    while let Some(folder) = folders.pop() {
        for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
            let metadata = path.symlink_metadata().unwrap();
            let mode = metadata.permissions().mode() & 0o777;
            let node = if metadata.is_dir() {
                folders.push(path.clone());
                Node::Folder(mode)
            } else if metadata.is_symlink() {
                Node::Link(path.read_link().unwrap().into_os_string().into_vec())
            } else {
                Node::File(mode, fs::read(&path).unwrap())
            };
            nodes.insert(path.strip_prefix(root).unwrap().to_owned(), node);
        }
    }
    nodes
}

/// A script with one command in each step.
fn steps(commands: &[&str]) -> Vec<Value> {
    commands.iter().map(|command| calls([shell(command)])).chain([say("Done.")]).collect()
}

/// Such as `added a.txt`.
fn listed(files: &Value) -> Vec<String> {
    let files = files.as_array().into_iter().flatten();
    files.map(|file| format!("{} {}", text(&file["change"]), text(&file["path"]))).collect()
}

/// What each `files.changed` event says, such as `2: added a.txt`.
fn changes(ran: &Ran) -> Vec<String> {
    let line = |event: &Value| format!("{}: {}", event["step"], listed(&event["files"]).join(", "));
    ran.all("files.changed").iter().map(line).collect()
}

impl World {
    #[track_caller]
    fn undo(&self, run: &str, flags: &[&str]) -> Value {
        self.cli(&[&["undo", "--json", run], flags].concat()).exits(0).events().remove(0)
    }

    #[track_caller]
    fn diff(&self, run: &str, flags: &[&str]) -> String {
        self.cli(&[&["diff", run], flags].concat()).exits(0).stdout
    }

    /// One value from the SQLite store.
    fn query<T: rusqlite::types::FromSql>(&self, query: &str) -> T {
        rusqlite::Connection::open(self.store()).unwrap().query_one(query, [], |row| row.get(0)).unwrap()
    }

    fn blob_bytes(&self) -> i64 {
        self.query("SELECT coalesce(sum(length(data)), 0) FROM blobs")
    }
}

fn workspace_of(ran: &Ran) -> PathBuf {
    text(&ran.events()[0]["workspace"]).into()
}
