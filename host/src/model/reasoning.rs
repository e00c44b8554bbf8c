//! Fits `reasoning_effort` and `temperature` to a model. What it would refuse becomes the nearest that it takes.

use super::{
    RequestSettings,
    catalogue::{Facts, Trait},
    presets::{Api, Vendor},
    profile::Profile,
};

/// The least budget that Claude takes.
pub(super) const BUDGET_TOKENS_MIN: u64 = 1024;

/// The efforts from the lowest, each with the budget that stands for it.
const EFFORTS: [(&str, u64); 7] = [
    ("none", 0),
    ("minimal", BUDGET_TOKENS_MIN),
    ("low", 2048),
    ("medium", 8192),
    ("high", 16_384),
    ("xhigh", 24_576),
    ("max", 27_648),
];

/// How the Messages API is asked to think.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Thinking {
    Unset,
    Disabled,
    Budget(u64),
    Adaptive,
}

/// What requests say about reasoning and sampling.
pub(super) struct Reasoning {
    pub(super) effort: Option<String>,
    pub(super) thinking: Thinking,
    pub(super) temperature: Option<f64>,
    /// Whether the model, with this effort, takes a temperature and the like.
    takes_sampling: bool,
    /// Whether the model thinks, even if requests say nothing of it.
    pub(super) thinks: bool,
    /// Whether the catalogue says that the model never reasons.
    pub(super) is_absent: bool,
}

impl Reasoning {
    pub(super) fn fit(profile: &Profile, api: Api, vendor: Vendor, warnings: &mut Vec<String>) -> Self {
        let Profile { table, facts, info, .. } = profile;
        let has = |wanted| facts.is_some_and(|facts| facts.has(wanted));
        let given = table.reasoning_effort.as_deref();
        let mut effort = match facts {
            Some(facts) => given.and_then(|given| nearest_effort(given, facts, api)),
            None => given,
        };
        if let Some(given) = given.filter(|given| effort != Some(given)) {
            let instead = effort.map_or("none is sent".to_owned(), |effort| format!("it gets {effort:?}"));
            warnings
                .push(format!("{} does not take the reasoning_effort {given:?}, so {instead}", info.name));
        }

        let thinking = match effort.map(|effort| (effort, effort.parse::<u64>())) {
            _ if api != Api::Messages => Thinking::Unset,
            // Only then can the request ask to see the thinking, which has the notes between calls.
            None if has(Trait::ThinksByDefault) => Thinking::Adaptive,
            None => Thinking::Unset,
            Some(("none", _)) => Thinking::Disabled,
            Some((_, Ok(tokens))) => Thinking::Budget(tokens),
            Some((effort, _)) => match EFFORTS.iter().find(|(name, _)| *name == effort) {
                Some((_, tokens)) if has(Trait::Budget) && !has(Trait::Adaptive) => Thinking::Budget(*tokens),
                _ => Thinking::Adaptive,
            },
        };
        if matches!(thinking, Thinking::Disabled | Thinking::Budget(_)) {
            effort = None;
        }

        let refuses_temperature = facts.is_some_and(|facts| {
            let always_reasons = facts.efforts().next().is_some_and(|lowest| lowest != "none");
            let reasons = always_reasons || effort.is_some_and(|effort| effort != "none");
            facts.has(Trait::NoTemperature)
                || matches!(thinking, Thinking::Budget(_) | Thinking::Adaptive)
                || (vendor == Vendor::OpenAi && reasons)
        });
        if refuses_temperature && table.temperature.is_some() {
            let when = if has(Trait::NoTemperature) { "" } else { " while it reasons" };
            warnings.push(format!("{} takes no temperature{when}, so none is sent", info.name));
        }
        Self {
            effort: effort.map(str::to_owned),
            thinking,
            temperature: table.temperature.filter(|_| !refuses_temperature),
            takes_sampling: !refuses_temperature,
            thinks: has(Trait::AlwaysThinks) || matches!(thinking, Thinking::Budget(_) | Thinking::Adaptive),
            is_absent: has(Trait::NoReasoning),
        }
    }

    /// The temperature and `top_p` for a request. A loop's own come before the operator's.
    pub(super) fn sampling(&self, asked: &RequestSettings) -> (Option<f64>, Option<f64>) {
        let taken = |value: Option<f64>| value.filter(|_| self.takes_sampling);
        (taken(asked.temperature).or(self.temperature), taken(asked.top_p))
    }
}

/// The effort that the model takes for `given`. One that we do not know is left for the provider to judge.
fn nearest_effort<'a>(given: &'a str, facts: &Facts, api: Api) -> Option<&'a str> {
    if facts.has(Trait::NoReasoning) {
        return None;
    }
    let rank = |effort: &str| EFFORTS.iter().position(|(name, _)| *name == effort);
    let wanted = match given.parse::<u64>() {
        Ok(_) if api == Api::Messages && (!facts.has(Trait::Adaptive) || facts.has(Trait::Budget)) => None,
        Ok(tokens) => EFFORTS[..4].iter().position(|(_, budget)| tokens <= *budget).or(rank("high")),
        Err(_) => rank(given),
    };
    let Some(wanted) = wanted else { return Some(given) };
    let mut taken: Vec<_> = facts.efforts().filter_map(rank).collect();
    if taken.is_empty() {
        let lowest = if facts.has(Trait::AlwaysThinks) { rank("low") } else { None };
        taken.extend(lowest.unwrap_or(0)..EFFORTS.len());
    }
    // A little reasoning never becomes none.
    let nearest = taken.into_iter().min_by_key(|rank| (*rank == 0 && wanted > 0, rank.abs_diff(wanted)));
    nearest.map(|rank| EFFORTS[rank].0)
}
