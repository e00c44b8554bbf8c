//! A program cannot outspend its run.

use super::*;
use crate::support::provider::{Gate, Reply};

const EIGHT_AT_ONCE: &str = "
from concurrent.futures import ThreadPoolExecutor
print(*ThreadPoolExecutor(8).map(lambda _: ask(stream=True)[:3], range(8)))
";

#[track_caller]
fn assert_spent(ran: &Ran) {
    assert_eq!(ran.stopped()["reason"], "budget");
    assert_eq!(ran.statuses(), ["interrupted"]);
}

#[test]
fn concurrent_requests_pass_a_budget_by_at_most_one_reply() {
    for budget in [["--max-tokens", "2500"], ["--max-cost", "0.0025"], ["--max-steps", "3"]] {
        let provider = Provider::answering(|_| Reply::say("Hi").usage(900, 100));
        let prices = "[providers.compat]\nprices = { input = 1, output = 1 }";
        let world = served_by(&provider, Api::Chat).config(prices).python_program(EIGHT_AT_ONCE);
        let ran = world.run(&budget).exits(3);
        assert_spent(&ran);
        assert_eq!((used(&ran.stopped()), provider.count()), ([2700, 300, 3], 3));
        wait_until("the program is dead", || world.processes().is_empty());
    }
}

#[test]
fn requests_overlap_while_the_budget_has_room() {
    let gate = Gate::default();
    let provider = Provider::replying(vec![Reply::say("Hi").usage(900, 100).after(&gate); 8]);
    let world = served_by(&provider, Api::Chat).python_program(EIGHT_AT_ONCE);
    let live = world.start(&["--max-tokens", "5000000"]);
    provider.wait_for_requests(8);
    gate.open();
    let ran = live.finish().exits(0);
    assert_eq!((reply(&ran).trim(), used(&ran.stopped())), (["200"; 8].join(" ").as_str(), [7200, 800, 8]));
}

#[test]
fn a_stream_that_either_side_cuts_short_is_charged_for() {
    let program = "
while True:
    response = begin(stream=True)
    response.readline()
    response.close()
";
    for cut in [Reply::then_stall, Reply::then_break, Reply::then_cut_off] {
        let provider = Provider::answering(move |_| cut(Reply::say(&"word ".repeat(600))));
        let ran =
            served_by(&provider, Api::Chat).python_program(program).run(&["--max-tokens", "1500"]).exits(3);
        assert_spent(&ran);
        let [input, output, steps] = used(&ran.stopped());
        assert!(input > 0 && (output, steps, provider.count()) == (2000, 2, 2), "{}", ran.stdout);
        assert_eq!(ran.all("model.discarded").len(), 2);
        assert!(ran.warnings().iter().any(|warning| warning.contains("request 2 was cut short")));
    }
}

#[test]
fn a_program_that_hangs_up_before_the_usage_is_charged_what_the_provider_reports() {
    let provider = Provider::answering(|_| Reply::say("Hi").usage(900, 100));
    let ran = served_by(&provider, Api::Chat).python_program("begin(stream=True).close()").run(&[]).exits(0);
    assert_eq!(used(&ran.stopped()), [900, 100, 1]);
}

#[test]
fn a_time_budget_kills_the_program() {
    let world = World::new().script([say("Unused.")]).shell_program("sleep 600");
    let ran = world.run(&["--timeout", "1s"]).exits(3);
    assert_eq!(ran.stopped()["reason"], "budget");
    wait_until("the program is dead", || world.processes().is_empty());
}

#[test]
fn a_program_that_a_budget_stopped_starts_over_only_if_a_person_says_so() {
    let provider = Provider::answering(|_| Reply::say("Hi").usage(900, 100));
    let program = "print('began', file=open('log', 'a'), flush=True)\nask()\nask()\nprint('Done.')";
    let world = served_by(&provider, Api::Chat).python_program(program);
    let run = world.run(&["--max-steps", "1"]).exits(3).id();
    assert_eq!(world.resume(&run, &[]).exits(3).stopped()["reason"], "budget");
    assert_eq!(world.resume(&run, &["--max-steps", "9"]).exits(3).stopped()["reason"], "unknown_outcome");
    assert_eq!(world.read("log"), "began\n");
    world.cli(&["approve", &run]).exits(0);
    let ran = world.resume(&run, &[]).exits(0);
    assert_eq!((reply(&ran).as_str(), used(&ran.stopped())), ("Done.\n", [2700, 300, 3]));
    assert_eq!(world.read("log"), "began\nbegan\n");
    assert_eq!(bodies(&world.journal(&run)), received(&provider));
}
