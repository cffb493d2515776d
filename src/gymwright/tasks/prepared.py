"""A task with its images built, ready for any number of episodes."""

import logging
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

from gymwright.core.errors import Breakage
from gymwright.sandbox import Backend, Image, SandboxSpec, Selection
from gymwright.sandbox.protocol import PreparedImage
from gymwright.sandbox.spec import absolute, within
from gymwright.tasks.task import Step, Task

logger = logging.getLogger(__name__)

SEED_VARIABLE = "GYMWRIGHT_SEED"

_SURVEY = 'echo $EUID; echo ${GROUPS[0]}; for p; do realpath -m -- "$p" 2> /dev/null || echo "$p"; done'


async def prepare_images(task: Task, backend: Backend) -> dict[Image, PreparedImage]:
    return {image: await backend.prepare(image, again=True) for image in task.images}


@dataclass(frozen=True)
class PreparedTask:
    task: Task
    backend: Backend
    images: Mapping[Image, PreparedImage]
    real_paths: Mapping[str, str]
    """Where each path to hand over really is, in the image. An agent's own links are never followed."""
    owner: tuple[int, int]
    """The agent's user and group."""
    locked_tests: Mapping[str, str] | None

    @classmethod
    async def of(
        cls,
        task: Task,
        backend: Backend,
        images: Mapping[Image, PreparedImage],
        locked_tests: Mapping[str, str] | None,
    ) -> Self:
        image = images[task.spec.image]
        paths = list({image.workdir, *(path for step in task.steps for path in step.grading.artifacts.paths)})
        async with await backend.start(task.spec, image) as sandbox:
            script = f"set -- {shlex.join(paths)}; {_SURVEY}"
            result = await sandbox.run(script, timeout=60, output_bytes=2**20)
        if not result.ok:
            hint = "; the task sets PATH, in which $PATH is not expanded" if "PATH" in task.spec.env else ""
            reason = f"no command runs in the image: {result.text[-300:].strip()}{hint}"
            raise Breakage(reason, "the image cannot run commands")
        user, group, *real = result.text.splitlines()[-len(paths) - 2 :]
        real_paths = dict(zip(paths, map(absolute, real), strict=True))
        prepared = cls(task, backend, images, real_paths, (int(user), int(group)), locked_tests)
        prepared._check_hand_over()
        return prepared

    @property
    def image(self) -> PreparedImage:
        return self.images[self.task.spec.image]

    def selection(self, step: Step) -> Selection:
        mode, artifacts = step.grading.hand_over, step.grading.artifacts
        if mode in ("tree", "stacked"):
            return Selection(["/"], movable=mode == "tree")
        paths = [*artifacts.paths, *([self.image.workdir] if mode == "workdir" else [])]
        return replace(artifacts, paths=[self.real_paths[path] for path in paths])

    def _check_hand_over(self) -> None:
        step = self.task.steps[0]
        if step.grading.hand_over not in ("workdir", "artifacts"):
            return
        paths: Sequence[str] = self.selection(step).paths
        search = {**self.images[step.grading.spec.image].env, **step.grading.spec.env}["PATH"]
        exposed = [entry for entry in search.split(":") if not entry.startswith("/") or within(entry, *paths)]
        if exposed:
            logger.warning(
                "%s: the grader's PATH has %s, which is handed over, so the agent can replace its programs",
                self.task.name,
                exposed[0] or ".",
            )


def seeded(spec: SandboxSpec, seed: int | None) -> SandboxSpec:
    return spec if seed is None else replace(spec, env={**spec.env, SEED_VARIABLE: str(seed)})
