//! The built-in tools as models really call them.

mod arguments;
mod editing;
mod finding;
mod noise;

use std::fs;

use serde_json::{Value, json};

use crate::support::*;

fn put(world: &World, path: &str, content: impl AsRef<[u8]>) {
    let path = world.workspace().join(path);
    fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(path, content)).unwrap();
}

/// Has the model make these calls in one reply, and gives what it is told of each, in their order.
fn told(world: World, proposed: impl IntoIterator<Item = Value>) -> (World, Vec<String>) {
    let world = world.script([calls(proposed), say("Done.")]);
    let outputs = world.run(&[]).exits(0).outputs_in_order();
    (world, outputs)
}

/// Asserts that the model is told each text for the call beside it.
#[track_caller]
fn assert_told<const N: usize>(world: World, tool: &str, cases: [(Value, &str); N]) -> World {
    let (world, outputs) = told(world, cases.iter().map(|(arguments, _)| call(tool, arguments.clone())));
    assert_eq!(outputs.len(), N);
    for ((arguments, wanted), output) in cases.iter().zip(outputs) {
        assert_eq!(output, *wanted, "for {arguments}");
    }
    world
}
