//! Copies between two real folders over the real protocol, and from an executor that lies.

use std::{collections::BTreeMap, os::unix::fs::symlink};

use async_trait::async_trait;
use sha2::{Digest, Sha256};
use tempfile::TempDir;
use tokio_util::sync::CancellationToken;
use turnhost_contracts::{Error, SandboxLevel};
use turnhost_executor::{
    Ending, FileReply, FileRequest, Invocation, Opened, Session, Streams,
    tree::{CHUNK_BYTES, TreeRequest},
};

use super::*;
use crate::sandbox::{Allowances, local::LocalSession, tests::executor::plain_start};

/// A folder with the workspace `host`, its copy `place`, and the folders `private`, `rescued` and `outside`.
struct Pair {
    top: TempDir,
    spec: Arc<Spec>,
    client: Client,
    info: CopyInfo,
    rescued: PathBuf,
}

impl Pair {
    /// Without a `listing` the executor is honest.
    async fn new(listing: Option<&[u8]>, allowances: Allowances) -> Self {
        let top = tempfile::tempdir().unwrap();
        let at = |name: &str| top.path().canonicalize().unwrap().join(name);
        ["host", "place", "private", "outside"]
            .into_iter()
            .for_each(|name| fs::create_dir(at(name)).unwrap());
        let spec = |name| Spec::bare(SandboxLevel::None, at(name), at("private"));
        let session: Box<dyn Session> = match listing {
            Some(listing) => Box::new(Liar(listing.to_vec())),
            None => Box::new(LocalSession::new(Arc::new(spec("place")))),
        };
        let (near, far) = tokio::io::duplex(CHUNK_BYTES);
        let (input, output) = tokio::io::split(far);
        let open = async move |_| Ok(Opened { session, listener: None, copy: None });
        tokio::spawn(turnhost_executor::serve(input, output, open));
        let (input, output) = tokio::io::split(near);
        let (client, _) = Client::connect(input, output, plain_start(), || Duration::MAX).await.unwrap();
        Self {
            spec: Arc::new(Spec { allowances, ..spec("host") }),
            client,
            info: CopyInfo { id: 1, scan_cache: at("hashes") },
            rescued: at("rescued"),
            top,
        }
    }

    fn at(&self, path: &str) -> PathBuf {
        self.top.path().join(path)
    }

    fn copied(&self) -> CopiedWorkspace<'_> {
        CopiedWorkspace {
            spec: &self.spec,
            client: &self.client,
            info: &self.info,
            rescue_folder: &self.rescued,
        }
    }

    async fn fetch(&self) -> Result<(), FileError> {
        self.copied().fetch(Allowance::new(&self.spec)).await
    }

    /// One use in which no command runs.
    async fn use_idly(&self) {
        self.copied().send().await.unwrap();
        self.fetch().await.unwrap();
        clear_pending(&self.spec.private);
    }

    fn write(&self, path: &str, content: impl AsRef<[u8]>) {
        fs::create_dir_all(self.at(path).parent().unwrap()).unwrap();
        fs::write(self.at(path), content).unwrap();
    }

    /// Enough of a git folder to be taken for one, and too little to be bundled.
    fn write_repository(&self, folder: &str, commit: &str) {
        for (name, content) in
            [("HEAD", "ref: refs/heads/main"), ("objects/a", ""), ("refs/heads/main", commit)]
        {
            self.write(&format!("{folder}/.git/{name}"), content);
        }
    }

    fn names(&self, folder: &str) -> Vec<String> {
        self.contents(folder).keys().map(|path| path.display().to_string()).collect()
    }

    /// Each file's content and each link's target beneath a folder, read without the code under test.
    fn contents(&self, folder: &str) -> BTreeMap<PathBuf, Vec<u8>> {
        let root = self.at(folder);
        let found = ignore::WalkBuilder::new(&root).standard_filters(false).build().flatten();
        let content = |path: PathBuf| {
            let target = fs::read_link(&path).map(|target| target.into_os_string().into_encoded_bytes());
            Some((path.strip_prefix(&root).ok()?.to_owned(), target.or_else(|_| fs::read(&path)).ok()?))
        };
        found.map(ignore::DirEntry::into_path).filter_map(content).collect()
    }
}

/// It answers each scan with these bytes, and each request for a file's content with a chunk of zeros or with nothing.
struct Liar(Vec<u8>);

#[async_trait]
impl Session for Liar {
    async fn start(&self) -> Result<(), Error> {
        Ok(())
    }

    async fn execute(
        &self,
        _: &Invocation,
        _: Streams<'_>,
        _: Duration,
        _: &CancellationToken,
    ) -> Result<Ending, Error> {
        unreachable!("no test has it run git")
    }

    async fn file(&self, request: FileRequest, _: Vec<u8>) -> Result<(FileReply, Vec<u8>), FileError> {
        let bytes = match request {
            FileRequest::Tree { step: TreeRequest::Scan { .. }, .. } => self.0.clone(),
            FileRequest::Tree { step: TreeRequest::Get { path, .. }, .. }
                if path.as_path().starts_with("large") =>
            {
                vec![0; CHUNK_BYTES]
            }
            _ => Vec::new(),
        };
        Ok((FileReply::Tree, bytes))
    }

    async fn stop(&self) -> Result<(), Error> {
        Ok(())
    }
}

fn listing(entries: &[(&str, Entry)]) -> Vec<u8> {
    let line = |(path, entry): &(&str, Entry)| format!("{path}\0{}\0", serde_json::json!(entry));
    entries.iter().map(line).collect::<String>().into_bytes()
}

fn file_of(content: &[u8]) -> Entry {
    Entry::File { mode: 0o644, size: content.len() as u64, hash: hex::encode(Sha256::digest(content)) }
}

#[tokio::test]
async fn whatever_both_sides_change_no_work_is_lost_and_they_come_to_agree() {
    let mut rng = crate::fuzz::Rng(1);
    let mut below = move |bound| rng.below(bound);
    let pair = Pair::new(None, Allowances::default()).await;
    pair.copied().send().await.unwrap();
    for round in 0..150 {
        for step in 0..below(8) {
            let side = ["host", "place"][below(2) as usize];
            let names: Vec<_> = (0..=below(3)).map(|_| ["a", "b"][below(2) as usize]).collect();
            let path = pair.at(&format!("{side}/{}", names.join("/")));
            _ = fs::remove_file(&path).or_else(|_| fs::remove_dir_all(&path));
            _ = fs::create_dir_all(path.parent().unwrap());
            let content = format!("{round} {side} {step}");
            _ = match below(5) {
                0 => Ok(()),
                1 => fs::create_dir(path),
                2 => symlink(content, path),
                _ => fs::write(path, content),
            };
        }
        let written_on = |side| {
            let mut contents = pair.contents(side);
            contents.retain(|_, content| content.starts_with(format!("{round} ").as_bytes()));
            contents
        };
        let (users, agents) = (written_on("host"), written_on("place"));
        pair.fetch().await.unwrap();
        pair.copied().send().await.unwrap();

        let (host, rescued) = (pair.contents("host"), pair.contents("rescued"));
        assert!(users.iter().all(|(path, content)| host.get(path) == Some(content)), "round {round}");
        for (path, content) in &agents {
            let is_rescued = rescued.iter().any(|(at, found)| at.ends_with(path) && found == content);
            assert!(host.get(path) == Some(content) || is_rescued, "round {round}: {path:?} is lost");
        }
        assert_eq!(host, pair.contents("place"), "round {round}");
    }
    assert!(pair.contents("rescued").len() > 10);
}

#[tokio::test]
async fn a_copy_that_was_damaged_between_uses_is_repaired_and_harms_no_file_of_the_hosts() {
    let pair = Pair::new(None, Allowances::default()).await;
    pair.write_repository("host", "first");
    for path in ["host/file", "host/folder/file", "host/module/.git"] {
        pair.write(path, "mine");
    }
    let users = pair.contents("host");
    pair.use_idly().await;

    for folder in ["place/.git", "place/folder", "place/module"] {
        fs::remove_dir_all(pair.at(folder)).unwrap();
    }
    pair.write("place/file", "damaged");
    pair.write("place/stray", "damaged");
    pair.use_idly().await;
    assert_eq!([pair.contents("host"), pair.contents("place")], [users.clone(), users]);
}

#[tokio::test]
async fn what_a_copy_in_did_before_it_was_cut_short_does_not_come_back() {
    for is_pending in [false, true] {
        let pair = Pair::new(None, Allowances::default()).await;
        let restore = || ["host/changed", "host/deleted"].map(|path| pair.write(path, "mine"));
        restore();
        pair.copied().send().await.unwrap();
        if !is_pending {
            clear_pending(&pair.spec.private);
        }
        pair.write("host/changed", "an experiment");
        fs::remove_file(pair.at("host/deleted")).unwrap();

        // All of a copy in but its last step, which saves the base.
        let copied = pair.copied();
        let (host, place) = (copied.scan_host().await.unwrap(), copied.scan_place().await.unwrap());
        let Plan { mut base, changes, .. } = plan_send(&pair.spec, &host, &place).unwrap();
        let copy = Copy { spec: &pair.spec, from: copied.host(), to: Side::Place(&pair.client) };
        assert!(copy.apply_all(changes, &mut base).await.is_empty());

        restore();
        let users = pair.contents("host");
        pair.use_idly().await;
        assert_eq!(pair.contents("host"), users, "{is_pending}");
    }
}

#[tokio::test]
async fn a_renamed_file_keeps_its_old_name_until_the_new_one_has_arrived() {
    let pair = Pair::new(None, Allowances { max_copy_mib: Some(1), ..Allowances::default() }).await;
    pair.write("host/old", vec![0; CHUNK_BYTES + 1]);
    pair.write("host/kind/inner", "");
    pair.copied().send().await.unwrap();
    fs::rename(pair.at("place/old"), pair.at("place/new")).unwrap();
    fs::remove_dir_all(pair.at("place/kind")).unwrap();
    pair.write("place/kind", "");

    assert!(pair.fetch().await.unwrap_err().to_string().contains("no room for"));
    assert_eq!(pair.names("host"), ["kind", "old"]);
    let roomy = Spec { allowances: Allowances::default(), ..Spec::clone(&pair.spec) };
    pair.copied().fetch(Allowance::new(&roomy)).await.unwrap();
    assert_eq!(pair.names("host"), ["kind", "new"]);

    // This executor lists the new name, and does not deliver its content.
    let pair = Pair::new(Some(&listing(&[("new", file_of(b"mine"))])), Allowances::default()).await;
    pair.write("host/old", "mine");
    state::save_base(&pair.spec.private, &pair.copied().scan_host().await.unwrap()).unwrap();
    pair.fetch().await.unwrap_err();
    assert_eq!(pair.names("host"), ["old"]);
}

#[tokio::test]
async fn a_copy_with_too_many_files_can_still_be_used_and_so_repaired() {
    let pair = Pair::new(None, Allowances::default()).await;
    pair.write("host/mine", "mine");
    pair.copied().send().await.unwrap();
    pair.write("place/work", "work");
    // Long paths fill a listing soonest.
    let deep = pair.at(&format!("place/many/{}", format!("{}/", "n".repeat(250)).repeat(14)));
    fs::create_dir_all(&deep).unwrap();
    (0..9000).for_each(|number| symlink("x", deep.join(format!("{number:0250}"))).unwrap());
    assert!(pair.fetch().await.unwrap_err().to_string().contains("too many files"));

    pair.copied().send().await.unwrap();
    fs::remove_dir_all(pair.at("place/many")).unwrap();
    pair.fetch().await.unwrap();
    assert_eq!(pair.names("host"), ["mine", "work"]);
}

#[tokio::test]
async fn commits_that_cannot_come_back_are_an_error_in_each_repository_that_was_sent() {
    let pair = Pair::new(None, Allowances::default()).await;
    pair.write_repository("host/nested", "first");
    pair.copied().send().await.unwrap();
    let fetch_commits = async || pair.copied().fetch_commits(&mut Allowance::new(&pair.spec)).await;
    pair.write_repository("place/cache", "first");
    fetch_commits().await.unwrap();
    pair.write_repository("place/nested", "second");
    assert!(fetch_commits().await.unwrap_err().to_string().contains("could not bundle"));
}

#[tokio::test]
async fn a_scan_reads_only_the_files_that_have_changed() {
    let pair = Pair::new(None, Allowances::default()).await;
    let (file, cache) = (pair.at("host/file"), state::scan_cache(&pair.spec.private));
    fs::write(&file, "first").unwrap();
    let scanned = async || pair.copied().scan_host().await.unwrap().0.pop_first().unwrap().1;
    // A file that has only just changed is not remembered.
    while !cache.exists() {
        assert_eq!(scanned().await, file_of(b"first"));
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    let mut remembered = fs::read(&cache).unwrap();
    *remembered.last_chunk_mut().unwrap() = <[u8; 32]>::from(Sha256::digest("false"));
    fs::write(&cache, remembered).unwrap();
    assert_eq!(scanned().await, file_of(b"false"));

    let modified = file.metadata().unwrap().modified().unwrap();
    fs::write(&file, "other").unwrap();
    fs::File::open(&file).unwrap().set_modified(modified).unwrap();
    assert_eq!(scanned().await, file_of(b"other"));
}

#[tokio::test]
async fn an_executor_cannot_send_back_more_than_the_settings_allow() {
    let names: Vec<_> = (0..20).map(|number| format!("large/{number}")).collect();
    let mut entries = vec![("large", Entry::Folder), ("small", file_of(b""))];
    entries.extend(names.iter().map(|name| (&name[..], file_of(&vec![0; CHUNK_BYTES]))));
    entries.push(("large/endless", Entry::File { mode: 0, size: u64::MAX, hash: String::new() }));
    for (max_copy_mib, max_copy_files, files) in [(Some(3), None, 4), (None, Some(7), 6)] {
        let allowances = Allowances { max_copy_mib, max_copy_files, ..Allowances::default() };
        let pair = Pair::new(Some(&listing(&entries)), allowances).await;
        assert!(pair.fetch().await.unwrap_err().to_string().contains("no room for"));
        let arrived = pair.contents("host");
        assert_eq!((arrived.len(), arrived.contains_key(Path::new("small"))), (files, true));
    }
}

/// No listing changes anything outside the workspace, in git's data, or in a file that the user has changed.
#[test]
fn fuzz_trees() {
    async fn fetch_from_a_liar(listing: &[u8]) -> Pair {
        let pair =
            Pair::new(Some(listing), Allowances { max_copy_mib: Some(2), ..Allowances::default() }).await;
        fs::create_dir_all(pair.at("host/bare")).unwrap();
        fs::create_dir_all(pair.at("host/sub/.git")).unwrap();
        for (path, content) in
            [("host/.git", "gitdir: bare"), ("host/mine", "mine"), ("outside/file", "outside")]
        {
            fs::write(pair.at(path), content).unwrap();
        }
        symlink("../outside", pair.at("host/link")).unwrap();
        let before = pair.contents("");
        _ = pair.fetch().await;

        let mut after = pair.contents("");
        assert!(before.iter().all(|(path, content)| after.remove(path).as_ref() == Some(content)));
        for path in after.keys().filter(|path| !path.starts_with("private")) {
            let is_inside =
                path.starts_with("host") && !path.starts_with("host/bare") || path.starts_with("rescued");
            assert!(is_inside && !path.iter().any(|name| name.eq_ignore_ascii_case(".git")), "{path:?}");
        }
        pair
    }
    fn played(listing: &[u8]) -> Pair {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
        runtime.block_on(fetch_from_a_liar(listing))
    }
    let beneath =
        |folder: &str, entry| listing(&[(folder, entry), (&format!("{folder}/file"), file_of(b""))]);
    assert!(played(&beneath("new", Entry::Folder)).at("host/new/file").exists());
    let folders = ["new", "link", "mine", "bare", ".GIT", "..", "../outside", "/tmp", "."];
    let mut seeds = folders.map(|folder| beneath(folder, Entry::Folder)).to_vec();
    seeds.push([beneath("sub", Entry::Folder), beneath("sub/.git", Entry::Folder)].concat());
    seeds.push(beneath("new", Entry::Link { target: b"../outside".to_vec() }));
    seeds.push(listing(&[
        ("mine", file_of(b"")),
        ("link", Entry::Unknown),
        ("sub", Entry::Link { target: vec![46] }),
    ]));
    crate::fuzz::fuzz(crate::fuzz::with_mutations(seeds, 200), |bytes| {
        for path in Tree::decode(bytes).unwrap_or_default().0.keys().map(TreePath::as_path) {
            let is_name = |part| matches!(part, std::path::Component::Normal(_));
            assert!(path.file_name().is_some() && path.components().all(is_name), "{path:?}");
        }
        if Tree::decode_scan(bytes).is_ok() {
            played(bytes);
        }
    });
}
