//! One task, and PinchBench's format for it.

use std::{
    collections::BTreeMap,
    path::{Component, Path, PathBuf},
    time::Duration,
};

use serde::{Deserialize, Serialize, de::IgnoredAny};
use sha2::{Digest, Sha256};

use super::{
    files::{self, FileContent, Files},
    harbor::HarborTask,
    markdown::Document,
};

/// PinchBench's own default.
const TIMEOUT_DEFAULT_SECONDS: f64 = 120.0;
pub(super) const TIMEOUT_MAX: Duration = Duration::from_secs(7 * 24 * 3600);
const KEYS: [&str; 11] = [
    "id",
    "name",
    "category",
    "grading_type",
    "timeout_seconds",
    "grading_weights",
    "workspace_files",
    "multi_session",
    "sessions",
    "image",
    "setup",
];

/// All that affects a task's score. Its hash identifies the task, however the file was saved.
#[derive(Default, Serialize)]
pub(super) struct Task {
    pub(super) id: String,
    pub(super) name: String,
    pub(super) category: String,
    /// For all turns together.
    pub(super) timeout: Duration,
    pub(super) sessions: Vec<TaskTurn>,
    pub(super) files: Files,
    /// The Python that defines `grade`, unless a judge alone grades the task.
    pub(super) grader: Option<String>,
    /// There is none if the grader alone grades the task.
    pub(super) rubric: Option<Rubric>,
    /// A script that solves the task, for each session.
    #[serde(skip)]
    pub(super) reference: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) image: Option<String>,
    /// A command that prepares the workspace.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) setup: Option<String>,
    /// With this, the task has a verifier, and neither files nor a grader.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) harbor: Option<HarborTask>,
    #[serde(skip)]
    pub(super) warnings: Vec<String>,
}

/// One turn. PinchBench calls it a session.
#[derive(Deserialize, Serialize)]
pub(super) struct TaskTurn {
    pub(super) prompt: String,
    /// Whether it begins a new thread, in the same workspace.
    #[serde(default)]
    pub(super) new_session: bool,
}

/// What a judge is told.
#[derive(Serialize)]
pub(super) struct Rubric {
    pub(super) expected: String,
    pub(super) criteria: String,
    /// The judge's share of the score, from 0 to 1.
    pub(super) weight: f64,
}

#[derive(Deserialize)]
struct FrontMatter {
    id: Option<String>,
    name: Option<String>,
    category: Option<String>,
    grading_type: Option<String>,
    timeout_seconds: Option<f64>,
    grading_weights: Option<Weights>,
    workspace_files: Option<Vec<WorkspaceFile>>,
    multi_session: Option<bool>,
    sessions: Option<Vec<TaskTurn>>,
    image: Option<String>,
    setup: Option<String>,
}

#[derive(Default, Deserialize)]
struct Weights {
    automated: Option<f64>,
    llm_judge: Option<f64>,
}

#[derive(Deserialize)]
struct WorkspaceFile {
    source: Option<PathBuf>,
    dest: Option<PathBuf>,
    path: Option<PathBuf>,
    content: Option<String>,
}

/// Why a task cannot run.
pub(super) struct BrokenTask {
    /// Its id if that could be read, and otherwise its file's stem.
    pub(super) id: String,
    pub(super) problem: String,
}

impl Task {
    /// Reads the task in the file named `stem`, whose assets are in `assets`.
    pub(super) fn parse(stem: &str, text: &str, assets: &Path) -> Result<Self, BrokenTask> {
        let unnamed = |problem| BrokenTask { id: stem.to_owned(), problem };
        let document = Document::parse(text).map_err(unnamed)?;
        let front: FrontMatter = yaml(&document.front_matter)
            .map_err(|cause| unnamed(format!("its front matter is wrong: {cause}")))?;
        let id = front.id.as_deref().map(str::trim).filter(|id| !id.is_empty()).unwrap_or(stem).to_owned();
        Self::assemble(id.clone(), front, &document, assets).map_err(|problem| BrokenTask { id, problem })
    }

    fn assemble(id: String, front: FrontMatter, document: &Document, assets: &Path) -> Result<Self, String> {
        let timeout =
            time_limit("timeout_seconds", front.timeout_seconds.unwrap_or(TIMEOUT_DEFAULT_SECONDS))?;
        let sessions = match (front.multi_session, front.sessions.filter(|sessions| !sessions.is_empty())) {
            (Some(true), None) => {
                return Err("multi_session is set and there are no sessions; add them".into());
            }
            (Some(true) | None, Some(sessions)) => sessions,
            _ => vec![TaskTurn { prompt: document.section("prompt").to_owned(), new_session: false }],
        };
        if sessions.iter().any(|session| session.prompt.trim().is_empty()) {
            return Err("a prompt is missing; write it under `## Prompt`, or in each of the sessions".into());
        }
        let grader = || {
            let block = document.code("automated checks", &["python", "python3", "py"]).into_iter().next();
            block.ok_or("it has no grader; put a Python block under `## Automated Checks`".to_owned())
        };
        let kind = front.grading_type.map(|kind| kind.trim().to_lowercase());
        let (grader, rubric) = match kind.as_deref().unwrap_or("automated") {
            "automated" => (Some(grader()?), None),
            "llm_judge" => (None, Some(rubric(document, 1.0)?)),
            "hybrid" => {
                let weight = front.grading_weights.unwrap_or_default().judge_share()?;
                (Some(grader()?), Some(rubric(document, weight)?))
            }
            other => return Err(format!("the grading_type {other:?} is not automated, llm_judge or hybrid")),
        };
        let files = front.workspace_files.into_iter().flatten().map(|file| file.resolve(assets));
        Ok(Self {
            name: front.name.unwrap_or_else(|| id.clone()),
            id,
            category: front.category.unwrap_or_default(),
            timeout,
            sessions,
            files: files.collect::<Result<Vec<_>, _>>()?.concat(),
            grader,
            rubric,
            reference: document.code("reference solution", &["json", "jsonl"]),
            image: front.image,
            setup: front.setup,
            harbor: None,
            warnings: unknown_keys(&document.front_matter),
        })
    }

    pub(super) fn digest(&self) -> String {
        digest(&serde_json::to_vec(self).unwrap_or_default())
    }
}

pub(super) fn time_limit(key: &str, seconds: f64) -> Result<Duration, String> {
    let limit = Duration::try_from_secs_f64(seconds).ok();
    limit
        .filter(|limit| limit.as_millis() > 0 && *limit <= TIMEOUT_MAX)
        .ok_or_else(|| format!("{key} must be above 0, and a week at most"))
}

fn unknown_keys(front_matter: &str) -> Vec<String> {
    let keys: BTreeMap<String, IgnoredAny> = yaml(front_matter).unwrap_or_default();
    let warning = |key: String| {
        let is_near = |known: &&str| strsim::damerau_levenshtein(known, &key) <= 2 || known.starts_with(&key);
        let hint = KEYS.into_iter().find(is_near).map(|known| format!("; did you mean {known}?"));
        format!("the key {key:.80?} is not known, and is ignored{}", hint.unwrap_or_default())
    };
    keys.into_keys().filter(|key| !KEYS.contains(&key.as_str())).map(warning).collect()
}

fn rubric(document: &Document, weight: f64) -> Result<Rubric, String> {
    let candidates = ["llm judge rubric", "grading criteria"].map(|heading| document.section(heading));
    let criteria = candidates.into_iter().find(|text| !text.is_empty());
    let criteria =
        criteria.ok_or("a judge would have nothing to go by; add `## LLM Judge Rubric`")?.to_owned();
    Ok(Rubric { expected: document.section("expected behavior").to_owned(), criteria, weight })
}

impl Weights {
    fn judge_share(self) -> Result<f64, String> {
        let (automated, judge) = (self.automated.unwrap_or(0.5), self.llm_judge.unwrap_or(0.5));
        let share = judge / (automated + judge);
        let is_valid = automated >= 0.0 && judge >= 0.0 && (0.0..=1.0).contains(&share);
        if is_valid { Ok(share) } else { Err("grading_weights must be 0 or more, and not both 0".into()) }
    }
}

impl WorkspaceFile {
    /// A suite may be a stranger's, so it reads only from its assets and writes only in the workspace.
    fn resolve(self, assets: &Path) -> Result<Files, String> {
        let destination = self.dest.or(self.path);
        let files = match (&destination, self.content, self.source) {
            (Some(destination), Some(text), None) => vec![(destination.clone(), FileContent::Text(text))],
            (Some(destination), None, Some(source)) => asset(assets, &source, destination)
                .map_err(|cause| format!("the asset {} {cause}", source.display()))?,
            _ => {
                return Err(
                    "each of workspace_files needs `source` and `dest`, or `path` and `content`".into()
                );
            }
        };
        let destination = destination.unwrap_or_default();
        let stays_inside =
            destination.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
        // A folder's content may go to the top of the workspace.
        let is_folder = matches!(files.first(), Some((_, FileContent::Folder)));
        if !stays_inside || destination.file_name().is_none() && !is_folder {
            return Err(format!(
                "{destination:?} is not a file inside the workspace; give a relative path without .."
            ));
        }
        Ok(files)
    }
}

fn asset(assets: &Path, source: &Path, destination: &Path) -> Result<Files, String> {
    let unreadable = |error| format!("cannot be read: {error}; put it in the suite's assets folder");
    // PinchBench's template spells a source with the folder's name, and its tasks do not.
    let path = (assets.join(source).canonicalize())
        .or_else(|error| assets.join(source.strip_prefix("assets").map_err(|_| error)?).canonicalize())
        .map_err(unreadable)?;
    if !path.starts_with(assets) || !(path.is_file() || path.is_dir()) {
        return Err(
            "is not a file inside the suite's assets folder; put it there, and not a link to it".into()
        );
    }
    if path.is_dir() {
        return files::list(&path, destination, assets, None).map_err(|cause| format!("is wrong: {cause}"));
    }
    Ok(vec![(destination.to_owned(), FileContent::asset(path, false).map_err(unreadable)?)])
}

pub(super) fn digest(bytes: &[u8]) -> String {
    hex::encode(&Sha256::digest(bytes)[..8])
}

pub(super) fn yaml<T: serde::de::DeserializeOwned>(text: &str) -> Result<T, String> {
    serde_saphyr::from_str(text).map_err(|error| error.without_snippet().to_string())
}
