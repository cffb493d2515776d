"""The first phase: the agent's sandbox and its sidecars, on one private network, and what runs in them."""

import asyncio
import re
import shlex
import time
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import replace

from gymwright.core.errors import one_line
from gymwright.sandbox import Network, Sandbox, SandboxError
from gymwright.sandbox.proxy import Proxy
from gymwright.sandbox.routing import route, trust
from gymwright.sandbox.spec import MIB
from gymwright.sandbox.workspace import MAIN
from gymwright.tasks.contents import pack_files, pack_mounts
from gymwright.tasks.prepared import PreparedTask, seeded
from gymwright.tasks.running import listening_ports, wait_until_quiet
from gymwright.tasks.task import Healthcheck, Service, TaskStep

ENTRYPOINT_SECONDS = 10
PORT_SECONDS = 60
SETUP_SECONDS = 600

_LOG, _STATUS = "/dev/shm/.output", "/dev/shm/.status"
_READ_STATE = f"cat {_STATUS} /proc/net/tcp /proc/net/tcp6"
_IDLE = re.compile(r"((/bin/)?(ba)?sh -c )?(sleep infinity|tail -f /dev/null)|(/bin/)?(ba)?sh|")


class NotReady(Exception):
    """A set-up command, a sidecar or a health check failed."""


class Services:
    """The agent's sandbox and its sidecars, through every step. Tests and rewards never enter them."""

    def __init__(self, prepared: PreparedTask, seed: int | None) -> None:
        self.sandboxes: dict[str, Sandbox] = {}
        self._prepared, self._task, self._seed = prepared, prepared.task, seed
        self._rules = [step.network for step in self._task.steps]
        self._proxy: Proxy | None = None
        self.proxy_error = ""
        """Why a proxy that only serves downloads could not be started, if one could not."""
        self._closing = AsyncExitStack()

    @property
    def main(self) -> Sandbox:
        """The agent's sandbox."""
        return self.sandboxes[MAIN]

    @property
    def sidecars(self) -> list[Sandbox]:
        """The sandboxes of the task's other services."""
        return [sandbox for name, sandbox in self.sandboxes.items() if name != MAIN]

    @property
    def network_member(self) -> Sandbox:
        """A sandbox through which another can join the private network. Sidecars outlive the agent's."""
        return [self.main, *self.sidecars][-1]

    @property
    def names(self) -> list[str]:
        """The host names of all the services, which lead to the private network's one address."""
        services = self._task.services.values() if self.sidecars else ()
        return list(dict.fromkeys(name for each in services for name in each.aliases))

    async def start(self) -> None:
        """Start every service after those it depends on, and wait until all are ready. Raises `NotReady`."""
        services = self._task.services
        for name in sorted(services, key=lambda name: name != MAIN):
            await self._create(name, services[name])
        for name, sandbox in self.sandboxes.items():
            await self.add_hosts(sandbox, services[name])
        await self._start_proxy()
        for name, service in services.items():
            for other, condition in service.depends_on.items():
                await self._wait_for(other, to_end=condition == "service_completed_successfully")
            await launch(name, self.sandboxes[name], service)
        for name in services:
            await self._wait_for(name)

    async def begin(self, step: TaskStep) -> None:
        """Set the agent's sandbox up for a step. Raises `NotReady`."""
        main, image = self.main, self._prepared.image
        is_shared = not any(each.user for each in self._task.steps)  # then a compose file may have named one
        main.user = step.user or (image.user if is_shared else image.own_user)
        if self._proxy and len(set(self._rules)) > 1:
            await self._proxy.change_rule(step.network or Network())
        if step.files:
            await main.put(
                await asyncio.to_thread(pack_files, step.files, image.workdir, self._prepared.owner)
            )
            if (step.files / "setup.sh").exists():
                await require(main, "setup.sh", "bash setup.sh", SETUP_SECONDS, main.user)
        await wait_until_healthy(main, step.healthcheck, main.user)

    async def add_hosts(self, sandbox: Sandbox, service: Service) -> None:
        """Add the services' names, and one service's extra hosts, to a sandbox's /etc/hosts."""
        await add_hosts(sandbox, dict.fromkeys(self.names, "127.0.0.1") | dict(service.hosts))

    async def connect(self, sandbox: Sandbox, proxy: Proxy, *, is_needed: bool) -> dict[str, str]:
        """Point a sandbox at a proxy, and return the variables that were set.

        Raises `NotReady` if that fails and `is_needed`. A proxy that only serves downloads may fail, since
        most tasks download nothing.
        """
        try:
            return await route(sandbox, proxy, self.names)
        except SandboxError as error:
            if is_needed:
                raise NotReady(str(error)) from error
            self.proxy_error = str(error)
            return {}

    async def aclose(self) -> None:
        """Close every sandbox, the sidecars first."""
        await self._closing.aclose()

    async def _create(self, name: str, service: Service) -> None:
        prepared, spec = self._prepared, seeded(service.spec, self._seed)
        if name == MAIN and prepared.has_direct_network(*self._rules):
            spec = replace(spec, network=Network("open"))
        files = [await asyncio.to_thread(pack_mounts, self._task, service.mounts)] if service.mounts else []
        beside = self.sandboxes.get(MAIN)
        sandbox = await prepared.backend.start(spec, prepared.images[spec.image], files, beside=beside)
        self.sandboxes[name] = await self._closing.enter_async_context(sandbox)
        sandbox.expect_another()

    async def _start_proxy(self) -> None:
        """Give the sandboxes a proxy, if the rule allows some host or there are downloads to serve."""
        prepared = self._prepared
        downloads = prepared.downloads("world") if None in self._rules else None
        is_closed = set(self._rules) <= {None, Network()}
        if prepared.has_direct_network(*self._rules) or (is_closed and not downloads):
            return
        self._proxy = Proxy(self._rules[0] or Network(), downloads=downloads)
        variables = await self.connect(self.main, self._proxy, is_needed=not is_closed)
        for sidecar in self.sidecars:
            sidecar.env.update(variables)
            if downloads and variables:
                await trust(sidecar)

    async def _wait_for(self, name: str, *, to_end: bool = False) -> None:
        sandbox, service = self.sandboxes[name], self._task.services[name]
        if name == MAIN:
            return await wait_until_healthy(sandbox, service.healthcheck, sandbox.image.own_user)
        return await wait_for_sidecar(name, sandbox, service, to_end=to_end)


async def add_hosts(sandbox: Sandbox, hosts: Mapping[str, str]) -> None:
    """Add addresses, by name, to a sandbox's /etc/hosts."""
    if lines := "".join(f"{address} {name}\n" for name, address in hosts.items()):
        await sandbox.run(f"printf %s {shlex.quote(lines)} >> /etc/hosts", user="root")


async def launch(name: str, sandbox: Sandbox, service: Service) -> None:
    """Run a service's entrypoint and command in the background."""
    image = sandbox.image
    entrypoint = image.entrypoint if service.entrypoint is None else service.entrypoint
    inherited = image.command if service.entrypoint is None and name != MAIN else ()
    command = inherited if service.command is None else service.command
    if name == MAIN and is_idle(command):
        if not is_idle(entrypoint):
            await _run_entrypoint(sandbox, entrypoint)
            await wait_until_quiet(sandbox, ENTRYPOINT_SECONDS)
        return
    folder = shlex.quote(service.spec.image.workdir or image.own_workdir)
    program = f"cd {folder}; {shlex.join([*entrypoint, *command])}; echo $? > {_STATUS}"
    user = image.own_user if name == MAIN else image.user
    await require(sandbox, name, f"({program}) < /dev/null > {_LOG} 2>&1 &", SETUP_SECONDS, user)
    if name == MAIN:
        await wait_until_quiet(sandbox, ENTRYPOINT_SECONDS)


async def wait_for_sidecar(name: str, sandbox: Sandbox, service: Service, *, to_end: bool = False) -> None:
    """Wait for a sidecar's health check, or without one until it ends or listens on a declared port."""
    if service.healthcheck and not to_end:
        try:
            return await wait_until_healthy(sandbox, service.healthcheck, sandbox.image.user)
        except NotReady as failure:
            raise NotReady(f"{name}: {failure}. {await _last_output(sandbox)}") from None
    ports, began = set(service.ports or sandbox.image.ports), time.monotonic()
    while True:
        state = (await sandbox.run(_READ_STATE, output_bytes=2**20)).text
        if (status := state.partition("\n")[0]).isdigit():
            if int(status):
                raise NotReady(f"the sidecar {name} exited with {status}. {await _last_output(sandbox)}")
            return None
        waited = time.monotonic() - began
        if to_end and waited > SETUP_SECONDS:
            raise NotReady(f"the sidecar {name} did not end in {SETUP_SECONDS} s")
        if not to_end and (not ports or ports & listening_ports(state) or waited > PORT_SECONDS):
            return None
        await asyncio.sleep(0.1)


def is_idle(command: Sequence[str]) -> bool:
    """Return whether a container's command does nothing but keep it alive."""
    return bool(_IDLE.fullmatch(" ".join(command)))


async def require(sandbox: Sandbox, what: str, command: str, seconds: float, user: str) -> None:
    """Run a command, and raise `NotReady` if it fails. `what` names it in the message."""
    result = await sandbox.run(command, timeout=seconds, user=user)
    if not result.ok:
        how = f"took longer than {seconds:g} s" if result.timed_out else f"exited with {result.exit_code}"
        raise NotReady(f"{what} {how}: {result.text[-500:].strip()}".removesuffix(": "))


async def wait_until_healthy(sandbox: Sandbox, check: Healthcheck | None, user: str) -> None:
    """Wait until a health check passes, or raise `NotReady`.

    As in Docker, failures count only once the start period is over.
    """
    if not check:
        return
    counts_from, failures = time.monotonic() + check.start_period_sec, 0
    while True:
        starting = time.monotonic() < counts_from
        try:
            await require(sandbox, "the healthcheck", check.command, check.timeout_sec, user)
            return
        except NotReady:
            failures += not starting
            if not starting and failures >= check.retries:
                raise
        await asyncio.sleep(check.start_interval_sec if starting else check.interval_sec)


async def _run_entrypoint(sandbox: Sandbox, entrypoint: Sequence[str]) -> None:
    """Start the image's entrypoint, and leave it running.

    This waits until it starts its command, or ends, or seems to be the service itself.
    """
    ready = "/dev/shm/.started"
    command = shlex.join([*entrypoint, "sh", "-c", f": > {ready}; exec sleep infinity"])
    waiting = f"[[ -e {ready} ]] || (( SECONDS >= {ENTRYPOINT_SECONDS} ))"
    script = f"""{command} < /dev/null > /dev/null 2>&1 &
until {waiting}; do kill -0 $! 2> /dev/null || {{ wait $!; exit; }}; sleep 0.02; done; rm -f {ready}"""
    await require(sandbox, "the image's entrypoint", script, ENTRYPOINT_SECONDS + 30, sandbox.image.own_user)


async def _last_output(sandbox: Sandbox) -> str:
    return f"It printed: {(await sandbox.run(f'tail -c 500 {_LOG}')).text.strip()}"


_FRONT_MATTER = re.compile(r"\A\ufeff?---\s*\n(.*?)\n---", re.DOTALL)


async def describe_skills(sandbox: Sandbox, folder: str) -> str:
    """Return the part of the prompt that offers a task's skills.

    Each skill is a folder inside `folder`, with a SKILL.md that says when to use it. Raises `NotReady` if the
    image has no such folder.
    """
    script = f"""cd -- {shlex.quote(folder)} || exit
for file in */SKILL.md; do
  [[ ! -f $file ]] || printf '%s\\0%s\\0' "$PWD/$file" "$(head -c 8000 "$file")"
done"""
    if not (result := await sandbox.run(script, output_bytes=4 * MIB)).ok:
        raise NotReady(f"skills_dir names {folder}, which the image does not have")
    fields = result.text.split("\0")
    lines = [_line(path, text) for path, text in zip(fields[::2], fields[1::2], strict=False)]
    heading = "\n\nYou have these skills. Where one suits the task, read its file and follow it.\n"
    return heading + "\n".join(lines) if lines else ""


def _line(path: str, text: str) -> str:
    """Describe one skill, from the front matter of its SKILL.md."""
    import yaml  # slow to import, and few tasks need it

    try:
        stated = dict(yaml.load(found[1], yaml.BaseLoader)) if (found := _FRONT_MATTER.match(text)) else {}
    except (yaml.YAMLError, TypeError, ValueError, RecursionError):
        stated = {}
    name, description = (
        each if isinstance(each := stated.get(key), str) else "" for key in ("name", "description")
    )
    return one_line(f"- {name or path.split('/')[-2]} ({path}): {description}").removesuffix(":")
