//! Streams of events.

use std::{
    io::{Read, Write},
    net::TcpStream,
    time::Duration,
};

use serde_json::{Value, json};

use super::{hold, release};
use crate::support::{provider::*, *};

#[test]
fn a_stream_goes_on_from_its_cursor_with_no_gap_and_no_repeat() {
    let world = World::new().script([calls([hold()]), say("Done.")]);
    let server = world.serve(&[]);
    let path = server.start(json!({}));
    let seen = server.get(&format!("{path}/events")).until("tool.started")["seq"].to_string();
    let mut rest = server.send(&format!("GET {path}/events?after=1"), &[("last-event-id", &seen)], b"");
    release(&server, &path);
    let rest: Vec<_> = rest.events().filter(|event| event["seq"].is_u64()).collect();

    let journal = world.journal(text(&rest[0]["run"])).events();
    assert_eq!(rest, journal[seen.parse().unwrap()..]);
    assert_eq!(server.get(&format!("{path}/events?after=1")).events().collect::<Vec<_>>(), journal[1..]);
    assert_eq!(server.get(&format!("{path}/events?after=4000000000")).events().count(), 0);
    for wrong in ["x", " ", "-1"] {
        let answer = server.send(&format!("GET {path}/events"), &[("last-event-id", wrong)], b"");
        answer.problem(400, "invalid_input");
    }
}

#[test]
fn deltas_arrive_before_the_reply_is_whole() {
    let gate = Gate::default();
    let provider = Provider::replying([Reply::say("So far").after(&gate).then_stall()]);
    let world = World::new().provider(&provider, Api::Chat);
    let server = world.serve(&[]);
    let mut events = server.get(&format!("{}/events", server.start(json!({}))));
    events.until("message.added");
    gate.open();
    assert!("So far".starts_with(text(&events.until("model.delta")["text"])));
}

#[test]
fn a_stream_follows_a_run_through_the_queue_and_through_an_approval_from_the_command_line() {
    let world = World::new().script([calls([hold()]), say("Done.")]);
    let server = world.serve(&["--max-runs", "1"]);
    let (first, second) = (server.start(json!({})), server.start(json!({ "ask": ["shell"] })));
    assert_eq!(server.get(&second).json(200)["status"], "queued");
    let mut events = server.get(&format!("{second}/events"));
    release(&server, &first);
    let parked = events.events().last().unwrap();
    assert_eq!(parked["reason"], "approval");

    release(&server, &second);
    world.cli(&["approve", text(&parked["run"])]).exits(0);
    let last = server.get(&format!("{second}/events?after={}", parked["seq"])).events().last().unwrap();
    assert_eq!(last["status"], "completed");
}

#[test]
fn a_reader_that_takes_nothing_does_not_hold_the_run_up_and_loses_no_stored_event() {
    // More than the sockets' buffers hold, and then more events than a live reader may fall behind.
    let large = json!({ "text": "x".repeat(400_000), "calls": [write("{step}", "")], "repeat": 8 });
    let many = json!({ "calls": (0..200).map(|n| write(&format!("{{step}}-{n}"), "")).collect::<Vec<_>>(), "repeat": 3 });
    let world = World::new().script([calls([hold()]), large, many, say("Done.")]);
    let world = world.env("TURNHOST_CONTEXT_TOKENS", "50000000");
    let server = world.serve(&[]);
    let path = server.start(json!({}));
    let mut stalled = server.get(&format!("{path}/events"));
    stalled.until("tool.started");
    release(&server, &path);
    assert_eq!(server.settle(&path)["status"], "completed");

    let stored: Vec<Value> = stalled.events().filter(|event| event["seq"].is_u64()).collect();
    assert!(
        stored.windows(2).all(|pair| pair[0]["seq"].as_u64().map(|seq| seq + 1) == pair[1]["seq"].as_u64())
    );
    assert_eq!(stored.last().unwrap()["steps"], 13);
}

/// Takes over 30 s, which is how long the server waits.
#[test]
fn clients_that_stop_reading_are_disconnected_and_a_slow_one_is_not() {
    let large = json!({ "text": "x".repeat(1_000_000), "calls": [write("{step}", "")], "repeat": 8 });
    let world = World::new().script([large, say("Done.")]).env("TURNHOST_CONTEXT_TOKENS", "50000000");
    let server = world.serve(&[]);
    let path = server.start(json!({}));
    assert_eq!(server.settle(&path)["status"], "completed");
    let request = |route: &str| {
        let mut stream = TcpStream::connect(&server.address).unwrap();
        let head = format!(
            "GET {path}/{route} HTTP/1.0\r\nhost: localhost\r\nauthorization: Bearer {TOKEN}\r\n\r\n"
        );
        stream.write_all(head.as_bytes()).unwrap();
        stream.read_exact(&mut [0; 12]).unwrap();
        stream
    };
    let mut slow = request("events");
    let stalled = ["events", "export?format=atif", "export?format=receipt"].map(request);
    // The kernel's list can skip a line while other tests open and close connections.
    wait_until("the connections are listed", || stalled.iter().all(is_open_at_the_server));

    wait_until("the server has closed the stalled connections", || {
        slow.read_exact(&mut [0; 4096]).unwrap();
        std::thread::sleep(Duration::from_millis(100));
        !stalled.iter().any(is_open_at_the_server)
    });
    let mut rest = String::new();
    slow.read_to_string(&mut rest).unwrap();
    assert!(rest.contains("run.stopped"));
}

/// A client cannot see the close without reading, so this asks the kernel for the state of the server's end.
fn is_open_at_the_server(client: &TcpStream) -> bool {
    let (server, client) = (client.peer_addr().unwrap().port(), client.local_addr().unwrap().port());
    let established = format!(":{server:04X} 0100007F:{client:04X} 01 ");
    std::fs::read_to_string("/proc/net/tcp").unwrap().contains(&established)
}

#[test]
fn a_stream_that_does_not_follow_ends_while_the_run_goes_on() {
    let world = World::new().script([calls([hold()]), say("Done.")]);
    let server = world.serve(&[]);
    let run = server.start(json!({}));
    let started = server.get(&format!("{run}/events")).until("tool.started");
    assert_eq!(server.get(&format!("{run}/events?follow=false")).events().last(), Some(started));
    release(&server, &run);
    server.stop();
}
