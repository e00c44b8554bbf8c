//! Servers at a URL: redirects, refusals and the older transport.

use super::{sdk::*, *};

/// The SDK's server on loopback, and its origin.
fn serve() -> (Live, String) {
    let mut command = std::process::Command::new("node");
    command.args([&script(), "http"]).env("NODE_PATH", modules());
    let mut server = Live::start(command);
    let origin = format!("http://127.0.0.1:{}", server.line().unwrap().trim());
    (server, origin)
}

fn world(url: &str, keys: &str) -> World {
    let world = World::new().config(&format!("[mcp.sdk]\nurl = '{url}'\n{keys}"));
    world.script([calls([call("sdk__count", json!({}))]), say("Done.")])
}

#[test]
#[ignore = "needs the MCP SDK beside TEST_MCP_BIN"]
fn a_server_is_found_behind_redirects_and_on_either_transport() {
    let (_server, origin) = serve();
    for (path, keys) in [
        ("/mcp/", ""),
        ("/old?status=301&to=/mcp/", ""),
        ("/old?status=308&to=/private", "headers.Authorization = 'Bearer ${TOKEN}'"),
        ("/sse", ""),
        ("/events", ""),
        ("/events", "transport = 'sse'"),
        ("/old?status=302&to=/sse", ""),
    ] {
        let world = world(&format!("${{ORIGIN}}{path}"), keys)
            .env("ORIGIN", &origin)
            .env("TOKEN", "right-0123456789");
        assert_eq!(world.run(&["--allow", "sdk__*"]).exits(0).outputs(), ["count 1"], "{path}");
    }
}

#[test]
#[ignore = "needs the MCP SDK beside TEST_MCP_BIN"]
fn a_refusal_has_its_remedy_and_no_header_reaches_another_origin() {
    let ((_server, origin), other) = (serve(), Service::answering(200, ""));
    let (elsewhere, token) = (other.url("/mcp"), "bearer_from = 'TOKEN'");
    for (path, keys, words) in [
        ("/private", "", ["401", "bearer_from"]),
        ("/private", token, ["401", "token is current"]),
        ("/private-sse", "", ["401", "bearer_from"]),
        ("/wrong", "", ["404", "/mcp or /sse"]),
        (&format!("/old?status=307&to={elsewhere}"), token, [&elsewhere, "set url"]),
        (&format!("/elsewhere?endpoint={elsewhere}"), token, [&elsewhere, "another origin"]),
        ("/old?status=307&to=", "", ["more than 5 times", "set url"]),
    ] {
        world(&format!("{origin}{path}"), keys)
            .env("TOKEN", "wrong-0123456789")
            .cli(&["run", "Go"])
            .refused(&words);
    }
    assert_eq!(other.connections(), 0);
}
