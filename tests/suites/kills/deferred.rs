//! The kill test for deferred calls. The server dies while two clients compete to claim them, act and send the results.

use std::{
    io::{Read, Write},
    net::TcpStream,
    sync::{
        Mutex,
        atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    },
    thread,
};

use super::*;

const POLL: Duration = Duration::from_millis(3);

/// What the clients have done for one run.
#[derive(Default)]
struct Log {
    /// Each call that was run, with the name of its claim, which is also its result.
    effects: Mutex<Vec<(String, String)>>,
    /// The calls whose results any server has acknowledged.
    answered: Mutex<Vec<String>>,
    /// The claims and results that the current server has accepted.
    accepted: AtomicU64,
    cut_off: AtomicU64,
    is_completed: AtomicBool,
}

/// It runs every call that it gets a claim for, so only the server keeps one from running twice.
#[derive(Default)]
struct Caller {
    name: &'static str,
    attempts: usize,
    /// The call in hand, and the name of its claim. A request that got no answer is repeated to the next server.
    current: Option<(String, String)>,
    has_acted: bool,
}

impl Caller {
    /// Works on the run at `path` until it is completed, or gives `None` once the server has died.
    fn work(&mut self, address: &str, path: &str, log: &Log) -> Option<()> {
        loop {
            let Some((call, claim)) = self.current.clone() else {
                let answered = log.answered.lock().unwrap().clone();
                let (status, run) = request(address, &format!("GET {path}"), "")?;
                assert!(status == 200 && run["status"] != "failed", "{run}");
                if run["status"] == "completed" {
                    log.is_completed.store(true, SeqCst);
                    return Some(());
                }
                self.attempts += 1;
                let pending = run["pending"].as_array().unwrap();
                let is_answered = |call: &Value| answered.iter().any(|id| id == text(&call["call"]));
                assert!(!pending.iter().any(is_answered), "an answered call is pending: {run}");
                match pending.get(self.attempts % pending.len().max(1)) {
                    Some(call) => {
                        let claim = format!("{} {}", self.name, self.attempts);
                        self.current = Some((text(&call["call"]).to_owned(), claim));
                    }
                    None => sleep(POLL),
                }
                continue;
            };
            let (route, body) = match self.has_acted {
                false => ("/claim", json!({ "claim": claim, "timeout": "1h" })),
                true => ("", json!({ "output": claim })),
            };
            let Some((status, answer)) =
                request(address, &format!("POST {path}/results/{call}{route}"), &body.to_string())
            else {
                log.cut_off.fetch_add(1, SeqCst);
                return None;
            };
            log.accepted.fetch_add(u64::from(status == 200), SeqCst);
            match (status, self.has_acted) {
                (200, false) => {
                    log.effects.lock().unwrap().push((call, claim));
                    self.has_acted = true;
                }
                (200, true) => {
                    log.answered.lock().unwrap().push(call);
                    (self.current, self.has_acted) = (None, false);
                }
                (409, false) => {
                    self.current = None;
                    sleep(POLL);
                }
                _ => panic!("{body} for {call} got {answer}"),
            }
        }
    }
}

/// The status and the body, unless the server died before it had sent them.
fn request(address: &str, line: &str, body: &str) -> Option<(u16, Value)> {
    let mut stream = TcpStream::connect(address).ok()?;
    let head = format!("host: {address}\r\nauthorization: Bearer {TOKEN}\r\ncontent-length: {}", body.len());
    stream.write_all(format!("{line} HTTP/1.0\r\n{head}\r\n\r\n{body}").as_bytes()).ok()?;
    let mut answer = String::new();
    stream.read_to_string(&mut answer).ok()?;
    let (head, body) = answer.split_once("\r\n\r\n")?;
    Some((head.split(' ').nth(1)?.parse().ok()?, serde_json::from_str(body).ok()?))
}

/// Kills until one run is completed, and counts what happened.
fn torment_server(dice: &mut Dice, tally: &mut BTreeMap<&str, u64>) {
    let refund = call("refund", json!({ "order": "{step}" }));
    let world = World::new().script([json!({ "calls": [refund, refund], "repeat": STEPS }), say("Done.")]);
    let mut server = world.serve(&[]);
    let tool =
        json!({ "name": "refund", "description": "Refunds an order.", "schema": { "type": "object" } });
    let path = server.start(json!({ "tools": [tool] }));
    let log = Log::default();
    let mut callers = ["first", "second"].map(|name| Caller { name, ..Caller::default() });
    loop {
        let Server { process, client } = server;
        thread::scope(|scope| {
            // A panic here then ends the server, and with it the clients.
            let process = process;
            let (address, path, log) = (&client.address, &path, &log);
            for caller in &mut callers {
                scope.spawn(move || caller.work(address, path, log));
            }
            // A result that is lost leaves its call claimed and pending for good.
            let requests = dice.below(5);
            wait_until("the run goes on", || {
                log.accepted.load(SeqCst) >= requests || log.is_completed.load(SeqCst)
            });
            sleep(Duration::from_micros(dice.below(15_000)));
            process.crash();
        });
        wait_until("no process outlives its host", || world.processes().is_empty());
        if log.is_completed.load(SeqCst) {
            break;
        }
        *tally.entry("server kills").or_default() += 1;
        server = world.serve(&[]);
        // A run that is killed again and again is taken up ever later, unless someone asks.
        if log.accepted.swap(0, SeqCst) == 0 {
            server.post(&format!("{path}/resume"), json!({}));
        }
    }

    let journal = world.journal(path.rsplit('/').next().unwrap());
    let mut stored: Vec<_> =
        journal.each("tool.completed", "call").into_iter().zip(journal.outputs()).collect();
    let mut effects = log.effects.into_inner().unwrap();
    stored.sort();
    effects.sort();
    assert_eq!(stored, effects, "an effect was repeated, or its result is lost");
    assert_eq!((journal.all("tool.deferred").len(), effects.len()), (2 * STEPS, 2 * STEPS));
    *tally.entry("claims and results with no answer").or_default() += log.cut_off.into_inner();
    *tally.entry("effects").or_default() += effects.len() as u64;
    *tally.entry("runs").or_default() += 1;
}

#[test]
fn deferred_calls_survive() {
    let (mut dice, mut tally) = (Dice(setting("KILLS_SEED", 1)), BTreeMap::new());
    while tally.get("server kills").copied().unwrap_or(0) < setting("KILLS", 6) {
        torment_server(&mut dice, &mut tally);
    }
    println!("deferred calls: {tally:?}");
}
