"""Puts the guard into a grader, runs a test script under it, and gathers what it saw."""

import asyncio
import posixpath
import re
import shlex
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, Self

from gymwright.grading.guard.blinding import Suite
from gymwright.grading.guard.calibration import Calibration, summary_of
from gymwright.grading.guard.oracle import Oracle
from gymwright.grading.guard.python.origins import SUBMITTED_FILE
from gymwright.sandbox import Result, Sandbox, Snapshot
from gymwright.sandbox.command import KILLED
from gymwright.sandbox.packing import Packer, folder_digest
from gymwright.sandbox.snapshot import OWN_FOLDER

PYTHON_PATH = f"{OWN_FOLDER}/python"
MAX_WATCHED = 400
MAX_MISMATCHES = 5

_PACKAGE = f"{PYTHON_PATH}/gymwright_guard"
_REWARD_FILE = rb"reward\.(?:txt|json)"
_LANGUAGES = {
    "NODE_OPTIONS": re.compile(rb"\bnode\b.*--test|node:test|\b(npm|yarn|pnpm)\b.*\btest"),
    "GOFLAGS": re.compile(rb"""\bgo["', ]+test\b|gotestsum|\bmake\b.*\btest"""),
}
TEST_FILE = re.compile(r"(?i)/[^/]*(test|check|grade|verif|reward|score)[^/]*$")
_NOT_CODE = re.compile(r"(\.(md|txt|json|toml|ya?ml)|Dockerfile)$")
_ANSWER_FILE = re.compile(r"(?i)expect|answer|golden|truth")
_REPLACES_REWARD = re.compile(r"(?i)(\bln |sed -i|\brename(Sync)?\().*reward")


class Guard:
    """Guards one run of some tests. Use it with `async with`.

    `files` are the hidden tests, by the paths that they have in the grader. `mentioned` is any other text
    that names tests. With `failing`, those tests are made to fail, each so many times.
    """

    def __init__(
        self,
        calibration: Calibration,
        files: Mapping[str, bytes],
        mentioned: str = "",
        failing: Mapping[str, int] | None = None,
    ) -> None:
        """This reads the tests, which blocks."""
        self.calibration, self._files, self._failing = calibration, files, failing or {}
        modules = tuple((path, text) for path, text in files.items() if path.endswith(".py"))
        others = [text.decode(errors="replace") for path, text in files.items() if not path.endswith(".py")]
        unblinded = frozenset(calibration.unblinded if calibration.instruments else files)
        visible = tuple(calibration.visible.items())
        self.suite = _suite_of(modules, visible, unblinded, "\n".join([mentioned, *others]))
        self._oracle = Oracle(self.suite, reveals=not calibration.has_reference)
        self.report = self._oracle.report
        self.port: int | None = None
        """Where the oracle listens in the grader."""
        self.rewards: dict[str, bytes] = {}
        """What the script wrote to each reward file, by its name."""
        self.listening: set[int] = set()
        """The ports that had a server when the script ended. The reward holder has stopped those."""
        self._is_confined = True

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._oracle.aclose()

    @property
    def connections(self) -> int:
        """How many connections were made to the oracle."""
        return self._oracle.connections

    async def install(self, sandbox: Sandbox, changes: Snapshot, *, rewrites: bool = True) -> None:
        """Put the guard into a grader that has these changes. `rewrites` also replaces its hidden tests."""
        if self.calibration.instruments:
            self.port = await sandbox.listen(self._oracle.accept)
        if self.calibration.instruments or self.calibration.holds_reward:
            await sandbox.put(await asyncio.to_thread(self._pack, sandbox, changes, rewrites))

    def confined(self, command: str) -> str:
        """Return a command that runs another out of the reward's reach, for what starts before the tests."""
        if not self.calibration.holds_reward:
            return command
        return f'{OWN_FOLDER}/launch.pl confined "$(command -v bash || echo sh)" -c {shlex.quote(command)}'

    async def run(
        self, sandbox: Sandbox, command: str, env: Mapping[str, str], folders: Collection[str], **limits: Any
    ) -> Result:
        """Run a test script, and fill in `report` and `rewards`.

        `folders` are those in which it looks for programs and settings. `limits` go to `Sandbox.run`.
        """
        if not self.calibration.holds_reward:
            path = filter(None, [PYTHON_PATH, {**sandbox.base_env, **sandbox.env}.get("PYTHONPATH")])
            hook = {"PYTHONPATH": ":".join(path)} if self.calibration.instruments else {}
            return await sandbox.run(command, env={**env, **hook}, **limits)
        result = await sandbox.run(
            f"exec {OWN_FOLDER}/hold_reward.pl {sandbox.image.shell} -c {shlex.quote(command)}",
            env={**env, **self._variables()},
            stdin="".join(f"{path}\n" for path in self._watched(folders)).encode(errors="replace"),
            **limits,
        )
        if not result.ok:  # any report is forged
            return replace(result, exit_code=KILLED) if result.exit_code > 128 else result
        output, _, report = result.output.rpartition(b"\nend of tests\n")
        status, *notes = (line.partition(" ") for line in report.decode(errors="replace").split("\n"))
        for kind, _, text in notes:
            self._take_note(kind, text)
        return replace(result, output=output, exit_code=int(status[-1]))

    def describe(self) -> list[str]:
        """Return lines for a verdict's evidence: the values that were wrong, and how tests were decided."""
        lines = [f"{name}: {how}" for name, how in self.report.mismatches.items()][:MAX_MISMATCHES]
        has_tests = self.report.has_python or any(
            each.search(text) for each in _LANGUAGES.values() for text in self._files.values()
        )
        lines += [summary_of(self.report, self.suite)] * has_tests
        lines += ["this kernel cannot keep the reward from a user who is not root"] * (not self._is_confined)
        return [f"[{line}]" for line in lines]

    def _take_note(self, kind: str, text: str) -> None:
        if kind.startswith("reward."):
            self.rewards[kind] = bytes.fromhex(text)
        elif kind == "tampering" and not self._is_own_hook(text):
            self.report.tampering.add(text)
        elif kind == "listening":
            self.listening.add(int(text))
        self.report.sessions["began"] += kind == "unfinished"
        self.report.script_saw_failure |= kind == "runner-failed"
        self._is_confined &= kind != "unconfined"

    def _is_own_hook(self, evidence: str) -> bool:
        """Return whether a file that seems planted may be the tests' own, since they name it."""
        name = evidence.rpartition("/")[2].encode()
        is_named = any(name in text or path.encode().endswith(name) for path, text in self._files.items())
        return evidence.startswith("it planted") and is_named

    def _variables(self) -> dict[str, str]:
        """Return what tells the scripts which hooks to set, and which commands may write the reward."""
        text = b"\n".join(self._files.values())
        hooks = [name for name, sign in _LANGUAGES.items() if sign.search(text) or not self._files]
        writers = [
            re.sub(r"[^\w.-]", "?", posixpath.basename(path), flags=re.ASCII)
            for path, content in self._files.items()
            if re.search(_REWARD_FILE, content) and not _NOT_CODE.search(path)
        ]
        # A script in /tests guards its own commands. A runner may load any other file there.
        patterns = [" /tests/+([! ]).sh ", *(f" ?(./){name} " for name in writers if name != "test.sh")]
        patterns += ["/tests", "pytest"] * any(not name.endswith(".sh") for name in writers)
        return {
            "GYMWRIGHT_HOOKS": " ".join([*hooks, *["PYTHONPATH"] * self.calibration.instruments]),
            "GYMWRIGHT_WRITERS": "|".join(patterns),
            "PERL_BADLANG": "0",
        }

    def _test_code(self) -> list[str]:
        """Return the hidden tests and their scripts, without code that is only a program's input."""
        code = [path for path in self._files if path.endswith((".py", ".sh", ".js", ".mjs", ".go"))]
        return [path for path in code if TEST_FILE.search(path)]

    def _watched(self, folders: Collection[str]) -> list[str]:
        code = [*self._test_code(), *filter(_ANSWER_FILE.search, self._files)]
        own = [path for path in _own_files() if not path.startswith(_PACKAGE)]
        paths = ["/", "/etc", "/tests", OWN_FOLDER, *own, *folders, *sorted(code, key=len)]
        return list(dict.fromkeys(path for path in paths if "\n" not in path))[:MAX_WATCHED]

    def _pack(self, sandbox: Sandbox, changes: Snapshot, rewrites: bool) -> Snapshot:
        with Packer() as packer:
            packer.remove(f"{OWN_FOLDER}/events")
            packer.folder(f"{OWN_FOLDER}/events", 0o777)
            if rewrites:
                packer.files(dict(self._scripts(sandbox)), 0o755)
                packer.files(self.suite.rewritten)
            own = _own_files()
            packer.files({path: own[path] for path in own if not path.startswith(PYTHON_PATH)}, 0o755)
            if self.calibration.instruments:
                packer.files({path: own[path] for path in own if path.startswith(PYTHON_PATH)})
                handed_over = [path for path in changes.changes() if path.endswith((".py", ".pyc"))]
                listing = "\n".join(handed_over).encode(errors="replace")
                packer.files({f"{_PACKAGE}/{SUBMITTED_FILE}": listing})
                # It comes last, because files that are newer than it were made while the tests ran.
                packer.files({f"{_PACKAGE}/settings.py": self._settings(sandbox)})
        return packer.snapshot

    def _settings(self, sandbox: Sandbox) -> str:
        calibration, keys = self.calibration, {path: key for key, path in self.suite.paths.items()}
        failing = [(name.partition("::"), count) for name, count in self._failing.items()]
        settings = {
            "PORT": self.port,
            "TOKEN": self._oracle.token,
            "WORKDIR": sandbox.image.workdir.rstrip("/"),
            "HIDDEN": " ".join(self.suite.paths),
            "FAILING": [(f"{keys.get(path)}::{name}", count) for (path, _, name), count in failing],
            "WANTS_SOURCES": not calibration.is_settled,
            "UNREADABLE": self._test_code() if calibration.has_reference else [],
        }
        return "".join(f"{name} = {value!a}\n" for name, value in settings.items())

    def _scripts(self, sandbox: Sandbox) -> Iterator[tuple[str, bytes]]:
        """Yield the shell scripts that need an edit to run under the reward holder."""
        for path, original in self._files.items() if self.calibration.holds_reward else ():
            if path.endswith(".sh") and (script := _adapted(original, sandbox.image.shell)) != original:
                yield path, script


def may_hold_reward(tests: str) -> bool:
    """Return whether no test replaces the reward's file unseen, which only a reference could show."""
    return not _REPLACES_REWARD.search(tests.replace("os.rename(", ""))


def _adapted(script: bytes, shell: str) -> bytes:
    """Return a script that bash runs, and that takes an empty reward file for one that does not exist."""
    variables = re.findall(rb"(\w+)=\S*" + _REWARD_FILE, script)
    names = b"|".join([_REWARD_FILE, *(rb"\$\{?" + name + rb"\b" for name in variables)])
    script = re.sub(rb"((?:\[|\btest)(?: +!)? +)-[ef](?= +\S*(?:%b))" % names, rb"\1-s", script)
    as_bash = rb"#!/bin/bash\1\nshopt -s xpg_echo; "  # which makes `echo` read escapes, as dash's does
    return re.sub(rb"\A#! *(?:/usr)?/bin/(?:env )?sh\b(.*)\n", as_bash, script) if shell == "bash" else script


@cache
def guard_digest() -> str:
    """Return a digest of the guard's own code, on which a stored calibration depends."""
    return folder_digest(Path(__file__).parent)


@cache
def _own_files() -> dict[str, bytes]:
    """Return the guard's files by their paths in a grader."""
    here = Path(__file__).parent
    files = {f"{_PACKAGE}/{file.name}": file for file in here.glob("python/*.py") if file.stem != "settings"}
    for file in here.glob("scripts/*.*"):
        files[f"{PYTHON_PATH if file.suffix == '.py' else OWN_FOLDER}/{file.name}"] = file
    return {path: file.read_bytes() for path, file in files.items()}


@lru_cache(maxsize=64)
def _suite_of(
    modules: tuple[tuple[str, bytes], ...],
    visible: tuple[tuple[str, str], ...],
    unblinded: frozenset[str],
    mentioned: str,
) -> Suite:
    suite = Suite(dict(modules), unblinded, mentioned)
    for path, text in visible:
        suite.add(path, text.encode("latin-1"))
    return suite
