//! How figures are written for people, the same in the terminal and in the report.

pub fn percent(rate: f64) -> String {
    format!("{:.0}%", rate * 100.0)
}

pub fn score(score: f64) -> String {
    format!("{score:.2}")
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
