//! Each run's budget, and how far a server's caller may raise it.

use turnhost_contracts::{Error, limits::STEPS_DEFAULT, record::Budget};

use super::{
    parse_duration,
    values::{Key, Values},
};

pub(super) fn default(values: &Values) -> Result<Budget, Error> {
    Ok(Budget {
        steps: values.count(Key::MaxSteps)?.unwrap_or(STEPS_DEFAULT),
        tokens: values.count(Key::MaxTokens)?,
        cost_usd: dollars(values, Key::MaxCost)?,
        time_ms: milliseconds(values, Key::Timeout)?,
    })
}

/// A limit that has no ceiling of its own cannot be raised above its `default`.
pub(super) fn ceiling(values: &Values, default: Budget) -> Result<Budget, Error> {
    let steps = raise(values, Key::MaxStepsCeiling, Values::count, Some(default.steps))?;
    Ok(Budget {
        steps: steps.unwrap_or(default.steps),
        tokens: raise(values, Key::MaxTokensCeiling, Values::count, default.tokens)?,
        cost_usd: raise(values, Key::MaxCostCeiling, dollars, default.cost_usd)?,
        time_ms: raise(values, Key::TimeoutCeiling, milliseconds, default.time_ms)?,
    })
}

/// A ceiling below the default, or over no default, is refused: a run that asked for nothing would pass it.
fn raise<T: PartialOrd>(
    values: &Values,
    key: Key,
    parse: fn(&Values, Key) -> Result<Option<T>, Error>,
    default: Option<T>,
) -> Result<Option<T>, Error> {
    let Some((ceiling, source)) = parse(values, key)?.zip(values.get(key)) else { return Ok(default) };
    if default.is_some_and(|default| default <= ceiling) {
        return Ok(Some(ceiling));
    }
    let (name, limit) = (key.name(), key.name().trim_end_matches("_ceiling"));
    Err(source
        .error(format!("{name} is how far a caller may raise {limit}; set {limit} to no more than that")))
}

fn dollars(values: &Values, key: Key) -> Result<Option<f64>, Error> {
    let parse = |text: &str| text.parse().ok().filter(|cost: &f64| cost.is_finite() && *cost > 0.0);
    values.parse(key, "a number of dollars above 0", parse)
}

fn milliseconds(values: &Values, key: Key) -> Result<Option<u64>, Error> {
    let time = values.parse(key, "a time such as 90s or 10m", parse_duration)?;
    Ok(time.map(|time| time.as_millis().try_into().unwrap_or(u64::MAX)))
}
