//! `report.html`: one file, with no script and no outside resource.
//!
//! The template escapes every value, and the page's policy would stop a script all the same.

mod plot;
mod trials;

use maud::{DOCTYPE, Markup, PreEscaped, html};

use self::plot::{Axis, Row, plot};
use super::{
    results::Results,
    setup::BenchSetup,
    stats::Estimate,
    summary::{LaneSummary, Pair, Summary, SummaryHead, Verdict},
    trial::Trial,
    unit::{self, signed},
};

const POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'; base-uri 'none'; form-action 'none'";

pub(super) fn render(summary: &Summary, trials: &[Trial], results: &Results) -> String {
    let SummaryHead { setup, remaining, .. } = &summary.head;
    let trials = trials::in_order(setup, trials);
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta http-equiv="Content-Security-Policy" content=(POLICY);
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { (setup.model) " on " (setup.suite.name) " · turnhost bench" }
                style { (PreEscaped(include_str!("style.css"))) }
            }
            body {
                header {
                    p.muted { "turnhost bench" }
                    h1 { (setup.model) span.muted { " on the " (setup.suite.name) " suite" } }
                    @if let Some(notice) = &summary.notice { p.notice role="note" { (notice) } }
                    @if *remaining > 0 {
                        p.notice role="note" {
                            "This benchmark is not finished. Trials left to run: " (remaining) "."
                        }
                    }
                }
                main {
                    (lanes(setup, &summary.lanes))
                    (pairs(summary))
                    (trials::grid(setup, &trials))
                    (trials::errors(setup, &trials))
                    (trials::list(setup, &trials, results))
                    (conditions(&summary.head))
                }
            }
        }
    };
    page.into_string()
}

fn lanes(setup: &BenchSetup, lanes: &[LaneSummary]) -> Markup {
    let figure = |title,
                  most: Option<f64>,
                  unit: fn(f64) -> String,
                  estimate: fn(&LaneSummary) -> Option<Estimate>| {
        let row = |(index, lane): (_, &LaneSummary)| Row {
            label: setup.label(&lane.lane),
            colour: index,
            estimate: estimate(lane),
        };
        let rows: Vec<_> = lanes.iter().enumerate().map(row).collect();
        let axis = most.map_or_else(|| Axis::fitting(&rows), |most| Axis(0.0, most));
        html! { figure { figcaption { (title) } (plot(&rows, axis, unit)) } }
    };
    html! {
        section #lanes {
            h2 { "Lanes" }
            p.muted {
                "A dot is the mean over tasks, and a bar its 95% confidence interval. A pass is a full score. "
                "Errors count in no figure, and ungraded trials in no score."
            }
            div.figures {
                (figure("Pass rate", Some(1.0), unit::percent, |lane| lane.pass_rate))
                (figure("Mean score", Some(1.0), unit::score, |lane| lane.mean_score))
                (figure("Tokens a trial", None, unit::count, |lane| lane.tokens))
                (figure("Cost a trial", None, unit::dollars, |lane| lane.cost_usd))
                (figure("Wall time a trial", None, unit::time, |lane| lane.wall_ms))
                (figure("Start-up time a trial", None, unit::time, |lane| lane.startup_ms))
                (figure("Host and loop time a trial, after start-up", None, unit::time, |lane| lane.host_ms))
            }
            div.scroll { table {
                thead { tr {
                    @for heading in ["Lane", "Graded", "Ungraded", "Errors", "Digest", "Grants", "Not held fixed"] {
                        th { (heading) }
                    }
                } }
                tbody {
                    @for (lane, code) in lanes.iter().zip(&setup.versions.lanes) {
                        tr {
                            th scope="row" { (setup.label(&lane.lane)) }
                            td { (lane.graded) } td { (lane.ungraded) } td { (lane.errors) }
                            td { code { (format!("{:.12}", code.digest.as_deref().unwrap_or("unknown"))) } }
                            td { (list(&code.grants, "none")) }
                            td { (list(&code.not_fixed, "only the loop")) }
                        }
                    }
                }
            } }
        }
    }
}

fn list(items: &[String], if_empty: &str) -> String {
    if items.is_empty() { if_empty.to_owned() } else { items.join(", ") }
}

fn pairs(summary: &Summary) -> Markup {
    let colour = |pair: &Pair| summary.lanes.iter().position(|lane| lane.lane == pair.lane).unwrap_or(0);
    html! {
        @if !summary.pairs.is_empty() {
            section #pairs {
                h2 { "Paired differences" }
                p.muted { "Each task is compared with itself, so that how hard it is drops out." }
                div.figures { @for each in &summary.pairs { (pair(&summary.head.setup, each, colour(each))) } }
            }
        }
    }
}

fn pair(setup: &BenchSetup, pair: &Pair, colour: usize) -> Markup {
    let lane = setup.label(&pair.lane);
    let mut rows = vec![Row { label: "All tasks".to_owned(), colour, estimate: pair.score }];
    let mut differing: Vec<_> = pair.tasks.iter().filter(|task| task.score != task.baseline).collect();
    differing.sort_by(|a, b| (b.score - b.baseline).total_cmp(&(a.score - a.baseline)));
    rows.extend(differing.iter().map(|task| {
        let estimate = Some(Estimate { mean: task.score - task.baseline, interval: None, tasks: 1 });
        Row { label: task.task.clone(), colour, estimate }
    }));
    html! {
        figure {
            figcaption { (lane) span.muted { " minus " } (setup.label(&pair.baseline)) }
            p {
                @match pair.verdict {
                    Verdict::Improvement => strong { (lane) " scores higher." },
                    Verdict::Regression => strong { (lane) " scores lower." },
                    Verdict::NoClearDifference => "No clear difference in score.",
                    Verdict::NotComparable => "No task was graded on both.",
                }
                span.muted { " Equal on " (pair.tasks.len() - differing.len()) " of " (pair.tasks.len()) " tasks." }
            }
            (plot(&rows, Axis(-1.0, 1.0), signed(unit::score)))
            dl {
                dt { "Tokens" } dd { (Estimate::show(pair.tokens, signed(unit::count))) }
                dt { "Cost" } dd { (Estimate::show(pair.cost_usd, signed(unit::dollars))) }
                dt { "Start-up time" } dd { (Estimate::show(pair.startup_ms, signed(unit::time))) }
                dt { "Host and loop time" } dd { (Estimate::show(pair.host_ms, signed(unit::time))) }
            }
        }
    }
}

fn conditions(SummaryHead { setup, spent, .. }: &SummaryHead) -> Markup {
    html! {
        section #conditions {
            h2 { "Conditions" }
            dl {
                dt { "Model" } dd { (setup.model) }
                dt { "Judge" } dd { (setup.judge.as_deref().unwrap_or("none")) }
                dt { "Suite" } dd { (setup.suite.name) ", digest " (setup.suite.digest) }
                dt { "turnhost" } dd { (setup.versions.turnhost) }
                @for lane in &setup.versions.lanes {
                    dt { (lane.lane) } dd { (lane.version.as_ref().or(lane.digest.as_ref()).map_or("unknown", String::as_str)) }
                }
                @if let Some(version) = &setup.versions.python { dt { "Python" } dd { (version) } }
                @if let Some(tokens) = spent.tokens { dt { "Tokens in all" } dd { (tokens) } }
                @if let Some(cost) = spent.cost_usd { dt { "Cost in all" } dd { (unit::dollars(cost)) } }
                @for (name, value) in &setup.settings { dt { code { (name) } } dd { (value) } }
            }
        }
    }
}
