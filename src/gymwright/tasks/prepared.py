"""A task with its images built and its grading plan, ready for any number of episodes."""

import posixpath
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Any, Literal, Self

from pydantic import BaseModel, Field

from gymwright.core.errors import EnvironmentFailure
from gymwright.grading.control import GraderHistory
from gymwright.grading.guard.calibration import Calibration
from gymwright.sandbox import Backend, Image, Network, SandboxSpec, Selection
from gymwright.sandbox.downloads import Downloads
from gymwright.sandbox.protocol import PreparedImage
from gymwright.sandbox.spec import absolute
from gymwright.tasks.contents import REWARD_FOLDER, pins_of_tests
from gymwright.tasks.repair.project import built
from gymwright.tasks.task import WORKDIR, Task, TaskStep
from gymwright.tasks.toolchain import Toolchain

Side = Literal["world", "tests"]
"""Who downloads: the agent's sandbox and its sidecars, or the grader."""


class Visibility(IntEnum):
    """How much of the world a grader sees. Each level includes the ones before it."""

    FILES = 0
    SIDECARS = 1
    """The task's sidecars, over the private network. The agent's processes are dead."""
    SERVICES = 2
    """What the agent left running, over the same network."""
    PROCESS_NAMES = 3
    """An idle placeholder for each of the agent's processes, for tests that look for one by name."""


class GradingPlan(BaseModel):
    """What a task's check has learned about how to grade it. It is cached as JSON."""

    levels: list[Visibility] = Field(default_factory=lambda: [Visibility.FILES])
    """The one that a reference shows the tests need. Without one, each is tried while the tests fail."""
    own_loopback: bool = True
    """False where an open rule may give the task this machine's own network, as it uses no port."""
    test_ports: set[int] = set()
    """The ports on which the tests start servers of their own, as the run on a reference shows."""
    missing_tools: set[str] = set()
    """With no reference, the tools that the tests need if they get far enough, and that nobody provides."""
    failing_installs: set[str] = set()
    """With no reference, the tests' installations that fail on a clean image if they get far enough."""
    stops_after: int | None = None
    """With no reference, the `progress` at which `set -e` stops the script on the untouched world."""
    guards: list[Calibration] = Field(default_factory=list)
    """How each step's tests are guarded. It is empty if they are not."""
    toolchain: Toolchain = Field(default_factory=Toolchain)
    downloads: dict[Side, dict[str, Any]] = Field(default_factory=dict)
    """An index of `Downloads` for each side. They are apart, so the agent cannot fetch what the tests do."""


SEED_VARIABLE = "GYMWRIGHT_SEED"

_SURVEY = 'echo $EUID; echo ${GROUPS[0]}; for p; do realpath -m -- "$p" 2> /dev/null || echo "$p"; done'


@dataclass(frozen=True)
class PreparedTask:
    """A task together with its back end, its built images and its grading plan."""

    task: Task
    backend: Backend
    images: Mapping[Image, PreparedImage]
    real_paths: Mapping[str, str]
    """Where each path to hand over really is, in the image. An agent's own links are never followed."""
    owner: tuple[int, int]
    """The agent's user and group."""
    locked_tests: Mapping[str, str] | None
    plan: GradingPlan = field(default_factory=GradingPlan)
    history: GraderHistory = field(default_factory=GraderHistory)
    ceilings: dict[object, float | None] = field(default_factory=dict)
    """What the reference earns when some of its tests are made to fail, by the step and those tests."""
    decoy_commands: dict[str, set[str] | None] = field(default_factory=dict)
    """By step, the commands that its test script runs for the reference, or None if decoys prove nothing."""
    recorders: Mapping[Side, Downloads] | None = None
    """During the check, the stores that record downloads, in place of those that the plan lists."""

    @classmethod
    async def of(
        cls,
        task: Task,
        backend: Backend,
        images: Mapping[Image, PreparedImage],
        locked_tests: Mapping[str, str] | None,
    ) -> Self:
        """Ask the agent's image who its user is, and where the paths to hand over really are.

        `locked_tests` are the digests that the tests must keep, if the task is locked. Raises
        `EnvironmentFailure` if no command runs in the image.
        """
        image = images[task.spec.image]
        named = list({WORKDIR, *(path for step in task.steps for path in step.grading.artifacts.paths)})
        async with await backend.start(task.spec, image) as sandbox:
            script = f"set -- {shlex.join(_placed(path, image.workdir) for path in named)}; {_SURVEY}"
            result = await sandbox.run(script, timeout=60, output_bytes=2**20)
        if not result.ok:
            hint = "; the task sets PATH, in which $PATH is not expanded" if "PATH" in task.spec.env else ""
            reason = f"no command runs in the image: {result.text[-300:].strip()}{hint}"
            raise EnvironmentFailure(reason, "the image cannot run commands")
        user, group, *real = result.text.splitlines()[-len(named) - 2 :]
        real_paths = dict(zip(named, map(absolute, real), strict=True))
        return cls(task, backend, images, real_paths, (int(user), int(group)), locked_tests)

    @property
    def image(self) -> PreparedImage:
        """The image of the agent's sandbox."""
        return self.images[self.task.spec.image]

    @property
    def workdir(self) -> str:
        """The agent's work directory, with the image's links resolved."""
        return self.real_paths[WORKDIR]

    def selection(self, step: TaskStep) -> Selection:
        """Return the paths that are taken from the agent's sandbox at the end of a step."""
        mode, artifacts = step.grading.hand_over, step.grading.artifacts
        if mode == "all":
            return Selection(["/"], hidden=("/tests", REWARD_FOLDER))
        if mode in ("tree", "stacked"):
            return Selection(["/"], movable=mode == "tree")
        paths = [self.real_paths[path] for path in (*artifacts.paths, *[WORKDIR] * (mode == "workdir"))]
        return replace(artifacts, paths=paths, exclude=[_placed(p, self.workdir) for p in artifacts.exclude])

    def downloads(self, side: Side) -> Downloads | None:
        """Return the downloads that a proxy is to serve or record for one side, or None if there are none."""
        store = self.recorders[side] if self.recorders else Downloads(self.plan.downloads.get(side))
        return store if store.recording or store.index else None

    def has_direct_network(self, *rules: Network | None) -> bool:
        """Return whether a sandbox under these rules gets the back end's own open network, and no proxy."""
        would_share_ports = self.backend.open_shares_loopback and self.plan.own_loopback
        return set(rules) == {Network("open")} and not would_share_ports

    def check_locked_tests(self) -> None:
        """Raise `EnvironmentFailure` if the task is locked and its tests have changed on disk."""
        if self.locked_tests is not None and pins_of_tests(self.task) != self.locked_tests:
            raise EnvironmentFailure(
                f"the tests of {self.task.name} are locked, and have changed during the run"
            )


async def prepare_images(task: Task, backend: Backend) -> dict[Image, PreparedImage]:
    """Build or pull each of the task's images, looking for changes even in those that are cached."""
    images = {image: await backend.prepare(image, again=True) for image in task.images}
    if task.project:
        images[task.spec.image] = await backend.prepare(await built(backend, task.spec.image, task.project))
    return images


async def prefetch_images(task: Task, backend: Backend) -> None:
    """Do the slow part of `prepare_images`, unless this process has: pull, build and install."""
    for image in task.images:
        if not image.is_host:
            await backend.prepare(image)
    if task.project:
        await backend.prepare(await built(backend, task.spec.image, task.project))


def seeded(spec: SandboxSpec, seed: int | None) -> SandboxSpec:
    """Return the spec with the episode's seed among its variables, if there is a seed."""
    return spec if seed is None else replace(spec, env={**spec.env, SEED_VARIABLE: str(seed)})


def _placed(path: str, workdir: str) -> str:
    """Replace a leading `WORKDIR` in a path with the real work directory."""
    if not path.startswith(WORKDIR):
        return path
    return posixpath.normpath(posixpath.join(workdir, path.removeprefix(WORKDIR).lstrip("/")))
