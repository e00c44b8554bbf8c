"""Refunds a late order. After a crash, run it again with the same ticket."""

import sys
from pathlib import Path

from pydantic import BaseModel

from turnhost import Client


class Receipt(BaseModel):
    order: int
    cents: int


def refund(order: int, cents: int) -> str:
    """Pays money back for an order."""
    print(f"paying {cents} cents for order {order}", flush=True)
    return "Refunded."


with Client() as client:
    result = client.run(
        "Refund the order in orders.csv that came late.",
        files={"orders.csv": Path("orders.csv")},
        tools=[refund],
        ask=["refund"],
        approve=lambda call: call.tool == "refund" and call.arguments["cents"] <= 5000,
        output=Receipt,
        key=f"ticket-{sys.argv[1]}",
    )
if not result.output:
    sys.exit(f"the run is {result.status}: {result.error or result.reason}")
print(f"receipt: order {result.output.order}, {result.output.cents} cents")
