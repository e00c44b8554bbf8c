//! What the model is told of the system, the date, the network and pauses.

use std::time::SystemTime;

use crate::support::{provider::*, *};

fn first_system(world: World, flags: &[&str]) -> String {
    let provider = Provider::replying([Reply::say("Done.")]);
    world.provider(&provider, Api::Messages).run(flags).exits(0);
    provider.last().system.clone()
}

#[test]
fn the_first_request_tells_of_the_system_the_date_the_network_and_pauses() {
    let today = || format!("began on {:.10} (UTC)", humantime::format_rfc3339(SystemTime::now()).to_string());
    let (before, closed) = (today(), first_system(World::new(), &[]));
    assert!(closed.contains(&before) || closed.contains(&today()), "{closed}");
    for fact in [std::env::consts::ARCH, "in a sandbox", "There is no network", "may pause"] {
        assert_has(&closed, fact);
    }
    let allowed = first_system(World::new(), &["--allow-host", "localhost:1"]);
    assert!(allowed.contains("open only to localhost:1") && !allowed.contains("no network"), "{allowed}");
    let unconfined = first_system(World::new(), &["--profile", "local-dev"]);
    assert!(unconfined.contains("no sandbox") && unconfined.contains("own network"), "{unconfined}");
    assert_eq!(first_system(World::new(), &["--deny", "*", "--system", "Only this."]), "Only this.");
}

#[test]
fn the_prompt_keeps_its_bytes_through_a_pause_a_turn_and_a_fork() {
    let replies = [Reply::calls([shell("true")])].into_iter().chain([(); 3].map(|()| Reply::say("Done.")));
    let provider = Provider::replying(replies);
    let world = World::new().provider(&provider, Api::Chat);
    let parked = world.run(&["--ask", "shell"]).exits(3);
    world.cli(&["approve", &parked.id()]).exits(0);
    world.resume(&parked.id(), &[]).exits(0);
    world.run(&["--continue"]).exits(0);
    world.cli(&["fork", &parked.id(), "--at", "1"]).exits(0);
    let requests = provider.requests();
    assert!(requests.len() == 4 && requests[1..].iter().all(|request| request.extends(&requests[0])));
}
