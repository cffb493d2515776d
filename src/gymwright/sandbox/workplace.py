"""An episode's sandbox, from outside its world: to keep its end state, bring one back, or host an agent."""

import asyncio
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from gymwright.core.errors import DeclarationError
from gymwright.sandbox.originals import originals
from gymwright.sandbox.packing import Packer
from gymwright.sandbox.protocol import Sandbox, guest_files
from gymwright.sandbox.snapshot import Selection, Snapshot, is_removal


@dataclass(frozen=True)
class Workplace:
    sandbox: Sandbox
    selection: Selection
    """All that grading can see."""
    file_tools: Collection[str]
    """The tools whose calls leave nothing but files and processes."""
    steps_left: Callable[[], int] = lambda: 1
    """How many times work is still to be handed in."""

    async def save(self) -> Snapshot:
        return await self.sandbox.snapshot(self.selection)

    async def restore(self, state: Snapshot) -> None:
        """Make the selected files what they were, in a sandbox that has only been set up."""
        await self.sandbox.put(await asyncio.to_thread(_removals, await self.save(), state))
        await self.sandbox.put(state)

    async def originals(self, set_ups: Sequence[tuple[Snapshot, Snapshot]], end: Snapshot) -> Snapshot:
        """What the end state's files were when the agent began."""
        return await originals(self.sandbox, set_ups, end)


@contextmanager
def showing(folder: str | os.PathLike[str] | None) -> Iterator[None]:
    """Sandboxes started in this block, or in tasks made in it, have the folder at /opt/agent, read-only."""
    if folder is not None and not os.path.isdir(folder):  # noqa: PTH112
        raise DeclarationError(f"an agent's files must be a folder, and {folder} is not")
    token = guest_files.set(None if folder is None else os.path.realpath(folder))
    try:
        yield
    finally:
        guest_files.reset(token)


def _removals(now: Snapshot, wanted: Snapshot) -> Snapshot:
    """Of what set-up made and the agent then removed, which leaves no trace in a snapshot."""
    with now.open() as made, wanted.open() as kept, Packer() as packer:
        for name in sorted({entry.name for entry in made if not is_removal(entry)} - set(kept.getnames())):
            packer.remove(name)
    return packer.snapshot
