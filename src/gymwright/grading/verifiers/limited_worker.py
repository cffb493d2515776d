"""A script for work that an untrusted text can make endless. Each line of JSON in gives one line out.

None of the work can be interrupted, so the kernel ends this process when a text has used its processor time.
"""

import base64
import json
import logging
import pickle
import re
import resource
import signal
import sys
from functools import cache
from typing import Any

MEMORY_BYTES = 4 * 2**30


def search(pattern: str, text: str) -> list[str]:
    """Return a list with the start of the pattern's first match, or an empty list."""
    return [match[0][:1000]] if (match := re.search(pattern, text, re.MULTILINE)) else []


def misfit(schema: dict[str, Any], value: Any) -> str:
    """Describe how a value fails a JSON schema, or return "" if it fits."""
    import jsonschema
    import referencing

    kind = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    validator = kind(schema, registry=referencing.Registry(), format_checker=kind.FORMAT_CHECKER)
    try:
        problem = next(iter(validator.iter_errors(value)), None)
    except (OverflowError, RecursionError, MemoryError):
        return "it has a value that is too large to check"
    return f"{problem.json_path}: {problem.message[:300]}" if problem else ""


def equivalent(*arguments: Any) -> bool:
    """Call `equivalence.equivalent`, which is imported only when it is needed, since that is slow."""
    from gymwright.grading.verifiers import equivalence

    return equivalence.equivalent(*arguments)


def reasoning_gym(name: str, settings: str, entry: str, answer: str) -> float:
    """Return a Reasoning Gym generator's score for an answer. With no name, only import the package."""
    import reasoning_gym  # noqa: F401

    if not name:
        return 0
    score, task = _generator(name, settings).score_answer, pickle.loads(base64.b64decode(entry))
    try:
        return float(score(answer, task))
    except Exception:
        score("", task)  # if that raises too, the fault is not the answer's
        return 0


@cache
def _generator(name: str, settings: str) -> Any:
    from reasoning_gym import create_dataset

    return create_dataset(name, **json.loads(settings))


def test_logs(function: str, *arguments: Any) -> Any:
    """Call a function of `test_logs`."""
    from gymwright.grading import test_logs

    return getattr(test_logs, function)(*arguments)


# Each with harmless arguments. Running those first keeps imports off a text's time.
JOBS: dict[str, tuple[Any, list[Any]]] = {
    "search": (search, ["", ""]),
    "misfit": (misfit, [{}, 0]),
    "equivalent": (equivalent, ["x + 1", [r"\frac{2x + 2}{2}"], [], False]),
    "reasoning_gym": (reasoning_gym, ["", "", "", ""]),
    "test_logs": (test_logs, ["parse", "r2e-gym", "", ""]),
}


def main() -> None:
    """Answer jobs from standard input until it closes."""
    logging.disable()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if sys.platform == "linux":
        most = resource.getrlimit(resource.RLIMIT_DATA)[1]
        limit = MEMORY_BYTES if most == resource.RLIM_INFINITY else min(MEMORY_BYTES, most)
        resource.setrlimit(resource.RLIMIT_DATA, (limit, most))
    replies, sys.stdout = sys.stdout, sys.stderr
    warm: set[str] = set()
    for line in sys.stdin:
        seconds, name, arguments = json.loads(line)
        job, harmless = JOBS[name]
        try:
            if name not in warm:
                job(*harmless)
                warm.add(name)
            signal.setitimer(signal.ITIMER_PROF, seconds)
            reply = {"result": job(*arguments)}
        except Exception as error:
            reply = {"error": f"{type(error).__name__}: {error}"[:500]}
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    main()
