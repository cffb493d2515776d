"""Hands all of an agent's work to the grader, except what would let it control the verdict."""

import asyncio
import configparser
import io
import posixpath
import re
import shlex
import tarfile
import tomllib
from collections.abc import Mapping
from contextlib import ExitStack, suppress

from gymwright.core.errors import ToolError
from gymwright.sandbox import Sandbox, Snapshot
from gymwright.sandbox.archive import ArchiveWriter
from gymwright.sandbox.originals import kinds_of
from gymwright.sandbox.snapshot import is_removal
from gymwright.sandbox.spec import within
from gymwright.sandbox.workspace import is_in_tool_cache
from gymwright.tasks.conflicts import (
    LOADER_CACHE,
    Conflict,
    ConflictFinder,
    at_and_above,
    editable_folders,
    is_opaque,
    text_of,
)
from gymwright.tasks.dependencies import RUNNER
from gymwright.tasks.text import mentions, names
from gymwright.tasks.toolchain import Toolchain, standalone

_CORE = re.compile(
    rf"{RUNNER.pattern}|_pytest|pluggy|unittest|python[\d.]*|node|perl|(ba|da)?sh|env|\[|test|true|false|echo|"
    r"[ef]?grep|diff|cmp|cat|sed|[gm]?awk|jq|curl|wget|wc|tr|cut|head|tail|sort|tee|timeout|\w+sum|libc\.so.*"
)
_SHARED_SETTINGS = re.compile(r"(?!.*-packages/).*/(pyproject\.toml|tox\.ini|setup\.cfg)")
_SETTINGS_FILES = ("pytest.ini", "pyproject.toml", "tox.ini", "setup.cfg")  # in pytest's order
_PYTEST_DEFAULTS = {
    "addopts": "",
    "python_files": "test_*.py *_test.py",
    "python_classes": "Test",
    "python_functions": "test",
    "testpaths": "",
    "norecursedirs": "*.egg .* _darcs build CVS dist node_modules venv {arch}",
    "pythonpath": "",
    "filterwarnings": "",  # pytest imports the module of each warning class that it names
}


def is_core(part: str) -> bool:
    """Return whether nearly any test script depends on this part, as on the shell or `grep`."""
    return bool(_CORE.fullmatch(posixpath.basename(part)))


def variables_of(sandbox: Sandbox) -> dict[str, str]:
    """Return the variables that a command in the sandbox starts with."""
    return {**sandbox.image.env, **sandbox.spec.env, **sandbox.env}


class Protection:
    """Puts one snapshot into one fresh grader.

    `instruction` is given for a task with no reference to show which parts are the work. A part that it names
    is then handed over, unless it is core.
    """

    def __init__(self, toolchain: Toolchain, grader: Sandbox, workdir: str, instruction: str) -> None:
        self._tools, self._grader, self._workdir, self._instruction = toolchain, grader, workdir, instruction
        self.left_out: set[str] = set()
        """The paths whose changes were not applied as the agent made them."""
        self._withheld: set[str] = set()

    async def put(self, changes: Snapshot) -> list[str]:
        """Apply all that is the work, and return the parts of the toolchain that were kept as they were."""
        grader = self._grader
        import_path = variables_of(grader).get("PYTHONPATH", "")
        with await asyncio.to_thread(changes.open) as archive:
            self._finder = ConflictFinder(self._tools, archive, self._workdir, import_path)
            conflicts = await asyncio.to_thread(self._finder.all)
            kinds = dict.fromkeys(self._tools.installed, "f")
            kinds |= await kinds_of(
                grader, list({path for each in conflicts.values() for path in each.counterparts or ()})
            )
            confirmed = await asyncio.to_thread(self._confirmed, conflicts, kinds)
            await self._override_uv_project()
            if self._tools.tests_in_workdir:
                await self._override_pytest_settings(archive)
            await grader.put(
                await asyncio.to_thread(self._without, archive, confirmed) if confirmed else changes
            )
        if LOADER_CACHE in self._finder.files:
            await grader.run("/sbin/ldconfig", user="root")
        return sorted(self._withheld)

    async def _override_uv_project(self) -> None:
        """Make the tests' `uv run` ignore a pyproject.toml that the agent created."""
        project = f"{self._workdir}/pyproject.toml"
        is_changed = (
            self._tools.uses_uv and project in self._finder.files and not self._is_work(Conflict(project))
        )
        if is_changed and not await kinds_of(self._grader, [project]):
            self._grader.env["GYMWRIGHT_NO_UV_PROJECT"] = "1"
            self._withheld.add(project)

    async def _override_pytest_settings(self, archive: tarfile.TarFile) -> None:
        """If the agent may have changed pytest's settings, give the image's own on pytest's command line.

        The files that hold them, such as pyproject.toml, hold work too, and so are handed over.
        """
        entries = {path: entry for entry in archive if _SHARED_SETTINGS.fullmatch(path := f"/{entry.name}")}
        changed = sorted(self._finder.files.intersection(entries), key=len)
        if not changed:
            return
        folders = [*sorted(self._tools.working_folders), self._workdir]
        paths = [*(f"{folder}/{name}" for folder in folders for name in _SETTINGS_FILES), *changed]
        originals = {}
        for path in await kinds_of(self._grader, paths):
            with suppress(ToolError):
                originals[path] = (await self._grader.read_file(path)).decode(errors="replace")

        def is_suspect(path: str) -> bool:
            before, after = originals.get(path, ""), text_of(archive, entries[path])
            return is_opaque(entries[path]) or _may_change_settings(path, before, after)

        suspects = await asyncio.to_thread(lambda: list(filter(is_suspect, changed)))
        if overridden := [path for path in suspects if not self._is_work(Conflict(path, by_name=False))]:
            stated = (_pytest_settings(path, text) for path, text in originals.items())
            settings = _PYTEST_DEFAULTS | next(filter(None, stated), {})
            options = [f"-o {shlex.quote(f'{key}={value}')}" for key, value in settings.items()]
            own = variables_of(self._grader).get("PYTEST_ADDOPTS", "")
            self._grader.env["PYTEST_ADDOPTS"] = " ".join([own, *options])
            self._withheld.update(overridden)

    def _confirmed(
        self, conflicts: Mapping[tarfile.TarInfo, Conflict], kinds: Mapping[str, str]
    ) -> dict[tarfile.TarInfo, Conflict]:
        """Return the conflicts that the grader's own files confirm, except those that are the work.

        `kinds` says which of the counterparts the grader has, as `kinds_of` gives it.
        """
        confirmed = {}
        for entry, conflict in conflicts.items():
            path, counterparts = (
                f"/{entry.name}",
                [each for each in conflict.counterparts or () if each in kinds],
            )
            if conflict.counterparts is None:
                holds = True
            elif entry.isdir():  # a folder only does harm by taking the place of something else
                holds = kinds.get(path) == "f"
            else:
                holds = bool(counterparts) != conflict.if_new
            # A word such as "find" must not allow the agent to shadow the program of that name.
            by_name = conflict.by_name and set(counterparts) <= {path}
            if holds and not self._is_work(conflict._replace(by_name=by_name)):
                confirmed[entry] = conflict
        return confirmed

    def _is_work(self, conflict: Conflict) -> bool:
        """Return whether changing a part is the task, as the reference or the instruction shows."""
        part, said = conflict.part, self._instruction
        if not part or part in self._tools.work:
            return bool(part)
        if not said or is_core(part):
            return False
        is_own_file = conflict.counterparts is not None and not conflict.if_new
        folders = [
            above
            for above in at_and_above(part)[1:-1]
            if is_own_file or part in self._tools.written
            if above not in self._finder.ancestors and not within(self._workdir, above)
        ]
        is_named = conflict.by_name and names(said, posixpath.basename(part))
        return is_named or any(mentions(said, path) for path in (part, *folders))

    def _without(self, archive: tarfile.TarFile, confirmed: Mapping[tarfile.TarInfo, Conflict]) -> Snapshot:
        """Return a copy of a snapshot without the conflicting entries.

        The tests' own copy replaces a file that they install, and a plain path replaces an editable install's
        hook.
        """
        snapshot, gone = Snapshot(), self.left_out
        with ExitStack() as files, ArchiveWriter(snapshot.file) as out:
            layer = None
            for entry in archive:
                path, conflict = f"/{entry.name}", confirmed.get(entry)
                if not conflict and gone.isdisjoint(at_and_above(path)[1:]):
                    if entry.islnk() and f"/{entry.linkname}" not in gone:
                        out.add(entry)
                    else:
                        out.add(*standalone(archive, entry))
                    continue
                if not is_removal(entry):
                    gone.add(path)
                is_harmless = entry.isdir() or is_in_tool_cache(path)
                if path in self._tools.installed and self._tools.layer and not entry.isdir():
                    # A package manager that finds the agent's copy would not install its own.
                    layer = layer or files.enter_context(tarfile.open(self._tools.layer))
                    out.add(*standalone(layer, own := layer.getmember(entry.name)))
                    is_harmless = (own.size, own.linkname) == (entry.size, entry.linkname)
                elif folders := editable_folders(path, entry, archive):
                    plain = tarfile.TarInfo(entry.name)
                    plain.size, is_harmless = len(folders), True
                    out.add(plain, io.BytesIO(folders))
                if conflict and conflict.part and not is_harmless:
                    self._withheld.add(conflict.part)
        return snapshot


def _may_change_settings(path: str, before: str, after: str) -> bool:
    """Return whether pytest may read other settings from a file after a change. In doubt, it may."""
    if path.endswith(".toml"):
        settings = _pytest_settings(path, after)
        return before != after and (settings is None or settings != _pytest_settings(path, before))
    # Parsers of INI files differ, so any mention of a setting counts.
    return before != after and any(key in before or key in after for key in _PYTEST_DEFAULTS)


def _pytest_settings(path: str, text: str) -> dict[str, str] | None:
    """Return a file's settings that decide which tests run and how, or None if it cannot be parsed."""
    try:
        if path.endswith(".toml"):
            table = tomllib.loads(text).get("tool", {}).get("pytest", {})
            stated = dict(table.get("ini_options", table))
        else:
            (parser := configparser.RawConfigParser(strict=False)).read_string(text)
            section = "pytest" if path.endswith(".ini") else "tool:pytest"
            stated = dict(parser[section]) if section in parser else {}
    except (ValueError, TypeError, AttributeError, RecursionError, configparser.Error):
        return None
    settings = {}
    for key in _PYTEST_DEFAULTS.keys() & stated.keys():
        join = "\n".join if key == "filterwarnings" else shlex.join
        settings[key] = join(map(str, stated[key])) if isinstance(stated[key], list) else str(stated[key])
    return settings
