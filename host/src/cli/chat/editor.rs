//! The line editor, and its history.

use std::io;

use rustyline::{Config, DefaultEditor, error::ReadlineError};
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;
use turnhost::Error;

use crate::cli::{invalid, keyboard, output::printable};

const HISTORY_LINES_MAX: usize = 1000;
const PLAIN_TERMINALS: [&str; 3] = ["cons25", "dumb", "emacs"];

pub enum Line {
    Text(String),
    /// Ctrl-C.
    Interrupted,
    /// Ctrl-D, or the end of the terminal or of the chat.
    End,
}

/// Dropping it gives the terminal its own settings back.
pub struct LineEditor {
    /// A thread has it while a line is read.
    editor: Option<DefaultEditor>,
    end: CancellationToken,
}

impl LineEditor {
    /// From `end` on, it reads nothing more.
    pub fn new(end: CancellationToken) -> Result<Self, Error> {
        // There the editor would leave lines to the terminal, and a question could come in the middle of one.
        if std::env::var("TERM").is_ok_and(|term| PLAIN_TERMINALS.contains(&term.to_lowercase().as_str())) {
            return Err(invalid(
                "chat cannot edit lines with this TERM; set another, or use `turnhost run --continue`",
            ));
        }
        // `keyboard` has pastes bracketed, also between lines.
        let config = Config::builder().bracketed_paste(false).max_history_size(HISTORY_LINES_MAX);
        let editor = config.and_then(|config| DefaultEditor::with_config(config.build()));
        let editor = editor.map_err(|error| invalid(format!("cannot use the terminal: {error}")))?;
        Ok(Self { editor: Some(editor), end })
    }

    pub fn remember(&mut self, line: &str) {
        if let Some(editor) = &mut self.editor {
            _ = editor.add_history_entry(printable(line));
        }
    }

    pub async fn read(&mut self, prompt: &'static str) -> Line {
        let Some(mut editor) = self.editor.take().filter(|_| !self.end.is_cancelled()) else {
            return Line::End;
        };
        keyboard::by_key();
        // Detached, since nothing can make the read return.
        let (sender, receiver) = oneshot::channel();
        std::thread::spawn(move || _ = sender.send((read_message(&mut editor, prompt), editor)));
        let Some(Ok((message, editor))) = self.end.run_until_cancelled(receiver).await else {
            return Line::End;
        };
        self.editor = Some(editor);
        match message {
            Ok(text) => {
                self.remember(&text);
                Line::Text(text)
            }
            Err(ReadlineError::Interrupted) => Line::Interrupted,
            Err(ReadlineError::Io(error)) if error.kind() == io::ErrorKind::InvalidData => {
                _ = rustix::io::write(io::stderr(), b"that was not UTF-8; have the terminal send UTF-8\n");
                Line::Text(String::new())
            }
            Err(_) => Line::End,
        }
    }
}

impl Drop for LineEditor {
    fn drop(&mut self) {
        keyboard::by_line();
    }
}

/// A line that ends with a backslash goes on in the next.
fn read_message(editor: &mut DefaultEditor, prompt: &str) -> rustyline::Result<String> {
    let mut message = editor.readline(prompt)?;
    while let Some(start) = message.strip_suffix('\\') {
        message = format!("{start}\n{}", editor.readline("  ")?);
    }
    Ok(message)
}
