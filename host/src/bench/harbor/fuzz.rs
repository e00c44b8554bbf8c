//! Fuzzes the files of a task, and its verifier's reward.

use std::fs;

use super::{CONFIG, INSTRUCTION, TEST, compose, read, reward};
use crate::fuzz::Parser;

/// An input is `task.toml`, the instruction and the Compose file, with a NUL between them.
pub(in crate::bench) const TASKS: Parser = Parser {
    seeds: &[
        b"[environment]\ndocker_image = 'a'\nnetwork_mode = 'allowlist'\nallowed_hosts = ['a.example', '::1']\n\
          healthcheck = { command = 'true', retries = 2 }\n[agent]\nuser = 1\ntimeout_sec = 9.5\n\0# canary\n\nGo",
        b"[environment]\ndocker_image = 'a'\nnetwork_mode = 'allowlist'\nallowed_hosts = ['127.0.0.1', 'localhost']\0Go",
        b"steps = []\n[environment]\ndocker_image = 'a'\nenv = { A = '${B:-c}' }\n\0Go\0\
          services:\n  main:\n    network_mode: none\n    build: { context: ., network: none }\n",
    ],
    check: tasks,
};

/// A task cannot allow itself the host's own addresses.
fn tasks(bytes: &[u8]) {
    let folder = tempfile::tempdir().unwrap();
    let given = [CONFIG, INSTRUCTION, compose::FILE].into_iter().zip(bytes.split(|byte| *byte == 0));
    for (name, content) in given.chain([(TEST, &b"true"[..])]) {
        let path = folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }
    if let Some(task) = read(folder.path(), "own").ok().and_then(|task| task.harbor) {
        _ = task.env.resolve(&Default::default());
        let hosts = [task.hosts, task.agent.hosts, task.verifier.hosts].concat();
        assert!(hosts.iter().all(|host| host != "localhost" && host.parse::<std::net::IpAddr>().is_err()));
    }
}

pub(in crate::bench) const REWARDS: Parser =
    Parser { seeds: &[b"reward.txt\n 0.5\n", b"reward.json\n{\"a\": true, \"b\": 1e-1}"], check: rewards };

fn rewards(bytes: &[u8]) {
    if let Ok((score, _)) = reward::parse(&String::from_utf8_lossy(bytes)) {
        assert!((0.0..=1.0).contains(&score));
    }
}
