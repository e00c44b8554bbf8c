//! Fuzzes the rewriting of toolchains' settings.

use super::{
    formats::{Filter, Format},
    secrets::without_login,
};
use crate::fuzz::Parser;

pub(crate) const TOOLCHAIN_SETTINGS: Parser = Parser {
    seeds: &[
        b"; note\n@own:registry=https://u:p@a.example/\n//a.example/:_authToken=t\n[global]\nindex_url = \"a\"\n  b\n",
        b"other = 1\n[source.a]\nreplace-with = 'b'\n[source.b]\nregistry = 'https://a.example'\nlist = [1, 'x']\n",
        b"<settings><servers>s</servers><mirrors><mirror><url>a&amp;b</url><!-- c --></mirror></mirrors></settings>",
        b"https://u:p@a.example/simple,http://b.example/token/x https://c.example/?signature # note\n",
    ],
    check: toolchain_settings,
};

/// No login is left in a value, and no value is written but the filter's.
fn toolchain_settings(bytes: &[u8]) {
    let texts = [String::from_utf8_lossy(bytes).into_owned()];
    let kept = without_login("url", &texts[0]).unwrap_or_default();
    for rest in kept.split("://").skip(1) {
        assert!(!rest.split(['/', ' ', '\n', ',']).next().unwrap().contains('@'), "{kept}");
    }

    let value = |_: &str, _: &str| Some("filtered".to_owned());
    let filter = Filter { kept: "registry index-url source mirrors", value: &value };
    let ini = Format::Ini.rewrite(&texts, &filter).unwrap();
    assert!(ini.lines().all(|line| line.starts_with('[') || line.ends_with("=filtered")), "{ini}");
    if let Some(written) = Format::Toml.rewrite(&texts, &filter) {
        let table: toml::Table = written.parse().unwrap();
        assert!(table.keys().all(|name| super::lists(filter.kept, name)), "{written}");
        assert!(table.values().all(is_filtered), "{written}");
    }
    if let Some(written) = Format::Xml.rewrite(&texts, &filter) {
        let document = roxmltree::Document::parse(&written).unwrap();
        let mut words = document.descendants().filter_map(|node| node.text());
        assert!(words.all(|text| matches!(text.trim(), "" | "filtered")), "{written}");
    }
}

fn is_filtered(value: &toml::Value) -> bool {
    match value {
        toml::Value::String(text) => text == "filtered",
        toml::Value::Array(items) => items.iter().all(is_filtered),
        toml::Value::Table(table) => table.values().all(is_filtered),
        _ => true,
    }
}
