"""Run as a script by the environment's Python, which need not have gymwright. It serves one Gym.

Until the version is checked, this must run on any Python 3, and so uses no newer syntax.
"""

import asyncio
import atexit
import importlib.util
import json
import logging
import os
import socket
import sys
import threading
from contextlib import contextmanager, suppress
from importlib.machinery import PathFinder
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    from gymwright.core.gym import Gym

PACKAGE = Path(__file__).absolute().parents[1]
STOP_GRACE = 10


def main() -> None:
    """Read the configuration from standard input, and serve its target until the parent says to stop."""
    del sys.path[0]  # this folder, whose modules have the frameworks' names
    atexit.register(_end_group)  # the first to be registered runs last
    config = json.loads(sys.stdin.readline())
    commands = os.fdopen(os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # or an environment's own commands could read ours
    told_to_stop, ready = threading.Event(), threading.Event()
    threading.Thread(target=_watch, args=(commands, told_to_stop, ready), daemon=True).start()
    os.set_inheritable(config["answer_to"], False)
    # The parent learns of our death when this pipe closes, so a pool's forked workers must not hold it.
    os.register_at_fork(after_in_child=lambda: os.dup2(0, config["answer_to"], inheritable=False))
    with os.fdopen(config["answer_to"], "w", buffering=1) as answers:

        def wait() -> None:
            ready.set()
            print(json.dumps({"ready": True}), file=answers)
            told_to_stop.wait()

        try:
            _serve(config, wait)
        except Exception as error:
            is_ours = any(kind.__name__ == "GymwrightError" for kind in type(error).__mro__)
            why = str(error) if is_ours or type(error) is RuntimeError else f"{type(error).__name__}: {error}"
            print(json.dumps({"error": why[:2000]}), file=answers)


def _watch(commands: Any, told_to_stop: threading.Event, ready: threading.Event) -> None:
    """Wait for a line or the end of the pipe, so that this process ends however its parent does."""
    commands.readline()
    told_to_stop.set()
    threading.Event().wait(STOP_GRACE if ready.is_set() else 0)
    _end_group()


def _end_group() -> None:
    """Kill this process, and every process that it started."""
    try:
        sys.stdout.flush()
    finally:
        os.killpg(0, 9)


def _serve(config: Any, wait: "Callable[[], None]") -> None:
    """Serve the target on the parent's socket, until `wait` returns.

    The server has a thread of its own. The main thread runs a loop for environments that must run there.
    """
    if sys.version_info < (3, 11):  # noqa: UP036
        raise RuntimeError(
            f"{sys.executable} is Python {sys.version.split()[0]}; gymwright needs 3.11 or newer"
        )
    main_loop = asyncio.new_event_loop()
    with _with_parent_packages(config["packages"]):
        _import_gymwright()
        import jsonschema  # noqa: F401

        from gymwright.ors.server import Limits, Server
        from gymwright.utils.concurrency import run_in_thread

    gym = _file_gym(config) if "file" in config else _framework_gym(config, main_loop)
    with _with_parent_packages(config["packages"]):
        server = Server([gym], limits=Limits(max_body_bytes=2**28, max_values=2**28), **config["keys"])
        (bound := socket.socket(fileno=config["socket"])).set_inheritable(False)
        listener = server.listen_on(bound)
        listener.load()
    logging.getLogger("gymwright.core").setLevel(logging.ERROR)  # the parent reports each failure

    def serve() -> None:
        with listener:
            wait()

    asyncio.set_event_loop(main_loop)
    main_loop.run_until_complete(run_in_thread(serve))


def _framework_gym(config: Any, main_loop: asyncio.AbstractEventLoop) -> "Gym":
    with _with_parent_packages(config["packages"]):
        from gymwright.interop.loader import load_adapter
        from gymwright.interop.target import ForeignTarget

        target = ForeignTarget(**config["target"])
        if any(str(file).endswith(".parquet") for file in target.written.values()):
            with suppress(ImportError):  # the reader will say what is missing
                importlib.import_module("pyarrow.parquet")
        gym = load_adapter(target)
    if hasattr(gym, "load"):
        gym.load(main_loop)
    return gym


def _file_gym(config: Any) -> "Gym":
    """Return the Gym of an author's file, which may use any part of gymwright at any time."""
    with _with_parent_packages(config["packages"]):
        from gymwright.core.errors import GymwrightError
        from gymwright.targets import load_all, load_unlocked
        from gymwright.utils.own_python import OwnPython

    OwnPython.program, OwnPython.path = config["python"]
    sys.meta_path.append(_ParentPackages(config["packages"]))
    load = load_all if config["file"]["is_locked"] else load_unlocked
    gyms = load(config["file"]["text"], **config["file"]["options"])
    if len(gyms) > 1:
        file, names = config["file"]["text"].partition("#")[0], ", ".join(gym.info.name for gym in gyms)
        raise GymwrightError(f"{file} has several environments ({names}); choose one, as {file}:NAME")
    return gyms[0]


class _ParentPackages:
    """An import hook that lends the parent's packages to gymwright, but not to the author's code."""

    def __init__(self, folders: "list[str]") -> None:
        self._folders = [folder for folder in folders if folder not in sys.path]

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        frame: Any = sys._getframe(1)
        while frame.f_back and frame.f_globals.get("__name__", "").startswith(("importlib", "_frozen")):
            frame = frame.f_back
        is_ours = frame.f_code.co_filename.startswith((f"{PACKAGE}/", *self._folders))
        return PathFinder.find_spec(name, self._folders) if is_ours and path is None else None


@contextmanager
def _with_parent_packages(folders: "list[str]") -> "Iterator[None]":
    """Let our server import from the parent's packages whatever this Python lacks.

    The folders leave `sys.path` again afterwards, so the framework uses only its own packages.
    """
    added = [folder for folder in dict.fromkeys(folders) if folder not in sys.path]
    sys.path += added
    try:
        yield
    except ImportError as error:  # a compiled module fits one version of Python only
        raise RuntimeError(
            f"{sys.executable} cannot import what gymwright's server needs ({error}); "
            "install 'pydantic>=2.12' and jsonschema there"
        ) from error
    finally:
        sys.path[:] = [folder for folder in sys.path if folder not in added]


def _import_gymwright() -> None:
    """Import the parent's copy of gymwright, even where another version is installed."""
    spec = importlib.util.spec_from_file_location("gymwright", PACKAGE / "__init__.py")
    assert spec and spec.loader
    sys.modules["gymwright"] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)


if __name__ == "__main__":
    main()
