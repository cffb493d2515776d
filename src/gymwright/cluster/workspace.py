"""A workspace on a node, as the driver sees it."""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, cast

from gymwright.cluster.tunnel import Tunnel
from gymwright.core.errors import EnvironmentFailure
from gymwright.sandbox import SandboxError, SandboxSpec, Selection, Snapshot
from gymwright.sandbox.guest import Guest
from gymwright.sandbox.protocol import Accept, PreparedImage
from gymwright.sandbox.workspace import Workspace


class RemoteSandbox(NamedTuple):
    """The description of a sandbox on another node. Commands reach it only through the episode's tools."""

    spec: SandboxSpec
    image: PreparedImage
    user: str


class WorkspaceInfo(NamedTuple):
    """The fields of a `RemoteWorkspace` that an actor sends to the driver."""

    sandboxes: Mapping[str, RemoteSandbox]
    selection: Selection
    file_tools: Collection[str]


@dataclass(frozen=True, kw_only=True)
class RemoteWorkspace(Workspace):
    """A workspace on another node, with as much as saving its states, auditing it and an agent need."""

    ask: Callable[..., Awaitable[Any]]
    """Calls a method of the `EpisodeHost` for this episode."""
    _tunnels: list[asyncio.Task[None]] = field(default_factory=list)

    async def listen(self, accept: Accept) -> int:
        port: int = await self.ask("listen")
        joining = Tunnel(accept).join(partial(self.ask, "take_packets"), partial(self.ask, "deliver_packets"))
        self._tunnels.append(asyncio.create_task(joining))
        return port

    async def run_guest(self, guest: Guest) -> str:
        running = asyncio.ensure_future(self.ask("run_guest", guest))
        try:
            printed: str = await asyncio.shield(running)  # a cancelled call would retire the actor
        except asyncio.CancelledError:
            await asyncio.gather(self.ask("stop_guest"), running, return_exceptions=True)
            raise
        return printed

    async def save(self) -> Snapshot:
        return cast(Snapshot, await self._use("save"))

    async def restore(self, state: Snapshot) -> None:
        await self._use("restore", state)

    async def originals(self, set_ups: Sequence[tuple[Snapshot, Snapshot]], end: Snapshot) -> Snapshot:
        return cast(Snapshot, await self._use("originals", set_ups, end))

    async def _use(self, method: str, *arguments: object) -> object:
        try:
            return await self.ask("use_workspace", method, arguments)
        except EnvironmentFailure as failure:
            raise SandboxError(str(failure)) from failure


def describe_workspace(workspace: Workspace) -> WorkspaceInfo:
    """Return the parts of a workspace that can be sent to another process."""
    remote = {
        name: RemoteSandbox(sandbox.spec, replace(sandbox.image, handle=None), sandbox.user)
        for name, sandbox in workspace.sandboxes.items()
    }
    return WorkspaceInfo(remote, workspace.selection, set(workspace.file_tools))
