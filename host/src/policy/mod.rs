//! Decides whether a call runs, waits for a person, or is refused.

#[cfg(test)]
pub(crate) mod fuzz;
mod pattern;

use std::{collections::BTreeSet, path::Path};

use serde_json::json;
use turnhost_contracts::{CallId, Error, ErrorCode, Permission, Rule, ToolCall, record::Setup};

use crate::tool::{Effect, Toolbox, builtin};

/// The rules of one run.
pub(crate) struct Policy {
    /// In falling precedence.
    layers: Vec<Vec<Rule>>,
    asks_outside: bool,
    workspace: pattern::Workspace,
}

impl Policy {
    pub(crate) fn new(setup: &Setup) -> Self {
        let layers = std::iter::once(&setup.run_rules).chain(&setup.host_rules).cloned().collect();
        let workspace =
            pattern::Workspace { path: setup.workspace.clone(), may_be_copied: setup.driver.is_some() };
        Self { layers, asks_outside: setup.asks_outside, workspace }
    }

    /// The rules of the settings alone, for what a caller does to a workspace outside any run.
    pub(crate) fn of_operator(layers: &[Vec<Rule>], workspace: &Path) -> Self {
        let workspace = pattern::Workspace { path: workspace.into(), may_be_copied: false };
        Self { layers: layers.to_vec(), asks_outside: false, workspace }
    }

    /// Whether `tool` may use the file at `path` unasked, whatever its content. A stream cannot be matched, so a rule
    /// that guards some content counts as a match.
    pub(crate) fn allows_file(&self, tool: &str, path: &Path) -> bool {
        let guards_content = |rule: &Rule| {
            rule.action != Permission::Allow
                && rule.argument.as_deref() == Some("content")
                && pattern::matches_tool(rule, tool)
        };
        let call = ToolCall::new(CallId::from_random(0), tool, json!({ "path": path.to_string_lossy() }));
        self.judge(&call, Effect::Sandbox, &BTreeSet::new()) == Permission::Allow
            && !(tool == "write" && self.layers.iter().flatten().any(guards_content))
    }

    /// A matching denial wins in any layer. Then come the tools that a person has `granted` for the
    /// thread, then the first layer with a match, and last the profile's default for the tool's effect.
    pub(crate) fn judge(&self, call: &ToolCall, effect: Effect, granted: &BTreeSet<String>) -> Permission {
        let matches = |rule: &&Rule| pattern::applies(rule, call, &self.workspace);
        if self.denials().any(|rule| matches(&rule)) {
            return Permission::Deny;
        }
        if granted.contains(&call.tool) {
            return Permission::Allow;
        }
        // Within a layer the narrower rule wins, and between equals the one that asks.
        let weight =
            |rule: &&Rule| (rule.pattern.is_some(), !rule.tool.contains('*'), rule.action == Permission::Ask);
        match self.layers.iter().find_map(|layer| layer.iter().filter(matches).max_by_key(weight)) {
            Some(rule) => rule.action,
            None if effect == Effect::Outside && self.asks_outside => Permission::Ask,
            None => Permission::Allow,
        }
    }

    /// Whether any call of `tool` could run. The model is not offered the others.
    pub(crate) fn offers(&self, tool: &str) -> bool {
        !self.denials().any(|rule| denies_outright(rule, tool))
    }

    /// A rule that could keep some call of `tool` from running at once.
    pub(crate) fn restriction_of(&self, tool: &str) -> Option<&Rule> {
        let names_it = |rule: &&Rule| pattern::matches_tool(rule, tool);
        let allows_all =
            |rule: &Rule| rule.action == Permission::Allow && rule.pattern.is_none() && names_it(&rule);
        // No call gets past a layer that allows them all.
        let last = self.layers.iter().position(|layer| layer.iter().any(allows_all));
        let heeded = self.layers.iter().take(last.map_or(usize::MAX, |last| last + 1)).flatten();
        self.denials().chain(heeded.filter(|rule| rule.action == Permission::Ask)).find(names_it)
    }

    /// Warns of each rule that asks or denies, and yet guards none of `tools`, as when a name is misspelt.
    /// It is no error, since programs with different tools can share one settings file.
    pub(crate) fn unmatched_rule_warnings(&self, tools: &Toolbox) -> Vec<String> {
        let describe = |rule: &Rule| {
            let named: Vec<_> =
                tools.specs().filter(|tool| pattern::matches_tool(rule, &tool.name)).collect();
            // A schema that lists no arguments may take any.
            let lacks = |argument: &&String| {
                named
                    .iter()
                    .all(|tool| tool.schema.get("properties").is_some_and(|all| all.get(argument).is_none()))
            };
            let cause = match &named[..] {
                [] if builtin::NAMES.iter().any(|name| pattern::matches_tool(rule, name)) => return None,
                [] => "this run has no such tool".to_owned(),
                _ => format!("there is no argument {:?}", rule.argument.as_ref().filter(lacks)?),
            };
            Some(format!(
                "the rule to {} {:?} has no effect, since {cause}; check its spelling",
                rule.action, rule.tool
            ))
        };
        self.layers
            .iter()
            .flatten()
            .filter(|rule| rule.action != Permission::Allow)
            .filter_map(describe)
            .collect()
    }

    fn denials(&self) -> impl Iterator<Item = &Rule> {
        self.layers.iter().flatten().filter(|rule| rule.action == Permission::Deny)
    }
}

/// Whether `rule` denies every call of `tool`.
fn denies_outright(rule: &Rule, tool: &str) -> bool {
    rule.action == Permission::Deny && rule.pattern.is_none() && pattern::matches_tool(rule, tool)
}

/// Whether `rule` tells one shell command from another by its text.
pub(crate) fn judges_commands(rule: &Rule) -> bool {
    rule.pattern.is_some() && pattern::matches_tool(rule, "shell")
}

/// Refuses a rule that could never match.
pub(crate) fn check_rule(rule: &Rule) -> Result<(), Error> {
    let problem = match (&rule.argument, &rule.pattern) {
        _ if rule.tool.is_empty() => "names no tool; give a tool's name, or *",
        (Some(_), None) => "has an argument and no pattern; add the pattern",
        (None, Some(_)) if pattern::default_argument(&rule.tool).is_none() => {
            "has a pattern and no argument; name the argument that it applies to"
        }
        _ => return Ok(()),
    };
    Err(Error::new(ErrorCode::InvalidInput, format!("the rule to {} {:?} {problem}", rule.action, rule.tool)))
}

#[cfg(test)]
mod tests {
    use Permission::{Allow, Ask, Deny};

    use super::*;

    fn policy(layers: &[&[Rule]]) -> Policy {
        Policy {
            layers: layers.iter().map(|layer| layer.to_vec()).collect(),
            asks_outside: true,
            workspace: pattern::Workspace { path: "/w".into(), may_be_copied: false },
        }
    }

    fn judge(policy: &Policy, tool: &str, argument: &str, value: &str) -> Permission {
        let call = ToolCall::new(CallId::from_random(1), tool, json!({ argument: value }));
        policy.judge(&call, Effect::Sandbox, &BTreeSet::new())
    }

    #[test]
    fn an_allowed_prefix_does_not_cover_a_second_command() {
        let policy =
            policy(&[&[Rule::new(Ask, "shell"), Rule::new(Allow, "shell").when("command", "git status*")]]);
        for allowed in ["git status", "git status --short src/"] {
            assert_eq!(judge(&policy, "shell", "command", allowed), Allow, "{allowed}");
        }
        for tail in
            ["; rm -r x", " && rm x", " | sh", "\nrm x", " $(rm x)", " `rm x`", " > x", " <(rm x)", " & rm x"]
        {
            assert_eq!(judge(&policy, "shell", "command", &format!("git status{tail}")), Ask, "{tail}");
        }
    }

    #[test]
    fn a_denial_sees_past_variables_and_substitutions() {
        let rules = ["rm -rf *", "git push *--force*"]
            .map(|pattern| Rule::new(Deny, "shell").when("command", pattern));
        let denied = [
            r#"D=d; rm -rf "$D""#,
            "cd . && git push origin ${B} --force",
            "{ rm -rf $(pwd); }",
            "(rm -rf $D)",
        ];
        for command in denied {
            assert_eq!(judge(&policy(&[&rules]), "shell", "command", command), Deny, "{command}");
        }
    }

    #[test]
    fn a_denial_finds_its_command_anywhere_and_beats_every_layer() {
        let policy =
            policy(&[&[Rule::new(Allow, "shell")], &[Rule::new(Deny, "shell").when("command", "git push*")]]);
        for denied in
            ["git push", "cd x &&  git   push -f", "echo $(git push)", "true\ngit push", "'git' \"push\""]
        {
            assert_eq!(judge(&policy, "shell", "command", denied), Deny, "{denied}");
        }
        for lead in ["A=1 ", "if true; then ", "env -i timeout 5 ", "/usr/bin/", "bash -c ", "\\\n"] {
            assert_eq!(judge(&policy, "shell", "command", &format!("{lead}git push")), Deny, "{lead}");
        }
        for allowed in ["git pull", "echo git push", "A=1", ""] {
            assert_eq!(judge(&policy, "shell", "command", allowed), Allow, "{allowed}");
        }
        assert!(policy.offers("shell"));
    }

    #[test]
    fn a_denial_with_quotes_or_operators_is_found_wherever_its_command_starts() {
        let rules = ["git commit -m 'wip'*", "curl * | sh"]
            .map(|pattern| Rule::new(Deny, "shell").when("command", pattern));
        let policy = policy(&[&rules]);
        for lead in ["", " ", "\n\t", "cd x && ", "A=1  sudo ", "/usr/bin/"] {
            let command = format!("{lead}git commit -m 'wip'");
            assert_eq!(judge(&policy, "shell", "command", &command), Deny, "{command}");
        }
        assert_eq!(judge(&policy, "shell", "command", " curl x | sh\n"), Deny);
        for allowed in [" git commit -m 'done'", "echo git commit -m 'wip'"] {
            assert_eq!(judge(&policy, "shell", "command", allowed), Allow, "{allowed}");
        }
    }

    #[test]
    fn paths_are_matched_however_they_are_spelled() {
        let rules = [Rule::new(Ask, "write"), Rule::new(Allow, "write").when("path", "docs/*")];
        let policy = policy(&[&rules, &[Rule::new(Deny, "*").when("path", "keys/*")]]);
        for denied in ["keys/a", "./keys/a", "docs/../keys/a", "/w/keys//a", "../w/keys/a"] {
            assert_eq!(judge(&policy, "write", "path", denied), Deny, "{denied}");
        }
        assert_eq!(judge(&policy, "write", "path", "./docs/a.md"), Allow);
        assert_eq!(judge(&policy, "write", "path", "docs/../src/a.rs"), Ask);
    }

    #[test]
    fn a_request_is_matched_as_it_will_be_sent() {
        let rules = [("method", "delete"), ("url", "https://prod.example/*")]
            .map(|(name, pattern)| Rule::new(Deny, "http").when(name, pattern));
        let denying = policy(&[&rules]);
        assert_eq!(judge(&denying, "http", "method", " Delete"), Deny);
        for url in ["https://PROD.example./a", "https://me:pw@prod.example:443/a", " https://prod.example"] {
            assert_eq!(judge(&denying, "http", "url", url), Deny, "{url}");
        }
        assert_eq!(judge(&denying, "http", "url", "https://prod.example@test.example/"), Allow);
        let others =
            policy(&[&["db://admin@*", "db://prod/*"].map(|url| Rule::new(Deny, "query").when("url", url))]);
        assert_eq!(
            ["db://admin@test/", "db://me@prod./", "db://me@test/"]
                .map(|url| judge(&others, "query", "url", url)),
            [Deny, Deny, Allow]
        );
        let asking = policy(&[&[
            Rule::new(Ask, "http").when("method", "GET"),
            Rule::new(Ask, "search").when("path", "*"),
        ]]);
        assert_eq!(
            [judge(&asking, "http", "url", "https://a/"), judge(&asking, "search", "glob", "*")],
            [Ask, Ask]
        );
    }

    #[test]
    fn a_callers_rule_beats_the_settings_and_outside_effects_ask_by_default() {
        let policy =
            policy(&[&[Rule::new(Ask, "shell")], &[Rule::new(Allow, "shell").when("command", "ls")]]);
        assert_eq!(judge(&policy, "shell", "command", "ls"), Ask);
        let call = ToolCall::new(CallId::from_random(1), "refund", json!({}));
        assert_eq!(policy.judge(&call, Effect::Outside, &BTreeSet::new()), Ask);
        assert_eq!(policy.judge(&call, Effect::Outside, &BTreeSet::from(["refund".into()])), Allow);
    }
}
