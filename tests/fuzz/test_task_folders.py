"""A task folder is read, or refused in one line that names the file."""

import json
import os
import re
import tempfile
from contextlib import contextmanager
from datetime import date
from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from gymwright import GymwrightError
from gymwright.tasks.contents import pins_of
from gymwright.tasks.lock import Lock, differences
from gymwright.tasks.rubric import KINDS
from gymwright.tasks.task import UnsupportedTask
from tests.support.fuzzing import (
    altered,
    assert_one_line,
    broken_texts,
    damaged,
    fuzz,
    nested,
    numbers,
    texts,
)
from tests.support.tasks import read_tasks, write_task

SETTINGS = [
    {"task": {"name": "sum"}, "agent": {"timeout_sec": 60, "user": "agent"}, "solution": {"env": {"A": "b"}}},
    {"environment": {"docker_image": "debian:12", "workdir": "/app", "env": {"A": "${B:-c}"}, "cpus": 1}},
    {"environment": {"memory": "2G", "storage_mb": 512, "allow_internet": False, "os": "linux"}},
    {"environment": {"network_mode": "allowlist", "allowed_hosts": ["*.example.com", "10.0.0.0/8"]}},
    {"environment": {"healthcheck": {"command": "true", "retries": 2}}, "gymwright": {"restart": "true"}},
    {"verifier": {"user": 1000, "env": {"A": "b"}, "collect": [{"command": "true", "user": "root"}]}},
    {"verifier": {"environment_mode": "separate", "environment": {"docker_image": "a", "workdir": "/a"}}},
    {"environment": {"mcp_servers": [{"name": "a", "url": "http://localhost:1/a"}], "skills_dir": "/s"}},
    {"gymwright": {"reward_weights": {"a": 1, "b": 2}}},
    {"artifacts": ["out", {"source": "/data", "exclude": ["*.tmp"]}]},
    {"steps": [{"name": "one", "min_reward": {"reward": 1}, "agent": {"user": "root"}}]},
    {"gymwright": {"split": "test", "image": "host", "packages": ["rich"], "hand_over": "tree"}},
    {"gymwright": {"reward_floor": -1, "reward_maximum": 2, "processes": 9, "reward_key": "a"}},
    {"gymwright": {"candidates": [{"name": "half", "reward": 0.5, "run": "true"}]}},
]
VERIFIERS = {
    "argument": {"tool": "bash", "argument": "command", "holds": {"verifier": "exact", "expected": "a"}},
    "cases": {"function": "orders:total", "cases": [{"args": [[1, 2]], "returns": 3}], "tolerance": 0.1},
    "choice": {"expected": "B"},
    "command": {"command": "true", "exit_code": 0, "tests": "tests"},
    "consulted": {"steps": ["bash"], "shown": "a"},
    "exact": {"expected": "a"},
    "file": {"path": "total.txt", "holds": {"verifier": "number", "expected": 42}},
    "forbidden": {"commands": ["rm"], "steps": "submit"},
    "in_order": {"steps": ["bash", "submit"], "strict": True},
    "json_schema": {"schema": {"type": "object", "properties": {"a": {"pattern": "b"}}}},
    "judge": {"criterion": "It is polite.", "model": "small", "votes": 3, "scale": 5},
    "math": {"expected": "x^2"},
    "number": {"expected": "1/2", "tolerance": 0.1, "relative": 0.1},
    "only_changed": {"file": "a.db", "updated": {"t": "id = 1"}, "added": {"t": 1}},
    "pattern": {"pattern": "a+", "absent": False},
    "program": {"command": "cat", "cases": [{"stdin": "a", "stdout": "a"}], "build": "true"},
    "protected": {"paths": ["tests", "*.cfg"]},
    "pytest": {"turn_green": ["test_a.py::test_a"], "stay_green": "test_b.py", "tests": "tests"},
    "reward_model": {"model": "owner/name", "centre": 0, "spread": 1},
    "sql": {"file": "a.db", "query": "SELECT ?", "parameters": [1], "expected": [[1]]},
    "text": {"expected": ["a", "b"]},
    "words": {"at_least": 1, "at_most": 9},
    "test_script": {},
}
GATE = {"name": "short", "verifier": "exact", "expected": "a", "gate": True, "at_least": 1, "timeout": 5}
ITEMS = [{"name": "it", "verifier": kind, "weight": 2, **keys} for kind, keys in VERIFIERS.items()]
FROM_A_FILE = {"name": "it", "verifier": "cases", "function": "a:b", "cases": "tests/cases.json"}

toml_values = nested(
    st.one_of(
        texts,
        numbers,
        st.sampled_from(
            [True, date(2020, 1, 1), "9" * 400 + "G", "${A}", "a{99999999999}", "(", "a;b", "/tests"]
        ),
    )
)


def toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{toml(key)} = {toml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(toml, value))}]"
    if isinstance(value, str | bool):
        return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
    return str(value)


def document(settings):
    if not isinstance(settings, dict):
        return toml(settings).encode()
    return "".join(f"{toml(key)} = {toml(value)}\n" for key, value in settings.items()).encode()


def with_rubric(*items):
    return {"gymwright": {"rubric": list(items)}}


FILES = {
    "task.toml": document(with_rubric(FROM_A_FILE)),
    "instruction.md": b"<!-- canary -->\nWrite 42.\n",
    "environment/Dockerfile": b'FROM debian:12\nENTRYPOINT ["/start"]\n',
    "environment/docker-compose.yaml": b"""services:
 main: {labels: &a [2020-01-01], tty: !!bool yes, depends_on: [db], extra_hosts: ["a:10.0.0.1"], user: 1}
 db: {build: ., command: a "b", volumes: [./Dockerfile:/a:ro], ports: [80], environment: [A=1], mem_limit: 1g,
      healthcheck: {test: [CMD, a], interval: 1s}}""",
    "tests/test.sh": b"#!/bin/bash\necho 1 > /logs/verifier/reward.txt\n",
    "tests/cases.json": b'[{"args": [1], "returns": null}]',
    "tests/.harborignore": b"*.tmp\n!/keep/**\n[a-c]\\#\n",
    "solution/solve.sh": b"#!/bin/bash\ntrue\n",
}


@contextmanager
def task_folder(files):
    with tempfile.TemporaryDirectory() as scratch:
        yield write_task(Path(scratch, "sum"), files=files)


def refusal_of(folder):
    """None if it loads, and then it must have the same pins each time."""
    try:
        first, second = (pins_of(*read_tasks(folder)) for _ in range(2))
    except GymwrightError as error:
        assert_one_line(error)
        return error
    assert first == second
    return None


def check_settings(content):
    steps = {"steps/one/instruction.md": "Begin."} if b"steps" in content else {}
    with task_folder({"task.toml": content, **steps}) as folder:
        error = refusal_of(folder)
    if error and not isinstance(error, UnsupportedTask):  # which names the key
        assert re.match(r"task sum: .*(task\.toml|instruction\.md).+", str(error)), error
    return error


def test_what_gets_spoilt_is_good():
    assert VERIFIERS.keys() == KINDS.keys()
    for settings in [*SETTINGS, with_rubric(GATE, *({**i, "name": i["verifier"]} for i in ITEMS))]:
        assert not check_settings(document(settings))
    with task_folder(FILES) as folder:
        assert not refusal_of(folder)


@fuzz(120)
@given(altered(st.sampled_from(SETTINGS), toml_values, texts))
@example({"environment": {"memory": "9" * 400 + "G"}})
@example({"environment": {"network_mode": "allowlist", "allowed_hosts": [""]}})
@example({"environment": {"workdir": "app"}})
@example({"solution": {"env": {"a b": "c"}}})
@example({"verifier": {"user": "a b"}})
@example({"artifacts": ["out"]})
@example({"gymwright": {"a\nb": 1}})
def test_odd_settings(settings):
    check_settings(document(settings))


@fuzz(120)
@given(altered(st.sampled_from([*ITEMS, GATE]), toml_values, texts))
@example({"name": "it", "verifier": "exact", "expected": "a", "\n": 1})
@example({"name": "it", "verifier": "pattern", "pattern": "a{99999999999}"})
@example({"name": "it", "verifier": "pattern", "pattern": "(" * 2000})
@example({"name": "it", "verifier": "json_schema", "schema": {"pattern": "a{99999999999}"}})
@example({"name": "it", "verifier": "sql", "file": "a.db", "query": "SELECT ?", "parameters": [2**63]})
@example({**FROM_A_FILE, "cases": "\0"})
@example({**FROM_A_FILE, "cases": "x" * 300})
def test_an_odd_rubric(item):
    check_settings(document(with_rubric(item, {"name": "other", "verifier": "exact", "expected": "a"})))


def test_weights_too_large_to_add_up():
    heavy = ({"name": name, "verifier": "exact", "expected": "a", "weight": 1e308} for name in "ab")
    assert "too large to add up" in str(check_settings(document(with_rubric(*heavy))))


@pytest.mark.parametrize("gate", [False, True])
def test_at_least_counts_the_words_of_a_words_verifier(gate):
    long = {"name": "long", "verifier": "words", "at_least": 50, "gate": gate}
    with task_folder({"task.toml": document(with_rubric(long, ITEMS[0]))}) as folder:
        [task] = read_tasks(folder)
    assert task.rubric.entries[0].check.at_least == 50


@fuzz(100)
@given(st.sampled_from(list(FILES)).flatmap(lambda n: st.tuples(st.just(n), damaged(st.just(FILES[n])))))
@example(("task.toml", b"a = " + b"9" * 5000))
@example(("task.toml", b"task.name = 0x" + b"9" * 5000))
@example(("task.toml", b"agent" + b".a" * 1100 + b" = 1"))
@example(("tests/cases.json", b'[{"rgs": [1], "returns": null}]'))
@example(("tests/cases.json", b'[{"args": %b, "returns": 1}]' % (b"[" * 400 + b"]" * 400)))
@example(("tests/.harborignore", b"!"))
@example(("tests/.harborignore", b"[z-a]"))
@example(("environment/docker-compose.yaml", b"a: !!timestamp x"))
@example(("environment/docker-compose.yaml", b"a: !!int ''"))
def test_a_damaged_file(file):
    name, content = file
    with task_folder(FILES | {name: content}) as folder:
        error = refusal_of(folder)
    assert not error or Path(name).name in str(error), error
    assert not (error and name.endswith("Dockerfile")), "only the engine interprets a Dockerfile"


IMPOSTORS = {
    "nothing": lambda path: None,
    "folder": Path.mkdir,
    "file": Path.touch,
    "pipe": os.mkfifo,
    "loop": lambda path: path.symlink_to(path.name),
    "dangling link": lambda path: path.symlink_to("nowhere"),
}


@pytest.mark.parametrize("name", [*FILES, "tests", "solution", "environment"])
def test_something_else_in_a_files_place(name):
    for kind, make in IMPOSTORS.items():
        with task_folder({n: c for n, c in FILES.items() if not Path(n).is_relative_to(name)}) as folder:
            path = folder / name
            if path.exists():
                path.rename(folder.parent / "gone")
            path.parent.mkdir(exist_ok=True)
            make(path)
            error = refusal_of(folder)
        assert not error or path.name in str(error), (kind, error)
        if name in ("task.toml", "environment/Dockerfile") and kind in ("loop", "dangling link"):
            assert error, "the task would be played without it"


LOCK = {"format": 1, "seed": 7, "pins": {"sum": {"tests": {"tests/test.sh": "ab"}, "image": {"agent": "cd"}}}}
names = st.sampled_from(["a", "b"]) | broken_texts
pins = st.dictionaries(
    names, st.dictionaries(names, st.dictionaries(names, names, max_size=2), max_size=2), max_size=2
)


@fuzz(30)
@given(st.integers(0), pins)
def test_a_lock_round_trips(tmp_path, seed, pinned):
    Lock(seed=seed, pins=pinned).write(tmp_path / "gymwright.lock")
    lock = Lock.read(tmp_path / "gymwright.lock")
    assert (lock.seed, lock.pins, differences(lock.pins, pinned)) == (seed, pinned, [])


@fuzz(100)
@given(
    altered(st.just(LOCK)).map(lambda lock: json.dumps(lock).encode())
    | damaged(st.just(json.dumps(LOCK).encode()))
)
def test_a_spoilt_lock_is_refused_or_shows_a_changed_digest(tmp_path, content):
    (file := tmp_path / "gymwright.lock").write_bytes(content)
    try:
        lock = Lock.read(file)
    except GymwrightError as error:
        assert_one_line(error)
        assert file.name in str(error)
    else:
        tests = lock.pins.get("sum", {}).get("tests", LOCK["pins"]["sum"]["tests"])
        assert differences(lock.pins, LOCK["pins"]) or tests == LOCK["pins"]["sum"]["tests"]
