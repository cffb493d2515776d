"""An episode's sandboxes as seen from outside its world.

A run uses them to save and restore a state, to find what changed files held before, and to host an agent.
"""

import asyncio
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from gymwright.core.errors import DeclarationError
from gymwright.sandbox.guest import Guest, run_guest
from gymwright.sandbox.originals import kinds_of, originals
from gymwright.sandbox.packing import Packer, is_tool_cache
from gymwright.sandbox.protocol import Accept, Sandbox, guest_files
from gymwright.sandbox.snapshot import Selection, Snapshot, is_removal

MAIN = "main"


@dataclass(frozen=True)
class Workspace:
    """Named sandboxes on one private network. The agent works in `MAIN`, and the others are its sidecars."""

    sandboxes: Mapping[str, Sandbox]
    selection: Selection
    """The paths that grading can see."""
    file_tools: Collection[str]
    """The tools whose calls leave nothing but files and processes."""
    steps_left: Callable[[], int] = lambda: 1
    """Returns how many more times work is to be handed in."""
    step_seconds: Callable[[], float | None] = lambda: None
    """Returns how long the agent's commands may take in the present step, if there is a limit."""
    ends_at_submit: bool = False
    """Whether handing work in is sure to end the episode."""

    @property
    def sandbox(self) -> Sandbox:
        """The sandbox in which the agent works."""
        return self.sandboxes[MAIN]

    async def listen(self, accept: Accept) -> int:
        """Open a port on the agent's loopback, give each connection to `accept`, and return its number."""
        return await self.sandbox.listen(accept)

    async def run_guest(self, guest: Guest) -> str:
        """Run a command-line agent in the agent's sandbox, as the function `run_guest` does."""
        return await run_guest(self.sandbox, guest)

    async def save(self) -> Snapshot:
        """Return a snapshot of the selected changes in the agent's sandbox."""
        return await self.sandbox.snapshot(self.selection)

    async def restore(self, state: Snapshot) -> None:
        """Make the selected files what they were, in a sandbox that has only been set up."""
        if gone := await asyncio.to_thread(_missing_from, state, await self.save()):
            await self.sandbox.put(await self._removals(gone))
        await self.sandbox.put(state)

    async def originals(self, set_ups: Sequence[tuple[Snapshot, Snapshot]], end: Snapshot) -> Snapshot:
        """Return what the files of the end state held when the agent began."""
        return await originals(self.sandbox, set_ups, end)

    async def _removals(self, paths: Sequence[str]) -> Snapshot:
        """Remove what set-up made and the agent then removed, which leaves no trace in a snapshot.

        What the image has does leave one. If that is missing, the state was only kept from fewer paths.
        """
        async with await self.sandbox.backend.start(self.sandbox.spec, self.sandbox.image) as fresh:
            in_image = await kinds_of(fresh, paths)
        with Packer() as packer:
            for path in (path for path in paths if path not in in_image):
                packer.remove(path)
        return packer.snapshot


@contextmanager
def with_guest_files(folder: str | os.PathLike[str] | None) -> Iterator[None]:
    """Mount a folder read-only at /opt/agent in sandboxes started in this block, or in tasks made in it.

    Raises `DeclarationError` if it is not a folder.
    """
    if folder is not None and not os.path.isdir(folder):  # noqa: PTH112
        raise DeclarationError(f"an agent's files must be a folder, and {folder} is not")
    token = guest_files.set(None if folder is None else os.path.realpath(folder))
    try:
        yield
    finally:
        guest_files.reset(token)


def _missing_from(wanted: Snapshot, now: Snapshot) -> list[str]:
    """Return the paths that `now` has written and `wanted` does not mention."""
    with now.open() as made, wanted.open() as kept:
        names = {entry.name for entry in made if not is_removal(entry)} - set(kept.getnames())
    return [f"/{name}" for name in sorted(names)]


def is_in_tool_cache(path: str) -> bool:
    """Return whether a path lies in a tool's cache, such as `__pycache__`."""
    return any(map(is_tool_cache, path.split("/")))
