//! Random trees and changes, judged by `git apply` and by the disk. `SNAPSHOT_SEEDS` says how many, and `SNAPSHOT_SEED`
//! with which to begin.

use std::{ffi::OsStr, os::unix::ffi::OsStrExt};

use proptest::{
    prelude::Rng,
    test_runner::{RngAlgorithm, TestRng},
};

use super::*;

const STEPS: usize = 3;
const NAMES: [&[u8]; 14] = [
    b"a",
    b"b.txt",
    b"src",
    b"with space",
    b" both ends ",
    b"tab\there",
    b"line\nbreak",
    b"quote\"back\\slash",
    "\u{e9}t\u{e9} \u{1f600}".as_bytes(),
    b"latin-\xe9\xff",
    b"-dash",
    b".hidden",
    b"a b",
    b"*?[x]",
];
const MODES: [u32; 6] = [0o644, 0o755, 0o600, 0o700, 0o664, 0o744];

/// Writes commands, and keeps track of what they make.
struct Generator {
    rng: TestRng,
    nodes: BTreeMap<PathBuf, Node>,
    kinds_tried: [usize; 9],
}

/// For bash.
fn quoted(bytes: &[u8]) -> String {
    format!("$'{}'", bytes.iter().map(|byte| format!("\\x{byte:02x}")).collect::<String>())
}

fn word(path: &Path) -> String {
    format!("./{}", quoted(path.as_os_str().as_bytes()))
}

impl Generator {
    fn below(&mut self, count: usize) -> usize {
        self.rng.next_u32() as usize % count
    }

    fn pick(&mut self, suits: impl Fn(&Node) -> bool) -> Option<PathBuf> {
        let paths: Vec<_> =
            self.nodes.iter().filter(|(_, node)| suits(node)).map(|(path, _)| path.clone()).collect();
        paths.get(self.below(paths.len().max(1))).cloned()
    }

    fn new_path(&mut self) -> PathBuf {
        let folder = self.pick(|node| matches!(node, Node::Folder(_))).filter(|_| self.below(3) > 0);
        let name = NAMES[self.below(NAMES.len())];
        folder.unwrap_or_default().join(OsStr::from_bytes(name))
    }

    fn content(&mut self) -> Vec<u8> {
        let ending = [&b"\n"[..], b"\r\n", b"\r", b" \n"][self.below(4)];
        match self.below(6) {
            0 => Vec::new(),
            1 => (0..self.below(300)).map(|_| self.below(256) as u8).collect(),
            2 => b"caf\xe9\n".to_vec(),
            kind => {
                let words = ["one", "two", "", "-- a/x", "++", "\\ x", "@@ -1 +1 @@", "\u{feff}\u{e9}"];
                let lines: Vec<_> =
                    (0..self.below(40)).map(|_| words[self.below(words.len())].as_bytes()).collect();
                [lines.join(ending), if kind == 3 { Vec::new() } else { ending.to_vec() }].concat()
            }
        }
    }

    fn remove(&mut self, path: &Path) -> String {
        self.nodes.retain(|other, _| !other.starts_with(path));
        format!("rm -rf {}", word(path))
    }

    fn write(&mut self, path: &Path, content: Vec<u8>) -> String {
        let escaped: String = content.iter().map(|byte| format!("\\x{byte:02x}")).collect();
        self.nodes.insert(path.into(), Node::File(0, content));
        format!("printf '{escaped}' > {}", word(path))
    }

    /// Puts something of any kind in the place of whatever is at `path`.
    fn replace(&mut self, path: &Path, kind: usize) -> String {
        let removal = self.remove(path);
        let creation = match kind {
            0 => {
                self.nodes.insert(path.into(), Node::Folder(0));
                let content = self.content();
                let inner = (self.below(4) > 0).then(|| self.write(&path.join("inner"), content));
                format!("mkdir {}; {}", word(path), inner.unwrap_or(":".into()))
            }
            1 => {
                self.nodes.insert(path.into(), Node::Link(Vec::new()));
                let target = [&b"a"[..], b"../src", b"/etc/passwd", b"gone\xff\n", b"."][self.below(5)];
                format!("ln -s {} {}", quoted(target), word(path))
            }
            _ => {
                let content = self.content();
                self.write(path, content)
            }
        };
        format!("{removal}; {creation}")
    }

    fn command(&mut self) -> Option<String> {
        let is_file = |node: &Node| matches!(node, Node::File(..));
        let kind = self.below(self.kinds_tried.len() + 3);
        let command = match kind {
            0 => {
                let path = self.pick(|_| true)?;
                self.remove(&path)
            }
            1 => {
                let path = self.pick(is_file)?;
                self.replace(&path, 0)
            }
            2 | 3 => {
                let path = self.pick(|node| is_file(node) == (kind == 2))?;
                let kind = 1 + self.below(2);
                self.replace(&path, kind)
            }
            4 => {
                let path = self.pick(|node| !matches!(node, Node::Link(_)))?;
                let rights = if is_file(&self.nodes[&path]) { 0 } else { 0o700 };
                format!("chmod {:o} {}", MODES[self.below(MODES.len())] | rights, word(&path))
            }
            // The same inode, size and time of modification.
            5 => {
                let path = self.pick(|node| matches!(node, Node::File(_, content) if !content.is_empty()))?;
                let Node::File(_, mut content) = self.nodes[&path].clone() else { return None };
                content[0] ^= 1;
                let (file, write) = (word(&path), self.write(&path, content));
                format!("time=$(stat -c %y {file}); {write}; touch -d \"$time\" {file}")
            }
            6 | 7 => {
                let path = self.pick(is_file)?;
                let Node::File(_, mut content) = self.nodes[&path].clone() else { return None };
                for _ in 0..=self.below(3) {
                    let at = self.below(content.len() + 1);
                    content.splice(at..content.len().min(at + self.below(9)), *b"edit\n");
                }
                self.write(&path, content)
            }
            8 => {
                let (from, to) = (self.pick(|_| true)?, self.new_path());
                if to.starts_with(&from) || self.nodes.contains_key(&to) {
                    return None;
                }
                let moved: Vec<_> = self.nodes.extract_if(.., |path, _| path.starts_with(&from)).collect();
                let rename = |path: PathBuf| to.iter().chain(path.strip_prefix(&from).unwrap()).collect();
                self.nodes.extend(moved.into_iter().map(|(path, node)| (rename(path), node)));
                format!("mv {} {}", word(&from), word(&to))
            }
            _ => {
                let (path, kind) = (self.new_path(), self.below(5));
                return Some(self.replace(&path, kind));
            }
        };
        self.kinds_tried[kind] += 1;
        Some(command)
    }

    fn script(&mut self, commands: usize) -> String {
        let commands: Vec<_> = (0..commands).filter_map(|_| self.command()).collect();
        format!("set -e\n{}", commands.join("\n"))
    }
}

/// What git knows of a tree: no folders, and of a mode only whether the owner may execute.
fn as_git_sees(mut nodes: BTreeMap<PathBuf, Node>) -> BTreeMap<PathBuf, Node> {
    nodes.retain(|_, node| {
        if let Node::File(mode, _) = node {
            *mode &= 0o100;
        }
        !matches!(node, Node::Folder(_))
    });
    nodes
}

fn check(generator: &mut Generator, seed: u64) {
    let world = World::new();
    fs::write(world.path("plant"), generator.script(40)).unwrap();
    // The pause lets the files grow old enough for their metadata to be trusted.
    world.as_user(
        "bash ../plant; cp -a . ../whole; find ../whole/ -mindepth 1 -type d -empty -delete; sleep 0.1",
    );
    let old = tree(&world.workspace());
    let scripts = [(); STEPS].map(|()| generator.script(8) + "\nsleep 0.06");
    let world = world.script(steps(&scripts.each_ref().map(String::as_str)));
    let ran = world.run(&[]).exits(0);
    assert_eq!(ran.statuses(), ["ok"; STEPS], "seed {seed}: {:?}", ran.outputs());
    let (run, new) = (ran.id(), tree(&world.workspace()));

    let apply = |folder: &str, options: &str, patch: String| {
        fs::write(world.path("patch"), patch).unwrap();
        world.as_user(&format!(
            "cd ../{folder}; git apply --allow-empty --whitespace=nowarn {options} ../patch"
        ));
        as_git_sees(tree(&world.path(folder)))
    };
    world.as_user("cp -a ../whole ../stepwise");
    assert_eq!(apply("whole", "", world.diff(&run, &[])), as_git_sees(new.clone()), "seed {seed}");
    let stepwise =
        (1..=STEPS).map(|step| apply("stepwise", "", world.diff(&run, &["--step", &step.to_string()])));
    let stepwise: Vec<_> = stepwise.collect();
    assert_eq!(stepwise[STEPS - 1], as_git_sees(new.clone()), "seed {seed}");

    let is_file = |node: &&Node| !matches!(node, Node::Folder(_));
    let paths: std::collections::BTreeSet<_> = old.keys().chain(new.keys()).collect();
    let differing =
        paths.iter().filter(|path| old.get(**path).filter(is_file) != new.get(**path).filter(is_file));
    assert_eq!(ran.stopped()["files_changed"].as_u64().unwrap_or(0), differing.count() as u64, "seed {seed}");

    let undone = world.undo(&run, &[]);
    assert_eq!(tree(&world.workspace()), old, "seed {seed}: {undone}");
    world.undo(text(&undone["run"]), &[]);
    assert_eq!(tree(&world.workspace()), new, "seed {seed}");
    world.undo(&run, &["--to", "1"]);
    assert_eq!(as_git_sees(tree(&world.workspace())), stepwise[0], "seed {seed}");
    world.undo(&run, &[]);
    assert_eq!(tree(&world.workspace()), old, "seed {seed}");
}

#[test]
fn git_apply_of_the_diff_gives_the_new_tree_and_undo_the_old_one() {
    let number = |name, default| std::env::var(name).map_or(default, |text| text.parse::<u64>().unwrap());
    const SEEDS_DEFAULT: u64 = 8;
    let first = number("SNAPSHOT_SEED", 0);
    let mut tried = [0; 9];
    let seeds = number("SNAPSHOT_SEEDS", SEEDS_DEFAULT);
    for seed in first..first + seeds {
        let rng = TestRng::from_seed(RngAlgorithm::ChaCha, &seed.to_be_bytes().repeat(4));
        let mut generator = Generator { rng, nodes: BTreeMap::new(), kinds_tried: tried };
        check(&mut generator, seed);
        tried = generator.kinds_tried;
    }
    assert!(seeds < SEEDS_DEFAULT || !tried.contains(&0), "a kind of change was never tried: {tried:?}");
}
