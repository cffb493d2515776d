"""A sandbox in a container."""

import asyncio
import socket
from collections.abc import Collection, Sequence
from contextlib import aclosing, suppress
from shlex import join, quote
from typing import Self

from gymwright.sandbox.clock import Threads
from gymwright.sandbox.command import CANNOT_START, CommandRequest, Result, exports
from gymwright.sandbox.engine.container import ENGINE_TIMEOUT, CommandLine, Container, Execution
from gymwright.sandbox.engine.relay import PortRelay
from gymwright.sandbox.engine.snapshots import (
    STAMP,
    CaptureSource,
    ContainerCapture,
    Survey,
    put_snapshot,
    read_diff,
    survey,
)
from gymwright.sandbox.errors import BadSnapshot, SandboxError, SandboxWrecked
from gymwright.sandbox.network import loopback_address_of
from gymwright.sandbox.protocol import AGENT_ROOT, Accept, PreparedImage, Sandbox
from gymwright.sandbox.snapshot import Selection, Snapshot
from gymwright.sandbox.spec import CAPABILITIES, MIB, SandboxSpec, within

DISK_INTERVAL = 3.0

_NOT_STARTED = b"The command could not be started. All other processes were killed.\n"
_COPY_ROOT = f"""shopt -s dotglob
for top in /*; do
  case $top in {AGENT_ROOT}|/proc|/sys|/dev) ;; *) cp -a "$top" {AGENT_ROOT} || exit ;; esac
done"""
_COPY_UP = """for folder in {}; do
  copy=${{folder%/*}}/.gymwright-copy
  if /bin/cp -a "$folder" "$copy"; then /bin/rm -rf "$folder"; /bin/mv "$copy" "$folder"
  else /bin/rm -rf "$copy"; fi
done"""
_CPU_SHARES = {False: 1024, True: 65536}
_PROXY_VARIABLES = [
    name
    for kind in ("http", "https", "ftp", "all", "no")
    for name in (f"{kind}_proxy", f"{kind.upper()}_PROXY")
]


class EngineSandbox(Sandbox):
    """A sandbox in a container. A second container holds the agent's tree, where a grader is shown one."""

    def __init__(
        self, spec: SandboxSpec, image: PreparedImage, engine: CommandLine, enforced: Collection[str]
    ) -> None:
        super().__init__(spec, image)
        self._engine, self._enforced = engine, enforced
        self._container, self._tree_holder = Container(engine, image), Container(engine, image)
        self._relays: list[PortRelay] = []
        self._disk_watch: asyncio.Task[None] | None = None
        self._overfull = self._used = self._ran_out_of_memory = False
        self._survey: Survey = {}
        self._network_files: dict[str, bytes] = {}
        """The content of those of `NETWORK_FILES` that have changed."""
        self._is_untouched, self._has_stopped = True, False
        self._diff: bytes | None = None
        self._captured: dict[Selection, Snapshot] = {}
        """The snapshots that were taken since it stopped."""

    async def put(self, snapshot: Snapshot) -> None:
        self._is_untouched = False
        await self._put(self._container, snapshot, "")
        self._used = True

    async def listen(self, accept: Accept) -> int:
        relay = PortRelay(self._container, accept)
        await relay.start()
        self._relays.append(relay)
        return relay.port

    async def connect_to_own_name(self, host: str, port: int) -> socket.socket | None:
        hosts = await self._container.read_network_file("/etc/hosts") or b""
        address = loopback_address_of(host, hosts.decode("ascii", "ignore"))
        return self._relays[0].connect(address, port) if address and self._relays else None

    async def ran_out_of_memory(self) -> bool:
        if "memory" in self._enforced and not self._ran_out_of_memory:
            counted = self.is_running and await self._container.counts_memory_kills()
            self._ran_out_of_memory = counted or (await self._container.state())["OOMKilled"]
        return self._ran_out_of_memory

    async def read_threads(self) -> Threads:
        return await self._container.read_threads()

    async def prioritize(self, has_priority: bool) -> None:
        if "cpu" in self._enforced:
            with suppress(SandboxError):  # the command has ended the container, and will say so
                await self._engine(
                    "update", f"--cpu-shares={_CPU_SHARES[has_priority]}", self._container.name
                )

    async def _put(self, container: Container, snapshot: Snapshot, prefix: str) -> None:
        try:
            await put_snapshot(container, snapshot, prefix)
        except SandboxError as error:
            await container.check_alive()
            raise BadSnapshot(str(error)) from error

    async def launch(self, agent_tree: Snapshot | None, beside: Self | None) -> None:
        flags = self._flags(beside)
        if not beside and self.spec.network.mode != "open":
            flags += ["--network", "none", "--sysctl", "net.ipv4.ip_unprivileged_port_start=0"]
        for path, folder in self.mounts.items():
            flags += ["--volume", f"{folder}:{path}:ro"]
        if agent_tree:
            holder = self._tree_holder.name
            await self._tree_holder.start(["--network", "none", "--volume", AGENT_ROOT])
            await self._engine("exec", holder, "bash", "-c", _COPY_ROOT)
            await self._put(self._tree_holder, agent_tree, AGENT_ROOT)
            flags += ["--volumes-from", f"{holder}:ro"]
        await self._container.start(flags, beside._container if beside else None)
        copying = _COPY_UP.format(join(self.image.handle.copies.folders))
        await self._container.tell(f"{copying}; echo > {STAMP}", ENGINE_TIMEOUT)
        self._disk_watch = asyncio.create_task(self._watch_disk())

    async def execute(self, command: CommandRequest) -> Result:
        self._is_untouched = False
        for relay in self._relays:
            with suppress(SandboxError):  # the command that killed it may have removed Perl too
                await relay.restart_if_dead()
        async with aclosing(Execution(self._container)) as execution:
            if await execution.start(command, self._preamble(command)):
                result = await execution.result()
            elif self._used:  # most likely, what runs in the background has used up a limit
                await self._container.tell("kill -KILL -1")
                result = Result(CANNOT_START, _NOT_STARTED)
            else:
                raise await execution.failure()
        self._used = True
        if self._overfull:
            raise SandboxWrecked("it went over its disk limit")
        if result.exit_code >= CANNOT_START:
            await self._container.check_alive()
        return result

    async def capture(self, selection: Selection) -> Snapshot:
        if self._is_untouched and not (selection.whole or self.image.handle.volumes):
            return Snapshot.empty()
        if not self._has_stopped:
            try:
                return await self._capture(selection)
            finally:
                self._diff = None
        if selection not in self._captured:
            self._captured[selection] = await self._capture(selection)
        return self._captured[selection]

    async def _capture(self, selection: Selection) -> Snapshot:
        program, name, volumes = self._engine.program, self._container.name, self.image.handle.volumes
        can_pause = "pause" in self._enforced
        if self.is_running:
            await self._look_inside(selection.paths)
            await (self._engine("pause", name) if can_pause else self._container.tell("kill -STOP -1"))
        try:
            if self._diff is None and not selection.whole:
                self._diff = await asyncio.to_thread(read_diff, program, name)
            shown, diff = list(self.mounts), self._diff or b""
            source = CaptureSource(program, name, volumes, shown, self._survey, self._network_files, diff)
            # No write fails at the limit, so all is taken unless the container was stopped for its size.
            most = (1 if self._overfull else 2) * self.spec.limits.disk_mb * MIB
            return await asyncio.to_thread(ContainerCapture(source, selection).run, most)
        finally:
            if self.is_running:
                await (self._engine("unpause", name) if can_pause else self._container.tell("kill -CONT -1"))

    async def terminate(self) -> None:
        await self._stop_helpers()
        if "memory" in self._enforced:  # the count goes with the cgroup
            self._ran_out_of_memory |= await self._container.counts_memory_kills()
        if await self._container.tell("kill -KILL -1"):
            await self._look_inside(["/"])
        await self._container.stop()
        self._has_stopped = True

    async def release(self) -> None:
        self._captured, self._diff, self._is_untouched = {}, None, False
        await self._stop_helpers()
        await self._container.remove()
        await self._tree_holder.remove()

    async def _look_inside(self, paths: Sequence[str]) -> None:
        """Note what a snapshot of `paths` needs and the engine does not tell."""
        now, before = await self._container.read_network_files(), self._container.network_files
        self._network_files = {path: text for path, text in now.items() if text != before.get(path)}
        if paths and not self.is_grader:  # whose `find` may be the agent's, and could rewrite the reward
            volumes = [volume for volume in self.image.handle.volumes if within(volume, *paths)]
            self._survey = await survey(self._container, [*paths, *volumes])

    async def _stop_helpers(self) -> None:
        if self._disk_watch:
            self._disk_watch.cancel()
        for relay in self._relays:
            await relay.close()

    async def _watch_disk(self) -> None:
        """Stop the container once it is far over its disk limit.

        Engines enforce one only on XFS with quotas.
        """
        words = ("inspect", "--size", "--format", "{{.SizeRw}}", self._container.name)
        most = 2 * self.spec.limits.disk_mb * MIB + self.image.handle.copies.size
        while not self._overfull:
            await asyncio.sleep(DISK_INTERVAL)
            with suppress(SandboxError, ValueError):
                self._overfull = int(await self._engine(*words)) > most
        with suppress(SandboxError):
            await self._container.stop()

    def _flags(self, beside: Self | None) -> list[str]:
        """Return the engine's flags for the container's privileges and limits."""
        limits = self.spec.limits
        flags = ["--cap-drop", "ALL", *(f"--cap-add={name}" for name in CAPABILITIES)]
        flags += ["--security-opt", "no-new-privileges"]
        flags += ["--ulimit", "core=0", "--ulimit", f"fsize={limits.disk_mb * MIB}"]
        if self._engine.program == "podman":
            flags += ["--image-volume", "ignore", "--http-proxy=false"]
        if self._engine.program == "podman" and "pids" not in self._enforced:
            # Processes are counted for each user namespace, and all else of rootless Podman's shares one.
            # But an `exec` can enter another container's network only from that one's user namespace.
            own = ["--uidmap=0:0:65536", "--gidmap=0:0:65536"]
            flags += [f"--userns=container:{beside._container.name}"] if beside else own
        wanted = {
            "memory": [f"--memory={limits.memory_mb}m", f"--memory-swap={limits.memory_mb}m"],
            "pids": [f"--pids-limit={limits.processes + 16}"],  # an `exec` needs some threads to get in
            "cpu": [f"--cpus={limits.cpus}"] if limits.cpus else [],
        }
        return flags + [flag for limit in wanted if limit in self._enforced for flag in wanted[limit]]

    def _preamble(self, command: CommandRequest) -> str:
        """Return the shell text that sets a command's variables, limits and directory."""
        limits = self.spec.limits
        # Without cgroups, as for rootless Podman on version 1, limits are for each process or user.
        ulimits = "" if "memory" in self._enforced else f"ulimit -d {limits.memory_mb * 1024}; "
        if "pids" not in self._enforced:  # dash has another letter for it
            ulimits += f"ulimit -u {limits.processes} 2> /dev/null || ulimit -p {limits.processes}; "
        variables = exports(self.base_env | dict(command.env))
        return (
            f"unset {' '.join(_PROXY_VARIABLES)}; {variables}"  # Docker's client adds the host's proxies
            f"{ulimits}cd -- {quote(self.image.workdir)}"
        )
