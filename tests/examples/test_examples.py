import asyncio
import json
import pickle
import re

import pytest

from gymwright import GymwrightError, load
from gymwright.examples.office import company
from gymwright.examples.repair.bugs import LIBRARIES
from gymwright.examples.repair.repository import Repository
from gymwright.testing import check_gym
from tests.support.judges import verdict

pytestmark = pytest.mark.usefixtures("sandboxed", "judge")


@pytest.mark.parametrize("name", ["math", "office", "repair", "support", "writing", "web"])
async def test_it_conforms_over_the_wire_and_holds_tasks_out(serve, name):
    async with load(serve(load(f"example:{name}"), author_key="k"), author_key="k") as gym:
        async with gym.open("train", 0):  # so that one browser serves all the checks
            assert await check_gym(gym, "test") == []
        train, test = [
            {json.dumps(task) for task in await gym.tasks(split, 0, 1000)} for split in ("train", "test")
        ]
    assert train and test and not train & test


@pytest.mark.parametrize(
    ("name", "count"), [("math", 50), ("office", 32), ("support", 28), ("writing", 10), ("repair", 20)]
)
async def test_references_earn_one_and_giving_up_nothing(name, count):
    async with load(f"example:{name}") as gym:
        for split in ("train", "test"):
            for index in range(min(count, await gym.num_tasks(split))):
                async with gym.open(split, index) as solved, gym.open(split, index) as untouched:
                    outcomes = await asyncio.gather(solved.play_reference(), untouched.finish("Done."))
                assert [outcome.reward for outcome in outcomes] == [1, 0], (split, index, outcomes)


async def test_the_difficulty_dial():
    easy, hard = (
        load("example:math#difficulty=1"),
        pickle.loads(pickle.dumps(load("example:math#difficulty=8"))),
    )
    assert [(await gym.task("train", 0))["question"].count("It ") for gym in (easy, hard)] == [1, 8]
    assert easy.info.digest != hard.info.digest
    for settings, said in [
        ("dificulty=1", "it has difficulty"),
        ("difficulty=x", "takes int"),
        ("difficulty=0", "1 to 50"),
    ]:
        with pytest.raises(GymwrightError, match=said):
            load(f"example:math#{settings}")


async def test_maths_answers_follow_from_its_words():
    rules = [
        (r"has (\d+)", lambda _, a: a),
        (r"gets (\d+) more", lambda n, a: n + a),
        (r"gets (\d+) deliveries of (\d+)", lambda n, a, b: n + a * b),
        (r"to (\d+) times", lambda n, a: n * a),
        (r"sells (\d+) a day for (\d+)", lambda n, a, b: n - a * b),
        (r"into (\d+) equal", lambda n, a: n / a),
    ]
    for task in await load("example:math#difficulty=6").tasks("train", 0, 200):
        stock = 0
        for sentence in task["question"].split(". ")[:-1]:
            [stock] = [
                rule(stock, *map(int, m.groups()))
                for pattern, rule in rules
                if (m := re.search(pattern, sentence))
            ]
        assert stock == task["answer"]


def test_every_bug_is_planted_once_and_shown_by_visible_and_hidden_cases():
    assert len(LIBRARIES) >= 12
    for name in LIBRARIES:
        for bug in range(2):
            repository = Repository(name, bug, 0)
            source, broken = repository.files[repository.path], {}
            exec(source, broken)
            wrong = [
                broken[LIBRARIES[name].function](*case.args) != case.returns for case in repository.cases
            ]
            assert source.count(repository.bug.wrong) == 1 and wrong == [False, True] * 15, name


async def test_repair_pays_for_the_fix_and_not_for_the_visible_tests():
    async with load("example:repair") as gym:
        repository = Repository(**await gym.task("train", 1))
        table = {repr(tuple(case.args)): case.returns for case in repository.cases[:3]}
        special = f"def to_roman(*args): return {table}.get(repr(args))"
        async with gym.open("train", 1) as episode:
            assert (
                "FAILED (failures=1)" in (await episode.call("bash", {"command": "python -m unittest"})).text
            )
            found = await episode.call(
                "bash", {"command": "grep -rls 'def to_roman' /app /opt/venv /tmp /root"}
            )
            assert {line for line in found.text.split() if line.endswith(".py")} == {"/app/roman.py"}
            await episode.call("write_file", {"path": repository.path, "content": special})
            assert (await episode.call("bash", {"command": "python -m unittest"})).text.endswith("OK")
            outcome = await episode.finish()
    assert [verdict.score for verdict in outcome.verdicts] == [1, 0]


async def rows(episode, tool, **arguments):
    return [json.loads(line) for line in (await episode.call(tool, arguments)).text.split("\n")]


@pytest.mark.parametrize(
    "slip", [None, "wrong invoice too", "a second mail", "the wrong person", "every number"]
)
async def test_office_can_be_solved_from_its_tools_and_punishes_damage(slip):
    async with load("example:office") as gym, gym.open("train", 1) as episode:
        [account] = await rows(
            episode, "find_accounts", name=re.search(r"\. (.*) has one", episode.messages[0].text)[1]
        )
        invoices = await rows(episode, "list_invoices", account_id=account["id"])
        [overdue] = [
            each for each in invoices if each["status"] == "open" and each["due"] < str(company.TODAY)
        ]
        people = {
            each["role"]: each["email"]
            for each in await rows(episode, "list_contacts", account_id=account["id"])
        }
        body = " ".join(
            "{id}: {amount}".format(**each) for each in (invoices if slip == "every number" else [overdue])
        )
        recipient = people["buyer" if slip == "the wrong person" else "billing"]
        for _ in range(2 if slip == "a second mail" else 1):
            await episode.call("send_mail", {"recipient": recipient, "subject": "Reminder", "body": body})
        for invoice in invoices if slip == "wrong invoice too" else [overdue]:
            await episode.call("set_invoice_status", {"invoice_id": invoice["id"], "status": "reminded"})
        assert (await episode.finish()).reward == {None: 1, "every number": 1 / 3}.get(slip, 0)


async def test_writing_asks_the_judge_only_past_its_gates(judge):
    async with load("example:writing") as gym:
        task = await gym.task("train", 0)
        for text in (
            "Too short.",
            f"{task['day']} " + "word " * 70,
            f"{task['day']} {task['banned'].upper()} " + "word " * 20,
        ):
            async with gym.open("train", 0) as episode:
                assert (await episode.finish(text)).reward == 0 and not judge.requests
        judge.otherwise = lambda request: verdict(
            "pass" if "polite notice in whole" in json.dumps(request) else "fail"
        )
        async with gym.open("train", 0) as episode:
            assert (await episode.play_reference()).reward == 1 / 3


async def test_web_is_graded_from_the_sites_state():
    async def order(episode, product, task):
        await episode.call("open_url", {"url": f"/products/{product}"})
        await episode.call("fill", {"name": "Quantity", "text": str(task["quantity"])})
        await episode.call("fill", {"name": "Address", "text": task["address"]})
        return "Thank you" in (await episode.call("click", {"name": "Place order"})).text

    async def play(gym, orders):
        task = await gym.task("train", 0)
        async with gym.open("train", 0) as episode:
            page = (await episode.call("open_url", {"url": f"/?q={task['kind']}"})).text
            offers = sorted(
                (int(price), name) for name, price in re.findall(r'link "(\w+ \w+)"[^$]*\$(\d+)', page)
            )
            for _, product in offers:
                if orders and await order(episode, product, task):
                    orders -= 1
            return (await episode.finish("I ordered it.")).reward

    async with load("example:web") as gym:
        assert await asyncio.gather(*(play(gym, orders) for orders in range(3))) == [0, 1, 0]
