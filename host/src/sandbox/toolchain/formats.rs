//! Rewrites settings files with only the settings that a filter keeps. Comments never come along.

use std::collections::BTreeMap;

use roxmltree::{Document, Node};
use toml::{Table, Value};

use super::{lists, secrets::without_login};

#[derive(Clone, Copy)]
pub(super) enum Format {
    /// `name = value`, with or without sections.
    Ini,
    Toml,
    Xml,
    /// A name and its values on each line. All names are kept.
    Lines,
}

pub(super) struct Filter<'a> {
    /// The outermost names to keep.
    pub kept: &'a str,
    /// Given a name and a text beneath one of those, the text to write.
    pub value: &'a dyn Fn(&str, &str) -> Option<String>,
}

impl Format {
    /// Merges `texts`, of which later ones win. One that cannot be parsed gives nothing.
    pub(super) fn rewrite(self, texts: &[String], filter: &Filter) -> Option<String> {
        match self {
            Self::Ini => Some(ini(texts, filter)),
            Self::Toml => toml(texts, filter),
            Self::Xml => xml(texts.last()?, filter),
            Self::Lines => {
                let lines = texts.last()?.lines().filter_map(|line| line.split('#').next());
                Some(lines.filter_map(|line| Some((filter.value)("", line.trim())? + "\n")).collect())
            }
        }
    }
}

fn ini(texts: &[String], filter: &Filter) -> String {
    let mut sections = BTreeMap::<&str, BTreeMap<&str, String>>::new();
    for text in texts {
        let (mut section, mut last) = ("", None);
        for line in text.lines().filter(|line| !line.trim_start().starts_with(['#', ';'])) {
            let trimmed = line.trim();
            // pip's lists go on in indented lines.
            let continued = last.filter(|_| line.starts_with([' ', '\t']) && !section.is_empty());
            let is_setting = |name: &str| !name.contains("://");
            match (trimmed.split_once('=').filter(|(name, _)| is_setting(name)), continued) {
                _ if trimmed.starts_with('[') => (section, last) = (trimmed, None),
                (Some((name, value)), _) => {
                    sections
                        .entry(section)
                        .or_default()
                        .insert(name.trim(), value.trim().trim_matches('"').into());
                    last = Some(name.trim());
                }
                (None, Some(name)) => {
                    sections.entry(section).or_default().entry(name).or_default().extend([" ", trimmed]);
                }
                (None, None) => {}
            }
        }
    }
    let mut text = String::new();
    for (section, settings) in sections {
        let rewrite = |(name, value): (&&str, &String)| {
            // npm has `@scope:registry`.
            let plain = name.rsplit(':').next()?.to_lowercase().replace('_', "-");
            let is_kept = lists(filter.kept, &plain) && !name.starts_with("//");
            Some(format!("{name}={}\n", is_kept.then(|| (filter.value)(&plain, value.trim()))??))
        };
        let lines: String = settings.iter().filter_map(rewrite).collect();
        if !lines.is_empty() && !section.is_empty() {
            text.extend([section, "\n"]);
        }
        text.push_str(&lines);
    }
    text
}

fn toml(texts: &[String], filter: &Filter) -> Option<String> {
    let mut merged = Table::new();
    for (name, value) in texts.iter().filter_map(|text| text.parse::<Table>().ok()).flatten() {
        match (merged.get_mut(&name), value) {
            _ if !lists(filter.kept, &name) => {}
            (Some(Value::Table(earlier)), Value::Table(later)) => earlier.extend(later),
            (_, value) => _ = merged.insert(name, value),
        }
    }
    toml::to_string(&toml_value("", Value::Table(merged), filter)?).ok()
}

fn toml_value(name: &str, value: Value, filter: &Filter) -> Option<Value> {
    match value {
        Value::String(text) => (filter.value)(name, &text).map(Value::String),
        // A list of arguments is of no use with one missing.
        Value::Array(items) => {
            let kept = items.into_iter().map(|item| toml_value(name, item, filter));
            kept.collect::<Option<_>>().map(Value::Array)
        }
        Value::Table(table) => {
            let entry = |(name, value): (String, Value)| {
                let is_harmless =
                    !name.contains("://") || without_login("", &name).is_some_and(|kept| kept == name);
                Some((name.clone(), toml_value(&name, value, filter).filter(|_| is_harmless)?))
            };
            let names: Vec<_> = table.keys().cloned().collect();
            let mut kept: Table = table.into_iter().filter_map(entry).collect();
            let lost: Vec<_> = names.into_iter().filter(|name| !kept.contains_key(name)).collect();
            // Cargo stops at a source that is replaced with one that is not there.
            kept.retain(|_, source| {
                source
                    .get("replace-with")
                    .and_then(Value::as_str)
                    .is_none_or(|other| !lost.iter().any(|name| name == other))
            });
            // An index is invalid without its place, and variables may hold anything.
            let is_valid = !lost.iter().any(|name| lists("url registry local-registry directory git", name));
            (is_valid && name != "env" && !name.ends_with("_env")).then_some(Value::Table(kept))
        }
        // The sandbox's caches start empty.
        _ if name == "offline" => None,
        other => Some(other),
    }
}

fn xml(text: &str, filter: &Filter) -> Option<String> {
    let document = Document::parse(text).ok()?;
    let root = document.root_element();
    let kept =
        root.children().filter(|child| child.is_element() && lists(filter.kept, child.tag_name().name()));
    let content: String = kept.filter_map(|child| xml_element(child, filter, XML_DEPTH_MAX)).collect();
    Some(format!("<{0}>\n{content}</{0}>\n", root.tag_name().name()))
}

const XML_DEPTH_MAX: usize = 16;

fn xml_element(element: Node, filter: &Filter, depth: usize) -> Option<String> {
    let name = element.tag_name().name();
    // Builds keep anything in these, under any name.
    if name == "properties" || depth == 0 {
        return None;
    }
    let content = if element.children().any(|child| child.is_element()) {
        let mut content = "\n".to_owned();
        for child in element.children().filter(Node::is_element) {
            match xml_element(child, filter, depth - 1) {
                Some(text) => content.push_str(&text),
                // A mirror or a repository is invalid without it.
                None if child.has_tag_name("url") => return None,
                None => {}
            }
        }
        content
    } else {
        let text: String =
            element.children().filter(Node::is_text).filter_map(|child| child.text()).collect();
        (filter.value)(name, text.trim())?.replace('&', "&amp;").replace('<', "&lt;")
    };
    Some(format!("<{name}>{content}</{name}>\n"))
}
