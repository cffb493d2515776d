"""Finds the Python of the `host` image: this one, or another version, which uv downloads if it must."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
from functools import cache
from pathlib import Path
from typing import NamedTuple

from gymwright.core.errors import one_line
from gymwright.sandbox.errors import ImageError
from gymwright.sandbox.images import locked
from gymwright.utils.cache import cache_folder

DOWNLOAD_SECONDS = 600

_DESCRIBE = """import json, sys, sysconfig
library = sysconfig.get_config_var("INSTSONAME")
print(json.dumps([sys.base_prefix, library, getattr(sys, "platlibdir", "lib")]))"""


class Interpreter(NamedTuple):
    """An installation of Python on this machine."""

    program: Path
    version: str
    prefix: Path
    library: str
    """The file name of its libpython."""
    platlibdir: str


@cache
def interpreter(version: str | None) -> Interpreter:
    """Return this Python, or one of a version such as `3.9`. Blocks, and raises `ImageError` if it cannot."""
    own = f"{sys.version_info.major}.{sys.version_info.minor}"
    found = (
        getattr(sys, "_base_executable", sys.executable) if version in (None, own) else _find(str(version))
    )
    program = Path(os.path.realpath(found))
    prefix, library, platlibdir = json.loads(subprocess.check_output([program, "-I", "-c", _DESCRIBE]))
    return Interpreter(program, version or own, Path(os.path.realpath(prefix)), str(library), platlibdir)


def uv_program() -> str:
    """Return the path of uv. Blocks, and raises `ImageError` if it cannot be had.

    It is as large as all of gymwright's dependencies, so pip puts it into the cache when it is first needed.
    An environment with no pip was made by a uv on the PATH.
    """
    with locked(folder := cache_folder("uv")):
        places = os.pathsep.join([sysconfig.get_path("scripts"), str(folder / "bin")])
        if not shutil.which("uv", path=places):
            command = [
                sys.executable,
                "-m",
                "pip",
                "install",
                "--upgrade",
                "--target",
                str(folder),
                "uv>=0.8",
            ]
            subprocess.run(command, capture_output=True, timeout=DOWNLOAD_SECONDS)
    if not (found := shutil.which("uv", path=places) or shutil.which("uv")):
        raise ImageError("uv is needed to build a project's world, and pip cannot download it; install it")
    return found


def _find(version: str) -> str:
    # pyenv's shims run only the version that is selected, so its folders are searched in their place.
    pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    folders = [*map(str, pyenv.glob(f"versions/{version}.*/bin")), os.environ.get("PATH", "")]
    downloaded = {"UV_PYTHON_INSTALL_DIR": str(cache_folder("pythons"))}
    for place in ({"PATH": os.pathsep.join(folders)}, downloaded):
        if not (found := _uv_python("find", "--system", version, **place)).returncode:
            return found.stdout.strip()
    if (failed := _uv_python("install", "--no-bin", version, **downloaded)).returncode:
        raise ImageError(
            f"Python {version} is not on this machine, and uv cannot download it "
            f"({one_line(failed.stderr):.200}); install it, and put it on the PATH"
        )
    return _uv_python("find", "--system", version, **downloaded).stdout.strip()


def _uv_python(*words: str, **variables: str) -> subprocess.CompletedProcess[str]:
    command = [uv_program(), "python", *words, "--no-config"]
    return subprocess.run(
        command, env=os.environ | variables, cwd="/", capture_output=True, text=True, timeout=DOWNLOAD_SECONDS
    )
