"""The other frameworks' virtual environments, and playing a script as a model would."""

import json

from gymwright import ToolCall
from gymwright.harness import Harness
from gymwright.models import Scripted
from gymwright.testing import check_gym
from tests.support import commands
from tests.support.peers import ROOT, SCRIPTS

FOLDER = ROOT / ".tools" / "interop"
CLASSIC, NEMO, OPENENV, VERIFIERS = (
    FOLDER / name / "bin" / "python" for name in ("classic", "nemo", "openenv", "verifiers")
)
MODULES = f"{FOLDER / 'tasksets'}:{SCRIPTS / 'foreign'}"


async def play(gym, index, script, split="train", **options):
    """A move is a text, or a tool's name with its arguments."""
    turns = [move if isinstance(move, str) else ToolCall(name=move[0], input=move[1]) for move in script]
    return await Harness(Scripted(turns), max_turns=1000).play(gym.open(split, index, **options))


async def conforms(gym):
    """No other framework has references."""
    return await check_gym(gym) == ["the_reference_earns_full_marks"]


def audit(target, *flags):
    """The checks that found something."""
    done = commands.run("audit", target, "--num-tasks", 2, "--json", *flags)
    assert done.returncode in (0, 1), done.stderr
    report = json.loads(done.stdout)
    assert "error" not in {check["status"] for check in report["checks"]}, report["checks"]
    return {finding["check"] for finding in report["findings"]}


def write_rows(file, rows):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file
