//! `export`, `verify` and `replay`.

use std::path::Path;

use turnhost::{Error, ExportFormat, Host, Isolation};

use super::{FAILED, files::one_line, input, output::Console};

pub async fn export(host: &Host, run: &str, format: ExportFormat, console: &Console) -> Result<(), Error> {
    let text = host.export(host.find_run(run).await?, format).await?;
    match format {
        // A receipt's bytes are signed, so only a terminal gets them escaped.
        ExportFormat::Receipt | ExportFormat::ReceiptWithoutContent if !console.stdout_is_terminal() => {
            console.write(text.as_bytes())
        }
        _ => console.document(text.trim_end()),
    }
}

pub fn verify(
    file: &Path,
    public_key: &str,
    folder: Option<&Path>,
    step: Option<u32>,
    console: &Console,
) -> Result<u8, Error> {
    let receipt = input::receipt(file)?;
    let verified = turnhost::verify_receipt(&receipt, public_key)?;
    let content = if verified.content { "with" } else { "without" };
    let mut text = format!(
        "verified: run {}, {}, {} records {content} content",
        verified.run, verified.status, verified.records
    );
    let mut json = serde_json::json!(verified);
    if let Some(folder) = folder {
        let matched =
            super::runtime(1)?.block_on(turnhost::verify_folder(&receipt, public_key, folder, step))?;
        text += &format!("\n{} matches its root {}", folder.display(), matched.root);
        if !matched.left_out.is_empty() {
            let paths: Vec<_> = matched.left_out.iter().map(|path| one_line(path)).collect();
            text += &format!("\nnot compared: {}", paths.join(", "));
            if !matched.same_left_out {
                text +=
                    "\nthe run left out other paths than these, so look at each before you trust the folder";
            }
        }
        json["folder"] = serde_json::json!(matched);
    }
    console.report(&json, || text).map(|()| 0)
}

pub async fn replay(
    host: &Host,
    run: &str,
    worker: Option<&str>,
    isolation: Option<Isolation>,
    console: &Console,
) -> Result<u8, Error> {
    let replayed = host.replay(host.find_run(run).await?, worker, isolation).await?;
    let (lane, matched) = (&replayed.lane, replayed.matched);
    console.report(&replayed, || match &replayed.difference {
        None => format!("{lane} made all {matched} model requests as recorded"),
        Some(difference) => format!(
            "{lane} differs at model request {}\n  recorded: {}\n  replayed: {}",
            matched + 1,
            difference.recorded,
            difference.replayed
        ),
    })?;
    Ok(if replayed.difference.is_some() { FAILED } else { 0 })
}
