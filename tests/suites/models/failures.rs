//! Errors whose status misleads.

use super::*;

#[test]
fn an_error_that_will_not_pass_is_not_retried_and_names_its_remedy() {
    let xai = json!({ "code": "invalid-argument", "error": "Incorrect API key provided: xa***yz." });
    for (reply, code, remedy) in [
        (Reply::raw(400, &xai.to_string()), "provider_auth", "TURNHOST_API_KEY"),
        (
            Reply::error(500, "server_error", "tools param requires --jinja flag"),
            "provider_refused",
            "server with --jinja",
        ),
        (
            Reply::error(404, "", "No endpoints found that support tool use."),
            "provider_refused",
            "can call tools",
        ),
        (Reply::error(403, "", "Your team doesn't have any credits yet."), "provider_quota", "credits"),
    ] {
        let provider = Provider::replying([reply]);
        let [found, message] = failure(World::new().provider(&provider, Api::Chat).run(&[]));
        assert_eq!((&*found, provider.count()), (code, 1), "{message}");
        assert_has(&message, remedy);
    }
}

#[test]
fn a_request_over_the_limit_for_a_minute_is_compacted_to_it() {
    let mut steps = 0;
    let provider = Provider::answering(move |request| {
        let tokens = request.tokens();
        steps += usize::from(!request.is_summary());
        match steps {
            _ if tokens > 9000 => {
                let message = format!(
                    "Request too large for m on tokens per min (TPM): Limit 9000, Requested {tokens}."
                );
                Reply::error(429, "rate_limit_exceeded", &message)
            }
            ..5 if !request.is_summary() => Reply::calls([shell(&format!("seq {steps}0000 {steps}2000"))]),
            _ => Reply::say("Done."),
        }
    });
    let ran = World::new().provider(&provider, Api::Responses).run(&[]).exits(0);
    assert_eq!(ran.all("context.limited")[0]["tokens"], 9000);
    assert!(ran.all("model.retry").is_empty() && !ran.all("context.compacted").is_empty());
}
