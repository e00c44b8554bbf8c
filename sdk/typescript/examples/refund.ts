// Refunds a late order. After a crash, run it again with the same ticket.

import { openAsBlob } from "node:fs";
import { Client, tool } from "turnhost";
import { z } from "zod";

const Receipt = z.object({ order: z.int(), cents: z.int() });

const refund = tool({
  name: "refund",
  description: "Pays money back for an order.",
  input: z.object({ order: z.int(), cents: z.int() }),
  run({ order, cents }) {
    console.log(`paying ${cents} cents for order ${order}`);
    return "Refunded.";
  },
});

const result = await new Client().run("Refund the order in orders.csv that came late.", {
  files: { "orders.csv": await openAsBlob("orders.csv") },
  tools: [refund],
  ask: ["refund"],
  approve: (call) => call.tool === "refund" && Number(call.arguments.cents) <= 5000,
  output: Receipt,
  key: `ticket-${process.argv[2]}`,
});
if (!result.output) throw new Error(`the run is ${result.status}: ${result.error?.message ?? result.reason}`);
console.log(`receipt: order ${result.output.order}, ${result.output.cents} cents`);
