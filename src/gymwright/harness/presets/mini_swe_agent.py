"""mini-swe-agent, which speaks chat completions. It has no MCP client, so it gets none of a task's tools."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

from gymwright.core.errors import GymwrightError
from gymwright.core.tools import ToolOutput
from gymwright.harness.presets.support import MODEL, PROMPT, GatewayInfo, run_installer
from gymwright.sandbox.guest import HOME, Guest
from gymwright.sandbox.interpreters import interpreter, uv_program
from gymwright.sandbox.protocol import GUEST_FOLDER

VERSION = "2.4.6"
PROMPT_TOKENS = 0
HAS_MCP = False

_MAIN = f"""import sys
from minisweagent.run.mini import app
app([*sys.argv[1:], "--task", open("{PROMPT}", encoding="utf-8").read()])
"""


def install(folder: Path) -> None:
    """Install it with a copy of this Python and its C libraries, since an image may have another or none."""
    if sys.platform != "linux":
        raise GymwrightError("the preset mini-swe-agent needs Linux; give --agent a command of your own")
    python = interpreter(None)
    library = Path(python.platlibdir, f"python{python.version}")
    left_out = shutil.ignore_patterns("site-packages", "test", "config-*")
    shutil.copytree(python.prefix / library, folder / library, ignore=left_out)
    (folder / "bin").mkdir()
    shutil.copy(python.program, folder / "bin/python")
    packages = folder / "lib" / library.name / "site-packages"
    flags = ["--no-config", "--compile-bytecode", "--python", str(python.program), "--target", str(packages)]
    run_installer("mini-swe-agent", [uv_program(), "pip", "install", *flags, f"mini-swe-agent=={VERSION}"])
    needed = subprocess.run(["ldd", python.program, *folder.rglob("*.so")], capture_output=True, text=True)
    for path in map(Path, set(re.findall(r"(?m)^\t(?:\S+ => )?(/\S+) \(0x", needed.stdout))):
        if not path.resolve().is_relative_to(folder.resolve()):
            shutil.copy(path, folder / "lib")


def launch(gateway: GatewayInfo) -> Guest:
    env = {
        "OPENAI_API_BASE": gateway.openai_url,
        "OPENAI_API_KEY": gateway.key,
        "MSWEA_GLOBAL_CONFIG_DIR": HOME,
        "MSWEA_CONFIGURED": "1",
        "MSWEA_COST_TRACKING": "ignore_errors",
        "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    }
    python = f"{GUEST_FOLDER}/lib/ld-linux* --library-path {GUEST_FOLDER}/lib {GUEST_FOLDER}/bin/python -I"
    flags = f"--model openai/{MODEL} --yolo --exit-immediately"
    return Guest(f"{python} {HOME}/main.py {flags}", env, {"main.py": _MAIN})


def has_failed(tool: str, output: ToolOutput) -> bool:
    return False  # a call that it cannot read gets no result at all
