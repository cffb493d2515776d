"""Mathematical equivalence, by math-verify in processes of its own."""

import json
import os
import re
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from gymwright.core.errors import Breakage, DeclarationError, require_extra
from gymwright.core.threads import run_alone
from gymwright.grading.submission import Submission
from gymwright.grading.verifier import Mark, Verifier, brief
from gymwright.grading.verifiers import answers
from gymwright.grading.verifiers.numerals import offered_numbers

MAX_ANSWER = 2000

_PROSE = re.compile(r"(?<![\\a-z{])[a-z]{2,} [a-z]{2,}|\bis\b", re.IGNORECASE)
_UNITS = re.compile(r"(?<=[\d}$)])( [a-z]{3,})+\Z")
_HIDDEN_NUMBER = re.compile(r"\\(?:text\w*|mbox|mathrm)\{[^{}]*\d")  # math-verify drops it as a unit


@dataclass(frozen=True)
class Math(Verifier):
    """The final answer equals this expression, equation, set or interval, written in LaTeX."""

    keeps_time = True

    expected: str
    timeout: float = 5
    """Seconds of processor time, so that a busy machine changes no verdict."""

    def __post_init__(self) -> None:
        if not str(self.expected).strip():
            raise DeclarationError("Math expects an expression")

    def require(self) -> None:
        require_extra("math", "math_verify")

    async def check(self, submission: Submission) -> Mark:
        self.require()
        mark: Mark = await run_alone(self._read, submission.message)
        return mark

    def _read(self, reply: str) -> Mark:
        reading = answers.read(reply if len(reply) <= answers.MAX_REPLY else "")
        offers = [_bare(offer) for offer in dict.fromkeys(reading.marked or reading.sentences[-1:])]
        prose = not reading.marked and any(map(_PROSE.search, offers))
        shown, expected = ", ".join(map(brief, offers[:5])), str(self.expected)
        if not offers or sum(map(len, offers)) > MAX_ANSWER:
            return Mark(0, f"gave no answer that can be read; expected {expected}")
        numbers = [offer for offer in offered_numbers(reply) if not isinstance(offer, str)]
        stray = len(set(numbers)) > 1 and all(re.fullmatch(r"[-$\d.]+", offer) for offer in offers)
        hides = any(map(_HIDDEN_NUMBER.search, offers)) and not _HIDDEN_NUMBER.search(expected)
        if reading.doubt or stray or hides or (prose and answers.DOUBT.search(offers[0])):
            return Mark(0, f"answered {shown}, and hedged; expected {expected}")
        if (same := _pool.compare(expected, offers, prose, self.timeout)) is None:
            return Mark(0, f"comparing {shown} took more than {self.timeout:g} s, or crashed")
        return Mark(same, f"answered {shown}" + ("" if same else f"; expected {expected}"))


def _bare(offer: str) -> str:
    return _UNITS.sub("", offer.strip("* ").removesuffix(".").strip("* "))


class _Pool:
    """Workers are started as needed, and end when this process does. It blocks, and serves any thread."""

    def __init__(self) -> None:
        self._idle: list[subprocess.Popen[str]] = []
        self._room = threading.BoundedSemaphore(min(os.cpu_count() or 1, 8))

    def compare(self, expected: str, offers: Sequence[str], prose: bool, seconds: float) -> bool | None:
        """None if the offers bring a worker down, and the expected answer does not."""
        with self._room:
            for _ in range(2):
                if isinstance(same := self._ask(seconds, expected, offers, prose), bool):
                    return same
                if same == -signal.SIGPROF:
                    break
            if self._ask(seconds, expected, [expected], False) is not True:
                raise Breakage("math-verify fails on the expected answer too")
            return None

    def _ask(self, *question: object) -> bool | int:
        """The verdict, or the status with which the worker ended."""
        try:
            worker = self._idle.pop()
        except IndexError:
            command = [sys.executable, "-P", str(Path(__file__).with_name("math_worker.py"))]
            worker = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        assert worker.stdin and worker.stdout
        with suppress(BrokenPipeError):
            print(json.dumps(question), file=worker.stdin, flush=True)
        if not (line := worker.stdout.readline()):
            with suppress(BrokenPipeError), worker:
                pass
            return worker.wait()
        self._idle.append(worker)
        if (same := json.loads(line)) is None:
            raise Breakage(
                f"math-verify cannot read {brief(question[1])}", "the expected answer is unreadable"
            )
        return bool(same)


_pool = _Pool()
os.register_at_fork(after_in_child=_pool.__init__)  # type: ignore[misc]
