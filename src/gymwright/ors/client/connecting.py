"""What can go wrong on first reaching a server, in words that say how to mend it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from aiohttp import ClientSSLError

from gymwright.core.errors import GymwrightError
from gymwright.ors.client.transport import ErrorReply, ServerLost


def key_headers(keys: Mapping[str, str | None]) -> dict[str, str]:
    """The headers whose keys are given."""
    given = {header: key for header, key in keys.items() if key}
    for header, key in given.items():
        if not key.isprintable():
            raise GymwrightError(f"the key for {header} holds a line break or control character; remove it")
    return given


@contextmanager
def explaining_failure(url: str, api_key: str | None) -> Iterator[None]:
    try:
        yield
    except ServerLost as error:
        is_tls = isinstance(error.__cause__, ClientSSLError)
        question = "does it speak TLS, with a trusted certificate?" if is_tls else "is the server running?"
        raise GymwrightError(f"{error.invalid.cause}; {question} ({error.__cause__})") from error
    except ErrorReply as error:
        if error.status not in (401, 403):
            raise
        state = "refused the API key" if api_key else "needs an API key"
        raise GymwrightError(f"{url} {state}; give the server's with --api-key, or api_key=") from error
