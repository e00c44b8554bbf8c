//! The line editor, and its history.

use std::{io, pin::pin};

use liner::{BasicCompleter, Context, Editor, Emacs, KeyMap, Prompt};
use termion::event::Key;

use super::keys::{self, Input};
use crate::cli::{keyboard, output::printable};

pub enum Line {
    Text(String),
    Interrupted,
    /// Ctrl-D, or a terminal that is gone.
    End,
}

/// Dropping it gives the terminal its own settings back.
#[derive(Default)]
pub struct LineEditor {
    /// The oldest first. The library's own history stays empty, since it would suggest old prompts at every key.
    history: Vec<String>,
}

impl LineEditor {
    pub fn remember(&mut self, line: &str) {
        let line = printable(line);
        if !line.trim().is_empty() && self.history.last().is_none_or(|last| *last != line) {
            self.history.push(line.into_owned());
        }
    }

    /// Reads a line, or gives it up at `interrupt`.
    pub async fn read(&mut self, prompt: &str, interrupt: impl Future) -> Line {
        keyboard::by_key();
        let line = self.edit(prompt, interrupt).await.unwrap_or(Line::End);
        if let Line::Text(text) = &line {
            self.remember(text);
        }
        line
    }

    async fn edit(&self, prompt: &str, interrupt: impl Future) -> io::Result<Line> {
        let mut context = Context::new();
        let mut editor = Editor::new(io::stderr(), Prompt::from(prompt), None, &mut context)?;
        let mut keymap = Emacs::new();
        let mut no_completions = BasicCompleter::new(Vec::<String>::new());
        let mut interrupt = pin!(interrupt);
        // The history and the new line, with what has been done to each.
        let mut lines = [&self.history[..], &[String::new()]].concat();
        let mut shown = self.history.len();
        loop {
            let input = tokio::select! {
                biased;
                _ = &mut interrupt => {
                    editor.move_cursor_to_end_of_line()?;
                    editor.insert_str_after_cursor("^C")?;
                    return editor.handle_newline().map(|_| Line::Interrupted);
                }
                input = keys::next() => input,
            };
            match input {
                None => return Ok(Line::End),
                Some(Input::Paste(text)) => editor.insert_str_after_cursor(&printable(&text))?,
                Some(Input::Key(key @ (Key::Up | Key::Down | Key::Ctrl('p' | 'n')))) => {
                    lines[shown] = editor.current_buffer().to_string();
                    let is_back = matches!(key, Key::Up | Key::Ctrl('p'));
                    shown = if is_back { shown.saturating_sub(1) } else { self.history.len().min(shown + 1) };
                    editor.move_cursor_to_end_of_line()?;
                    editor.delete_all_before_cursor()?;
                    editor.insert_str_after_cursor(&lines[shown])?;
                }
                Some(Input::Key(Key::Ctrl('r' | 's'))) => {}
                Some(Input::Key(Key::Char('\n')))
                    if editor.current_buffer().char_before(editor.cursor()) == Some('\\') =>
                {
                    editor.delete_before_cursor()?;
                    editor.insert_after_cursor('\n')?;
                }
                Some(Input::Key(key)) => {
                    if keymap.handle_key(key, &mut editor, &mut no_completions)? {
                        return Ok(Line::Text(editor.into()));
                    }
                }
            }
        }
    }
}

impl Drop for LineEditor {
    fn drop(&mut self) {
        keyboard::by_line();
    }
}
