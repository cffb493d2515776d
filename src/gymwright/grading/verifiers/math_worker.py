"""A process that compares answers with math-verify. Run as a script; a JSON line in gives a JSON line out.

SymPy cannot be interrupted, so the kernel ends this process when an answer has had its processor time.
"""

import json
import logging
import re
import resource
import signal
import sys
from typing import Any

MEMORY_BYTES = 4 * 2**30


def parsed(answer: str, *, prose: bool) -> list[Any]:
    from math_verify import LatexExtractionConfig, parse

    options = {"parsing_timeout": None, "extraction_mode": "first_match"}
    if prose:
        return list(parse(answer, **options))
    delimited = re.search(r"(?<!\\)\$.+(?<!\\)\$|\\\(.+\\\)|\\\[.+\\\]", answer, re.DOTALL)
    return list(parse(answer if delimited else f"$${answer}$$", [LatexExtractionConfig()], **options))


def compare(expected: str, offers: list[str], prose: bool) -> bool | None:
    """None if the expected answer itself cannot be read."""
    from math_verify import verify

    if not (gold := parsed(expected, prose=False)):
        return None
    return all(verify(gold, parsed(offer, prose=prose), timeout_seconds=None) for offer in offers)


def main() -> None:
    logging.disable()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if sys.platform == "linux":
        most = resource.getrlimit(resource.RLIMIT_DATA)[1]
        resource.setrlimit(resource.RLIMIT_DATA, (min(MEMORY_BYTES, most % 2**64), most))
    replies, sys.stdout = sys.stdout, sys.stderr
    compare("x + 1", [r"\frac{2x + 2}{2}"], prose=False)  # imports are not on an answer's time
    for line in sys.stdin:
        seconds, *question = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, seconds)
        same = compare(*question)
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(same), file=replies, flush=True)


if __name__ == "__main__":
    main()
