//! A task's image, which is found or built once for all of its trials.

use std::{
    cell::RefCell,
    collections::HashMap,
    fs, io,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    rc::Rc,
    time::Duration,
};

use serde::Serialize;
use serde_json::{Value, json};
use tempfile::NamedTempFile;
use tokio::sync::OnceCell;
use turnhost::{Error, Host};

use super::{
    HarborTask,
    compose::{self, Compose},
    config::Environment,
    healthcheck::Healthcheck,
};
use crate::bench::{
    files, invalid,
    task::{digest, time_limit},
};

const DOCKERFILE: &str = "Dockerfile";

#[derive(Serialize)]
pub(super) struct ImageSource {
    /// The image that the task names.
    prebuilt: Option<String>,
    /// The folder `environment`, and a digest of its content.
    #[serde(skip)]
    context: PathBuf,
    digest: String,
    has_dockerfile: bool,
    /// Whether that folder describes no image, and holds files for the working folder.
    has_files: bool,
    builds_offline: bool,
    #[serde(skip)]
    build_timeout: Duration,
}

impl ImageSource {
    pub(super) fn of(task: &Path, environment: &Environment, compose: &Compose) -> Result<Self, String> {
        let context = task.join("environment");
        let has_dockerfile = context.join(DOCKERFILE).exists();
        if has_dockerfile {
            files::inside(&context.join(DOCKERFILE), task)?;
        } else if environment.docker_image.is_none() {
            return Err("it has no image; add environment/Dockerfile, or `docker_image` to task.toml".into());
        }
        let content = match context.exists() {
            true => describe(&files::inside(&context, task)?)
                .map_err(|error| format!("environment cannot be read: {error}"))?,
            false => Vec::new(),
        };
        let seconds = environment.build_timeout_sec.unwrap_or(600.0);
        Ok(Self {
            prebuilt: environment.docker_image.clone(),
            digest: digest(content.join("\0").as_bytes()),
            has_files: !content.is_empty() && !has_dockerfile && !task.join(compose::FILE).exists(),
            context,
            has_dockerfile,
            builds_offline: compose.builds_offline,
            build_timeout: time_limit("environment.build_timeout_sec", seconds)?,
        })
    }
}

/// A line for each entry beneath `folder`, with its content's digest. Links are not followed.
fn describe(folder: &Path) -> io::Result<Vec<String>> {
    let line = |entry: Result<ignore::DirEntry, ignore::Error>| {
        let path = entry.map_err(io::Error::other)?.into_path();
        let content = match path.symlink_metadata()? {
            found if found.is_file() => {
                format!("{} {}", found.permissions().mode() & 0o100, files::file_digest(&path)?)
            }
            found if found.is_symlink() => fs::read_link(&path)?.display().to_string(),
            _ => String::new(),
        };
        Ok(format!("{} {content}", path.strip_prefix(folder).unwrap_or(&path).display()))
    };
    files::walk(folder).build().skip(1).map(line).collect()
}

/// What the engine says of an image.
#[derive(Clone)]
pub(in crate::bench) struct Image {
    pub(in crate::bench) id: String,
    pub(super) name: String,
    pub(super) user: String,
    pub(super) workdir: PathBuf,
    pub(super) entrypoint: Vec<String>,
    pub(super) healthcheck: Option<Healthcheck>,
}

impl Image {
    async fn find(host: &Host, name: &str) -> Result<Self, Error> {
        let found = host.inspect_image(name).await?;
        let config = &found["Config"];
        let text = |value: &Value, default: &str| {
            value.as_str().filter(|text| !text.is_empty()).unwrap_or(default).to_owned()
        };
        let workdir = PathBuf::from(text(&config["WorkingDir"], "/"));
        // Docker has the health check in `Config`, and Podman at the top level.
        let healthcheck = [&config["Healthcheck"], &found["Healthcheck"]];
        Ok(Self {
            id: text(&found["Id"], name),
            name: name.to_owned(),
            user: text(&config["User"], "0"),
            entrypoint: serde_json::from_value(config["Entrypoint"].clone()).unwrap_or_default(),
            healthcheck: healthcheck
                .into_iter()
                .find_map(Healthcheck::of_image)
                .map(|check| check.in_folder(&workdir)),
            workdir,
        })
    }
}

type ImageCell = OnceCell<Result<Image, Error>>;

/// The images of one invocation. A build that fails is not tried again for the next lane.
#[derive(Default)]
pub(in crate::bench) struct Images(RefCell<HashMap<String, Rc<ImageCell>>>);

impl Images {
    pub(in crate::bench) async fn get(
        &self,
        host: &Host,
        task: &HarborTask,
        timeout_multiplier: f64,
    ) -> Result<Image, Error> {
        let key = json!([task.image, task.workdir]).to_string();
        let cell = self.0.borrow_mut().entry(key).or_default().clone();
        let limit = task.image.build_timeout.mul_f64(timeout_multiplier);
        cell.get_or_init(|| obtain(host, task, limit)).await.clone()
    }
}

async fn obtain(host: &Host, task: &HarborTask, limit: Duration) -> Result<Image, Error> {
    let source = &task.image;
    let build = async |parts: &[&str], dockerfile: &Path| {
        let name = format!("localhost/turnhost-task:{}", digest(parts.join(" ").as_bytes()));
        if let Ok(image) = Image::find(host, &name).await {
            return Ok(image);
        }
        let has_network = source.has_dockerfile && !source.builds_offline;
        host.build_image(&name, &source.context, dockerfile, has_network, limit).await?;
        Image::find(host, &name).await
    };
    let prebuilt = match &source.prebuilt {
        Some(name) => Some(Image::find(host, name).await),
        None => None,
    };
    match prebuilt {
        Some(Ok(base)) if source.has_files => {
            let workdir = task.workdir.as_ref().unwrap_or(&base.workdir);
            let text = format!("FROM {}\nCOPY {}\n", base.name, json!([".", workdir]));
            let file = NamedTempFile::new().and_then(|file| fs::write(&file, &text).map(|()| file));
            let file = file
                .map_err(|error| invalid(format!("cannot write a temporary file: {error}; check TMPDIR")))?;
            build(&[&source.digest, &base.id, &text], file.path()).await
        }
        Some(Ok(image)) => Ok(image),
        Some(Err(mut error)) if !source.has_dockerfile => {
            error.message += ". Check that the engine works, and pull the image first";
            Err(error)
        }
        _ => build(&[&source.digest], &source.context.join(DOCKERFILE)).await,
    }
}

/// `script`, to run in an image's own `folder`, which may not be the task's.
pub(super) fn in_folder(folder: &Path, script: &str) -> String {
    let folder = folder.to_string_lossy();
    format!("cd {} || exit\n{script}", shlex::try_quote(&folder).unwrap_or_default())
}
