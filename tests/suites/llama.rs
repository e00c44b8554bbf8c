//! A real model behind a real server. It is tiny, so this proves the protocols and nothing about quality.

use std::{
    fs,
    io::{Read, Write},
    net::{SocketAddr, TcpStream},
    process::{Child, Command, Stdio},
};

use serde_json::json;
use tempfile::NamedTempFile;

use super::models::run_with_tool;
use crate::support::{provider::Api, *};

const WINDOW_TOKENS: u64 = 4096;

/// llama.cpp's server. Dropping it stops it.
struct Server {
    child: Child,
    address: SocketAddr,
}

impl Server {
    fn start() -> Self {
        let required =
            |name| std::env::var(name).unwrap_or_else(|_| panic!("set {name}: see tests/llama/setup"));
        let address = SocketAddr::from(([127, 0, 0, 1], postgres::free_port()));
        let log = NamedTempFile::new().unwrap();
        let child = Command::new(required("TEST_LLAMA_SERVER"))
            .args(["--model", &required("TEST_LLAMA_MODEL")])
            .args(["--jinja", "--chat-template-file", &required("TEST_LLAMA_TEMPLATE")])
            .args(["--host", "127.0.0.1", "--port", &address.port().to_string(), "--offline"])
            .args(["--ctx-size", &WINDOW_TOKENS.to_string(), "--parallel", "1", "--threads", "1"])
            .stdout(Stdio::null())
            .stderr(log.reopen().unwrap())
            .spawn()
            .unwrap();
        let mut server = Self { child, address };
        wait_until("the model was loaded", || {
            assert!(
                server.child.try_wait().unwrap().is_none(),
                "{}",
                fs::read_to_string(log.path()).unwrap()
            );
            server.health().is_ok_and(|answer| answer.contains(" 200 "))
        });
        server
    }

    fn health(&self) -> std::io::Result<String> {
        let (mut socket, mut answer) = (TcpStream::connect(self.address)?, String::new());
        socket.write_all(b"GET /health HTTP/1.0\r\n\r\n")?;
        socket.read_to_string(&mut answer).map(|_| answer)
    }

    fn world(&self, api: Api) -> World {
        let table = format!("[providers.{}]\ntemperature = 0\nmax_output_tokens = 80", api.preset());
        let world = World::new().config(&table).env("TURNHOST_MODEL", format!("{}/smollm2", api.preset()));
        world.env("TURNHOST_BASE_URL", format!("http://{}/v1", self.address))
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

#[test]
#[ignore = "needs llama.cpp and a model, from tests/llama/setup"]
fn a_real_model_leaves_a_file_over_each_api_on_both_loops() {
    let server = Server::start();
    let prompt = "Run the shell command: touch proof.txt";
    for api in Api::ALL {
        let lanes = [
            (server.world(api).without("TURNHOST_WORKER"), ["pi", "wasm"]),
            (server.world(api), ["rust", "process"]),
        ];
        for (world, lane) in lanes {
            let ran = world.cli(&["run", "--json", "--workspace", ".", "--max-steps", "4", prompt]).exits(0);
            let (started, steps) = (&ran.all("run.started")[0], ran.all("model.completed"));
            assert_eq!([text(&started["worker"]), text(&started["isolation"])], lane);
            assert_eq!(steps[0]["calls"][0]["arguments"], json!({ "command": "touch proof.txt" }));
            assert!(world.workspace().join("proof.txt").is_file(), "{}", ran.stdout);
            assert!(steps[1]["usage"]["cached_tokens"].as_u64() > Some(500), "{}", steps[1]);
        }

        // The host believes in a larger window, and learns the real one from the server.
        let failed = server.world(api).cli(&["run", "--json", &"word ".repeat(8000)]).exits(1);
        assert_eq!(failed.all("context.limited")[0]["tokens"], WINDOW_TOKENS);
        assert_eq!(failed.stopped()["error"]["code"], "context_overflow");
    }
}

#[tokio::test]
#[ignore = "needs llama.cpp and a model, from tests/llama/setup"]
async fn a_real_servers_refusals_of_an_image_and_a_schema_are_understood() {
    let server = Server::start();
    let world = server.world(Api::Chat);
    image::GrayImage::new(8, 8).save(world.workspace().join("dot.png")).unwrap();
    let ran = world.run(&["--attach", "dot.png"]).exits(1);
    assert!(ran.all("model.retry").is_empty(), "{}", ran.stdout);
    assert_has(text(&ran.stopped()["error"]["message"]), "images = false");

    // It makes a grammar of each schema, and cannot for a pattern that has no anchors.
    let schema = json!({ "type": "object", "properties": { "name": { "type": "string", "pattern": "a+" } } });
    // So small a model may go on calling the tool for ever.
    let outcome = run_with_tool(world.env("TURNHOST_MAX_STEPS", "1"), &schema).await;
    assert_eq!((outcome.steps, outcome.error), (1, None));
}
