"""Finding at once that a model's server is down, which its SDK would take several retries to say."""

import socket
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

from gymwright.core.errors import GymwrightError
from gymwright.models.endpoint import Endpoint, address_of

SECONDS = 5


def check_is_listening(endpoint: Endpoint) -> None:
    """Raises only where it surely is not. Sends nothing, and blocks."""
    url = urlsplit(address_of(endpoint) or "")
    if not url.hostname or (getproxies().keys() & {url.scheme, "all"} and not proxy_bypass(url.netloc)):
        return
    try:
        port = url.port or (443 if url.scheme == "https" else 80)
        socket.create_connection((url.hostname, port), SECONDS).close()
    except (ConnectionRefusedError, socket.gaierror) as error:
        raise GymwrightError(
            f"{endpoint.model}'s server cannot be reached at {url.netloc.rpartition('@')[2]} "
            f"({error.strerror}); start it, or check --base-url"
        ) from None
    except (OSError, ValueError):
        pass  # it may only be slow, or misspelt in a way that the SDK will name
