"""The rule for what a sandbox may reach."""

import ipaddress
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal, Self

from gymwright.core.errors import DeclarationError

PROXY_PORT = 47128

_NAME = re.compile(r"(\*\.)?[a-z0-9_-]+(\.[a-z0-9_-]+)*")
_LOOPBACK = ("localhost", "127.0.0.1", "::1")


@dataclass(frozen=True)
class Network:
    mode: Literal["none", "allowlist", "open"] = "none"
    hosts: Sequence[str] = ()
    """For `allowlist`: names, `*.suffix`, addresses and CIDR ranges."""

    def __post_init__(self) -> None:
        if self.mode not in ("none", "allowlist", "open") or isinstance(self.hosts, str):
            raise DeclarationError('a network is "none", "open", or "allowlist" with a list of hosts')
        object.__setattr__(self, "hosts", tuple(_plain(host) for host in self.hosts))
        if self.hosts and self.mode != "allowlist":
            raise DeclarationError("allowed hosts need the allowlist network mode")
        for host in self.hosts:
            if not (_range(host) or _NAME.fullmatch(host)):
                raise DeclarationError(f"{host!r} is not a host name, *.suffix, address or CIDR range")

    @classmethod
    def parse(cls, rule: str) -> Self:
        """From `none` or `open`, Harbor's words for them, or hosts with commas between them."""
        if rule in ("none", "no-network"):
            return cls("none")
        if rule in ("open", "public"):
            return cls("open")
        if rule == "allowlist":
            raise DeclarationError("for an allow-list, give the hosts, with commas between them")
        return cls("allowlist", rule.split(","))

    def allows(self, host: str) -> bool:
        host = _plain(host)
        with suppress(ValueError):
            address = ipaddress.ip_address(host)
            return any(address in listed for listed in map(_range, self.hosts) if listed)
        return bool(_NAME.fullmatch(host)) and any(
            host.endswith(listed[1:]) if listed.startswith("*.") else host == listed for listed in self.hosts
        )

    @property
    def variables(self) -> dict[str, str]:
        """What points programs at the proxy. The sandbox's own loopback stays direct, unless it is listed."""
        if self.mode != "allowlist":
            return {}
        proxy = f"http://127.0.0.1:{PROXY_PORT}"
        direct = ",".join(host for host in _LOOPBACK if not self.allows(host))
        lower = {"http_proxy": proxy, "https_proxy": proxy, "no_proxy": direct}
        return lower | {name.upper(): value for name, value in lower.items()}


def _plain(host: str) -> str:
    return host.strip().lower().removesuffix(".")


def _range(host: str) -> ipaddress.IPv4Network | ipaddress.IPv6Network | None:
    try:
        return ipaddress.ip_network(host, strict=False)
    except ValueError:
        return None
