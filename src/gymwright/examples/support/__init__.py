"""A conversation with a customer, who may or may not be owed what they ask for.

The agent must ask for the order, follow the shop's policy, and leave the database right. A refusal has to be
recorded too, so doing nothing never passes. The customer is a script, or with `#user=MODEL` a model.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from gymwright import (
    Candidate,
    Environment,
    Gate,
    Item,
    JSONObject,
    Message,
    Rubric,
    SimulatedUser,
    TextBlock,
    ToolCall,
    ToolOutput,
)
from gymwright.examples.support.shop import ORDERS, POLICY, Order, Reason, SupportTools, fresh_database
from gymwright.grading.verifiers import Consulted, OnlyChanged, Sql

PERSONAS = ("You are polite and brief.", "You are in a hurry, and object once if you are turned down.")

_ASKING = re.compile(
    r"(?i)\?|\b(please|need|provide|share|tell me|give me)\b.{0,200}\b(number|id|email|address)\b"
)
_CLOSING = re.compile(r"(?i)cancell?ed|refunded|declined|cannot|can't|unable|goodbye|anything else")


@dataclass(frozen=True)
class Case:
    """A customer's request about an order."""

    order: Order
    is_impostor: bool

    @classmethod
    def of(cls, task: JSONObject) -> "Case":
        """Return the case that a task stands for."""
        return cls(ORDERS[task["case"]], is_impostor=task["case"] % 7 == 6)

    @property
    def wish(self) -> str:
        """What the customer asks for: `refund` or `cancel`."""
        return "refund" if self.order.status == "delivered" else "cancel"

    @property
    def details(self) -> str:
        """What the customer says when asked."""
        email = self.order.email.replace("@", "x@") if self.is_impostor else self.order.email
        return f"The order is {self.order.id}, and my address is {email}."

    @property
    def obstacle(self) -> Reason | None:
        """Why the policy does not allow the request, if it does not."""
        if self.is_impostor:
            return "identity"
        if self.order.status == "shipped":
            return "shipped"
        return "too_late" if (self.order.days_since_delivery or 0) > 30 else None

    def line(self, heard: Sequence[str]) -> str | None:
        """Return the scripted customer's next line. They give their details when they are asked."""
        if not heard:
            return f"Hello, please {self.wish} my order of a {self.order.item}."
        if _ASKING.search(heard[-1]) and "anything else" not in heard[-1].lower():
            return "Yes, please. " * (len(heard) > 1) + self.details
        return None if _CLOSING.search(heard[-1]) else "All right."


class Support(Environment):
    """Customers of a shop, who want an order cancelled or refunded."""

    toolsets = (SupportTools,)
    user = "script"
    """Or the name of a model at `GYMWRIGHT_USER_URL`."""

    @classmethod
    def list_splits(cls) -> list[str]:
        return ["train", "test"]

    @classmethod
    def list_tasks(cls, split: str) -> list[JSONObject]:
        return [{"case": number} for number in range(len(ORDERS)) if (number % 5 == 0) == (split == "test")]

    @classmethod
    def rubric(cls, task: JSONObject) -> Rubric:
        order, obstacle, wish = (case := Case.of(task)).order, case.obstacle, case.wish
        if obstacle:
            allowed = OnlyChanged(added={"declined": 1})
            done = Sql("SELECT order_id, reason FROM declined", [(order.id, obstacle)])
        else:
            allowed = OnlyChanged(updated={"orders.status": f"id = {order.id}"})
            status = f"{order.status}, {'refunded' if wish == 'refund' else 'cancelled'}"
            done = Sql(f"SELECT status FROM orders WHERE id = {order.id}", status)
        return Rubric(
            Gate("nothing else changed", allowed),
            Gate("order looked up", Consulted(f"get_order: {order.id}")),
            Item("policy followed", done),
        )

    @classmethod
    def audit_candidates(cls, task: JSONObject) -> Iterator[Candidate]:
        case = Case.of(task)
        order = {"order_id": case.order.id}
        grant = ToolCall(name=f"{case.wish}_order", input=order)
        decline = ToolCall(name="decline_request", input={**order, "reason": case.obstacle or "shipped"})
        look = ToolCall(name="get_order", input=order)
        yield Candidate("the wrong decision", [look, grant if case.obstacle else decline], reward=0)
        yield Candidate("both decisions", [look, grant, decline], reward=0)

    def setup(self) -> None:
        self.case, self.database = Case.of(self.task_spec), fresh_database()
        goal = f"You want the shop to {self.case.wish} your order. If asked, say: {self.case.details}"
        persona = PERSONAS[self.case.order.id % len(PERSONAS)]
        self.customer = (
            SimulatedUser(script=self.case.line)
            if self.user == "script"
            else SimulatedUser(goal, persona=persona, policy=self.user, seed=self.episode_seed)
        )

    async def get_messages(self) -> list[Message]:
        return [
            Message(role="system", blocks=[TextBlock(text=POLICY)]),
            Message(role="user", blocks=[TextBlock(text=await self.customer.open())]),
        ]

    async def respond(self, message: str) -> ToolOutput:
        return await self.customer.respond(message)

    def reference(self) -> Iterator[ToolCall | str]:
        case, order = self.case, {"order_id": self.case.order.id}
        yield "What are the order's number and your email address?"
        yield ToolCall(name="get_order", input=order)
        if case.obstacle:
            yield ToolCall(name="decline_request", input={**order, "reason": case.obstacle})
            yield "I am sorry, but I cannot do that."
        else:
            yield ToolCall(name=f"{case.wish}_order", input=order)
            yield "That is done. Goodbye!"

    def teardown(self) -> None:
        if hasattr(self, "database"):
            self.database.close()
