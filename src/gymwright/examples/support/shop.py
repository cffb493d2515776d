"""The shop's policy, its orders, and the tools of its support desk."""

import json
import sqlite3
from random import Random
from typing import Annotated, Literal, NamedTuple

from pydantic import Field

from gymwright import ToolError, Toolset, tool

POLICY = """You work at a shop's support desk, and are talking to a customer. Follow this policy.
- Ask for the order's number and the customer's email address, and look the order up.
- If the address is not the order's, change nothing, and decline the request for `identity`.
- An order that has not been shipped may be cancelled. Decline to cancel any other, for `shipped`.
- An order may be refunded up to 30 days after its delivery. After that, decline for `too_late`.
- The tools do not check any of this. Tell the customer what you have done."""

Reason = Literal["identity", "shipped", "too_late"]
OrderId = Annotated[int, Field(ge=0, lt=10**9)]

_NAMES = ("ada", "bo", "cyrus", "dina", "eli", "fay", "gus", "hana", "ivo", "jun")
_ITEMS = ("kettle", "lamp", "rucksack", "teapot", "umbrella", "blanket")
_STAGES = (("paid", 0, 0), ("shipped", 0, 0), ("delivered", 1, 30), ("delivered", 31, 90))
_SCHEMA = """CREATE TABLE orders (id INTEGER PRIMARY KEY, email, item, status, days_since_delivery);
CREATE TABLE declined (order_id, reason);"""


class Order(NamedTuple):
    """A row of the table `orders`."""

    id: int
    email: str
    item: str
    status: str
    days_since_delivery: int | None


def _orders() -> list[Order]:
    random = Random(0)
    return [
        Order(
            number, f"{random.choice(_NAMES)}{place}@mail.test", random.choice(_ITEMS), status, days or None
        )
        for place, number in enumerate(random.sample(range(10_000, 100_000), 100))
        for status, earliest, latest in [_STAGES[place % len(_STAGES)]]
        for days in [random.randint(earliest, latest)]
    ]


ORDERS = _orders()


def fresh_database() -> sqlite3.Connection:
    """Return a database of all the orders, for one episode."""
    database = sqlite3.connect(":memory:", isolation_level=None)
    database.executescript(_SCHEMA)
    database.executemany("INSERT INTO orders VALUES (?, ?, ?, ?, ?)", ORDERS)
    return database


class SupportTools(Toolset):
    """Tools that read and change the shop's orders."""

    @tool
    def get_order(self, order_id: OrderId) -> str:
        """Look an order up."""
        return json.dumps(self._find(order_id)._asdict())

    @tool
    def cancel_order(self, order_id: OrderId) -> str:
        """Cancel an order. It cannot be undone."""
        return self._change("UPDATE orders SET status = status || ', cancelled' WHERE id = ?", order_id)

    @tool
    def refund_order(self, order_id: OrderId) -> str:
        """Pay an order's price back. It cannot be undone."""
        return self._change("UPDATE orders SET status = status || ', refunded' WHERE id = ?", order_id)

    @tool
    def decline_request(self, order_id: OrderId, reason: Reason) -> str:
        """Record that the policy does not allow what the customer asked for. It cannot be undone."""
        return self._change("INSERT INTO declined VALUES (?, ?)", order_id, reason)

    def _find(self, order_id: int) -> Order:
        if not (row := self.env.database.execute("SELECT * FROM orders WHERE id = ?", [order_id]).fetchone()):
            raise ToolError("No order has that number.")
        return Order(*row)

    def _change(self, statement: str, order_id: int, *values: str) -> str:
        self._find(order_id)
        self.env.database.execute(statement, [order_id, *values])
        return "Done."
