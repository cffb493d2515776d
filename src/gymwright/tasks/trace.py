"""Tells "the tests ran and failed" from "they never ran", by what happened while their script ran.

The usual script writes 0 whenever its test runner does not succeed, so the reward alone cannot tell.
"""

import posixpath
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Self

from gymwright.sandbox import Result, Snapshot
from gymwright.sandbox.command import KILLED, NOT_FOUND
from gymwright.tasks.contents import REWARD_FOLDER
from gymwright.tasks.dependencies import DOWNLOADS, INSTALLS, RUNNER, asks_for, without_redirections
from gymwright.tasks.running import Connections
from gymwright.tasks.text import mentions, names

TRACE_FILE, JUNIT_FILE = f"{REWARD_FOLDER}/.trace", f"{REWARD_FOLDER}/.junit.xml"
MAX_BYTES = 2**20

_SOME_RAN = re.compile(
    r"\b[1-9]\d* (passed|failed)\b|^Ran [1-9]\d* tests? in|<testcase [^>]*(/>|><failure)", re.M
)
_NOT_FOUND = re.compile(r"^/tests/\S+: (?:line )?\d+: ([\w.+-]+): (?:command )?not found", re.MULTILINE)
_NO_MODULE = re.compile(
    r"(?:(?<!\w)/tests/[^\n]*\n(?: [^\n]*\n){0,2}(?:E +)?ModuleNotFoundError|^\S*python[\d.]*)"
    r": No module named '?(\w+)",
    re.MULTILINE,
)
_NO_MODULE_IN_TEST = re.compile(r"No module named '(\w+)[\w.]*'\s+[./]*/tests/\S+:\d+: ModuleNotFoundError")
_BROKEN_FILE = re.compile(
    r"""File "(/tests/[^"]+)", line \d+\n(?:.*\n){0,3}(?:E +)?(?:Syntax|Indentation)Error"""
    r"|can't open file '(/tests/[^']+)'|(?<!\w)(/tests/\S+): No such file or directory"
)
_NOT_STARTED = re.compile(
    r"No such file or directory: '(?:/[\w/]+/)?([\w.+-]+)'"
    r"|sh: (?:line )?1: ([\w.+-]+): (?:command )?not found"
)
_SHELL_ERROR = re.compile(
    r"^/tests/\S+: (?:line )?\d+: (.*(?:[Ss]yntax error|unbound variable|bad substitution|invalid option).*"
    r"|cd: (\S+?)/?: No such file.*)",
    re.MULTILINE,
)
_KILLS_ON_PURPOSE = re.compile(r"(wait|timeout|p?kill)\b")


@dataclass(frozen=True)
class Trace:
    """The record of one run of a task's tests. Submitted code may have written to any of it."""

    result: Result
    events: Sequence[tuple[str, str]]
    """What trace.sh noted: a kind, or a command's exit status, and the text that goes with it."""
    junit: str = ""
    has_reward: bool = False
    """Whether a reward file was written."""
    out_of_memory: bool = False
    connections: Connections = field(default_factory=Connections)

    @classmethod
    def read(cls, result: Result, files: Snapshot, *, has_reward: bool) -> Self:
        """Build a trace from the script's result, and the files that trace.sh and pytest left."""
        noted, junit = (
            (files.read(path, MAX_BYTES) or b"").decode(errors="replace") for path in (TRACE_FILE, JUNIT_FILE)
        )
        found = re.findall(r"(\w+)( [\d.]+)?(!?)\t([^\0]*)\0", noted)
        events = {command or f"{kind} {text}": (kind, text) for kind, command, _, text in found}
        events |= {command: (kind, text) for kind, command, is_final, text in found if is_final}
        return cls(result, list(events.values()), junit, has_reward)

    def noted(self, kind: str) -> list[str]:
        """Return the texts of one kind of event, or the commands that ended with one status."""
        return list(dict.fromkeys(text for each, text in self.events if each == kind))

    @property
    def some_ran(self) -> bool:
        """Whether a test runner has reported the result of at least one test."""
        return bool(_SOME_RAN.search(self.result.text) or _SOME_RAN.search(self.junit))

    @property
    def stopped_early(self) -> bool:
        """Whether the script ended with an error of its own before it wrote a reward, as under `set -e`."""
        return not self.has_reward and self.result.exit_code not in (0, KILLED)

    @property
    def progress(self) -> int:
        """How many different commands the script began, or 0 if that is not known."""
        counts = [count for count in self.noted("progress") if re.fullmatch(r"[0-9]{1,9}", count)]
        return sum(map(int, counts))  # a script that it calls reports too

    @property
    def timed_out(self) -> list[str]:
        """The script's commands that `timeout` ended."""
        return [text for text in self.noted("124") if "timeout" in text]

    @property
    def killed(self) -> str | None:
        """A sentence on how a process of the tests was killed, or None if none was."""
        if self.out_of_memory:
            return "the sandbox's memory limit killed a process of the tests"
        commands = [text for text in self.noted(str(KILLED)) if not _KILLS_ON_PURPOSE.match(text)]
        return f"`{commands[0]}` was killed" if commands else None

    @property
    def not_found(self) -> list[str]:
        """The programs that the script's own shell did not find."""
        wrapped = [word for text in self.noted(str(NOT_FOUND)) for word in text.split()]
        return [
            *self.noted("missing"),
            *(word for word in wrapped if RUNNER.fullmatch(posixpath.basename(word))),
        ]

    @property
    def missing(self) -> list[str]:
        """The programs in `not_found`, and those that another shell reported, since only bash is traced."""
        return list(dict.fromkeys([*self.not_found, *_NOT_FOUND.findall(self.result.text)]))

    @property
    def failed_installs(self) -> list[str]:
        """The commands that failed to fetch or install something other than the agent's project."""
        fetching = [
            (kind, text)
            for kind, text in self.events
            if kind.isdigit() and (INSTALLS.search(text) or DOWNLOADS.search(text))
        ]
        # Of several tries at one thing, the last counts.
        last = {without_redirections(text).rpartition(" ")[2]: (kind, text) for kind, text in fetching}
        return [text for kind, text in last.values() if kind != "0"]

    @property
    def not_started(self) -> list[str]:
        """The programs that the output says a test could not start."""
        return ["".join(groups) for groups in _NOT_STARTED.findall(f"{self.result.text}\n{self.junit}")]

    @property
    def lacked(self) -> list[str]:
        """The programs that the tests needed and did not find. Once a test has run, no runner is one."""
        runners = [] if self.some_ran else list(filter(RUNNER.fullmatch, self.not_found))
        return runners + [name for name in (*self.missing, *self.not_started) if not RUNNER.fullmatch(name)]

    @property
    def commands(self) -> list[str]:
        """The commands whose end was noted, which include every installation."""
        return [text for kind, text in self.events if kind.isdigit()]

    @property
    def failed(self) -> list[str]:
        """The noted commands that did not succeed."""
        return [text for kind, text in self.events if kind.isdigit() and kind != "0"]

    def why_they_never_ran(self, instruction: str, failed_downloads: Sequence[str]) -> str | None:
        """Return why the tests did not run on the untouched world, or None if they did.

        What the instruction asks for is the agent's to make, so its absence is no reason.
        """
        said = f"{self.result.text}\n{self.junit}"
        for module in (*_NO_MODULE.findall(said), *_NO_MODULE_IN_TEST.findall(said)):
            if not self.some_ran if RUNNER.fullmatch(module) else not names(instruction, module):
                return f"the Python module {module} is missing"
        return None if self.some_ran else next(self._failure_signs(instruction, failed_downloads), None)

    def _failure_signs(self, instruction: str, failed_downloads: Sequence[str]) -> Iterator[str]:
        """Yield each sign that something other than the missing work stopped the tests."""
        if self.killed:
            yield self.killed
        for failure in failed_downloads:
            if not any(mentions(instruction, host) for host in re.findall(r"//([\w.-]+)", failure)):
                yield f"a download failed ({failure})"
        for command in self.failed_installs:
            if not any(mentions(instruction, host) for host in DOWNLOADS.findall(command)):
                yield f"`{command}` failed"
        for error, path in _SHELL_ERROR.findall(self.result.text) if self.stopped_early else ():
            if not (path and (mentions(instruction, path) or names(instruction, posixpath.basename(path)))):
                yield f"the script stopped at an error of its own ({error})"
        for program in self.missing:
            if not asks_for(instruction, program):
                yield f"the program {program} is missing"
        for paths in _BROKEN_FILE.findall(f"{self.result.text}\n{self.junit}"):
            yield f"{''.join(paths)} is missing or does not compile"
        # A module of the agent's that is not there yet stops pytest at collection, with a report.
        has_report = "<error" in self.junit or re.search(r"\b\d+ errors?\b", self.result.text)
        for command in self.failed:
            is_hidden = "/tests" in command or "TEST_DIR" in command or not self.junit
            if re.search(r"(^|[ /])pytest\b", command) and is_hidden and not has_report:
                yield f"`{command}` ran no test"
