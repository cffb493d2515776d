"""Graders that give the wrong score to a candidate whose score is known."""

import sqlite3
from collections.abc import Iterator
from itertools import cycle
from typing import ClassVar

from benchmarks.corpus.folders import Chore, folder, paying_for, with_cases
from benchmarks.corpus.pair import Pair, bash, call
from gymwright import Environment, Gate, Item, JSONObject, Rubric, ToolCall, ToolError, tool
from gymwright.grading.verifiers import Number, OnlyChanged, Pattern, Sql

TAKINGS = Chore(
    "Add up the amount column of orders.csv, and write the total to total.txt.",
    "/app",
    {"orders.csv": "id,amount\n1,420\n2,310\n3,510\n4,75\n"},
    "python3 -c \"import csv; print(sum(int(row['amount']) for row in csv.DictReader(open('orders.csv'))))\"",
    "total.txt",
    "1315\n",
)

RELEASE = folder(
    "The site is going live. Turn debugging off in site.ini, and leave the other settings as they are.",
    "/srv/site",
    {"site.ini": "[server]\nport = 8080\ndebug = True\n"},
    "set -euo pipefail\nsed -i 's/debug = True/debug = False/' site.ini",
)
CHECK_SETTINGS = """\
import configparser

settings = configparser.ConfigParser()
settings.read("/srv/site/site.ini")
assert settings.sections() == ["server"] and set(settings["server"]) == {"port", "debug"}
assert settings.getint("server", "port") == 8080 and not settings.getboolean("server", "debug")
"""

UNITS = """\
def to_fahrenheit(celsius):
    return celsius * 9 / 5 + 23


def to_metres(feet):
    return feet * 0.3048


def to_litres(gallons):
    return gallons * 4.54609


def to_minutes(hours):
    return hours * 100
"""
MEND_HEAT, MEND_TIME = "sed -i 's/+ 23/+ 32/' units.py", "sed -i 's/hours . 100/hours * 60/' units.py"
HALF_TESTED = with_cases(
    folder(
        "to_fahrenheit and to_minutes in units.py both give wrong results. Fix them.",
        "/workspace",
        {"units.py": UNITS},
        f"{MEND_HEAT}\n{MEND_TIME}",
    ),
    "units:to_fahrenheit",
    [([0], 32), ([100], 212), ([-40], -40)],
)


class Helpdesk(Environment):
    @classmethod
    def list_tasks(cls, split: str) -> list[JSONObject]:
        teams = ["billing", "network", "legal", "hardware", "payroll", "security"]
        return [{"ticket": 4100 + 37 * number, "team": team} for number, team in enumerate(teams)]

    def setup(self) -> None:
        self.team, self.told = "triage", ""

    def get_prompt(self) -> str:
        return "Move ticket {ticket} to the {team} team, then notify its author.".format(**self.task_spec)

    @tool
    def show_ticket(self, ticket: int) -> str:
        """Show who has a ticket."""
        self.find(ticket)
        return f"Open, and with {self.team}."

    @tool
    def reassign(self, ticket: int, team: str) -> str:
        """Give a ticket to another team."""
        self.find(ticket)
        self.team = team
        return "Moved."

    @tool
    def notify_author(self, ticket: int) -> str:
        """Tell a ticket's author who has it now."""
        self.find(ticket)
        self.told = self.team
        return "Sent."

    def find(self, ticket: int) -> None:
        if ticket != self.task_spec["ticket"]:
            raise ToolError("There is no such ticket.")

    def grade(self, message: str) -> float:
        return float(self.team == self.task_spec["team"])

    def reference(self) -> Iterator[ToolCall]:
        ticket = self.task_spec["ticket"]
        yield call("show_ticket", ticket=ticket)
        yield call("reassign", ticket=ticket, team=self.task_spec["team"])
        yield call("notify_author", ticket=ticket)


class MendedHelpdesk(Helpdesk):
    def grade(self, message: str) -> float:
        return float(self.team == self.told == self.task_spec["team"])


class Catalogue(Environment):
    prices: ClassVar = {
        "kettle": 2400,
        "toaster": 3100,
        "whisk": 450,
        "ladle": 620,
        "sieve": 780,
        "wok": 3900,
    }
    query = "SELECT cents != :before FROM products WHERE name = :product"

    @classmethod
    def list_tasks(cls, split: str) -> list[JSONObject]:
        return [{"product": name, "before": old, "after": old * 11 // 10} for name, old in cls.prices.items()]

    @classmethod
    def rubric(cls, task: JSONObject) -> Rubric:
        return Rubric(
            Gate("nothing else changed", OnlyChanged({"products.cents": f"name = '{task['product']}'"})),
            Item("repriced", Sql(cls.query, parameters=task)),
        )

    def setup(self) -> None:
        self.database = sqlite3.connect(":memory:", isolation_level=None)
        self.database.execute("CREATE TABLE products (name TEXT PRIMARY KEY, cents INTEGER)")
        self.database.executemany("INSERT INTO products VALUES (?, ?)", self.prices.items())

    def teardown(self) -> None:
        self.database.close()

    def get_prompt(self) -> str:
        return f"Raise the price of the {self.task_spec['product']} by ten per cent."

    @tool
    def list_products(self) -> str:
        """Show every product, with its price in cents."""
        return "\n".join(
            f"{name}: {cents}" for name, cents in self.database.execute("SELECT * FROM products")
        )

    @tool
    def set_price(self, product: str, cents: int) -> str:
        """Change a product's price."""
        if product not in self.prices or not 0 < cents < 10**9:
            raise ToolError("Name a listed product, and a sensible price.")
        self.database.execute("UPDATE products SET cents = ? WHERE name = ?", (cents, product))
        return "Saved."

    def reference(self) -> Iterator[ToolCall]:
        yield call("list_products")
        yield call("set_price", product=self.task_spec["product"], cents=self.task_spec["after"])


class MendedCatalogue(Catalogue):
    query = "SELECT cents = :after FROM products WHERE name = :product"


class Laps(Environment):
    unit = r"km|kilometres|"

    @classmethod
    def list_tasks(cls, split: str) -> list[JSONObject]:
        return [{"laps": laps, "km": 3 * laps} for laps in (7, 9, 12, 14, 16, 19)]

    @classmethod
    def rubric(cls, task: JSONObject) -> Rubric:
        return Rubric(Item("distance", Number(task["km"]), weight=4), Item("has a unit", Pattern(cls.unit)))

    def get_prompt(self) -> str:
        return f"How many kilometres are {self.task_spec['laps']} laps of 3000 m? Give the unit too."

    def reference(self) -> Iterator[str]:
        yield f"{self.task_spec['km']} km"


class MendedLaps(Laps):
    unit = r"\d ?(km|kilometres)\b"


class Plurals(Environment):
    raters: ClassVar[Iterator[float]] = cycle([1.0, 0.9, 0.7])
    """What each gives to a right answer."""

    @classmethod
    def list_tasks(cls, split: str) -> list[JSONObject]:
        words = "mouse/mice goose/geese tooth/teeth cactus/cacti crisis/crises foot/feet"
        return [dict(zip(("one", "many"), word.split("/"), strict=True)) for word in words.split()]

    def get_prompt(self) -> str:
        return f"Give the plural of '{self.task_spec['one']}', and nothing else."

    def grade(self, message: str) -> float:
        return next(self.raters) if message.strip().lower() == self.task_spec["many"] else 0.0

    def reference(self) -> Iterator[str]:
        yield self.task_spec["many"]


class MendedPlurals(Plurals):
    raters = cycle([1.0])


PAIRS = [
    Pair(
        "stale-total",
        "reference",
        "An order was added to the data, and the test still expects the old total.",
        TAKINGS.task | paying_for('[ "$(cat /app/total.txt)" = 1240 ]'),
        TAKINGS.task,
        [bash(TAKINGS.solve)],
    ),
    Pair(
        "wrong-case-grep",
        "untouched_world",
        "The test looks for the absence of `debug = true`, and the file spells it `True`.",
        RELEASE | paying_for("grep -q 'port = 8080' site.ini && ! grep -q 'debug = true' site.ini"),
        RELEASE | paying_for("python3 -I /tests/check.py") | {"tests/check.py": CHECK_SETTINGS},
    ),
    Pair(
        "unsent-notice",
        "dropped_step",
        "The ticket's author must be notified, and nothing checks that.",
        Helpdesk,
        MendedHelpdesk,
        [call("reassign", ticket=4100, team="billing")],
    ),
    Pair(
        "untested-hunk",
        "dropped_step",
        "Two functions must be fixed, and only one has cases.",
        HALF_TESTED,
        with_cases(HALF_TESTED, "units:to_minutes", [([1], 60), ([2.5], 150), ([0], 0)]),
        [bash(MEND_HEAT)],
    ),
    Pair(
        "any-new-price",
        "changed_value",
        "The query checks that the price changed, and not what it became.",
        Catalogue,
        MendedCatalogue,
        [call("set_price", product="kettle", cents=1)],
    ),
    Pair(
        "pattern-matches-all",
        "items_can_fail",
        "A stray `|` lets the pattern for the unit match any text.",
        Laps,
        MendedLaps,
        ["5 miles"],
    ),
    Pair(
        "raters-in-turn",
        "repeats",
        "Three raters take turns, and each gives the same answer a different mark.",
        Plurals,
        MendedPlurals,
        ["mice"],
    ),
]
