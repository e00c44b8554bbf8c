//! What the next turn of a thread keeps from the last one.

use std::time::Duration;

use turnhost_contracts::{
    Error, Isolation, Permission, Rule, Visibility,
    record::{Budget, Setup},
};

use super::{
    labels,
    request::{Grants, Inherit, PrivateData, Turn},
};
use crate::{
    config::Settings,
    launch::{Lane, is_path},
    policy::judges_commands,
};

/// The lane of a new run, in a thread whose last turn had the setup `last`.
pub(super) fn choose_lane(settings: &Settings, turn: &Turn, last: Option<&Setup>) -> Result<Lane, Error> {
    if let Some(worker) = &turn.worker {
        return Lane::resolve(worker, None);
    }
    let Some(last) = last else { return settings.lane.clone() };
    let kept = Lane { worker: last.worker.clone(), isolation: last.isolation, visibility: last.visibility };
    let was_blind = kept.visibility == Visibility::Blind;
    match turn.inherit {
        Inherit::Everything => Ok(kept),
        Inherit::WithinSettings => {
            let own = settings.lane.clone()?;
            let is_isolated_built_in = !is_path(&kept.worker) && kept.isolation != Isolation::None;
            if kept == own || is_isolated_built_in && (was_blind || own.visibility == Visibility::Resolved) {
                Ok(kept)
            } else if was_blind && own.visibility != Visibility::Blind {
                Lane::resolve("rust", None)
            } else {
                Ok(own)
            }
        }
        Inherit::Nothing if !was_blind || settings.names_a_worker() => settings.lane.clone(),
        // An isolation that is named alone must not bring in a worker that can read, if the blind one has it too.
        Inherit::Nothing if settings.names_a_lane() => {
            let named = settings.lane.clone()?;
            Ok(Lane::resolve(&kept.worker, Some(named.isolation)).unwrap_or(named))
        }
        Inherit::Nothing => Ok(kept),
    }
}

/// Puts the last turn's rules, limits, variables, hosts, credentials and labels beneath those of `turn`.
pub(super) fn inherit(settings: &Settings, turn: &mut Turn, last: &Setup, private: PrivateData) {
    // The first release did not store a turn's own grants apart from those of the settings.
    let mut grants = private.grants.unwrap_or_else(|| Grants {
        env: private.env,
        hosts: last.hosts.clone(),
        credentials: last.credentials.clone(),
    });
    let (mut rules, mut budget) = (last.run_rules.clone(), last.budget);
    if turn.inherit == Inherit::WithinSettings {
        rules.retain(|rule| rule.action != Permission::Allow);
        budget = lower(budget, settings.budget_ceiling);
        grants.hosts.clear();
        grants.credentials.clear();
        // A variable such as `BASH_ENV` changes what a command's text means.
        if settings.rules.iter().flatten().any(judges_commands) {
            grants.env = Default::default();
        }
    }
    rules.retain(|rule| !turn.rules.contains(rule));
    turn.rules.splice(..0, rules);
    turn.env.splice(..0, grants.env.pairs());
    turn.hosts.splice(..0, grants.hosts);
    turn.credentials.splice(..0, grants.credentials);
    labels::inherit(turn, last);
    let limits = &mut turn.limits;
    limits.steps = limits.steps.or(Some(budget.steps));
    limits.tokens = limits.tokens.or(budget.tokens);
    limits.cost_usd = limits.cost_usd.or(budget.cost_usd);
    limits.time = limits.time.or(budget.time_ms.map(Duration::from_millis));
}

fn lower(a: Budget, b: Budget) -> Budget {
    Budget {
        steps: a.steps.min(b.steps),
        tokens: a.tokens.into_iter().chain(b.tokens).min(),
        cost_usd: a.cost_usd.into_iter().chain(b.cost_usd).reduce(f64::min),
        time_ms: a.time_ms.into_iter().chain(b.time_ms).min(),
    }
}

/// Tells of each protection of the `last` turn that the `next` lacks, and of each that overrules a new rule.
pub(super) fn warnings(last: &Setup, next: &Setup) -> Vec<String> {
    let mut warnings = Vec::new();
    if last.visibility == Visibility::Blind && next.visibility != Visibility::Blind {
        warnings.push(format!(
            "the thread was blind, and this turn's worker, {}, can read all of it",
            next.worker
        ));
    }
    for rule in last.run_rules.iter().filter(|rule| rule.action != Permission::Allow) {
        let Rule { action, tool, .. } = rule;
        let allows_the_same = |other: &Rule| {
            let target = (&other.tool, &other.argument, &other.pattern);
            other.action == Permission::Allow && target == (tool, &rule.argument, &rule.pattern)
        };
        if !next.run_rules.iter().chain(next.host_rules.iter().flatten()).any(|kept| kept == rule) {
            warnings.push(format!(
                "the last turn's rule to {action} {tool:?} does not apply to this one; \
                 to keep a turn's rules, continue the thread with `inherit`"
            ));
        } else if next.run_rules.contains(rule) && next.run_rules.iter().any(allows_the_same) {
            warnings.push(format!(
                "the last turn's rule to {action} {tool:?} is kept, and beats the one to allow it; \
                 to drop it, name the thread without `inherit`"
            ));
        }
    }
    warnings
}
