//! Prints the results of a conformance suite as they come.

use turnhost::{CheckResult, Error};

use super::{FAILED, output::Console};

pub struct Report<'a> {
    console: &'a Console,
    delivered: Result<(), Error>,
    pub is_whole_suite: bool,
}

impl<'a> Report<'a> {
    pub fn new(console: &'a Console) -> Self {
        Self { console, delivered: Ok(()), is_whole_suite: true }
    }

    pub fn print(&mut self, result: &CheckResult) {
        if self.delivered.is_ok() {
            self.delivered = self.console.report(result, || describe(result));
        }
    }

    /// Gives the exit code.
    pub fn finish(self, results: &[CheckResult]) -> Result<u8, Error> {
        self.delivered?;
        let passed = results.iter().filter(|result| result.passed).count();
        let left_out = results.iter().filter(|result| result.left_out).count();
        let tried = results.len() - left_out;
        if !self.console.json {
            self.console.line(&match (passed, left_out) {
                (0, _) if self.is_whole_suite => {
                    "The other scenarios are tried once this one passes.".to_owned()
                }
                (_, 0) => format!("{passed} of {tried} scenarios passed."),
                _ => format!("{passed} of {tried} scenarios passed. Left out: {left_out}."),
            })?;
        }
        Ok(if results.iter().any(CheckResult::failed) { FAILED } else { 0 })
    }
}

fn describe(result: &CheckResult) -> String {
    if result.passed {
        return format!("ok    {}", result.scenario);
    }
    let explanation = result.explanation.replace('\n', "\n      ");
    if result.left_out {
        return format!("-     {} is left out\n      {explanation}", result.scenario);
    }
    format!("FAIL  {}\n      {explanation}", result.scenario)
}
