//! The report's trials: their scores by task, their errors, and their trajectories.

use maud::{Markup, html};
use serde_json::Value;

use crate::bench::{Status, Trial, abridge, results::Results, setup::BenchSetup, unit};

/// The trajectory's own file has all of a longer text.
const SHOWN_CHARS_MAX: usize = 6_000;

/// A trial with the number that links to it.
type Numbered<'a> = (usize, &'a Trial);

/// By task, lane and repeat, whatever order they finished in.
pub(super) fn in_order<'a>(setup: &BenchSetup, trials: &'a [Trial]) -> Vec<Numbered<'a>> {
    let mut trials: Vec<_> = trials.iter().collect();
    trials.sort_by_cached_key(|trial| {
        let task = setup.suite.tasks.iter().position(|task| task.id == trial.task);
        (task, setup.versions.lanes.iter().position(|lane| lane.lane == trial.lane), trial.repeat)
    });
    (1..).zip(trials).collect()
}

pub(super) fn grid(setup: &BenchSetup, trials: &[Numbered<'_>]) -> Markup {
    html! {
        section #tasks {
            h2 { "Scores by task" }
            p.muted { "One score for each repeat. Follow one to its trajectory." }
            div.scroll { table {
                thead { tr { th { "Task" } @for lane in &setup.versions.lanes { th { (setup.label(&lane.lane)) } } } }
                tbody {
                    @for row in trials.chunk_by(|(_, a), (_, b)| a.task == b.task) {
                        @let id = &row[0].1.task;
                        @let name = setup.suite.tasks.iter().find(|task| task.id == *id).and_then(|task| task.name.as_ref());
                        tr {
                            th scope="row" { (id) @if let Some(name) = name { " " span.muted { (name) } } }
                            @for lane in &setup.versions.lanes {
                                td {
                                    @for (number, trial) in row.iter().filter(|(_, trial)| trial.lane == lane.lane) {
                                        a href={ "#trial-" (number) } { (badge(trial)) }
                                    }
                                }
                            }
                        }
                    }
                }
            } }
        }
    }
}

fn badge(trial: &Trial) -> Markup {
    let class = match (trial.status, trial.score) {
        (Status::Error, _) => "error",
        (_, None) => "ungraded",
        _ if trial.passed() == Some(1.0) => "full",
        (_, Some(0.0)) => "zero",
        _ => "part",
    };
    let automated = trial.automated_score.filter(|_| trial.status == Status::Ungraded);
    html! {
        span class={ "badge " (class) } {
            (trial.label())
            @if let Some(score) = automated { " · automated part " (unit::score(score)) }
        }
    }
}

pub(super) fn errors(setup: &BenchSetup, trials: &[Numbered<'_>]) -> Markup {
    let failed: Vec<_> =
        trials.iter().filter_map(|(number, trial)| Some((number, trial, trial.error.as_ref()?))).collect();
    html! {
        @if !failed.is_empty() {
            section #errors {
                h2 { "Errors" }
                p.muted { "These have no score, and the same command tries them again. An agent can be the cause of a verifier that hangs or crashes, so look at those." }
                div.scroll { table {
                    thead { tr { th { "Task" } th { "Lane" } th { "Cause" } } }
                    tbody {
                        @for (number, trial, error) in failed {
                            tr {
                                th scope="row" { a href={ "#trial-" (number) } { (trial.task) } }
                                td { (setup.label(&trial.lane)) }
                                td.prose { (error.message) }
                            }
                        }
                    }
                } }
            }
        }
    }
}

pub(super) fn list(setup: &BenchSetup, trials: &[Numbered<'_>], results: &Results) -> Markup {
    html! {
        section #trials {
            h2 { "Trajectories" }
            @for (number, trial) in trials {
                details {
                    summary { (trial.task) span.muted { " " (setup.label(&trial.lane)) ", repeat " (trial.repeat) " " } (badge(trial)) }
                    // A link to what is inside opens the details.
                    div.trial id={ "trial-" (number) } {
                        (facts(trial))
                        (diff(trial, results))
                        @match results.file(trial.trajectory_path()).and_then(|text| text.parse::<Value>().ok()) {
                            Some(trajectory) => { @for each in items(&trajectory["steps"]) { (step(each)) } },
                            None => p.muted { "There is no trajectory." },
                        }
                    }
                }
            }
        }
    }
}

fn facts(trial: &Trial) -> Markup {
    let file = trial.trajectory.as_ref().and(trial.trajectory_path());
    html! {
        dl {
            @if let Some(error) = &trial.error { dt { "Error" } dd { (error.message) } }
            @if let Some(code) = trial.cut_short { dt { "Cut short" } dd { (code.as_str()) } }
            @for (name, score) in &trial.criteria { dt { code { (name) } } dd { (unit::score(*score)) } }
            @if let Some(notes) = &trial.judge_notes { dt { "The judge's notes" } dd { (notes) } }
            @if let Some(output) = &trial.verifier_output { dt { "The verifier's output" } dd { pre { (output) } } }
            @if let Some(image) = &trial.image { dt { "Image" } dd { code { (image) } } }
            dt { "Steps" } dd { (trial.steps) }
            @if let Some(tokens) = trial.tokens() { dt { "Tokens" } dd { (unit::count(tokens)) } }
            @if let Some(cost) = trial.usage.cost_usd { dt { "Cost" } dd { (unit::dollars(cost)) } }
            @if let Some(ms) = trial.wall_ms { dt { "Wall time" } dd { (unit::time(ms as f64)) } }
            @if let Some(file) = file { dt { "File" } dd { a href=(file) { (file) } } }
        }
    }
}

fn diff(trial: &Trial, results: &Results) -> Markup {
    html! {
        div.step {
            span.who { "diff" }
            div {
                @match trial.diff_path().zip(results.file(trial.diff_path())) {
                    Some((path, patch)) => div.call {
                        a href=(path) { (path) }
                        pre.result { (abridge(&patch, SHOWN_CHARS_MAX)) }
                    },
                    None => p.muted { "No change to the workspace was recorded." },
                }
                @for note in &trial.diff_notes { p.muted { (note) } }
            }
        }
    }
}

fn step(step: &Value) -> Markup {
    let results = || items(&step["observation"]["results"]);
    html! {
        div.step {
            span.who { (text(&step["source"])) }
            div {
                @if step["reasoning_content"].is_string() { p.muted { (text(&step["reasoning_content"])) } }
                @if step["message"] != "" { p { (text(&step["message"])) } }
                @for call in items(&step["tool_calls"]) {
                    @let result = results().find(|result| result["source_call_id"] == call["tool_call_id"]);
                    div.call {
                        strong { (text(&call["function_name"])) }
                        span.muted { " " (result.map_or("no result".to_owned(), |result| text(&result["extra"]["status"]))) }
                        @for (name, value) in call["arguments"].as_object().into_iter().flatten() {
                            pre { span.muted { (name) ": " } (text(value)) }
                        }
                        @if let Some(result) = result { pre.result { (text(&result["content"])) } }
                    }
                }
            }
        }
    }
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn text(value: &Value) -> String {
    abridge(&value.as_str().map_or_else(|| value.to_string(), str::to_owned), SHOWN_CHARS_MAX).into_owned()
}
