//! Suggestions for a name that is misspelt.

/// The one of `choices` that is most like `given`, and how many edits away it is.
pub(crate) fn closest<'a>(
    given: &str,
    choices: impl IntoIterator<Item = &'a str>,
) -> Option<(usize, &'a str)> {
    let given = given.trim().to_lowercase();
    let measured = choices
        .into_iter()
        .map(|choice| (strsim::damerau_levenshtein(&choice.to_lowercase(), &given), choice));
    measured.min_by_key(|(edits, _)| *edits)
}

/// Suggests the closest of `choices`. It lists them all if they are few, or if none is close.
pub(crate) fn nearest<'a>(given: &str, choices: impl IntoIterator<Item = &'a str>) -> String {
    let choices: Vec<_> = choices.into_iter().collect();
    match closest(given, choices.iter().copied()) {
        Some((edits, best)) if edits > 2 && 2 * edits > best.len() => {
            format!("the choices are {}", choices.join(", "))
        }
        Some((_, best)) if choices.len() > 8 => format!("did you mean {best}?"),
        Some((_, best)) => format!("did you mean {best}? The choices are {}", choices.join(", ")),
        None => "remove it".to_owned(),
    }
}
