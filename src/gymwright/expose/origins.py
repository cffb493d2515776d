"""A web page may open a WebSocket to any address, and may give its own name to 127.0.0.1."""

from contextlib import suppress
from urllib.parse import urlsplit

from starlette.requests import HTTPConnection

from gymwright.ors.server.access import AccessRules
from gymwright.ors.server.http import Rejected


def refuse_other_sites(request: HTTPConnection, access: AccessRules) -> None:
    """Only browsers name an origin. A key keeps them out as well."""
    if (origin := request.headers.get("origin")) is None or access.api_key:
        return
    with suppress(ValueError):
        if urlsplit(origin).hostname in ("localhost", "127.0.0.1", "::1"):
            return
    raise Rejected(403, "a page from another site may use this server only with an API key")
