"""Gives a script one function of ours as a tool. Run it with toolcell installed."""

from toolcell import Sandbox


def get_order(order_id: str) -> dict[str, object]:
    """Look an order up."""
    return {"id": order_id, "days_late": 4 if int(order_id[2:]) % 3 == 2 else 0}


SCRIPT = """
from hermes_tools import get_order

orders = get_order.map([{"order_id": f"A-{n}"} for n in range(10)])
late = [order["id"] for order in orders if order["days_late"]]
print(len(late), "late orders:", ", ".join(late))
"""

with Sandbox(tools=[get_order]) as box:
    print(box.execute(SCRIPT).for_model())
