//! `diff` and `undo`.

use turnhost::{Error, FileChange, FileStat, Host, PatchQuery, RunId, Undo};

use super::{
    output::{Console, counted},
    report::profile_flag,
};
use crate::set_if::SetIf;

const PATHS_NAMED_MAX: usize = 10;

pub async fn diff(
    host: &Host,
    run: RunId,
    step: Option<u32>,
    stat: bool,
    console: &Console,
) -> Result<(), Error> {
    let mut patch = host.patch(run, PatchQuery::default().set_if(step, PatchQuery::step)).await?;
    if console.json {
        let text = (!stat).then_some(std::mem::take(&mut patch.text));
        return console
            .object(&serde_json::json!({ "patch": text, "files": patch.files, "notes": patch.notes }));
    }
    if patch.files.is_empty() {
        console.note("no files changed");
    } else if stat {
        console.line(&stat_lines(&patch.files).join("\n"))?;
    } else if console.stdout_is_terminal() {
        console.line(patch.text.trim_end_matches('\n'))?;
    } else {
        console.write(patch.text.as_bytes())?;
    }
    patch.notes.iter().for_each(|note| console.note(&format!("warning: {note}")));
    Ok(())
}

/// Gives the run that records the undo, unless there was nothing to do.
pub async fn undo(host: &Host, run: RunId, options: Undo, console: &Console) -> Result<Option<RunId>, Error> {
    let undone = host.undo(run, options).await?;
    if console.json {
        return console.object(&undone).map(|()| undone.run);
    }
    if !undone.files.is_empty() {
        console.line(&file_lines(&undone.files).join("\n"))?;
    }
    undone.notes.iter().for_each(|note| console.note(&format!("warning: {note}")));
    if !undone.left_out.is_empty() {
        console.note(&format!("not in snapshots, and so not touched: {}", path_list(&undone.left_out)));
    }
    console.note(&match undone.run {
        Some(own) => format!("undone. To take that back: turnhost undo {own}{}", profile_flag(host)),
        None => "there is nothing to undo".to_owned(),
    });
    Ok(undone.run)
}

/// A line for each file, and one with the totals, as `git diff --stat` gives them.
fn stat_lines(files: &[FileStat]) -> Vec<String> {
    const WIDTH_MAX: usize = 60;
    let width =
        files.iter().map(|file| one_line(&file.path).chars().count()).max().unwrap_or(0).min(WIDTH_MAX);
    let line = |FileStat { path, change, insertions, deletions, binary, .. }: &FileStat| {
        let lines = if *binary { "binary".to_owned() } else { format!("+{insertions} -{deletions}") };
        format!(" {:width$} | {change:8} {lines}", one_line(path))
    };
    let insertions = counted(files.iter().map(|file| file.insertions).sum(), "insertion");
    let deletions = counted(files.iter().map(|file| file.deletions).sum(), "deletion");
    let totals = format!(" {}, {insertions}(+), {deletions}(-)", files_changed(files.len() as u32));
    files.iter().map(line).chain([totals]).collect()
}

pub fn file_lines(files: &[FileChange]) -> Vec<String> {
    files.iter().map(|file| format!("{:<8}  {}", file.change, one_line(&file.path))).collect()
}

/// The first few, and the number of the rest.
pub fn path_list(paths: &[String]) -> String {
    let named: Vec<_> = paths.iter().take(PATHS_NAMED_MAX).map(|path| one_line(path)).collect();
    match paths.len() - named.len() {
        0 => named.join(", "),
        more => format!("{} and {more} more", named.join(", ")),
    }
}

pub fn files_changed(count: u32) -> String {
    format!("{} changed", counted(count.into(), "file"))
}

/// Keeps a name with a line break from posing as two paths.
pub fn one_line(path: &str) -> String {
    path.replace('\n', "\\n")
}
