"""The SDK's settings for a hosted sandbox, and what they come to here."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BaseModel, Field, model_validator

from gymwright.authoring.sandbox_tools import SANDBOXED
from gymwright.core.errors import DeclarationError, Unsupported
from gymwright.sandbox import Image, Network, SandboxLimits, SandboxSpec
from gymwright.tasks.options import TaskOptions
from gymwright.tasks.task import Service
from gymwright.utils import machine

HOSTED_DATA = Path("/orwd_data")
"""Where the hosted service shows an environment its own bucket."""

MachineSize = Annotated[str, Field(pattern=r"^([\d.]+:[\d.]+|nvidia-.*)$")]
"""Cores and gigabytes of memory, as in `2:4`."""

_PRESETS = {
    "pypi": "pypi.org files.pythonhosted.org",
    "apt-ubuntu": "archive.ubuntu.com security.ubuntu.com ports.ubuntu.com",
    "npm": "registry.npmjs.org",
    "go-modules": "proxy.golang.org sum.golang.org",
    "crates": "crates.io index.crates.io static.crates.io",
    "rust-toolchain": "static.rust-lang.org",
    "hf-cdn": "*.hf.co",
}


class SandboxBucketConfig(BaseModel):
    """The environment's data, or the folder `only_dir` of it, read-only at `mount_path`."""

    mount_path: str
    read_only: Literal[True] = True
    only_dir: str | None = None
    implicit_dirs: bool = True


class SandboxSidecarContainer(BaseModel):
    """Another container on the sandbox's loopback. `command` replaces its entrypoint, and `args` its CMD."""

    name: str
    image: str
    command: list[str] | None = None
    args: list[str] | None = None
    env: dict[str, str] | None = None
    ports: list[int] | None = None


class SandboxHostAlias(BaseModel):
    """A line for /etc/hosts."""

    ip: str
    hostnames: list[str]


class SandboxEgressRule(BaseModel):
    """Allows or denies requests to a host, or to `*.suffix`. The first rule that matches decides."""

    action: Literal["allow", "deny"]
    host: str
    path: str | None = None
    methods: list[str] | None = None


class SandboxNetworkPolicy(BaseModel):
    """What a sandbox may reach: what its rules allow, and then its presets."""

    rules: list[SandboxEgressRule] = []
    presets: list[str] = []
    enforce: bool = True

    def as_network(self) -> Network:
        """Return the same rule as an allow-list of whole hosts.

        Raises `Unsupported` for a policy that allows only a part of a host, since to allow all of it could
        give an answer away.
        """
        if not self.enforce:
            return Network("open")
        allowed, denials = list[str](), list[SandboxEgressRule]()
        for rule in self._in_order():
            if rule.action == "deny":
                denials.append(rule)
                continue
            covering = [each for each in denials if _covers(each.host, rule.host)]
            if any(not (each.path or each.methods) for each in covering):
                continue
            if (
                rule.path
                or rule.methods
                or covering
                or any(_covers(rule.host, each.host) for each in denials)
            ):
                raise Unsupported(
                    f"the network policy allows only a part of {rule.host}, and a rule here is for whole "
                    "hosts; choose them with --network"
                )
            allowed.append(rule.host)
        return Network("allowlist", allowed) if allowed else Network()

    def _in_order(self) -> Iterator[SandboxEgressRule]:
        yield from self.rules
        for name in self.presets:
            if name not in _PRESETS:
                raise Unsupported(f"there is no network preset {name!r}; there is {', '.join(_PRESETS)}")
            yield from (SandboxEgressRule(action="allow", host=host) for host in _PRESETS[name].split())


class SandboxSettings(BaseModel):
    """What an environment asks of a sandbox."""

    environment: str
    image: str
    machine_size: MachineSize
    env: dict[str, str] | None = None
    block_network: bool = False
    bucket_config: SandboxBucketConfig | None = None
    sidecars: list[SandboxSidecarContainer] | None = None
    host_aliases: list[SandboxHostAlias] | None = None
    network: SandboxNetworkPolicy | None = None

    @model_validator(mode="after")
    def _has_one_network_rule(self) -> Self:
        if self.network and self.block_network:
            raise ValueError("give network or block_network, not both")
        return self


@dataclass(frozen=True)
class Hosting:
    """How this machine stands in for the hosted service."""

    options: TaskOptions = field(default_factory=TaskOptions)
    bucket: Path | None = None
    """The folder that holds the environment's data."""
    source: Path | None = None
    """The environment's own folder, which is where most keep their data when they are not hosted."""

    def network(self, settings: SandboxSettings) -> Network | None:
        """Return a sandbox's network rule, or None if nobody has stated one."""
        if self.options.network:
            return Network.parse(self.options.network)
        if settings.network:
            return settings.network.as_network()
        if "block_network" in settings.model_fields_set:
            return Network("none" if settings.block_network else "open")
        return None

    def spec(self, settings: SandboxSettings) -> SandboxSpec:
        """Return the spec of a sandbox, with no network. Raises `Unsupported` for a machine with a GPU."""
        if settings.machine_size.startswith("nvidia"):
            raise Unsupported(f"the machine size {settings.machine_size} needs a GPU, which no sandbox has")
        cores, gigabytes = map(float, settings.machine_size.split(":"))
        limits = SandboxLimits(memory_mb=int(gigabytes * 1024), cpus=min(cores, machine.cores()))
        bucket = settings.bucket_config
        return SandboxSpec(
            Image(self.options.image or settings.image),
            limits,
            env={**(settings.env or {}), SANDBOXED: "1"},
            mounts={bucket.mount_path: str(self._folder_of(bucket))} if bucket else {},
        )

    def sidecar(self, sidecar: SandboxSidecarContainer) -> Service:
        """Return a sidecar as a service. It keeps its own image, whatever replaces the agent's."""
        spec = SandboxSpec(Image(sidecar.image), env=sidecar.env or {})
        return Service(spec, sidecar.command, sidecar.args, ports=sidecar.ports or ())

    def _folder_of(self, bucket: SandboxBucketConfig) -> Path:
        """Return the folder to mount. The source is never mounted whole, since it holds the grader."""
        part = (bucket.only_dir or "").strip("/")
        root = self.bucket or (HOSTED_DATA if HOSTED_DATA.is_dir() else self.source)
        if root and (folder := (root / part).resolve()).is_dir():
            is_source = not self.bucket and folder == self.source
            if folder.is_relative_to(root.resolve()) and not is_source:
                return folder
        what = f"the folder {part} of its bucket" if part else "its bucket"
        where = (
            f"{self.bucket} has no such folder" if self.bucket else "say where that is with #bucket=FOLDER"
        )
        raise DeclarationError(f"the environment mounts {what}; {where}")


def _covers(pattern: str, host: str) -> bool:
    pattern, host = pattern.lower(), host.lower()
    return pattern == host or (pattern.startswith("*.") and host.endswith(pattern[1:]))
