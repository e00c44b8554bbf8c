//! How figures are written for people, the same in the terminal and in the report.

use super::trial::ROUNDING;

/// Only a full score may look like one.
fn short_of_full(value: f64) -> f64 {
    if value < 1.0 - ROUNDING { value.min(0.99) } else { value }
}

pub fn percent(rate: f64) -> String {
    format!("{:.0}%", short_of_full(rate) * 100.0)
}

pub fn score(score: f64) -> String {
    format!("{:.2}", short_of_full(score))
}

pub fn count(count: f64) -> String {
    format!("{count:.0}")
}

pub fn dollars(cost: f64) -> String {
    format!("${cost:.4}")
}

pub fn time(ms: f64) -> String {
    if ms < 1000.0 { format!("{ms:.0} ms") } else { format!("{:.1} s", ms / 1000.0) }
}

/// The same unit for a difference. One that rounds to nothing has no sign.
pub fn signed(unit: fn(f64) -> String) -> impl Fn(f64) -> String + Copy {
    move |value| match unit(value.abs()) {
        size if size == unit(0.0) => size,
        size => format!("{}{size}", if value < 0.0 { "−" } else { "+" }),
    }
}
