"""The tools and the question that the agent examples share. Put your own functions in their place."""

import sys
from dataclasses import dataclass
from datetime import date, timedelta


@dataclass
class Order:
    id: str
    due: date
    delivered: date


ORDERS = {
    f"A-{day}": Order(f"A-{day}", date(2025, 3, day), date(2025, 3, day) + timedelta(days=day % 7 - 5))
    for day in range(1, 32)
}


def list_orders(due_from: date) -> list[str]:
    """The ids of the orders that are due on or after a day."""
    return [order.id for order in ORDERS.values() if order.due >= due_from]


def get_order(order_id: str) -> Order:
    """Look an order up."""
    return ORDERS[order_id]


TOOLS = [list_orders, get_order]
QUESTION = " ".join(sys.argv[1:]) or "Which of the orders due from 10 March 2025 were delivered late?"
