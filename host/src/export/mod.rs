//! A run in other programs' formats. All of it is derived from the journal.

mod atif;
mod pinchbench;
mod timing;

use std::{fmt, str::FromStr, time::Duration};

use turnhost_checkpoints::{Entry, ReceiptWriter, RunFilter, read_journal};
use turnhost_contracts::{
    Error, ErrorCode, Message, RunId,
    record::{Content, Millis},
};

use crate::{Host, inspect::entries, nearest::nearest};

/// What [`Host::export`] can write.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ExportFormat {
    /// A trajectory in Harbor's Agent Trajectory Interchange Format, version 1.8.
    Atif,
    /// The transcript that PinchBench's graders take.
    Pinchbench,
    /// The run's journal as JSON lines, signed by the host, for [`verify_receipt`](crate::verify_receipt).
    Receipt,
    /// A receipt with no text from the user, the model or tools. It verifies all the same.
    ReceiptWithoutContent,
}

impl ExportFormat {
    const ALL: &[Self] = &[Self::Atif, Self::Pinchbench, Self::Receipt, Self::ReceiptWithoutContent];

    fn name(self) -> &'static str {
        match self {
            Self::Atif => "atif",
            Self::Pinchbench => "pinchbench",
            Self::Receipt => "receipt",
            Self::ReceiptWithoutContent => "receipt-without-content",
        }
    }
}

impl fmt::Display for ExportFormat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for ExportFormat {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let found = Self::ALL.iter().find(|format| format.name().eq_ignore_ascii_case(text.trim()));
        found.copied().ok_or_else(|| {
            let hint = nearest(text, Self::ALL.iter().map(|format| format.name()));
            Error::new(ErrorCode::InvalidInput, format!("there is no format {text:.64?}; {hint}"))
        })
    }
}

/// A run's journal, and those of its thread's earlier turns, which the model was shown too.
struct Conversation {
    earlier: Vec<Entry>,
    own: Vec<Entry>,
}

impl Host {
    /// A run as far as it has got. A receipt covers the run alone. The other formats are one line of JSON, in
    /// which the earlier turns of its thread come first.
    pub async fn export(&self, run: RunId, format: ExportFormat) -> Result<String, Error> {
        let document = match format {
            ExportFormat::Atif => atif::trajectory(&self.show(run).await?, &self.conversation(run).await?),
            ExportFormat::Pinchbench => pinchbench::transcript(&self.conversation(run).await?),
            ExportFormat::Receipt => return self.receipt(run, true).await,
            ExportFormat::ReceiptWithoutContent => return self.receipt(run, false).await,
        };
        Ok(document.to_string())
    }

    /// The run's journal so far, verified and then signed.
    async fn receipt(&self, run: RunId, with_content: bool) -> Result<String, Error> {
        let row = self.0.row(run).await?;
        let mut receipt = ReceiptWriter::new(run, row.status, with_content.then(|| row.secret.clone()));
        read_journal(&**self.0.store().await?, &row, 0, row.head, |_, row| receipt.push(&row)).await?;
        Ok(receipt.finish(self.0.key().await?))
    }

    async fn conversation(&self, run: RunId) -> Result<Conversation, Error> {
        let row = self.0.row(run).await?;
        let (thread, mut earlier) = (RunFilter::Thread(row.thread), Vec::new());
        for turn in self.0.store().await?.runs(thread).await?.iter().rev().filter(|it| it.turn < row.turn) {
            earlier.extend(entries(&self.0, turn, 1, turn.head).await?);
        }
        Ok(Conversation { earlier, own: entries(&self.0, &row, 1, row.head).await? })
    }
}

fn message(entry: &Entry) -> Option<&Message> {
    match &entry.content {
        Some(Content::Message(message)) => Some(message),
        Some(Content::Reply(reply)) => Some(reply),
        _ => None,
    }
}

fn timestamp(at: Millis) -> String {
    humantime::format_rfc3339_millis(std::time::UNIX_EPOCH + Duration::from_millis(at)).to_string()
}
