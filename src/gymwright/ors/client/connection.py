"""Where a server is, which credentials it takes, and which dialect of ORS it speaks."""

import logging
import os
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, Self
from urllib.parse import quote, urlsplit

from gymwright.core.errors import EnvironmentFailure, GymwrightError
from gymwright.core.messages import JSONObject
from gymwright.core.tools import SAY, ListToolsOutput
from gymwright.core.world import Secrets, World
from gymwright.ors import wire
from gymwright.ors.client.transport import (
    SHORT_BACKOFF,
    ErrorReply,
    Transport,
    explain_connection_errors,
    key_headers,
)
from gymwright.ors.secrets import require_domains

logger = logging.getLogger(__name__)

_CATALOG = "https://openreward.ai"

_CHECK_THE_URL = "give an ORS server's own URL, such as http://HOST:PORT#NAME, or openenv:URL for OpenEnv"


@dataclass(frozen=True)
class RemoteEndpoint:
    """Where a target's requests go, and with which credentials."""

    url: str
    env_name: str | None = None
    api_key: str | None = field(default=None, repr=False)
    author_key: str | None = field(default=None, repr=False)
    deployment: str | None = None
    """`owner/name` in the hosted catalog. None for a server reached directly."""
    platform_url: str | None = None
    """The URL of the catalog's own API, which is apart from that of its sessions."""
    toolset: str | None = None
    """A toolset of the server's, which every episode asks for by this name."""

    @classmethod
    def of_url(cls, url: str, env_name: str | None, api_key: str | None, author_key: str | None) -> Self:
        """Return the endpoint of a server's URL, which `OPENREWARD_SESSION_URL` overrides.

        `OPENREWARD_API_KEY` is not read, since it is the catalog's key and this server may be anyone's.
        """
        url = checked_url(url)
        if (override := _url_from("OPENREWARD_SESSION_URL")) and override != url:
            logger.warning("OPENREWARD_SESSION_URL is set, so requests for %s go to %s", url, override)
        return cls(override or url, env_name, api_key, author_key)

    @classmethod
    def of_catalog(cls, name: str, env_name: str | None, api_key: str | None, author_key: str | None) -> Self:
        """Return the endpoint of `owner/name` in the hosted catalog. Raises `GymwrightError` with no key."""
        api_key = api_key or os.environ.get("OPENREWARD_API_KEY")
        if not api_key:
            raise GymwrightError(
                f"{name} is not a file here; if it names an environment in the OpenReward catalog, "
                f"set OPENREWARD_API_KEY; for a data set on the Hugging Face Hub, write hf:{name}"
            )
        scheme, _, host = (_url_from("OPENREWARD_URL") or _CATALOG).partition("://")
        sessions = _url_from("OPENREWARD_SESSION_URL") or f"{scheme}://sessions.{host}"
        platform = _url_from("OPENREWARD_API_URL") or f"{scheme}://api.{host}"
        # TRL lets `env_name` repeat the deployment's name, which selects nothing.
        variant = None if env_name == name else env_name
        return cls(sessions, variant, api_key, author_key, name, platform)

    def session_secrets(self, secrets: Secrets) -> Secrets:
        """Return the secrets to send with an episode.

        Hosted environments also get the catalog's key, with which they start their sandboxes.
        """
        if not (self.platform_url and self.api_key):
            return secrets
        hosts = [urlsplit(url).hostname or "" for url in (self.url, self.platform_url)]
        hosts.append("search.openreward.ai")
        hosts += [f"{host.split('.')[0]}.openreward.internal" for host in hosts if host.count(".") > 1]
        complete = {**secrets, "api_key": (self.api_key, hosts), "OPENREWARD_API_KEY": (self.api_key, hosts)}
        require_domains(complete)
        return complete


def _url_from(variable: str) -> str | None:
    url = os.environ.get(variable)
    return checked_url(url, f" in {variable}") if url else None


def checked_url(url: str, source: str = "") -> str:
    """Return an HTTP URL without its trailing slash, or raise `GymwrightError` if it is not one."""
    try:
        parts = urlsplit(url)
        usable = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        usable = False
    if not usable:
        raise GymwrightError(f"{url!r}{source} is not a server's URL, such as http://127.0.0.1:8080")
    return url.rstrip("/")


class ServerConnection:
    """A connection to one environment on one server, which all its episodes share."""

    def __init__(self, endpoint: RemoteEndpoint) -> None:
        self.endpoint = endpoint
        self.key_headers = key_headers(
            {wire.API_KEY_HEADER: endpoint.api_key, wire.AUTHOR_KEY_HEADER: endpoint.author_key}
        )
        self.transport = Transport(endpoint.url, self.key_headers)
        self.name = endpoint.env_name.lower() if endpoint.env_name else None
        """The environment's name on the server. None for its default."""
        self.listing = ListToolsOutput(tools=[])
        self.extension: wire.Extension | None = None
        self.missing_routes: set[str] = set()
        """The optional routes that the server is known to lack."""
        self.worlds: set[World] = set()
        """The worlds that have a session open."""
        self.ended: deque[str] = deque(maxlen=10_000)
        """The sessions that the server has closed. It keeps their last replies until we confirm them."""

    async def connect(self) -> None:
        """Find the environment's name and tools, and whether the server has our extensions.

        Raises `GymwrightError` if the server cannot be reached, or does not speak ORS.
        """
        url = self.endpoint.url
        try:
            with explain_connection_errors(url, self.endpoint.api_key):
                if not self.endpoint.deployment:
                    await self._find_name()
                listing = await self.discover("GET", "/tools")
            self.listing = ListToolsOutput.model_validate(listing, extra="ignore")
            if wire.EXTENSION_KEY in listing:
                self.extension = wire.Extension.model_validate(listing[wire.EXTENSION_KEY])
                self.listing.tools = [tool for tool in self.listing.tools if tool != SAY]  # we have /say
        except ErrorReply as error:
            remedy = f"; {_CHECK_THE_URL}" if error.status == 404 and not self.endpoint.deployment else ""
            raise GymwrightError(f"cannot list the tools at {url}{remedy} ({error})") from error
        except ValueError as error:
            raise GymwrightError(f"{url} does not answer like an ORS server; {_CHECK_THE_URL}") from error
        if self.extension and self.extension.protocol == "openenv":
            raise GymwrightError(f"{url} serves OpenEnv, not ORS; write the target as openenv:{url}")

    def path(self, route: str) -> str:
        """Return the path of a route under the environment's name."""
        return f"/{quote(self.name, safe='')}{route}" if self.name else route

    def headers(self, sid: str | None) -> dict[str, str]:
        """Return the headers that route a request to this session and deployment."""
        headers = {wire.SESSION_HEADER: sid, wire.DEPLOYMENT_HEADER: self.endpoint.deployment}
        return {header: value for header, value in headers.items() if value}

    async def discover(self, method: str, route: str, body: JSONObject | None = None) -> Any:
        """Call a route that needs no episode, and return its JSON."""
        async with self._discovery_session() as sid:
            return await self.transport.request(method, self.path(route), body, self.headers(sid))

    async def new_session_id(self, extra_headers: dict[str, str]) -> str:
        """Ask the server for a session id, or raise `EnvironmentFailure` if it gives none."""
        headers = self.headers(None) | extra_headers
        stream = await self.transport.stream("/create_session", {}, headers, repeatable=True)
        sid = (stream.result or {}).get("sid") or stream.task_id
        if not sid:
            raise EnvironmentFailure("the server gave no session id")
        return str(sid)

    async def release(self, route: str, sid: str) -> None:
        """Delete a session. A failure is ignored, since it changes no outcome and the session expires."""
        with suppress(EnvironmentFailure):
            headers = {wire.SESSION_HEADER: sid}
            await self.transport.request(
                "POST", route, None, headers, read_timeout=60, backoff=SHORT_BACKOFF, patient=False
            )

    @asynccontextmanager
    async def _discovery_session(self) -> AsyncIterator[str | None]:
        """Yield a temporary session id for the catalog, which routes by session, or else None."""
        if not self.endpoint.deployment:
            yield None
            return
        sid = await self.new_session_id({})
        try:
            yield sid
        finally:
            await self.release("/delete_session", sid)

    async def _find_name(self) -> None:
        """Set `name` to the server's spelling of the chosen environment, or to its first one."""
        try:
            names = await self.transport.request(
                "GET", "/list_environments", read_timeout=10, backoff=SHORT_BACKOFF
            )
        except ErrorReply as error:
            if error.status == 404:  # behind a gateway that passes only the routes the SDK uses
                return
            raise
        if not isinstance(names, list) or not names:
            raise ValueError("no list of environments")
        by_lower = {str(name).lower(): str(name) for name in names}
        listed = ", ".join(by_lower)
        if self.name and self.name not in by_lower:
            raise GymwrightError(f"{self.endpoint.url} has no environment {self.name!r}; it has {listed}")
        if not self.name and len(names) > 1:
            logger.warning(
                "%s serves %s; playing the first, as no env_name is given", self.endpoint.url, listed
            )
        self.name = by_lower[self.name] if self.name else str(names[0])
