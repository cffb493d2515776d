"""Where a target's requests go, and with which credentials."""

import logging
import os
from dataclasses import dataclass, field
from typing import Self
from urllib.parse import urlsplit

from gymwright.core.errors import GymwrightError
from gymwright.core.world import Secrets
from gymwright.ors.secrets import require_domains

logger = logging.getLogger(__name__)

_CATALOG = "https://openreward.ai"


@dataclass(frozen=True)
class Endpoint:
    url: str
    env_name: str | None = None
    api_key: str | None = field(default=None, repr=False)
    author_key: str | None = field(default=None, repr=False)
    deployment: str | None = None
    """`owner/name` in the hosted catalog. None for a server reached directly."""
    platform_url: str | None = None

    @classmethod
    def of_url(cls, url: str, env_name: str | None, api_key: str | None, author_key: str | None) -> Self:
        """`OPENREWARD_API_KEY` is not read: it is the catalog's key, and this server may be anyone's."""
        url = checked_url(url)
        if (override := _url_from("OPENREWARD_SESSION_URL")) and override != url:
            logger.warning("OPENREWARD_SESSION_URL is set, so requests for %s go to %s", url, override)
        return cls(override or url, env_name, api_key, author_key)

    @classmethod
    def of_catalog(cls, name: str, env_name: str | None, api_key: str | None, author_key: str | None) -> Self:
        api_key = api_key or os.environ.get("OPENREWARD_API_KEY")
        if not api_key:
            raise GymwrightError(
                f"{name} is not a file here; if it names an environment in the OpenReward catalog, "
                "set OPENREWARD_API_KEY"
            )
        scheme, _, host = (_url_from("OPENREWARD_URL") or _CATALOG).partition("://")
        sessions = _url_from("OPENREWARD_SESSION_URL") or f"{scheme}://sessions.{host}"
        platform = _url_from("OPENREWARD_API_URL") or f"{scheme}://api.{host}"
        # TRL lets `env_name` repeat the deployment's name, which selects nothing.
        variant = None if env_name == name else env_name
        return cls(sessions, variant, api_key, author_key, name, platform)

    def session_secrets(self, secrets: Secrets) -> Secrets:
        """Hosted environments also get the catalog's key, with which they start their sandboxes."""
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
    try:
        parts = urlsplit(url)
        usable = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        usable = False
    if not usable:
        raise GymwrightError(f"{url!r}{source} is not a server's URL, such as http://127.0.0.1:8080")
    return url.rstrip("/")
