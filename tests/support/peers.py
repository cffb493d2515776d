"""Runs the scripts in tests/peers under the peers' own interpreter."""

import asyncio
import json
import os
import random
import subprocess
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).parents[2]
PYTHON = ROOT / ".venv-peers" / "bin" / "python"
SCRIPTS = ROOT / "tests" / "peers"
QUIET = {  # no peer is to call home
    "OPENREWARD_DISABLE_UPDATE_CHECK": "1",
    "FASTMCP_CHECK_FOR_UPDATES": "off",
    "GRADIO_ANALYTICS_ENABLED": "False",
    "RAY_USAGE_STATS_ENABLED": "0",
    "WANDB_MODE": "disabled",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "DO_NOT_TRACK": "1",
}


def _command(script, *arguments, python=PYTHON):
    assert python.exists(), f"{python} is not installed; run `make test` or `make test-interop`"
    return [str(python), str(SCRIPTS / script), *map(str, arguments)]


def _variables(extra=None):
    return {**os.environ, **QUIET, **(extra or {})}


async def run_peer(script, *arguments, given=None, variables=None, python=PYTHON, seconds=150):
    """Scripts read JSON from standard input, and end their output with a line of it."""
    done = await asyncio.to_thread(
        subprocess.run,
        _command(script, *arguments, python=python),
        input=json.dumps(given),
        env=_variables(variables),
        capture_output=True,
        text=True,
        timeout=seconds,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@contextmanager
def peer_process(script, *arguments, python=PYTHON):
    """Gives the first line that it prints."""
    command = _command(script, *arguments, python=python)
    with subprocess.Popen(command, env=_variables(), stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server.stdout.readline().strip()
        finally:
            server.kill()


def peer_server(library, events):
    return peer_process("server.py", library, events)


def long_texts():
    """100 texts that span several chunks, with whitespace of every kind at the cuts."""
    pick = random.Random(0)
    pieces = ["word", " ", " ", "   ", "\n", "\t", "\u00a0", "\u2003", "\u2028", "é", "😀", '"', "\\", "\r\n"]
    texts = ["".join(pick.choices(pieces, k=pick.randrange(2000, 9000))) for _ in range(98)]
    return [*texts, " " * 20_000, "x " * 400_000]


AGENTS = Path(__file__).parents[2] / ".tools/agents"
MINI_SWE_AGENT = (
    "PYTHONPATH=/opt/agent MSWEA_CONFIGURED=1 MSWEA_COST_TRACKING=ignore_errors "
    "LITELLM_LOCAL_MODEL_COST_MAP=True "
    'python -m minisweagent --model openai/policy --yolo --exit-immediately --task "$GYMWRIGHT_PROMPT"'
)
