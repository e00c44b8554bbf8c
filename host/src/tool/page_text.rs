//! A web page as text, with its headings, lists, tables, code and links in Markdown's notation.
//!
//! It reads tokens and builds no tree, so its time and memory follow the page's size however that nests.

use html5gum::{StartTag, Token, Tokenizer, naive_next_state};
use turnhost_contracts::limits::RESULT_KEPT_BYTES_MAX;
use url::Url;

/// Elements whose content a reader does not see.
const UNSEEN: [&str; 6] = ["script", "style", "template", "svg", "iframe", "noembed"];
const PARAGRAPHS: [&str; 8] = ["p", "table", "blockquote", "section", "article", "main", "title", "hr"];
const LINES: [&str; 19] = [
    "div",
    "br",
    "tr",
    "ul",
    "ol",
    "dl",
    "dt",
    "dd",
    "nav",
    "header",
    "footer",
    "aside",
    "form",
    "figure",
    "figcaption",
    "caption",
    "details",
    "summary",
    "option",
];

/// `url` is the page's own, from which its links start.
pub(super) fn page_text(html: &str, url: &Url) -> String {
    let mut page = Page { base: url.clone(), text: String::new(), unseen: None, code_depth: 0, link: None };
    let mut tokens = Tokenizer::new(html);
    while let Some(Ok(token)) = tokens.next() {
        match token {
            Token::StartTag(tag) => {
                // No script runs here, so `noscript` holds markup. SVG and XHTML may close any element at once.
                let has_content = !tag.self_closing && *tag.name != b"noscript";
                if let Some(raw) = naive_next_state(&tag.name).filter(|_| has_content) {
                    tokens.set_state(raw);
                }
                page.start(&String::from_utf8_lossy(&tag.name), &tag);
            }
            Token::EndTag(tag) => page.end(&String::from_utf8_lossy(&tag.name)),
            Token::String(words) if page.unseen.is_none() => page.words(&String::from_utf8_lossy(&words)),
            _ => {}
        }
        // Links can make the text longer than the page.
        if page.text.len() > RESULT_KEPT_BYTES_MAX {
            break;
        }
    }
    page.text.trim().to_owned()
}

struct Page {
    base: Url,
    text: String,
    /// The unseen element that is open, and how many of its kind are.
    unseen: Option<(String, usize)>,
    code_depth: usize,
    /// The open link's target, and where its words start in `text`.
    link: Option<(Url, usize)>,
}

impl Page {
    fn start(&mut self, name: &str, tag: &StartTag<()>) {
        let attribute =
            |name: &str| tag.attributes.get(name.as_bytes()).map(|value| String::from_utf8_lossy(value));
        let target = || self.base.join(&attribute("href").filter(|href| !href.starts_with('#'))?).ok();
        let is_empty = tag.self_closing;
        if let Some((open, depth)) = &mut self.unseen {
            *depth += usize::from(open == name && !is_empty);
            return;
        }
        match name {
            _ if UNSEEN.contains(&name) && !is_empty => self.unseen = Some((name.to_owned(), 1)),
            "base" => self.base = target().unwrap_or_else(|| self.base.clone()),
            "a" if self.code_depth == 0 => {
                let target = target().filter(|url| matches!(url.scheme(), "http" | "https" | "mailto"));
                self.link = target.map(|url| (url, self.text.len()));
            }
            "img" => self.words(&attribute("alt").unwrap_or_default()),
            "br" if self.code_depth > 0 => self.text.push('\n'),
            "li" => self.begin_line(1, "- "),
            "td" | "th" => self.words(" | "),
            "pre" => {
                self.begin_line(2, "```\n");
                self.code_depth += 1;
            }
            _ => match heading_level(name) {
                Some(level) => self.begin_line(2, &format!("{} ", "#".repeat(level))),
                None => self.boundary(name),
            },
        }
    }

    fn end(&mut self, name: &str) {
        if let Some((open, depth)) = &mut self.unseen {
            *depth -= usize::from(open == name);
            self.unseen.take_if(|(_, depth)| *depth == 0);
            return;
        }
        match name {
            "a" => self.end_link(),
            "pre" if self.code_depth > 0 => {
                self.code_depth -= 1;
                self.begin_line(1, "```\n\n");
            }
            _ => self.boundary(name),
        }
    }

    /// What the start and the end of an element both do.
    fn boundary(&mut self, name: &str) {
        match name {
            "code" if self.code_depth == 0 => self.text.push('`'),
            // A list's item and a table's cell keep their first block on their own line.
            _ if self.text.ends_with("\n- ") || self.text.ends_with("| ") && name != "tr" => {}
            _ if PARAGRAPHS.contains(&name) || heading_level(name).is_some() => self.begin_line(2, ""),
            _ if LINES.contains(&name) => self.begin_line(1, ""),
            _ => {}
        }
    }

    fn end_link(&mut self) {
        let Some((url, start)) = self.link.take() else { return };
        let Some(words) = self.text.get(start..).filter(|words| !words.trim().is_empty()) else { return };
        let range = start + (words.len() - words.trim_start().len())..start + words.trim_end().len();
        self.text.insert_str(range.end, &format!("]({url})"));
        self.text.insert(range.start, '[');
    }

    fn words(&mut self, words: &str) {
        if self.code_depth > 0 {
            return self.text.push_str(words);
        }
        for character in words.chars() {
            if !character.is_whitespace() {
                self.text.push(character);
            } else if !self.text.ends_with([' ', '\n']) {
                self.text.push(' ');
            }
        }
    }

    /// Ends the text with at least this many line breaks, and then adds `start`.
    fn begin_line(&mut self, breaks: usize, start: &str) {
        self.text.truncate(self.text.trim_end_matches(' ').len());
        let present = self.text.bytes().rev().take(breaks).take_while(|byte| *byte == b'\n').count();
        self.text.push_str(&"\n".repeat(breaks - present));
        self.text.push_str(start);
    }
}

fn heading_level(name: &str) -> Option<usize> {
    name.strip_prefix('h')?.parse().ok().filter(|level| (1..=6).contains(level))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn only_what_a_reader_with_no_scripts_cannot_see_is_left_out() {
        for html in [
            "<noscript><p>Body</p></noscript>",
            "<svg><title/></svg><p>Body",
            "<script src='a.js'/><p>Body",
            "<script>if (a <b) write('<p>x<style>')</script>Body",
        ] {
            assert_eq!(page_text(html, &"http://localhost".parse().unwrap()), "Body", "{html}");
        }
    }

    proptest! {
        #[test]
        fn the_words_of_any_soup_of_tags_survive(
            parts in prop::collection::vec("</?(a href=x|pre|li|td|tr|p|h2|code|br)>|é| |\n", 0..40),
        ) {
            let html = parts.concat();
            let text = page_text(&html, &"http://localhost".parse().unwrap());
            prop_assert_eq!(text.matches('é').count(), html.matches('é').count());
        }
    }
}
