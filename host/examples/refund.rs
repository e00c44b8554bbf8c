//! Run this twice. The first start parks at a refund and exits. The second approves it, and pays once.
//!
//! ```sh
//! export TURNHOST_HOME=$(mktemp -d) TURNHOST_MODEL=script/host/examples/refund.jsonl
//! cargo run --example refund && cargo run --example refund
//! ```

use serde_json::json;
use turnhost::{
    CallContext, Error, Host, PendingCall, RunQuery, RunStatus, Tool, ToolDefinition, ToolOutput, async_trait,
};

struct Refund;

#[derive(serde::Deserialize)]
struct Arguments {
    order: u32,
    cents: u32,
}

#[async_trait]
impl Tool for Refund {
    type Arguments = Arguments;

    // By default a tool's effects are outside the sandbox, so its calls wait for approval.
    fn definition(&self) -> ToolDefinition {
        let properties = json!({ "order": { "type": "integer" }, "cents": { "type": "integer" } });
        let schema = json!({ "type": "object", "properties": properties, "required": ["order", "cents"] });
        ToolDefinition::new("refund", "Pays an order back.", schema)
    }

    async fn call(&self, Arguments { order, cents }: Arguments, call: &CallContext) -> ToolOutput {
        println!("paid {cents} cents for order {order}, with the idempotency key {}", call.id());
        ToolOutput::ok("Paid.")
    }
}

#[tokio::main]
async fn main() -> Result<(), Error> {
    let host = Host::from_env().tool(Refund).build()?;
    let parked = host.runs(RunQuery::default().status(RunStatus::Parked)).await?;
    let is_refund = |call: &&PendingCall| call.tool == "refund";
    let run = match parked.iter().find(|run| run.outcome.pending.iter().any(|call| is_refund(&call))) {
        None => host.start("Refund order 42: it cost $19.99.").await?,
        Some(parked) => {
            for pending in parked.outcome.pending.iter().filter(is_refund) {
                println!("approving {} {}", pending.tool, pending.arguments);
                host.approve(parked.run, pending.call).await?;
            }
            host.resume(parked.run).await?
        }
    };
    let outcome = run.wait().await?;
    println!("{}: {}", outcome.status, outcome.reply.as_deref().unwrap_or("start me again to approve"));
    Ok(())
}
