//! As much of Markdown as tells what a model quotes from what it means.

/// Whether what follows `before` is in a fenced block or a code span.
pub(super) fn is_in_code(before: &str) -> bool {
    let is_fence = |line: &&str| ["```", "~~~"].iter().any(|fence| line.trim_start().starts_with(fence));
    let line = before.rsplit('\n').next().unwrap_or_default();
    before.lines().filter(is_fence).count() % 2 == 1 || line.matches('`').count() % 2 == 1
}

/// The text before the fenced block that ends `text`, and that block's content.
pub(super) fn last_block(text: &str) -> Option<(&str, &str)> {
    let (before, block) = text.trim_end().strip_suffix("```")?.rsplit_once("```")?;
    Some((before, block.trim_start_matches(|c: char| c == '_' || c.is_alphanumeric()).trim()))
}
