//! Means with 95% confidence intervals.
//!
//! The sample is the tasks, and a task's repeats are averaged first. Repeats of one task are not independent,
//! so counting each would claim more certainty than there is.

use std::collections::BTreeMap;

use serde::Serialize;

use super::trial::Trial;

/// The normal distribution's 97.5th percentile.
const Z: f64 = 1.959_964;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Estimate {
    pub mean: f64,
    /// The lower and upper ends. One task gives no interval.
    pub interval: Option<[f64; 2]>,
    pub tasks: usize,
}

/// A quantity of a trial, such as its score or its cost. It may be unknown.
pub(super) type Measure = fn(&Trial) -> Option<f64>;

/// Each task's mean over those of its trials for which `measure` is known.
pub(super) fn by_task<'a>(trials: &[&'a Trial], measure: Measure) -> BTreeMap<&'a str, f64> {
    let mut values = BTreeMap::<_, Vec<_>>::new();
    for trial in trials {
        values.entry(trial.task.as_str()).or_default().extend(measure(trial));
    }
    values.into_iter().filter_map(|(task, values)| Some((task, mean(values)?))).collect()
}

pub(super) fn mean(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    let (sum, count) = values.into_iter().fold((0.0, 0.0), |(sum, count), value| (sum + value, count + 1.0));
    (count > 0.0).then(|| sum / count)
}

impl Estimate {
    /// With Student's interval, which goes no lower than `least`.
    pub(super) fn of(values: &[f64], least: f64) -> Option<Self> {
        let mean = mean(values.iter().copied())?;
        let tasks = values.len();
        let interval = (tasks > 1).then(|| {
            let variance =
                values.iter().map(|value| (value - mean).powi(2)).sum::<f64>() / (tasks - 1) as f64;
            let margin = student(tasks - 1) * (variance / tasks as f64).sqrt();
            [(mean - margin).max(least), mean + margin]
        });
        Some(Self { mean, interval, tasks })
    }

    /// With Student's interval for these values and one more at each end of their range.
    ///
    /// That is Agresti and Caffo's adjustment, carried over to scores. Without it, a few tasks that happen to agree
    /// would give an interval with no width.
    pub(super) fn of_scores(values: &[f64], range: [f64; 2]) -> Option<Self> {
        Self::padded(values, range, range)
    }

    /// The same with two values of the caller's choice.
    pub(super) fn padded(values: &[f64], padding: [f64; 2], [least, most]: [f64; 2]) -> Option<Self> {
        let mean = mean(values.iter().copied())?;
        let padded = Self::of(&[values, &padding].concat(), least)?.interval.filter(|_| values.len() > 1);
        let interval = padded.map(|[low, high]| [low.min(mean), high.min(most).max(mean)]);
        Some(Self { mean, interval, tasks: values.len() })
    }

    /// With Wilson's interval, which keeps a width when every task passes or none does.
    pub(super) fn of_rates(rates: &[f64]) -> Option<Self> {
        let mean = mean(rates.iter().copied())?;
        let n = rates.len() as f64;
        let centre = mean + Z * Z / (2.0 * n);
        let spread = Z * (mean * (1.0 - mean) / n + (Z / (2.0 * n)).powi(2)).sqrt();
        let [low, high] = [centre - spread, centre + spread].map(|end| end / (1.0 + Z * Z / n));
        Some(Self {
            mean,
            interval: Some([low.min(mean).max(0.0), high.max(mean).min(1.0)]),
            tasks: rates.len(),
        })
    }

    /// Such as `0.50 (0.21 to 0.79)`.
    pub fn show(estimate: Option<Self>, number: impl Fn(f64) -> String) -> String {
        match estimate {
            Some(Self { mean, interval: Some([low, high]), .. }) => {
                format!("{} ({} to {})", number(mean), number(low), number(high))
            }
            Some(Self { mean, .. }) => number(mean),
            None => "unknown".to_owned(),
        }
    }
}

/// The 97.5th percentile of Student's t. Past the first few, Fisher's expansion is within 0.003.
fn student(freedom: usize) -> f64 {
    let n = freedom as f64;
    [12.706, 4.303, 3.182, 2.776, 2.571].get(freedom - 1).copied().unwrap_or_else(|| {
        Z + (Z.powi(3) + Z) / (4.0 * n)
            + (5.0 * Z.powi(5) + 16.0 * Z.powi(3) + 3.0 * Z) / (96.0 * n.powi(2))
            + (3.0 * Z.powi(7) + 19.0 * Z.powi(5) + 17.0 * Z.powi(3) - 15.0 * Z) / (384.0 * n.powi(3))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn intervals_match_the_published_tables() {
        for (freedom, expected) in [(2, 4.303), (6, 2.447), (11, 2.201), (30, 2.042), (1000, 1.962)] {
            assert!((student(freedom) - expected).abs() < 0.003, "{freedom}");
        }
        let show = |estimate| Estimate::show(estimate, |value| format!("{value:.3}"));
        assert_eq!(show(Estimate::of(&[1.0, 2.0, 3.0, 4.0, 5.0], 0.0)), "3.000 (1.037 to 4.963)");
        assert_eq!(show(Estimate::of_scores(&[1.0; 2], [-1.0, 1.0])), "1.000 (-1.000 to 1.000)");
        assert_eq!(show(Estimate::of_scores(&[0.0; 12], [0.0, 1.0])), "0.000 (0.000 to 0.226)");
        assert_eq!(show(Estimate::of_rates(&[1.0; 10])), "1.000 (0.722 to 1.000)");
        assert_eq!(show(Estimate::of_rates(&[[0.0, 1.0]; 5].concat())), "0.500 (0.237 to 0.763)");
        assert_eq!(show(Estimate::of(&[7.0], 0.0)), "7.000");
        assert_eq!(show(Estimate::of(&[], 0.0)), "unknown");
    }
}
