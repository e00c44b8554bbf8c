//! Fills in the host's variables where a server's settings say `${NAME}`, as other clients do.

use crate::secret::{Variables, is_variable};

pub(super) const OPENING: &str = "${";

/// Expands the texts of one server, and remembers what it took and what it lacked.
pub(super) struct Expander<'a> {
    variables: &'a Variables,
    /// The variables whose values were filled in.
    pub(super) used: Vec<String>,
    /// The variables that a script reads from its environment.
    pub(super) for_shell: Vec<String>,
    /// Why the first reference that stayed as it was could not be filled in.
    pub(super) problem: Option<String>,
}

impl<'a> Expander<'a> {
    pub(super) fn new(variables: &'a Variables) -> Self {
        Self { variables, used: Vec::new(), for_shell: Vec::new(), problem: None }
    }

    /// Takes `${NAME}`, `${env:NAME}` and `${NAME:-DEFAULT}`. `$${` stands for `${`.
    pub(super) fn text(&mut self, text: &mut String) {
        *text = replace_references(text, |reference| {
            let (name, default) = parse(reference);
            let value = self.value(name).or(default.map(str::to_owned));
            if value.is_none() && self.problem.is_none() {
                self.problem = explain(name);
            }
            value
        });
    }

    /// For a shell's script, which may have variables of its own. The shell is left those that the host lacks,
    /// those for which `is_given` holds, and those whose value it would take for code, which go into `for_shell`.
    pub(super) fn script(&mut self, text: &mut String, is_given: impl Fn(&str) -> bool) {
        let is_plain = |value: &str| {
            value.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"%+,-./:=@_".contains(&byte))
        };
        *text = replace_references(text, |reference| match parse(reference) {
            (name, _) if name == "PWD" || is_given(name) => None,
            (name, _) => self.value(name).map(|value| {
                if is_plain(&value) {
                    return value;
                }
                self.for_shell.push(name.to_owned());
                format!("${{{name}}}")
            }),
        });
    }

    fn value(&mut self, name: &str) -> Option<String> {
        let value = self.variables.get(name)?;
        self.used.push(name.to_owned());
        Some(value.to_owned())
    }
}

/// A reference's variable and default.
fn parse(reference: &str) -> (&str, Option<&str>) {
    let (name, default) = reference.split_once(":-").map_or((reference, None), |(a, b)| (a, Some(b)));
    (if name == "userHome" { "HOME" } else { name.strip_prefix("env:").unwrap_or(name) }, default)
}

/// There is nothing to explain if `name` is plain text in braces.
fn explain(name: &str) -> Option<String> {
    match name.split_once(':') {
        Some((kind @ ("input" | "command" | "config"), _)) => Some(format!(
            "${{{kind}:…}} needs an editor; put the value in a variable, and write ${{NAME}} in its place"
        )),
        _ if is_variable(name) => Some(format!(
            "the variable {name} is not set; set it, give a default as in ${{{name}:-VALUE}}, or write $${{{name}}} \
             for that very text"
        )),
        _ => None,
    }
}

/// A reference for which `value` gives nothing stays. Values are not expanded again.
fn replace_references(mut text: &str, mut value: impl FnMut(&str) -> Option<String>) -> String {
    let mut replaced = String::new();
    while let Some((before, after)) = text.split_once(OPENING) {
        let escaped = before.strip_suffix('$');
        replaced += escaped.unwrap_or(before);
        let reference = after.split_once('}').filter(|_| escaped.is_none());
        let found = reference.and_then(|(reference, rest)| Some((value(reference)?, rest)));
        let (filling, rest) = found.unwrap_or((OPENING.to_owned(), after));
        replaced += &filling;
        text = rest;
    }
    replaced + text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn references_are_filled_in_once_and_other_text_stays() {
        let variables = [("A", "1"), ("B", "${A}"), ("HOME", "/h")].into_iter().collect();
        for (given, wanted, is_refused) in [
            ("${A}/${env:A}/${userHome}", "1/1//h", false),
            ("${A:-2} ${C:-x:-y} ${C:-}.", "1 x:-y .", false),
            ("${B} $${A} $A {A}", "${A} ${A} $A {A}", false),
            ("p${ss ${} ${1+2} ${", "p${ss ${} ${1+2} ${", false),
            ("${C}", "${C}", true),
            ("${input:key}", "${input:key}", true),
        ] {
            let (mut expander, mut text) = (Expander::new(&variables), given.to_owned());
            expander.text(&mut text);
            assert_eq!((text.as_str(), expander.problem.is_some()), (wanted, is_refused));
        }
        let variables = variables.with("C", "$(id)".into()).with("PWD", "/host".into());
        let mut expander = Expander::new(&variables);
        let mut script = "x=1; f ${x:-2} ${A} ${B} ${env:C} ${PWD}".to_owned();
        expander.script(&mut script, |name| name == "B");
        assert_eq!((script.as_str(), expander.problem), ("x=1; f ${x:-2} 1 ${B} ${C} ${PWD}", None));
        assert_eq!(expander.for_shell, ["C"]);
    }
}
