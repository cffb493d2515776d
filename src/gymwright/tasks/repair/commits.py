"""Tells a commit's tests from its fix."""

import re
import sys
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePosixPath
from typing import Self

from gymwright.core.errors import GymwrightError
from gymwright.tasks.repair.git import Blob, GitRepository

MIN_TELLING_WORDS = 2

_TEST_MODULE = re.compile(r"(.*/)?(test_[^/]*|[^/]*_tests?|tests?)\.py")
_TRAILER = re.compile(r"^[\w-]+-(by|id|on): .*\n?", re.MULTILINE | re.IGNORECASE)
_REFERENCE = re.compile(r"(?i)^Merge .*|\S+://\S+|\S*#\d+|\bgh-\d+")
_FILLER = """a add added address an and another bug bugfix bugs change changes close closes code fix fixed
fixes fixing for in issue issues it minor of problem ref refs resolve resolves see should small some test
tests the this to update updated wip with""".split()


def is_test_module(path: str) -> bool:
    """Return whether a file is named as modules of tests are."""
    return bool(_TEST_MODULE.fullmatch(path))


def tests_among(names: Collection[str]) -> set[str]:
    """Return the test modules among a tree's files, and the data and helpers beside them."""
    modules = {name for name in names if is_test_module(name) or name.endswith("conftest.py")}
    with_modules = {PurePosixPath(name).parent for name in modules}

    def holds_tests(folder: PurePosixPath) -> bool:
        # Inside a package, `test` and `testing` are often library code.
        plain = folder in with_modules or len(folder.parts) == 1
        return folder.name == "tests" or (folder.name in ("test", "testing") and plain)

    return modules | {name for name in names if any(map(holds_tests, PurePosixPath(name).parents))}


def own_modules(paths: Iterable[str]) -> list[str]:
    """Return the top-level modules of these files, except names of the standard library or pytest."""
    tops = {name.removeprefix("src/").partition("/")[0] for name in paths if name.endswith(".py")}
    return sorted({top.removesuffix(".py") for top in tops} - {*sys.stdlib_module_names, "pytest", "_pytest"})


def says_nothing(instruction: str) -> bool:
    """Return whether a text only refers to an issue, as "Should fix #85" does."""
    words = re.findall(r"[^\W\d]\w*", _REFERENCE.sub("", instruction).lower())
    return sum(word not in _FILLER for word in words) < MIN_TELLING_WORDS


@dataclass(frozen=True)
class Commit:
    """A commit, with its files and those of its first parent."""

    repository: GitRepository
    id: str
    before: Mapping[str, Blob]
    after: Mapping[str, Blob]

    @classmethod
    def read(cls, repository: GitRepository, name: str) -> Self:
        """Read a commit by any of its names. Raises `GymwrightError` if it or its parent is missing."""
        if not (found := repository.commit(name)):
            raise GymwrightError(f"the repository has no commit {name}")
        if not (parent := repository.commit(f"{found}^")):
            remedy = "if the clone is shallow, fetch more of it"
            raise GymwrightError(f"commit {name} has no parent here; {remedy}")
        return cls(repository, found, repository.files(parent), repository.files(found))

    @cached_property
    def message(self) -> str:
        """Its message, without trailers such as `Signed-off-by`."""
        return _TRAILER.sub("", self.repository.message(self.id)).strip()

    @cached_property
    def changed(self) -> list[str]:
        """The files that the commit adds, removes or edits."""
        names = {*self.before, *self.after}
        return sorted(name for name in names if self.before.get(name) != self.after.get(name))

    @cached_property
    def tests(self) -> set[str]:
        """The test modules, and the data and helpers beside them."""
        return tests_among({*self.before, *self.after})

    @property
    def fixed(self) -> list[str]:
        """The files that it changes, other than tests."""
        return [name for name in self.changed if name not in self.tests]

    @property
    def modules_to_run(self) -> list[str]:
        """The test modules that changed, or all if only data did, since any of them might read it."""
        modules = sorted(filter(is_test_module, self.after))
        return [name for name in modules if self.before.get(name) != self.after[name]] or modules
