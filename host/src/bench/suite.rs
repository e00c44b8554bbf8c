//! A suite: a folder with PinchBench's `tasks/` and `assets/`, one or more of Harbor's tasks, or one that is built in.

use std::{
    collections::HashSet,
    fs,
    path::{Path, PathBuf},
};

use serde_json::Value;
use turnhost::Error;

use super::{
    files::read_text,
    harbor, invalid,
    task::{BrokenTask, Task, digest, yaml},
};

const TEMPLATES: [&str; 3] = ["task_template", "_template", "template"];

macro_rules! built_in {
    ($folder:literal: $($stem:literal),* $(,)?) => { [$(($stem, include_str!(concat!($folder, $stem, ".md")))),*] };
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum BuiltIn {
    /// Twelve tasks for a capable model
    Default,
    /// Twelve tasks of one to three steps, for a small local model
    Easy,
}

const DEFAULT: [(&str, &str); 12] = built_in!["tasks/":
    "repair_intervals",
    "repair_cache",
    "refactor_rename",
    "refactor_extract",
    "analyse_log",
    "analyse_csv",
    "recover_build",
    "recover_import",
    "remember_conversation",
    "remember_notes",
    "long_output",
    "long_line",
];

const EASY: [(&str, &str); 12] = built_in!["tasks/easy/":
    "create_file",
    "create_folder",
    "copy_file",
    "rename_file",
    "delete_files",
    "append_line",
    "change_setting",
    "sort_lines",
    "read_fact",
    "find_word",
    "retry_script",
    "recall_word",
];

/// A task, or why it cannot run. A broken task does not affect the others.
pub(super) struct SuiteEntry {
    stem: String,
    pub(super) task: Result<Task, BrokenTask>,
}

impl SuiteEntry {
    pub(super) fn id(&self) -> &str {
        self.task.as_ref().map_or_else(|broken| &broken.id, |task| &task.id)
    }

    pub(super) fn digest(&self) -> Option<String> {
        self.task.as_ref().ok().map(Task::digest)
    }
}

pub(super) struct Suite {
    pub(super) name: String,
    pub(super) entries: Vec<SuiteEntry>,
    /// One of its task files, unless it is built in.
    pub(super) sample: Option<PathBuf>,
}

impl Suite {
    pub(super) fn built_in(which: BuiltIn) -> Self {
        let (name, tasks) = match which {
            BuiltIn::Default => ("built-in", DEFAULT),
            BuiltIn::Easy => ("easy", EASY),
        };
        let entry = |(stem, text): (&str, &str)| SuiteEntry {
            stem: stem.into(),
            task: Task::parse(stem, text, "".as_ref()),
        };
        Self { name: name.into(), entries: tasks.map(entry).into(), sample: None }
    }

    pub(super) fn load(folder: &Path) -> Result<Self, Error> {
        let no_suite = |cause: String| {
            invalid(format!(
                "{} is not a suite: {cause}. Name the folder that holds tasks/, a task of Harbor's, or a folder of those",
                folder.display()
            ))
        };
        let root = folder.canonicalize().map_err(|error| no_suite(error.to_string()))?;
        let name = root.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let tasks = root.join("tasks");
        if let Some(entries) = [&root, &tasks].into_iter().find_map(|folder| harbor_entries(folder)) {
            return Ok(Self { name, entries, sample: None });
        }
        let assets = root.join("assets");
        let listing =
            fs::read_dir(&tasks).map_err(|error| no_suite(format!("cannot list tasks/: {error}")))?;
        let mut files: Vec<_> = listing.flatten().map(|entry| entry.path()).collect();
        files.retain(|file| file.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("md")));
        files.sort();

        let listed = manifest(&tasks.join("manifest.yaml"))?;
        let found = files.iter().filter_map(|file| read_entry(file, &assets, listed.is_some())).collect();
        let mut entries = match listed {
            Some(names) => in_order(found, names),
            None => found,
        };
        if entries.is_empty() {
            return Err(no_suite("there is no task in tasks/".into()));
        }
        mark_repeated_ids(&mut entries);
        Ok(Self { name, entries, sample: files.into_iter().find(|file| file.is_file()) })
    }

    /// Changes when any task does, and not with their order or with how their files were saved.
    pub(super) fn digest(&self) -> String {
        let mut parts: Vec<_> = self.entries.iter().map(|entry| (entry.id(), entry.digest())).collect();
        parts.sort();
        digest(&serde_json::to_vec(&parts).unwrap_or_default())
    }

    /// The tasks with these ids or file names, or all if there are none.
    pub(super) fn select(&self, names: &[String]) -> Result<Vec<&SuiteEntry>, Error> {
        let mut chosen = HashSet::new();
        for name in names {
            let by_id = self.entries.iter().find(|entry| entry.id() == name);
            let entry =
                by_id.or_else(|| self.entries.iter().find(|entry| entry.stem == *name)).ok_or_else(|| {
                    let nearest = self
                        .entries
                        .iter()
                        .map(SuiteEntry::id)
                        .min_by_key(|id| strsim::damerau_levenshtein(id, name));
                    invalid(format!(
                        "the suite has no task {name:?}; did you mean {}?",
                        nearest.unwrap_or_default()
                    ))
                })?;
            chosen.insert(entry.id());
        }
        Ok(self.entries.iter().filter(|entry| names.is_empty() || chosen.contains(entry.id())).collect())
    }
}

/// The task of Harbor's that `folder` is, or those that it holds, if there are any.
fn harbor_entries(folder: &Path) -> Option<Vec<SuiteEntry>> {
    let mut folders = vec![folder.to_owned()];
    if !harbor::is_task(folder) {
        folders = fs::read_dir(folder).ok()?.flatten().map(|entry| entry.path()).collect();
        folders.retain(|folder| harbor::is_task(folder));
        folders.sort();
    }
    let entry = |folder: &PathBuf| {
        let stem = folder.file_name().unwrap_or_default().to_string_lossy().into_owned();
        SuiteEntry { task: harbor::read(folder, &stem), stem }
    };
    // A stray instruction.md makes no suite.
    folders
        .iter()
        .any(|folder| folder.join(harbor::CONFIG).is_file())
        .then(|| folders.iter().map(entry).collect())
}

/// The task in `file`, unless that is the template or some other document.
fn read_entry(file: &Path, assets: &Path, may_be_listed: bool) -> Option<SuiteEntry> {
    let stem = file.file_stem()?.to_string_lossy().into_owned();
    let text = read_text(file);
    let lowercase_stem = stem.to_lowercase();
    let looks_like_task = lowercase_stem.starts_with("task")
        || text.as_ref().is_ok_and(|text| text.trim_start().starts_with("---"));
    if TEMPLATES.contains(&lowercase_stem.as_str()) || !(looks_like_task || may_be_listed) {
        return None;
    }
    let task = text.map_err(|problem| BrokenTask { id: stem.clone(), problem });
    let task = task.and_then(|text| Task::parse(&stem, &text, assets));
    let task = task.map_err(|BrokenTask { id, problem }| BrokenTask {
        id,
        problem: format!("tasks/{stem}.md: {problem}"),
    });
    Some(SuiteEntry { stem, task })
}

/// The names that a manifest lists, in its order, if there is one.
fn manifest(file: &Path) -> Result<Option<Vec<String>>, Error> {
    if file.symlink_metadata().is_err() {
        return Ok(None);
    }
    let wrong = |cause| invalid(format!("{}: {cause}", file.display()));
    let manifest: Value = read_text(file).and_then(|text| yaml(&text)).map_err(wrong)?;
    let categories =
        manifest["categories"].as_object().into_iter().flat_map(|categories| categories.values());
    let lists = [&manifest, &manifest["run_first"], &manifest["tasks"]].into_iter().chain(categories);
    let names = lists.filter_map(Value::as_array).flatten().map(|item| {
        let name = item.as_str().or(item["id"].as_str()).map(|name| name.trim_end_matches(".md").to_owned());
        name.ok_or_else(|| wrong(format!("{item} is not a task's id or the name of its file")))
    });
    let mut names = names.collect::<Result<Vec<_>, _>>()?;
    let mut seen = HashSet::new();
    names.retain(|name| !TEMPLATES.contains(&name.to_lowercase().as_str()) && seen.insert(name.clone()));
    if names.is_empty() {
        return Err(wrong(
            "it lists no task; list them under `tasks` or `categories`, or remove the file".into(),
        ));
    }
    Ok(Some(names))
}

fn in_order(mut found: Vec<SuiteEntry>, names: Vec<String>) -> Vec<SuiteEntry> {
    let take = |name: String| {
        let by_stem = found.iter().position(|entry| entry.stem == name);
        match by_stem.or_else(|| found.iter().position(|entry| entry.id() == name)) {
            Some(index) => found.remove(index),
            None => {
                let problem = format!("tasks/manifest.yaml lists it, and there is no tasks/{name}.md");
                SuiteEntry { stem: name.clone(), task: Err(BrokenTask { id: name, problem }) }
            }
        }
    };
    names.into_iter().map(take).collect()
}

/// Results are filed by id, so a later task with a taken id is named by its file's path.
fn mark_repeated_ids(entries: &mut [SuiteEntry]) {
    let mut seen = HashSet::new();
    for entry in entries.iter_mut().filter(|entry| !seen.insert(entry.id().to_owned())) {
        let problem = format!("another task has the id {:?}; give this one its own", entry.id());
        entry.task = Err(BrokenTask { id: format!("tasks/{}.md", entry.stem), problem });
    }
}
