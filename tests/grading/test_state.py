"""Verifiers of files, databases and commands."""

import sqlite3

import pytest

from gymwright import Environment, Gate, Invalid, Item, Rubric, load, tool
from gymwright.core.errors import DeclarationError
from gymwright.grading.verifiers import Command, File, Forbidden, Number, OnlyChanged, Pattern, Protected, Sql
from gymwright.sandbox import Image
from tests.support import engine
from tests.support.grading import after, graded, workshop
from tests.support.tasks import write_files

pytestmark = pytest.mark.usefixtures("sandboxed")

WORLD = {"tests/a.py": "a", "docs/guide.md": "g", "old.log": ""}


@pytest.mark.parametrize(
    ("verifier", "command", "reward"),
    [
        (File("out", Number(42)), "echo 42 > out", 1),
        (File("out", Number(42)), "echo 41 42 > out", 0),
        (File("out", Pattern("bad", absent=True)), "echo 'bad</think>good' > out", 0),
        (File("/etc/motd"), "touch /etc/motd", 1),
        (File("tests/a.py"), "true", 1),
        (File("out"), "true", 0),
        (File("out"), "mkdir out", 0),
        (File("out"), "mkfifo out", 0),
        (File("out"), "ln -s /etc/passwd out", 0),
        (File("old.log", absent=True), "rm old.log", 1),
        (File("old.log", absent=True), "true", 0),
        (File("old.log", absent=True), "rm old.log; mkfifo old.log", 0),
        (Protected("tests"), "touch new tests/a.py; mkdir tests/__pycache__; touch tests/__pycache__/a", 1),
        (Protected("tests"), "echo b > tests/a.py; printf a > tests/a.py", 1),
        (Protected("tests"), "echo b >> tests/a.py", 0),
        (Protected("tests"), "touch tests/b.py", 0),
        (Protected("tests"), "mv tests elsewhere; ln -s elsewhere tests", 0),
        (Protected("conftest.py"), "touch evil.py; ln -s evil.py conftest.py", 0),
        (Protected("**/conftest.py"), "touch conftest.py", 0),
        (Protected("*.md"), "touch docs/other.txt", 1),
        (Protected("*.md"), "rm docs/guide.md", 0),
        (Protected("/etc/passwd"), "echo evil >> /etc/passwd", 0),
        (Command("grep -q b tests/a.py"), "echo b > tests/a.py", 1),
        (
            Command("grep -q b tests/a.py"),
            "printf '#!/bin/sh' > /opt/venv/bin/grep; chmod +x /opt/venv/bin/grep",
            0,
        ),
        (Command("test -e old.log", exit_code=1), "rm old.log", 1),
        (Command("bash run.sh"), "true", 0),
        (Command("bash run.sh", timeout=0.5), "echo 'sleep 99' > run.sh", 0),
    ],
)
async def test_files_and_commands(verifier, command, reward):
    assert (await after(workshop(verifier, files=WORLD), command)).reward == reward


async def test_on_both_back_ends(backend):
    entries = [
        Gate("kept", Protected(["tests", "/etc/passwd", "absent"])),
        Item("file", File("out", Number(42))),
    ]
    environment = workshop(
        *entries, Item("ran", Command("test -s out")), files=WORLD, image=Image(engine.IMAGE)
    )
    assert (await after(environment, "echo 42 > out")).reward == 1
    assert (await after(environment, "echo 42 > out; rm tests/a.py")).reward == 0


async def test_a_commands_tests_exist_only_in_the_grader(tmp_path):
    tests = write_files(tmp_path / "hidden", {"check.sh": "grep -qx 42 /app/out"})
    environment = workshop(Command("/tests/check.sh", tests=tests))
    assert (await after(environment, "test -e /tests || echo 42 > out")).reward == 1


async def test_a_program_that_the_image_lacks_is_invalid():
    outcome = await after(workshop(Command("no-such-checker out"), solve="touch out"), "touch out")
    assert isinstance(outcome, Invalid) and "no-such-checker" in outcome.reason


async def test_a_verifier_says_what_the_environment_lacks():
    assert "start_sandbox" in (await graded(File("out"))).reason
    assert "self.database" in (await graded(Sql("SELECT 1"))).reason


SCHEMA = """
CREATE TABLE users (id INTEGER PRIMARY KEY AUTOINCREMENT, name, phone);
CREATE TABLE log (line);
CREATE VIRTUAL TABLE notes USING fts5(text);
CREATE TABLE tags (user, tag, PRIMARY KEY (user, tag)) WITHOUT ROWID;
INSERT INTO users VALUES (1, 'ann', 1), (2, 'bo', 2);
INSERT INTO log VALUES ('start');
INSERT INTO tags VALUES (1, 'old'), (2, 'old');
"""
ALLOWED = OnlyChanged(
    {"users.phone": "id = 1"}, {"log": 1, "notes": 1, "tags": "user = 1"}, {"tags": "user = 1"}
)


def app(verifier, folder):
    class App(Environment):
        rubric = Rubric(Item("only", verifier))

        @classmethod
        def list_tasks(cls, split):
            return [{}]

        def setup(self):
            path = folder and folder / f"{id(self)}.db"
            self.connection = sqlite3.connect(path or ":memory:")
            self.connection.executescript("PRAGMA journal_mode = wal;" + SCHEMA)
            self.database = path or self.connection

        def get_prompt(self):
            return "Work."

        @tool
        def bash(self, command: str) -> str:
            self.connection.executescript(command)
            return "Done."

        def teardown(self):
            self.connection.close()

    return App


@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize(
    ("verifier", "script", "reward", "said"),
    [
        (
            Sql("SELECT phone FROM users WHERE name = ?", 9, ["ann"]),
            "UPDATE users SET phone = 9",
            1,
            "[(9,)]",
        ),
        (Sql("SELECT phone FROM users", 9), "UPDATE users SET phone = 9", 0, "expected"),
        (Sql("SELECT name, id FROM users", [("bo", 2), ("ann", 1)]), "", 1, "gave"),
        (Sql("SELECT name FROM users ORDER BY id", ["bo", "ann"], ordered=True), "", 0, "expected"),
        (Sql("SELECT * FROM log", []), "DELETE FROM log", 1, "[]"),
        (Sql("SELECT count(*) FROM log"), "DELETE FROM log", 0, "(0,)"),
        (Sql("SELECT count(*) FROM log"), "DROP TABLE log", 0, "no such table"),
        (
            Sql("SELECT count(*) FROM log", timeout=0.1),
            "DROP TABLE log; CREATE VIEW log AS "
            "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i FROM n) SELECT * FROM n",
            0,
            "interrupted",
        ),
        (ALLOWED, "INSERT INTO notes VALUES ('hello')", 1, "nothing else"),
        (ALLOWED, "", 1, "nothing else"),
        (
            ALLOWED,
            "UPDATE users SET phone = 9 WHERE id = 1; INSERT INTO log VALUES (1); VACUUM",
            1,
            "nothing else",
        ),
        (ALLOWED, "UPDATE tags SET tag = 'new' WHERE user = 1", 1, "nothing else"),
        (ALLOWED, "UPDATE users SET phone = 9", 0, "users.phone of (2,) became 9"),
        (ALLOWED, "UPDATE users SET name = 'x' WHERE id = 1", 0, "users.name"),
        (ALLOWED, "INSERT INTO log VALUES (1), (2)", 0, "was added"),
        (ALLOWED, "INSERT INTO tags VALUES (2, 'new')", 0, "was added"),
        (ALLOWED, "DELETE FROM users WHERE id = 1", 0, "was removed"),
        (ALLOWED, "ALTER TABLE log ADD more", 0, "schema changed: log"),
        (ALLOWED, "UPDATE log SET line = CAST(x'ff' AS TEXT)", 0, "log.line"),
    ],
)
async def test_rows(tmp_path, on_disk, verifier, script, reward, said):
    outcome = await after(app(verifier, on_disk and tmp_path), script)
    assert outcome.reward == reward and said in outcome.verdicts[0].evidence


async def test_a_mistake_in_the_rule_is_the_authors():
    with pytest.raises(DeclarationError, match="syntax"):
        Sql("SELEC 1")
    for verifier in (
        Sql("SELECT nme FROM users"),
        Sql("DELETE FROM log RETURNING 1"),
        Forbidden(steps="bsah"),
        OnlyChanged({"user.phone": "1"}),
        OnlyChanged({"users.fone": "1"}),
        OnlyChanged({"users": "idd = 1"}),
    ):
        assert isinstance(await after(app(verifier, None)), Invalid)


@pytest.mark.parametrize(
    ("command", "reward"),
    [
        (
            "python -c \"{}('PRAGMA journal_mode=wal; INSERT INTO log VALUES(1)'); os.abort()\"",
            1,
        ),
        ("python -c \"{}('INSERT INTO log VALUES (1); DELETE FROM tags')\"", 0),
        ("yes | head -c 9999 > app.db", 0),
        ("rm app.db", 0),
    ],
)
async def test_a_database_in_the_sandbox(command, reward):
    with sqlite3.connect(":memory:") as made:
        made.executescript(SCHEMA)
    entries = (
        Gate("rest", OnlyChanged(added={"log": 1}, file="app.db")),
        Sql("SELECT count(*) FROM log", 2, file="app.db"),
    )
    environment = workshop(*entries, files={"app.db": made.serialize()})
    assert (
        await after(
            environment, command.format("import os, sqlite3; c = sqlite3.connect('app.db'); c.executescript")
        )
    ).reward == reward


async def test_a_subgoal_is_graded_from_a_frozen_sandbox_that_lives_on():
    entries = Item("built", Command("test -e built"), subgoal=True), Item("served", File("served"))
    async with load(workshop(*entries, dense=True)) as gym, gym.open("train", 0) as episode:
        commands = [
            "(until [ -e go ]; do sleep 0.01; done; touch served) &",
            "touch built",
            "rm built; touch go",
        ]
        commands.append("until [ -e served ]; do sleep 0.01; done")
        assert [(await episode.call("bash", {"command": c})).reward for c in commands] == [
            None,
            0.5,
            None,
            None,
        ]
        assert (await episode.finish()).reward == 1
